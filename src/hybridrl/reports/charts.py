"""Charts as inline SVG.

Coordinates are percentages, so a chart fills any width while its text and strokes keep their size. Colors
are classes of the style sheet, which has a light and a dark scheme. A missing or non-finite value is omitted,
and a line has a gap there.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hybridrl.reports.axes import Axis
from hybridrl.reports.layout import render_note
from hybridrl.reports.markup import Html, render_tag
from hybridrl.reports.metrics import Estimate, Metric
from hybridrl.reports.number_format import format_number, format_percent, to_finite, to_interval

COLORS = ("blue", "orange", "green", "purple", "pink", "teal", "gold", "grey")
_MAX_MARKERS = 40
_MAX_POINTS = 600
_MAX_X_LABEL_CHARACTERS = 32  # Of all ticks together, in a narrow viewport.
_DASH_PATTERNS = ("7 4", "2 4", "12 4 2 4", "16 5")
_EMPTY_CHART = render_note("Nothing to draw.")


class Series(NamedTuple):
    """A line, with a band if it has `lows` and `highs`. A single point gets an error bar instead."""

    label: str
    xs: Sequence[Any]
    ys: Sequence[Any]
    lows: Sequence[Any] = ()
    highs: Sequence[Any] = ()
    color: str = "blue"


class ReferenceLine(NamedTuple):
    label: str
    value: Any
    color: str = "grey"


class IntervalRow(NamedTuple):
    label: str
    estimate: Estimate | None
    color: str = "blue"


class Bar(NamedTuple):
    label: str
    value: Any
    text: str | None = None  # Replaces the formatted value.
    color: str = "blue"


class _Point(NamedTuple):
    x: float
    y: float
    band: tuple[float, float] | None


def render_line_chart(
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    *,
    references: Sequence[ReferenceLine] = (),
    is_log: bool = False,
    is_rate: bool = False,
    size: str = "medium",
) -> Html:
    """Render lines on shared axes.

    Args:
        series: The lines.
        x_label: The title of the x axis.
        y_label: The title of the y axis.
        references: Horizontal dashed lines.
        is_log: Whether the y axis is logarithmic. It omits values that are not positive.
        is_rate: Whether y values are fractions, which are shown as percentages.
        size: "small", "medium" or "large".
    """
    lines = [(line, segments) for line in series if (segments := _split_segments(line, is_log))]
    points = [point for _, segments in lines for segment in segments for point in segment]
    if not points:
        return _EMPTY_CHART
    references = [line for line in references if _to_plottable(line.value, is_log) is not None]
    format_y = format_percent if is_rate else format_number
    x_axis = Axis([point.x for point in points])
    band_values = [value for point in points for value in point.band or ()]
    y_axis = Axis([point.y for point in points] + [line.value for line in references], band_values, is_log)

    y_ticks = _compute_ticks(y_axis, is_rate)
    if size == "small" and len(y_ticks) > 4:
        y_ticks = y_ticks[::2]
    marks = [_render_horizontal_line(_get_y(y_axis, value), "grid") for value, _ in y_ticks]
    marks += [
        render_tag("text", text, x=-8, y=_get_y(y_axis, value), dy="0.32em", class_="end")
        for value, text in y_ticks
    ]
    marks += [_render_horizontal_line("100%", "axis"), *_render_x_ticks(x_axis, "100%")]
    marks += [
        _render_horizontal_line(_get_y(y_axis, line.value), f"reference {line.color}", dash)
        for line, dash in _assign_dashes(references)
    ]
    marks += [_render_series(line, segments, x_axis, y_axis, format_y) for line, segments in lines]
    legend_entries = [
        _render_legend_entry(line.label, line.color, is_marker=sum(map(len, segments)) == 1)
        for line, segments in lines
        if line.label
    ]
    # This invisible copy of the longest label reserves the width of the y axis.
    gutter = render_tag("span", max((text for _, text in y_ticks), key=len, default=""), class_="gutter")
    plot = render_tag("svg", marks, role="img", aria_label=f"{y_label} against {x_label.lower()}")
    return render_tag(
        "div",
        render_tag("div", y_label, class_="y-label"),
        render_tag("div", gutter, plot, class_=f"plot {size}"),
        render_tag("div", x_label, class_="x-label"),
        _render_legend(legend_entries, references, format_y),
        class_="chart",
    )


def render_interval_chart(
    rows: Sequence[IntervalRow], metric: Metric, references: Sequence[ReferenceLine] = ()
) -> Html:
    """Render one estimate of `metric` per row on a shared axis. A row without an estimate is omitted."""
    if not (estimates := [(row, row.estimate) for row in rows if row.estimate]):
        return _EMPTY_CHART
    references = [line for line in references if to_finite(line.value) is not None]
    values = [value for _, estimate in estimates for value in estimate if value is not None]
    axis = Axis(values + [line.value for line in references])
    background = [_render_vertical_line(_get_x(axis, value), "grid") for value, _ in axis.compute_ticks()]
    background += [
        _render_vertical_line(_get_x(axis, line.value), f"reference {line.color}", dash)
        for line, dash in _assign_dashes(references)
    ]
    rendered_rows = []
    for row, estimate in estimates:
        marks = [render_tag("circle", cx=_get_x(axis, estimate.value), cy="50%", r=5.5, class_="dot")]
        text = [render_tag("b", metric.format_value(estimate))]
        if estimate.low is not None and estimate.high is not None and estimate.low < estimate.high:
            text.append(render_tag("small", f" {metric.format_interval(estimate)}"))
            low, high = _get_x(axis, estimate.low), _get_x(axis, estimate.high)
            marks.insert(0, render_tag("line", x1=low, x2=high, y1="50%", y2="50%", class_="range"))
        rendered_rows.append(
            _render_row(row.label, text, [background, render_tag("g", marks, class_=row.color)])
        )
    ticks = render_tag("svg", _render_x_ticks(axis, "0", metric.is_rate), aria_hidden="true")
    return render_tag(
        "div",
        rendered_rows,
        render_tag("div", ticks, class_="row ticks"),
        render_tag("div", f"{metric.label}, with its 95% interval", class_="x-label"),
        _render_legend([], references, format_percent if metric.is_rate else format_number),
        class_="chart intervals",
    )


def render_bar_chart(bars: Sequence[Bar], total: float | None = None) -> Html:
    """Render bars that start at 0. The full width represents `total`, or else the largest value."""
    if not bars:
        return _EMPTY_CHART
    values = [max(to_finite(bar.value) or 0, 0) for bar in bars]
    total = max(to_finite(total) or 0, *values) or 1
    rows = []
    for bar, value in zip(bars, values, strict=True):
        track = render_tag("rect", width="100%", height="100%", rx=3, class_="track")
        fill = render_tag(
            "rect", width=f"{value / total:.2%}", height="100%", rx=3, class_=f"bar {bar.color}"
        )
        rows.append(_render_row(bar.label, bar.text or format_number(bar.value), [track, fill]))
    return render_tag("div", rows, class_="chart bars")


def _split_segments(series: Series, is_log: bool) -> list[list[_Point]]:
    """Split `series` into contiguous segments of plottable points."""
    points: list[_Point | None] = []
    for x, y, low, high in itertools.zip_longest(series.xs, series.ys, series.lows, series.highs):
        x, y = to_finite(x), _to_plottable(y, is_log)
        points.append(None if x is None or y is None else _Point(x, y, to_interval((low, high))))
    segments = [list(filter(None, group)) for is_valid, group in itertools.groupby(points, bool) if is_valid]
    stride = math.ceil(2 * len(points) / _MAX_POINTS)
    return [_downsample_points(part, stride) for part in segments] if len(points) > _MAX_POINTS else segments


def _downsample_points(points: list[_Point], stride: int) -> list[_Point]:
    """Keep both endpoints, and the minimum and maximum of each `stride` points, so that spikes remain."""
    indices = {0, len(points) - 1}
    for start in range(0, len(points), stride):
        ranked = sorted(range(start, min(start + stride, len(points))), key=lambda index: points[index].y)
        indices |= {ranked[0], ranked[-1]}
    return [points[index] for index in sorted(indices)]


def _render_series(
    series: Series, segments: list[list[_Point]], x_axis: Axis, y_axis: Axis, format_y: Callable[[float], str]
) -> Html:
    def render_path(vertices: list[tuple[float, float]], style: str) -> Html:
        coordinates = (
            f"{1000 * x_axis.get_position(x):.1f},{1000 - 1000 * y_axis.get_position(y):.1f}"
            for x, y in vertices
        )
        return render_tag("path", d="M" + " ".join(coordinates), class_=style)

    point_count = sum(map(len, segments))
    paths, markers, radius = [], [], 5.5 if point_count == 1 else 3.5
    for segment in segments:
        for _, group in itertools.groupby(segment, lambda point: point.band is None):
            if band := [(point.x, *point.band) for point in group if point.band]:
                outline = [(x, low) for x, low, _ in band] + [(x, high) for x, _, high in reversed(band)]
                paths.append(render_path(outline, "band" if len(band) > 1 else "line"))
        paths.append(render_path([point[:2] for point in segment], "line"))
        if point_count <= _MAX_MARKERS or len(segment) == 1:
            for x, y, _ in segment:
                tooltip = render_tag("title", f"{series.label} {format_y(y)} at {format_number(x)}".strip())
                center = {"cx": _get_x(x_axis, x), "cy": _get_y(y_axis, y)}
                markers.append(render_tag("circle", tooltip, **center, r=radius, class_="dot"))
    # Path data cannot contain percentages, so a nested viewport scales and clips the paths.
    viewport = render_tag("svg", paths, viewBox="0 0 1000 1000", preserveAspectRatio="none")
    return render_tag("g", viewport, markers, class_=series.color)


def _render_row(label: str, text: Any, marks: list[Any]) -> Html:
    cells = [render_tag("span", label, class_="label"), render_tag("span", text, class_="value")]
    return render_tag("div", cells, render_tag("svg", marks, aria_hidden="true"), class_="row")


def _compute_ticks(axis: Axis, is_rate: bool) -> list[tuple[float, str]]:
    ticks = axis.compute_ticks()
    return [(value, f"{format_number(100 * value, 6)}%") for value, _ in ticks] if is_rate else ticks


def _render_x_ticks(axis: Axis, y: str, is_rate: bool = False) -> list[Html]:
    ticks = _compute_ticks(axis, is_rate)
    if sum(len(text) for _, text in ticks) > _MAX_X_LABEL_CHARACTERS:
        ticks = ticks[::2]
    return [render_tag("text", text, x=_get_x(axis, x), y=y, dy=17, class_="middle") for x, text in ticks]


def _render_legend(
    entries: list[Html], references: Sequence[ReferenceLine], format_value: Callable[[float], str]
) -> Html | None:
    entries = entries + [
        _render_legend_entry(f"{line.label} {format_value(line.value)}", line.color, dash)
        for line, dash in _assign_dashes(references)
    ]
    return render_tag("ul", entries, class_="legend") if entries else None


def _render_legend_entry(label: str, color: str, dash: str | None = None, is_marker: bool = False) -> Html:
    line = _render_horizontal_line("50%", f"{'reference' if dash else 'line'} {color}", dash)
    symbol = render_tag("circle", cx="50%", cy="50%", r=5.5, class_=f"dot {color}") if is_marker else line
    return render_tag("li", render_tag("svg", symbol, aria_hidden="true"), render_tag("span", label))


def _assign_dashes(references: Sequence[ReferenceLine]) -> list[tuple[ReferenceLine, str]]:
    return list(zip(references, itertools.cycle(_DASH_PATTERNS)))


def _render_horizontal_line(y: str, style: str, dash: str | None = None) -> Html:
    return render_tag("line", x2="100%", y1=y, y2=y, class_=style, stroke_dasharray=dash)


def _render_vertical_line(x: str, style: str, dash: str | None = None) -> Html:
    return render_tag("line", x1=x, x2=x, y2="100%", class_=style, stroke_dasharray=dash)


def _get_x(axis: Axis, value: float) -> str:
    return f"{axis.get_position(value):.2%}"


def _get_y(axis: Axis, value: float) -> str:
    return f"{1 - axis.get_position(value):.2%}"


def _to_plottable(value: Any, is_log: bool) -> float | None:
    value = to_finite(value)
    return None if value is None or (is_log and value < 1e-300) else value
