"""Finding the checkpoint that a fit resumes from."""

import contextlib
import dataclasses
from pathlib import Path

from tensortree import distributed
from tensortree.checkpoint.manifest import CorruptCheckpointError
from tensortree.checkpoint.run_layout import METRICS_FILE
from tensortree.data.batches import compute_checksum
from tensortree.errors import TensortreeError
from tensortree.train.checkpoint_manager import CheckpointManager
from tensortree.train.input_pipeline import InputPipeline
from tensortree.train.json_lines import truncate_records
from tensortree.train.loop_state import FitRange, LoopState, Record
from tensortree.train.state import TrainState, get_injected_hyperparameters
from tensortree.tree.paths import map_with_path, raise_on_differences


def restore_checkpoint(
    manager: CheckpointManager, state: TrainState, initial: LoopState, pipeline: InputPipeline
) -> tuple[TrainState, LoopState]:
    """Restore the newest valid checkpoint of the fit `initial`. Without one, return the arguments."""
    while True:
        manager.read_loop_states()
        if not (selected := _select_checkpoint(manager.directory, manager.loop_states, initial.fit_range)):
            loop_state = _inherit_best_score(initial, manager.loop_states)
            break
        step, fit_range = selected
        stored = manager.loop_states[step]
        _validate_resume(manager.directory, step, stored, initial, pipeline.get_last_step(fit_range))
        is_finished = stored.finished and stored.fit_range == fit_range
        loop_state = dataclasses.replace(stored, fit_range=fit_range, finished=is_finished)
        try:
            if fit_range.start != int(state.step):
                _require_unedited(manager, state)
            state = manager.load_checkpoint(step, like=state)
            break
        except CorruptCheckpointError as error:
            manager.corrupt[step] = error
    if not distributed.is_single_process():
        manager.require_shared_directory(int(state.step))
    return state, loop_state


def require_no_later_fit(manager: CheckpointManager, step: int) -> None:
    """Raise if training from `step` would overwrite the checkpoints of a later fit."""
    if (newest_step := max(manager.loop_states, default=step)) > step:
        raise TensortreeError(
            f"{manager.directory} contains a later fit that reached step {newest_step}, and continuing this "
            f"fit from step {step} would overwrite it. Choose another directory."
        )


def prepare_run_directory(manager: CheckpointManager, step: int, loop_state: LoopState) -> list[Record]:
    """Prepare the directory for training from `step`, once all checks have passed. Return the history."""
    if distributed.is_primary_process():
        if manager.options.on_start:
            manager.options.on_start(step)
        manager.clean_directory()
    last_recorded_step = max([step, *manager.loop_states]) - loop_state.validation_pending
    records = truncate_records(manager.directory / METRICS_FILE, last_recorded_step)
    return [record for record in records if loop_state.fit_range.start < record["step"] <= step]


def keep_injected_hyperparameters(restored: TrainState, initial: TrainState) -> TrainState:
    """Undo the restore of `optax.inject_hyperparams`' values, so that a changed learning rate applies."""
    values = get_injected_hyperparameters(initial)
    opt_state = map_with_path(lambda path, leaf: values.get(path, leaf), restored.opt_state)
    return restored.replace(opt_state=opt_state)


def _require_unedited(manager: CheckpointManager, state: TrainState) -> None:
    """Raise if `state`, which the newest checkpoint will replace, is not the one saved at its step."""
    step = int(state.step)
    if step in manager.loop_states and "initial_state" not in manager.options.allow_changes:
        with contextlib.suppress(CorruptCheckpointError):
            if compute_checksum(manager.load_checkpoint(step, state).params) != compute_checksum(
                state.params
            ):
                raise TensortreeError(
                    f"{manager.directory} contains an unfinished run whose parameters at step {step} differ "
                    "from this state's. To train from the edited state, choose another directory."
                )


def _inherit_best_score(initial: LoopState, stored: dict[int, LoopState]) -> LoopState:
    """Let a new fit inherit the best score of earlier ones, unless it returns its own best."""
    last = stored.get(max(stored, default=0))
    if last and last.identity == initial.identity and initial.result == "last":
        return dataclasses.replace(initial, best_step=last.best_step, best_score=last.best_score)
    return initial


def _validate_resume(
    directory: Path, step: int, stored: LoopState, initial: LoopState, last_step: int | None
) -> None:
    raise_on_differences(
        f"{directory} contains a run with other data or settings. Restore them, or choose another directory",
        [
            f"{name}: was {stored.identity.get(name)}, now {initial.identity.get(name)}"
            for name in stored.identity | initial.identity
            if stored.identity.get(name) != initial.identity.get(name)
        ],
    )
    if step > (last_step or step):
        raise TensortreeError(
            f"{directory} is at step {step} already, past this fit's last step, {last_step}"
        )


def _select_checkpoint(
    directory: Path, stored: dict[int, LoopState], fit_range: FitRange
) -> tuple[int, FitRange] | None:
    """Return the step to resume from and the fit that it belongs to, or None for a new fit."""
    if not stored:
        return None
    newest_step = max(stored)
    newest, start = stored[newest_step], fit_range.start
    same_start = max((step for step in stored if stored[step].fit_range.start == start), default=None)
    if same_start is not None and (same_start == newest_step or stored[same_start].fit_range == fit_range):
        return same_start, fit_range
    has_same_length = (newest.fit_range.epochs, newest.fit_range.steps) == (fit_range.epochs, fit_range.steps)
    is_complete = newest.finished or newest.stopped_early
    if has_same_length and not is_complete and newest.fit_range.start < start <= newest_step:
        return newest_step, newest.fit_range  # the script loaded a checkpoint itself before it called fit
    if start >= newest_step:
        return None
    raise TensortreeError(
        f"{directory} contains a run that reached step {newest_step}, and this fit, from step {start}, would "
        "overwrite it. Choose another directory."
    )
