"""Training of a config into a run directory with `Trainer.fit`."""

import contextlib
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tensortree import distributed, tree
from tensortree.checkpoint import run_layout
from tensortree.data import Dataset
from tensortree.data.batches import compute_checksum, is_array_data
from tensortree.errors import DivergenceError, TensortreeError, prefix_errors
from tensortree.experiment.config.config import Config, parse_config
from tensortree.experiment.config.document import (
    ConfigSource,
    Document,
    JsonObject,
    Overrides,
    PathLike,
    flatten_config,
)
from tensortree.experiment.config.fingerprint import RunFingerprint, can_change_on_resume, format_changes
from tensortree.experiment.config.resolution import ResolvedConfig
from tensortree.experiment.config.user_modules import UserCode
from tensortree.experiment.config.weights import restore_weights
from tensortree.experiment.reports.console import print_text
from tensortree.experiment.reports.page import write_run_report
from tensortree.experiment.run_directory import RunDirectory, Summary, select_source_policy
from tensortree.experiment.runs import change_detection, probe, report_data
from tensortree.experiment.runs.assembly import TrainingSetup, build_setup, load_run_dataset
from tensortree.experiment.runs.run_description import (
    describe_dataset,
    describe_devices,
    format_optimizer_table,
)
from tensortree.experiment.runs.trained_run import evaluate_splits
from tensortree.settings import configure
from tensortree.train import Checkpoints, TrainState
from tensortree.train.progress import format_scores


def run(
    config: ConfigSource,
    out: PathLike | None = None,
    overrides: Overrides = (),
    *,
    quiet: bool = False,
    trust_code: bool = False,
) -> Summary:
    """Train, evaluate and save the model of `config`, a YAML file or a dict. Return the run's summary.

    `out` is a new or empty directory, by default one in `runs/`. `overrides` has the form
    `["train.epochs=5"]` or `{"train.epochs": 5}`. `trust_code` is required if `config` names code and is
    stored in a run or a sweep that this user did not train.
    """
    configure()
    validated_config = parse_config(
        Document(config, overrides), UserCode(), select_source_policy(config, trust_code)
    )
    name = "run" if isinstance(config, Mapping) else Path(config).stem
    directory = RunDirectory.find_unused_directory(name) if out is None else RunDirectory(out)
    directory.require_unused_directory()
    distributed.wait_at_barrier()  # All processes must check the directory before process 0 creates it.
    if "sweep" in validated_config.document.values and not quiet:
        print("train ignores the section sweep; use tensortree sweep to run its trials")
    return RunExecutor(validated_config, directory).execute_run(quiet)


def resume(
    run: PathLike, overrides: Overrides = (), *, quiet: bool = False, trust_code: bool = False
) -> Summary:
    """Resume the directory `run` from its newest valid checkpoint. `steps` and `epochs` are totals.

    `trust_code` allows the code that the config names, if this user did not train the run.
    """
    configure()
    directory = RunDirectory(run)
    config = stored_config = directory.read_config(overrides, trust_code)
    if overrides:  # The stored config needs the override of `code` too, if the modules have moved.
        stored_config = directory.read_config(config.document.get_section_overrides("code"), trust_code)
    if edits := directory.find_config_edits():
        warnings.warn(f"{directory.config_file} was edited: {format_changes(edits)}", stacklevel=2)
    old_values, new_values = tree.flatten(stored_config.to_json()), tree.flatten(config.to_json())
    changes = edits | {
        path.replace("/", "."): {"from": old_values.get(path), "to": new_values.get(path)}
        for path in old_values | new_values
        if old_values.get(path) != new_values.get(path)
    }
    for key, change in changes.items():
        if not can_change_on_resume(key):
            raise TensortreeError(
                f"{key} cannot change within a run (from {change['from']!r} to {change['to']!r}). "
                "Start a new run."
            )
    return RunExecutor(config, directory, changes).execute_run(quiet)


class RunExecutor:
    """Trains `config` into `directory`. `changes` is None for a new run, or the overrides of a resume."""

    def __init__(self, config: Config, directory: RunDirectory, changes: JsonObject | None = None) -> None:
        self.config, self.directory, self._changes = config, directory, changes
        # A run with a checkpoint no longer depends on the source of its initial weights.
        self.has_checkpoint = bool(run_layout.list_saved_steps(directory.path))
        self._init = None if self.has_checkpoint else config.init
        # Initial weights are valid only with the token ids, columns and classes that they were trained on.
        self.preprocessing = (
            RunDirectory(self._init["path"]) if self._init else directory
        ).read_preprocessing()
        if self._init and self._init["partial"]:
            self.preprocessing.pop("fitted", None)

    def execute_run(self, quiet: bool) -> Summary:
        """Load the dataset, build the trainer and train."""
        settings = flatten_config(self.config.to_json())
        distributed.require_equal_across_processes(
            {key: value for key, value in settings.items() if not key.endswith(("path", "code"))}
        )
        with self.config.use_environment():
            dataset = self.load_dataset()
            quiet = quiet or not distributed.is_primary_process()
            return self.train_model(build_setup(self.config, dataset), quiet)

    def load_dataset(self) -> Dataset:
        identity: JsonObject = {}
        if self.has_checkpoint:
            with contextlib.suppress(TensortreeError):  # `fit` handles a corrupt checkpoint.
                identity = self.directory.read_last_metadata().get("identity", {})
        return load_run_dataset(self.config, self.preprocessing, identity)

    def train_model(self, setup: TrainingSetup, quiet: bool) -> Summary:
        """Train, evaluate on the held-out splits, and write the results and the report."""
        config, dataset = setup.config, setup.dataset
        if self._init:
            with config.document.locate_errors(("init",)):
                setup = replace(setup, state=restore_weights(setup.state, **self._init))
        if dataset.test is not None and is_array_data(dataset.test):  # Report invalid data before training.
            with prefix_errors("test"):
                setup.create_evaluator().validate_data(dataset.test)
        if not quiet:
            print_text(describe_dataset(dataset))
            print_text(format_optimizer_table(config.optimizer, setup.state.params))
            print_text(f"training on {describe_devices(setup.trainer)} into {self.directory.path}")
        try:
            with change_detection.translate_library_advice():
                state, skipped_step_count = self._fit_model(setup, quiet)
        except DivergenceError as error:
            self._write_results(config, {"step": error.step, "diverged": str(error)}, {})
            raise
        setup = replace(setup, state=state)
        summary, predictions = evaluate_splits(
            setup, dataset.get_held_out_splits(), config.default_checkpoint
        )
        change_detection.require_same_scores(setup, summary, self.directory)
        summary |= {"skipped": skipped_step_count} if skipped_step_count else {}
        self._write_results(config, summary, report_data.compute_outcomes(setup, predictions))
        if not quiet:
            for name in dataset.get_held_out_splits():
                scores = format_scores(summary[name])
                print_text(f"{name} at the {summary['checkpoint']} step, {summary['step']}: {scores}")
            print_text(f"report: {self.directory.report_file}")
        return summary

    def _fit_model(self, setup: TrainingSetup, quiet: bool) -> tuple[TrainState, int]:
        """Return the trained state and the number of skipped steps."""
        config, dataset, trainer, directory = setup.config, setup.dataset, setup.trainer, self.directory

        compilation_pool = ThreadPoolExecutor(1)
        fingerprint = directory.read_fingerprint()
        stored_probe = fingerprint.probe if fingerprint and "model" not in config.accepted_changes else {}
        probe.require_same_outputs(
            stored_probe, config, dataset, trainer.model, (setup.state.params, setup.state.model_state)
        )

        def add_probe(fingerprint: RunFingerprint) -> None:
            if new_probe := probe.create_probe(setup):
                directory.write_fingerprint(replace(fingerprint, probe=new_probe))

        def write_run_files(step: int) -> None:
            change_detection.require_same_splits(dataset, fingerprint, "Undo that, or start a new run")
            if self._changes is None:
                directory.require_unused_directory()  # The first check did not hold the directory's lock.
            elif self._changes:
                self._require_remaining_steps(config, step, self._changes)
                directory.record_overrides(step, self._changes)
            splits = change_detection.compute_split_fingerprints(dataset)
            new_fingerprint = directory.write_inputs(config, dataset, splits, stored_probe)
            if not stored_probe:  # The probe compiles concurrently with the step.
                compilation_pool.submit(add_probe, new_fingerprint)
            directory.append_timeline_record(report_data.build_start_record(config, setup.state.params, step))

        # A resume validates its overrides of the optimizer itself.
        initial_state, allow_changes = setup.state, {"optimizer", *config.checkpoint["allow_changes"]}
        if config.init and self.has_checkpoint:
            initial_state = self._reload_initial_state(setup.state)
            allow_changes |= {"initial_state"} if initial_state is setup.state else set()
        checkpoints = Checkpoints(
            directory.path, on_start=write_run_files, **{**config.checkpoint, "allow_changes": allow_changes}
        )
        options = config.build_fit_options()
        if not is_array_data(dataset.train):
            del options["batch_size"]
        with compilation_pool:
            # Evaluation compiles concurrently with the step, unless their collectives could interleave.
            uses_one_device = len(trainer.devices) == 1 and not trainer.model.traits.prefers_data_parallelism
            array_splits = [split for split in dataset.get_held_out_splits().values() if is_array_data(split)]
            if uses_one_device and array_splits:
                compilation_pool.submit(setup.create_evaluator().warm_up_compilation, array_splits[0])
            state, history = trainer.fit(
                initial_state,
                dataset.train,
                validation=dataset.validation,
                checkpoint=checkpoints,
                progress=not quiet,
                tensorboard=directory.tensorboard_directory if config.train["tensorboard"] else None,
                **options,
            )
        return state, sum(record.get("skipped", 0) for record in history)

    def _reload_initial_state(self, state: TrainState) -> TrainState:
        """Return the state that the run began with, or `state` if the source in `init` is gone or changed.

        `Trainer.fit` can repeat the first step, to detect a changed model or loss, only from that state.
        """
        with contextlib.suppress(TensortreeError, OSError), warnings.catch_warnings(action="ignore"):
            restored_state = restore_weights(state, **(self.config.init or {}))
            if compute_checksum(restored_state.params) == self.directory.read_last_metadata().get(
                "first_weights"
            ):
                return restored_state
        return state

    def _require_remaining_steps(self, config: ResolvedConfig, step: int, changes: JsonObject) -> None:
        """Raise if the optimizer changes but no step would use it, which would mislabel the old result."""
        optimizer_changes = {key: change for key, change in changes.items() if key.startswith("optimizer.")}
        if not optimizer_changes or not step:
            return
        has_stopped = (
            "train.patience" not in changes and self.directory.read_summary().get("checkpoint") == "best"
        )
        if step >= config.total_steps or (
            has_stopped and self.directory.read_last_metadata().get("stopped_early")
        ):
            raise TensortreeError(
                f"{self.directory.path} finished at step {step}, so no step would use "
                f"{format_changes(optimizer_changes)}. Increase train.epochs, train.steps or "
                "train.patience too, or start a new run."
            )

    def _write_results(self, config: ResolvedConfig, summary: Summary, outcomes: JsonObject) -> None:
        if distributed.is_primary_process():
            self.directory.write_code(config)  # Training can import more modules.
            self.directory.write_results(summary, outcomes)
            write_run_report(self.directory, config.to_json())
        distributed.wait_at_barrier()
