"""Measures on the view `runs` that several reports use, and functions that define measures."""

from spanledger_analysis.reports.columns import ColumnKind, Measure
from spanledger_analysis.reports.views import HAS_FILTERS, HAS_RESULT_SQL


def define_run_count(name: str, label: str, has: str) -> Measure:
    """Define the number of runs that match `HAS_FILTERS[has]`."""
    return Measure(name, label, "count", f"countIf({HAS_FILTERS[has]})", has=has)


def define_run_rate(name: str, label: str, has: str, population_sql: str = "true") -> Measure:
    """Define the fraction of runs that match `HAS_FILTERS[has]`, among those that match `population_sql`."""
    return Measure(
        name,
        label,
        "rate",
        f"countIf({HAS_FILTERS[has]} AND {population_sql})",
        f"countIf({population_sql})",
        has,
    )


def define_sum(name: str, label: str, kind: ColumnKind, sql: str, has: str = "") -> Measure:
    """Define the sum of `sql`. For a nullable column, it is null if no run reports a value."""
    return Measure(name, label, kind, f"sum({sql})", has=has)


def define_mean(name: str, label: str, kind: ColumnKind, sql: str, has: str = "") -> Measure:
    """Define the mean of `sql` over the runs that report a value."""
    return Measure(name, label, kind, f"avg({sql})", has=has)


def _define_percentiles(name: str, label: str, column: str) -> tuple[Measure, Measure]:
    """Define the median and the 95th percentile, in seconds, of the nanosecond column `column`."""
    quantiles_sql = f"quantilesExact(0.5, 0.95)({column} / 1e9)"
    return (
        Measure(f"{name}_p50", f"{label}, median", "seconds", f"if(count() > 0, {quantiles_sql}[1], NULL)"),
        Measure(f"{name}_p95", f"{label}, p95", "seconds", f"if(count() > 0, {quantiles_sql}[2], NULL)"),
    )


RUNS = Measure("runs", "Runs", "count", "count()")

SUCCESS_RATE = define_run_rate("success_rate", "Success", "success", "Graded")
PARTIAL_RATE = define_run_rate("partial_rate", "Partial", "partial", "Graded")
ESCALATION_RATE = define_run_rate("escalation_rate", "Escalated", "escalation", "Graded")
FAILURE_RATE = define_run_rate("failure_rate", "Failed", "failure", HAS_RESULT_SQL)
FALSE_COMPLETION_RATE = define_run_rate(
    "false_completion_rate", "False completions", "false_completion", HAS_FILTERS["success"]
)

COST = define_sum("cost_usd", "Model cost", "usd", "CostUsd", "model_calls")
COST_PER_RUN = define_mean("cost_per_run", "Model cost per run", "usd", "CostUsd", "model_calls")
UNPRICED_CALLS = define_sum("unpriced_calls", "Unpriced calls", "count", "UnpricedCalls", "unpriced")
CONTEXT_P95 = Measure(
    "context_p95", "Context tokens, p95", "count", "quantileExact(0.95)(nullIf(ContextTokens, 0))"
)
TOOL_ERROR_RATE = Measure(
    "tool_error_rate", "Tool errors", "rate", "sum(ToolErrors)", "sum(ToolCalls)", "tool_errors"
)
UNKNOWN_TOOL_ERROR_RATE = Measure(
    "unknown_tool_error_rate",
    "Unknown tool errors",
    "rate",
    "sum(UnknownToolErrors)",
    "sum(ToolCalls)",
    "unknown_tool_errors",
)
DURATION_P50, DURATION_P95 = _define_percentiles("duration", "Duration", "Duration")
CRITICAL_PATH_P50, CRITICAL_PATH_P95 = _define_percentiles("critical_path", "Critical path", "CriticalPath")
WAITING_PER_RUN = define_mean(
    "waiting_per_run", "Human wait time per run", "seconds", "WaitingTime / 1e9", "waiting"
)

DENIALS = define_sum("denials", "Denials", "count", "length(DeniedTools)", "denials")
APPROVALS = define_sum("approvals", "Approvals", "count", "Approvals", "approvals")
TAKEOVERS = define_run_count("takeovers", "Takeovers", "takeover")
RUNS_WITH_FINDINGS = define_run_count("runs_with_findings", "Runs with findings", "findings")

HUMAN_MINUTES = define_sum("human_minutes", "Human time spent", "minutes", "HumanMinutes")
LABOR_SAVED = define_sum("labor_saved_minutes", "Labour saved", "minutes", "LaborSavedMinutes")
