"""Loading and evaluation of a run that has a checkpoint."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tensortree import nn
from tensortree.checkpoint.reading import open_checkpoint
from tensortree.data import Dataset, table
from tensortree.data.batches import as_batch, compute_fingerprint, is_array_data
from tensortree.data.dataset import Split
from tensortree.data.tables.inherited_encoding import validate_inherited_encoding
from tensortree.errors import TensortreeError
from tensortree.experiment.config.config import Config
from tensortree.experiment.config.document import JsonObject, Overrides, PathLike
from tensortree.experiment.config.optimizers import PLACEHOLDER_STEP_COUNT
from tensortree.experiment.config.origins import format_key_path
from tensortree.experiment.config.weights import restore_checkpoint_weights
from tensortree.experiment.run_directory import RunDirectory, Summary
from tensortree.experiment.runs import change_detection, probe
from tensortree.experiment.runs.assembly import TrainingSetup, build_setup, load_run_dataset
from tensortree.settings import configure
from tensortree.tree.leaves import PyTree
from tensortree.tree.paths import raise_on_differences

# These data keys set a file's location and format, and do not affect the model.
_FILE_FORMAT_KEYS = (
    "path",
    "separator",
    "decimal",
    "dates",
    "encoding",
    "blanks",
    "header",
    "sheet",
    "x",
    "y",
)
_ALLOW_CHANGES_KEYS = ("checkpoint", "allow_changes")
_CHANGED_DATA_ADVICE = "To evaluate an entire file, pass its path after the run"


class TrainedRun:
    """A run's config and one of its checkpoints.

    `overrides` can change only `code`, `checkpoint.allow_changes` and the file format keys.
    """

    def __init__(
        self, run: PathLike, which: str | None, overrides: Overrides = (), trust_code: bool = False
    ) -> None:
        configure()
        self.directory = RunDirectory(run)
        config = self.directory.read_config(overrides, trust_code)
        _validate_overrides(config)
        self.fingerprint = self.directory.read_fingerprint()
        # These keys select the checkpoint and define the scores.
        edits = self.directory.find_config_edits()
        self.directory.reject_config_edits(
            {
                key: edit
                for key, edit in edits.items()
                if key.startswith(("train.patience", "train.metrics", "train.monitor"))
            }
        )
        # The devices of the training machine can be unavailable on this one.
        local_settings = {
            "device": "cpu" if config.top_level["device"] == "cpu" else "auto",
            "devices": None,
            "shard": bool(config.top_level["shard"]),
        }
        self.config = replace(config, top_level={**config.top_level, **local_settings})
        self.checkpoint_name = which or config.default_checkpoint
        self.checkpoint = open_checkpoint(self.directory.path, self.checkpoint_name)  # A fit may prune it.
        self.data_fingerprint: JsonObject = self.checkpoint.manifest["metadata"].get("identity", {})

    def validate_encoding(self, file: Path) -> None:
        """Raise if the table `file` contradicts the run's `encoding`, unless an override sets that key."""
        source = self.config.data
        if source.factory is table and ("data", "encoding") not in self.config.document.overridden_keys:
            fitted = self.directory.read_preprocessing().get("fitted", {})
            validate_inherited_encoding(file, source.arguments["encoding"], fitted)

    def restore_setup(self, dataset: Dataset) -> TrainingSetup:
        """Build the trainer for `dataset`, with the checkpoint's weights and step."""
        # The schedules are unused, and their validation must not depend on the size of this dataset.
        config = replace(self.config, train={**self.config.train, "steps": PLACEHOLDER_STEP_COUNT})
        setup = build_setup(config, dataset)
        step = self.checkpoint.load(like=setup.state.step, select="step")
        state = restore_checkpoint_weights(setup.state.replace(step=step), self.checkpoint)
        self.require_same_behavior(dataset, setup.trainer.model, (state.params, state.model_state))
        return replace(setup, state=state)

    def require_same_behavior(self, dataset: Dataset | None, model: nn.Layer, weights: PyTree) -> None:
        """Raise if user code has other outputs than in training. `weights` is `(params, model_state)`."""
        if self.fingerprint and "model" not in self.config.accepted_changes:
            probe.require_same_outputs(self.fingerprint.probe, self.config, dataset, model, weights)


def evaluate(
    run: PathLike,
    file: PathLike | None = None,
    overrides: Overrides = (),
    *,
    which: str | None = None,
    trust_code: bool = False,
) -> Summary:
    """Evaluate a run's `"last"` or `"best"` checkpoint on its held-out splits, or on the data in `file`."""
    trained_run = TrainedRun(run, which, overrides, trust_code)
    if file is not None:
        trained_run.validate_encoding(Path(file))
    config = trained_run.config if file is None else _replace_data_file(trained_run.config, Path(file))
    with config.use_environment():
        dataset = load_run_dataset(
            config, trained_run.directory.read_preprocessing(), {} if file else trained_run.data_fingerprint
        )
        _validate_fingerprint(dataset, trained_run.data_fingerprint, file)
        splits = dataset.get_held_out_splits() or {"train" if file is None else "test": dataset.train}
        if file is None:
            change_detection.require_same_splits(dataset, trained_run.fingerprint, _CHANGED_DATA_ADVICE)
        setup = trained_run.restore_setup(dataset)
        summary, _ = evaluate_splits(setup, splits, trained_run.checkpoint_name)
    if file is None:
        change_detection.require_same_scores(setup, summary, trained_run.directory)
    return summary


def evaluate_splits(
    setup: TrainingSetup, splits: dict[str, Split], checkpoint_name: str
) -> tuple[Summary, dict[str, np.ndarray]]:
    """Return the summary of `setup.state`, and the targets and predictions of each split."""
    summary: Summary = {"step": int(setup.state.step), "checkpoint": checkpoint_name}
    predictions, evaluator = {}, setup.create_evaluator()
    for name, split in splits.items():
        summary[name], predictions[name] = evaluator.evaluate(split)
    return summary, predictions


def require_same_scaling(x_description: str | None, training_fingerprint: JsonObject, file: PathLike) -> None:
    """Raise if exactly one of the new inputs and the training inputs has the dtype uint8."""
    if str(x_description).startswith("uint8") != str(training_fingerprint.get("x")).startswith("uint8"):
        raise TensortreeError(
            f"{file}: x is {x_description}, but was {training_fingerprint.get('x')} in training. "
            "Only uint8 inputs are scaled as pixels, so convert x to the training dtype."
        )


def _validate_overrides(config: Config) -> None:
    for keys in config.document.overridden_keys:
        is_format_key = keys[0] == "data" and keys[-1] in _FILE_FORMAT_KEYS
        if keys[0] != "code" and keys != _ALLOW_CHANGES_KEYS and not is_format_key:
            allowed_keys = [f"data.{name}" for name in _FILE_FORMAT_KEYS if name in config.data.arguments]
            raise TensortreeError(
                f"{format_key_path(keys)} cannot be overridden for a trained run; "
                f"allowed keys: {', '.join([*allowed_keys, 'code', 'checkpoint.allow_changes'])}"
            )


def _replace_data_file(config: Config, file: Path) -> Config:
    """Return a config whose data source reads all of `file`, without a validation split."""
    if "path" not in config.data.arguments:
        raise TensortreeError(
            f"cannot evaluate {file}: the data type {config.data.type} has no argument 'path'"
        )
    return replace(
        config, data=config.data.replace_arguments(path=file.resolve(), validation=0.0, stride=None)
    )


def _validate_fingerprint(dataset: Dataset, expected: JsonObject, file: PathLike | None) -> None:
    if not is_array_data(dataset.train):
        return
    actual = compute_fingerprint(as_batch(dataset.train))
    if file is not None:
        require_same_scaling(actual.get("x"), expected, file)
        return
    # A split of modified data could put training rows into the validation set.
    raise_on_differences(
        f"the data has changed since training. {_CHANGED_DATA_ADVICE}",
        [
            f"{key}: was {expected.get(key)}, now {actual[key]}"
            for key in actual
            if expected.get(key) != actual[key]
        ],
    )
