"""Sampling through the real server: totals, whole runs, weights, restarts, files and limits."""

import json
import random
from collections import Counter

import pytest

from tests.support.otlp import (
    make_chat_span,
    make_log,
    make_logs,
    make_span,
    make_tool_span,
    make_traces,
    post_otlp,
    to_otlp_json,
)
from tests.support.sampling import (
    DENIAL_ATTRIBUTES,
    ERROR_STATUS,
    PARENT_SPAN_ID,
    make_child_span,
    make_root_span,
    make_trace_id,
    make_unsampled_trace_id,
)
from tests.support.server import LocalInstance, wait_until
from tests.support.stored import query_server

BUDGET_TEMPLATE = "[sampling]\nspans_per_second = {}\nburst_seconds = 1\n"


def send_requests(server, *requests):
    for request in requests:
        post_otlp(server.http, request).raise_for_status()


def exhaust_budget(server):
    """Exhaust the budget. That takes two requests, since the first is within the burst."""
    send_requests(
        server, *(make_traces(*(make_child_span(make_trace_id()) for _ in range(300))) for _ in range(2))
    )


def select_spans(server, condition="1"):
    return query_server(server, f"SELECT SpanId, TraceState, SampleRate FROM otel_traces WHERE {condition}")


def get_sampling_counts(server):
    query_server(server, "SELECT 1")  # waits for the spool to drain
    return server.call_operation("status")[0]["tenants"][0]["sampling"]


def make_session_spans(name):
    """Return the spans of two traces, in which only the root spans have the session id `name`."""
    spans = []
    for trace in (make_trace_id(), make_trace_id()):
        child_fields = {"trace_id": trace, "parent_span_id": PARENT_SPAN_ID}
        spans += (
            make_chat_span(100, 7, **child_fields),
            make_tool_span(**child_fields),
            make_child_span(trace),
            make_root_span(trace, name),
        )
    return spans


def test_totals_are_exact_and_failed_runs_complete_after_resends_and_kill(ledger):
    ledger.write_settings(BUDGET_TEMPLATE.format(10))
    sessions = {f"session-{number}": make_session_spans(f"session-{number}") for number in range(400)}
    failed_sessions, failure_requests = list(sessions)[::10], []
    for failed, denied, taken_over, errored in zip(
        *(failed_sessions[start::4] for start in range(4)), strict=True
    ):
        sessions[failed][-1].status.code = 2
        late = make_child_span(sessions[errored][0].trace_id, status=ERROR_STATUS)
        failure_requests += make_logs(make_log(DENIAL_ATTRIBUTES | {"session.id": denied})), make_traces(late)
        failure_requests.append(
            make_logs(make_log({"spanledger.run.takeover": True}, trace_id=sessions[taken_over][0].trace_id))
        )
    spans = [span for spans in sessions.values() for span in spans]
    random.Random(1).shuffle(spans)
    spans[1000:1000] = [make_child_span(b"\xff" * 16)]  # sampled at any rate
    requests = [make_traces(*spans[start : start + 200]) for start in range(0, len(spans), 200)]

    with ledger.start_server() as server:
        send_requests(server, *requests[:6], requests[3])
        assert get_sampling_counts(server)["held"]
        send_requests(server, *requests[6:12])
        server.kill_process()
    with ledger.start_server() as server:
        send_requests(
            server, *requests[9:14], *failure_requests, *requests[14:], failure_requests[0], requests[-1]
        )
        rows, counts = select_spans(server), get_sampling_counts(server)
        (usage,) = query_server(
            server, "SELECT count(), sum(InputTokens), sum(OutputTokens) FROM model_calls"
        )
        effects = server.call_operation("audit.list")
        metrics = server.client.get("/metrics").text
        status = server.get_output("status")

    assert list(usage.values()) == [800, 80_000, 5600]
    assert Counter(event["type"] for event in effects) == {"effect": 800, "run.end": 800, "policy": 10}
    stored_spans = Counter(row["SpanId"] for row in rows)
    assert set(stored_spans.values()) == {1}
    assert {span.span_id.hex() for name in failed_sessions for span in sessions[name]} <= stored_spans.keys()
    total = len(spans) + 10
    assert len(rows) == counts["kept"] + counts["rescued"] == total - counts["held"] < total * 0.9
    assert any(row["SampleRate"] > 1 for row in rows)
    assert sum(row["SampleRate"] == 0 for row in rows) == counts["rescued"] > 0
    assert all(row["TraceState"].startswith("ot=th:") for row in rows if row["SampleRate"] > 1)
    assert f"spanledger_sampling_rescued_spans_total {counts['rescued']}.0" in metrics
    assert "Sampled spans" in status


def test_buffer_overflow_evicts_early_and_keeps_failed_trace(ledger):
    ledger.write_settings(BUDGET_TEMPLATE.format(20) + "[spool]\nhold_bytes = 30000\n")
    with ledger.start_server() as server:
        exhaust_budget(server)
        early, failed = (
            make_child_span(trace := make_unsampled_trace_id()),
            make_child_span(trace, status=ERROR_STATUS),
        )
        send_requests(
            server,
            make_traces(*(make_child_span(make_unsampled_trace_id()) for _ in range(1000)), early, failed),
        )
        assert len(select_spans(server, f"TraceId = '{trace.hex()}'")) == 2
        assert wait_until(lambda: get_sampling_counts(server)["decided_early"] >= 1000)
        assert server.call_operation("status")[0]["system"]["spool"]["hold_bytes"] <= 30_000


@pytest.fixture(scope="module")
def short_buffer_server(tmp_path_factory):
    ledger = LocalInstance(tmp_path_factory.mktemp("short-buffer"))
    ledger.write_settings(BUDGET_TEMPLATE.format(20) + "[spool]\nhold_seconds = 2\n")
    with ledger.start_server() as server:
        yield server


def test_error_after_buffer_expiry_is_kept_with_later_spans(short_buffer_server):
    exhaust_budget(short_buffer_server)
    wait_until(lambda: not get_sampling_counts(short_buffer_server)["held"])
    dropped = get_sampling_counts(short_buffer_server)["dropped"]
    send_requests(short_buffer_server, make_traces(make_child_span(trace := make_unsampled_trace_id())))
    assert wait_until(lambda: get_sampling_counts(short_buffer_server)["dropped"] == dropped + 1)
    late, retry = make_child_span(trace, status=ERROR_STATUS), make_child_span(trace)
    send_requests(short_buffer_server, make_traces(late), make_traces(retry))
    stored_spans = {
        row["SpanId"]: row["SampleRate"]
        for row in select_spans(short_buffer_server, f"TraceId = '{trace.hex()}'")
    }
    assert stored_spans == {late.span_id.hex(): 1, retry.span_id.hex(): 0}


def test_file_ingest_is_not_sampled(short_buffer_server, tmp_path):
    exhaust_budget(short_buffer_server)
    requests = [
        make_traces(*(make_span("old", trace_id=make_unsampled_trace_id()) for _ in range(300)))
        for _ in range(3)
    ]
    (path := tmp_path / "old.jsonl").write_text(
        "\n".join(json.dumps(to_otlp_json(request)) for request in requests)
    )
    short_buffer_server.run_command("ingest", path)
    assert len(select_spans(short_buffer_server, "SpanName = 'old'")) == 900
