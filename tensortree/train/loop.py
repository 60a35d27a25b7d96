"""The training loop: compiled calls, with records, callbacks and checkpoints between them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensortree import distributed
from tensortree.errors import DivergenceError, TensortreeError, prefix_errors
from tensortree.train.blocks import Block, require_consistent_blocks
from tensortree.train.callbacks import CallbackRunner
from tensortree.train.change_detection import summarize_first_step
from tensortree.train.checkpoint_manager import CheckpointManager
from tensortree.train.early_stopping import EarlyStopping
from tensortree.train.evaluation import ValidationBatches
from tensortree.train.input_pipeline import InputPipeline
from tensortree.train.interrupts import InterruptHandler, TrainingInterrupted
from tensortree.train.loop_state import Record
from tensortree.train.parameter_statistics import ParameterSampler
from tensortree.train.progress import ProgressReporter
from tensortree.train.state import TrainState
from tensortree.train.step_runner import StepRunner
from tensortree.tree import copy, to_host

type RecordWriter = Callable[[Record], None]


@dataclass
class TrainingLoop:
    runner: StepRunner
    pipeline: InputPipeline
    validation: ValidationBatches | None
    log_every: int | None
    early_stopping: EarlyStopping
    callbacks: CallbackRunner
    checkpoints: CheckpointManager | None
    writers: Sequence[RecordWriter]
    progress: ProgressReporter
    interrupts: InterruptHandler = field(default_factory=InterruptHandler)

    def __post_init__(self) -> None:
        self.loop_state = loop_state = self.runner.loop_state
        self.last_step = self.pipeline.get_last_step(loop_state.fit_range)
        self.is_resumed = self.runner.step > loop_state.fit_range.start
        result: Any = "best" if self.early_stopping.patience else "last"
        self.has_unsaved_changes, loop_state.result = self.is_resumed and loop_state.result != result, result
        self.sampler = ParameterSampler(loop_state.fit_range.start, self.last_step)
        self.is_sample_due = bool(self.checkpoints)
        self.best_state: Any = None  # only where no checkpoint holds it

    def is_complete(self) -> bool:
        return self.loop_state.finished or self.early_stopping.should_stop(self.loop_state)

    def run(self, blocks: Iterator[Block]) -> TrainState:
        with self.interrupts, self.progress:
            if self.is_resumed:
                self.progress.print_line(f"resuming from the checkpoint at step {self.runner.step}")
            try:
                self._train_blocks(blocks)
            except BaseException as error:  # save a checkpoint before re-raising
                # After any other error, the other processes would not join the save.
                if distributed.is_single_process() or isinstance(
                    error, TrainingInterrupted | DivergenceError
                ):
                    self._save_and_flush()
                raise
            self._save_and_flush()
            return self._get_result()

    def _train_blocks(self, blocks: Iterator[Block]) -> None:
        if self.runner.has_diverged:
            if self.runner.step == self.last_step:
                raise self.runner.create_divergence_error()
            self.loop_state.consecutive_skips = 0  # a run resumed with other settings may recover
        if self.loop_state.validation_pending:
            self._handle_call_end(is_record_step=True, is_last_step=self.runner.step == self.last_step)
        while not self.is_complete() and (block := self._get_next_block(blocks)):
            batch_index = 0
            while batch_index < block.batch_count and not self.is_complete():
                batch_index += self._run_call(block, batch_index)
                ends_block = batch_index == block.batch_count
                is_due = (
                    self.runner.step % self.log_every == 0
                    if self.log_every
                    else ends_block and block.ends_epoch
                )
                is_last_step = ends_block and block.ends_fit
                self._handle_call_end(is_due or is_last_step, is_last_step)

    def _get_next_block(self, blocks: Iterator[Block]) -> Block | None:
        with self.interrupts.allow_interrupts():
            block = next(blocks, None)
        if not distributed.is_single_process():
            require_consistent_blocks(block)
        return block

    def _run_call(self, block: Block, batch_index: int) -> int:
        """Run one compiled call, up to the next step at which something is due. Return its step count."""
        runner, checkpoints = self.runner, self.checkpoints
        intervals = [
            self.log_every,
            checkpoints and checkpoints.options.every_steps,
            *self.callbacks.intervals,
        ]
        limits = [
            block.batch_count - batch_index,
            *(every - runner.step % every for every in intervals if every),
        ]
        if self.is_sample_due:
            self.sampler.begin_sample(runner.get_trainable_params())
        step_count = runner.run_steps(block, batch_index, 1 if self.is_sample_due else min(limits))
        self.has_unsaved_changes = True
        if (
            checkpoints
            and runner.step == self.loop_state.fit_range.start + 1
            and not self.loop_state.first_step
        ):
            self.loop_state.first_step = summarize_first_step(runner)
        if checkpoints and (self.is_sample_due or runner.has_diverged):
            norms = {path: norm for _, kind, path, norm in runner.get_squared_norms() if kind == "gradient"}
            sample = self.sampler.finish_sample(runner.get_trainable_params(), runner.step, norms)
            checkpoints.write_parameter_sample(sample)
        if runner.has_diverged:
            raise runner.create_divergence_error()
        return step_count

    def _handle_call_end(self, is_record_step: bool, is_last_step: bool) -> None:
        step, skipped_count = self.runner.step, self.loop_state.skipped_count
        epoch = self.pipeline.get_epoch(step)
        record = {"step": step} | ({} if epoch is None else {"epoch": epoch}) | self.runner.compute_scores()
        record |= {"skipped": skipped_count} if skipped_count else {}
        is_best = is_record_step and self._write_record(record)
        self.loop_state.finished |= is_last_step
        should_stop, error = self.callbacks.run_callbacks(
            self.runner.get_state, record, is_record_step, self.interrupts
        )
        if error:
            self.loop_state.finished |= should_stop
            raise error
        should_stop, is_save_due, self.is_sample_due = self._allreduce_requests(
            should_stop,
            bool(self.checkpoints and self.checkpoints.poll_save_due(step)),
            bool(self.checkpoints and self.sampler.is_due(step)),
        )
        self.loop_state.finished |= should_stop
        if should_stop and not is_record_step:
            is_best = self._write_record(record)
        self.progress.update_progress(record, is_record_step, self.is_complete())
        if self.checkpoints and (is_save_due or is_best):
            self._save_checkpoint(may_defer=not is_save_due)
        self.interrupts.raise_if_interrupted()

    def _allreduce_requests(self, *requests: bool) -> list[bool]:
        """Return whether any process makes each request. Their timers, signals and callbacks differ."""
        gathered = distributed.allgather_integers(
            self.runner.steps_per_call, self.interrupts.pending_signal or 0, *requests
        )
        self.runner.steps_per_call, self.interrupts.global_signal = (
            int(gathered[:, 0].min()),
            int(gathered[:, 1].max()),
        )
        return [bool(column.any()) for column in gathered.T[2:]]

    def _write_record(self, record: Record) -> bool:
        """Add validation scores to `record`, write it and reset the totals. Return whether it is best."""
        loop_state = self.loop_state
        loop_state.validation_pending = True
        if self.validation:
            with self.interrupts.allow_interrupts(), prefix_errors("validation"):
                record["validation"] = self.validation.evaluate(self.runner.get_state())[0]
            self._check_validation_digest(self.validation.digest)
        for write_record in self.writers:
            write_record(record)
        loop_state.statistics, loop_state.skipped_count, loop_state.validation_pending = {}, 0, False
        self.has_unsaved_changes = True
        is_best = self.early_stopping.update_best(loop_state, record)
        if is_best and self.early_stopping.patience and not self.checkpoints:
            self.best_state = (copy if self.runner.config.devices.shard else to_host)(self.runner.live_state)
        return is_best

    def _check_validation_digest(self, digest: np.ndarray | None) -> None:
        """Raise if a validation loader has changed on resume. The identity covers arrays."""
        if digest is None or not distributed.is_single_process():
            return
        if not np.allclose(digest, self.loop_state.validation_digest or digest, rtol=1e-6):
            raise TensortreeError(
                "the checkpoints contain a run with other validation data. Restore the loader or use another "
                'directory; or, to continue, pass Checkpoints(directory, allow_changes=["data"]).'
            )
        self.loop_state.validation_digest = digest.tolist()

    def _save_checkpoint(self, may_defer: bool = False) -> None:
        if not (self.has_unsaved_changes and self.runner.has_valid_state):
            return
        self.has_unsaved_changes = False
        self.runner.require_finite_params()
        if self.checkpoints:
            self.loop_state.stopped_early = self.early_stopping.should_stop(self.loop_state)
            self.loop_state.pipeline_state = self.pipeline.get_state(self.runner.step)
            try:
                self.loop_state.callback_states = self.callbacks.get_states()
            finally:  # a failing callback must not prevent the checkpoint
                self.checkpoints.save_checkpoint(self.runner.live_state, self.loop_state, may_defer)

    def _save_and_flush(self) -> None:
        self._save_checkpoint()
        if self.checkpoints:
            self.checkpoints.flush()
            if self.interrupts.pending_signal:
                self.progress.print_line(
                    f"interrupted at step {self.runner.step}, and saved in {self.checkpoints.directory}"
                )
        distributed.wait_at_barrier()

    def _get_result(self) -> TrainState:
        state, best_step, devices = (
            self.runner.get_state(),
            self.loop_state.best_step,
            self.runner.config.devices,
        )
        if not self.early_stopping.patience:
            return state
        if best_step is None:
            raise TensortreeError(
                f"the validation {self.early_stopping.monitor} was never a finite number, so there is no "
                "best state. Check the validation data; trainer.latest_state is the last state."
            )
        self.progress.print_line(
            f"training ended at step {self.runner.step}; the best validation {self.early_stopping.monitor} "
            f"was at step {best_step}"
        )
        if not self.checkpoints:
            return devices.copy_state(self.best_state, devices.mesh)
        try:
            return self.checkpoints.load_checkpoint(best_step, like=state)
        except TensortreeError as error:
            warnings.warn(
                f"cannot load the best checkpoint, so the last one replaces it: {error}", stacklevel=1
            )
            self.loop_state.best_step, self.has_unsaved_changes = self.runner.step, True
            self._save_checkpoint()
            return state
