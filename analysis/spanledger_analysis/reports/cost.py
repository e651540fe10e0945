"""The reports `usage` and `cost-drivers`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby, pairwise
from typing import override

from msgspec import structs

from spanledger_analysis.reports import measures
from spanledger_analysis.reports.columns import ROUNDING_DIGITS, Column, Measure
from spanledger_analysis.reports.report import Report, Row, build_row, paginate_rows
from spanledger_analysis.reports.selection import Selection
from spanledger_analysis.reports.views import END_TIME_SQL, INTERVALS, MODEL_CALLS
from spanledger_storage import ClickHouse

_TOKEN_MEASURES = (
    measures.define_sum("input_tokens", "Input tokens", "count", "InputTokens"),
    measures.define_sum("output_tokens", "Output tokens", "count", "OutputTokens"),
    measures.define_sum("cache_read_tokens", "Cache read tokens", "count", "CacheReadTokens"),
    measures.define_sum("cache_write_tokens", "Cache write tokens", "count", "CacheWriteTokens"),
    measures.define_sum("reasoning_tokens", "Reasoning tokens", "count", "ReasoningTokens"),
)
_MIN_TIME = datetime.min.replace(tzinfo=UTC)
_MAX_TIME = datetime.max.replace(tzinfo=UTC)
_SUMMED_COLUMNS = (
    "InputTokens",
    "OutputTokens",
    "CacheReadTokens",
    "CacheWriteTokens",
    "ReasoningTokens",
    "CostUsd",
)
_STARTS_IN_PERIOD_SQL = (
    "Timestamp >= fromUnixTimestamp64Nano({start:Int64}) AND Timestamp < fromUnixTimestamp64Nano({end:Int64})"
)
_WITHIN_PERIOD_SQL = f"{_STARTS_IN_PERIOD_SQL} AND {END_TIME_SQL} < {{end:Int64}}"

# Resolving the run of every call is slow. A run that is entirely inside the period uses its stored totals,
# and only runs that cross a boundary of the period are summed from their calls.
_RUN_TOTALS_QUERY = f"""
WITH boundary_runs AS (
    SELECT Run FROM runs WHERE Tenant = {{tenant:String}} AND {END_TIME_SQL} >= {{start:Int64}}
        AND Timestamp < fromUnixTimestamp64Nano({{end:Int64}}) AND NOT ({_WITHIN_PERIOD_SQL})
    UNION ALL SELECT ''
)
SELECT Run, ModelCalls, {", ".join(_SUMMED_COLUMNS)}, UnpricedCalls FROM runs
WHERE Tenant = {{tenant:String}} AND ModelCalls > 0 AND {_WITHIN_PERIOD_SQL}
UNION ALL
SELECT Run, count(), {", ".join(f"sum({column})" for column in _SUMMED_COLUMNS)}, countIf(CostUsd IS NULL)
FROM model_calls
WHERE Tenant = {{tenant:String}} AND {_STARTS_IN_PERIOD_SQL} AND Run IN boundary_runs AND TraceId IN (
    SELECT TraceId FROM trace_runs WHERE Tenant = {{tenant:String}} AND Run IN boundary_runs
    UNION ALL SELECT Run FROM boundary_runs
)
GROUP BY Run
"""


class _UsageReport(Report):
    @override
    def _build_query(
        self, selection: Selection, groups: Sequence[str], select_items: Sequence[str]
    ) -> tuple[str, dict[str, str | int]]:
        if "run" not in groups:
            return super()._build_query(selection, groups, select_items)
        # Restrict the traces first, so that ClickHouse resolves the run of only those.
        condition, _ = self.view.build_condition(selection)
        trace_filter = f"TraceId IN (SELECT TraceId FROM model_calls WHERE {condition})"
        filtered_view = structs.replace(
            self.view, from_clause=f"(SELECT * FROM model_calls WHERE {trace_filter})"
        )
        return Report._build_query(replace(self, view=filtered_view), selection, groups, select_items)

    @override
    def query_rows(self, clickhouse: ClickHouse, selection: Selection) -> list[Row]:
        if self.get_grouping(selection) != ("run",) or selection.where or selection.overlapping:
            return super().query_rows(clickhouse, selection)
        period = structs.replace(
            selection, start=selection.start or _MIN_TIME, end=selection.end or _MAX_TIME
        )
        columns = ("ModelCalls", *_SUMMED_COLUMNS, "UnpricedCalls")
        select_items = [
            f"{column} AS {measure.name}" for column, measure in zip(columns, self.measures, strict=True)
        ]
        order_clause = self._build_order_clause(selection, {})
        query = f"SELECT Run AS run, {', '.join(select_items)} FROM ({_RUN_TOTALS_QUERY}) {order_clause}"
        query_rows = clickhouse.select_rows(query, self.view.build_condition(period)[1])
        return [build_row(query_row, ("run",), self.measures) for query_row in query_rows]


USAGE = _UsageReport(
    "usage",
    "Usage",
    "Model calls, tokens and cost",
    (
        Measure("model_calls", "Model calls", "count", "count()"),
        *_TOKEN_MEASURES,
        measures.COST,
        Measure("unpriced_calls", "Unpriced calls", "count", "countIf(CostUsd IS NULL)", has="unpriced"),
    ),
    MODEL_CALLS,
    order=("cost_usd", "input_tokens"),
    has="model_calls",
)

# The cost is the product of the factors in _FACTORS. Runs with an unpriced call are excluded.
_IS_PRICED_SQL = "UnpricedCalls = 0"
_CALLS_SQL, _FIRST_ATTEMPTS_SQL = (
    f"sumIf({sql}, {_IS_PRICED_SQL})" for sql in ("ModelCalls", "ModelCalls - RetryModelCalls")
)
_TOKENS_SQL = f"sumIf(toFloat64(InputTokens) + OutputTokens, {_IS_PRICED_SQL})"
_COST_SQL = f"sumIf(CostUsd, {_IS_PRICED_SQL})"
_FACTORS = {
    "volume": Measure("runs", "Priced runs", "count", f"countIf({_IS_PRICED_SQL})", has="priced"),
    "steps": Measure(
        "steps_per_run",
        "Steps per run",
        "number",
        _FIRST_ATTEMPTS_SQL,
        f"countIf({_IS_PRICED_SQL})",
        brief=False,
    ),
    "retries": Measure(
        "calls_per_step", "Calls per step", "number", _CALLS_SQL, _FIRST_ATTEMPTS_SQL, "retries", brief=False
    ),
    "context": Measure("tokens_per_call", "Tokens per call", "number", _TOKENS_SQL, _CALLS_SQL, brief=False),
    "model": Measure(
        "usd_per_mtok", "Cost per million tokens", "usd", f"1e6 * {_COST_SQL}", _TOKENS_SQL, brief=False
    ),
}
_CHANGE_COLUMNS = [
    Column("change_usd", "Change", "usd"),
    *(Column(f"from_{cause}", f"From {cause}", "usd") for cause in _FACTORS),
]


class _CostDriversReport(Report):
    @override
    def get_columns(self, selection: Selection) -> list[Column]:
        return [*super().get_columns(selection), *_CHANGE_COLUMNS]

    @override
    def query_rows(self, clickhouse: ClickHouse, selection: Selection) -> list[Row]:
        """Compare each row with its predecessor along the time interval, or else along the last group."""
        groups = self.get_grouping(selection)
        axis_group = next((name for name in groups if name in INTERVALS), groups[-1])
        series_groups = [name for name in groups if name != axis_group]
        order_clause = f"ORDER BY {', '.join((*series_groups, 'min(Timestamp)', axis_group))}"
        rows = self._query_measures(clickhouse, selection, groups, self.measures, order_clause)
        for row in rows:
            row |= dict.fromkeys(column.name for column in _CHANGE_COLUMNS)
        for _, series_rows in groupby(rows, lambda row: [row[name] for name in series_groups]):
            for previous_row, current_row in pairwise(series_rows):
                current_row |= _decompose_cost_change(previous_row, current_row)
        return paginate_rows(rows, selection)


def _decompose_cost_change(previous_row: Row, current_row: Row) -> Row:
    """Split the change in cost in proportion to each factor's log ratio, which leaves no residual."""
    previous_cost, current_cost = previous_row["cost_usd"], current_row["cost_usd"]
    if previous_cost is None or current_cost is None:
        return {}
    changes = {"change_usd": current_cost - previous_cost}
    if (
        previous_cost
        and current_cost
        and all(row[factor.name] for factor in _FACTORS.values() for row in (previous_row, current_row))
    ):
        weight = (
            (current_cost - previous_cost) / math.log(current_cost / previous_cost)
            if current_cost != previous_cost
            else previous_cost
        )
        for cause, factor in _FACTORS.items():
            changes[f"from_{cause}"] = weight * math.log(current_row[factor.name] / previous_row[factor.name])
    return {name: round(change, ROUNDING_DIGITS) for name, change in changes.items()}


COST_DRIVERS = _CostDriversReport(
    "cost-drivers",
    "Cost drivers",
    "Change in cost, split into volume, steps, retries, context and model price",
    (
        *_FACTORS.values(),
        measures.define_run_count("unpriced_runs", "Unpriced runs", "unpriced"),
        Measure("cost_usd", "Model cost", "usd", _COST_SQL, has="priced"),
    ),
    default_by=("day",),
    has="model_calls",
)
