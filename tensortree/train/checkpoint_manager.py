"""A fit's directory of checkpoints and records."""

import dataclasses
import os
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Collection
from typing import Any

import filelock
from jax.sharding import NamedSharding

from tensortree import distributed
from tensortree.checkpoint import load, manifest, run_layout
from tensortree.checkpoint.background import PendingSave
from tensortree.checkpoint.manifest import CorruptCheckpointError
from tensortree.checkpoint.run_layout import METRICS_FILE, TIMELINE_FILE
from tensortree.checkpoint.writing import run_save, write_checkpoint
from tensortree.errors import TensortreeError, lookup_option
from tensortree.filesystem import STAGING_PREFIX, fsync_path, parse_local_path
from tensortree.train.json_lines import append_json_line
from tensortree.train.loop_state import LoopState, Record
from tensortree.train.state import TrainState
from tensortree.tree import to_host
from tensortree.validation import PositiveFloat, PositiveInt, validate_arguments

DEBOUNCE_SECONDS = 1.0
CHANGE_KINDS = ("data", "initial_state", "model", "optimizer")


class Checkpoints:
    """Where and how often `fit` saves. It also saves at each new best validation score, and when it ends.

    The newest `keep` checkpoints stay, and so does the best. `allow_changes` names what may differ on resume:
    a loader's "data", the "initial_state", the "model" with its loss, or a finished fit's "optimizer".
    `on_start` is called with the step that training starts from, once the directory is locked and checked.
    """

    @validate_arguments
    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every_steps: PositiveInt | None = None,
        every_seconds: PositiveFloat | None = 180.0,
        keep: PositiveInt = 3,
        allow_changes: Collection[str] = (),
        on_start: Callable[[int], None] | None = None,
    ) -> None:
        self.directory, self.keep, self.on_start = parse_local_path(folder), keep, on_start
        self.every_steps, self.every_seconds = every_steps, every_seconds
        self.allow_changes = {allow_changes} if isinstance(allow_changes, str) else set(allow_changes)
        for kind in self.allow_changes:
            lookup_option("allow_changes", kind, dict.fromkeys(CHANGE_KINDS))


class CheckpointManager:
    """A locked run directory. Of several processes, all read it and the primary one writes."""

    def __init__(self, options: Checkpoints) -> None:
        self.options, self.directory = options, options.directory
        self.checkpoints_directory = self.directory / run_layout.CHECKPOINTS_DIRECTORY
        self.loop_states: dict[int, LoopState] = {}  # of each checkpoint, by step
        self.corrupt: dict[int, CorruptCheckpointError] = {}
        self.pending_save: PendingSave | None = None
        self.deferred: tuple[TrainState, LoopState] | None = None
        self.last_save_time = time.monotonic()
        self.lock = filelock.FileLock(self.checkpoints_directory / ".lock", blocking=False)

    def __enter__(self) -> "CheckpointManager":
        if not distributed.is_primary_process():
            return self
        has_unmanaged_metrics_file = (
            self.directory / METRICS_FILE
        ).exists() and not self.checkpoints_directory.exists()
        if has_unmanaged_metrics_file or (self.directory / manifest.FILE_NAME).exists():
            raise TensortreeError(
                f"{self.directory} contains files that fit did not write; choose another directory"
            )
        try:
            self.checkpoints_directory.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except filelock.Timeout:
            raise TensortreeError(f"another process is training into {self.directory}") from None
        except OSError as error:
            raise TensortreeError(
                f"cannot create and lock {self.checkpoints_directory}: {error.strerror}. Choose a writable "
                "directory on a file system that supports flock."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            self.lock.release()

    def read_loop_states(self) -> None:
        """Read the metadata of every checkpoint that is not known to be corrupt."""
        self.loop_states = {}
        for step in sorted(set(run_layout.list_saved_steps(self.directory)) - set(self.corrupt)):
            directory = run_layout.get_step_directory(self.directory, step)
            try:
                self.loop_states[step] = LoopState.from_json(manifest.read_manifest(directory)["metadata"])
            except CorruptCheckpointError as error:
                self.corrupt[step] = error
            except TensortreeError:
                raise
            except ValueError:
                raise TensortreeError(
                    f"{directory} was not written by fit; move it out of {directory.parent}"
                ) from None
        if self.corrupt and not self.loop_states:
            raise TensortreeError(
                f"no valid checkpoint is left to resume from: {self.corrupt[max(self.corrupt)]}"
            )

    def write_record(self, record: Record) -> None:
        if distributed.is_primary_process():
            append_json_line(self.directory / METRICS_FILE, record)

    def write_parameter_sample(self, sample: dict[str, Any]) -> None:
        if distributed.is_primary_process():
            append_json_line(self.directory / TIMELINE_FILE, sample)

    def poll_save_due(self, step: int) -> bool:
        """Finish background work, and return whether an interval asks for a save at `step`."""
        if self.pending_save and self.pending_save.done():
            self._wait_for_save()  # a failed write stops the run now, and not at the next save
        if self.deferred and time.monotonic() - self.last_save_time > DEBOUNCE_SECONDS:
            self.save_checkpoint(*self.deferred)
        steps, seconds = self.options.every_steps, self.options.every_seconds
        return bool(
            (steps and step % steps == 0) or (seconds and time.monotonic() - self.last_save_time > seconds)
        )

    def save_checkpoint(self, state: TrainState, loop_state: LoopState, may_defer: bool = False) -> None:
        """With `may_defer`, a best state soon after a save is deferred, as the next best may replace it."""
        loop_state, deferred, self.deferred = dataclasses.replace(loop_state), self.deferred, None
        # A checkpoint names the best step, which must be on disk before it.
        is_still_best = deferred and deferred[1].best_step == loop_state.best_step != int(state.step)
        deferred_saves = [deferred] if deferred and is_still_best else []
        is_within_debounce = time.monotonic() - self.last_save_time < DEBOUNCE_SECONDS
        if may_defer and is_within_debounce and not isinstance(state.step.sharding, NamedSharding):
            self.deferred = to_host(state), loop_state
            return

        def write_checkpoints(snapshot: TrainState) -> None:
            fsync_path(self.directory / METRICS_FILE)
            for saved_state, saved_loop_state in [*deferred_saves, (snapshot, loop_state)]:
                step = int(saved_state.step)
                write_checkpoint(
                    run_layout.get_step_directory(self.directory, step),
                    saved_state,
                    saved_loop_state.to_json(),
                )
                self.loop_states[step] = saved_loop_state
            self._prune_checkpoints(loop_state.best_step)

        self._wait_for_save()
        self.pending_save, self.last_save_time = (
            run_save(write_checkpoints, state, background=True),
            time.monotonic(),
        )

    def flush(self) -> None:
        if self.deferred:
            self.save_checkpoint(*self.deferred)
        self._wait_for_save()

    def load_checkpoint(self, step: int, like: TrainState) -> TrainState:
        state: TrainState = load(run_layout.get_step_directory(self.directory, step), like=like)
        return state

    def require_shared_directory(self, step: int) -> None:
        """Raise unless all processes resume from `step` and see a file that the primary one has just made."""
        marker = (
            self.checkpoints_directory / f".shared-{distributed.allgather_integers(uuid.uuid4().int)[0, 0]}"
        )
        if distributed.is_primary_process():
            marker.touch()
        distributed.wait_at_barrier()
        is_visible, steps = distributed.allgather_integers(marker.exists(), step).T
        if distributed.is_primary_process():
            marker.unlink()
        if not is_visible.all() or len(set(steps)) > 1:
            raise TensortreeError(
                f"{self.directory} must be one directory, on a file system that all processes share"
            )

    def clean_directory(self) -> None:
        """Rename corrupt checkpoints, and delete the staging directories of a terminated process."""
        for step, error in self.corrupt.items():
            directory = run_layout.get_step_directory(self.directory, step)
            renamed = directory.rename(
                directory.with_name(f"{directory.name}-corrupt-{uuid.uuid4().hex[:6]}")
            )
            warnings.warn(
                f"{error}. It is renamed to {renamed.name}, and the run continues without it.", stacklevel=1
            )
        for incomplete in self.checkpoints_directory.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(incomplete)

    def _wait_for_save(self) -> None:
        pending_save, self.pending_save = self.pending_save, None
        if pending_save:
            pending_save.wait()

    def _prune_checkpoints(self, best_step: int | None) -> None:
        loop_states, steps = self.loop_states, sorted(self.loop_states)
        # The end of each earlier fit stays too: a rerun of a script with several fits passes through it.
        fit_ends = {loop_states[step].fit_range.start: step for step in steps}.values()
        fit_results = [loop_states[step].best_step for step in fit_ends if loop_states[step].result == "best"]
        for step in set(steps[: -self.options.keep]) - {best_step, *fit_ends, *fit_results}:
            directory = run_layout.get_step_directory(self.directory, step)
            # Renamed first, so that a kill leaves no partial checkpoint under a checkpoint's name.
            shutil.rmtree(directory.rename(directory.with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex}")))
            del loop_states[step]
