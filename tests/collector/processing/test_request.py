"""prepare_request: the split into audit entries and rows, privacy, and deduplication keys."""

import json
import pickle
from collections import namedtuple

import msgspec
import pytest

from spanledger_audit.log import AuditLog
from spanledger_collector.dialects import DialectSettings
from spanledger_collector.limits.settings import MAX_ITEMS, MAX_TEXT_LENGTH
from spanledger_collector.otlp.decode import NEGATIVE_DURATION, OtlpRequest
from spanledger_collector.privacy import PrivacySettings, compute_pseudonym
from spanledger_collector.privacy.audit_filter import TRUNCATED_VALUE, AuditEventFilter
from spanledger_collector.processing.pipeline import PrepareJob
from spanledger_collector.processing.request import prepare_request
from spanledger_collector.records import Encoding, Signal
from spanledger_collector.tenants import Sender, TenantProfile
from spanledger_common.errors import TooLargeError
from spanledger_storage.schema.rows import LogRow, SpanRow
from tests.support import otlp
from tests.support.otlp import (
    START_NS,
    make_log,
    make_logs,
    make_span,
    make_span_event,
    make_tool_span,
    make_traces,
)

RECEIVED_NS = START_NS + 10**9
CANARY, EMAIL = "CANARY-CONTENT", "canary@example.com"
DECISION = {"spanledger.event.type": "policy", "spanledger.decision.outcome": "deny"}

ProcessingResult = namedtuple("ProcessingResult", "prepared spans logs events")


@pytest.fixture
def audit_log(tmp_path):
    with AuditLog.open_or_create(tmp_path / "log", tmp_path / "keys") as log:
        yield log


@pytest.fixture
def process_request(audit_log):
    def decode_rows(block, row_type):
        return [
            dict(zip(row_type.__struct_fields__, json.loads(line), strict=True))
            for line in block.lines.splitlines()
        ]

    def process_message(message, encoding=Encoding.PROTOBUF, **privacy):
        signal = Signal.TRACES if hasattr(message, "resource_spans") else Signal.LOGS
        as_json = encoding is Encoding.JSON
        payload = json.dumps(otlp.to_otlp_json(message)).encode() if as_json else message.SerializeToString()
        profile = TenantProfile("default", audit_log.secrets, PrivacySettings(**privacy), DialectSettings())
        sender = Sender("default", subject="deployer", team="payments")
        prepared = prepare_request(
            PrepareJob(OtlpRequest(signal, encoding, payload), sender, profile, RECEIVED_NS)
        )
        start_index = audit_log.reader.get_size()
        audit_log.append_events(prepared.audit_entries)
        events = list(audit_log.reader.iter_events(start=start_index))
        return ProcessingResult(
            prepared,
            decode_rows(prepared.rows.spans, SpanRow),
            decode_rows(prepared.rows.logs, LogRow),
            events,
        )

    return process_message


def test_prepare_audits_declared_events_and_tool_spans_and_keeps_every_span(process_request):
    result = process_request(
        make_traces(
            make_span("plain"),
            make_tool_span(),
            make_span("check", DECISION),
            make_span(events=[make_span_event("e", DECISION)]),
        )
    )
    assert [(event.facts.type, event.facts.source) for event in result.events] == [
        ("effect", "span"),
        ("policy", "span"),
        ("policy", "event"),
    ]
    assert len(result.spans) == 4
    result = process_request(make_logs(make_log(body="hello"), make_log(DECISION)))
    assert [(event.facts.type, event.facts.source) for event in result.events] == [("policy", "log")]
    assert len(result.logs) == 2


def test_prepare_withholds_content_from_every_field(process_request):
    content_attributes = {"prompt": CANARY, "gen_ai.input.messages": [{"text": CANARY}], f"about.{EMAIL}": 1}
    scrubbed_attributes = {
        "url.full": f"https://example.com/?q={CANARY}",
        "gen_ai.response.finish_reasons": [EMAIL],
    }
    message = make_traces(
        make_tool_span(
            f"mail {EMAIL}",
            content_attributes
            | scrubbed_attributes
            | {"session.id": EMAIL, "spanledger.input.refs": [f"https://h/?k={CANARY}"]},
            status={"code": 2, "message": CANARY},
            trace_state=f"vendor={EMAIL}",
            events=[make_span_event("exception", {"exception.message": CANARY, "exception.type": "Boom"})],
            links=[
                {
                    "trace_id": b"\1" * 16,
                    "span_id": b"\1" * 8,
                    "attributes": otlp.make_key_values(content_attributes),
                }
            ],
        ),
        otlp.make_chat_span(attributes={"gen_ai.request.model": EMAIL, "gen_ai.agent.name": EMAIL}),
        resource=content_attributes | {"process.command_args": ["-p", CANARY], "service.name": EMAIL},
    )
    message.resource_spans[0].scope_spans[0].scope.attributes.extend(otlp.make_key_values(content_attributes))
    for result in (
        process_request(message),
        process_request(
            make_logs(make_log(content_attributes | DECISION, CANARY), resource=content_attributes)
        ),
    ):
        stored = pickle.dumps(result.prepared)
        assert result.events
        assert CANARY.encode() not in stored
        assert EMAIL.encode() not in stored


def test_prepare_digests_and_counts_withheld_content(process_request):
    failure_fields = {
        "status": {"code": 2, "message": "né"},
        "events": [make_span_event("exception", {"exception.message": "né"})],
    }
    result = process_request(
        make_traces(
            make_tool_span("t", {"input": "né"}, **failure_fields), make_tool_span("t", {"input": "other"})
        )
    )
    first, second = (event.facts.content for event in result.events)
    assert set(first) == {"input", "otel.status_description", "events/0/exception/exception.message"}
    assert set(first.values()) == {(first["input"][0], 3)}
    assert first["input"][0] != second["input"][0]
    assert result.prepared.stats.withheld == {
        "input": 2,
        "otel.status_description": 1,
        "exception.message": 1,
    }
    assert (result.spans[0]["status_code"], result.spans[0]["events_name"]) == ("Error", ["exception"])


def test_prepare_puts_identities_in_audit_entry_and_pseudonyms_in_rows(process_request, audit_log):
    attributes = {"user.email": EMAIL, "spanledger.actor.id": "bot-7", "acme.customer": 42}
    result = process_request(
        make_traces(make_tool_span("t", attributes), resource={"user.id": "u1"}), identity_keys=("acme.*",)
    )
    (event,) = result.events
    identities = event.identities
    assert (identities.subject, identities.team, identities.actor) == ("deployer", "payments", "bot-7")
    assert identities.claimed == {"user.id": "u1", "user.email": EMAIL, "acme.customer": "42"}
    for identity in (EMAIL, "bot-7", "deployer"):
        assert identity.encode() not in msgspec.json.encode(event.facts) + result.prepared.rows.spans.lines
    assert result.spans[0]["span_attributes"]["user.email"] == compute_pseudonym(audit_log.secrets, EMAIL)
    assert result.spans[0]["resource_attributes"]["user.id"] == compute_pseudonym(audit_log.secrets, "u1")


def test_allow_keys_keeps_key_but_still_scrubs_value(process_request):
    privacy_settings = {"allow_keys": ("acme.*", "log.body", "user.email")}
    attributes = {
        "acme.plan": "gold",
        "acme.login": {"password": "hunter2"},
        "other": 1,
        "user.email": EMAIL,
    }
    (row,) = process_request(make_logs(make_log(attributes, f"sent to {EMAIL}")), **privacy_settings).logs
    assert set(row["log_attributes"]) == {"acme.plan", "acme.login", "user.email"}
    assert row["log_attributes"]["acme.plan"] == "gold"
    assert row["body"].startswith("sent to [email:")
    assert EMAIL not in str(row)
    assert "hunter2" not in str(row)


def test_prepare_marks_repaired_records(process_request):
    long_list = {"spanledger.event.depends_on": ["e"] * (MAX_ITEMS + 1)}
    result = process_request(
        make_traces(
            make_tool_span("x" * 1_200_000),
            make_tool_span("t", long_list),
            make_tool_span(end_time_unix_nano=START_NS - 1),
        )
    )
    assert [event.facts.repairs for event in result.events] == [
        (TRUNCATED_VALUE,),
        (TRUNCATED_VALUE,),
        (NEGATIVE_DURATION,),
    ]
    assert len(result.events[0].facts.tool) == len(result.spans[0]["span_name"]) == MAX_TEXT_LENGTH
    assert result.spans[2]["span_attributes"]["spanledger.record.repairs"] == NEGATIVE_DURATION


def test_dedup_key_is_independent_of_batching_and_encoding(process_request):
    first, second = make_tool_span("a", {"n": 1.5}), make_tool_span("b")
    assert len(process_request(make_traces(first, second, first)).events) == 2
    assert (
        process_request(make_traces(second)).events
        == process_request(make_traces(first), Encoding.JSON).events
        == []
    )


def test_dedup_key_differs_for_same_event_id_with_other_content(process_request):
    allow = DECISION | {"spanledger.event.id": "e1", "spanledger.decision.outcome": "allow"}
    result = process_request(make_logs(make_log(allow), make_log(allow | DECISION)))
    assert [(event.facts.event_id, event.facts.decision) for event in result.events] == [
        ("e1", "allow"),
        ("e1", "deny"),
    ]


def test_prepare_gives_log_without_time_the_received_time(process_request):
    result = process_request(make_logs(make_log(DECISION, time_unix_nano=0)))
    assert result.logs[0]["timestamp"] == result.events[0].facts.time == RECEIVED_NS


def test_prepare_rejects_resource_that_multiplies_past_row_limit(process_request):
    resource = {f"llm.cost.{index}": "x" * 4000 for index in range(1000)}
    with pytest.raises(TooLargeError, match="rows exceed"):
        process_request(make_logs(*[make_log()] * 100, resource=resource))


def test_prepare_rejects_only_record_that_triggers_internal_error(process_request, monkeypatch):
    encode_event = AuditEventFilter.encode_event

    def encode_or_fail(self, event, *arguments):
        return {}[CANARY] if event.facts.tool == "odd" else encode_event(self, event, *arguments)

    monkeypatch.setattr(AuditEventFilter, "encode_event", encode_or_fail)
    result = process_request(
        make_traces(
            make_tool_span("before"),
            make_tool_span("odd"),
            make_span(trace_id=b"short"),
            make_tool_span("after"),
        )
    )
    assert [event.facts.tool for event in result.events] == ["before", "after"]
    stats = result.prepared.stats
    assert (len(result.spans), stats.accepted, stats.rejected_records) == (2, 2, 2)
    (reason,) = (reason for reason in stats.rejected if "KeyError at test_request.py" in reason)
    assert CANARY not in reason


def test_prepare_signs_command_with_variable_operand(process_request):
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "bash",
        "gen_ai.tool.call.arguments": '{"command": "git push; cd $DIRECTORY"}',
    }
    [event] = process_request(make_traces(make_span("execute_tool bash", attributes))).events
    assert (event.facts.action, event.facts.directory_change) == ("git push", "$DIRECTORY")
