"""The report data that requires the model or the dataset, and is therefore computed during the run."""

import jax
import numpy as np

from tensortree import tree
from tensortree.errors import TensortreeError
from tensortree.experiment.config.components import Component
from tensortree.experiment.config.document import JsonObject
from tensortree.experiment.config.optimizers import list_base_optimizers
from tensortree.experiment.config.resolution import ResolvedConfig
from tensortree.experiment.runs.assembly import TrainingSetup
from tensortree.experiment.runs.run_description import describe_leaf_optimizers
from tensortree.experiment.runs.sampling import generate_text
from tensortree.tree.leaves import PyTree

LEARNING_RATE_POINTS = 200
MAX_SCATTER_POINTS = 600
MAX_CLASSES = 20
SAMPLE_LENGTH = 300


def build_start_record(config: ResolvedConfig, params: PyTree, step: int) -> JsonObject:
    """Return the timeline record with each leaf's shape and optimizer, and learning rates from `step`."""
    last_step = max(step, config.total_steps)
    steps = np.unique(np.linspace(step, last_step, LEARNING_RATE_POINTS).astype(np.int32))
    learning_rates = {}
    for optimizer in list_base_optimizers(config.optimizer):
        rate = optimizer.arguments.get("learning_rate")
        if isinstance(rate, Component):
            rate = jax.jit(jax.vmap(rate.call_factory(steps=config.total_steps)))(steps)
        elif not isinstance(rate, int | float):  # A user-defined optimizer can take any type of value.
            continue
        values = np.broadcast_to(rate, steps.shape).tolist()
        name = optimizer.keys[-1] if len(optimizer.keys) > 1 else optimizer.type
        learning_rates[name] = [[x, float(f"{y:.4g}")] for x, y in zip(steps.tolist(), values, strict=True)]
    leaves = tree.flatten(params)
    leaf_records = {
        path: {"shape": list(np.shape(leaves[path])), "rule": description}
        for path, description in describe_leaf_optimizers(config.optimizer, params).items()
    }
    return {"step": step, "learning_rates": learning_rates, "tree": leaf_records}


def compute_outcomes(setup: TrainingSetup, predictions: dict[str, np.ndarray]) -> JsonObject:
    """Return the contents of `outcomes.json`: generated text, a confusion matrix or a scatter plot's points.

    `predictions` has an array of shape `[2, examples]` for each split: the targets and the predictions.
    """
    dataset = setup.dataset
    if dataset.vocabulary:
        return _generate_sample(setup, dataset.vocabulary)
    if setup.config.objective and setup.config.model.arguments.get("outputs") not in (
        None,
        1,
        dataset.classes,
    ):
        return {}  # The outputs are not predictions of the targets.
    for split_name, (actual, predicted) in predictions.items():
        if len(actual) and dataset.classes:
            return {"split": split_name, **_compute_confusion_matrix(actual, predicted, dataset.labels)}
        if len(actual):
            rows = np.unique(np.linspace(0, len(actual) - 1, MAX_SCATTER_POINTS).astype(int))
            return {"split": split_name, "points": np.stack([actual, predicted], 1)[rows].tolist()}
    return {}


def _compute_confusion_matrix(
    actual: np.ndarray, predicted: np.ndarray, labels: list[str] | None
) -> JsonObject:
    """Return the matrix of the `MAX_CLASSES` most frequent classes; the others share one row and column."""
    classes, inverse, counts = np.unique([actual, predicted], return_inverse=True, return_counts=True)
    frequent = np.sort(np.argsort(-counts, kind="stable")[:MAX_CLASSES])
    names = [labels[i] if labels and i < len(labels) else str(i) for i in classes[frequent].astype(int)]
    names += ["(others)"] * (len(frequent) < len(classes))
    matrix_indices = np.full(len(classes), len(frequent))
    matrix_indices[frequent] = range(len(frequent))
    matrix = np.zeros((len(names), len(names)), int)
    np.add.at(matrix, tuple(matrix_indices[inverse.reshape(2, -1)]), 1)
    return {"labels": names, "confusion": matrix.tolist()}


def _generate_sample(setup: TrainingSetup, vocabulary: str) -> JsonObject:
    if len(setup.trainer.devices) > 1:
        return {}
    model, state = setup.trainer.model, setup.state.averaged()
    try:
        text = generate_text(
            setup.config,
            model,
            state.params,
            state.model_state,
            vocabulary,
            "",
            SAMPLE_LENGTH,
            temperature=0.8,
        )
    except TensortreeError:  # The model does not support incremental decoding.
        return {}
    return {"sample": text}
