"""Confidence intervals and significance tests for the pass rates of nondeterministic agents.

Trials of one case are correlated, so the functions take one count per case, and weight cases equally.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

from msgspec import Struct

DEFAULT_CONFIDENCE = 0.95
DEFAULT_POWER = 0.8
_MAX_DEGREES_OF_FREEDOM = 1000  # above this, Student's t is constant to three digits
_NEGLIGIBLE_PROBABILITY = 1e-30
_MAX_EXACT_TEST_VARIANCE = 25  # above this, the exact test is slow and not needed

_compute_normal_quantile = NormalDist().inv_cdf


class PassCount(NamedTuple):
    passes: int
    trials: int

    @property
    def rate(self) -> float:
        return self.passes / self.trials

    @property
    def inverse(self) -> PassCount:
        """The count with passes and failures swapped."""
        return PassCount(self.trials - self.passes, self.trials)


class PairedCounts(NamedTuple):
    """The results of one case or stratum under both versions. Each side has at least one trial."""

    baseline: PassCount
    candidate: PassCount

    @property
    def weight(self) -> float:
        """The Mantel-Haenszel weight for a difference of rates."""
        return self.baseline.trials * self.candidate.trials / (self.baseline.trials + self.candidate.trials)


class Interval(Struct, frozen=True):
    """A point estimate and its confidence interval."""

    estimate: float
    low: float
    high: float


def estimate_pass_at_k(counts: Iterable[PassCount], k: int) -> float | None:
    """Return the probability that at least one of `k` trials passes.

    Averages over the cases with at least `k` trials, and returns None if there are none.
    """
    all_fail_probability = estimate_pass_hat_k((count.inverse for count in counts), k)
    return None if all_fail_probability is None else 1 - all_fail_probability


def estimate_pass_hat_k(counts: Iterable[PassCount], k: int) -> float | None:
    """Return the probability that all of `k` trials pass.

    Averages over the cases with at least `k` trials, and returns None if there are none.
    """
    probabilities = [math.comb(passes, k) / math.comb(trials, k) for passes, trials in counts if trials >= k]
    return fmean(probabilities) if probabilities else None


def estimate_proportion(count: PassCount, confidence: float = DEFAULT_CONFIDENCE) -> Interval:
    """Return the Wilson interval of `count`, whose trials must be independent."""
    return _compute_wilson_interval(count.rate, count.trials, _compute_normal_quantile((1 + confidence) / 2))


def estimate_pass_rate(counts: Sequence[PassCount], confidence: float = DEFAULT_CONFIDENCE) -> Interval:
    """Return the mean of the cases' pass rates, with a Wilson interval at the effective sample size."""
    rates = [count.rate for count in counts]
    rate, case_count = fmean(rates), len(counts)
    if case_count == 1:
        return estimate_proportion(counts[0], confidence)
    variance_of_mean = variance(rates) / case_count
    # Zero variance is no evidence that repeated trials are independent, so each case counts once.
    effective_size = rate * (1 - rate) / variance_of_mean if variance_of_mean else case_count
    sample_size = min(max(effective_size, case_count), sum(count.trials for count in counts))
    return _compute_wilson_interval(
        rate, sample_size, compute_t_quantile((1 + confidence) / 2, case_count - 1)
    )


def _compute_wilson_interval(rate: float, sample_size: float, quantile: float) -> Interval:
    shrinkage = quantile**2 / sample_size
    center = (rate + shrinkage / 2) / (1 + shrinkage)
    half_width = math.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
    return Interval(
        rate, 0.0 if rate == 0 else center - half_width, 1.0 if rate == 1 else center + half_width
    )


def compute_exact_p_value(pairs: Iterable[PairedCounts]) -> float:
    """Return the exact one-sided p-value for the candidate passing less often than the baseline.

    Given a case's total passes, the candidate's passes are hypergeometric under the null hypothesis. The
    distribution of their sum over cases is the convolution. With one trial per side this is McNemar's exact
    test, and with one case it is Fisher's.
    """
    probabilities, observed_index = [1.0], 0  # observed_index is that of the observed sum
    for baseline, candidate in pairs:
        total_passes = baseline.passes + candidate.passes
        min_passes, case_probabilities = _compute_hypergeometric_pmf(
            total_passes, baseline.trials, candidate.trials
        )
        observed_index += candidate.passes - min_passes
        if len(case_probabilities) == 1:
            continue
        convolution = [0.0] * (len(probabilities) + len(case_probabilities) - 1)
        for offset, case_probability in enumerate(case_probabilities):
            end = offset + len(probabilities)
            convolution[offset:end] = [
                accumulated + case_probability * probability
                for accumulated, probability in zip(convolution[offset:end], probabilities, strict=True)
            ]
        trimmed_count, probabilities = _trim_tails(convolution)
        observed_index -= trimmed_count
    return min(1.0, math.fsum(probabilities[: max(0, observed_index + 1)]))


def compute_regression_p_value(pairs: Sequence[PairedCounts]) -> float:
    """Like `compute_exact_p_value`, but uses the normal approximation for large samples."""
    excess = null_variance = 0.0
    for baseline, candidate in pairs:
        trials, passes = baseline.trials + candidate.trials, baseline.passes + candidate.passes
        excess += candidate.passes - candidate.trials * passes / trials
        null_variance += (
            baseline.trials * candidate.trials * passes * (trials - passes) / (trials**2 * (trials - 1))
        )
    if null_variance > _MAX_EXACT_TEST_VARIANCE:
        return NormalDist().cdf((excess + 0.5) / math.sqrt(null_variance))
    # The exact test's running time grows with the number of passes, so count failures if they are fewer.
    if 2 * sum(baseline.passes + candidate.passes for baseline, candidate in pairs) > sum(
        baseline.trials + candidate.trials for baseline, candidate in pairs
    ):
        pairs = [PairedCounts(candidate.inverse, baseline.inverse) for baseline, candidate in pairs]
    return compute_exact_p_value(pairs)


def _compute_hypergeometric_pmf(
    passes: int, baseline_trials: int, candidate_trials: int
) -> tuple[int, list[float]]:
    """Return the candidate's lowest non-negligible pass count, and the probabilities from that count up."""

    def compute_log_binomial(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    min_passes = max(0, passes - baseline_trials)
    log_total = compute_log_binomial(baseline_trials + candidate_trials, passes)
    trimmed_count, probabilities = _trim_tails(
        [
            math.exp(
                compute_log_binomial(candidate_trials, candidate_passes)
                + compute_log_binomial(baseline_trials, passes - candidate_passes)
                - log_total
            )
            for candidate_passes in range(min_passes, min(passes, candidate_trials) + 1)
        ]
    )
    return min_passes + trimmed_count, probabilities


def _trim_tails(probabilities: list[float]) -> tuple[int, list[float]]:
    """Remove negligible values from both ends. Return the number removed at the start, and the rest."""
    first_index = next(
        index for index, probability in enumerate(probabilities) if probability > _NEGLIGIBLE_PROBABILITY
    )
    while probabilities[-1] <= _NEGLIGIBLE_PROBABILITY:
        probabilities.pop()
    return first_index, probabilities[first_index:]


def estimate_difference(pairs: Sequence[PairedCounts], alpha: float) -> Interval:
    """Return the candidate's pass rate minus the baseline's. Each bound is one-sided, at about `alpha`."""
    mean = fmean(candidate.rate - baseline.rate for baseline, candidate in pairs)
    quantile = (
        compute_t_quantile(1 - alpha, len(pairs) - 1)
        if len(pairs) > 1
        else _compute_normal_quantile(1 - alpha)
    )
    # As in Wilson's interval, the half-width is at least the failure rate that the trials could have missed.
    undetected_rate = _estimate_undetected_rate(pairs, alpha)
    half_width = undetected_rate / 2 + math.hypot(
        quantile * _estimate_standard_error(pairs), undetected_rate / 2
    )
    return Interval(mean, max(-1.0, mean - half_width), min(1.0, mean + half_width))


def estimate_detectable_drop(
    pairs: Sequence[PairedCounts], alpha: float, power: float = DEFAULT_POWER
) -> float:
    """Return about the smallest drop that `compute_exact_p_value` detects at `alpha` with `power`."""
    sampling_drop = (
        _compute_normal_quantile(1 - alpha) + _compute_normal_quantile(power)
    ) * _estimate_standard_error(pairs)
    # Even with zero variance, the test needs n failures on one side, where 2 ** -n <= alpha.
    min_failures = math.ceil(-math.log2(alpha))
    failures = min_failures + _compute_normal_quantile(power) * math.sqrt(min_failures)
    return min(1.0, max(sampling_drop, failures / sum(pair.candidate.trials for pair in pairs)))


def _estimate_standard_error(pairs: Sequence[PairedCounts]) -> float:
    """Return the standard error of the mean difference, from the larger of two variances.

    These are the variance between cases and the binomial variance within them.
    """
    within_variance = 0.0
    for baseline, candidate in pairs:
        pooled_rate = (baseline.passes + candidate.passes) / (baseline.trials + candidate.trials)
        within_variance += pooled_rate * (1 - pooled_rate) * (1 / baseline.trials + 1 / candidate.trials)
    differences = [candidate.rate - baseline.rate for baseline, candidate in pairs]
    between_variance = variance(differences) if len(pairs) > 1 else 0.0
    return math.sqrt(max(between_variance, within_variance / len(pairs)) / len(pairs))


def _estimate_undetected_rate(pairs: Sequence[PairedCounts], alpha: float) -> float:
    """Return the highest failure rate at which no trial fails with a probability of at least `alpha`.

    Cases have equal weights, so unequal trial counts reduce the effective number of trials.
    """
    effective_trials = len(pairs) ** 2 / sum(
        1 / min(pair.baseline.trials, pair.candidate.trials) for pair in pairs
    )
    return 1 - math.pow(alpha, 1 / effective_trials)


def apply_holm_correction(p_values: Sequence[float], alpha: float) -> list[int]:
    """Return the indexes of the significant `p_values`, at a family-wise error rate of `alpha`."""
    significant_indexes = []
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > alpha / (len(p_values) - rank):
            break
        significant_indexes.append(index)
    return sorted(significant_indexes)


def compute_cohens_kappa(ratings: Sequence[tuple[Hashable, Hashable]]) -> float | None:
    """Return Cohen's kappa of two raters' `ratings`, or None if the expected agreement is 100%."""
    first_counts = Counter(first_label for first_label, _ in ratings)
    second_counts = Counter(second_label for _, second_label in ratings)
    expected_agreement = sum(count * second_counts[label] for label, count in first_counts.items())
    agreement_count = sum(first_label == second_label for first_label, second_label in ratings)
    rating_count = len(ratings)
    return (
        (agreement_count * rating_count - expected_agreement) / (rating_count**2 - expected_agreement)
        if expected_agreement < rating_count**2
        else None
    )


def compute_percentile(values: Iterable[float], percent: int) -> float:
    """Return the nearest-rank percentile of `values`, or 0 if there are none."""
    sorted_values = sorted(values)
    return sorted_values[max(0, math.ceil(percent * len(sorted_values) / 100) - 1)] if sorted_values else 0.0


@cache
def compute_t_quantile(probability: float, degrees_of_freedom: int) -> float:
    """Return the quantile of Student's t-distribution for a `probability` of at least 0.5."""
    degrees_of_freedom = min(degrees_of_freedom, _MAX_DEGREES_OF_FREEDOM)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (
            (angle, high)
            if _compute_central_t_probability(angle, degrees_of_freedom) < 2 * probability - 1
            else (low, angle)
        )
    return math.sqrt(degrees_of_freedom) * math.tan(low)


def _compute_central_t_probability(angle: float, degrees_of_freedom: int) -> float:
    """Return P(|t| < sqrt(degrees_of_freedom) * tan(angle)), by a finite series in cos(angle)."""
    cosine, parity = math.cos(angle), degrees_of_freedom % 2
    term, series = cosine if parity else 1.0, 0.0
    for power in range(parity, degrees_of_freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * series) * 2 / math.pi if parity else math.sin(angle) * series
