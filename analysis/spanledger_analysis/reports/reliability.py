"""The report `reliability`: pass@k and pass^k, over the runs that are trials of a task."""

from collections import defaultdict
from typing import Any, cast, override

from spanledger_analysis.reports.columns import Column, build_rate_cells
from spanledger_analysis.reports.report import Report, Row, paginate_rows
from spanledger_analysis.reports.selection import Selection
from spanledger_analysis.reports.views import SUCCEEDED_SQL
from spanledger_analysis.statistics import PassCount, estimate_pass_at_k, estimate_pass_hat_k
from spanledger_storage import ClickHouse

MAX_K = 32


class _ReliabilityReport(Report):
    @override
    def get_columns(self, selection: Selection) -> list[Column]:
        return [
            *self._build_group_columns(selection),
            Column("k", "k", "count"),
            Column("tasks", "Tasks with k trials", "count"),
            Column("pass_at_k", "pass@k", "rate"),
            Column("pass_hat_k", "pass^k", "rate"),
        ]

    @override
    def query_rows(self, clickhouse: ClickHouse, selection: Selection) -> list[Row]:
        groups = self.get_grouping(selection)
        select_items = [f"countIf({SUCCEEDED_SQL}) AS passes", "count() AS trials"]
        task_query, parameters = self._build_query(
            selection, list(dict.fromkeys((*groups, "family", "task"))), select_items
        )
        keys_sql = ", ".join((*groups, "passes", "trials"))
        query = (
            f"SELECT {keys_sql}, count() AS tasks FROM ({task_query}) GROUP BY {keys_sql} ORDER BY {keys_sql}"
        )
        task_counts_by_group: defaultdict[tuple[Any, ...], dict[PassCount, int]] = defaultdict(dict)
        for query_row in clickhouse.select_rows(query, parameters):
            group = tuple(query_row[name] for name in groups)
            task_counts_by_group[group][PassCount(query_row["passes"], query_row["trials"])] = query_row[
                "tasks"
            ]
        rows = [
            dict(zip(groups, group, strict=True)) | _build_cells_for_k(k, task_counts)
            for group, task_counts in task_counts_by_group.items()
            for k in range(1, min(max(count.trials for count in task_counts), MAX_K) + 1)
        ]
        return paginate_rows(rows, selection)


def _build_cells_for_k(k: int, task_counts: dict[PassCount, int]) -> Row:
    """Return pass@k and pass^k, given the number of tasks with each result in `task_counts`.

    Trials of one task are correlated, so each task is one sample in the confidence interval.
    """
    eligible_counts = [(count, task_count) for count, task_count in task_counts.items() if count.trials >= k]
    sample_size = sum(task_count for _, task_count in eligible_counts)
    row: Row = {"k": k, "tasks": sample_size}
    for column, estimate_probability in (
        ("pass_at_k", estimate_pass_at_k),
        ("pass_hat_k", estimate_pass_hat_k),
    ):
        passes = sum(
            task_count * (estimate_probability([count], k) or 0) for count, task_count in eligible_counts
        )
        row |= build_rate_cells(column, PassCount(cast("int", passes), sample_size))
    return row


RELIABILITY = _ReliabilityReport(
    "reliability",
    "Reliability",
    "Probability that at least one of k trials of a task passes, and that all k pass",
    has="trials",
)
