"""The contents of a run directory that a report displays. Reading them imports no user code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensortree.checkpoint.run_layout import CHECKPOINTS_DIRECTORY, METRICS_FILE, TIMELINE_FILE
from tensortree.errors import TensortreeError
from tensortree.experiment.config.document import Document, JsonObject, flatten_config
from tensortree.experiment.run_directory import RunDirectory, parse_json_object
from tensortree.experiment.sweep_directory import SweepDirectory, SweepPlan
from tensortree.objectives.metric_set import NON_METRIC_KEYS

MAX_LEAVES = 150

type Curve = list[tuple[int, float | None]]


class LeafProbe(NamedTuple):
    """The statistics of one leaf at one step. A norm is None if it is not finite."""

    step: int
    norm: float | None
    gradient_norm: float | None
    update_ratio: float | None


@dataclass(frozen=True)
class LeafRow:
    """One row of the parameter table. `curves` are the norm, the gradient norm and the update ratio."""

    path: str
    shape: list[int]
    size: int | None
    optimizer: str
    curves: list[Curve]
    warning: str


class RunRecord:
    """The settings, results and time series of the run at `path`.

    Passing `config` avoids parsing `config.yaml`. `planned_config` is a trial's entry in its sweep's plan,
    which provides the keys that were added after the trial's config was written.
    """

    def __init__(
        self, path: Path, config: JsonObject | None = None, planned_config: JsonObject | None = None
    ) -> None:
        directory = RunDirectory(path)
        has_config_file = directory.config_file.is_file()
        if not has_config_file and not (path / CHECKPOINTS_DIRECTORY).is_dir():
            raise TensortreeError(f"{path} is not a run directory or a sweep directory")
        self.path, self.name = path, path.resolve().name
        config = config or (Document(directory.config_file).values if has_config_file else None)
        self.settings = flatten_config(_add_missing_keys(config, planned_config)) if config else {}
        self.summary = directory.read_summary()
        self.outcomes = _read_json_object(directory.outcomes_file)
        self.history = [row for row in _read_json_lines(path / METRICS_FILE) if "step" in row]
        self.probes: list[JsonObject] = []
        self.learning_rates: dict[str, Curve] = {}
        self.leaf_metadata: dict[str, JsonObject] = {}
        for row in _read_json_lines(path / TIMELINE_FILE):
            self._add_timeline_record(row)
        self.last_step = max((rows[-1]["step"] for rows in (self.history, self.probes) if rows), default=0)

    def get_curve(self, metric_name: str, split: str | None = None) -> Curve:
        """Return a metric by step, on the training data or on `split`."""
        return [
            (row["step"], (row.get(split, {}) if split else row).get(metric_name)) for row in self.history
        ]

    def list_metric_names(self) -> list[str]:
        """Return the names of the metrics in the first and last records of the history."""
        names = (name for row in self.history[:1] + self.history[-1:] for name in row)
        return [name for name in dict.fromkeys(names) if name not in NON_METRIC_KEYS]

    def build_leaf_rows(self) -> list[LeafRow]:
        """Return at most `MAX_LEAVES` rows in tree order. Leaves with a warning have priority."""
        last_values = self.probes[-1]["leaves"] if self.probes else {}
        max_gradient_norm = max((values[1] or 0 for values in last_values.values()), default=0)
        rows = []
        for path in self.leaf_metadata or last_values:
            metadata = self.leaf_metadata.get(path, {})
            probes = [
                LeafProbe(row["step"], *row["leaves"][path]) for row in self.probes if path in row["leaves"]
            ]
            curves: list[Curve] = [
                [(probe.step, probe.norm) for probe in probes],
                [(probe.step, probe.gradient_norm) for probe in probes],
                [(probe.step, probe.update_ratio) for probe in probes if probe.update_ratio is not None],
            ]
            shape = metadata.get("shape", [])
            size = math.prod(shape) if metadata else None
            warning = _diagnose_leaf(probes, max_gradient_norm)
            rows.append(LeafRow(path, shape, size, metadata.get("rule", ""), curves, warning))
        visible_paths = {row.path for row in sorted(rows, key=lambda row: not row.warning)[:MAX_LEAVES]}
        return [row for row in rows if row.path in visible_paths]

    def _add_timeline_record(self, row: JsonObject) -> None:
        # A resumed run restarts from its checkpoint, which invalidates the records of later steps.
        is_start_record = "tree" in row
        while self.probes and self.probes[-1]["step"] >= row["step"] + is_start_record:
            self.probes.pop()
        if "leaves" in row:
            self.probes.append(row)
        self.leaf_metadata = row.get("tree", self.leaf_metadata)
        for name, points in row.get("learning_rates", {}).items():
            earlier_points = [point for point in self.learning_rates.get(name, []) if point[0] < row["step"]]
            self.learning_rates[name] = earlier_points + points


def read_trial_records(
    directory: SweepDirectory, plan: SweepPlan, known_configs: Mapping[str, JsonObject]
) -> list[RunRecord]:
    """Return a record for each started trial. `known_configs` avoids parsing those trials' `config.yaml`."""
    return [
        RunRecord(directory.get_trial_directory(name).path, known_configs.get(name), plan.trial_configs[name])
        for name in directory.list_started_trials(plan)
    ]


def _add_missing_keys(values: object, defaults: object) -> object:
    """Merge `defaults` into `values` recursively, in mappings of equal `type` and lists of equal length."""
    if isinstance(values, list) and isinstance(defaults, list) and len(values) == len(defaults):
        return list(map(_add_missing_keys, values, defaults))
    if (
        not isinstance(values, dict)
        or not isinstance(defaults, dict)
        or values.get("type") != defaults.get("type")
    ):
        return values
    merged = {key: _add_missing_keys(value, defaults.get(key)) for key, value in values.items()}
    return merged | {key: value for key, value in defaults.items() if key not in values}


def _diagnose_leaf(probes: list[LeafProbe], max_gradient_norm: float) -> str:
    """Return "exploding", "dead" or an empty string."""
    if not probes:
        return ""
    first, last = probes[0], probes[-1]
    if (
        last.norm is None
        or last.gradient_norm is None
        or last.gradient_norm > 1000 * (first.gradient_norm or math.inf)
        or (last.step > 30 and (last.update_ratio or 0) > 0.3)
    ):
        return "exploding"
    # In step 1, a zero-initialized layer blocks the gradients of all earlier layers.
    return "dead" if last.step > 1 and last.gradient_norm <= 1e-7 * max_gradient_norm else ""


def _read_json_object(file: Path) -> JsonObject:
    return parse_json_object(file.read_bytes()) if file.is_file() else {}


def _read_json_lines(file: Path) -> list[JsonObject]:
    lines = file.read_bytes().splitlines() if file.is_file() else []
    return list(filter(None, map(parse_json_object, lines)))
