"""Ranking of runs by a validation metric. Runs that differ only in their seed are aggregated."""

import json
import math
import statistics

from tensortree.errors import TensortreeError, format_suggestion
from tensortree.experiment.config.document import JsonObject
from tensortree.experiment.reports.records import RunRecord
from tensortree.experiment.run_directory import Summary
from tensortree.objectives.metric_set import get_builtin_mode

_SEED_KEYS = ("seed", "model.seed")
_DEFAULT_RANKING_METRICS = ("accuracy", "binary_accuracy", "rmse", "mae")


def rank_runs(
    runs: list[RunRecord], criterion: str | None = None, swept_keys: list[str] | None = None
) -> JsonObject:
    """Return the keys `by` and `ranking` of a sweep's summary. See `parse_criterion` for `criterion`.

    With `swept_keys`, a setting that only some optimizer or model types have is omitted unless it is swept.
    """
    all_scores = [run.summary["validation"] for run in runs if "validation" in run.summary]
    metric_names = [
        name for name in next(iter(all_scores), {}) if all(name in scores for scores in all_scores)
    ]
    default_metric = next((name for name in metric_names if name in _DEFAULT_RANKING_METRICS), "loss")
    monitor, mode = (
        next((run.settings.get(f"train.{key}") for run in runs), None) for key in ("monitor", "mode")
    )
    if monitor != "loss" and monitor in metric_names:
        default_metric = str(monitor)
    metric_name, sign = parse_criterion(criterion or default_metric)
    if mode and (criterion or default_metric) == monitor:
        sign = -1 if mode == "max" else 1
    if metric_names and metric_name not in metric_names:
        raise TensortreeError(
            f"there is no validation score {metric_name!r} to rank by. "
            f"{format_suggestion(metric_name, metric_names)}"
        )

    varying_keys = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.settings)
        if key not in _SEED_KEYS and len({json.dumps(run.settings.get(key)) for run in runs}) > 1
    ]
    groups: dict[str, list[RunRecord]] = {}
    for run in runs:
        # A run that `Trainer.fit` wrote directly has no config to compare, so it is a separate group.
        group_key = [run.settings.get(key) for key in varying_keys] if run.settings else str(run.path)
        groups.setdefault(json.dumps(group_key), []).append(run)
    if swept_keys is not None:
        common_keys = set.intersection(*(set(run.settings) for run in runs))
        swept_prefixes = tuple(f"{key}." for key in swept_keys)
        varying_keys = [
            key for key in varying_keys if key in common_keys or f"{key}.".startswith(swept_prefixes)
        ]
    rows = [_aggregate_runs(group, varying_keys, metric_names) for group in groups.values()]

    def get_sort_key(row: JsonObject) -> tuple[float, ...]:
        score, loss = (row["scores"].get(name, {}).get("mean", math.nan) for name in (metric_name, "loss"))
        if math.isnan(score) or math.isnan(loss):
            return (2,)
        return bool(row["without_score"]), sign * score, loss

    return {"by": metric_name, "ranking": sorted(rows, key=get_sort_key)}


def parse_criterion(criterion: str) -> tuple[str, int]:
    """Return the metric's name, and -1 to maximize it or 1 to minimize it.

    The prefix `max:` or `min:` sets the direction. Without one, only a built-in metric can be maximized.
    """
    mode, _, name = (
        criterion.partition(":") if criterion.startswith(("max:", "min:")) else ("", "", criterion)
    )
    return name, -1 if (mode or get_builtin_mode(name)) == "max" else 1


def build_table(results: JsonObject) -> list[list[str]]:
    """Return the header and the rows of a table for the result of `rank_runs`."""
    rows = results["ranking"]
    metric_names = sorted(
        {name for row in rows for name in row["scores"]}, key=lambda name: (name != results["by"], name)
    )
    table = [["rank", *rows[0]["settings"], *(f"validation {name}" for name in metric_names), "runs"]]
    for rank, row in enumerate(rows, 1):
        settings = map(format_setting, row["settings"].values())
        scores = [_format_score(row["scores"].get(name)) for name in metric_names]
        statuses = row["without_score"]
        run_labels = [f"{name} ({statuses[name]})" if name in statuses else name for name in row["runs"]]
        table.append([str(rank), *settings, *scores, ", ".join(run_labels)])
    return table


def format_setting(value: object) -> str:
    """Return a config value as the text of a table cell."""
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _format_score(score: dict[str, float] | None) -> str:
    if not score:
        return "-"
    return f"{score['mean']:.4g}" + (f" ± {score['deviation']:.2g}" if "deviation" in score else "")


def _aggregate_runs(runs: list[RunRecord], setting_keys: list[str], metric_names: list[str]) -> JsonObject:
    unscored = {run.name: status for run in runs if (status := _get_unscored_status(run.summary))}
    scores = {}
    for name in metric_names:
        values = [run.summary["validation"][name] for run in runs if run.name not in unscored]
        if values and None not in values:
            deviation = {"deviation": statistics.stdev(values)} if len(values) > 1 else {}
            scores[name] = {"mean": statistics.fmean(values), **deviation}
    return {
        "settings": {key: runs[0].settings.get(key) for key in setting_keys},
        "scores": scores,
        "runs": [run.name for run in runs],
        "without_score": unscored,
    }


def _get_unscored_status(summary: Summary) -> str | None:
    """Return the reason that a run has no validation score, or None if it has one."""
    if "validation" not in summary:
        return "diverged" if "diverged" in summary else "not validated" if summary else "unfinished"
    return "diverged" if summary["validation"]["loss"] is None else None
