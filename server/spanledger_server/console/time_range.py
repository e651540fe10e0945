"""A page's time range, and the bucket interval of its charts."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Self

from msgspec import Struct

from spanledger_analysis.reports.views import INTERVAL_LENGTHS
from spanledger_common.errors import InvalidInputError
from spanledger_server.console.formatting import convert_to_datetime

PERIODS = {
    "1h": timedelta(hours=1),
    "24h": timedelta(days=1),
    "7d": timedelta(days=7),
    "30d": timedelta(days=30),
    "90d": timedelta(days=90),
    "all": None,
}
DEFAULT_PERIOD = "7d"
MAX_TIME_BUCKETS = 170  # enough for one week of hourly buckets
MIN_YEAR, MAX_YEAR = 1970, 2261  # the range of a 64-bit timestamp in nanoseconds


class TimeRange(Struct, frozen=True):
    """A half-open range of time. A bound that is None is unlimited."""

    period: str | None  # a key of PERIODS, or None if the query has explicit bounds
    start: datetime | None
    end: datetime | None

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> Self:
        """Parse the `start` and `end` parameters of `query` or, if it has neither, `period`."""
        if query.get("start") or query.get("end"):
            return cls(None, _parse_time_parameter(query, "start"), _parse_time_parameter(query, "end"))
        period = query.get("period") or DEFAULT_PERIOD
        if period not in PERIODS:
            raise InvalidInputError(f"period must be one of {', '.join(PERIODS)}, not {period!r}")
        length = PERIODS[period]
        now = datetime.now(UTC).replace(second=0, microsecond=0)
        return cls(period, now - length if length else None, None)


def select_bucket_interval(start: datetime | None, end: datetime) -> str:
    """Return the shortest interval that divides the range into at most MAX_TIME_BUCKETS, or else `week`."""
    for interval, length in INTERVAL_LENGTHS.items():
        if start and (end - start) / length <= MAX_TIME_BUCKETS:
            return interval
    return "week"


def _parse_time_parameter(query: Mapping[str, str], name: str) -> datetime | None:
    if not (text := query.get(name)):
        return None
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInputError(
            f"{name} must be a time such as 2027-01-31 or 2027-01-31T09:30:00Z, not {text!r}"
        ) from None
    if not MIN_YEAR <= timestamp.year <= MAX_YEAR:
        raise InvalidInputError(f"{name} must be between the years {MIN_YEAR} and {MAX_YEAR}, not {text!r}")
    return convert_to_datetime(timestamp)
