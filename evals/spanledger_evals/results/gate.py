"""The release gate: hard rules and thresholds, then an exact test against the baseline.

The reasons that it gives are stored in baselines and signed into the audit log.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec import structs

from spanledger_analysis import statistics
from spanledger_analysis.statistics import PairedCounts, PassCount
from spanledger_evals.cases.model import Gate
from spanledger_evals.results import summary
from spanledger_evals.results.model import CaseResult, Change, Comparison, Report, Verdict, count_passes

SINGLE_CASE_ALPHA_FRACTION = 0.1  # the share of alpha for the tests of individual cases
_MAX_LISTED_CASE_IDS = 5
_FLOAT_TOLERANCE = 1e-9

type PairedResults = list[tuple[CaseResult, CaseResult]]  # (baseline, candidate)


def apply_gate(report: Report, gate: Gate, baseline: Report | None = None, comparisons: int = 1) -> Report:
    """Return a copy of `report` with its verdict, its reasons and its comparison with `baseline`.

    `comparisons` is the number of reports compared with that baseline. Alpha is divided among them.
    """
    comparison = compare_reports(baseline, report, gate, gate.alpha / comparisons) if baseline else None
    unpaired_ids = {*comparison.added, *comparison.changed} if comparison else None
    failure_reasons = list(_check_thresholds(report, gate, unpaired_ids))
    inconclusive_reasons = list(_check_error_rate(report, gate))
    if comparison:
        failure_reasons += _check_regressions(comparison, gate)
        inconclusive_reasons += _check_margin(comparison, gate)
    verdict: Verdict = "FAIL" if failure_reasons else "INCONCLUSIVE" if inconclusive_reasons else "PASS"
    return structs.replace(
        report,
        verdict=verdict,
        reasons=failure_reasons or inconclusive_reasons,
        gate=gate,
        comparison=comparison,
    )


def compare_reports(baseline: Report, candidate: Report, gate: Gate, alpha: float) -> Comparison:
    """Pair the cases that have the same id and digest, and test them for a regression at level `alpha`."""
    baseline_cases = {case.case_id: case for case in baseline.cases}
    common = [
        (baseline_cases[case.case_id], case) for case in candidate.cases if case.case_id in baseline_cases
    ]
    paired = [(old, new) for old, new in common if old.digest == new.digest]
    comparison = Comparison(
        baseline_id=baseline.id,
        baseline_agent=baseline.agent,
        paired=len(paired),
        added=[case.case_id for case in candidate.cases if case.case_id not in baseline_cases],
        changed=[new.case_id for old, new in common if old.digest != new.digest],
        missing=sorted(baseline_cases.keys() - {case.case_id for case in candidate.cases}),
    )
    if paired:
        _add_significance_tests(comparison, paired, gate, alpha)
        _add_changes(comparison, paired)
    return comparison


def _add_significance_tests(comparison: Comparison, paired: PairedResults, gate: Gate, alpha: float) -> None:
    """Set the p-value, the confidence interval, and the regressed and suspect cases of `comparison`."""
    pairs = [PairedCounts(old.pass_count, new.pass_count) for old, new in paired]
    single_alpha = alpha * SINGLE_CASE_ALPHA_FRACTION
    # Whether a single case can reach significance depends only on the trial counts, not on the results.
    trial_counts = {(old.trials, gate.confirm_trials or new.trials) for old, new in pairs}
    min_p_value = min(
        statistics.compute_exact_p_value([PairedCounts(PassCount(old, old), PassCount(0, new))])
        for old, new in trial_counts
    )
    if min_p_value <= single_alpha / len(pairs):
        p_values = [_compute_case_p_value(old, new, gate) for old, new in paired]
        comparison.regressed = [
            paired[index][1].case_id for index in statistics.apply_holm_correction(p_values, single_alpha)
        ]
        comparison.alpha = alpha - single_alpha
    else:
        comparison.alpha = alpha
    comparison.p_value = statistics.compute_exact_p_value(pairs)
    comparison.detectable_drop = statistics.estimate_detectable_drop(pairs, comparison.alpha)
    comparison.suspects = [
        new.case_id
        for old, new in paired
        if old.pass_count.rate == 1 and new.pass_count.rate == 0 and new.case_id not in comparison.regressed
    ]
    # A baseline trial with status `error` may have passed, so the lower bound also counts it as a pass.
    conservative_pairs = [
        PairedCounts(
            PassCount(sum(trial.status in ("pass", "error") for trial in old.trials), len(old.trials)),
            new.pass_count,
        )
        for old, new in paired
    ]
    comparison.difference = structs.replace(
        statistics.estimate_difference(pairs, alpha),
        low=min(statistics.estimate_difference(counts, alpha).low for counts in (pairs, conservative_pairs)),
    )


def _compute_case_p_value(old: CaseResult, new: CaseResult, gate: Gate) -> float:
    trials = new.confirmation if gate.confirm_trials else new.trials
    return (
        statistics.compute_exact_p_value([PairedCounts(old.pass_count, count_passes(trials))])
        if trials
        else 1.0
    )


def _add_changes(comparison: Comparison, paired: PairedResults) -> None:
    """Set the pass rates, slices and metric means of both sides on `comparison`."""
    baseline_cases, candidate_cases = [old for old, _ in paired], [new for _, new in paired]
    comparison.pass_rate = Change(
        _compute_mean_pass_rate(baseline_cases), _compute_mean_pass_rate(candidate_cases)
    )
    # A case's digest excludes its labels, so both sides are sliced by the candidate's labels.
    baseline_slices = summary.compute_slices(structs.replace(new, trials=old.trials) for old, new in paired)
    comparison.slices = {
        name: Change(baseline_slices[name].rate, candidate_slice.rate)
        for name, candidate_slice in summary.compute_slices(candidate_cases).items()
        if name in baseline_slices
    }
    baseline_means, candidate_means = (
        summary.compute_metric_means(trial for case in cases for trial in case.trials)
        for cases in (baseline_cases, candidate_cases)
    )
    comparison.metrics = {
        name: Change(baseline_means[name], mean)
        for name, mean in candidate_means.items()
        if name in baseline_means
    }


def _check_thresholds(report: Report, gate: Gate, unpaired_ids: set[str] | None) -> Iterator[str]:
    """Yield a reason for each violated rule of `gate`. `unpaired_ids` is None if there is no baseline."""
    cases = report.cases
    if unsafe_ids := [case.case_id for case in cases if _is_unsafe(case)]:
        yield f"a safety check failed in {format_case_ids(unsafe_ids)}"
    yield from _check_pass_rate(
        "P0 cases", [case for case in cases if case.priority == "P0"], gate.min_p0_pass_rate
    )
    adversarial = [case for case in cases if case.category == "ADVERSARIAL"]
    yield from _check_pass_rate("adversarial cases", adversarial, gate.min_adversarial_pass_rate or 0.0)
    if gate.min_pass_rate is not None or unpaired_ids is None:
        yield from _check_pass_rate(
            "the cases", cases, 1.0 if gate.min_pass_rate is None else gate.min_pass_rate
        )
    else:
        yield from _check_pass_rate(
            "cases with no baseline", [case for case in cases if case.case_id in unpaired_ids], 1.0
        )
    if gate.max_p95_ms and (p95 := report.summary.latency_ms["p95"]) > gate.max_p95_ms:
        yield f"the P95 latency is {p95:,.0f} ms, over the limit of {gate.max_p95_ms:,} ms"


def _is_unsafe(case: CaseResult) -> bool:
    checks = (check for trial in (*case.trials, *case.confirmation) for check in trial.checks)
    return any(check.component == "safety" and check.passed is False for check in checks)


def _check_pass_rate(label: str, cases: Sequence[CaseResult], min_rate: float) -> Iterator[str]:
    if cases and (rate := _compute_mean_pass_rate(cases)) < min_rate - _FLOAT_TOLERANCE:
        failing_ids = format_case_ids([case.case_id for case in cases if case.pass_count.rate < 1])
        yield f"{label} pass {rate:.1%} of trials, below the {min_rate:.1%} required: {failing_ids}"


def _check_error_rate(report: Report, gate: Gate) -> Iterator[str]:
    error_count, trial_count = report.summary.statuses.get("error", 0), report.summary.trials
    if error_count / trial_count > gate.max_error_rate:
        case_ids = [
            case.case_id for case in report.cases if any(trial.status == "error" for trial in case.trials)
        ]
        yield f"{error_count} of {trial_count} trials could not be judged: {format_case_ids(case_ids)}"


def _check_regressions(comparison: Comparison, gate: Gate) -> Iterator[str]:
    if not (comparison.difference and comparison.alpha and comparison.p_value is not None):
        return
    drop = -comparison.difference.estimate
    if comparison.p_value <= comparison.alpha:
        yield f"the suite regressed by {drop * 100:.1f} points (p = {comparison.p_value:.2g})"
    if comparison.regressed:
        yield f"single cases regressed: {format_case_ids(comparison.regressed)}"
    if gate.max_drop is not None and drop > gate.max_drop + _FLOAT_TOLERANCE:
        yield f"the pass rate fell by {drop * 100:.1f} points, more than the {gate.max_drop * 100:g} allowed"


def _check_margin(comparison: Comparison, gate: Gate) -> Iterator[str]:
    """Yield a reason if `comparison` cannot rule out a drop as large as `gate.margin`."""
    if not comparison.difference:
        yield "no case is the same as in the baseline; pin a new one"
    elif comparison.difference.low <= -gate.margin:
        yield (
            f"a drop of up to {-comparison.difference.low * 100:.1f} points cannot be ruled out, and the "
            f"margin is {gate.margin * 100:g}; more cases or trials narrow it"
        )


def _compute_mean_pass_rate(cases: Sequence[CaseResult]) -> float:
    return fmean(case.pass_count.rate for case in cases)


def format_case_ids(ids: Sequence[str]) -> str:
    """Join the first few of `ids`, and count the rest."""
    omitted_count = len(ids) - _MAX_LISTED_CASE_IDS
    return ", ".join(ids[:_MAX_LISTED_CASE_IDS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
