"""Detecting a step that is not finite, and the totals over steps."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tensortree.backend import Backend
from tensortree.errors import TensortreeError
from tensortree.objectives.metric_set import MetricSet, Statistics
from tensortree.ops.elementwise import promote_dtype
from tensortree.tree.leaves import PyTree

MAX_CONSECUTIVE_SKIPS = 10
MIN_GROUP_SIZE, MAX_GROUPED_LEAF_SIZE = 32, 4096
PARTIAL_SUM_COUNT = 256


class StepResult(NamedTuple):
    statistics: Statistics
    squared_norms: jax.Array  # of each leaf of `collect_checked_values`, for each phase in turn
    is_overflow: jax.Array  # the loss scale was too large, which does not count as divergence
    mean_weight: jax.Array | None


class StepTotals(NamedTuple):
    """The results of the steps since the last record."""

    statistics: Any  # raveled into one array, which a GPU updates in one launch
    squared_norms: Any  # of the last step
    mean_weight: Any = None
    skipped_count: Any = np.int32(0)
    consecutive_skips: Any = np.int32(0)
    first_nonfinite_index: Any = np.int32(0)  # in `squared_norms`, when the consecutive skips began

    def add_step(self, result: StepResult, metrics: MetricSet) -> "StepTotals":
        is_leaf_finite = jnp.isfinite(result.squared_norms)
        is_finite = is_leaf_finite.all()
        raveled, unravel = ravel_pytree(result.statistics)
        if raveled.shape != self.statistics.shape:
            raise TensortreeError(
                "the loss terms and the shapes of the metrics' statistics must be the same for every batch, "
                f"but have {raveled.size} values for this one and {self.statistics.size} for the first"
            )
        merged = ravel_pytree(metrics.merge_statistics(unravel(self.statistics), result.statistics))[0]
        first_index = is_leaf_finite.argmin().astype(jnp.int32)
        return StepTotals(
            statistics=jnp.where(is_finite | result.is_overflow, merged, self.statistics),
            squared_norms=result.squared_norms,
            mean_weight=result.mean_weight,
            skipped_count=self.skipped_count + ~is_finite,
            consecutive_skips=jnp.where(is_finite, 0, self.consecutive_skips + ~result.is_overflow),
            first_nonfinite_index=jnp.where(
                self.consecutive_skips == 0, first_index, self.first_nonfinite_index
            ),
        )


def select_tree[T](condition: Any, new: T, old: T) -> T:
    """Return `new` if `condition` is true or None, and otherwise `old`, without a branch."""
    if condition is None:
        return new
    selected: T = jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)
    return selected


def collect_checked_values(loss: Any, grads: PyTree, model_state: PyTree) -> dict[str, PyTree]:
    """Return the values that must be finite for a step to update the state."""
    return {"batch statistics": model_state, "gradient": grads, "loss": loss}


def compute_squared_norms(tree: PyTree, backend: Backend) -> jax.Array:
    """Return each leaf's sum of squares. A square that overflows would corrupt the moments as a NaN does."""
    leaves = jax.tree.leaves(tree)
    if backend.kernels == "cuda":  # each reduction is a separate kernel launch
        return _sum_in_groups(list(map(_compute_partial_sums, leaves)), 1, lambda stacked: stacked)
    # Many small leaves compile faster with one reduction.
    return _sum_in_groups(
        leaves,
        MIN_GROUP_SIZE,
        lambda stacked: _square_magnitudes(
            jax.lax.optimization_barrier(stacked) if len(stacked) > 1 else stacked
        ),
    )


def _square_magnitudes(values: jax.Array) -> jax.Array:
    return jnp.square(abs(promote_dtype(values)))


def _compute_partial_sums(leaf: jax.Array) -> jax.Array:
    """Return partial sums of squares. A large reduction takes two launches, and leaves share the second."""
    squares = _square_magnitudes(leaf)
    is_split = leaf.size > MAX_GROUPED_LEAF_SIZE and leaf.size % PARTIAL_SUM_COUNT == 0
    return squares.reshape(PARTIAL_SUM_COUNT, -1).sum(1) if is_split else squares


def _sum_in_groups(
    arrays: list[jax.Array], min_group_size: int, transform: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Return the sum of `transform` over each array. Small arrays of one shape share a reduction."""
    shape_counts, groups = Counter(array.shape for array in arrays), defaultdict(list)
    for index, array in enumerate(arrays):
        is_grouped = shape_counts[array.shape] >= min_group_size and array.size <= MAX_GROUPED_LEAF_SIZE
        groups[array.shape if is_grouped else index].append(index)
    stacks = [
        transform(jnp.stack([promote_dtype(arrays[index]) for index in group])) for group in groups.values()
    ]
    sums = jnp.concatenate([stacked.sum(tuple(range(1, stacked.ndim))) for stacked in stacks])
    return sums[np.argsort(np.concatenate(list(groups.values())))] if len(groups) < len(arrays) else sums
