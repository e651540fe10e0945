"""Significance tests of a service's recent runs against its baseline.

The tests are stratified by task family, so a change in the task mix is not a rise. Failures are correlated in
time, so the tests are corrected for the baseline's overdispersion between hours and between windows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import NormalDist
from typing import NamedTuple

from spanledger_analysis.statistics import PairedCounts, PassCount, compute_exact_p_value, compute_t_quantile

MIN_BASELINE_RUNS = 20
# Above this expected number of affected runs, the exact test is slow and the normal approximation accurate.
EXACT_TEST_MAX_EXPECTED_RUNS = 100
MIN_LOG_VARIANCE = 0.01  # or any change from a baseline of identical costs would be significant


class HourlyBucket(NamedTuple):
    """Totals of the runs of one task family in one hour."""

    family: str
    hours_ago: int
    run_count: int
    total: float  # the number of affected runs, or the total cost
    log_sum: float = 0.0  # sum of log(cost); only for the measure `cost`
    squared_log_sum: float = 0.0  # sum of log(cost) ** 2


class WindowComparison:
    """Compares the last `window_hours` with `baseline_hours`, over the task families that are in both."""

    def __init__(self, buckets: Sequence[HourlyBucket], window_hours: int, baseline_hours: range) -> None:
        window_totals = _sum_by_family(bucket for bucket in buckets if bucket.hours_ago < window_hours)
        self._baseline_buckets = [
            bucket
            for bucket in buckets
            if bucket.hours_ago in baseline_hours and bucket.family in window_totals
        ]
        self._baseline_totals = _sum_by_family(self._baseline_buckets)
        self._pairs = [
            (baseline, window_totals[family]) for family, baseline in self._baseline_totals.items()
        ]
        self._window_hours, self._baseline_start = window_hours, baseline_hours.start
        self.run_count = sum(window.run_count for _, window in self._pairs)
        self.baseline_run_count = sum(baseline.run_count for baseline, _ in self._pairs)
        self.observed_total = sum(window.total for _, window in self._pairs)
        self.expected_total = sum(
            window.run_count * baseline.total / baseline.run_count for baseline, window in self._pairs
        )

    @property
    def is_comparable(self) -> bool:
        return self.baseline_run_count >= MIN_BASELINE_RUNS

    def has_rate_increased(self, alpha: float) -> bool:
        """Return whether the rate of affected runs has increased at the significance level `alpha`.

        Uses an exact test on counts divided by the dispersion, or the normal approximation for large counts.
        """
        variances = {
            family: (rate := bucket.total / bucket.run_count) * (1 - rate)
            for family, bucket in self._baseline_totals.items()
        }
        dispersion = self._estimate_dispersion(_get_total, variances)
        if self.expected_total / dispersion > EXACT_TEST_MAX_EXPECTED_RUNS:
            return self._is_excess_significant(
                NormalDist().inv_cdf(1 - alpha), _get_total, variances, dispersion
            )

        def scale_counts(bucket: HourlyBucket, round_total: Callable[[float], int]) -> PassCount:
            effective_run_count = math.ceil(bucket.run_count / dispersion)
            return PassCount(
                effective_run_count - round_total(bucket.total / dispersion), effective_run_count
            )

        pairs = [
            PairedCounts(scale_counts(baseline, math.ceil), scale_counts(window, round))
            for baseline, window in self._pairs
        ]
        return compute_exact_p_value(pairs) < alpha

    def has_cost_increased(self, alpha: float) -> bool:
        """Return whether the cost per run has increased at the significance level `alpha`.

        Uses a t-test on log costs, which limits the influence of a single expensive run.
        """
        degrees_of_freedom = self.baseline_run_count - len(self._pairs)
        if degrees_of_freedom < 2:
            return False
        squared_deviations = {
            family: bucket.squared_log_sum - bucket.log_sum**2 / bucket.run_count
            for family, bucket in self._baseline_totals.items()
        }
        pooled_variance = max(sum(squared_deviations.values()) / degrees_of_freedom, MIN_LOG_VARIANCE)
        variances = {
            family: max(squared_deviations[family] / max(bucket.run_count - 1, 1), pooled_variance)
            for family, bucket in self._baseline_totals.items()
        }
        dispersion = self._estimate_dispersion(_get_log_sum, variances)
        return self._is_excess_significant(
            compute_t_quantile(1 - alpha, degrees_of_freedom), _get_log_sum, variances, dispersion
        )

    def _is_excess_significant(
        self,
        quantile: float,
        get_value: Callable[[HourlyBucket], float],
        variances: dict[str, float],
        dispersion: float,
    ) -> bool:
        """Return whether the window's total is more than `quantile` standard errors above its expectation."""
        excess = variance = 0.0
        for baseline, window in self._pairs:
            excess += get_value(window) - window.run_count * get_value(baseline) / baseline.run_count
            variance += (
                variances[window.family] * window.run_count * (1 + window.run_count / baseline.run_count)
            )
        return excess > quantile * math.sqrt(variance * dispersion)

    def _estimate_dispersion(
        self, get_value: Callable[[HourlyBucket], float], variances: dict[str, float]
    ) -> float:
        """Return the baseline's Pearson dispersion, which is at least 1.

        This is the ratio of its variance over time to the variance that independent runs would have.
        """
        dispersion = 1.0
        for block_hours in {1, self._window_hours}:
            excess: defaultdict[int, float] = defaultdict(float)
            variance: defaultdict[int, float] = defaultdict(float)
            for bucket in self._baseline_buckets:
                block = (bucket.hours_ago - self._baseline_start) // block_hours
                family_total = self._baseline_totals[bucket.family]
                excess[block] += (
                    get_value(bucket) - bucket.run_count * get_value(family_total) / family_total.run_count
                )
                variance[block] += bucket.run_count * variances[bucket.family]
            if (block_count := len(excess)) > 1 and (expected := sum(variance.values())):
                observed = sum(block_excess**2 for block_excess in excess.values())
                dispersion = max(dispersion, observed / expected * block_count / (block_count - 1))
        return dispersion


def _get_total(bucket: HourlyBucket) -> float:
    return bucket.total


def _get_log_sum(bucket: HourlyBucket) -> float:
    return bucket.log_sum


def _sum_by_family(buckets: Iterable[HourlyBucket]) -> dict[str, HourlyBucket]:
    totals: dict[str, HourlyBucket] = {}
    for bucket in buckets:
        if previous := totals.get(bucket.family):
            run_count, total = bucket.run_count + previous.run_count, bucket.total + previous.total
            bucket = HourlyBucket(
                bucket.family,
                0,
                run_count,
                total,
                bucket.log_sum + previous.log_sum,
                bucket.squared_log_sum + previous.squared_log_sum,
            )
        totals[bucket.family] = bucket
    return totals
