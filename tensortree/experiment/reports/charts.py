"""Chart geometry, which the page template renders as SVG.

Importing a plotting library would take longer than training a small run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 300, 170
MAX_POINTS = 300

type Points = Sequence[Sequence[float | None]]
type Ticks = list[tuple[float, str]]  # The position and the label of each tick.


@dataclass(frozen=True)
class Series:
    """The points and the style of one line."""

    name: str
    color_index: int
    points: Points
    is_dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart in pixel coordinates. The strings in `lines` and `markers` are SVG path data."""

    title: str
    x_ticks: Ticks
    y_ticks: Ticks
    x_label: str
    lines: list[tuple[Series, str]]
    markers: str = ""


class Axis:
    """A linear or logarithmic mapping from the range of `values` to `length` pixels."""

    def __init__(self, values: np.ndarray, length: float, is_log: bool = False) -> None:
        self.is_log, self.length = is_log, length
        low, high = self._apply_scale(np.array([values.min(), values.max()])).tolist()
        margin = (abs(low) / 10 or 1) if high - low <= 1e-9 * abs(low) else (high - low) / 50
        self.low: float = low - margin
        self.high: float = high + margin

    def compute_positions(self, values: np.ndarray) -> np.ndarray:
        """Return the pixel offsets of `values`."""
        fractions = (self._apply_scale(values) - self.low) / (self.high - self.low)
        return np.asarray(fractions * self.length).round(1)

    def compute_ticks(self) -> Ticks:
        """Return about five ticks at round values."""
        min_spacing = (self.high - self.low) / 5
        spacings = (factor * 10.0 ** math.floor(math.log10(min_spacing)) for factor in (1, 2, 5, 10))
        spacing = math.ceil(min_spacing) if self.is_log else next(s for s in spacings if s >= min_spacing)
        values = spacing * np.arange(
            math.ceil(self.low / spacing), math.floor(self.high / spacing) + 1, dtype=float
        )
        values = 10**values if self.is_log else values
        return list(
            zip(self.compute_positions(values).tolist(), map(_format_tick, values.tolist()), strict=True)
        )

    def _apply_scale(self, values: np.ndarray) -> np.ndarray:
        return np.log10(values) if self.is_log else values


def build_line_chart(
    title: str,
    series_list: list[Series],
    *,
    allow_log_scale: bool = False,
    include_zero: bool = False,
    max_points: int = MAX_POINTS,
) -> Chart | None:
    """Return a chart of values by step, or None if no series has a finite point."""
    visible_series = [
        (series, points)
        for series in series_list
        if len(points := _downsample_points(_filter_finite_points(series.points), max_points))
    ]
    if not visible_series:
        return None
    x_values, y_values = np.concatenate([points for _, points in visible_series]).T
    is_log = allow_log_scale and 0 < 50 * y_values.min() < y_values.max()
    x_axis, y_axis = Axis(x_values, WIDTH), Axis(np.append(y_values, [0] * include_zero), HEIGHT, is_log)
    lines = [(series, _format_svg_path(points, x_axis, y_axis)) for series, points in visible_series]
    return Chart(title, x_axis.compute_ticks(), y_axis.compute_ticks(), "step", lines)


def build_scatter_chart(title: str, pairs: Points) -> Chart | None:
    """Return a chart of `(actual, predicted)` pairs with the identity line, or None if none is finite."""
    if not len(points := _filter_finite_points(pairs)):
        return None
    x_axis, y_axis = Axis(points, WIDTH), Axis(points, HEIGHT)
    markers = "".join(f"M{x:g} {y:.1f}h0" for x, y in _project_points(points, x_axis, y_axis))
    identity_line = Series("predicted = actual", -1, [], is_dashed=True), f"M0 {HEIGHT}L{WIDTH} 0"
    return Chart(title, x_axis.compute_ticks(), y_axis.compute_ticks(), "actual", [identity_line], markers)


def format_sparkline(curve: Points) -> str:
    """Return SVG path data of 70 by 16 pixels, on a log scale that spans at least a factor of 10."""
    points = _filter_finite_points(curve)
    if not len(points := _downsample_points(points[points[:, 1] > 0], 40)):
        return ""
    midpoint = math.sqrt(points[:, 1].min()) * math.sqrt(points[:, 1].max())
    y_axis = Axis(np.append(points[:, 1], [midpoint / 3.2, midpoint * 3.2]), 16, is_log=True)
    return _format_svg_path(points, Axis(points[:, 0], 70), y_axis)


def _filter_finite_points(points: Points) -> np.ndarray:
    array = np.array(points, float).reshape(-1, 2)
    return np.compress((np.abs(array) < 1e300).all(1), array, axis=0)


def _downsample_points(points: np.ndarray, max_count: int) -> np.ndarray:
    """Keep the minimum and the maximum of each bucket of points, which preserves spikes."""
    if len(points) <= max_count:
        return points
    buckets = np.array_split(np.arange(len(points)), max_count // 2)
    extrema = [bucket[select(points[bucket, 1])] for bucket in buckets for select in (np.argmin, np.argmax)]
    return points[np.unique([0, *extrema, len(points) - 1])]


def _project_points(points: np.ndarray, x_axis: Axis, y_axis: Axis) -> list[tuple[float, float]]:
    """Return SVG coordinates, whose y axis points down."""
    x_positions = x_axis.compute_positions(points[:, 0])
    y_positions = y_axis.length - y_axis.compute_positions(points[:, 1])
    return list(zip(x_positions.tolist(), y_positions.tolist(), strict=True))


def _format_svg_path(points: np.ndarray, x_axis: Axis, y_axis: Axis) -> str:
    return "M" + " ".join(f"{x:g},{y:.1f}" for x, y in _project_points(points, x_axis, y_axis)) + "h0"


def _format_tick(value: float) -> str:
    for suffix, magnitude in [("M", 1e6), ("k", 1e3)]:
        if max(magnitude, 1e4) <= abs(value) < 1e9:
            return f"{value / magnitude:.6g}{suffix}"
    return f"{value + 0.0:.6g}"
