"""Checks that a loss and its metrics fit the model's outputs and the targets."""

import numpy as np

from tensortree.errors import TensortreeError
from tensortree.objectives.losses import Task, has_single_output
from tensortree.objectives.metric_set import MetricSet
from tensortree.tree.leaves import PyTree


def validate_logits(task: Task | None, final_activation: str | None) -> None:
    if task in ("multiclass", "multilabel") and final_activation:
        raise TensortreeError(
            f"the model ends in a {final_activation}, but its loss takes logits. Remove it, and "
            "pass it as the Trainer's postprocess to predict probabilities."
        )


def validate_classification_metrics(
    metrics: MetricSet, outputs: PyTree, final_activation: str | None, y: np.ndarray
) -> None:
    """Raise if a metric would misread `outputs`, which are shapes, or the targets `y` of nonzero weight."""
    if not hasattr(outputs, "shape"):
        return
    is_single, has_column_targets = has_single_output(outputs), y.shape[1:] == outputs.shape[1:]
    for metric in metrics.classification_metrics:
        name, is_inferred = metric.full_name, not metrics.task and not metric.task
        has_default_threshold = (
            not metrics.task
            and metric.threshold is None
            and metric.name not in ("roc_auc", "average_precision")
        )
        has_probabilities = final_activation and (
            is_single or (has_column_targets and final_activation == "sigmoid")
        )
        is_multi_hot = has_column_targets and not is_single and (y.sum(-1) > 1.5).any()
        if (
            has_default_threshold
            and has_probabilities
            and (is_single or is_multi_hot or metric.name != "accuracy")
        ):
            raise TensortreeError(
                f"the model ends in a {final_activation}, but the metric {name} takes logits. "
                f'Pass objectives.create_metric("{name}", task="multilabel", threshold=0.5).'
            )
        if is_inferred and is_multi_hot and metric.name != "binary_accuracy":
            raise TensortreeError(
                f"the metric {name} would take one class from targets that have several labels in a row. "
                f'Pass objectives.create_metric("{name}", task="multilabel").'
            )
        if is_single and y.dtype.kind in "iu" and y.max(initial=0) > 1:
            raise TensortreeError(
                f"the metric {name} with one output needs binary targets, found {y.max()}. Give the model "
                "an output for each class, or use a regression metric such as mae."
            )
