"""The ClickHouse views that reports query, and the dimensions that group and filter each.

All SQL text here is constant. User-supplied values reach ClickHouse only as bound parameters.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from msgspec import Struct, structs

from spanledger_analysis.reports.columns import ColumnKind
from spanledger_analysis.reports.selection import Selection
from spanledger_common.errors import InvalidInputError
from spanledger_storage.write.summaries import MAX_TIMESTAMP_NANOSECONDS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

END_TIME_SQL = "(toUInt64(toUnixTimestamp64Nano(Timestamp)) + Duration)"
HAS_RESULT_SQL = "(Ended OR Outcome != 'unknown')"  # whether the run failed is known

# `Attributed` is the stored result of spanledger_audit.evidence.failure.has_failed, or of a human label.
SUCCEEDED_SQL = "(Outcome = 'success' AND NOT Attributed)"
PASSED_SQL = f"({SUCCEEDED_SQL} OR (Outcome = 'unknown' AND Ended AND NOT Attributed))"

# The SQL condition on `runs` for each value of the filter `has`.
HAS_FILTERS = {
    "success": "Outcome = 'success'",
    "partial": "Outcome = 'partial'",
    "failure": "Outcome = 'failure'",
    "escalation": "Outcome = 'escalated'",
    "false_completion": "FalseCompletion",
    "timeout": "State = 'timed_out'",
    "attribution": "Attributed",
    "outcome": "Graded",
    "verdict": f"{HAS_RESULT_SQL} AND Outcome != 'cancelled'",
    "trials": "Graded AND TaskId != ''",
    "model_calls": "ModelCalls > 0",
    "priced": "ModelCalls > 0 AND UnpricedCalls = 0",
    "unpriced": "UnpricedCalls > 0",
    "tool_calls": "ToolCalls > 0",
    "tool_errors": "ToolErrors > 0",
    "unknown_tool_errors": "UnknownToolErrors > 0",
    "retries": "Retries > 0",
    "recovery": "Recovered",
    "waiting": "WaitingTime > 0",
    "decisions": "Decisions > 0",
    "denials": "notEmpty(DeniedTools)",
    "approvals": "Approvals > 0",
    "takeover": "TakenOver",
    "findings": "notEmpty(Findings)",
    "privilege": "has(Concerns, 'privilege')",
    "injection": "has(Concerns, 'injection')",
    "data_flow": "has(Concerns, 'data_flow')",
    "failed_checks": "arraySum(VerifierFailures) > 0",
    "flips": "arraySum(VerifierFlips) > 0",
    "loss": "LossUsd > 0",
}


class Dimension(Struct, frozen=True):
    """An expression by which a view can be grouped and filtered."""

    label: str
    sql: str  # empty for a dimension that can filter but not group
    kind: ColumnKind = "text"
    filter_template: str = ""  # the filter's SQL, with ? for the value; by default `sql = ?`


def _define_array_dimension(label: str, array_sql: str) -> Dimension:
    """Define a dimension that counts a run once in the group of each distinct item of `array_sql`."""
    return Dimension(label, f"arrayJoin(arrayDistinct({array_sql}))", filter_template=f"has({array_sql}, ?)")


def _define_range_dimension(label: str, sql: str, is_unknown_sql: str, bounds: Sequence[int]) -> Dimension:
    """Define a dimension that maps the number `sql` to a range between `bounds`, such as `8k-32k`."""

    def format_bound(number: int) -> str:
        return f"{number // 1000}k" if number >= 1000 else str(number)

    cases = "".join(
        f"{sql} < {high}, '{format_bound(low)}-{format_bound(high)}', "
        for low, high in pairwise((0, *bounds))
    )
    return Dimension(label, f"multiIf({is_unknown_sql}, '', {cases}'{format_bound(bounds[-1])}+')")


def _define_interval(label: str, truncate_function: str) -> Dimension:
    return Dimension(
        label, f"toDateTime({truncate_function}(toDateTime64(Timestamp, 0, 'UTC')), 'UTC')", "time"
    )


INTERVALS = {
    "minute": _define_interval("Minute", "toStartOfMinute"),
    "hour": _define_interval("Hour", "toStartOfHour"),
    "day": _define_interval("Day", "toStartOfDay"),
    "week": _define_interval("Week", "toMonday"),
    "month": _define_interval("Month", "toStartOfMonth"),
}
INTERVAL_LENGTHS = {
    "minute": timedelta(minutes=1),
    "hour": timedelta(hours=1),
    "day": timedelta(days=1),
    "week": timedelta(weeks=1),
}


def get_interval_end(name: str, start: datetime) -> datetime:
    """Return the exclusive end of the interval `name` that begins at `start`."""
    return (start + timedelta(days=31)).replace(day=1) if name == "month" else start + INTERVAL_LENGTHS[name]


class View(Struct, frozen=True):
    """A source of rows for reports, with its dimensions."""

    from_clause: str
    dimensions: Mapping[str, Dimension]
    is_run_view: bool = False  # whether its rows come from run summaries, not from calls
    row_filters: Mapping[str, str] = {}  # conditions on a single row, by value of the filter `has`
    # A condition on `runs`: the run has a row in this view that matches the condition substituted for {}.
    # The subqueries select hashes to save memory.
    run_filter_template: str = ""

    @property
    def groups(self) -> dict[str, Dimension]:
        return {name: dimension for name, dimension in self.dimensions.items() if dimension.sql} | INTERVALS

    @property
    def filters(self) -> tuple[str, ...]:
        return (*self.dimensions, "has") if self.is_run_view else tuple(self.dimensions)

    def build_condition(self, selection: Selection, has_filter: str = "") -> tuple[str, dict[str, str | int]]:
        """Return the WHERE condition for `selection` and the optional `has_filter`, and its parameters."""
        if selection.via:
            return self._build_via_condition(VIA_VIEWS[selection.via], selection, has_filter)
        terms = ["Tenant = {tenant:String}", *([_get_has_filter_sql(has_filter)] if has_filter else [])]
        parameters: dict[str, str | int] = {"tenant": selection.tenant}
        if selection.start:
            parameters["start"] = _convert_to_nanoseconds(selection.start)
            terms.append(
                f"{END_TIME_SQL} >= {{start:Int64}}"
                if selection.overlapping
                else "Timestamp >= fromUnixTimestamp64Nano({start:Int64})"
            )
        if selection.end:
            parameters["end"] = _convert_to_nanoseconds(selection.end)
            terms.append("Timestamp < fromUnixTimestamp64Nano({end:Int64})")
        for name, value in selection.where.items():
            if name == "has":
                terms += map(_get_has_filter_sql, value.split(","))
            else:
                dimension, parameters[name] = self.dimensions[name], value
                terms.append(
                    (dimension.filter_template or f"{dimension.sql} = ?").replace("?", f"{{{name}:String}}")
                )
        return " AND ".join(terms), parameters

    def _build_via_condition(
        self, via_view: View, selection: Selection, has_filter: str
    ) -> tuple[str, dict[str, str | int]]:
        """Return a condition for the runs that have a matching row in `via_view`, and its parameters.

        A single row must match the period and all the filters that `via_view` has. The other filters apply to
        the run.
        """
        row_where = {
            name: value
            for name, value in selection.where.items()
            if name in via_view.dimensions and name != "run"
        }
        run_where = {name: value for name, value in selection.where.items() if name not in row_where}
        row_conditions = (
            via_view.row_filters.get(name.strip()) for name in run_where.get("has", "").split(",")
        )
        run_condition, parameters = self.build_condition(
            Selection(selection.tenant, where=run_where), has_filter
        )
        row_condition, row_parameters = via_view.build_condition(
            structs.replace(selection, where=row_where, via="")
        )
        has_matching_row = via_view.run_filter_template.format(
            " AND ".join((row_condition, *filter(None, row_conditions)))
        )
        return f"{run_condition} AND {has_matching_row}", parameters | row_parameters


def _get_has_filter_sql(name: str) -> str:
    if name.strip() not in HAS_FILTERS:
        raise InvalidInputError(f"unknown value {name!r} for the filter `has`; use {', '.join(HAS_FILTERS)}")
    return f"({HAS_FILTERS[name.strip()]})"


def _convert_to_nanoseconds(timestamp: datetime) -> int:
    if timestamp.tzinfo is None:
        raise InvalidInputError(
            f"the period's start and end must have a time zone, got {timestamp.isoformat()}"
        )
    return min(max((timestamp - _EPOCH) // timedelta(microseconds=1) * 1000, 0), MAX_TIMESTAMP_NANOSECONDS)


_COMMON_DIMENSIONS = {
    "service": Dimension("Service", "ServiceName"),
    "team": Dimension("Team", "Team"),
    "actor": Dimension("Actor", "Actor"),
    "agent": Dimension("Agent", "Agent"),
    "model": Dimension("Model", "Model"),
    "version": Dimension("Version", "Version"),
    "run": Dimension("Run", "Run", "run"),
}
_TASK_DIMENSIONS = {
    "environment": Dimension("Environment", "Environment"),
    "family": Dimension("Task family", "TaskFamily"),
    "risk": Dimension("Risk", "TaskRisk"),
}

RUNS = View(
    "runs",
    {
        **_COMMON_DIMENSIONS,
        **_TASK_DIMENSIONS,
        "task": Dimension("Task", "TaskId"),
        "outcome": Dimension("Outcome", "Outcome"),
        "state": Dimension("State", "State"),
        "tool": _define_array_dimension("Tool", "Tools"),
        "repository_size": _define_range_dimension(
            "Files in repository", "RepositorySize", "RepositorySize IS NULL", (100, 1000, 10_000, 100_000)
        ),
        "context_length": _define_range_dimension(
            "Context tokens", "ContextTokens", "ContextTokens = 0", (8000, 32_000, 128_000, 512_000)
        ),
        "failure_class": Dimension("Failure class", "FailureClass"),
        "cluster": Dimension("Failure cluster", "FailureCluster"),
        "finding": _define_array_dimension("Finding", "Findings"),
        "denied": _define_array_dimension("Denied", "DeniedTools"),
        "verifier": _define_array_dimension("Verifier", "Verifiers"),
        "used_model": Dimension("Model used", "", filter_template="has(Models, ?)"),
    },
    is_run_view=True,
)
DENIALS = View(
    "runs ARRAY JOIN DeniedTools AS Denied",
    {**RUNS.dimensions, "denied": Dimension("Denied", "Denied")},
    is_run_view=True,
)
_VERIFIER_ROWS_SQL = (
    "runs ARRAY JOIN Verifiers AS Verifier, VerifierChecks AS Checks, VerifierFailures AS Failures, "
    "VerifierRechecks AS Rechecks, VerifierFlips AS Flips"
)
VERIFIERS = View(
    _VERIFIER_ROWS_SQL,
    {**RUNS.dimensions, "verifier": Dimension("Verifier", "Verifier")},
    is_run_view=True,
    row_filters={"flips": "Flips > 0", "failed_checks": "Failures > 0"},
    run_filter_template=f"sipHash64(Run) IN (SELECT sipHash64(Run) FROM {_VERIFIER_ROWS_SQL} WHERE {{}})",
)
TOOL_CALLS = View(
    "tool_calls",
    {
        **_COMMON_DIMENSIONS,
        **_TASK_DIMENSIONS,
        "tool": Dimension("Tool", "Tool"),
        "action": Dimension("Action", "Action"),
        "error_type": Dimension("Error type", "ErrorType"),
    },
    row_filters={
        "tool_errors": "Status = 'error'",
        "unknown_tool_errors": "UnknownError",
        "retries": "Retry",
    },
    run_filter_template="sipHash64(Run) IN (SELECT sipHash64(Run) FROM tool_calls WHERE {})",
)
# Restrict to the traces that can belong to the run, so that ClickHouse resolves the run of only those.
_RUN_CALLS_FILTER_SQL = """(Run = ? OR NamedRun = ?) AND TraceId IN (
    SELECT TraceId FROM trace_runs WHERE Tenant = {tenant:String} AND Run = ?
    UNION ALL SELECT arrayJoin([?, ''])
)"""
MODEL_CALLS = View(
    "model_calls",
    {
        **_COMMON_DIMENSIONS,
        "run": Dimension("Run", "Run", "run", _RUN_CALLS_FILTER_SQL),
        "provider": Dimension("Provider", "Provider"),
    },
    row_filters={"unpriced": "CostUsd IS NULL"},
    # Match by trace, which avoids the join that resolves each call's run.
    run_filter_template="""arrayExists(name -> sipHash64(name) IN (
        WITH if(HarnessVersion != '', HarnessVersion, ServiceVersion) AS Version
        SELECT sipHash64(if(TraceId = '', Run, TraceId)) FROM priced_model_calls WHERE {}
    ), arrayPushBack(TraceIds, Run))""",
)
# The views that `Selection.via` can name, by report name.
VIA_VIEWS = {
    "usage": MODEL_CALLS,
    "tools": TOOL_CALLS,
    "verifiers": VERIFIERS,
}
