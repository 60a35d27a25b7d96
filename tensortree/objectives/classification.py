"""Classification metrics for binary, multi-class and multi-label outputs, as scikit-learn defines them."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.data.batches import Batch
from tensortree.errors import TensortreeError
from tensortree.objectives.losses import Task, get_labels, has_single_output, require_arrays, reshape_targets
from tensortree.objectives.metrics import divide_or_zero, get_namespace
from tensortree.objectives.weights import broadcast_weights
from tensortree.ops.elementwise import promote_dtype
from tensortree.tree.leaves import PyTree

type Average = Literal["macro", "micro", "weighted"]

MAX_BIN_COUNT, MAX_HISTOGRAM_SIZE, MIN_BIN_COUNT = 1024, 2**16, 64
HISTOGRAM_RANGE = 4.0  # of asinh(score), which covers logits up to 27


def compute_accuracy(outputs: jax.Array, targets: jax.Array, is_multilabel: bool, threshold: float) -> Any:
    """Return whether each prediction is correct: by arg-max, or by `threshold` for independent labels."""
    if has_single_output(require_arrays(outputs, targets)) or is_multilabel:
        targets = reshape_targets(targets, outputs, outputs.shape)
        return (outputs > threshold) == (targets > 0.5)
    return outputs.argmax(-1) == get_labels(outputs, targets)


def compute_top_k_accuracy(outputs: jax.Array, targets: jax.Array, k: int) -> Any:
    """Return whether each label is among the `k` largest outputs. A tie favors the higher class index."""
    if has_single_output(require_arrays(outputs, targets)):
        raise TensortreeError(f"expected an output for each class, found shape {outputs.shape}; use accuracy")
    labels = get_labels(outputs, targets).astype(int)[..., None]
    label_outputs = jnp.take_along_axis(outputs, labels, -1)
    ranks_higher_on_tie = (outputs == label_outputs) & (jnp.arange(outputs.shape[-1]) > labels)
    return ((outputs > label_outputs) | ranks_higher_on_tie).sum(-1) + k * jnp.isnan(outputs).any(-1) < k


class ClassScores(NamedTuple):
    """Outputs and targets as `[rows, classes]` matrices."""

    scores: Any
    is_positive: Any
    weights: Any  # `[rows, 1]` if the classes are exclusive


def _compute_class_scores(outputs: PyTree, batch: Batch, task: Task | None) -> tuple[str, ClassScores]:
    """Return "binary", "multiclass" or "multilabel", and the scores."""
    outputs, targets = promote_dtype(require_arrays(outputs, batch.y)), batch.y
    is_single, has_column_targets = has_single_output(outputs), targets.shape == outputs.shape
    if has_column_targets and not is_single and task is None:
        raise TensortreeError(
            f"targets shaped {targets.shape} may be one-hot classes or independent labels, and the loss does "
            'not say which. Pass objectives.create_metric(name, task="multiclass") or task="multilabel".'
        )
    if is_single or (has_column_targets and task != "multiclass"):
        is_positive = reshape_targets(targets, outputs, outputs.shape) > 0.5
        arrays = outputs, is_positive, broadcast_weights(batch.loss_weights, outputs.shape)
        columns = ClassScores(*(array.reshape(-1, 1 if is_single else outputs.shape[-1]) for array in arrays))
        return "binary" if is_single else "multilabel", columns
    class_count, labels = outputs.shape[-1], get_labels(outputs, targets)
    weights = broadcast_weights(batch.loss_weights, labels.shape).reshape(-1, 1)
    is_positive = labels.reshape(-1, 1) == jnp.arange(class_count)
    return "multiclass", ClassScores(outputs.reshape(-1, class_count), is_positive, weights)


@dataclass(frozen=True)
class ConfusionMetric:
    """Precision, recall, F1 or balanced accuracy, from the confusion counts of each class.

    Without `average`, two classes give the value of class 1, and more give the macro average.
    """

    name: str
    task: Task | None
    threshold: float
    average: Average | None
    uses_logits: bool
    mode: str = "max"

    def compute_statistics(self, outputs: PyTree, batch: Batch) -> dict[str, jax.Array]:
        kind, (scores, is_positive, weights) = _compute_class_scores(outputs, batch, self.task)
        if kind == "multiclass":
            is_predicted = scores.argmax(1)[:, None] == jnp.arange(scores.shape[1])
        else:
            is_predicted = scores > self.threshold
        if kind == "binary":
            is_predicted, is_positive = (
                jnp.hstack([~column, column]) for column in (is_predicted, is_positive)
            )
        cells = [is_predicted & is_positive, is_predicted, is_positive, jnp.ones_like(is_positive)]
        return {kind: jnp.stack([(cell * weights).sum(0) for cell in cells])}

    def compute_value(self, statistics: dict[str, Any]) -> Any:
        ((kind, counts),) = statistics.items()
        correct, predicted, support, total = (
            counts.sum(1, keepdims=True) if self.average == "micro" else counts
        )
        if self.name == "balanced_accuracy":
            recalls, is_present = divide_or_zero(correct, support), support > 0
            if kind != "multilabel":
                return recalls.sum() / is_present.sum()
            specificities = divide_or_zero(total - support - predicted + correct, total - support)
            return divide_or_zero(recalls + specificities, 1.0 * is_present + (total > support)).mean()
        denominators = {"precision": predicted, "recall": support, "f1": (predicted + support) / 2}
        values = divide_or_zero(correct, denominators[self.name])
        if self.average == "weighted":
            return divide_or_zero((values * support).sum(), support.sum())
        if kind == "multilabel":
            return values.mean()
        if self.average is None and len(values) == 2:
            return values[1]
        return values.sum() / (predicted + support > 0).sum()


@dataclass(frozen=True)
class RankingMetric:
    """ROC AUC or average precision, of each class against the others.

    Evaluation sorts all scores and is exact. Training, whose statistics have a fixed size, uses histograms.
    """

    name: str
    task: Task | None
    average: Average | None
    uses_logits: bool
    mode: str = "max"

    def collect_rows(self, outputs: PyTree, batch: Batch) -> dict[str, ClassScores]:
        return dict([_compute_class_scores(outputs, batch, self.task)])

    def reduce_rows(self, rows: dict[str, ClassScores]) -> Any:
        ((kind, columns),) = rows.items()
        columns = self._select_columns(kind, columns._replace(scores=columns.scores.astype(np.float64)))
        results = []
        for scores, is_positive, weights in zip(*(array.T for array in columns), strict=True):
            if np.isnan(scores[weights != 0]).any():
                return np.nan
            ranks = np.unique(-scores, return_inverse=True)[1]
            counts = [np.bincount(ranks, weights * selected) for selected in (is_positive, ~is_positive)]
            results.append(self._integrate_curve(*counts))
        return self._average_classes(kind, *np.transpose(results))

    def compute_statistics(self, outputs: PyTree, batch: Batch) -> dict[str, jax.Array]:
        kind, columns = _compute_class_scores(outputs, batch, self.task)
        scores, is_positive, weights = self._select_columns(kind, columns)
        class_count = scores.shape[1]
        bin_count = min(MAX_BIN_COUNT, max(MAX_HISTOGRAM_SIZE // class_count, MIN_BIN_COUNT))
        bins = (1 - jnp.arcsinh(scores) / HISTOGRAM_RANGE) * (bin_count / 2)
        indices = 1 - is_positive, jnp.clip(bins, 0, bin_count - 1).astype(int), jnp.arange(class_count)
        return {kind: jnp.zeros((2, bin_count, class_count)).at[indices].add(weights)}

    def compute_value(self, statistics: dict[str, Any]) -> Any:
        ((kind, histograms),) = statistics.items()
        return self._average_classes(kind, *self._integrate_curve(*histograms))

    def _select_columns(self, kind: str, columns: ClassScores) -> ClassScores:
        """Return one column of scores, labels and weights for each curve."""
        scores, is_positive, weights = columns
        xp = get_namespace(scores)
        if kind == "multiclass" and self.uses_logits:
            shifted = scores - scores.max(1, keepdims=True)
            scores = shifted - xp.log(xp.exp(shifted).sum(1, keepdims=True))
        if kind == "multiclass" and self.average is None and scores.shape[1] == 2:
            scores = columns.scores[:, 1:] - (columns.scores[:, :1] if self.uses_logits else 0)
            is_positive = is_positive[:, 1:]
        arrays = scores, is_positive, xp.broadcast_to(weights, scores.shape)
        return ClassScores(*(array.reshape(-1, 1) if self.average == "micro" else array for array in arrays))

    def _integrate_curve(self, positives: Any, negatives: Any) -> tuple[Any, Any, Any]:
        """Return the area and both total weights, from the weights at each score in descending order."""
        true_positives, false_positives = positives.cumsum(0), negatives.cumsum(0)
        support, negative_count = true_positives[-1], false_positives[-1]
        if self.name == "roc_auc":
            area = divide_or_zero((negatives * (true_positives - positives / 2)).sum(0), negative_count)
        else:
            area = (positives * divide_or_zero(true_positives, true_positives + false_positives)).sum(0)
        return divide_or_zero(area, support), support, negative_count

    def _average_classes(self, kind: str, areas: Any, support: Any, negative_count: Any) -> Any:
        """Average over the classes that have a curve. Return NaN if none has."""
        if self.name == "roc_auc":
            has_curve = (support > 0) & (negative_count > 0)
        else:  # scikit-learn counts a label without positives as 0
            has_curve = (support > 0) | (kind != "multiclass")
        class_weights = has_curve * (support if self.average == "weighted" else 1.0)
        return (areas * class_weights).sum() / class_weights.sum()
