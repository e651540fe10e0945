"""Formats values for display. Each public function is also a Jinja filter of the same name."""

import math
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

UNKNOWN_PLACEHOLDER = "–"  # noqa: RUF001
MINUS_SIGN = "−"  # noqa: RUF001

_DURATION_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_OMIT_YEAR_WITHIN = timedelta(days=180)

type TimeValue = datetime | str | int  # a str is ISO 8601, and an int is nanoseconds since the epoch


def format_count(value: float) -> str:
    return f"{value:,.0f}"


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or as an integer if it has more."""
    return format_count(value) if abs(value) >= 100 else f"{value:.3g}"


def format_compact(value: float) -> str:
    """Format `value` with a magnitude suffix, such as `1.2M`."""
    for magnitude, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= magnitude:
            return format_number(value / magnitude) + suffix
    return format_number(value)


def format_rate(value: float) -> str:
    """Format a fraction as a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if 0 < value < 0.0005:
        return "<0.1%"
    if 0.9995 <= value < 1:
        return ">99.9%"
    return f"{value:.0%}" if value in (0, 1) else f"{value:.1%}"


def format_percent_number(value: float) -> str:
    """Format a fraction as a short percentage without the `%`, such as the bound of an interval."""
    return f"{value * 100:.0f}" if value >= 0.0995 else f"{value * 100:.2g}" if value >= 0.0001 else "0"


def format_usd(value: float) -> str:
    """Format an amount in dollars. Amounts below $0.10 keep two significant digits."""
    amount = abs(value)
    if amount >= 1000:
        decimals = 0
    elif amount >= 0.1 or not amount:
        decimals = 2
    else:
        decimals = min(1 - math.floor(math.log10(amount)), 8)
    return f"{MINUS_SIGN * (value < 0)}${amount:,.{decimals}f}"


def format_seconds(value: float) -> str:
    """Format a duration in at most two units, such as `1 h 30 min` or `12.3 ms`."""
    for (major_seconds, major_unit), (minor_seconds, minor_unit) in pairwise(_DURATION_UNITS):
        if value >= major_seconds:
            major, minor = divmod(round(value / minor_seconds), major_seconds // minor_seconds)
            return f"{major:,} {major_unit}" + (f" {minor} {minor_unit}" if minor else "")
    for unit_seconds, unit in ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if abs(value) >= unit_seconds:
            return f"{format_number(value / unit_seconds)} {unit}"
    return "0 s"


def format_nanoseconds(value: int) -> str:
    return format_seconds(value / 1e9)


def convert_to_datetime(value: TimeValue) -> datetime:
    """Return `value` as a datetime in UTC. A value without a time zone is assumed to be in UTC."""
    if isinstance(value, int):
        return datetime.fromtimestamp(value / 1e9, UTC)
    timestamp = datetime.fromisoformat(value) if isinstance(value, str) else value
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def format_time(value: TimeValue) -> str:
    return f"{format_date(value)}, {convert_to_datetime(value):%H:%M}"


def format_date(value: TimeValue) -> str:
    timestamp = convert_to_datetime(value)
    is_recent = abs(timestamp - datetime.now(UTC)) < _OMIT_YEAR_WITHIN
    return f"{timestamp:%b} {timestamp.day}" + ("" if is_recent else f" {timestamp.year}")


def format_identifier(identifier: str) -> str:
    """Format one of Spanledger's identifiers as a label: `tool_execution` becomes `Tool execution`."""
    text = identifier.replace("_", " ").replace("-", " ")
    return text[:1].upper() + text[1:]


def format_svg_percent(percentage: float) -> str:
    """Format a percentage as an SVG length."""
    return f"{percentage:.2f}%"


def format_svg_fraction(fraction: float) -> str:
    """Format a fraction, clamped to the range 0 to 1, as an SVG length."""
    return format_svg_percent(min(max(fraction, 0), 1) * 100)


_FORMATTERS_BY_KIND: dict[str, Callable[[Any], str]] = {
    "count": format_count,
    "number": format_number,
    "rate": format_rate,
    "points": lambda value: format_change(value, "rate"),
    "usd": format_usd,
    "seconds": format_seconds,
    "minutes": lambda value: format_seconds(value * 60),
    "time": format_time,
    "list": lambda values: ", ".join(map(str, values)),
}


def format_value(value: Any, kind: str) -> str:
    """Format `value` for a report column of `kind`. None is shown as a dash, never as zero."""
    return UNKNOWN_PLACEHOLDER if value is None else _FORMATTERS_BY_KIND.get(kind, str)(value)


def format_change(value: float | None, kind: str) -> str:
    """Format a signed difference. A difference between rates is in percentage points."""
    if value is None:
        return UNKNOWN_PLACEHOLDER
    magnitude = f"{abs(value) * 100:.1f} pts" if kind == "rate" else format_value(abs(value), kind)
    return ("+" if value > 0 else MINUS_SIGN if value < 0 else "") + magnitude


_FILTER_FUNCTIONS: tuple[Callable[..., object], ...] = (
    convert_to_datetime,
    format_change,
    format_compact,
    format_count,
    format_date,
    format_identifier,
    format_nanoseconds,
    format_number,
    format_percent_number,
    format_rate,
    format_seconds,
    format_svg_fraction,
    format_svg_percent,
    format_time,
    format_usd,
    format_value,
)
TEMPLATE_FILTERS = {function.__name__: function for function in _FILTER_FUNCTIONS}
