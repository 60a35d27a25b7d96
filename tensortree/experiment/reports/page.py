"""Rendering of run directories as one HTML page without scripts or external resources."""

import functools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tensortree.errors import TensortreeError
from tensortree.experiment.config.document import JsonObject, PathLike
from tensortree.experiment.reports import charts, ranking
from tensortree.experiment.reports.charts import Chart, Series
from tensortree.experiment.reports.records import RunRecord, read_trial_records
from tensortree.experiment.run_directory import RunDirectory, require_replaceable
from tensortree.experiment.sweep_directory import SweepDirectory
from tensortree.filesystem import parse_local_path, replace_atomically
from tensortree.objectives.metric_set import get_builtin_mode

if TYPE_CHECKING:
    import jinja2

MAX_PLOTTED_ROWS = 10  # Each plotted row of the ranking has a distinct color.
MAX_PLOTTED_SEEDS = 5
# Every report starts with this policy, so it identifies a file that can be replaced.
_CONTENT_SECURITY_POLICY = b"default-src 'none'; style-src 'unsafe-inline'"


def report(runs: PathLike | Sequence[PathLike], out: PathLike = "report.html") -> Path:
    """Write a report on one run, or a comparison of several. A sweep directory expands to its trials."""
    paths = [parse_local_path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not paths or Path(out).suffix.lower() not in (".html", ".htm"):
        raise TensortreeError(
            f"expected at least one run and an .html file, found {len(paths)} runs and out={out}"
        )
    file = parse_local_path(out)
    require_replaceable(file, lambda: _CONTENT_SECURITY_POLICY in file.read_bytes()[:1000])
    records: list[RunRecord] = []
    plan = None
    for directory in map(SweepDirectory, paths):
        plan = directory.read_plan() if directory.has_plan() else None
        records += read_trial_records(directory, plan, {}) if plan else [RunRecord(directory.path)]
    records = list({record.path.resolve(): record for record in records}.values())
    if not records:
        raise TensortreeError(f"no trial of {paths[0]} has started yet")
    if max(Counter(record.name for record in records).values()) > 1:
        for record in records:
            record.name = str(record.path)
    if plan and len(paths) == 1:
        results = ranking.rank_runs(records, plan.ranking_metric, plan.swept_keys)
    else:
        results = ranking.rank_runs(records)
    title = paths[0].resolve().name if len(paths) == 1 else f"{len(records)} runs"
    return write_report(file, title, records, results)


def write_run_report(directory: RunDirectory, config: JsonObject | None = None) -> None:
    """Write the `report.html` of one run, whose parsed `config` can be passed to avoid reading it."""
    record = RunRecord(directory.path, config)
    write_report(directory.report_file, record.name, [record], ranking.rank_runs([record]))


def write_report(file: Path, title: str, records: list[RunRecord], results: JsonObject) -> Path:
    """Render `records`, in the order of the `results` of `rank_runs`, to `file`."""
    records_by_name = {record.name: record for record in records}
    groups = [[records_by_name[name] for name in row["runs"]] for row in results["ranking"]]
    plotted_runs = [
        (color_index, run)
        for color_index, group in enumerate(groups[:MAX_PLOTTED_ROWS])
        for run in group[:MAX_PLOTTED_SEEDS]
    ]
    best_run = groups[0][0]
    html = _load_template().render(
        title=title,
        table=ranking.build_table(results) if len(records) > 1 else None,
        plotted_row_count=MAX_PLOTTED_ROWS,
        charts=_build_charts(plotted_runs),
        run=best_run,
        scatter=charts.build_scatter_chart("Predicted against actual", best_run.outcomes.get("points", [])),
    )
    with replace_atomically(file, durable=False) as staging_file:
        staging_file.write_text(html, encoding="utf-8", errors="replace")
    return file


def _build_charts(plotted_runs: list[tuple[int, RunRecord]]) -> list[Chart]:
    """Return the metric, learning rate and throughput charts for `(color_index, run)` pairs."""
    is_comparison = len(plotted_runs) > 1
    max_points = charts.MAX_POINTS if len(plotted_runs) < 5 else 80
    build_chart = functools.partial(charts.build_line_chart, max_points=max_points)
    metric_charts = []
    for name in dict.fromkeys(name for _, run in plotted_runs for name in run.list_metric_names()):
        allow_log_scale = get_builtin_mode(name) != "max"
        if is_comparison:
            for split in ("validation", None):
                series = [Series(run.name, color, run.get_curve(name, split)) for color, run in plotted_runs]
                title = f"{split or 'training'} {name}"
                metric_charts.append(build_chart(title, series, allow_log_scale=allow_log_scale))
        else:
            _, run = plotted_runs[0]
            series = [
                Series("training", 0, run.get_curve(name)),
                Series("validation", 1, run.get_curve(name, "validation")),
            ]
            metric_charts.append(build_chart(name, series, allow_log_scale=allow_log_scale))
    learning_rates = [
        Series(
            run.name if is_comparison else optimizer_name,
            color if is_comparison else optimizer_index,
            [point for point in curve if point[0] <= run.last_step],
        )
        for color, run in plotted_runs
        for optimizer_index, (optimizer_name, curve) in enumerate(run.learning_rates.items())
    ]
    throughputs = [
        Series(run.name, color, [(row["step"], row.get("steps_per_second")) for row in run.probes])
        for color, run in plotted_runs
    ]
    all_charts = [
        *metric_charts,
        build_chart("learning rate", learning_rates, allow_log_scale=is_comparison),
        build_chart("steps per second", throughputs, include_zero=True),
    ]
    return [chart for chart in all_charts if chart]


def _format_number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


@functools.cache
def _load_template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "format_number": _format_number,
        "format_setting": ranking.format_setting,
        "format_sparkline": charts.format_sparkline,
    }
    environment.globals |= {"WIDTH": charts.WIDTH, "HEIGHT": charts.HEIGHT}
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
