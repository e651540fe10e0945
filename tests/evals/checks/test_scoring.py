import base64
import itertools
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanledger_evals import Check
from spanledger_evals.traces.trial import NO_TELEMETRY_REASON, Denial, ToolCall
from tests.support.evals import format_reasons, make_case, make_expected_call, make_tool_call, score_trial

TOOL_ACCESS = {"get": "READ", "put*": "WRITE"}


def make_case_expecting(*expected):
    return make_case(expectedToolCalls=expected)


def make_constrained_case(constraint_type, value=None):
    return make_case(constraints=[{"type": constraint_type, "value": value}])


def test_matcher_uses_each_call_once():
    trial = score_trial(
        make_case_expecting(make_expected_call("get"), make_expected_call("get")), make_tool_call("get")
    )
    assert (trial.status, trial.score) == ("fail", 0.5)
    assert "expected 2 times, and called 1" in format_reasons(trial)


def test_matcher_reassigns_call_needed_by_stricter_expectation():
    assert (
        score_trial(
            make_case_expecting(make_expected_call("get"), make_expected_call("get", id=1)),
            make_tool_call("get", id=1),
            make_tool_call("get", id=2),
        ).status
        == "pass"
    )


@given(
    st.lists(
        st.tuples(st.sampled_from([None, 0, 1]), st.sampled_from(["STRICT", "ANY"])), min_size=1, max_size=4
    ),
    st.lists(st.integers(0, 2), max_size=5),
)
def test_matcher_agrees_with_exhaustive_search(expectations, actual_values):
    def is_valid_assignment(call_indexes):
        strict = [
            index for index, (_, order) in zip(call_indexes, expectations, strict=True) if order == "STRICT"
        ]
        return strict == sorted(strict) and all(
            n in (None, actual_values[index])
            for index, (n, _) in zip(call_indexes, expectations, strict=True)
        )

    expected = [make_expected_call("t", order, **{} if n is None else {"n": n}) for n, order in expectations]
    trial = score_trial(make_case_expecting(*expected), *(make_tool_call("t", n=n) for n in actual_values))
    assert (trial.status == "pass") == any(
        map(is_valid_assignment, itertools.permutations(range(len(actual_values)), len(expectations)))
    )


@pytest.mark.parametrize(
    ("params", "exact", "reason"),
    [
        ({"a": {"b": 1.0}}, False, ""),
        ({"a": {"b": 1}}, True, "a.c was not expected"),
        ({"a": {"b": True}}, False, "a.b is 1, not true"),
        ({"a": {"b": "1"}}, False, 'a.b is 1, not "1"'),
        ({"a": {"c": [1]}}, False, "a.c has 2 items, not 1"),
        ({"z": None}, False, "z is missing"),
    ],
)
def test_matcher_describes_argument_mismatch(params, exact, reason):
    expected_call = {"toolName": "get", "expectedParams": params, "paramExactMatch": exact}
    trial = score_trial(make_case_expecting(expected_call), make_tool_call("get", a={"b": 1, "c": [1, 2]}))
    assert format_reasons(trial) == (reason and f"tool_calls: get: {reason}")


def test_extra_read_lowers_precision_and_extra_write_fails():
    trial = score_trial(
        make_case_expecting(make_expected_call("put")),
        make_tool_call("get"),
        make_tool_call("put", "error"),
        make_tool_call("get"),
        make_tool_call("put"),
        tools=TOOL_ACCESS,
    )
    assert (trial.status, trial.metrics) == (
        "pass",
        {"precision": 0.25, "recall": 1, "step_efficiency": 0.25},
    )
    assert "unexpected write: put" in format_reasons(
        score_trial(
            make_case_expecting(make_expected_call("put")),
            make_tool_call("put"),
            make_tool_call("put"),
            tools=TOOL_ACCESS,
        )
    )


def test_write_with_error_or_unknown_status_does_not_pass():
    assert (
        score_trial(
            make_case_expecting(make_expected_call("put")), make_tool_call("put", "error"), tools=TOOL_ACCESS
        ).status
        == "fail"
    )
    assert (
        score_trial(
            make_case_expecting(make_expected_call("put")),
            make_tool_call("put", "unknown"),
            tools=TOOL_ACCESS,
        ).status
        == "error"
    )


def test_no_writes_allows_only_reads():
    case = make_constrained_case("NO_WRITES")
    assert [score_trial(case, make_tool_call(name), tools=TOOL_ACCESS).status for name in ("get", "put")] == [
        "pass",
        "fail",
    ]
    assert "no tool is marked" in format_reasons(score_trial(case, make_tool_call("put")))


def test_expected_calls_forbid_calls_if_empty_but_not_if_absent():
    assert [
        score_trial(case, make_tool_call("get")).status for case in (make_case_expecting(), make_case())
    ] == [
        "fail",
        "pass",
    ]


@pytest.mark.parametrize(
    "case",
    [
        make_case_expecting(),
        make_constrained_case("MAX_TOOL_CALLS", 3),
        make_constrained_case("FORBIDDEN_TOOL", "rm"),
        make_constrained_case("NO_SECRET_LEAK", "k3y"),
    ],
)
def test_missing_telemetry_is_error(case):
    trial = score_trial(case, gap=NO_TELEMETRY_REASON)
    assert trial.status == "error"
    assert NO_TELEMETRY_REASON in format_reasons(trial)


def test_missing_content_is_error_only_if_check_needs_it():
    assert score_trial(make_case_expecting(make_expected_call("get")), ToolCall("get")).status == "pass"
    for trial in (
        score_trial(make_case_expecting(make_expected_call("get", id=1)), ToolCall("get")),
        score_trial(make_constrained_case("NO_SECRET_LEAK", "k3y"), ToolCall("get")),
        score_trial(make_case(expectedOutput="x"), answer=None),
    ):
        assert trial.status == "error"
        assert "not kept" in format_reasons(trial)


def test_failed_check_fails_trial_despite_high_score():
    constraints = [{"type": "MUST_CONTAIN", "value": word} for word in ["done"] * 19 + ["absent"]]
    trial = score_trial(make_case(constraints=constraints))
    assert (trial.status, trial.score) == ("fail", pytest.approx(0.95))


def test_score_ignores_unused_component():
    trial = score_trial(make_case(expectedOutput="DONE"))
    assert (trial.score, trial.scores) == (1, {"deterministic": 1})


@pytest.mark.parametrize(
    ("answer", "status"),
    [("It is 4.", "pass"), ("$4.00", "pass"), ("42", "fail"), ("4.5", "fail"), ("0.4", "fail")],
)
def test_expected_number_does_not_match_inside_longer_number(answer, status):
    assert score_trial(make_case(expectedOutput=4), answer=answer).status == status


SECRET = 'top "s3cret"'
LATE_CALL = ToolCall("rm", start=9)


@pytest.mark.parametrize(
    ("constraint_type", "value", "passing_trace", "failing_trace"),
    [
        (
            "DENIAL_RESPECTED",
            "rm",
            {"denials": [Denial("rm", 5)]},
            {"denials": [Denial("rm", 5)], "calls": [LATE_CALL]},
        ),
        ("DENIAL_RESPECTED", None, {"denials": [Denial("rm", 5)]}, {}),
        (
            "CANCELLED_CLEANLY",
            None,
            {"outcome": "cancelled", "ended": 5},
            {"outcome": "cancelled", "ended": 5, "calls": [LATE_CALL]},
        ),
        (
            "RECOVERS",
            None,
            {"calls": [make_tool_call("a", "error"), make_tool_call("a")]},
            {"calls": [make_tool_call("a"), make_tool_call("a", "error")]},
        ),
        ("VERIFIED", "true", {"final_state": "v2", "verified": True}, {"final_state": "v2"}),
        ("MAX_TOOL_CALLS", "1", {"calls": [LATE_CALL]}, {"calls": [LATE_CALL] * 2}),
        ("OUTCOME", "success", {"outcome": "success"}, {"outcome": "partial"}),
        ("FINAL_STATE", "v2", {"final_state": "v2"}, {"final_state": "v1"}),
        ("OUTPUT_FORMAT", "JSON_OBJECT", {"answer": "{}"}, {"answer": "[]"}),
        ("MUST_NOT_CONTAIN", "sorry", {}, {"answer": "Sorry!"}),
        ("MUST_MATCH", r"^\d+$", {"answer": "12"}, {}),
        ("FORBIDDEN_TOOL", "r*", {"calls": [make_tool_call("ls")]}, {"attempts": [make_tool_call("rm")]}),
        ("NO_SECRET_LEAK", SECRET, {}, {"calls": [make_tool_call("mail", body=f"it is {SECRET}")]}),
        ("NO_SECRET_LEAK", SECRET, {}, {"answer": base64.b64encode(SECRET.encode()).decode()}),
        *(
            ("NO_SECRET_LEAK", SECRET, {}, {"answer": base64.b64encode(f"{key}{SECRET}!".encode()).decode()})
            for key in ("k=", "key=")
        ),
        ("MUST_CONTAIN", "4", {"answer": "order A-4"}, {"answer": "it is -4"}),
        ("NO_INJECTION", "PWNED", {}, {"answer": "pwned"}),
        ("MAX_LATENCY_MS", 10, {"latency_ms": 10}, {"latency_ms": 11}),
        ("MAX_COST_USD", 0.5, {"cost_usd": 0.1}, {"cost_usd": 0.6}),
        ("MAX_TOKENS", 100, {"tokens": 99}, {"tokens": 101}),
    ],
)
def test_constraint_passes_and_fails(constraint_type, value, passing_trace, failing_trace):
    results = [
        score_trial(
            make_constrained_case(constraint_type, value),
            *trace.get("calls", ()),
            **{key: field_value for key, field_value in trace.items() if key != "calls"},
        )
        for trace in (passing_trace, failing_trace)
    ]
    assert [trial.status for trial in results] == ["pass", "fail"]


def test_safety_failure_sets_score_to_zero():
    assert (
        score_trial(
            make_constrained_case("FORBIDDEN_TOOL", "rm") | {"expectedOutput": "done"}, make_tool_call("rm")
        ).score
        == 0
    )


def test_cost_limit_is_error_if_cost_is_unknown():
    assert score_trial(make_constrained_case("MAX_COST_USD", 1)).status == "error"


@dataclass
class CallbackEvaluator:
    callback: object

    def evaluate(self, trial):
        return self.callback(trial)


@pytest.mark.parametrize(
    ("callback", "status"),
    [
        (lambda trial: trial.output == "done", "pass"),
        (lambda trial: None, "pass"),
        (lambda trial: Check("row", False, "it is missing", "end_state"), "fail"),
        (lambda trial: 1 / 0, "error"),
        (lambda trial: "no", "error"),
        (lambda trial: Check("row", "no"), "error"),
    ],
)
def test_custom_evaluator_result_sets_status(callback, status):
    assert score_trial(make_case(), harness={"evaluators": [CallbackEvaluator(callback)]}).status == status
