"""Evaluation of alert rules of the kind `rise`. The statistical tests are in `significance`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from spanledger_analysis.alerts.model import MAX_EXAMPLES, Breach, RuleResult
from spanledger_analysis.alerts.rules import RiseMeasure, RiseRule
from spanledger_analysis.alerts.significance import MIN_BASELINE_RUNS, HourlyBucket, WindowComparison
from spanledger_audit.evidence.model import IDLE_TIMEOUT_NS
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_storage import ClickHouse

# A rule is tested every minute for every service, so the significance level for firing must be very low.
# A higher level keeps an alert firing. This hysteresis prevents flapping.
FIRING_ALPHA = 1e-5
KEEP_FIRING_ALPHA = 0.05
HOUR = timedelta(hours=1)


class MeasureDefinition(NamedTuple):
    """How a rise measure is computed from the view `runs`."""

    value_sql: str  # the value of one run
    filter_sql: str  # selects the runs that the measure applies to
    description: str  # completes "N of M runs ..." in an alert's detail


MEASURE_DEFINITIONS: dict[RiseMeasure, MeasureDefinition] = {
    "unknown_tool_errors": MeasureDefinition(
        "UnknownToolErrors > 0", "ToolCalls > 0", "had an unknown tool error"
    ),
    "false_completions": MeasureDefinition(
        "FalseCompletion > 0", "Outcome != 'unknown'", "were false completions"
    ),
    "failures": MeasureDefinition("Outcome = 'failure'", "State = 'terminated'", "failed"),
    "denials": MeasureDefinition("notEmpty(DeniedTools)", "1", "had a call denied"),
    "takeovers": MeasureDefinition("TakenOver > 0", "1", "were taken over"),
    "cost": MeasureDefinition(
        "assumeNotNull(CostUsd)", "CostUsd > 0 AND UnpricedCalls = 0 AND State != 'running'", ""
    ),
}
# A run belongs to the hour of its last activity. Its age is negative if the emitter's clock is ahead.
_AGE_SECONDS_SQL = "{now:Int64} - toUnixTimestamp64Second(Timestamp) - intDiv(Duration, 1000000000)"
_AGE_HOURS_SQL = f"intDiv({_AGE_SECONDS_SQL}, 3600)"
_FROM_RECENT_RUNS_SQL = (
    "FROM runs WHERE Tenant = {tenant:String} "
    "AND Timestamp >= fromUnixTimestamp64Milli(({now:Int64} - ({hours:Int64} + 24) * 3600) * 1000) "
    f"AND {_AGE_HOURS_SQL} < {{hours:Int64}}"
)
# Seconds until a run moves to the next hourly bucket or reaches the idle timeout.
_TTL_SECONDS_SQL = (
    f"least(3600 - positiveModulo({_AGE_SECONDS_SQL}, 3600), if(State = 'running', "
    f"toUnixTimestamp64Second(Received) + {IDLE_TIMEOUT_NS // NS_PER_SECOND} - {{now:Int64}}, 3600))"
)


def evaluate_rise_rule(
    clickhouse: ClickHouse, tenant: str, rule: RiseRule, firing_since: Mapping[str, datetime], now: datetime
) -> RuleResult:
    """Return a breach for each service of `tenant` whose `rule.measure` has risen above its baseline.

    `firing_since` has the start time of each alert that is firing, by service.
    """
    firing_hours = {service: (now - since) // HOUR for service, since in firing_since.items()}
    active_hours = {service: hours for service, hours in firing_hours.items() if hours < rule.baseline_hours}
    resolution_details = dict.fromkeys(
        firing_hours.keys() - active_hours.keys(),
        "The alert has fired for baseline_hours, so the current level is the new baseline.",
    )
    query_hours = max(rule.windows_hours) + rule.baseline_hours + max(active_hours.values(), default=0)
    parameters: dict[str, str | int] = {"tenant": tenant, "now": int(now.timestamp()), "hours": query_hours}
    buckets_by_service, ttl_seconds = _query_buckets(clickhouse, rule, parameters)
    breaches, has_comparison = [], False
    for service, buckets in buckets_by_service.items():
        comparisons = build_window_comparisons(rule, buckets, active_hours.get(service))
        has_comparison |= bool(comparisons)
        is_firing = service in active_hours
        breached_windows = [
            hours for hours, comparison in comparisons.items() if has_risen(rule, comparison, is_firing)
        ]
        if breached_windows:
            window_hours = breached_windows[-1]
            detail = _format_detail(rule, comparisons[window_hours], window_hours)
            examples, version = _query_examples(
                clickhouse, rule, parameters | {"service": service, "hours": window_hours}
            )
            breaches.append(Breach(service, detail, examples, version))
        elif is_firing and not comparisons:
            resolution_details[service] = "There are no recent runs to evaluate."
    if breaches or firing_since:
        ttl_seconds = 0
    if has_comparison:
        return RuleResult(tuple(breaches), cleared=resolution_details, ttl_seconds=ttl_seconds)
    detail = f"No service has both recent runs and at least {MIN_BASELINE_RUNS} baseline runs."
    return RuleResult((), "no_data", detail, resolution_details, ttl_seconds)


def build_window_comparisons(
    rule: RiseRule, buckets: Sequence[HourlyBucket], firing_hours: int | None
) -> dict[int, WindowComparison]:
    """Return the comparisons that have enough baseline runs, by window length in ascending order.

    `firing_hours` is the age of the service's alert, or None. The baseline is shifted back by that much, so
    it stays fixed while the alert fires. Otherwise a persistent fault would become its own baseline, and the
    alert would resolve.
    """
    comparisons = {}
    for hours in sorted(rule.windows_hours):
        baseline_start = hours + (firing_hours or 0)
        comparisons[hours] = WindowComparison(
            buckets, hours, range(baseline_start, baseline_start + rule.baseline_hours)
        )
    return {hours: comparison for hours, comparison in comparisons.items() if comparison.is_comparable}


def has_risen(rule: RiseRule, comparison: WindowComparison, is_firing: bool) -> bool:
    """Return whether `comparison` shows a significant rise by at least `rule.factor`.

    If `is_firing`, the factor, the significance level and the minimum run count are all relaxed.
    """
    factor, alpha = (math.sqrt(rule.factor), KEEP_FIRING_ALPHA) if is_firing else (rule.factor, FIRING_ALPHA)
    min_runs = 1 if is_firing else rule.min_runs
    if comparison.observed_total < factor * comparison.expected_total:
        return False
    if rule.measure == "cost":
        return comparison.run_count >= min_runs and comparison.has_cost_increased(alpha)
    return comparison.observed_total >= min_runs and comparison.has_rate_increased(alpha)


def _query_buckets(
    clickhouse: ClickHouse, rule: RiseRule, parameters: Mapping[str, str | int]
) -> tuple[dict[str, list[HourlyBucket]], float]:
    """Return buckets by service, and the time in seconds before an alert can fire without new runs."""
    value_sql, filter_sql, _ = MEASURE_DEFINITIONS[rule.measure]
    terms = ["1", value_sql]
    if rule.measure == "cost":
        terms += [f"log({value_sql})", f"pow(log({value_sql}), 2)"]
    sums_sql = ", ".join(f"sumIf({term}, ifNull({filter_sql}, 0))" for term in terms)
    rows = clickhouse.select_rows(
        "SELECT ServiceName AS service, TaskFamily AS family, "
        "groupArrayIf(bucket, age >= 0 AND bucket[2] > 0) AS buckets, "
        f"sumIf(bucket_affected_count, age < {max(rule.windows_hours)}) AS affected_count, "
        "min(bucket_ttl_seconds) AS ttl_seconds FROM ("
        f"SELECT ServiceName, TaskFamily, greatest({_AGE_HOURS_SQL}, -1) AS age, "
        f"CAST([age, {sums_sql}], 'Array(Float64)') AS bucket, "
        f"countIf(({value_sql}) > 0) AS bucket_affected_count, min({_TTL_SECONDS_SQL}) AS bucket_ttl_seconds "
        f"{_FROM_RECENT_RUNS_SQL} GROUP BY ServiceName, TaskFamily, age) GROUP BY service, family",
        parameters,
    )
    buckets: defaultdict[str, list[HourlyBucket]] = defaultdict(list)
    affected_counts: Counter[str] = Counter()  # of runs in a window, including those with future timestamps
    for row in rows:
        affected_counts[row["service"]] += row["affected_count"]
        buckets[row["service"]] += [
            HourlyBucket(row["family"], int(age), int(run_count), *sums)
            for age, run_count, *sums in row["buckets"]
        ]
    eligible_rows = (row for row in rows if affected_counts[row["service"]] >= rule.min_runs)
    return buckets, min((row["ttl_seconds"] for row in eligible_rows), default=math.inf)


def _query_examples(
    clickhouse: ClickHouse, rule: RiseRule, parameters: Mapping[str, str | int]
) -> tuple[tuple[str, ...], str]:
    """Return example run ids from the version with the largest total, and that version.

    The examples are those with the highest values, and then the newest.
    """
    value_sql, filter_sql, _ = MEASURE_DEFINITIONS[rule.measure]
    rows = clickhouse.select_rows(
        f"SELECT Version AS version, groupArraySorted({MAX_EXAMPLES})"
        f"((-toFloat64({value_sql}), -toUnixTimestamp64Second(Timestamp), Run)).3 AS examples "
        f"{_FROM_RECENT_RUNS_SQL} AND {_AGE_HOURS_SQL} >= 0 AND {filter_sql} "
        f"AND ServiceName = {{service:String}} AND ({value_sql}) > 0 "
        f"GROUP BY version ORDER BY sum({value_sql}) DESC LIMIT 1",
        parameters,
    )
    return (tuple(rows[0]["examples"]), rows[0]["version"]) if rows else ((), "")


def _format_detail(rule: RiseRule, comparison: WindowComparison, window_hours: int) -> str:
    observed_mean = comparison.observed_total / comparison.run_count
    expected_mean = comparison.expected_total / comparison.run_count
    window = f"{comparison.run_count:,} runs in the last {window_hours} h"
    baseline = f"{comparison.baseline_run_count:,} earlier runs"
    if rule.measure == "cost":
        return f"{window} cost ${observed_mean:.4f} each, against ${expected_mean:.4f} in {baseline}."
    return (
        f"{comparison.observed_total:,.0f} of {window} {MEASURE_DEFINITIONS[rule.measure].description}: "
        f"{observed_mean:.1%}, against {expected_mean:.1%} in {baseline}."
    )
