import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from spanledger_semconv import attributes as keys
from spanledger_semconv.digest import compute_arguments_digest
from spanledger_semconv.recorder import Decision, Recorder


@pytest.fixture
def recorder(sink):
    with Recorder() as recorder:
        yield recorder


@pytest.fixture
def get_sent_events(recorder, sink):
    def flush_and_get_events():
        assert recorder.flush()
        return sink.events

    return flush_and_get_events


def get_values(events, key):
    return [event.get(key) for event in events]


def test_run_records_linked_events_in_sequence(recorder, get_sent_events):
    arguments, expiry = {"name": "secret-argument"}, datetime(2030, 1, 1, tzinfo=UTC)
    with recorder.run("r1", actor="agent:a", policy_version="v1") as run:
        pending_decision = run.decision(
            "delete", arguments, "require_approval", policy="buckets", resource_version="etag"
        )
        approved_decision = run.approval(
            pending_decision, approver="reviewer@example.com", allow=True, standing=True, expires=expiry
        )
        with run.effect(
            "delete", arguments, decision=approved_decision, targets="s3://b", resource_version="etag"
        ) as effect:
            effect.state_after = "s2"
            time.sleep(0.01)
        run.checkpoint("s2")
        run.verification("tests", "s2", passed=False)
        run.delegation("reviewer", run_id="r2")
        run.commit("s2")
        run.outcome = "partial"
        run.attributes[keys.TASK_VALUE_USD] = 4.0

    events = get_sent_events()
    _, policy, approval, effect_event, checkpoint, verification, delegation, commit, end = events
    types = "run.start policy approval effect checkpoint verification delegation commit run.end"
    assert " ".join(get_values(events, keys.EVENT_TYPE)) == types
    assert get_values(events, keys.EVENT_SEQUENCE) == list(range(9))
    assert set(get_values(events, keys.RUN_ID)) == {"r1"}
    assert len(set(get_values(events, keys.EVENT_ID))) == 9
    binding_attributes = {
        keys.DECISION_ID: pending_decision.id,
        keys.ARGUMENTS_DIGEST: compute_arguments_digest(arguments),
        keys.ACTOR_ID: "agent:a",
        keys.RESOURCE_VERSION: "etag",
        keys.POLICY_VERSION: "v1",
    }
    assert all(binding_attributes.items() <= event.items() for event in (policy, approval, effect_event))
    assert approval[keys.APPROVAL_EXPIRES] == 1_893_456_000 * 10**9
    assert approval[keys.EVENT_DEPENDS_ON] == [policy[keys.EVENT_ID]]
    assert effect_event[keys.EVENT_DEPENDS_ON] == [approval[keys.EVENT_ID]]
    assert (effect_event[keys.EFFECT_TARGETS], effect_event[keys.STATE_AFTER]) == (["s3://b"], "s2")
    assert effect_event[keys.EVENT_DURATION] >= 10**7
    assert checkpoint["record"].time_unix_nano - effect_event["record"].time_unix_nano >= 10**7
    assert get_values([effect_event, verification, commit], keys.EVENT_STATUS) == ["ok", "error", "ok"]
    assert delegation[keys.DELEGATION_RUN_ID] == "r2"
    assert (end[keys.RUN_OUTCOME], end[keys.TASK_VALUE_USD]) == ("partial", 4.0)
    assert "secret-argument" not in str(events)


def test_effect_copies_only_ids_from_decision(recorder, get_sent_events):
    allowed = recorder.run("r", actor="a", policy_version="v1").decision(
        "t", {"n": 1}, "allow", resource_version="x"
    )
    deserialized_decision = Decision(**json.loads(json.dumps(asdict(allowed))))
    with recorder.run("r", actor="b", policy_version="v2").effect(
        "t", {"n": 2}, decision=deserialized_decision
    ):
        pass
    policy, effect = get_sent_events()
    assert policy[keys.DECISION_ID] == effect[keys.DECISION_ID]
    for key in (
        keys.ACTOR_ID,
        keys.POLICY_VERSION,
        keys.ARGUMENTS_DIGEST,
        keys.RESOURCE_VERSION,
        keys.EVENT_PRODUCER,
    ):
        assert policy[key] != effect.get(key)


@pytest.mark.parametrize(
    ("error", "status", "outcome"),
    [
        (KeyError("secret"), "error", "failure"),
        (TimeoutError("secret"), "unknown", "failure"),
        (KeyboardInterrupt(), "unknown", "cancelled"),
        (SystemExit(1), "error", "failure"),
        (SystemExit(0), "ok", "success"),
    ],
)
def test_exception_propagates_and_only_its_class_is_recorded(
    recorder, get_sent_events, error, status, outcome
):
    with pytest.raises(type(error)), recorder.run() as run, run.effect("t"):
        run.outcome = "success"
        raise error
    _, effect, end = get_sent_events()
    assert (effect[keys.EVENT_STATUS], end[keys.RUN_OUTCOME]) == (status, outcome)
    assert effect.get("error.type") == (None if status == "ok" else type(error).__name__)
    assert "secret" not in str(get_sent_events())


def test_nonzero_exit_code_fails_effect_and_normal_exit_records_no_outcome(recorder, get_sent_events):
    with recorder.run() as run, run.effect("shell") as effect:
        effect.exit_code = 2
    assert get_values(get_sent_events(), keys.EVENT_STATUS) == [None, "error", "ok"]
    assert get_values(get_sent_events(), keys.RUN_OUTCOME) == [None] * 3


def test_async_effects_overlap_and_cancelled_effect_is_unknown(recorder, get_sent_events):
    async def run_tool(run, tool, seconds):
        async with run.effect(tool):
            await asyncio.sleep(seconds)

    async def main():
        async with recorder.run() as run:
            slow = asyncio.create_task(run_tool(run, "slow", 60))
            await run_tool(run, "quick", 0.001)
            slow.cancel()
            await asyncio.wait([slow])

    asyncio.run(main())
    assert get_values(get_sent_events(), "gen_ai.tool.name") == [None, "quick", "slow", None]
    assert get_values(get_sent_events(), keys.EVENT_STATUS) == [None, "ok", "unknown", "ok"]
    assert get_values(get_sent_events(), keys.EVENT_SEQUENCE) == [0, 1, 2, 3]


def test_concurrent_events_get_consecutive_sequence_numbers(recorder, get_sent_events):
    run = recorder.run()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run.checkpoint, map(str, range(2500))))
    assert get_values(get_sent_events(), keys.EVENT_SEQUENCE) == list(range(2500))


def test_events_of_unsampled_trace_are_exported_with_trace_ids(recorder, get_sent_events, monkeypatch):
    provider = TracerProvider(sampler=ALWAYS_OFF, shutdown_on_exit=False)
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    with recorder.run() as run, provider.get_tracer("framework").start_as_current_span("tool") as span:
        assert not span.is_recording()
        run.commit("v")
    context = span.get_span_context()
    assert [int.from_bytes(event["record"].trace_id) for event in get_sent_events()] == [context.trace_id] * 3
    assert int.from_bytes(get_sent_events()[1]["record"].span_id) == context.span_id


def test_decision_is_truthy_only_when_allowed(recorder):
    run = recorder.run()
    pending_decision = run.decision("t", None, "require_approval")
    assert not pending_decision
    assert not run.approval(pending_decision, approver="p", allow=False)
    assert run.approval(pending_decision, approver="p", allow=True, expires=timedelta(minutes=1))


def test_run_rejects_invalid_input_without_sequence_gap(recorder, get_sent_events):
    run = recorder.run()
    pending_decision = run.decision("t", None, "require_approval")
    for invalid_call, message in [
        (lambda: run.decision("t", None, "allowed"), "not a valid DecisionOutcome"),
        (lambda: run.approval(pending_decision, approver="p", allow="no"), "True or False"),
        (lambda: run.approval(pending_decision, approver="", allow=True), "approver must not be empty"),
        (
            lambda: run.approval(
                pending_decision, approver="p", allow=True, expires=datetime.fromisoformat("2030-01-01")
            ),
            "time zone",
        ),
        (lambda: run.commit("v", attributes={"a": object()}), "object"),
        (lambda: setattr(run, "outcome", "done"), "not a valid RunOutcome"),
        (lambda: run.commit("v" * 2**20), "exceeds the limit of 1048576 bytes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            invalid_call()
    run.commit("v", targets=["caf\udce9.txt"])
    assert get_values(get_sent_events(), keys.EVENT_SEQUENCE) == [0, 1]
    assert get_sent_events()[1][keys.EFFECT_TARGETS] == ["caf?.txt"]
