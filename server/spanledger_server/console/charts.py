"""Computes the layout that charts.html draws. Positions and sizes are percentages of the plot area."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from spanledger_server.console.formatting import format_compact, format_seconds, format_usd, format_value

MAX_AXIS_LABELS = 7
MAX_BAR_WIDTH_PERCENT = 5.0


class Series(NamedTuple):
    name: str
    color: str  # a color class in components.css


class DataPoint(NamedTuple):
    """One time bucket, with a value for each series."""

    title: str
    axis_label: str  # empty if the bucket has no label on the x-axis
    url: str | None
    values: Sequence[float | None]


class Tick(NamedTuple):
    position: float
    text: str


class BarSegment(NamedTuple):
    top: float
    height: float
    color: str


class ChartColumn(Struct):
    """The stacked bar of one DataPoint."""

    left: float
    center: float
    description: str
    url: str | None
    segments: list[BarSegment]


class Chart(Struct):
    series: Sequence[Series]
    columns: list[ChartColumn]
    column_width: float
    bar_width: float
    y_ticks: list[Tick]
    x_ticks: list[Tick]


def build_chart(series: Sequence[Series], points: Sequence[DataPoint], kind: str) -> Chart:
    """Lay out `points` as stacked bars. `kind` is a report column's kind, and sets the y-axis unit."""
    max_total = max((sum(value or 0 for value in point.values) for point in points), default=0)
    axis_step = round_axis_step(max_total / 3, kind) if max_total > 0 else 1
    step_count = max(math.ceil(max_total / axis_step), 1)
    column_width = 100 / max(len(points), 1)
    columns = []
    for index, point in enumerate(points):
        segments, top, value_labels = [], 100.0, []
        for (name, color), value in zip(series, point.values, strict=True):
            if value is not None:
                height = max(value, 0) / (axis_step * step_count) * 100
                top -= height
                segments.append(BarSegment(top, height, color))
            if value or len(series) == 1:
                value_labels.append(f"{format_value(value, kind)} {name}")
        description = f"{point.title}: {', '.join(value_labels)}"
        columns.append(
            ChartColumn(index * column_width, (index + 0.5) * column_width, description, point.url, segments)
        )
    y_ticks = [
        Tick(100 - 100 * index / step_count, _format_axis_value(index * axis_step, kind))
        for index in range(step_count + 1)
    ]
    x_ticks = [
        Tick(column.center, point.axis_label)
        for column, point in zip(columns, points, strict=True)
        if point.axis_label
    ]
    stride = max(math.ceil(len(x_ticks) / MAX_AXIS_LABELS), 1)
    bar_width = min(column_width * 0.74, MAX_BAR_WIDTH_PERCENT)
    return Chart(series, columns, column_width, bar_width, y_ticks, x_ticks[::stride])


def round_axis_step(minimum: float, kind: str) -> float:
    """Round `minimum` up to 1, 2 or 5 times a power of ten. Durations round in minutes, hours or days."""
    unit = next((size for size in (86_400, 3600, 60) if minimum > size / 3), 1) if kind == "seconds" else 1
    if kind == "count":
        minimum = max(minimum, 1)
    magnitude = 10.0 ** math.floor(math.log10(minimum / unit))
    return next(step for factor in (1, 2, 5, 10, 20) if (step := factor * magnitude * unit) >= minimum)


def _format_axis_value(value: float, kind: str) -> str:
    if kind == "rate":
        return f"{value * 100:g}%"
    if kind == "usd":
        return f"${format_compact(value)}" if value >= 1 or not value else format_usd(value)
    return format_seconds(value) if kind == "seconds" else format_compact(value)
