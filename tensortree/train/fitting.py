"""Setting up one `fit`: its data, its resume and its loop."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortree import distributed
from tensortree.data.batches import compute_checksum, is_array_data
from tensortree.errors import prefix_errors
from tensortree.train import change_detection, resume
from tensortree.train.batch_validation import BatchValidator
from tensortree.train.callbacks import CallbackRunner
from tensortree.train.checkpoint_manager import CheckpointManager, Checkpoints
from tensortree.train.compilation import CompiledFunctions
from tensortree.train.early_stopping import EarlyStopping
from tensortree.train.evaluation import ValidationBatches
from tensortree.train.input_pipeline import ArrayPipeline, InputPipeline
from tensortree.train.loader_pipeline import LoaderPipeline
from tensortree.train.loop import RecordWriter, TrainingLoop
from tensortree.train.loop_state import FitRange, LoopState, Record
from tensortree.train.progress import ProgressReporter
from tensortree.train.state import TrainState
from tensortree.train.step_config import StepConfig
from tensortree.train.step_runner import StepRunner
from tensortree.train.tensorboard import open_event_writer
from tensortree.tree import flatten


@dataclass(frozen=True)
class FitOptions:
    """The resolved keyword arguments of `Trainer.fit`."""

    fit_range: FitRange
    batch_size: int
    log_every: int | None
    early_stopping: EarlyStopping
    callbacks: CallbackRunner
    checkpoints: Checkpoints | None
    shows_progress: bool
    tensorboard: str | os.PathLike[str] | None


def run_fit(
    functions: CompiledFunctions,
    initial_state: TrainState,
    data: Any,
    validation_data: Any,
    options: FitOptions,
    on_error: Callable[[TrainState], None],
) -> tuple[TrainState, list[Record]]:
    """Return the trained state and the history. If training fails, pass the latest state to `on_error`."""
    config, state, checkpoints = functions.config, initial_state, options.checkpoints
    validator = BatchValidator(functions, state, config.get_microbatch_size(options.batch_size))
    pipeline: InputPipeline
    if is_array_data(data):
        pipeline = ArrayPipeline(data, options.batch_size, state, validator)
    else:
        pipeline = LoaderPipeline(data, state, BatchValidator(functions, state, np.iinfo(int).max))
    validation = None
    if validation_data is not None:
        with prefix_errors("validation"):
            validation = ValidationBatches(validation_data, options.batch_size, validator)
    if is_array_data(data):  # a fit that cannot work fails before it touches a directory
        _validate_step(functions, state, pipeline, options)
    loop_state = initial_loop_state = _create_loop_state(config, state, pipeline, validation, options)

    with ExitStack() as stack:
        manager = stack.enter_context(CheckpointManager(checkpoints)) if checkpoints else None
        if manager:
            options.callbacks.get_states()  # fails now if a state cannot be saved
            state, loop_state = resume.restore_checkpoint(manager, state, loop_state, pipeline)
        step, fit_range, stored_pipeline = int(state.step), loop_state.fit_range, loop_state.pipeline_state
        if checkpoints and "data" in checkpoints.allow_changes:
            stored_pipeline, loop_state.validation_digest = stored_pipeline | {"digests": {}}, None
        blocks = stack.enter_context(closing(pipeline.open(fit_range, step, stored_pipeline)))
        if not is_array_data(data):
            _validate_step(functions, state, pipeline, options)

        history: list[Record] = []
        if manager:
            state = _verify_resume(
                functions,
                manager,
                pipeline,
                options,
                (initial_state, initial_loop_state),
                (state, loop_state),
            )
            history = resume.prepare_run_directory(manager, step, loop_state)
        writers: list[RecordWriter] = [manager.write_record] if manager else []
        if options.tensorboard and distributed.is_primary_process():
            writers.append(stack.enter_context(open_event_writer(options.tensorboard, step)))

        if manager and step == fit_range.start and change_detection.has_scheduled_objective(config):
            loop_state.first_step = change_detection.summarize_first_step(
                change_detection.run_first_step(functions, state, fit_range, pipeline)
            )
        runner = StepRunner(functions, state, loop_state, pipeline, initial_state.params)
        term_names = [name for name in runner.statistic_slices if name not in config.metrics.metrics]
        progress = ProgressReporter(
            step, pipeline.get_last_step(fit_range), term_names, options.shows_progress
        )
        loop = TrainingLoop(
            runner,
            pipeline,
            validation,
            options.log_every,
            options.early_stopping,
            options.callbacks,
            manager,
            [*writers, history.append],
            progress,
        )
        try:
            state = loop.run(blocks)
        except BaseException:
            if runner.has_valid_state:
                on_error(runner.get_state())
            raise
    if distributed.is_single_process():
        _warn_if_unchanged(config, initial_state, state, history)
    return state, history


def _verify_resume(
    functions: CompiledFunctions,
    manager: CheckpointManager,
    pipeline: InputPipeline,
    options: FitOptions,
    initial: tuple[TrainState, LoopState],
    restored: tuple[TrainState, LoopState],
) -> TrainState:
    """Raise unless this fit continues the `restored` one. Restore the callbacks, and return the state."""
    (state, loop_state), step = restored, int(restored[0].step)
    is_complete = loop_state.finished or options.early_stopping.should_stop(loop_state)
    if step > loop_state.fit_range.start:
        change_detection.require_same_training_setup(
            functions, *initial, loop_state, pipeline, manager.options, is_complete
        )
        loop_state.optimizer_signature = initial[1].optimizer_signature
        options.callbacks.load_states(loop_state.callback_states)
    if not is_complete:
        resume.require_no_later_fit(manager, step)
        return resume.keep_injected_hyperparameters(state, initial[0])
    if distributed.is_primary_process() and "optimizer" not in manager.options.allow_changes:
        warnings.warn(
            f"{manager.directory} contains this completed fit, so its stored result is returned. "
            "To train again, choose another directory.",
            stacklevel=5,
        )
    return state


def _validate_step(
    functions: CompiledFunctions, state: TrainState, pipeline: InputPipeline, options: FitOptions
) -> None:
    """Trace the step, which raises for an invalid model, objective or optimizer."""
    traced = functions.trace_step(state, pipeline.batch_shapes, pipeline.initial_mean_weight, pipeline.mesh)
    options.early_stopping.validate_monitor(
        [*traced.out_info[1].statistics, *functions.config.metrics.metrics]
    )
    if not distributed.is_single_process() and isinstance(pipeline, ArrayPipeline):
        distributed.require_equal_across_processes(
            {"model, loss, optimizer or precision": traced.lower().as_text()}
        )


def _create_loop_state(
    config: StepConfig,
    state: TrainState,
    pipeline: InputPipeline,
    validation: ValidationBatches | None,
    options: FitOptions,
) -> LoopState:
    early_stopping = options.early_stopping
    loop_state = LoopState(options.fit_range, {}, "best" if early_stopping.patience else "last")
    if options.checkpoints or not distributed.is_single_process():
        objective_names = ", ".join(phase.objective.name for phase in config.phases)
        loop_state.identity = {"seed": np.asarray(state.key).tolist(), "loss": objective_names}
        loop_state.identity |= pipeline.get_identity() | early_stopping.get_identity()
        loop_state.identity |= validation.get_identity() if validation else {}
        loop_state.initial_checksum = compute_checksum(state.params)
        settings = {
            "length": options.fit_range,
            "log_every": options.log_every,
            "patience": early_stopping.patience,
        }
        distributed.require_equal_across_processes(
            loop_state.identity | settings | {"weights": loop_state.initial_checksum}
        )
    if options.checkpoints and "optimizer" not in options.checkpoints.allow_changes:
        loop_state.optimizer_signature = change_detection.compute_optimizer_signature(config, state)
    return loop_state


def _warn_if_unchanged(
    config: StepConfig, initial_state: TrainState, final_state: TrainState, history: list[Record]
) -> None:
    old, new = flatten(initial_state.params), flatten(config.select_trainable(final_state))
    paths = [path for path in new if new[path] is not None]
    paths.sort(key=lambda path: np.size(old[path]))  # the first that differs ends the search
    gather = distributed.gather_to_host
    if paths and all(np.array_equal(gather(old[path]), gather(new[path])) for path in paths):
        has_skips = any("skipped" in record for record in history)
        cause = "Its steps were not finite." if has_skips else "Has the learning rate schedule ended?"
        warnings.warn(f"this fit changed no parameter. {cause}", stacklevel=5)
