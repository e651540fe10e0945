import itertools
import math
import random

import pytest

from spanledger_analysis import statistics
from spanledger_analysis.statistics import PairedCounts, PassCount


def test_pass_at_k_and_pass_hat_k_use_unbiased_estimators():
    counts = [PassCount(2, 4), PassCount(4, 4), PassCount(1, 1)]
    assert statistics.estimate_pass_hat_k(counts, 2) == pytest.approx((1 / 6 + 1) / 2)
    assert statistics.estimate_pass_at_k(counts, 2) == pytest.approx((5 / 6 + 1) / 2)
    assert statistics.estimate_pass_at_k(counts, 5) is None


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"), [(1, 12.706), (2, 4.303), (9, 2.262), (30, 2.042), (9999, 1.962)]
)
def test_t_quantile_matches_published_tables(degrees_of_freedom, expected):
    assert statistics.compute_t_quantile(0.975, degrees_of_freedom) == pytest.approx(expected, abs=0.001)


def test_estimate_proportion_returns_wilson_interval():
    interval = statistics.estimate_proportion(PassCount(8, 10))
    assert (interval.low, interval.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)


def test_pass_rate_interval_ignores_repeats_when_all_trials_pass():
    assert statistics.estimate_pass_rate([PassCount(50, 50)] * 10) == statistics.estimate_pass_rate(
        [PassCount(1, 1)] * 10
    )
    assert statistics.estimate_pass_rate([PassCount(50, 50)] * 10).low < 0.7


@pytest.mark.parametrize(("alpha", "beta", "cases"), [(0.5, 0.5, 20), (9, 0.3, 10), (2, 2, 50)])
def test_pass_rate_interval_has_nominal_coverage(alpha, beta, cases):
    rng = random.Random(1)
    samples = (
        [sample_pass_count(rng, rng.betavariate(alpha, beta), 4) for _ in range(cases)] for _ in range(300)
    )
    assert (
        sum(
            interval.low <= alpha / (alpha + beta) <= interval.high
            for interval in map(statistics.estimate_pass_rate, samples)
        )
        >= 0.93 * 300
    )


def sample_pass_count(rng, probability, trials):
    return PassCount(sum(rng.random() < probability for _ in range(trials)), trials)


def test_exact_p_value_matches_permutation_test():
    pairs = [
        PairedCounts(PassCount(3, 3), PassCount(1, 2)),
        PairedCounts(PassCount(1, 2), PassCount(0, 3)),
        PairedCounts(PassCount(2, 3), PassCount(2, 3)),
    ]
    candidate_passes_by_case = [
        [
            sum(index < baseline.passes + candidate.passes for index in candidate_indexes)
            for candidate_indexes in itertools.combinations(
                range(baseline.trials + candidate.trials), candidate.trials
            )
        ]
        for baseline, candidate in pairs
    ]
    sums = [sum(candidate_passes) for candidate_passes in itertools.product(*candidate_passes_by_case)]
    assert statistics.compute_exact_p_value(pairs) == pytest.approx(
        sum(total <= 3 for total in sums) / len(sums)
    )


def test_exact_p_value_matches_mcnemar_test_for_thousands_of_cases():
    worse, better = (
        PairedCounts(PassCount(1, 1), PassCount(0, 1)),
        PairedCounts(PassCount(0, 1), PassCount(1, 1)),
    )
    expected = sum(math.comb(2000, k) for k in range(951)) / 2**2000
    assert statistics.compute_exact_p_value([worse] * 1050 + [better] * 950) == pytest.approx(expected)
    assert statistics.compute_exact_p_value([worse] * 2000) < 1e-20
    assert statistics.compute_exact_p_value([better] * 2000) == pytest.approx(1)


@pytest.mark.parametrize(
    ("cases", "trials", "rate"), [(5, 4, 1), (50, 4, 1), (100, 1, 1), (20, 5, 0.6), (1, 80, 1)]
)
def test_difference_lower_bound_has_nominal_coverage(cases, trials, rate):
    rng = random.Random(2)
    samples = (
        [
            PairedCounts(sample_pass_count(rng, rate, trials), sample_pass_count(rng, rate - 0.05, trials))
            for _ in range(cases)
        ]
        for _ in range(300)
    )
    assert sum(statistics.estimate_difference(pairs, 0.05).low > -0.05 for pairs in samples) <= 0.05 * 300


def test_difference_interval_has_width_at_zero_variance():
    assert statistics.estimate_difference(
        [PairedCounts(PassCount(1, 1), PassCount(1, 1))] * 30, 0.05
    ).low == pytest.approx(-0.095, abs=0.001)


def test_kappa_holm_and_percentile_match_known_values():
    assert statistics.compute_cohens_kappa(
        [(1, 1)] * 20 + [(1, 0)] * 5 + [(0, 1)] * 10 + [(0, 0)] * 15
    ) == pytest.approx(0.4)
    assert statistics.compute_cohens_kappa([(1, 1)] * 5) is None
    assert statistics.apply_holm_correction([0.04, 0.01, 0.03, 0.005], 0.05) == [1, 3]
    assert [statistics.compute_percentile(range(1, 21), percent) for percent in (50, 95, 99)] == [10, 19, 20]
    assert statistics.compute_percentile([], 95) == 0


@pytest.mark.parametrize("passes", [(300, 275), (995, 980), (20, 8)])
def test_regression_p_value_approximates_exact_p_value(passes):
    pairs = [
        PairedCounts(*(PassCount(pass_count, 1000) for pass_count in passes)),
        PairedCounts(PassCount(5, 9), PassCount(4, 9)),
    ]
    assert statistics.compute_regression_p_value(pairs) == pytest.approx(
        statistics.compute_exact_p_value(pairs), rel=0.02
    )
