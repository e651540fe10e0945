import random
import re
import tomllib
from pathlib import Path

import msgspec
import pytest

from spanledger_collector.dialects import (
    PROMOTED_KEYS,
    DialectSettings,
    EventMapping,
    TelemetryReader,
    ToolTargets,
)
from spanledger_collector.dialects.conventions import CONVENTIONS
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.dialects.frameworks import FRAMEWORKS
from spanledger_collector.observations import ObservedEvent
from spanledger_collector.records import Emitter
from spanledger_semconv import attributes as semconv
from tests.support.dialects import (
    ERROR_STATUS,
    SECRET,
    attach_events,
    make_log,
    make_span,
    make_tool_span,
    read_facts,
    read_observations,
)

TYPE = semconv.EVENT_TYPE


def test_reader_ignores_ordinary_span():
    assert (
        read_observations(attach_events(make_span("GET /", {"http.request.method": "GET"}), ("retry", {})))
        == []
    )


def test_declared_event_fills_fields():
    declared = {
        TYPE: "approval",
        semconv.EVENT_ID: "e1",
        semconv.EVENT_SEQUENCE: 3,
        semconv.EVENT_DURATION: 7,
        semconv.EVENT_DEPENDS_ON: ["e0"],
        semconv.DECISION_OUTCOME: "allow",
        semconv.DECISION_DECIDED_BY: "person",
        semconv.APPROVAL_STANDING: True,
        semconv.APPROVAL_EXPIRES: "1790000000123456789",
        semconv.ACTOR_ID: 17,
        semconv.APPROVER_ID: "reviewer@example.com",
        semconv.INPUT_REFS: ["sha256:ab", f"https://user:{SECRET}@example.com/a?sig={SECRET}"],
    }
    resource = {semconv.TASK_FAMILY: "refunds", semconv.RUN_ID: "r1", "service.version": "2.1"}
    [event] = read_observations(make_log("", declared), resource=resource)
    facts = event.facts
    assert (facts.type, facts.basis, facts.source, facts.event_id) == ("approval", "declared", "log", "e1")
    assert (facts.sequence, facts.duration, facts.depends_on) == (3, 7, ("e0",))
    assert (facts.decision, facts.decided_by, facts.standing) == ("allow", "person", True)
    assert facts.expires == 1790000000123456789
    assert (facts.run_id, facts.task_family, facts.service_version) == ("r1", "refunds", "2.1")
    assert facts.input_refs == ("sha256:ab", "https://example.com/a")
    assert (event.actor, event.approver, facts.repairs) == ("17", "reviewer@example.com", ())


def test_promoted_keys_exclude_identities_and_content():
    assert {TYPE, semconv.RUN_ID, "gen_ai.tool.name"} <= PROMOTED_KEYS
    assert not PROMOTED_KEYS & {*semconv.IDENTITY_KEYS, "gen_ai.tool.call.arguments"}


@pytest.mark.parametrize(
    ("record", "status"),
    [
        (make_span("check", {TYPE: "verification"}), "ok"),
        (make_span("check", {TYPE: "verification"}, status=ERROR_STATUS), "error"),
        (make_span("check", {TYPE: "verification", semconv.EVENT_STATUS: "error"}), "error"),
        (make_span("check", {TYPE: "verification", semconv.EVENT_STATUS: "flaky"}), "unknown"),
        (make_log("check", {TYPE: "verification"}), None),
        (make_log("check", {TYPE: "verification", "process.exit.code": "2"}), "error"),
    ],
)
def test_declared_event_derives_status(record, status):
    assert read_facts(record)[0].status == status


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (semconv.EVENT_SEQUENCE, "third"),
        (semconv.EVENT_SEQUENCE, 2**70),
        (semconv.COST_USD, float("nan")),
        (semconv.COST_USD, -1),
        (semconv.DECISION_OUTCOME, SECRET),
        (semconv.RUN_ID, {"nested": SECRET}),
        (semconv.EVENT_DEPENDS_ON, [["nested"]]),
        (TYPE, SECRET),
        (TYPE, " Effect"),
        (TYPE, None),
    ],
)
def test_declared_event_records_repair_for_invalid_value(key, value):
    [facts] = read_facts(make_span("write", {TYPE: "effect", key: value}))
    assert [repair.partition(":")[0] for repair in facts.repairs] == [key]
    assert SECRET not in repr(facts)


def test_invalid_decision_outcome_becomes_unknown():
    [facts] = read_facts(make_log("", {TYPE: "approval", semconv.DECISION_OUTCOME: "nope"}))
    assert facts.decision == "unknown"


def test_span_event_inherits_run_and_call_from_span():
    record = make_tool_span(
        "refund", {"gen_ai.tool.call.id": "c1", semconv.RUN_ID: "r1", semconv.EVENT_ID: "e1"}
    )
    effect, same_call_event, other_call_event = read_observations(
        attach_events(
            record, ("asked", {TYPE: "approval"}), ("asked", {TYPE: "policy", "gen_ai.tool.name": "wire"})
        )
    )
    assert (effect.origin, same_call_event.origin) == (None, record.events[0])
    assert (
        same_call_event.facts.source,
        same_call_event.facts.run_id,
        same_call_event.facts.tool,
        same_call_event.facts.call_id,
    ) == (
        "event",
        "r1",
        "refund",
        "c1",
    )
    assert (
        same_call_event.facts.event_id,
        other_call_event.facts.run_id,
        other_call_event.facts.call_id,
    ) == ("", "r1", "")


def test_declared_event_replaces_only_duplicate_or_tentative_events():
    def read_event_summaries(record):
        return [(facts.type, facts.basis, facts.event_id) for facts in read_facts(record)]

    assert read_event_summaries(make_tool_span("push", {TYPE: "effect"})) == [("effect", "declared", "")]
    assert read_event_summaries(make_tool_span("push", {TYPE: "commit", semconv.EVENT_ID: "e"})) == [
        ("commit", "declared", "e"),
        ("effect", "mapped", ""),
    ]
    for outcome in ("deny", "require_approval"):
        decision, call = read_facts(
            make_tool_span("push", {TYPE: "policy", semconv.DECISION_OUTCOME: outcome})
        )
        assert (decision.type, call.type, call.status) == ("policy", "effect", "unknown")
    assert read_event_summaries(make_span("check", {TYPE: "policy", "gen_ai.tool.name": "push"})) == [
        ("policy", "declared", "")
    ]


@pytest.mark.parametrize(
    ("resource", "attributes", "run"),
    [
        ({}, {}, ""),
        ({"session.id": "process"}, {}, "process"),
        ({"session.id": "process"}, {"session.id": "s", "gen_ai.conversation.id": "c"}, "c"),
        ({semconv.RUN_ID: "r"}, {"gen_ai.conversation.id": "c"}, "r"),
        ({semconv.RUN_ID: "r"}, {semconv.RUN_ID: 7}, "7"),
    ],
)
def test_spans_events_and_model_calls_agree_on_run_id(resource, attributes, run):
    emitter_reader = TelemetryReader(DialectSettings()).get_emitter_reader(Emitter(resource=resource))
    [event] = emitter_reader.read_observations(make_tool_span("t", attributes))
    [call] = emitter_reader.read_observations(
        make_span("chat", attributes | {"gen_ai.operation.name": "chat"})
    )
    assert (
        emitter_reader.get_run_id(make_span("s", attributes))
        == call.run
        == (event.facts.run_id or event.facts.session_id)
        == run
    )


def test_event_mapping_converts_custom_records():
    gate_mapping = EventMapping(
        "gate", semconv.EventType.APPROVAL, tool_key="op", decision_key="verdict", approver_key="by"
    )
    job_mapping = EventMapping("job.run", semconv.EventType.EFFECT, service="agent", arguments_key="params")
    other_service_mapping = EventMapping("other", semconv.EventType.EFFECT, service="billing")
    approval, effect = read_observations(
        make_log("gate", {"op": "wire", "verdict": "Approved", "by": "reviewer"}),
        make_span("job.run", {"params": '{"queue": "orders"}'}),
        make_span("other"),
        events=(gate_mapping, job_mapping, other_service_mapping),
        targets=(ToolTargets("job.run", ("queue",)),),
    )
    assert (approval.facts.basis, approval.facts.tool, approval.facts.decision) == ("mapped", "wire", "allow")
    assert approval.approver == "reviewer"
    assert (effect.facts.tool, effect.facts.status, effect.facts.targets) == ("job.run", "ok", ("orders",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("action = false", "unknown field `action`"),
        ('[[events]]\nname = "a"\ntype = "efect"', "efect"),
        ('[[events]]\nname = "a"\ntype = "effect"\n' * 2, "name 'a' is mapped twice"),
    ],
)
def test_dialect_settings_reject_invalid_values(text, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.toml.decode(text, type=DialectSettings)


def test_reader_counts_rule_failure_and_falls_back_to_conventions():
    def raise_error(build, record):
        raise KeyError(record.name)

    faulty_dialect = Dialect(
        name="faulty", scope="faulty", spans={"gen_ai.operation.name": {"execute_tool": raise_error}}
    )
    reader = TelemetryReader(DialectSettings(), [faulty_dialect])
    [event] = reader.get_emitter_reader(Emitter(scope="faulty")).read_observations(
        make_tool_span("deploy", arguments={"to": "prod"})
    )
    assert (event.facts.type, event.facts.tool, event.facts.status) == ("effect", "deploy", "ok")
    assert reader.failure_counts == {"faulty": 1}


def test_documented_settings_are_valid():
    page = (Path(__file__).parents[3] / "docs" / "agents.md").read_text()
    examples = re.findall(r"```toml\n(\[+dialects.*?)```", page, re.DOTALL)
    settings = msgspec.convert(tomllib.loads("\n".join(examples))["dialects"], DialectSettings)
    assert settings.targets and settings.events


def test_safe_keys_map_to_standard_keys_and_exclude_content():
    codex = TelemetryReader(DialectSettings()).get_emitter_reader(Emitter(scope="codex_otel.log_only"))
    assert (codex.dialect_name, codex.safe_keys["call_id"], codex.safe_keys["decision"]) == (
        "codex",
        "gen_ai.tool.call.id",
        None,
    )
    assert not codex.safe_keys.keys() & {"arguments", "output", "prompt", "input.value"}
    assert "call_id" not in TelemetryReader(DialectSettings()).get_emitter_reader(Emitter()).safe_keys


@pytest.mark.parametrize("dialect", (*FRAMEWORKS, *CONVENTIONS), ids=lambda dialect: dialect.name)
def test_rules_accept_attribute_values_of_any_type(dialect):
    unusual_values = [
        None,
        "",
        "x",
        "{}",
        '{"error": [1]}',
        "[1]",
        -1,
        2**63 - 1,
        1e308,
        float("nan"),
        True,
        b"\xff",
        [[]],
        {"a": {}},
    ]
    keys = sorted({*dialect.safe_keys, *dialect.aliases, *PROMOTED_KEYS, "metadata", "gen_ai.input.messages"})
    markers = [{key: value} for key, rules in dialect.spans.items() for value in rules] or [{}]
    rng = random.Random(dialect.name)
    reader = TelemetryReader(DialectSettings(), [msgspec.structs.replace(dialect, scope="it")])
    emitter_reader = reader.get_emitter_reader(Emitter(scope="it"))
    for _ in range(300):
        attributes = {key: rng.choice(unusual_values) for key in rng.sample(keys, 16)} | rng.choice(markers)
        record = rng.choice((make_span, make_log))(rng.choice([*dialect.names, "other"]), attributes)
        for observation in emitter_reader.read_observations(record):
            struct = observation.facts if isinstance(observation, ObservedEvent) else observation
            assert msgspec.json.decode(msgspec.json.encode(struct), type=type(struct)) == struct
    assert not reader.failure_counts
