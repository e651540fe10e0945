"""Evaluation of alert rules of the kind `threshold`."""

from collections.abc import Collection
from datetime import datetime, timedelta

from msgspec import structs

from spanledger_analysis.alerts.model import MAX_EXAMPLES, Breach, RuleResult
from spanledger_analysis.alerts.rules import ThresholdRule
from spanledger_analysis.reports import REPORTS, Row, Selection, build_drilldown_selection, run_report
from spanledger_storage import ClickHouse

MAX_GROUPS = 1000
MAX_GROUPS_WITH_EXAMPLES = 20  # each costs a query, so only the worst groups get example runs


def evaluate_threshold_rule(
    clickhouse: ClickHouse, tenant: str, rule: ThresholdRule, firing_groups: Collection[str], now: datetime
) -> RuleResult:
    """Run `rule.report` over the last `rule.hours`, and return a breach for each row beyond `rule.limit`."""
    report = REPORTS[rule.report]
    direction, order = ("below", f"+{rule.measure}") if rule.above is None else ("above", rule.measure)
    start = now - timedelta(hours=rule.hours)
    selection = Selection(tenant, start=start, where=rule.where, by=rule.by, order=order, limit=MAX_GROUPS)
    columns = report.get_columns(selection)
    measure_column = next(column for column in columns if column.name == rule.measure)
    rows = [row for row in run_report(clickhouse, rule.report, selection) if row[rule.measure] is not None]
    if not rows:
        return RuleResult((), "no_data", f"No data in the last {rule.hours} h.")
    breaches: list[Breach] = []
    for row in rows:
        group = ", ".join(str(row[column.name]) for column in columns if column.group)
        if not _is_beyond_limit(rule, row, group in firing_groups):
            continue
        examples: tuple[str, ...] = ()
        if len(breaches) < MAX_GROUPS_WITH_EXAMPLES:
            drilldown = build_drilldown_selection(report, selection, row, measure_column)
            runs = run_report(clickhouse, "runs", structs.replace(drilldown, limit=MAX_EXAMPLES))
            examples = tuple(run["run"] for run in runs)
        detail = (
            f"{rule.measure} is {row[rule.measure]:g} in the last {rule.hours} h, {direction} {rule.limit:g}."
        )
        breaches.append(Breach(group, detail, examples))
    return RuleResult(tuple(breaches))


def _is_beyond_limit(rule: ThresholdRule, row: Row, is_firing: bool) -> bool:
    """Return whether `row` breaches `rule`.

    A rate starts firing when its whole confidence interval is beyond the limit, and continues while its
    point estimate is.
    """
    value = row[rule.measure]
    if not is_firing:
        if rule.min_runs > 1 and row["runs"] < rule.min_runs:
            return False
        value = row.get(f"{rule.measure}_{'high' if rule.above is None else 'low'}", value)
    return bool(value < rule.limit if rule.above is None else value > rule.limit)
