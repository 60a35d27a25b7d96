"""The files of a sweep directory: one run directory per trial, and the plan with each trial's config."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from tensortree.errors import TensortreeError
from tensortree.experiment.config.config import Config, parse_config
from tensortree.experiment.config.data_checksums import compute_data_checksums, compute_init_checksums
from tensortree.experiment.config.document import Document, JsonObject, PathLike
from tensortree.experiment.config.relocation import find_moved_paths, replace_paths
from tensortree.experiment.config.trust import record_trust, select_import_policy
from tensortree.experiment.config.user_modules import SourceFile, SourceFiles, UserCode
from tensortree.experiment.run_directory import SWEEP_PLAN_FILE, RunDirectory, generate_default_paths
from tensortree.filesystem import parse_local_path, write_file_atomically
from tensortree.train.json_lines import format_json


@dataclass(frozen=True)
class SweepPlan:
    """The contents of `sweep.json`. `sources` has the text of the user modules, by directory and path."""

    ranking_metric: str | None
    swept_keys: list[str]
    data_checksums: dict[str, str]
    trial_configs: dict[str, JsonObject]
    sources: dict[str, dict[str, str]] = field(default_factory=dict)

    def to_json(self) -> JsonObject:
        """Return the stored form of the plan."""
        return {
            "by": self.ranking_metric,
            "keys": self.swept_keys,
            "files": self.data_checksums,
            "trials": self.trial_configs,
            **({"code": self.sources} if self.sources else {}),
        }

    def get_source_files(self, trial_config: JsonObject) -> SourceFiles:
        """Return the stored modules from the `code` directories of one trial."""
        entries = trial_config.get("code")
        return {
            name: SourceFile(Path(directory), text.encode(errors="surrogateescape"))
            for directory in (map(str, entries[::-1]) if isinstance(entries, list) else ())
            for name, text in self.sources.get(directory, {}).items()
        }

    @classmethod
    def from_json(cls, values: JsonObject) -> Self:
        """Parse the stored form of a plan."""
        for name in values["trials"]:
            if not re.fullmatch(r"trial-[0-9]+", name):
                raise ValueError(f"expected a trial name such as trial-000, found {name!r}")
        trial_configs = {name: {**config} for name, config in values["trials"].items()}
        sources = {directory: {**texts} for directory, texts in values.get("code", {}).items()}
        return cls(values["by"], values["keys"], {**values["files"]}, trial_configs, sources)


class SweepDirectory:
    """The paths of one sweep, and the methods that read and write its plan.

    `trust_code` allows the code that the stored configs name, if this user did not train them.
    """

    def __init__(self, path: PathLike, trust_code: bool = False) -> None:
        self.trust_code = trust_code
        self._code_by_sources: dict[frozenset[tuple[str, SourceFile]], UserCode] = {}
        self.path = parse_local_path(path)
        self.plan_file = self.path / SWEEP_PLAN_FILE
        self.best_config_file = self.path / "best.yaml"
        self.summary_file = self.path / "summary.json"
        self.report_file = self.path / "report.html"
        self.lock_file = self.path / ".lock"

    @classmethod
    def find_available_directory(cls, name: str, configs: list[JsonObject], trust_code: bool = False) -> Self:
        """Return the first default directory that is unused or contains an interrupted sweep of `configs`."""
        directories = (cls(path, trust_code) for path in generate_default_paths(name))
        return next(d for d in directories if not d.path.exists() or d._is_interrupted_sweep(configs))

    def has_plan(self) -> bool:
        """Return whether the directory contains a sweep."""
        return self.plan_file.is_file()

    def create_directory(self) -> None:
        """Create the directory if necessary. Raise if the path contains data that is not a sweep."""
        if not self.has_plan() and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise TensortreeError(f"{self.path} already exists and is not a sweep. Choose another directory.")
        self.path.mkdir(parents=True, exist_ok=True)

    def read_plan(self) -> SweepPlan:
        """Read the plan as it is stored, without importing the code that its configs reference."""
        try:
            return SweepPlan.from_json(json.loads(self.plan_file.read_bytes()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise TensortreeError(f"{self.plan_file} is corrupt: {error!r}") from None

    def parse_trial_config(self, plan: SweepPlan, name: str) -> Config:
        """Validate the planned config of the trial `name`, with the plan's copy of the user code."""
        values = plan.trial_configs[name]
        files = plan.get_source_files(values)
        policy = select_import_policy(self.path, values, files, self.trust_code)
        code = self._code_by_sources.setdefault(frozenset(files.items()), UserCode(files))
        return parse_config(Document(values), UserCode() if policy.untrusted_path else code, policy)

    def update_plan(
        self,
        parsed_configs: list[Config],
        swept_keys: list[str],
        ranking_metric: str | None,
        validate_plan: Callable[[SweepPlan], None],
    ) -> SweepPlan:
        """Validate, write and return a plan for `parsed_configs`. Earlier trials keep their names."""
        configs = [config.to_json() for config in parsed_configs]
        previous_plan = self.read_plan() if self.has_plan() else SweepPlan(None, [], {}, {})
        started_names = self.list_started_trials(previous_plan)
        requested = set(map(json.dumps, configs))
        trials = {}
        previous_plan = self._adapt_plan(previous_plan, configs)
        for name, config in previous_plan.trial_configs.items():
            if json.dumps(config) in requested:
                trials[name] = config
            elif name in started_names:
                raise TensortreeError(
                    f"{self.path} contains a sweep with other trials: {name} has started but is not "
                    "requested. Values can be added; to change or remove one, choose another directory."
                )
        planned = set(map(json.dumps, trials.values()))
        all_names = (f"trial-{index:03d}" for index in itertools.count())
        unused_names = (name for name in all_names if name not in previous_plan.trial_configs)
        trials |= {next(unused_names): config for config in configs if json.dumps(config) not in planned}

        checksums = compute_data_checksums(configs) | compute_init_checksums(configs)
        sources = _collect_sources(parsed_configs)
        if started_names:
            self._require_same_inputs(previous_plan, checksums, sources)
            checksums = previous_plan.data_checksums | checksums
        plan = SweepPlan(ranking_metric, swept_keys, checksums, trials, sources)
        validate_plan(plan)
        for parsed_config, config in zip(parsed_configs, configs, strict=True):
            if parsed_config.references or parsed_config.code_directories:
                record_trust(config, plan.get_source_files(config))
        self.summary_file.unlink(missing_ok=True)
        write_file_atomically(self.plan_file, format_json(plan.to_json()).encode())
        return plan

    def get_trial_directory(self, name: str) -> RunDirectory:
        """Return the run directory of the trial `name`."""
        return RunDirectory(self.path / name)

    def list_started_trials(self, plan: SweepPlan) -> list[str]:
        """Return the names of the trials in `plan` that have written their config."""
        return [name for name in plan.trial_configs if self.get_trial_directory(name).config_file.exists()]

    def _require_same_inputs(
        self, plan: SweepPlan, checksums: dict[str, str], sources: dict[str, dict[str, str]]
    ) -> None:
        for path, checksum in checksums.items():
            if plan.data_checksums.get(path, checksum) != checksum:
                raise TensortreeError(
                    f"{path} has changed since the sweep started. Choose another directory."
                )
        for directory, texts in sources.items():
            for name, text in texts.items():
                if plan.sources.get(directory, {}).get(name, text) != text:
                    raise TensortreeError(
                        f"{Path(directory, name)} has changed since the sweep started. Choose another "
                        f"directory, or finish the sweep with its stored code: tensortree resume {self.path}"
                    )

    def _is_interrupted_sweep(self, configs: list[JsonObject]) -> bool:
        if not self.has_plan():
            return False
        plan = self.read_plan()
        summary_files = [self.get_trial_directory(name).summary_file for name in plan.trial_configs]
        if len(summary_files) != len(configs) or all(map(Path.exists, [self.summary_file, *summary_files])):
            return False
        return [*self._adapt_plan(plan, configs).trial_configs.values()] == configs

    def _adapt_plan(self, plan: SweepPlan, configs: list[JsonObject]) -> SweepPlan:
        """Return `plan` with new keys' defaults, and the paths of `configs` if the project has moved."""
        trial_configs = self._upgrade_trial_configs(plan, set(map(json.dumps, configs)))
        moves, checksums = {}, dict(plan.data_checksums)
        for old_path, new_path in find_moved_paths(trial_configs.values(), configs).items():
            pattern = rf"(init: )?{re.escape(old_path)}( \(\w+\))?"
            keys = [key for key in checksums if re.fullmatch(pattern, key)]
            if keys or old_path in plan.sources:  # Only these allow verifying that the contents are the same.
                moves[old_path] = new_path
                checksums |= {key.replace(old_path, new_path, 1): checksums.pop(key) for key in keys}
        return replace(
            plan,
            data_checksums=checksums,
            trial_configs={name: replace_paths(config, moves) for name, config in trial_configs.items()},
            sources={moves.get(directory, directory): texts for directory, texts in plan.sources.items()},
        )

    def _upgrade_trial_configs(self, plan: SweepPlan, current_configs: set[str]) -> dict[str, JsonObject]:
        """Add new keys' defaults to each valid, trusted trial whose JSON text is not in `current_configs`."""
        configs = dict(plan.trial_configs)
        for name, config in plan.trial_configs.items():
            if json.dumps(config) not in current_configs:
                with contextlib.suppress(TensortreeError):
                    configs[name] = self.parse_trial_config(plan, name).to_json()
        return configs


def _collect_sources(configs: list[Config]) -> dict[str, dict[str, str]]:
    sources: dict[str, dict[str, str]] = {}
    for code in dict.fromkeys(config.code for config in configs):
        for name, file in code.files.items():
            sources.setdefault(str(file.directory), {})[name] = file.source.decode(errors="surrogateescape")
    return sources
