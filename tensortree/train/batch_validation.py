"""Checks on the host for data that a compiled program would process incorrectly without an error."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from tensortree.data.batches import IGNORED_LABEL, Batch
from tensortree.errors import TensortreeError
from tensortree.objectives import conventions
from tensortree.objectives.metric_set import UNALIGNED_LABELS_KEY
from tensortree.objectives.supervised import SupervisedObjective, check_unknown_targets
from tensortree.objectives.weights import get_loss_weights, is_array
from tensortree.ops.masks import expand_mask
from tensortree.train.analysis.model import ModelAnalysis
from tensortree.train.compilation import CompiledFunctions
from tensortree.train.state import TrainState
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree, describe_leaf, get_shapes, is_inexact
from tensortree.tree.paths import format_path
from tensortree.tree.placement import canonicalize_array


def canonicalize_dtypes[T](tree: T, copy: bool = False) -> T:
    """Convert `tree` to the dtypes that JAX will use. A copy is safe from writes while a program reads it."""

    def convert_leaf(keys: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        if (
            type(leaf) is np.ndarray and leaf.dtype == np.float32
        ):  # the common case, without formatting a path
            return leaf.copy() if copy else leaf
        return canonicalize_array(format_path(keys), leaf, copy)

    converted: T = jax.tree.map_with_path(convert_leaf, tree)
    return converted


class BatchValidator:
    """Validates batches for one model. It keeps no arrays, so it is safe on another thread.

    A user's objective decides the model's inputs, so with `batch_size` it is traced in place of the model.
    """

    def __init__(self, functions: CompiledFunctions, state: TrainState, batch_size: int | None) -> None:
        self.functions, self.config = functions, functions.config
        self.state = get_shapes(state.replace(opt_state=None))
        self.objective_batch_size = None if self.config.supervised_objective else batch_size
        self._analyses: dict[Any, ModelAnalysis] = {}

    def validate_batch(self, batch: Batch, row_indices: np.ndarray | None = None) -> Batch:
        """Return `batch` with canonical dtypes. `row_indices` locate its rows in the user's data."""
        batch = canonicalize_dtypes(batch)
        host_batch = jax.tree.map(np.asarray, batch)

        def require_valid(path: str, leaf: np.ndarray, is_valid: np.ndarray, expected: str) -> None:
            if not is_valid.all():
                first = np.unravel_index(is_valid.argmin(), is_valid.shape)
                index = [first[0] if row_indices is None else row_indices[first[0]], *first[1:]]
                raise TensortreeError(
                    f"{path}[{', '.join(map(str, index))}] is {leaf[first]}; expected {expected}"
                )

        analysis = self.analyze_batch(host_batch)
        self._validate_conventions(host_batch, analysis)
        for keys, leaf in jax.tree.leaves_with_path(host_batch._replace(y=None)):
            path = format_path(keys)
            # The extremes reveal a NaN or an infinity without a boolean array as large as the data.
            if is_inexact(leaf) and not np.isfinite([leaf.min(initial=0), leaf.max(initial=0)]).all():
                require_valid(path, leaf, np.isfinite(leaf), "a finite number")
            if path.startswith(("mask", "loss_weights", "positions")):
                require_valid(
                    path,
                    leaf,
                    leaf >= 0,
                    f"a {'position' if path == 'positions' else 'weight'} of at least 0",
                )
            if size := analysis.vocabulary_sizes.get(path):
                expected = f"an id from 0 to {size - 1}, the embedding's vocabulary"
                require_valid(path, leaf, (leaf >= 0) & (leaf < size), expected)
        weights = get_loss_weights(host_batch, self.config.model.traits.drops_time)
        for path, leaf in flatten({"y": host_batch.y}).items():
            if leaf is None:
                continue
            is_ignored = is_array(weights) and expand_mask(weights, leaf.shape) == 0
            for is_valid, expected in self._iterate_target_checks(leaf, host_batch):
                require_valid(path, leaf, is_valid | is_ignored, expected)
            if path == "y" and self.config.metrics.classification_metrics:
                self._validate_metrics(host_batch, leaf * ~is_ignored if is_array(weights) else leaf)
        return batch

    def analyze_batch(self, batch: Batch, model_only: bool = False) -> ModelAnalysis:
        """Return the analysis for inputs shaped like `batch`."""
        objective_batch_size = None if model_only else self.objective_batch_size
        row_count = min(batch.size, objective_batch_size) if objective_batch_size else 1
        batch = batch if objective_batch_size else batch._replace(y=None, loss_weights=None)
        leaves, structure = jax.tree.flatten(batch)
        signature = (
            objective_batch_size,
            row_count,
            structure,
            *((leaf.shape[1:], leaf.dtype) for leaf in leaves),
        )
        if signature not in self._analyses:
            _validate_sequence_fields(batch)
            shapes = get_shapes(batch, row_count)
            self._analyses[signature] = self.functions.analyze_model(
                self.state, shapes, bool(objective_batch_size)
            )
        return self._analyses[signature]

    def _iterate_target_checks(self, y: np.ndarray, batch: Batch) -> Iterator[tuple[np.ndarray, str]]:
        """Yield which targets are valid for each phase, and a description of a valid one."""
        for objective in (phase.objective for phase in self.config.phases):
            if isinstance(objective, SupervisedObjective):
                analysis = self.analyze_batch(batch, model_only=True)
                conventions.validate_logits(objective.task, analysis.final_activation)
                yield objective.check_targets(y, analysis.outputs)
            else:
                yield check_unknown_targets(y, may_be_labels=is_array(batch.y))
        if self.objective_batch_size and UNALIGNED_LABELS_KEY in self.analyze_batch(batch).outputs[1]:
            yield (
                (y != IGNORED_LABEL) | is_inexact(y),
                (
                    "no ignored label, as the objective's values lack the shape of y. Shift y in the "
                    "data instead of in the objective"
                ),
            )

    def _validate_metrics(self, batch: Batch, y: np.ndarray) -> None:
        try:
            analysis = self.analyze_batch(batch, model_only=True)
        except (TensortreeError, TypeError, KeyError, IndexError):  # the objective builds other model inputs
            return
        conventions.validate_classification_metrics(
            self.config.metrics, analysis.outputs, analysis.final_activation, y
        )

    def _validate_conventions(self, batch: Batch, analysis: ModelAnalysis) -> None:
        """Reject conventions of other libraries that would train here, to a wrong result."""
        if analysis.broadcasts_targets:
            raise TensortreeError(
                "the objective broadcasts (N, 1) against (N,) with the targets, which compares every example "
                "with every other. Give both one shape, as in apply(batch.x)[:, 0] - batch.y."
            )
        mask, x = batch.mask, batch.x
        has_time = isinstance(x, np.ndarray) and x.ndim == (3 if is_inexact(x) else 2)
        is_integer_vector = isinstance(mask, np.ndarray) and mask.ndim == 1 and mask.dtype.kind in "iu"
        if has_time and is_integer_vector and self.config.model.traits.takes_sequences and mask.max() > 1:
            raise TensortreeError(
                "a mask of one integer for each sequence looks like lengths. Pass those as "
                "np.arange(time) < lengths[:, None], and weights as floats."
            )


def _validate_sequence_fields(batch: Batch) -> None:
    fields: dict[str, PyTree] = {"segment_ids": batch.segment_ids, "positions": batch.positions}
    for name, value in fields.items():
        is_integer_matrix = is_array(value) and value.ndim == 2 and value.dtype.kind in "iu"
        if value is not None and not (
            is_integer_matrix and any(x.shape[:2] == value.shape for x in jax.tree.leaves(batch.x))
        ):
            raise TensortreeError(
                f"{name}: expected integers shaped [batch, time] like x, found {describe_leaf(value)}"
            )
