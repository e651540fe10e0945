import json

import pytest

from spanledger_collector.sampling import threshold
from tests.support.otlp import (
    make_chat_span,
    make_log,
    make_logs,
    make_span,
    make_span_event,
    make_tool_span,
    make_traces,
)
from tests.support.sampling import (
    DENIAL_ATTRIBUTES,
    ERROR_STATUS,
    PARENT_SPAN_ID,
    decode_span_rows,
    make_child_span,
    make_trace_id,
    make_unsampled_trace_id,
    prepare_message,
)

SAMPLED_TRACE_ID = b"\xff" * 16  # sampled at any rate


def sample_message(message, **options):
    rows = prepare_message(message, **options).rows
    return [
        (destination, row.trace_state, row.span_attributes.get("SampleRate"))
        for destination, block in (("kept", rows.spans), ("held", rows.held))
        for row in decode_span_rows(block)
    ]


@pytest.mark.parametrize(("text", "count"), [("0", 1), ("8", 2), ("c", 4), ("e666", 9.99938968568813)])
def test_adjusted_count_matches_specification(text, count):
    assert sum(
        threshold.compute_adjusted_count(threshold.parse_trace_state(f"ot=th:{text}").threshold)
    ) == pytest.approx(count)


@pytest.mark.parametrize(
    ("trace_id", "state", "expected"),
    [
        (SAMPLED_TRACE_ID, "", ("kept", "ot=th:c", "4")),
        (b"\x01" * 9 + b"\xc0" + bytes(6), "", ("kept", "ot=th:c", "4")),
        (b"\x01" * 9 + b"\xbf" + b"\xff" * 6, "", ("held", "", "0")),
        (SAMPLED_TRACE_ID, "a=b, ot=x:y;th:8,c=d", ("kept", "ot=th:e;x:y,a=b,c=d", "8")),
        (SAMPLED_TRACE_ID, "ot=rv:90000000000000;th:8", ("held", "ot=rv:90000000000000", "0")),
        (make_unsampled_trace_id(), "ot=rv:f1a2b3c4d5e6f7", ("kept", "ot=th:c;rv:f1a2b3c4d5e6f7", "4")),
        (SAMPLED_TRACE_ID, "ot=th:XYZ;rv:12", ("kept", "ot=th:c;rv:12", "4")),
        (make_unsampled_trace_id(), "ot=th:8,a=b", ("kept", "a=b", "1")),
    ],
)
def test_sampler_applies_threshold_for_rate_four(trace_id, state, expected):
    assert sample_message(make_traces(make_child_span(trace_id, trace_state=state)), rate=4) == [expected]


def test_under_budget_sampler_only_records_upstream_weight():
    message = make_traces(
        make_child_span(make_unsampled_trace_id(), trace_state="a=b"),
        make_child_span(SAMPLED_TRACE_ID, trace_state="ot=th:c"),
    )
    assert sample_message(message, rates={}) == [("kept", "a=b", None), ("kept", "ot=th:c", "4")]


def test_upstream_sample_rate_multiplies_weight_unless_span_has_threshold():
    message = make_traces(
        make_child_span(SAMPLED_TRACE_ID, {"SampleRate": 5}),
        make_child_span(SAMPLED_TRACE_ID, {"SampleRate": 2}, trace_state="ot=th:8"),
    )
    assert [weight for *_, weight in sample_message(message, rate=4)] == ["20", "8"]


@pytest.mark.parametrize("rate", [1, 2])
def test_integer_weights_are_unbiased_after_fractional_upstream_threshold(rate):
    trace_ids = [make_trace_id() for _ in range(8000)]
    spans = [
        make_child_span(trace, trace_state="ot=th:6666") for trace in trace_ids if trace[9:11] >= b"\x66\x66"
    ]
    total = sum(int(weight) for *_, weight in sample_message(make_traces(*spans), rate=rate))
    assert total == pytest.approx(len(trace_ids), rel=0.04)


def test_family_comes_from_span_then_resource_then_service():
    labeled_trace, unlabeled_trace = SAMPLED_TRACE_ID, b"\xfe" * 16
    spans = (
        make_child_span(labeled_trace),
        make_child_span(unlabeled_trace),
        make_child_span(labeled_trace, {"spanledger.task.family": "refunds"}),
    )
    rates = {"refunds": 2, "search": 4, "test-agent": 8}
    for resource, weights in (({}, ["2", "8", "2"]), ({"spanledger.task.family": "search"}, ["2", "4", "2"])):
        assert [
            weight for *_, weight in sample_message(make_traces(*spans, resource=resource), rates=rates)
        ] == weights


def test_audit_events_and_model_calls_are_never_sampled():
    message = make_traces(
        make_tool_span(trace_id=make_unsampled_trace_id()), make_chat_span(trace_id=make_unsampled_trace_id())
    )
    result = prepare_message(message)
    assert (result.rows.held.row_count, len(result.audit_entries), result.rows.model_calls.row_count) == (
        2,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("attributes", "fields", "keeps_trace"),
    [
        ({}, {"status": ERROR_STATUS}, True),
        ({"error.type": "KeyError"}, {"status": ERROR_STATUS}, True),
        (DENIAL_ATTRIBUTES, {}, True),
        ({}, {"events": [make_span_event("decision", DENIAL_ATTRIBUTES)]}, True),
        ({"spanledger.run.takeover": True}, {}, True),
        ({"spanledger.event.type": "run.end", "spanledger.run.outcome": "failure"}, {}, True),
        ({"spanledger.event.type": "verification", "spanledger.event.status": "error"}, {}, True),
        ({"spanledger.event.type": "verification", "process.exit.code": 1}, {}, True),
        ({"error.type": "RateLimit"}, {"status": ERROR_STATUS, "parent_span_id": b""}, True),
        ({"error.type": "RateLimit"}, {"status": ERROR_STATUS}, False),
        ({"spanledger.event.type": "effect", "process.exit.code": 1}, {}, False),
    ],
)
def test_failure_keeps_whole_trace_and_known_error_keeps_only_its_span(attributes, fields, keeps_trace):
    trace = make_unsampled_trace_id()
    message = make_traces(
        make_child_span(trace),
        make_span("odd", attributes, trace_id=trace, **{"parent_span_id": PARENT_SPAN_ID} | fields),
    )
    kept = ("kept", "ot=th:0", "1")
    assert sample_message(message, known_errors=("RateLimit",)) == [
        kept,
        kept if keeps_trace else ("held", "", "0"),
    ]
    assert (
        prepare_message(message, rates={}, known_errors=("RateLimit",)).rows.alarms.row_count == keeps_trace
    )


def test_log_record_produces_keep_decision_for_run_or_trace():
    message = make_logs(
        make_log(DENIAL_ATTRIBUTES | {"spanledger.run.id": "denied"}),
        make_log(trace_id=SAMPLED_TRACE_ID, severity_number=17),
        make_log({"spanledger.run.id": "fine"}, severity_number=13),
    )
    decisions = [json.loads(line)[2:4] for line in prepare_message(message).rows.alarms.lines.splitlines()]
    assert sorted(decisions) == [["", "denied"], [SAMPLED_TRACE_ID.hex(), ""]]
