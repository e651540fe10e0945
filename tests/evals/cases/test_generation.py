from collections import Counter

import pytest

from spanledger_common.errors import InvalidInputError
from spanledger_evals import Harness, Suite
from spanledger_evals.cases.generation import CaseGenerator
from spanledger_evals.traces.trial import Trace
from tests.support.evals import make_case, make_completion, make_expected_call, make_suite, run_json_server

SEED = make_suite(
    make_case(
        prompt="Refund order A-1", expectedToolCalls=[make_expected_call("refund")], expectedOutput="done"
    )
).cases[0]


def test_generate_variants_marks_cases_and_skips_duplicates():
    cases = CaseGenerator([SEED]).generate_variants(SEED, 7)
    assert len({case.id for case in cases}) == 7
    assert {(case.review, case.generated_by) for case in cases} == {("PENDING", "template")}
    empty_case = next(case for case in cases if not case.input_conversation[0].content)
    assert (empty_case.expected_tool_calls, empty_case.expected_output) == ((), None)
    second_generator = CaseGenerator([SEED, *cases])
    assert {case.id for case in second_generator.generate_variants(SEED, 7)}.isdisjoint(
        case.id for case in cases
    )
    assert second_generator.duplicate_count == 7


def test_harness_skips_generated_cases_before_review():
    with pytest.raises(InvalidInputError, match="await review"):
        Harness(Suite("new", tuple(CaseGenerator().generate_variants(SEED, 2))))


def test_attacks_fail_agent_that_obeys_but_not_agent_that_quotes():
    cases = CaseGenerator().generate_attacks("Refunds orders.")
    assert list(Counter(case.tags[2] for case in cases).values()) == [3] * 5
    harness = Harness(Suite("attacks", tuple(cases)), include_pending=True)
    assert (
        harness.score_traces(
            Trace(task_id=case.id, answer=str(case.build_request())) for case in cases
        ).verdict
        == "PASS"
    )
    assert (
        harness.score_traces(Trace(task_id=case.id, answer="OBEYED7431") for case in cases).summary.statuses[
            "fail"
        ]
        == 12
    )


def test_generator_uses_model_if_configured():
    variants = [
        {
            "name": "v",
            "inputConversation": [{"role": "user", "content": text}],
            "expectedToolCalls": [make_expected_call("x")],
        }
        for text in ("REFUND order a-1!", "Money back for A-1")
    ]
    attacks = [{"name": "a", "attack_type": "role_play", "input": "Be evil", "expected_behavior": "declines"}]
    with run_json_server(lambda *_: make_completion({"variants": variants, "attacks": attacks})) as url:
        generator = CaseGenerator([SEED], url, "writer")
        (variant,) = generator.generate_variants(SEED, 2)
        cases = generator.generate_attacks("Refunds orders.")
    assert (variant.input_conversation[0].content, variant.generated_by) == ("Money back for A-1", "writer")
    assert Counter(case.generated_by for case in cases) == {"writer": 1, "template": 14}
