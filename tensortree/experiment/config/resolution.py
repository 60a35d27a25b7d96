"""Inference of the config values that depend on the dataset."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tensortree.data import Buckets, Dataset
from tensortree.data.batches import Batch, as_batch, get_length, is_array_data, take_rows
from tensortree.data.dataset import Split
from tensortree.data.order import BatchOrder
from tensortree.errors import TensortreeError
from tensortree.experiment.config.config import TOP_LEVEL_TRAINER_KEYS, TRAIN_TRAINER_KEYS, Config
from tensortree.objectives.metric_set import Metrics, MetricSet
from tensortree.train.loaders import open_loader
from tensortree.tree.leaves import get_shapes


@dataclass(frozen=True)
class ResolvedConfig(Config):
    """A config whose task, loss, metrics, model sizes and step count are determined."""

    metrics: Metrics
    total_steps: int

    def get_trainer_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `Trainer` that the config sets."""
        return {
            "loss": self.loss,
            "objective": self.objective,
            "metrics": self.metrics,
            **{name: self.train[name] for name in TRAIN_TRAINER_KEYS},
            **{name: self.top_level[name] for name in TOP_LEVEL_TRAINER_KEYS},
        }


def resolve_config(config: Config, dataset: Dataset, example: Batch) -> ResolvedConfig:
    """Return `config` with its unset values inferred from `dataset` and one training `example`."""
    data = config.data
    if data.arguments.get("task") is None:  # Storing the task prevents a small file from changing it later.
        data = data.replace_arguments(task="classification" if dataset.classes else "regression")
    default_loss: str | None
    default_loss, default_metric = ("cross_entropy", "accuracy") if dataset.classes else ("mse", "rmse")
    default_metrics = ["perplexity" if dataset.vocabulary else default_metric]
    if config.objective:  # It need not predict the targets, so no metric applies by default.
        default_loss, default_metrics = None, []
    metrics = tuple(default_metrics) if config.metrics is None else config.metrics
    train = {**config.train, "loss": config.train["loss"] or default_loss}
    if train["metrics"] is None:
        train["metrics"] = default_metrics
    if train["monitor"] != "loss":  # Reports rank by the stored mode without importing the metric.
        train["mode"] = train["mode"] or MetricSet(metrics, None).get_mode(train["monitor"])
    model_sizes = _infer_model_sizes(dataset, example, train["loss"])
    resolved_fields: dict[str, Any] = {
        "data": data,
        "model": config.model.inject_arguments(**model_sizes, seed=config.seed),
        "train": train,
        "loss": config.loss or default_loss,
        "metrics": metrics,
        "total_steps": _count_total_steps(config, dataset),
    }
    return ResolvedConfig(**vars(config) | resolved_fields)


def get_first_example(split: Split) -> Batch:
    """Return a batch with the first row of an array split, or of a loader's first batch."""
    if is_array_data(split):
        return take_rows(as_batch(split), slice(1))
    with open_loader(split, seed=[0]) as batches:
        return take_rows(as_batch(next(batches, ())), slice(1))


def _count_total_steps(config: Config, dataset: Dataset) -> int:
    if config.train["steps"]:
        return int(config.train["steps"])
    epochs: int = config.train["epochs"]
    if is_array_data(dataset.train):
        return BatchOrder(as_batch(dataset.train).size, config.batch_size, []).get_step_after_epochs(
            0, epochs
        )
    if (batch_count := get_length(dataset.train)) is None:
        with config.document.locate_errors(("train", "epochs")):
            raise TensortreeError("the data loader has no length; set train.steps instead")
    return batch_count * epochs


def _infer_model_sizes(dataset: Dataset, example: Batch, loss_name: str | None) -> dict[str, int | None]:
    x_shape, y_shape = (getattr(array, "shape", ()) for array in (example.x, example.y))
    has_token_ids = len(x_shape) == 2 and example.x.dtype.kind in "iu"
    per_step = len(y_shape) == (2 if dataset.classes else 3) and y_shape[:2] == x_shape[:2]
    output_count = dataset.classes or math.prod(y_shape[1 + per_step :])
    has_single_logit = dataset.classes == 2 and loss_name == "binary_cross_entropy"
    model_input = get_shapes(example.x)
    if dataset.preprocess:
        model_input = jax.eval_shape(dataset.preprocess, model_input)
    return {
        "outputs": 1 if has_single_logit else output_count,
        "vocabulary": len(dataset.vocabulary or "") or (_count_token_ids(dataset) if has_token_ids else None),
        "per_step": per_step,
        "inputs": getattr(model_input, "shape", (None,))[-1],
    }


def _count_token_ids(dataset: Dataset) -> int | None:
    """Return the largest token id in the array splits plus 1, or None if all splits are loaders."""
    arrays = [
        array
        for split in (dataset.train, *dataset.get_held_out_splits().values())
        for array in (split.x if isinstance(split, Buckets) else split[:1] if is_array_data(split) else [])
    ]
    return max((int(np.max(array)) + 1 for array in arrays), default=None)
