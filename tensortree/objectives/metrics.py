"""The metric protocols, weighted means and R²."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.data.batches import Batch, take_rows
from tensortree.objectives.losses import LossFunction, require_arrays, reshape_targets
from tensortree.objectives.weights import WeightedSum, broadcast_weights, pair_with_weights, sum_weighted
from tensortree.ops.elementwise import promote_dtype
from tensortree.ops.masks import expand_mask
from tensortree.tree.leaves import PyTree


@runtime_checkable
class Metric[S](Protocol):
    """A metric computed from statistics `S`, a pytree of fixed shapes that is summed over batches.

    Optionally, `merge_statistics(a, b)` replaces the sum, with zeros as its identity, and the attribute
    `mode`, "min" or "max", is the optimization direction.
    """

    def compute_statistics(self, outputs: PyTree, batch: Batch) -> S:
        """Return the statistics of one batch, under jit. Weight them by `batch.loss_weights`."""
        ...

    def compute_value(self, statistics: S) -> Any:
        """Return the scalar value of the metric."""
        ...


class DatasetMetric:
    """A metric that needs all examples at once, such as a median. Only evaluation computes it.

    `function(outputs, targets, weights)` gets NumPy arrays with a row for each example of nonzero weight.
    `mode`, "min" or "max", is the optimization direction.
    """

    def __init__(self, function: Callable[[Any, Any, Any], Any], mode: str | None = None) -> None:
        self.function, self.mode = function, mode
        self.__name__ = getattr(function, "__name__", "metric")

    def collect_rows(self, outputs: PyTree, batch: Batch) -> PyTree:
        """Return the arrays of one batch that `reduce_rows` needs, under jit."""
        return outputs, batch.y, batch.loss_weights

    def reduce_rows(self, rows: PyTree) -> Any:
        """Return the value of the metric from the concatenated results of `collect_rows`."""
        has_nonzero_weight = [leaf.reshape(len(leaf), -1).any(1) for leaf in jax.tree.leaves(rows[2])]
        return self.function(*take_rows(rows, np.any(has_nonzero_weight, axis=0)))


@dataclass(frozen=True)
class MeanMetric:
    """The weighted mean of `function(outputs, targets)`, passed through `finalize`."""

    function: LossFunction
    finalize: Callable[[Any], Any] = lambda mean: mean
    mode: str | None = None
    uses_logits: bool = False  # `postprocess` does not apply
    is_tokenwise: bool = False  # `function` never compares the tokens of an example

    def compute_statistics(self, outputs: PyTree, batch: Batch) -> WeightedSum:
        return sum_weighted(pair_with_weights(self.function(outputs, batch.y), batch))

    def compute_value(self, statistics: WeightedSum) -> Any:
        return self.finalize(statistics.total / statistics.weight)


class R2Statistics(NamedTuple):
    """Weighted moments for each output."""

    weight: Any
    target_mean: Any
    total_squares: Any  # about `target_mean`: raw second moments would cancel in float32
    residual_squares: Any


@dataclass(frozen=True)
class R2Metric:
    """The coefficient of determination, averaged over the last axis of the outputs."""

    mode: str = "max"

    def compute_statistics(self, outputs: PyTree, batch: Batch) -> R2Statistics:
        outputs = promote_dtype(require_arrays(outputs, batch.y))
        targets = reshape_targets(batch.y, outputs, outputs.shape).astype(outputs.dtype)
        weights = broadcast_weights(batch.loss_weights, outputs.shape)
        output_count = outputs.shape[-1] if outputs.ndim > 1 else 1
        outputs, targets, weights = (array.reshape(-1, output_count) for array in (outputs, targets, weights))
        # Centering on one of the targets makes the variance of a constant column exactly 0.
        offset = jnp.take_along_axis(targets, weights.argmax(0)[None], 0)[0]
        centered, weight = targets - offset, weights.sum(0)
        mean = divide_or_zero((weights * centered).sum(0), weight)
        total, residual = (
            jnp.where(weights != 0, weights * jnp.square(difference), 0).sum(0)
            for difference in (centered - mean, outputs - targets)
        )
        return R2Statistics(weight, offset + mean, total, residual)

    def merge_statistics(self, first: R2Statistics, second: R2Statistics) -> R2Statistics:
        weight, shift = first.weight + second.weight, second.target_mean - first.target_mean
        fraction = divide_or_zero(second.weight, weight)
        return R2Statistics(
            weight,
            first.target_mean + fraction * shift,
            first.total_squares + second.total_squares + first.weight * fraction * shift * shift,
            first.residual_squares + second.residual_squares,
        )

    def compute_value(self, statistics: R2Statistics) -> Any:
        total, residual = statistics.total_squares, statistics.residual_squares
        # A constant target scores 1 if it is predicted exactly and otherwise 0, as in scikit-learn.
        return (
            get_namespace(total).where(total > 0, 1 - divide_or_zero(residual, total), residual == 0).mean()
        )


@dataclass(frozen=True)
class PredictionCollector:
    """Collects each example's target and prediction for the report, if it has one of each."""

    is_binary: bool

    def pair_predictions(self, outputs: PyTree, targets: PyTree) -> jax.Array | None:
        """Return a `[rows, 2]` array of targets and predictions, or None if they are not scalars."""
        if not (isinstance(outputs, jax.Array) and isinstance(targets, jax.Array)):
            return None
        if outputs.shape[:1] != (targets.size,) or len(targets) != targets.size or jnp.iscomplexobj(outputs):
            return None
        outputs = outputs.reshape(targets.size, -1)
        scalars = outputs[:, 0] > 0 if self.is_binary else outputs[:, 0]
        predictions = outputs.argmax(1) if outputs.shape[1] > 1 else scalars
        return jnp.stack([promote_dtype(targets.ravel()), promote_dtype(predictions)], 1)

    def collect_rows(self, pairs: jax.Array, batch: Batch) -> PyTree:
        weights = batch.loss_weights if isinstance(batch.loss_weights, jax.Array) else jnp.ones(batch.size)
        return pairs, expand_mask(weights, (batch.size,)) != 0

    def reduce_rows(self, rows: PyTree) -> np.ndarray:
        """Return the targets and the predictions as the two rows of an array."""
        pairs, has_nonzero_weight = rows
        return np.asarray(pairs[has_nonzero_weight].T)


def get_namespace(array: object) -> Any:
    """Return `jax.numpy` for a JAX array and otherwise NumPy, which keeps float64 on the host."""
    return jnp if isinstance(array, jax.Array) else np


def divide_or_zero(numerator: Any, denominator: Any) -> Any:
    xp = get_namespace(denominator)
    return xp.where(denominator == 0, 0, numerator / xp.where(denominator == 0, 1, denominator))
