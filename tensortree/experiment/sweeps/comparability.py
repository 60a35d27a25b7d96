"""Verification that a sweep's new trials would parse the data as its started trials did."""

import json
import warnings

from tensortree.data import Dataset
from tensortree.data.batches import as_batch
from tensortree.errors import TensortreeError
from tensortree.experiment.config.config import Config
from tensortree.experiment.runs.assembly import load_dataset
from tensortree.experiment.sweep_directory import SweepDirectory, SweepPlan


def require_comparable_trials(directory: SweepDirectory, configs: dict[str, Config], plan: SweepPlan) -> None:
    """Raise if trials remain to start, and a trial without a fingerprint has other preprocessing than theirs.

    `configs` are indexed by the JSON text of their stored form.
    """
    started_names = directory.list_started_trials(plan)
    if len(started_names) == len(plan.trial_configs):
        return
    names_by_source = {
        json.dumps(plan.trial_configs[name]["data"]): name
        for name in started_names
        if (trial := directory.get_trial_directory(name)).preprocessing_file.exists()
        and not trial.fingerprint_file.exists()
        and trial.summary_file.exists()
    }
    for name in names_by_source.values():
        config, trial = configs[json.dumps(plan.trial_configs[name])], directory.get_trial_directory(name)
        if config.init or not config.data.is_builtin:  # With `init`, all trials inherit one preprocessing.
            continue
        with config.use_environment(), warnings.catch_warnings(action="ignore"):
            expected = _describe_encoding(load_dataset(config, **trial.read_preprocessing()))
            actual = _describe_encoding(load_dataset(config))
        if differences := [key for key in expected | actual if expected.get(key) != actual.get(key)]:
            key = differences[0]
            raise TensortreeError(
                f"{trial.path} was trained by an earlier version that parsed the data differently ({key}: "
                f"was {expected.get(key)}, now {actual.get(key)}), so new trials would not be comparable. "
                "Run the sweep in another directory."
            )


def _describe_encoding(dataset: Dataset) -> dict[str, object]:
    """Return the labels, the size of the training split and the column types, without fitted statistics."""
    fitted = dataset.fitted or {}
    return {
        "labels": dataset.labels,
        "training rows": as_batch(dataset.train).size,
        "pixel ranges": fitted.get("ranges"),
        **{
            f"column {column['name']!r}": column["kind"]
            + " (case-sensitive)" * column.get("case_sensitive", False)
            for column in fitted.get("columns", ())
        },
    }
