"""Builds charts from a report that is grouped by time."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from spanledger_analysis.reports import Row
from spanledger_analysis.reports.views import INTERVAL_LENGTHS
from spanledger_server.console.charts import Chart, DataPoint, Series, build_chart
from spanledger_server.console.formatting import convert_to_datetime, format_date, format_time
from spanledger_server.console.page_context import PageContext
from spanledger_server.console.tables import build_table
from spanledger_server.console.time_range import MAX_TIME_BUCKETS, select_bucket_interval

_MAX_COLUMNS = 2 * MAX_TIME_BUCKETS  # a range of more weeks than this shows only the newest


class TimeSeriesReport:
    """A report grouped into time buckets of length `interval`.

    The series starts at the first run in the page's time range, so a new tenant's charts use the full width.
    """

    def __init__(self, page: PageContext, report_name: str, where: Mapping[str, str] = {}) -> None:
        self._page, self._report_name, self._where = page, report_name, where
        time_range = page.time_range
        now = datetime.now(UTC)
        self._end = time_range.end or max(now, time_range.start or now) + INTERVAL_LENGTHS["minute"]
        self._load_rows(select_bucket_interval(time_range.start, self._end))
        if not self._rows_by_time:
            return
        # A range that has no start, or that extends far into the future, ends with its last run.
        if time_range.start is None or self._end >= now + INTERVAL_LENGTHS["day"]:
            self._end = min(self._end, max(self._rows_by_time) + INTERVAL_LENGTHS[self.interval])
        fitted_interval = select_bucket_interval(min(self._rows_by_time), self._end)
        if INTERVAL_LENGTHS[fitted_interval] < INTERVAL_LENGTHS[self.interval]:
            self._load_rows(fitted_interval)

    def build_stacked_chart(
        self,
        series: Sequence[Series],
        get_values: Callable[[Row], Sequence[float | None]],
        column_name: str,
    ) -> Chart:
        """Chart `get_values(row)` per bucket. `column_name` sets the axis unit and the drill-down links."""
        first_time = min(self._rows_by_time, default=self._end)
        bucket_length = INTERVAL_LENGTHS[self.interval]
        bucket_indexes = range(math.ceil((self._end - first_time) / bucket_length))[-_MAX_COLUMNS:]
        points = []
        for index in bucket_indexes:
            bucket_start = first_time + index * bucket_length
            row = self._rows_by_time.get(bucket_start)
            points.append(
                DataPoint(
                    self._format_title(bucket_start),
                    self._format_axis_label(bucket_start, len(bucket_indexes)),
                    self._table.build_drilldown_url(row, column_name) if row else None,
                    get_values(row) if row else [None] * len(series),
                )
            )
        return build_chart(series, points, self._table.columns[column_name].kind)

    def build_column_chart(self, column_name: str, series_name: str, color: str = "accent") -> Chart:
        """Chart the report's column `column_name` as a single series."""
        series = [Series(series_name, color)]
        return self.build_stacked_chart(series, lambda row: [row[column_name]], column_name)

    def _load_rows(self, interval: str) -> None:
        self.interval = interval
        self._table = build_table(
            self._page, self._report_name, self._where, by=(interval,), end=self._end, limit=_MAX_COLUMNS
        )
        self._rows_by_time = {convert_to_datetime(row[interval]): row for row in self._table.rows}

    def _format_title(self, bucket_start: datetime) -> str:
        if self.interval == "week":
            return f"Week of {format_date(bucket_start)}"
        return format_date(bucket_start) if self.interval == "day" else f"{format_time(bucket_start)} UTC"

    def _format_axis_label(self, bucket_start: datetime, bucket_count: int) -> str:
        """Return the bucket's label. With many buckets, only those at round times have one."""
        if self.interval == "minute":
            has_label = bucket_count < 15 or bucket_start.minute % 5 == 0
        elif self.interval == "hour" and bucket_start.hour:
            has_label = bucket_count < 12 or (bucket_count < 60 and bucket_start.hour % 6 == 0)
        else:
            return format_date(bucket_start)
        return f"{bucket_start:%H:%M}" if has_label else ""
