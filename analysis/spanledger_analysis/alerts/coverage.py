"""Evaluation of alert rules of the kind `coverage`."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from spanledger_analysis.alerts.model import Breach, RuleResult
from spanledger_analysis.alerts.rules import CoverageRule
from spanledger_collector.services import ServiceProblem


def evaluate_coverage_rule(
    rule: CoverageRule, problems: Iterable[ServiceProblem], now: datetime
) -> RuleResult:
    """Return one breach for each of `problems`, except those of `rule.ignore_services`."""
    settled_before = now - timedelta(seconds=rule.settle_seconds)
    return RuleResult(
        tuple(
            Breach(
                f"{problem.service}: {problem.problem}",
                problem.detail,
                settled=problem.since <= settled_before,
            )
            for problem in problems
            if problem.service not in rule.ignore_services
        )
    )
