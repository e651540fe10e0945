import math
from random import Random

import pytest

from spanledger_analysis.alerts.rises import build_window_comparisons, has_risen
from spanledger_analysis.alerts.rules import AlertSettings
from spanledger_analysis.alerts.significance import HourlyBucket

RULES = AlertSettings().get_enabled_rules()
ERROR_RULE, COST_RULE = RULES["unknown-tool-errors"], RULES["cost"]
HOURS = 8 * 24


def generate_error_buckets(random, get_run_count, get_error_rate, family="", hours=HOURS):
    """`get_run_count` and `get_error_rate` take a bucket's age in hours."""
    buckets = []
    for hour in range(hours):
        run_count, error_rate = get_run_count(hour), get_error_rate(hour)
        if run_count:
            error_count = sum(random.random() < error_rate for _ in range(run_count))
            buckets.append(HourlyBucket(family, hour, run_count, error_count))
    return buckets


def generate_cost_buckets(random, get_run_count, get_median_cost, family="", sigma=1.0):
    buckets = []
    for hour in range(HOURS):
        log_median = math.log(get_median_cost(hour))
        if log_costs := [random.gauss(log_median, sigma) for _ in range(get_run_count(hour))]:
            buckets.append(
                HourlyBucket(
                    family,
                    hour,
                    len(log_costs),
                    sum(map(math.exp, log_costs)),
                    sum(log_costs),
                    sum(log_cost * log_cost for log_cost in log_costs),
                )
            )
    return buckets


def is_breached(rule, buckets, firing_hours=None):
    comparisons = build_window_comparisons(rule, buckets, firing_hours).values()
    return any(has_risen(rule, comparison, firing_hours is not None) for comparison in comparisons)


STATIONARY_TRAFFIC = {
    "low volume": lambda random: (
        ERROR_RULE,
        generate_error_buckets(random, lambda _: random.random() < 0.3, lambda _: 0.2),
    ),
    "noisy": lambda random: (
        ERROR_RULE,
        generate_error_buckets(random, lambda _: random.randrange(12), lambda _: 0.3),
    ),
    "bursty": lambda random: (
        ERROR_RULE,
        generate_error_buckets(random, lambda _: 30, lambda _: 0.5 if random.random() < 0.15 else 0.02),
    ),
    "heavy-tailed cost": lambda random: (
        COST_RULE,
        generate_cost_buckets(random, lambda _: random.randrange(8), lambda _: 0.1, sigma=2),
    ),
    "volatile cost": lambda random: (
        COST_RULE,
        generate_cost_buckets(random, lambda _: 20, lambda _: random.lognormvariate(-2, 0.5)),
    ),
}


@pytest.mark.parametrize("traffic", STATIONARY_TRAFFIC)
def test_rise_rule_ignores_stationary_traffic(traffic):
    assert not [seed for seed in range(50) if is_breached(*STATIONARY_TRAFFIC[traffic](Random(seed)))]


def test_rise_rule_ignores_change_in_task_mix():
    random, get_hard_run_count = Random(0), lambda hour: 30 if hour < 24 else 2
    assert not is_breached(
        ERROR_RULE,
        generate_error_buckets(random, get_hard_run_count, lambda _: 0.4, "hard")
        + generate_error_buckets(random, lambda _: 30, lambda _: 0.01),
    )
    assert not is_breached(
        COST_RULE,
        generate_cost_buckets(random, get_hard_run_count, lambda _: 2, "hard")
        + generate_cost_buckets(random, lambda _: 30, lambda _: 0.1),
    )


def test_rise_rule_requires_min_runs_and_baseline():
    assert not is_breached(ERROR_RULE, [HourlyBucket("", 0, 4, 4), HourlyBucket("", 50, 5000, 0)])
    assert not is_breached(ERROR_RULE, [HourlyBucket("", 0, 500, 500), HourlyBucket("", 50, 10, 0)])
    assert is_breached(ERROR_RULE, [HourlyBucket("", 0, 5, 5), HourlyBucket("", 50, 5000, 0)])


@pytest.mark.parametrize("seed", range(10))
def test_rise_rule_fires_in_short_window_at_high_volume_and_long_window_at_low_volume(seed):
    random = Random(seed)
    assert is_breached(
        ERROR_RULE, generate_error_buckets(random, lambda _: 100, lambda hour: 0.25 if hour < 1 else 0.02)
    )
    assert is_breached(
        ERROR_RULE, generate_error_buckets(random, lambda _: 3, lambda hour: 0.35 if hour < 24 else 0.02)
    )
    assert is_breached(
        COST_RULE, generate_cost_buckets(random, lambda _: 5, lambda hour: 0.25 if hour < 24 else 0.1)
    )


def test_rise_rule_fires_with_millions_of_runs():
    buckets = [
        HourlyBucket(str(family), hour, 10_000, 900 if hour < 1 else 300)
        for family in range(5)
        for hour in range(HOURS)
    ]
    assert is_breached(ERROR_RULE, buckets)


def test_rise_rule_keeps_baseline_fixed_while_firing():
    buckets = generate_error_buckets(
        Random(0), lambda _: 10, lambda hour: 0.3 if hour < 150 else 0.02, hours=2 * HOURS
    )
    assert not is_breached(ERROR_RULE, buckets)
    assert is_breached(ERROR_RULE, buckets, firing_hours=148)
    assert not is_breached(
        ERROR_RULE,
        [bucket._replace(total=0) if bucket.hours_ago < 24 else bucket for bucket in buckets],
        firing_hours=148,
    )
