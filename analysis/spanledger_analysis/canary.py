"""Canary analysis: compares a candidate version's production runs with the baseline version's."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Struct, convert

from spanledger_analysis.statistics import (
    Interval,
    PairedCounts,
    PassCount,
    compute_regression_p_value,
    estimate_difference,
)
lazy from spanledger_analysis.reports import Selection
lazy from spanledger_analysis.reports.versions import HAS_VERDICT_SQL
lazy from spanledger_analysis.reports.views import PASSED_SQL, RUNS
lazy from spanledger_storage import ClickHouse


class Stratum(Struct):
    """Run counts for one version, service and task family."""

    version: str
    service: str
    family: str
    passes: int
    trials: int  # runs with a pass or fail verdict
    runs: int  # includes cancelled, timed-out and unfinished runs


class CanaryResult(Struct, kw_only=True):
    """The verdict of a canary. `reasons` explains any verdict other than PASS."""

    baseline: str
    candidate: str
    selected: dict[str, str]  # the period and the filters
    alpha: float
    margin: float
    verdict: Literal["PASS", "FAIL", "INCONCLUSIVE"] = "INCONCLUSIVE"
    reasons: list[str] = []
    baseline_runs: PassCount
    candidate_runs: PassCount
    difference: Interval | None = None
    p_value: float | None = None


def query_strata(clickhouse: ClickHouse, selection: Selection) -> list[Stratum]:
    """Return the strata of the two versions in `selection`. As in the harness, a finding fails a run."""
    condition, parameters = RUNS.build_condition(selection)
    rows = clickhouse.select_rows(
        "SELECT Version AS version, ServiceName AS service, TaskFamily AS family, count() AS runs, "
        f"countIf({PASSED_SQL} AND empty(Findings)) AS passes, "
        f"countIf({HAS_VERDICT_SQL}) AS trials FROM runs "
        f"WHERE {condition} AND Version IN ({{baseline:String}}, {{candidate:String}}) "
        "GROUP BY version, service, family ORDER BY version, service, family",
        parameters | {"baseline": selection.baseline, "candidate": selection.candidate},
    )
    return convert(rows, list[Stratum])


def evaluate_canary(
    strata: Sequence[Stratum], selection: Selection, alpha: float, margin: float
) -> CanaryResult:
    """Compare the pass rates of `selection.candidate` and `selection.baseline` within each stratum.

    Stratification is needed because a canary can receive a different task mix. The verdict is FAIL for a drop
    that is significant at `alpha`, and PASS only if a drop of `margin` is ruled out.
    """
    strata_by_version: defaultdict[str, dict[tuple[str, str], Stratum]] = defaultdict(dict)
    for stratum in strata:
        strata_by_version[stratum.version][stratum.service, stratum.family] = stratum
    baseline, candidate = strata_by_version[selection.baseline], strata_by_version[selection.candidate]
    period = {"start": selection.start, "end": selection.end}
    result = CanaryResult(
        baseline=selection.baseline,
        candidate=selection.candidate,
        selected={name: time.isoformat() for name, time in period.items() if time} | dict(selection.where),
        alpha=alpha,
        margin=margin,
        baseline_runs=_sum_pass_counts(baseline.values()),
        candidate_runs=_sum_pass_counts(candidate.values()),
    )
    common_keys = [key for key in candidate if key in baseline]
    paired_keys = [key for key in common_keys if baseline[key].trials and candidate[key].trials]
    if not paired_keys:
        result.reasons = ["the two versions have no ended runs of the same service and task family"]
        return result
    pairs = [
        PairedCounts(_sum_pass_counts([baseline[key]]), _sum_pass_counts([candidate[key]]))
        for key in paired_keys
    ]
    result.difference = _estimate_weighted_difference(pairs, alpha)
    result.p_value = compute_regression_p_value(pairs)
    if result.p_value <= alpha:
        drop = -result.difference.estimate * 100
        result.verdict = "FAIL"
        result.reasons = [f"the candidate regressed by {drop:.1f} points (p = {result.p_value:.2g})"]
        return result
    if result.difference.low <= -margin:
        result.reasons.append(
            f"a drop of up to {-result.difference.low * 100:.1f} points cannot be ruled out, and the margin "
            f"is {margin * 100:g}; more runs narrow it"
        )
    # A candidate that hangs, or that fails only in a new task family, must not pass on its other runs.
    completion_pairs = [
        PairedCounts(*(PassCount(side[key].trials, side[key].runs) for side in (baseline, candidate)))
        for key in common_keys
    ]
    if compute_regression_p_value(completion_pairs) <= alpha:
        result.reasons.append("more of the candidate's runs were cancelled, or have not ended")
    unpaired_failure_count = sum(
        stratum.runs - stratum.passes for key, stratum in candidate.items() if key not in paired_keys
    )
    if unpaired_failure_count > margin * sum(stratum.runs for stratum in candidate.values()):
        result.reasons.append(
            f"{unpaired_failure_count} of the candidate's runs did not pass, and have no counterpart"
        )
    result.verdict = "INCONCLUSIVE" if result.reasons else "PASS"
    return result


def _sum_pass_counts(strata: Collection[Stratum]) -> PassCount:
    return PassCount(sum(stratum.passes for stratum in strata), sum(stratum.trials for stratum in strata))


def _estimate_weighted_difference(pairs: Sequence[PairedCounts], alpha: float) -> Interval:
    """Combine the eval gate's interval for each stratum, with Mantel-Haenszel weights.

    Task families are fixed strata, not a random sample, so the variance between them is not included.
    """
    total_weight = sum(pair.weight for pair in pairs)
    weighted_intervals = [(pair.weight / total_weight, estimate_difference([pair], alpha)) for pair in pairs]
    mean = sum(weight * interval.estimate for weight, interval in weighted_intervals)
    half_width = math.hypot(
        *(
            weight * max(interval.estimate - interval.low, interval.high - interval.estimate)
            for weight, interval in weighted_intervals
        )
    )
    return Interval(mean, max(-1.0, mean - half_width), min(1.0, mean + half_width))
