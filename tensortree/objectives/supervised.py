"""The objective that `loss=` builds: one forward pass, and a function of the outputs and the targets."""

import math
from typing import Any

import jax
import numpy as np

from tensortree.data.batches import IGNORED_LABEL, Batch
from tensortree.errors import TensortreeError, lookup_option, prefix_errors
from tensortree.objectives import losses
from tensortree.objectives.losses import LossFunction, has_label_targets
from tensortree.objectives.metric_set import PREDICTIONS_KEY
from tensortree.objectives.objective import (
    ApplyFunction,
    LinearHead,
    LossOutput,
    ObjectiveContext,
    create_loss_output,
    get_function_name,
    split_terms,
)
from tensortree.objectives.weights import (
    WeightedSum,
    broadcast_weights,
    exclude_ignored_labels,
    is_array,
    pair_with_weights,
    select_aligned_batch,
    zero_unweighted_targets,
)
from tensortree.ops.linear_cross_entropy import compute_linear_cross_entropy
from tensortree.tree.leaves import PyTree, is_inexact


class SupervisedObjective:
    """Applies the model once, and `loss` to its outputs and the targets."""

    def __init__(self, loss: str | LossFunction) -> None:
        if not isinstance(loss, str) and not callable(loss):
            raise TensortreeError(f"loss: expected a name or a function (outputs, targets), found {loss!r}")
        self.name = loss if isinstance(loss, str) else get_function_name(loss)
        self.function = lookup_option("loss", loss, losses.LOSSES) if isinstance(loss, str) else loss
        self.task = losses.get_task(self.function)

    def compute_loss(self, apply: ApplyFunction, batch: Batch, context: ObjectiveContext) -> LossOutput:
        has_array_weights = batch.loss_weights is None or is_array(batch.loss_weights)
        may_fuse = self.function in losses.CROSS_ENTROPY_LOSSES and context.metrics.is_rowwise
        if may_fuse and has_array_weights and is_array(batch.y):
            outputs = apply.apply_until_head(batch.x, batch.y)
        else:
            outputs = apply(batch.x)
        original = zero_unweighted_targets(batch)  # a user's loss may handle ignored labels itself
        if label_shape := self._get_label_shape(outputs, batch.y):
            with prefix_errors("loss"):
                broadcast_weights(batch.loss_weights if has_array_weights else None, label_shape)
            batch = exclude_ignored_labels(batch, label_shape)
        batch = zero_unweighted_targets(batch)
        if isinstance(outputs, LinearHead):
            return self._compute_fused_loss(outputs, batch, context)
        targets = batch.y if self.task else original.y
        with prefix_errors("loss"):
            terms = split_terms(losses.call_loss_function(self.function, outputs, targets))
            pairs = {
                name: pair_with_weights(values, select_aligned_batch(values, batch, original))
                for name, values in terms.items()
            }
        row_values = context.metrics.compute_row_values(outputs, targets, context.postprocess)
        return create_loss_output(pairs, outputs, batch, row_values, context)

    def check_targets(self, y: np.ndarray, outputs: PyTree) -> tuple[np.ndarray, str]:
        """Return which targets are valid for the shapes `outputs`, and a description of a valid one."""
        shape: tuple[int, ...] = getattr(outputs, "shape", ())
        has_classes = self.task == "multiclass" and len(shape) > 1 and shape[-1] > 1
        if has_classes and y[0].size == math.prod(shape[1:-1]):
            is_valid = (y >= 0) & (y < shape[-1]) & (y == np.floor(y) if is_inexact(y) else True)
            expected = f"a class from 0 to {shape[-1] - 1}, as the model has {shape[-1]} outputs"
            return is_valid | (y == IGNORED_LABEL), f"{expected}, or {IGNORED_LABEL} to ignore it"
        if self.task == "multilabel":
            return (y >= 0) & (y <= 1) | (y == IGNORED_LABEL), "a probability from 0 to 1"
        if has_classes and y.shape[1:] == shape[1:]:
            sums_to_one = abs(y.sum(-1, keepdims=True, dtype=float) - 1) < 0.02
            expected = "a probability, in a row that sums to 1. Several labels need binary_cross_entropy"
            return (y >= 0) & (y <= 1) & sums_to_one, expected
        return check_unknown_targets(y, may_be_labels=self.task is None and has_label_targets(outputs, y))

    def _get_label_shape(self, outputs: PyTree, targets: PyTree) -> tuple[int, ...] | None:
        """Return the shape of the labels among which `IGNORED_LABEL` may be, or None for other targets."""
        shape = getattr(outputs, "shape", None)
        if not is_array(targets) or not shape:
            return None
        if self.task == "multilabel":
            return shape if targets.size == math.prod(shape) else None
        has_labels = self.task == "multiclass" or (self.task is None and has_label_targets(outputs, targets))
        return shape[:-1] if has_labels and targets.shape in (shape[:-1], (*shape[:-1], 1)) else None

    def _compute_fused_loss(self, head: LinearHead, batch: Batch, context: ObjectiveContext) -> LossOutput:
        """Compute the loss and the metrics from one chunk of the logits at a time."""
        metrics, label_shape = context.metrics.metrics, head.shape[:-1]
        weights = broadcast_weights(batch.loss_weights, label_shape)
        cross_entropy_metric_names = [
            name for name in metrics if metrics[name].function is losses.compute_cross_entropy
        ]

        def compute_chunk_values(logits: jax.Array, labels: jax.Array) -> dict[str, Any]:
            values = context.metrics.compute_row_values(
                logits, labels, context.postprocess, cross_entropy_metric_names
            )
            # A chunk of tokens looks like a batch of examples.
            return values if math.prod(label_shape) == batch.size else values | {PREDICTIONS_KEY: None}

        scaled_loss, token_losses, row_values = compute_linear_cross_entropy(
            *head,
            batch.y,
            weights * WeightedSum(context.loss_scale, weights.sum()).compute_mean(),
            compute_chunk_values,
            all(metric.is_tokenwise for metric in metrics.values()),
        )
        row_values |= dict.fromkeys(cross_entropy_metric_names, token_losses)
        result = create_loss_output({"loss": [(token_losses, weights)]}, None, batch, row_values, context)
        return result._replace(scaled_loss=scaled_loss)


def check_unknown_targets(y: np.ndarray, may_be_labels: bool) -> tuple[np.ndarray, str]:
    """Return which targets are valid under a user's loss or objective, and a description of a valid one."""
    if may_be_labels and y.dtype.kind == "i" and (y == IGNORED_LABEL).any():
        return (y >= 0) | (y == IGNORED_LABEL), (
            f"no negative integer beside {IGNORED_LABEL}, which marks an ignored label. "
            "If these targets are not labels, convert them to floats"
        )
    return np.isfinite(y), "a finite number"
