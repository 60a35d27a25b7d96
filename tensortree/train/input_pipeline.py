"""The interface between training data and the loop, and its implementation for arrays."""

from collections.abc import Generator
from contextlib import nullcontext
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from tensortree.data.batches import Batch, as_batch, compute_fingerprint, take_rows
from tensortree.data.order import BatchOrder
from tensortree.data.prefetch import prefetch_items
from tensortree.errors import prefix_errors
from tensortree.objectives.weights import get_loss_weights
from tensortree.train.batch_validation import BatchValidator
from tensortree.train.blocks import Block, BlockBuilder, fits_on_device, get_block_capacity
from tensortree.train.devices import get_process_slice
from tensortree.train.loop_state import FitRange
from tensortree.train.state import TrainState
from tensortree.tree.leaves import count_bytes, get_shapes

CPU_VALIDATED_BYTES = 2 * 2**30  # larger arrays are validated as they stream


class InputPipeline(Protocol):
    #: The shapes of the first global batch and its mesh. For a loader, `open` sets them.
    batch_shapes: Batch
    mesh: Mesh | None
    #: `[mean, count]` of the nonzero loss weights, or None if they are all equal.
    initial_mean_weight: np.ndarray | None

    def get_identity(self) -> dict[str, Any]:
        """Return the settings that must be equal on resume. Checkpoints store it."""
        ...

    def get_last_step(self, fit_range: FitRange) -> int | None: ...

    def get_epoch(self, step: int) -> float | None: ...

    def open(self, fit_range: FitRange, step: int, stored_state: dict[str, Any]) -> Generator[Block]:
        """Return the blocks from `step` on. `stored_state` is an earlier result of `get_state(step)`."""
        ...

    def create_first_block(self, fit_range: FitRange) -> Block:
        """Return a block that begins with the fit's first batch."""
        ...

    def get_state(self, step: int) -> dict[str, Any]: ...


class ArrayPipeline:
    """Shuffled arrays. They stay on the device if they fit, and otherwise stream in the same order."""

    def __init__(self, data: Any, batch_size: int, state: TrainState, validator: BatchValidator) -> None:
        self.data, self.validator, config = as_batch(data), validator, validator.config
        self.order = BatchOrder(self.data.size, batch_size, np.asarray(state.key).tolist())
        self.batch_size = min(batch_size, self.data.size)
        is_capped = batch_size > self.data.size
        with prefix_errors(f"the data has only {self.data.size} rows") if is_capped else nullcontext():
            config.require_divisible(self.batch_size)
        self.batch_shapes = get_shapes(self.data, self.batch_size)
        microbatch_size = config.get_microbatch_size(self.batch_size)
        self.mesh = config.devices.select_mesh(config.model, state, microbatch_size, self.data.x)
        self.validated = (
            validator.validate_batch(self.data) if fits_on_device(self.data, CPU_VALIDATED_BYTES) else None
        )
        # Streaming costs little beside a step that is split over devices, and saves a copy on each.
        self.resident = None if self.mesh or not fits_on_device(self.data) else jax.device_put(self.validated)
        self.initial_mean_weight = _compute_mean_weight(self.data, config.model.traits.drops_time)

    def get_identity(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, **compute_fingerprint(self.data)}

    def get_last_step(self, fit_range: FitRange) -> int:
        if fit_range.epochs:
            return self.order.get_step_after_epochs(fit_range.start, fit_range.epochs)
        return fit_range.start + (fit_range.steps or 0)

    def get_epoch(self, step: int) -> float:
        return round(self.order.get_epoch_count(step), 3)

    def open(self, fit_range: FitRange, step: int, stored_state: dict[str, Any]) -> Generator[Block]:
        blocks = self._generate_blocks(fit_range, step)
        return prefetch_items(blocks) if self.resident is None else blocks

    def create_first_block(self, fit_range: FitRange) -> Block:
        return next(self._generate_blocks(FitRange(fit_range.start, None, 1), fit_range.start))

    def get_state(self, step: int) -> dict[str, Any]:
        return {}  # the order is a function of the seed and the step

    def _generate_blocks(self, fit_range: FitRange, step: int) -> Generator[Block]:
        last_step, is_streamed = self.get_last_step(fit_range), self.resident is None
        row_bytes = count_bytes(self.data) // self.data.size if is_streamed else 4
        capacity = get_block_capacity(self.batch_size * row_bytes)
        host_data = jax.tree.map(np.asarray, self.validated or self.data) if is_streamed else self.data
        while step < last_step:
            epoch_end = self.order.get_next_epoch_end(step) if fit_range.epochs else None
            batch_count = min(capacity, last_step - step, (epoch_end or last_step) - step)
            indices = self.order.get_indices(step, batch_count)
            step += batch_count
            if self.resident is not None:
                padded = jax.device_put(np.resize(indices.astype(np.int32), (capacity, self.batch_size)))
                yield Block(self.resident, padded, None, batch_count, step == epoch_end, step == last_step)
                continue
            indices = indices[:, get_process_slice(self.batch_size)]
            builder = BlockBuilder(get_shapes(host_data, indices.shape[1]), capacity, self.mesh)
            if self.validated:
                builder.gather_rows(host_data, indices.ravel())
            else:
                builder.append_rows(
                    self.validator.validate_batch(take_rows(host_data, indices.ravel()), indices.ravel())
                )
            yield builder.build_block(step == epoch_end, step == last_step)


def create_mean_weight(mean: float, count: float = np.inf) -> np.ndarray:
    """Return the step's `mean_weight`. With an infinite `count`, no batch changes the mean."""
    return np.array([mean, count], jax.dtypes.canonicalize_dtype(float))


def _compute_mean_weight(data: Batch, drops_time: bool) -> np.ndarray | None:
    if all(leaf.dtype == bool for leaf in jax.tree.leaves((data.mask, data.loss_weights))):
        return None
    weights = [np.asarray(leaf) for leaf in jax.tree.leaves(get_loss_weights(data, drops_time))]
    count = sum(map(np.count_nonzero, weights))
    mean = sum(leaf.sum(dtype=float) for leaf in weights) / max(count, 1)
    return None if mean == max(leaf.max() for leaf in weights) else create_mean_weight(mean)
