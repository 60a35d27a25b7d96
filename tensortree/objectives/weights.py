"""Loss weights, and weighted sums that add up over batches of any size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.data.batches import IGNORED_LABEL, Batch
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.ops.elementwise import promote_dtype
from tensortree.ops.masks import expand_mask
from tensortree.tree import flatten, unflatten
from tensortree.tree.leaves import PyTree, describe_leaf


class WeightedSum(NamedTuple):
    """The statistics of a weighted mean."""

    total: Any
    weight: Any

    def compute_mean(self) -> jax.Array:
        """Return the mean, or 0 if the weight is 0."""
        return jnp.asarray(self.total / jnp.where(self.weight == 0, 1, self.weight))


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def multiply_weights(first: PyTree, second: PyTree) -> PyTree:
    """Multiply weights whose first axes agree. Either may be None, and either may be a pytree."""
    if first is None or second is None:
        return second if first is None else first
    if is_array(first) and is_array(second):
        shorter, longer = sorted([first, second], key=np.ndim)
        return expand_mask(shorter, longer.shape) * longer
    if is_array(first) or is_array(second):
        array, tree = (first, second) if is_array(first) else (second, first)
        return jax.tree.map(lambda leaf: multiply_weights(array, leaf), tree)
    return jax.tree.map(multiply_weights, first, second)


def get_loss_weights(batch: Batch, drops_time: bool) -> PyTree:
    """Return `batch.loss_weights` with 0 at padding, or else the mask. Either may be None.

    If the model `drops_time`, a `[batch, time]` mask weights whole examples.
    """
    mask = batch.mask
    if drops_time and any(getattr(mask, "shape", None) == x.shape[:2] for x in jax.tree.leaves(batch.x)):
        mask = mask.max(1) if mask.ndim == 2 else mask
    if batch.loss_weights is None:
        return mask
    return multiply_weights(jax.tree.map(lambda leaf: leaf != 0, mask), batch.loss_weights)


def exclude_ignored_labels(batch: Batch, shape: tuple[int, ...]) -> Batch:
    """Return `batch` with weight 0 where `y`, reshaped to `shape`, is `IGNORED_LABEL`."""
    if batch.y.dtype.kind in "ub":
        return batch
    has_nonzero_weight = batch.y.reshape(shape) != IGNORED_LABEL
    return batch._replace(loss_weights=multiply_weights(has_nonzero_weight, batch.loss_weights))


def select_aligned_batch(values: PyTree, batch: Batch, original: Batch) -> Batch:
    """Return `batch`, or `original` if the weights of ignored labels do not fit shifted `values`."""
    weights, shape = batch.loss_weights, getattr(values, "shape", ())
    return (
        original if is_array(weights) and len(shape) > 1 and weights.shape != shape[: weights.ndim] else batch
    )


def zero_unweighted_targets(batch: Batch) -> Batch:
    """Replace each target of weight 0 by 0: a NaN there would reach the gradient."""
    if not is_array(weights := batch.loss_weights):
        return batch

    def zero_leaf(targets: jax.Array) -> jax.Array:
        return jnp.where(expand_mask(weights, targets.shape) != 0, targets, jnp.zeros_like(targets))

    return batch._replace(y=jax.tree.map(zero_leaf, batch.y))


def broadcast_weights(weights: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    """Return floating-point weights for values of `shape`."""
    if weights is None:
        return jnp.ones(shape)
    # One value may apply to a whole sequence, but several must match its time steps.
    if weights.shape != shape[: weights.ndim] and len(shape) > 1 and weights[0].size > 1:
        raise TensortreeError(
            f"a mask or loss_weights of shape {weights.shape} must match the first axes of values "
            f"of shape {shape}"
        )
    return jnp.broadcast_to(expand_mask(weights, shape).astype(float), shape)


def pair_with_weights(values: PyTree, batch: Batch) -> list[tuple[jax.Array, jax.Array]]:
    """Return `(values, weights)` of equal shapes for each leaf of the per-example `values`."""
    leaves, weights = jax.tree.leaves(values), batch.loss_weights
    if weights is None or is_array(weights):
        if len(leaves) != 1:
            raise TensortreeError(
                f"expected one array of values, found {len(leaves)}: {', '.join(flatten(values))}. "
                'To minimize a sum and log its terms, return {"loss": a + b, "a": a, "b": b} from the loss.'
            )
        leaf_weights = [weights]
    else:
        with prefix_errors("weights that are a pytree need values with the same paths"):
            leaf_weights = jax.tree.leaves(unflatten(flatten(weights), like=values))
    for leaf in leaves:
        if np.shape(leaf)[:1] != (batch.size,):
            raise TensortreeError(
                f"expected values for each of the {batch.size} examples, found {describe_leaf(leaf)}. "
                "Do not take the mean or the sum over the batch: the trainer does, with the loss weights."
            )
    return [
        (leaf, broadcast_weights(weights, leaf.shape))
        for leaf, weights in zip(leaves, leaf_weights, strict=True)
    ]


def sum_weighted(pairs: list[tuple[jax.Array, jax.Array]]) -> WeightedSum:
    """Sum `(values, weights)` pairs. A value of weight 0 may be NaN."""
    totals = [jnp.where(weights != 0, promote_dtype(values) * weights, 0).sum() for values, weights in pairs]
    return WeightedSum(sum(totals), sum(weights.sum() for _, weights in pairs))


def sum_row_weights(pairs: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Return the total weight of each example in `(values, weights)` pairs."""
    return jnp.asarray(sum(weights.sum(tuple(range(1, weights.ndim))) for _, weights in pairs))
