"""Training and ranking of a sweep's trials, each in a standard run directory."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import filelock

from tensortree import distributed
from tensortree.errors import TensortreeError, lookup_option
from tensortree.experiment.config.config import Config, parse_config
from tensortree.experiment.config.document import ConfigSource, Document, JsonObject, Overrides, PathLike
from tensortree.experiment.config.user_modules import UserCode
from tensortree.experiment.reports import ranking
from tensortree.experiment.reports.console import print_text
from tensortree.experiment.reports.page import write_report, write_run_report
from tensortree.experiment.reports.records import RunRecord, read_trial_records
from tensortree.experiment.run_directory import Summary, select_source_policy
from tensortree.experiment.runs.runner import RunExecutor
from tensortree.experiment.runs.trained_run import evaluate
from tensortree.experiment.sweep_directory import SweepDirectory, SweepPlan
from tensortree.experiment.sweeps import grid
from tensortree.experiment.sweeps.comparability import require_comparable_trials
from tensortree.experiment.sweeps.worker_pool import WorkerPool
from tensortree.filesystem import write_file_atomically
from tensortree.objectives.metric_set import MetricSet
from tensortree.settings import configure
from tensortree.train.json_lines import format_json
from tensortree.tree.printing import format_table


def sweep(
    config: ConfigSource,
    values: Overrides = (),
    out: PathLike | None = None,
    *,
    quiet: bool = False,
    trust_code: bool = False,
) -> Summary:
    """Train `config` for every combination of `values` and its section `sweep`, and return the ranking.

    `values` has the form `{"seed": [0, 1], "model.dropout": {"uniform": [0, 0.5]}, "draws": 8}` or
    `["seed=0,1"]`. Repeating the call resumes an interrupted sweep, and more values add trials to `out`.
    `trust_code` allows the code that stored configs name, if this user did not train them.
    """
    configure()
    document = grid.add_sweep_values(Document(config), values)
    swept_keys, trial_documents = grid.generate_trials(document)
    policy = select_source_policy(config, trust_code)
    # Trials with the same `code` section share their modules, and therefore their compiled functions.
    codes: defaultdict[str, UserCode] = defaultdict(UserCode)
    configs = _index_configs(
        parse_config(trial, codes[repr(trial.values.get("code"))], policy) for trial in trial_documents
    )
    if ranking_metric := grid.get_ranking_metric(document):
        with document.locate_errors(("sweep", "by")):
            ranking_metric = _resolve_criterion(ranking_metric, list(configs.values()))
    name = "sweep" if isinstance(config, Mapping) else f"{Path(config).stem}-sweep"
    stored_configs = list(map(json.loads, configs))
    directory = (
        SweepDirectory.find_available_directory(name, stored_configs, trust_code)
        if out is None
        else SweepDirectory(out, trust_code)
    )
    with _lock_directory(directory):
        validate_plan = functools.partial(require_comparable_trials, directory, configs)
        plan = directory.update_plan(list(configs.values()), swept_keys, ranking_metric, validate_plan)
        return _execute_plan(directory, plan, configs, quiet)


def resume_sweep(path: PathLike, *, quiet: bool = False, trust_code: bool = False) -> Summary:
    """Train the unfinished trials in the sweep directory `path`, and return the ranking."""
    configure()
    directory = SweepDirectory(path, trust_code)
    with _lock_directory(directory):
        plan = directory.read_plan()
        configs = _index_configs(directory.parse_trial_config(plan, name) for name in plan.trial_configs)
        # The update verifies the data checksums and adds the defaults of new config keys.
        validate_plan = functools.partial(require_comparable_trials, directory, configs)
        plan = directory.update_plan(
            list(configs.values()), plan.swept_keys, plan.ranking_metric, validate_plan
        )
        return _execute_plan(directory, plan, configs, quiet)


def _resolve_criterion(criterion: str, configs: list[Config]) -> str:
    """Validate `criterion`, and add the prefix `max:` if only the config shows that higher is better."""
    name, sign = ranking.parse_criterion(criterion)
    for config in configs:
        lookup_option("score", name, dict.fromkeys(config.list_score_names() or [name]))
    mode = MetricSet(configs[0].metrics or (), None).get_mode(name)
    return f"max:{name}" if criterion == name and sign > 0 and mode == "max" else criterion


def _index_configs(configs: Iterable[Config]) -> dict[str, Config]:
    """Return the distinct configs by the JSON text of their stored form."""
    return {json.dumps(config.to_json()): config for config in configs}


def _lock_directory(directory: SweepDirectory) -> AbstractContextManager[object]:
    if not distributed.is_single_process():
        raise TensortreeError("a sweep must run in a single process")
    directory.create_directory()
    try:
        return filelock.FileLock(directory.lock_file, blocking=False).acquire()
    except filelock.Timeout:
        raise TensortreeError(f"another process is training into {directory.path}") from None


def _execute_plan(
    directory: SweepDirectory, plan: SweepPlan, configs: dict[str, Config], quiet: bool
) -> Summary:
    executors = []
    for name, stored_config in plan.trial_configs.items():
        trial_directory = directory.get_trial_directory(name)
        if trial_directory.config_file.exists():
            trial_directory.reject_config_edits(trial_directory.find_config_edits())
            if directory.trust_code and configs[json.dumps(stored_config)].references:
                trial_directory.trust_stored_code()
        if trial_directory.summary_file.exists():
            if not trial_directory.report_file.exists():  # The trial was killed between the two files.
                write_run_report(trial_directory)
        elif trial_directory.config_file.exists():
            config = trial_directory.read_config(_get_path_overrides(stored_config), directory.trust_code)
            executors.append(RunExecutor(config, trial_directory, changes={}))
        else:
            executors.append(RunExecutor(configs[json.dumps(stored_config)], trial_directory))
    _require_same_behavior(directory, plan, configs)
    trial_count = len(plan.trial_configs)
    if not quiet:
        print_text(f"{trial_count} trials in {directory.path}, {len(executors)} remaining")
    metric_name, _ = ranking.parse_criterion(plan.ranking_metric or "loss")
    pool = WorkerPool(executors, metric_name, quiet)
    failures = pool.train_trials()
    if not (records := read_trial_records(directory, plan, pool.resolved_configs)):
        raise TensortreeError(f"no trial could start. {next(iter(failures.values()))}")
    summary = _write_results(directory, plan, records, failures, quiet)
    if failures:
        errors = "".join(f"\n  {name}: {message}" for name, message in failures.items())
        raise TensortreeError(
            f"{len(failures)} of {trial_count} trials failed; the others are ranked.{errors}"
        )
    return summary


def _get_path_overrides(planned_config: JsonObject) -> JsonObject:
    """Return the planned `data.path`, which differs from a started trial's if the project has moved."""
    return {"data.path": path} if (path := planned_config["data"].get("path")) else {}


def _require_same_behavior(directory: SweepDirectory, plan: SweepPlan, configs: dict[str, Config]) -> None:
    """Evaluate one finished trial for each set of user callables, which raises if their behavior changed."""
    names_by_references = {
        references: name
        for name, stored_config in plan.trial_configs.items()
        if (references := configs[json.dumps(stored_config)].references)
        and "validation" in directory.get_trial_directory(name).read_summary()
    }
    for name in names_by_references.values():
        try:
            overrides = _get_path_overrides(plan.trial_configs[name])
            evaluate(directory.path / name, overrides=overrides, trust_code=directory.trust_code)
        except TensortreeError as error:  # An override would apply to the new trials only.
            message = re.sub(r"accept it with the override .*\]", "choose another directory", str(error))
            raise TensortreeError(f"{directory.path / name}: {message}") from None


def _write_results(
    directory: SweepDirectory,
    plan: SweepPlan,
    records: list[RunRecord],
    failures: dict[str, str],
    quiet: bool,
) -> Summary:
    """Rank the trials, and write `best.yaml`, `report.html` and, to mark the end, `summary.json`."""
    results = ranking.rank_runs(records, plan.ranking_metric, plan.swept_keys)
    best_row = results["ranking"][0]
    if best_row["scores"]:
        best_name = next(name for name in best_row["runs"] if name not in best_row["without_score"])
        config_file = directory.get_trial_directory(best_name).config_file
        write_file_atomically(directory.best_config_file, config_file.read_bytes())
    summary = {**results, "failed": failures}
    write_report(directory.report_file, directory.path.resolve().name, records, results)
    write_file_atomically(directory.summary_file, format_json(summary, indent=2).encode())
    if not quiet:
        print_text(format_table(ranking.build_table(results)))
        if best_row["scores"]:
            print_text(f"best config: {directory.best_config_file}")
        print_text(f"report: {directory.report_file}")
    return summary
