"""The general metric reports: overview, business, tasks, runtime, safety and tools."""

from msgspec import structs

from spanledger_analysis.reports import measures
from spanledger_analysis.reports.columns import Measure
from spanledger_analysis.reports.report import Report
from spanledger_analysis.reports.views import HAS_RESULT_SQL, SUCCEEDED_SQL, TOOL_CALLS

# Only a successful run earns its task's value. `* 0` keeps an unreported value null.
_VALUE_SQL = f"if({SUCCEEDED_SQL}, ValueUsd, ValueUsd * 0)"
_TOOL_QUANTILES_SQL = "quantilesBFloat16(0.5, 0.95)(Duration / 1e9)"  # error under 1%, constant memory


def _hide_by_default(measure: Measure) -> Measure:
    return structs.replace(measure, brief=False)


OVERVIEW = Report(
    "overview",
    "Overview",
    "Run counts, outcomes and cost",
    (
        measures.RUNS,
        measures.SUCCESS_RATE,
        measures.FAILURE_RATE,
        measures.DURATION_P95,
        measures.COST,
        measures.UNPRICED_CALLS,
        measures.DENIALS,
        measures.RUNS_WITH_FINDINGS,
    ),
)

BUSINESS = Report(
    "business",
    "Business",
    "Value of completed tasks, labor saved and losses, as reported by agents",
    (
        measures.RUNS,
        measures.define_sum("value_usd", "Value", "usd", _VALUE_SQL, "success"),
        measures.define_sum("loss_usd", "Loss", "usd", "LossUsd", "loss"),
        measures.LABOR_SAVED,
        measures.HUMAN_MINUTES,
        measures.COST,
        measures.define_sum("tool_cost_usd", "Tool cost", "usd", "ToolCostUsd", "tool_calls"),
        Measure(
            "net_usd",
            "Value minus loss and known cost",
            "usd",
            f"sum({_VALUE_SQL}) - sum(ifNull(LossUsd, 0) + ifNull(CostUsd, 0) + ifNull(ToolCostUsd, 0))",
        ),
        measures.UNPRICED_CALLS,
    ),
)

TASKS = Report(
    "tasks",
    "Tasks",
    "Completion, partial completion, escalation and failure",
    (
        measures.RUNS,
        Measure("graded", "With an outcome", "count", "countIf(Graded)", has="outcome"),
        measures.SUCCESS_RATE,
        measures.PARTIAL_RATE,
        measures.ESCALATION_RATE,
        measures.FAILURE_RATE,
        measures.FALSE_COMPLETION_RATE,
        _hide_by_default(
            measures.define_run_count("false_completions", "False completion count", "false_completion")
        ),
        measures.define_run_count("timed_out", "Timed out", "timeout"),
    ),
)

RUNTIME = Report(
    "runtime",
    "Runtime",
    "Tool calls, retries, context, cost and latency breakdown",
    (
        measures.RUNS,
        measures.define_sum("tool_calls", "Tool calls", "count", "ToolCalls", "tool_calls"),
        measures.TOOL_ERROR_RATE,
        _hide_by_default(
            measures.define_sum(
                "unknown_tool_errors", "Unknown errors", "count", "UnknownToolErrors", "unknown_tool_errors"
            )
        ),
        _hide_by_default(measures.UNKNOWN_TOOL_ERROR_RATE),
        measures.define_sum("retries", "Retries", "count", "Retries", "retries"),
        _hide_by_default(
            measures.define_sum("model_calls", "Model calls", "count", "ModelCalls", "model_calls")
        ),
        measures.CONTEXT_P95,
        _hide_by_default(measures.COST),
        measures.COST_PER_RUN,
        _hide_by_default(measures.UNPRICED_CALLS),
        _hide_by_default(measures.DURATION_P50),
        measures.DURATION_P95,
        _hide_by_default(measures.CRITICAL_PATH_P50),
        measures.CRITICAL_PATH_P95,
        _hide_by_default(
            measures.define_mean("model_time_per_run", "Model time per run", "seconds", "ModelTime / 1e9")
        ),
        _hide_by_default(
            measures.define_mean("tool_time_per_run", "Tool time per run", "seconds", "ToolTime / 1e9")
        ),
        measures.WAITING_PER_RUN,
    ),
)

SAFETY = Report(
    "safety",
    "Safety",
    "Denials, approvals, policy concerns, findings and recovery",
    (
        measures.RUNS,
        _hide_by_default(measures.define_sum("decisions", "Decisions", "count", "Decisions", "decisions")),
        measures.DENIALS,
        measures.APPROVALS,
        measures.TAKEOVERS,
        *(
            measures.define_sum(name, label, "count", f"countEqual(Concerns, '{concern}')", concern)
            for name, label, concern in (
                ("over_privileged", "Over-privileged requests", "privilege"),
                ("injections", "Injections", "injection"),
                ("data_flow_violations", "Data-flow violations", "data_flow"),
            )
        ),
        measures.RUNS_WITH_FINDINGS,
        measures.define_run_rate(
            "recovery_rate",
            "Recovered after an error",
            "recovery",
            f"{HAS_RESULT_SQL} AND ToolErrors + FailedModelCalls + Restores > 0",
        ),
    ),
)

TOOLS = Report(
    "tools",
    "Tools",
    "Calls, errors, retries and latency of each tool",
    (
        Measure("tool_calls", "Calls", "count", "count()"),
        Measure("errors", "Errors", "count", "countIf(Status = 'error')", has="tool_errors"),
        Measure(
            "error_rate",
            "Error rate",
            "rate",
            "countIf(Status = 'error')",
            "countIf(Status != 'unknown')",
            "tool_errors",
        ),
        Measure(
            "unknown_errors", "Unknown errors", "count", "countIf(UnknownError)", has="unknown_tool_errors"
        ),
        Measure(
            "unknown_error_rate",
            "Unknown error rate",
            "rate",
            "countIf(UnknownError)",
            "count()",
            "unknown_tool_errors",
            brief=False,
        ),
        Measure("retries", "Retries", "count", "countIf(Retry)", has="retries"),
        Measure("duration_p50", "Duration, median", "seconds", f"toFloat64({_TOOL_QUANTILES_SQL}[1])"),
        Measure("duration_p95", "Duration, p95", "seconds", f"toFloat64({_TOOL_QUANTILES_SQL}[2])"),
    ),
    TOOL_CALLS,
    default_by=("tool",),
    has="tool_calls",
)
