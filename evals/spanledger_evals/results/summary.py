"""Aggregating trial results into the statistics of a run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from spanledger_analysis import statistics
from spanledger_analysis.statistics import PassCount
from spanledger_evals.results.model import CaseResult, Slice, Summary, TrialResult

MAX_K = 10


def summarize_cases(cases: Sequence[CaseResult]) -> Summary:
    counts = [case.pass_count for case in cases]
    trials = [trial for case in cases for trial in case.trials]
    scores = [trial.score for trial in trials]
    latencies = [trial.latency_ms for trial in trials if trial.latency_ms is not None]
    costs = [trial.cost_usd for trial in trials if trial.cost_usd is not None]
    k_values = range(1, min(MAX_K, *(count.trials for count in counts)) + 1)
    return Summary(
        cases=len(cases),
        trials=len(trials),
        statuses=dict(Counter(trial.status for trial in trials)),
        pass_rate=statistics.estimate_pass_rate(counts),
        pass_at_k=[statistics.estimate_pass_at_k(counts, k) or 0.0 for k in k_values],
        pass_hat_k=[statistics.estimate_pass_hat_k(counts, k) or 0.0 for k in k_values],
        score={"mean": fmean(scores), "min": min(scores), "max": max(scores)},
        latency_ms={
            f"p{percent}": statistics.compute_percentile(latencies, percent) for percent in (50, 95, 99)
        },
        cost_usd=sum(costs) if costs else None,
        priced_trials=len(costs),
        metrics=compute_metric_means(trials),
        slices=compute_slices(cases),
    )


def compute_metric_means(trials: Iterable[TrialResult]) -> dict[str, float]:
    """Return the mean of each metric, over the trials that report it."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for trial in trials:
        measurements = {"latency_ms": trial.latency_ms, "cost_usd": trial.cost_usd, "tokens": trial.tokens}
        for name, value in (measurements | trial.metrics).items():
            if value is not None:
                values[name].append(value)
    return {name: fmean(samples) for name, samples in values.items()}


def compute_slices(cases: Iterable[CaseResult]) -> dict[str, Slice]:
    """Return pass counts by category, priority, tag and check level."""
    groups: defaultdict[str, list[PassCount]] = defaultdict(list)
    for case in cases:
        for name in set(case.get_slice_names()):
            groups[name].append(case.pass_count)
        for level in {check.level for trial in case.trials for check in trial.checks}:
            passes = sum(
                not trial.reason and all(check.passed for check in trial.checks if check.level == level)
                for trial in case.trials
                if trial.status not in ("crash", "timeout")
            )
            groups[f"level:{level}"].append(PassCount(passes, len(case.trials)))
    return {
        name: Slice(
            len(counts),
            sum(count.trials for count in counts),
            sum(count.passes for count in counts),
            fmean(count.rate for count in counts),
        )
        for name, counts in sorted(groups.items())
    }
