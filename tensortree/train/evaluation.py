"""Passes over data without training."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tensortree import distributed
from tensortree.data.batches import (
    Batch,
    as_batch,
    compute_fingerprint,
    is_array_data,
    split_into_batches,
    take_rows,
)
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.objectives.metric_set import PREDICTIONS_KEY
from tensortree.optim.evaluation_params import get_evaluation_params
from tensortree.train.batch_validation import BatchValidator, canonicalize_dtypes
from tensortree.train.blocks import fits_on_device
from tensortree.train.devices import create_global_block, get_process_slice
from tensortree.train.loaders import open_loader
from tensortree.train.state import TrainState
from tensortree.tree.leaves import PyTree, count_bytes

MIN_BATCHES_FOR_CORES = 4  # fewer would not amortize copying the parameters to each core
MAX_VALIDATION_BATCH_SIZE, VALIDATION_BATCH_VALUES = 512, 2**22
BLOCK_LENGTHS = (16, 4)  # few, because each is compiled separately
MAX_BLOCK_BYTES, MAX_BLOCK_VALUES = 2**22, 2**31  # Ctrl-C waits for the running block


class EvaluationBlock(NamedTuple):
    """Batches for one compiled call. Padding rows repeat real ones."""

    data: Batch
    is_valid_row: Any  # [batches, rows]


class EvaluationBatches:
    """Arrays or a loader's batches, in as few shapes as possible, which the devices can share."""

    def __init__(self, data: Any, batch_size: int, validator: BatchValidator) -> None:
        self.is_array_data = is_array_data(data)
        self.data = as_batch(data) if self.is_array_data else data
        self.batch_size, self.validator, self.config = batch_size, validator, validator.config
        self.pads_batches = self.config.pads_evaluation_batches or not validator.objective_batch_size
        self.mesh = self.config.devices.mesh
        #: Sums over a loader's first pass, which do not depend on its order. None until that pass ends.
        self.digest: np.ndarray | None = None
        self.resident: list[EvaluationBlock] | None = None
        if self.is_array_data and self.data.size >= MIN_BATCHES_FOR_CORES * batch_size:
            self.mesh = self.config.devices.select_mesh(
                self.config.model, validator.state, batch_size, self.data.x
            )

    def __iter__(self) -> Iterator[EvaluationBlock]:
        if self.resident:
            return iter(self.resident)
        blocks = self._generate_array_blocks() if self.is_array_data else self._generate_loader_blocks()
        return (create_global_block(block, self.mesh) if self.mesh else block for block in blocks)

    def evaluate(
        self, state: TrainState, with_predictions: bool = False
    ) -> tuple[dict[str, float], np.ndarray]:
        """Return the scores, and `with_predictions` the targets and predictions as two rows, if scalar."""
        metrics = self.config.metrics
        results = [result for result, _ in self._map_blocks(self.validator.functions.evaluate_block, state)]
        stacked = (
            jax.tree.map(_concatenate_statistics, *(result[0] for result in results)) if results else None
        )
        if not stacked or not stacked["loss"].weight.any():
            raise TensortreeError("nothing to evaluate: the data is empty or exhausted, or every weight is 0")
        rows = {
            name: jax.tree.map(_concatenate_blocks, *(result[1][name] for result in results))
            for name in results[0][1]
            if (with_predictions or name != PREDICTIONS_KEY) and all(name in result[1] for result in results)
        }
        values = metrics.compute_values(metrics.reduce_statistics(stacked), rows)
        predictions = (
            metrics.predictions.reduce_rows(rows[PREDICTIONS_KEY])
            if PREDICTIONS_KEY in rows
            else np.zeros((2, 0))
        )
        return {name: float(value) for name, value in values.items()}, predictions

    def predict(self, state: TrainState) -> PyTree:
        """Return the outputs for all real rows."""
        results = list(self._map_blocks(self.validator.functions.predict_block, state))
        if not results:
            raise TensortreeError("nothing to predict: the loader is empty or exhausted")

        outputs = jax.tree.map(_concatenate_blocks, *(outputs for outputs, _ in results))
        if self.is_array_data:  # all padding rows are at the end
            return take_rows(outputs, slice(self.data.size))
        is_valid_row = np.concatenate([distributed.gather_to_host(flags).ravel() for _, flags in results])
        return take_rows(outputs, is_valid_row)

    def _map_blocks(self, function: Callable[..., PyTree], state: TrainState) -> Iterator[tuple[PyTree, Any]]:
        """Yield each block's results and `is_valid_row`. The next block is read while the device computes."""
        params = get_evaluation_params(state.params, state.opt_state)
        state = state.replace(params=params, opt_state=None, extras=state.extras)
        devices, synchronize = self.config.devices, self.validator.functions.synchronize_results
        state = state if self.mesh == devices.mesh else devices.copy_state(state, self.mesh)
        pending, batch_index = None, 0

        try:
            for block in self:
                previous = synchronize(pending, self.mesh)
                pending = function(state, *block, np.int32(batch_index), mesh=self.mesh), block.is_valid_row
                batch_index += len(block.is_valid_row)
                if previous is not None:
                    yield jax.tree.map(np.asarray, previous[0]), previous[1]
        finally:
            synchronize(pending, self.mesh)
        if pending is not None:
            yield jax.tree.map(np.asarray, pending[0]), pending[1]

    def _generate_array_blocks(self) -> Iterator[EvaluationBlock]:
        data = jax.tree.map(distributed.gather_to_host, self.data)
        size, device_count = min(self.batch_size, data.size), self.mesh.size if self.mesh else 1
        if self.pads_batches:
            # Small data takes a power of two, so that calls with many sizes share a few compilations.
            size = -(-min(self.batch_size, 1 << (data.size - 1).bit_length()) // device_count) * device_count
        row_count = data.size if self.pads_batches else data.size - data.size % size
        stride = size * self._select_block_length(data, size)
        for start in range(0, row_count, stride):
            end = start + stride
            offsets = np.arange(start, end).reshape(-1, size)[:, get_process_slice(size)]
            indices = np.where(
                offsets < row_count, offsets, start + (offsets - start) % (row_count - start)
            ).ravel()
            is_contiguous = end <= row_count and distributed.is_single_process()
            rows = self.validator.validate_batch(
                take_rows(data, slice(start, end) if is_contiguous else indices), indices
            )
            yield EvaluationBlock(split_into_batches(rows, len(offsets)), offsets < row_count)
        if row_count < data.size:
            rows = self.validator.validate_batch(
                take_rows(data, slice(row_count, None)), np.arange(row_count, data.size)
            )
            yield EvaluationBlock(split_into_batches(rows, 1), np.ones((1, rows.size), bool))

    def _generate_loader_blocks(self) -> Iterator[EvaluationBlock]:
        """Each process has its own loader. One that is exhausted first repeats a batch at weight 0."""
        size, batch, device_count = 0, None, len(self.mesh.local_devices) if self.mesh else 1
        digest: Any = 0
        with open_loader(self.data, seed=[0]) as items:
            for index in itertools.count():
                valid_count = 0
                for item in itertools.islice(items, 1):
                    with prefix_errors(f"batch {index}"):
                        batch = canonicalize_dtypes(self.validator.validate_batch(as_batch(item)), copy=True)
                    valid_count = batch.size
                    digest += self._compute_digest(batch) if self.digest is None else 0
                if not (max_count := int(distributed.allgather_integers(valid_count).max())):
                    self.digest = digest if self.digest is None else self.digest
                    return
                if batch is None:
                    raise TensortreeError("this process's loader is empty, while another's is not")
                size = (
                    max(size, -(-max_count // device_count) * device_count)
                    if self.pads_batches
                    else valid_count
                )
                padded = batch if batch.size == size else take_rows(batch, np.arange(size) % batch.size)
                yield EvaluationBlock(split_into_batches(padded, 1), np.arange(size)[None] < valid_count)

    def _compute_digest(self, batch: Batch) -> np.ndarray:
        return np.zeros(0)

    def _select_block_length(self, data: Batch, batch_size: int) -> int:
        """Return the number of batches to evaluate in one compiled call."""
        analysis = self.validator.analyze_batch(data)
        row_bytes = max(count_bytes(data) // data.size + count_bytes(analysis.outputs), 1)
        max_rows = min(data.size, MAX_BLOCK_BYTES // row_bytes, MAX_BLOCK_VALUES // analysis.values_per_row)
        lengths = [length for length in BLOCK_LENGTHS if length * batch_size <= max_rows]
        return max(lengths) if lengths and not analysis.is_slow_in_loop else 1


class ValidationBatches(EvaluationBatches):
    """Data to evaluate repeatedly. Arrays that fit are validated and moved to the device once."""

    def __init__(self, data: Any, training_batch_size: int, validator: BatchValidator) -> None:
        if isinstance(data, Iterator):
            raise TensortreeError("an iterator can be read only once; pass arrays or a list of batches")
        super().__init__(data, select_validation_batch_size(data, training_batch_size, validator), validator)
        if self.is_array_data and fits_on_device(self.data):
            self.resident = list(self) if self.mesh else jax.device_put(list(self))

    def _compute_digest(self, batch: Batch) -> np.ndarray:
        fields = [[np.asarray(leaf) for leaf in jax.tree.leaves(field)] for field in (batch.x, batch.y)]
        return np.array(
            [batch.size, *(sum(np.nansum(abs(leaf), dtype=float) for leaf in leaves) for leaves in fields)]
        )

    def get_identity(self) -> dict[str, str]:
        fingerprint = compute_fingerprint(self.data) if self.is_array_data else {}
        return {f"validation {path}": text for path, text in fingerprint.items()}


def select_validation_batch_size(data: Any, training_batch_size: int, validator: BatchValidator) -> int:
    """Return the training microbatch size, which is known to fit, or more if rows take little memory."""
    size = validator.config.get_microbatch_size(training_batch_size)
    if not is_array_data(data) or validator.objective_batch_size:  # an objective may depend on the size
        return size
    values_per_row = validator.analyze_batch(as_batch(data)).values_per_row
    power_of_two = 1 << (VALIDATION_BATCH_VALUES // values_per_row).bit_length() >> 1  # cores can share it
    return max(size, min(MAX_VALIDATION_BATCH_SIZE, power_of_two))


def _concatenate_statistics(*blocks: np.ndarray) -> np.ndarray:
    if len(shapes := {block.shape[1:] for block in blocks}) > 1:
        raise TensortreeError(
            f"a metric's statistics must have one shape for all batches, found {sorted(shapes)}"
        )
    return np.concatenate(blocks)


def _concatenate_blocks(*blocks: np.ndarray) -> np.ndarray:
    """Join `[batches, rows, ...]` arrays into `[rows, ...]`. Shorter sequences are padded with zeros."""
    shape = np.max([block.shape[2:] for block in blocks], axis=0).astype(int)

    def pad_block(block: np.ndarray) -> np.ndarray:
        widths = [(0, 0), (0, 0), *((0, missing) for missing in shape - block.shape[2:])]
        return np.pad(block, widths) if block.shape[2:] != tuple(shape) else block

    return np.concatenate([batch for block in blocks for batch in pad_block(block)])
