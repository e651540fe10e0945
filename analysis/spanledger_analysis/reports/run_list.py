"""The report `runs`, which lists individual runs. Every other report drills down to it."""

from typing import override

from spanledger_analysis.reports.columns import Column, Measure
from spanledger_analysis.reports.report import Report, Row
from spanledger_analysis.reports.selection import Selection
from spanledger_storage import ClickHouse


class _RunListReport(Report):
    @property
    @override
    def groups(self) -> tuple[str, ...]:
        return ()

    @override
    def query_rows(self, clickhouse: ClickHouse, selection: Selection) -> list[Row]:
        """Select the page's keys in a subquery, so that the other columns are read only for those runs."""
        order = selection.order or "started"
        sort_sql = next(measure.sql for measure in self.measures if measure.name == order.removeprefix("+"))
        order_clause = f"ORDER BY {sort_sql} {'ASC' if order[0] == '+' else 'DESC'}, Timestamp DESC, Run"
        page_query, _ = self._build_query(selection, (), ["Timestamp", "Run"])
        page_query += f" {order_clause} LIMIT {selection.offset}, {selection.limit}"
        suffix_sql = f"AND (Timestamp, Run) IN ({page_query}) {order_clause}"
        return self._query_measures(clickhouse, selection, (), self.measures, suffix_sql)

    @override
    def build_drilldown_selection(self, selection: Selection, row: Row, column: Column | None) -> Selection:
        return Selection(selection.tenant, where={"run": row["run"]})


RUN_LIST = _RunListReport(
    "runs",
    "Runs",
    "Matching runs, newest first",
    (
        Measure("run", "Run", "run", "Run"),
        Measure("started", "Started", "time", "toDateTime(Timestamp, 'UTC')"),
        Measure("service", "Service", "text", "ServiceName"),
        Measure("version", "Version", "text", "Version"),
        Measure("family", "Task family", "text", "TaskFamily"),
        Measure("task", "Task", "text", "TaskId", brief=False),
        Measure("outcome", "Outcome", "text", "Outcome"),
        Measure("state", "State", "text", "State", brief=False),
        Measure("status", "Status", "text", "Status", brief=False),
        Measure("duration", "Duration", "seconds", "Duration / 1e9"),
        Measure("critical_path", "Critical path", "seconds", "CriticalPath / 1e9", brief=False),
        Measure("waiting", "Human wait time", "seconds", "WaitingTime / 1e9", brief=False),
        Measure("model", "Model", "text", "Model", brief=False),
        Measure("model_calls", "Model calls", "count", "ModelCalls", brief=False),
        Measure("input_tokens", "Input tokens", "count", "InputTokens", brief=False),
        Measure("output_tokens", "Output tokens", "count", "OutputTokens", brief=False),
        Measure("unpriced_calls", "Unpriced calls", "count", "UnpricedCalls", brief=False),
        Measure("tool_calls", "Tool calls", "count", "ToolCalls"),
        Measure("tool_errors", "Tool errors", "count", "ToolErrors", brief=False),
        Measure("retries", "Retries", "count", "Retries", brief=False),
        Measure("denials", "Denials", "count", "length(DeniedTools)", brief=False),
        Measure("cost_usd", "Model cost", "usd", "CostUsd"),
        Measure("failure_class", "Failure class", "text", "FailureClass"),
        Measure("findings", "Findings", "list", "Findings"),
        Measure("actor", "Actor", "text", "Actor", brief=False),
        Measure("agent", "Agent", "text", "Agent", brief=False),
        Measure("team", "Team", "text", "Team", brief=False),
        Measure("trace_ids", "Traces", "list", "TraceIds", brief=False),
    ),
)
