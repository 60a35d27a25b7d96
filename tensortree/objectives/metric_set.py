"""A trainer's metrics: resolving names, and computing and merging their statistics."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.data.batches import Batch
from tensortree.errors import TensortreeError, lookup_option, prefix_errors
from tensortree.objectives import classification
from tensortree.objectives.classification import Average, ConfusionMetric, RankingMetric
from tensortree.objectives.losses import (
    LOSSES,
    LossFunction,
    Task,
    call_loss_function,
    get_task,
    has_label_targets,
)
from tensortree.objectives.metrics import DatasetMetric, MeanMetric, Metric, PredictionCollector, R2Metric
from tensortree.objectives.weights import pair_with_weights, select_aligned_batch, sum_weighted
from tensortree.tree.leaves import PyTree, describe_leaf

type Statistics = dict[str, PyTree]  # by the name of a loss term or a metric
type MetricLike = str | LossFunction | Metric[Any] | DatasetMetric | BuiltinMetric
type Metrics = Sequence[MetricLike] | Mapping[str, MetricLike]

NON_METRIC_KEYS = ("step", "epoch", "skipped", "validation")  # a record's other keys
PREDICTIONS_KEY = "(predictions)"  # the key of the report's targets and predictions among the collected rows
UNALIGNED_LABELS_KEY = "(unaligned labels)"  # present there if the loss and `y` differ in their time axis

_CONFUSION_NAMES, _RANKING_NAMES = ("f1", "precision", "recall"), ("roc_auc", "average_precision")
_MODES = dict.fromkeys([*LOSSES, "rmse", "perplexity"], "min") | dict.fromkeys(
    ["accuracy", "binary_accuracy", "balanced_accuracy", "top_k_accuracy", "r2"], "max"
)
_MODES |= dict.fromkeys([*_CONFUSION_NAMES, *_RANKING_NAMES], "max")


@dataclass(frozen=True)
class BuiltinMetric:
    """A built-in metric whose unset options follow from the loss."""

    full_name: str
    name: str
    average: Average | None
    k: int
    task: Task | None
    threshold: float | None

    def resolve_metric(self, loss_task: Task | None) -> Metric[Any]:
        name, task, uses_logits = self.name, self.task or loss_task, loss_task != "regression"
        threshold = (0.0 if uses_logits else 0.5) if self.threshold is None else self.threshold
        if name in _RANKING_NAMES:
            return RankingMetric(name, task, self.average, uses_logits)
        if name in (*_CONFUSION_NAMES, "balanced_accuracy"):
            return ConfusionMetric(name, task, threshold, self.average, uses_logits)
        if name == "r2":
            return R2Metric()
        function: LossFunction
        if name == "top_k_accuracy":
            if task == "multilabel":
                raise TensortreeError(f"{self.full_name} needs exclusive classes, but the loss is binary")
            function = functools.partial(classification.compute_top_k_accuracy, k=self.k)
        elif name in ("accuracy", "binary_accuracy"):
            is_multilabel = name == "binary_accuracy" or task == "multilabel"
            function = functools.partial(
                classification.compute_accuracy, is_multilabel=is_multilabel, threshold=threshold
            )
        else:
            function = LOSSES[{"rmse": "mse", "perplexity": "cross_entropy"}.get(name, name)]
            uses_logits = get_task(function) != "regression"
        metric = MeanMetric(function, mode=_MODES[name], uses_logits=uses_logits, is_tokenwise=True)
        finalizers = {"rmse": lambda mean: mean**0.5, "perplexity": lambda mean: math.e**mean}
        return replace(metric, finalize=finalizers.get(name, metric.finalize))


def create_metric(name: str, *, task: Task | None = None, threshold: float | None = None) -> BuiltinMetric:
    """Return the built-in metric `name`, for a loss that does not imply its options.

    `task` says whether targets shaped like the outputs are "multiclass" or "multilabel". An output above
    `threshold` predicts a positive label: by default 0, for a logit, or 0.5 under a regression loss.
    """
    base_name, average, k = _parse_name(name)
    lookup_option("metric", base_name, _MODES)
    if task is not None:
        lookup_option("task", task, dict.fromkeys(["multiclass", "multilabel"]))
    return BuiltinMetric(name, base_name, average, k, task, threshold)


def get_builtin_mode(name: str) -> str | None:
    """Return "min" or "max" for a loss or a built-in metric, and None for any other name."""
    return "min" if name.rpartition("_")[2] == "loss" else _MODES.get(_parse_name(name)[0])


def _parse_name(name: str) -> tuple[str, Any, int]:
    """Return the base name, the average and k of a name such as `f1_macro` or `top_5_accuracy`."""
    if match := re.fullmatch(r"top_?([1-9][0-9]*)_accuracy", name):
        return "top_k_accuracy", None, int(match[1])
    base_name, _, average = name.rpartition("_")
    has_average = base_name in (*_CONFUSION_NAMES, *_RANKING_NAMES) and average in get_args(Average.__value__)
    return (base_name, average, 2) if has_average else (name, None, 2)


class MetricSet:
    """Named metrics under a loss for `task`. Statistics under any other name are those of a loss term."""

    def __init__(self, metrics: Metrics, task: Task | None) -> None:
        self.task, self.metrics = task, dict[str, Any]()
        self.predictions = PredictionCollector(is_binary=task == "multilabel")
        #: The built-in classification metrics, whose assumptions the trainer checks against the data.
        self.classification_metrics: list[BuiltinMetric] = []
        for name, metric in _list_named_metrics(metrics):
            if name in ("loss", *self.metrics, *NON_METRIC_KEYS):
                raise TensortreeError(
                    f"the metric name {name!r} is reserved or duplicated; pass metrics as {{name: metric}}"
                )
            metric = create_metric(metric) if isinstance(metric, str) else metric
            if isinstance(metric, BuiltinMetric):
                self.classification_metrics += (
                    [metric] if _MODES[metric.name] == "max" and metric.name != "r2" else []
                )
                metric = metric.resolve_metric(task)
            elif isinstance(metric, type) or not (
                callable(metric) or isinstance(metric, Metric | DatasetMetric)
            ):
                raise TensortreeError(
                    f"metrics: expected a name, a function or a Metric instance, found {metric!r}"
                )
            elif not isinstance(metric, Metric | DatasetMetric):
                metric = MeanMetric(functools.partial(call_loss_function, metric))
            self.metrics[name] = metric

    @property
    def is_rowwise(self) -> bool:
        """Whether every metric can be computed from a few rows of the outputs at a time."""
        return all(isinstance(metric, MeanMetric) for metric in self.metrics.values())

    def get_mode(self, name: str) -> str | None:
        """Return "min" or "max", whichever is better for the score `name`, or None if that is unknown."""
        return getattr(self.metrics.get(name), "mode", None) or get_builtin_mode(name)

    def compute_row_values(
        self,
        outputs: PyTree,
        targets: PyTree,
        postprocess: Callable[[Any], Any],
        excluded: Iterable[str] = (),
    ) -> dict[str, PyTree]:
        """Return the per-example values of each `MeanMetric` that is not `excluded`, and the predictions."""
        values = {}
        for name, metric in self.metrics.items():
            if isinstance(metric, MeanMetric) and name not in excluded:
                with prefix_errors(name):
                    values[name] = metric.function(
                        *self._select_inputs(metric, outputs, targets, postprocess)
                    )
        is_scalar = isinstance(targets, jax.Array) and targets.size == len(targets)
        if is_scalar and getattr(outputs, "shape", ())[:1] == targets.shape[:1]:
            inputs = self._select_inputs(self.predictions, outputs, targets, postprocess)
            values[PREDICTIONS_KEY] = self.predictions.pair_predictions(*inputs)
        return values

    def compute_statistics(
        self,
        outputs: PyTree,
        row_values: dict[str, PyTree],
        batch: Batch,
        original: Batch,
        postprocess: Callable[[Any], Any],
        train: bool,
    ) -> tuple[Statistics, dict[str, PyTree]]:
        """Return the statistics of one batch and, unless `train`, the rows that metrics collect.

        `batch` is `original` with weight 0 for ignored labels.
        """
        statistics, rows = {}, {}
        weights = jnp.ones(batch.size) if batch.loss_weights is None else batch.loss_weights
        weighted_batch = batch._replace(loss_weights=jax.tree.map(lambda leaf: leaf.astype(float), weights))
        for name, metric in self.metrics.items():
            with prefix_errors(name):
                if name in row_values:
                    aligned = select_aligned_batch(row_values[name], batch, original)
                    statistics[name] = sum_weighted(pair_with_weights(row_values[name], aligned))
                    continue
                metric_outputs, targets = self._select_inputs(metric, outputs, batch.y, postprocess)
                arguments = metric_outputs, weighted_batch._replace(y=targets)
                if hasattr(metric, "collect_rows") and not train:
                    rows[name] = metric.collect_rows(*arguments)
                elif hasattr(metric, "compute_statistics"):
                    result = metric.compute_statistics(*arguments)
                    statistics[name] = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), result)
        if row_values.get(PREDICTIONS_KEY) is not None and not train:
            rows[PREDICTIONS_KEY] = self.predictions.collect_rows(row_values[PREDICTIONS_KEY], batch)
        return statistics, rows | ({UNALIGNED_LABELS_KEY: ()} if UNALIGNED_LABELS_KEY in row_values else {})

    def merge_statistics(self, first: Statistics, second: Statistics) -> Statistics:
        """Return the statistics of two sets of batches together."""
        add = functools.partial(jax.tree.map, lambda a, b: a + b)
        return {
            name: getattr(self.metrics.get(name), "merge_statistics", add)(first[name], second[name])
            for name in first
        }

    def reduce_statistics(self, stacked: Statistics) -> Statistics:
        """Merge NumPy statistics along their first axis, in float64."""
        merged = jax.tree.map(lambda leaf: leaf.sum(0, dtype=np.float64), stacked)
        for name, statistics in stacked.items():
            if merge := getattr(self.metrics.get(name), "merge_statistics", None):
                leaves, structure = jax.tree.flatten(statistics)
                batches = zip(*(leaf.astype(np.float64) for leaf in leaves), strict=True)
                merged[name] = functools.reduce(
                    merge, (jax.tree.unflatten(structure, batch) for batch in batches)
                )
        return dict(merged)

    def compute_values(self, statistics: Statistics, rows: dict[str, PyTree]) -> dict[str, Any]:
        """Return the mean of each loss term, followed by the value of each metric."""
        terms = sorted(statistics.keys() - self.metrics.keys(), key=lambda name: (name != "loss", name))
        with np.errstate(all="ignore"):
            values = {name: statistics[name].total / statistics[name].weight for name in terms}
            for name, metric in self.metrics.items():
                if name in rows or name in statistics:
                    value = (
                        metric.reduce_rows(rows[name])
                        if name in rows
                        else metric.compute_value(statistics[name])
                    )
                    if np.shape(value) or isinstance(value, dict | None):
                        raise TensortreeError(
                            f"metric {name}: expected a scalar, found {describe_leaf(value)}"
                        )
                    values[name] = value
        return values

    def _select_inputs(
        self, metric: object, outputs: PyTree, targets: PyTree, postprocess: Callable[[Any], Any]
    ) -> tuple[PyTree, PyTree]:
        """Classes have no units, so only a regression's outputs and targets go through `postprocess`."""
        is_classification = self.task != "regression" and (self.task or has_label_targets(outputs, targets))
        if is_classification or getattr(metric, "uses_logits", False):
            return outputs, targets
        return postprocess(outputs), None if targets is None else postprocess(targets)


def _list_named_metrics(metrics: Metrics) -> list[tuple[str, MetricLike]]:
    if isinstance(metrics, Mapping):
        return list(metrics.items())

    def get_name(metric: MetricLike) -> str:
        if isinstance(metric, str | BuiltinMetric):
            return metric if isinstance(metric, str) else metric.full_name
        return getattr(metric, "__name__", type(metric).__name__ if isinstance(metric, Metric) else "metric")

    return [(get_name(metric), metric) for metric in ([metrics] if isinstance(metrics, str) else metrics)]
