"""Comparison of a run's current data and scores with those of its training."""

import contextlib
import math
import re
from collections.abc import Iterator

from tensortree.data import Dataset
from tensortree.data.batches import as_batch, compute_fingerprint, is_array_data
from tensortree.errors import TensortreeError
from tensortree.experiment.config.fingerprint import RunFingerprint
from tensortree.experiment.run_directory import RunDirectory, Summary
from tensortree.experiment.runs.assembly import TrainingSetup
from tensortree.train.change_detection import FLOAT32_TOLERANCE, LOW_PRECISION_TOLERANCE
from tensortree.tree.paths import raise_on_differences

METRIC_TOLERANCE = 0.01  # Rounding error can change the predicted class of an example.


def compute_split_fingerprints(dataset: Dataset) -> dict[str, str]:
    """Return the dtype, shape and checksum of each array in the held-out splits."""
    return {
        f"{name} {path}": description
        for name, split in dataset.get_held_out_splits().items()
        if is_array_data(split)
        for path, description in compute_fingerprint(as_batch(split)).items()
    }


def require_same_splits(dataset: Dataset, fingerprint: RunFingerprint | None, advice: str) -> None:
    """Raise if an array of a held-out split differs from the one in training."""
    if fingerprint:
        expected, actual = fingerprint.splits, compute_split_fingerprints(dataset)
        raise_on_differences(
            f"the data has changed since training. {advice}",
            [
                f"{key}: was {expected.get(key)}, now {actual.get(key)}"
                for key in expected | actual
                if expected.get(key) != actual.get(key)
            ],
        )


def require_same_scores(setup: TrainingSetup, summary: Summary, directory: RunDirectory) -> None:
    """Raise if user code gives other scores than the summary in `directory` has for the same step."""
    stored_summary = directory.read_summary()
    if (
        not setup.config.references
        or setup.config.accepted_changes
        or summary["step"] != stored_summary.get("step")
    ):
        return
    backend = setup.trainer.functions.config.backend
    was_low_precision = (directory.read_last_metadata().get("first_step") or {}).get("is_low_precision", True)
    is_low_precision = was_low_precision or backend.mixed_precision or not backend.is_cpu
    tolerance = LOW_PRECISION_TOLERANCE if is_low_precision else FLOAT32_TOLERANCE
    differences = []
    for split in setup.dataset.get_held_out_splits():
        for name, actual in summary[split].items():
            expected = stored_summary.get(split, {}).get(name)
            floor = 0.01 * tolerance if name == "loss" else METRIC_TOLERANCE
            if expected is not None and not math.isclose(actual, expected, rel_tol=tolerance, abs_tol=floor):
                differences.append(f"{split} {name}: was {expected:.5g}, now {actual:.5g}")
    raise_on_differences(
        f"the scores differ from those in summary.json, so {', '.join(setup.config.references)} or something "
        "that it imports or reads has changed. Undo the change, or accept it with the override "
        "checkpoint.allow_changes=[data] or checkpoint.allow_changes=[model]",
        differences,
    )


@contextlib.contextmanager
def translate_library_advice() -> Iterator[None]:
    """Replace the Python argument that an error of `Trainer.fit` recommends with the config override."""
    try:
        yield
    except TensortreeError as error:
        pattern = r"Checkpoints\([^()]*allow_changes=\[\W(\w+)\W\]\)"
        error.args = (re.sub(pattern, r"the override checkpoint.allow_changes=[\1]", str(error)),)
        raise
