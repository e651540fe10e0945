import random

import pytest

from spanledger_evals import Check
from spanledger_evals.cases.model import Gate
from spanledger_evals.results.gate import apply_gate
from spanledger_evals.results.model import TrialResult
from spanledger_evals.results.summary import summarize_cases
from tests.support.evals import make_report

SIMULATION_COUNT = 300


def simulate_failure_rate(drop):
    """Return the share of FAIL verdicts for 50 cases of 4 trials, when the pass rate falls by `drop`.

    Most cases are either easy or hard, as in real suites.
    """
    rng = random.Random(6)

    def simulate_report(pass_probabilities):
        return make_report(
            [sum(rng.random() < probability for _ in range(4)) for probability in pass_probabilities]
        )

    verdicts = []
    for _ in range(SIMULATION_COUNT):
        pass_probabilities = [rng.betavariate(0.5, 0.5) for _ in range(50)]
        scale = 1 - drop * len(pass_probabilities) / sum(pass_probabilities)
        verdicts.append(
            apply_gate(
                simulate_report([probability * scale for probability in pass_probabilities]),
                Gate(),
                simulate_report(pass_probabilities),
            ).verdict
        )
    return verdicts.count("FAIL") / SIMULATION_COUNT


def test_gate_false_failure_rate_is_within_alpha():
    assert simulate_failure_rate(0) <= 0.05


def test_gate_usually_detects_ten_point_drop():
    assert simulate_failure_rate(0.10) >= 0.70


@pytest.mark.parametrize(
    ("baseline", "candidate", "verdict", "exit_code"),
    [([4] * 50, [4] * 50, "PASS", 0), ([4] * 5, [4] * 5, "INCONCLUSIVE", 3), ([4] * 10, [3] * 10, "FAIL", 1)],
)
def test_gate_sets_verdict_and_exit_code(baseline, candidate, verdict, exit_code):
    report = apply_gate(make_report(candidate), Gate(), make_report(baseline))
    assert (report.verdict, report.exit_code) == (verdict, exit_code)


def test_on_inconclusive_changes_only_exit_code():
    report = apply_gate(make_report([4]), Gate(on_inconclusive="PASS"), make_report([4]))
    assert (report.verdict, report.exit_code) == ("INCONCLUSIVE", 0)


def test_min_pass_rate_defaults_to_one_without_baseline():
    assert apply_gate(make_report([4, 3]), Gate()).verdict == "FAIL"
    assert apply_gate(make_report([4, 3]), Gate(min_pass_rate=0.875)).verdict == "PASS"


def test_gate_fails_p0_case_that_also_failed_in_baseline():
    report = make_report([4] * 199 + [3], priority="P0")
    assert apply_gate(report, Gate(min_pass_rate=0), report).reasons[0].startswith("P0 cases pass")


def test_gate_lists_every_violated_rule():
    report = make_report([0, 4], category="ADVERSARIAL", priority="P0")
    report.cases[0].trials[0] = TrialResult(
        "fail", 0, checks=[Check("x", False, component="safety")], latency_ms=9
    )
    report.summary = summarize_cases(report.cases)
    assert len(apply_gate(report, Gate(min_adversarial_pass_rate=1, max_p95_ms=5)).reasons) == 5


def test_gate_requires_changed_and_added_cases_to_pass():
    candidate = make_report([4] * 60 + [0])
    candidate.cases[0].digest = "edited"
    report = apply_gate(candidate, Gate(), make_report([4] * 60))
    assert (report.comparison.changed, report.comparison.added) == (["c0"], ["c60"])
    assert report.verdict == "FAIL"
    assert "no baseline" in report.reasons[0]


def test_gate_is_inconclusive_without_paired_cases():
    candidate = make_report([4])
    candidate.cases[0].digest = "edited"
    assert apply_gate(candidate, Gate(), make_report([4] * 60)).verdict == "INCONCLUSIVE"


def make_error_report(case_count):
    report = make_report([0] * case_count)
    for trial in (trial for case in report.cases for trial in case.trials):
        trial.status = "error"
    report.summary = summarize_cases(report.cases)
    return report


def test_gate_is_inconclusive_with_error_trials():
    assert apply_gate(make_error_report(60), Gate(min_pass_rate=0)).verdict == "INCONCLUSIVE"
    assert apply_gate(make_report([0] * 60), Gate(), make_error_report(60)).verdict == "INCONCLUSIVE"


def test_gate_marks_case_as_suspect_until_confirmed():
    baseline, candidate = make_report([4] + [2] * 49), make_report([0] + [2] * 49)
    assert apply_gate(candidate, Gate(), baseline).comparison.suspects == ["c0"]
    candidate.cases[0].confirmation = [TrialResult("fail", 0)] * 20
    assert apply_gate(candidate, Gate(confirm_trials=20), baseline).reasons == ["single cases regressed: c0"]


def test_max_drop_fails_insignificant_drop():
    baseline, candidate = make_report([2] * 10), make_report([1] + [2] * 9)
    assert [apply_gate(candidate, Gate(max_drop=limit), baseline).verdict for limit in (None, 0.02)] == [
        "INCONCLUSIVE",
        "FAIL",
    ]
