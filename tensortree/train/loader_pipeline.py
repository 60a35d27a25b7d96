"""The input pipeline for a loader: assembled batches in the loader's order. One pass is an epoch."""

import itertools
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tensortree import distributed
from tensortree.data.batches import Batch, as_batch, compute_checksum, get_length, take_rows
from tensortree.data.prefetch import prefetch_items
from tensortree.data.sequences import Buckets
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.train.batch_validation import BatchValidator
from tensortree.train.blocks import Block, BlockBuilder, get_block_capacity
from tensortree.train.devices import get_process_slice
from tensortree.train.input_pipeline import create_mean_weight
from tensortree.train.loaders import get_loader_state, has_independent_passes, open_loader
from tensortree.train.loop_state import FitRange
from tensortree.train.state import TrainState
from tensortree.tree.leaves import count_bytes, get_shapes

MAX_SHAPES_WITHOUT_WARNING = 10
DIGESTED_BATCH_COUNT, DIGEST_SAMPLE_SIZE, DIGEST_TOLERANCE = 64, 4096, 1e-5
SNAPSHOT_INTERVAL_SECONDS = 0.25
MAX_SNAPSHOT_COUNT = 32  # enough to span the blocks that are read ahead


class LoaderPosition(NamedTuple):
    step: int
    pass_index: int  # within the fit
    pass_start: int  # the step at which that pass began
    state: Any = None  # from `get_loader_state`


class LoaderItem(NamedTuple):
    step: int  # after training on it
    batch_index: int  # within the pass
    data: Any


class PassEnd(NamedTuple):
    step: int
    ends_fit: bool


class LoaderPipeline:
    """The loader is read on one thread only, from its first batch on."""

    batch_shapes: Batch
    mesh: Mesh | None

    def __init__(self, loader: Any, state: TrainState, validator: BatchValidator) -> None:
        self.loader, self.validator, self.length = loader, validator, get_length(loader)
        self.state_shapes, self.seed = get_shapes(state), np.asarray(state.key).tolist()
        self.is_bucketed = isinstance(loader, Buckets)
        self.initial_mean_weight: np.ndarray | None = create_mean_weight(0, 0)
        self._seen_shapes: set[Any] = set()
        self._digests: dict[str, list[float]] = {}
        self._initial_state: Any = None
        self._snapshots: deque[LoaderPosition] = deque(maxlen=MAX_SNAPSHOT_COUNT)

    def get_identity(self) -> dict[str, Any]:
        return {"batches": self.length}

    def get_last_step(self, fit_range: FitRange) -> int | None:
        steps = (
            fit_range.steps if fit_range.epochs is None else self.length and self.length * fit_range.epochs
        )
        return None if steps is None else fit_range.start + steps

    def get_epoch(self, step: int) -> float | None:
        return round(step / self.length, 3) if self.length else None

    def open(self, fit_range: FitRange, step: int, stored_state: dict[str, Any]) -> Generator[Block]:
        if isinstance(self.loader, Iterator) and (fit_range.epochs or 0) > 1:
            raise TensortreeError(
                f"an iterator can be read only once, so it cannot give epochs={fit_range.epochs}. "
                "Pass a list, an object whose __iter__ restarts, or steps= instead."
            )
        # Each process has another shard, and the checkpoint has only the first process's.
        is_comparable = (
            stored_state.get("process_count") == jax.process_count() and distributed.is_primary_process()
        )
        stored_state = stored_state if is_comparable else {}
        self._digests, self._initial_state = (
            dict(stored_state.get("digests", {})),
            stored_state.get("initial"),
        )
        snapshot = stored_state.get("snapshot")
        blocks: Any = prefetch_items(
            self._generate_blocks(fit_range, step, snapshot and LoaderPosition(*snapshot))
        )
        next(blocks)  # waits until the loader has reached `step`
        self.batch_shapes = get_shapes(self._first_batch, self._first_batch.size * jax.process_count())
        self.mesh = self._select_mesh(self._first_batch)
        return blocks  # type: ignore[no-any-return]

    def create_first_block(self, fit_range: FitRange) -> Block:
        builder = self._create_builder(self._first_batch)
        builder.append_rows(self._first_batch)
        return builder.build_block()

    def get_state(self, step: int) -> dict[str, Any]:
        while len(self._snapshots) > 1 and self._snapshots[1].step <= step:
            self._snapshots.popleft()
        snapshot = self._snapshots[0] if self._snapshots and self._snapshots[0].step <= step else None
        state = {"digests": dict(self._digests), "initial": self._initial_state, "snapshot": snapshot}
        return state | {"process_count": jax.process_count()}

    def _generate_blocks(
        self, fit_range: FitRange, resume_step: int, snapshot: LoaderPosition | None
    ) -> Generator[Block | None]:
        """Yield None once the loader has reached `resume_step`, and then the blocks."""
        start = fit_range.start
        items = self._generate_items(fit_range, LoaderPosition(start, 0, start, self._initial_state))
        first_item = next(items)
        assert isinstance(first_item, LoaderItem)  # an empty pass raises
        self._first_batch = jax.tree.map(np.array, self._prepare_batch(first_item))
        remaining: Iterator[LoaderItem | PassEnd] = itertools.chain([first_item], items)
        position = snapshot or self._find_pass_start(start, resume_step)
        if position.step > start:
            if not snapshot:  # skipped batches still have their digests compared
                deque(itertools.islice(items, DIGESTED_BATCH_COUNT - 1), maxlen=0)
            items.close()
            self._snapshots.clear()
            remaining = self._generate_items(fit_range, position)
        remaining = itertools.dropwhile(lambda item: item.step <= resume_step, remaining)
        next_items = list(itertools.islice(remaining, 1))  # replays the batches that were trained on
        yield None
        builder = None
        for item in itertools.chain(next_items, remaining):
            if isinstance(item, PassEnd):
                if builder:
                    yield builder.build_block(fit_range.epochs is not None, item.ends_fit)
                builder = None
                continue
            batch = self._prepare_batch(item)
            if builder and not builder.accepts_batch(batch):
                yield builder.build_block()
                builder = None
            builder = builder or self._create_builder(batch)
            builder.append_rows(batch)

    def _find_pass_start(self, start: int, resume_step: int) -> LoaderPosition:
        """Return the latest position from which a replay reaches `resume_step`."""
        can_skip_passes = self.is_bucketed or has_independent_passes(self.loader)
        if not (self.length and can_skip_passes and resume_step - start > DIGESTED_BATCH_COUNT):
            return LoaderPosition(start, 0, start)
        pass_index = (resume_step - start - 1) // self.length
        return LoaderPosition(start + pass_index * self.length, pass_index, start + pass_index * self.length)

    def _generate_items(
        self, fit_range: FitRange, position: LoaderPosition
    ) -> Generator[LoaderItem | PassEnd]:
        """Yield the loader's items from `position` to the fit's end, and a `PassEnd` after each pass."""
        step, first_pass, pass_start, state = position
        last_step = None if fit_range.steps is None else fit_range.start + fit_range.steps
        for pass_index in itertools.count(first_pass):
            if step == last_step or pass_index == fit_range.epochs:
                return
            seed = [*self.seed, pass_start]
            source = self.loader.iterate_shuffled(seed) if self.is_bucketed else self.loader
            epoch = pass_index + (-(-fit_range.start // self.length) if self.length else fit_range.start)
            with open_loader(source, seed, epoch, state) as iterator:
                snapshot_time = self._take_snapshot(iterator, LoaderPosition(step, pass_index, pass_start))
                # islice, so that the user's iterator is not read past the last batch needed.
                for item in itertools.islice(iterator, None if last_step is None else last_step - step):
                    self._check_digest(step - fit_range.start, item, is_first_pass=pass_index == 0)
                    step += 1
                    yield LoaderItem(step, step - pass_start - 1, item)
                    if time.monotonic() > snapshot_time and step - pass_start != self.length:
                        snapshot_time = self._take_snapshot(
                            iterator, LoaderPosition(step, pass_index, pass_start)
                        )
            if step == pass_start:
                raise TensortreeError(
                    f"the data was exhausted after {step - fit_range.start} batches of this fit"
                )
            yield PassEnd(step, step == last_step or pass_index + 1 == fit_range.epochs)
            pass_start, state = step, None

    def _take_snapshot(self, iterator: Iterator[Any], position: LoaderPosition) -> float:
        """Save the loader's own state, if it has one. Return the time at which the next one is due."""
        started = time.monotonic()
        if not distributed.is_single_process() or (state := get_loader_state(self.loader, iterator)) is None:
            return np.inf
        self._initial_state = state if self._initial_state is None else self._initial_state
        self._snapshots.append(position._replace(state=state))
        return time.monotonic() + max(SNAPSHOT_INTERVAL_SECONDS, 50 * (time.monotonic() - started))

    def _check_digest(self, index: int, item: Any, is_first_pass: bool) -> None:
        """Record a digest of the fit's first batches and of each power of two, or compare the stored one."""
        if index >= DIGESTED_BATCH_COUNT and index.bit_count() != 1:
            return
        with prefix_errors(f"batch {index}"):
            digest = _compute_digest(as_batch(item))
        stored = self._digests.setdefault(str(index), digest)
        if len(stored) == len(digest) and np.allclose(stored, digest, 0, DIGEST_TOLERANCE):
            return
        if is_first_pass:
            raise TensortreeError(
                f"the checkpoints contain a run with other data: batch {index} of the loader has changed. "
                "Seed the loader or use another directory; or, to continue with the new batches, pass "
                'Checkpoints(directory, allow_changes=["data"]).'
            )
        self._digests = {key: value for key, value in self._digests.items() if int(key) < index}
        warnings.warn(
            f"the loader's first pass is unchanged, but batch {index} is not, so the run continues in "
            "another order. For an exact resume, give the loader its own random number generator.",
            stacklevel=1,
        )

    def _prepare_batch(self, item: LoaderItem) -> Batch:
        """Validate `item`. Every process has the same buckets and takes its rows, but has its own loader."""
        with prefix_errors(f"batch {item.batch_index}"):
            batch = as_batch(item.data)
            if not self._seen_shapes:
                self.validator.config.require_divisible(
                    batch.size * (1 if self.is_bucketed else jax.process_count())
                )
            if self.is_bucketed and not distributed.is_single_process():
                batch = take_rows(batch, get_process_slice(batch.size))
            return self.validator.validate_batch(batch)

    def _select_mesh(self, batch: Batch) -> Mesh | None:
        config = self.validator.config
        return config.devices.select_mesh(
            config.model, self.state_shapes, config.get_microbatch_size(batch.size), batch.x
        )

    def _create_builder(self, batch: Batch) -> BlockBuilder:
        shapes, known_count = get_shapes(batch), len(self._seen_shapes)
        self._seen_shapes.add(tuple(jax.tree.leaves(shapes)))
        if self.is_bucketed:  # the shape changes from batch to batch, so a larger block would stay empty
            return BlockBuilder(shapes, 1, self._select_mesh(batch))
        if known_count == MAX_SHAPES_WITHOUT_WARNING < len(self._seen_shapes):
            warnings.warn(
                f"the batches have more than {MAX_SHAPES_WITHOUT_WARNING} shapes, and each is compiled "
                "separately. data.Buckets and data.pad pad sequences to a few lengths.",
                stacklevel=1,
            )
        checksum = 0 if known_count or distributed.is_single_process() else int(compute_checksum(batch), 16)
        return BlockBuilder(
            shapes, get_block_capacity(count_bytes(batch)), self._select_mesh(batch), checksum
        )


def _compute_digest(batch: Batch) -> list[float]:
    """Return the log magnitude and a normalized projection of each array. Rounding barely changes them."""
    digest = []
    for leaf in jax.tree.leaves(batch):
        if leaf.dtype.kind in "biufV":
            sample = np.asarray(leaf).ravel()[:: leaf.size // DIGEST_SAMPLE_SIZE | 1]
            sample = np.nan_to_num(sample.astype(float), posinf=0, neginf=0)
            norm = np.linalg.norm(sample) or 1.0
            digest += [float(np.log(norm)), float(sample @ np.cos(np.arange(len(sample)) ** 2) / norm)]
    return digest
