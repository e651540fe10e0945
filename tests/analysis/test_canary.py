import random

from spanledger_analysis.canary import Stratum, evaluate_canary
from spanledger_analysis.reports import Selection

SELECTION = Selection("default", baseline="old", candidate="new")


def evaluate_strata(*strata):
    return evaluate_canary(
        [Stratum(version, "shop", *fields) for version, *fields in strata], SELECTION, 0.05, 0.05
    )


def test_canary_bounds_false_fail_and_false_pass_rates():
    rng = random.Random(1)

    def simulate_verdict(drop):
        return evaluate_strata(
            *(
                (
                    version,
                    family,
                    sum(rng.random() < rate - rate_drop for _ in range(run_count)),
                    run_count,
                    run_count,
                )
                for family, rate, candidate_run_count in (
                    ("easy", 0.97, 200),
                    ("hard", 0.8, 80),
                    ("rare", 0.9, 2),
                )
                for version, rate_drop, run_count in (
                    ("old", 0, 4 * candidate_run_count),
                    ("new", drop, candidate_run_count),
                )
            )
        ).verdict

    unchanged_verdicts, regressed_verdicts = (
        [simulate_verdict(drop) for _ in range(600)] for drop in (0, 0.05)
    )
    assert unchanged_verdicts.count("FAIL") <= 30 and unchanged_verdicts.count("PASS") >= 420
    assert regressed_verdicts.count("PASS") <= 30


def test_canary_does_not_pass_with_unfinished_or_unpaired_runs():
    baseline, candidate = ("old", "a", 500, 500, 500), ("new", "a", 500, 500, 500)
    assert evaluate_strata(baseline, candidate).verdict == "PASS"
    assert "have not ended" in evaluate_strata(baseline, ("new", "a", 400, 400, 500)).reasons[0]
    assert (
        "no counterpart" in evaluate_strata(baseline, candidate, ("new", "renamed", 0, 100, 100)).reasons[0]
    )
