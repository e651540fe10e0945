"""Inputs that break other receivers, checked in ClickHouse and in the reports."""

import json
from contextlib import suppress

import grpc

from tests.support import otlp
from tests.support.otlp import (
    JSON_CONTENT_TYPE,
    START_NS,
    make_chat_span,
    make_log,
    make_logs,
    make_span,
    make_span_event,
    make_tool_span,
    make_traces,
    to_otlp_json,
)
from tests.support.stored import query_server, select_tenant_rows

TRACE_ID = b"\x42" * 16


def get_usage(tenant):
    (row,) = tenant.call_operation("report", name="usage")
    return row["model_calls"], row["input_tokens"], row["output_tokens"]


def post_json(tenant, body):
    reply = otlp.post_otlp(
        tenant.server.http, body, token=tenant.ingest_token, content_type=JSON_CONTENT_TYPE
    )
    assert (reply.status_code, reply.json()) == (200, {})


def replace_attribute(span, key, value):
    data = to_otlp_json(span)
    data["attributes"] = [pair for pair in data.get("attributes", []) if pair["key"] != key]
    data["attributes"].append({"key": key, "value": value})
    return data


def test_unusual_values_are_stored_as_text(tenant):
    stop = {"arrayValue": {"values": [{"stringValue": "stop"}]}}
    cases = [
        ({"doubleValue": None}, ""),
        ({"doubleValue": "NaN"}, "NaN"),
        ({"doubleValue": "Infinity"}, "Infinity"),
        ({"intValue": "25"}, "25"),
        ({"intValue": 18446744073709552000}, "18446744073709552000"),
        ({"intValue": 1e21}, "1e+21"),
        ({"stringValue": "a\0b"}, "a\0b"),
        ({"stringValue": "\ud83d"}, "\ufffd"),
        ({"stringValue": '{"a":1}'}, '{"a":1}'),
        ({"bytesValue": "+/8="}, "+/8="),
        (stop, '["stop"]'),
        ({"kvlistValue": {"values": [{"key": "m", "value": stop}]}}, '{"m":["stop"]}'),
    ]
    key = "gen_ai.response.finish_reasons"
    post_json(
        tenant,
        otlp.encode_json_traces(*(replace_attribute(make_tool_span(), key, value) for value, _ in cases)),
    )
    stored_rows = select_tenant_rows(tenant, "otel_traces", f"SpanId, SpanAttributes['{key}'] AS text")
    assert [row["text"] for row in stored_rows] == [text for _, text in cases]
    strict_options = {"parse_constant": lambda constant: 1 / 0}
    assert len(
        [
            json.loads(line, **strict_options)
            for line in tenant.get_output("audit", "list", "--json").split("\n")
        ]
    ) == len(cases)


def test_invalid_utf8_is_replaced_and_marked(tenant):
    body = (
        make_traces(make_tool_span("a~b"), make_tool_span("healthy"))
        .SerializeToString()
        .replace(b"a~b", b"a\xffb")
    )
    otlp.post_otlp(tenant.server.http, body, token=tenant.ingest_token).raise_for_status()
    assert [(row["tool"], len(row.get("repairs", []))) for row in tenant.call_operation("audit.list")] == [
        ("a\ufffdb", 1),
        ("healthy", 0),
    ]
    assert len(select_tenant_rows(tenant, "otel_traces", "SpanName")) == 2


def test_usage_ignores_non_numeric_token_counts(tenant):
    key = "gen_ai.usage.input_tokens"
    unusual_values = [
        {"doubleValue": None},
        {"doubleValue": "NaN"},
        {"doubleValue": "Infinity"},
        {"intValue": "25"},
    ]
    post_json(
        tenant,
        otlp.encode_json_traces(
            *(replace_attribute(make_chat_span(), key, value) for value in unusual_values),
            make_chat_span(100),
        ),
    )
    assert get_usage(tenant) == (5, 125, 50)


def test_kind_status_events_and_times_are_stored(tenant):
    failed = make_span(
        "a", status={"code": 2}, events=[make_span_event("exception", {"exception.type": "Boom"})]
    )
    tenant.send_requests(make_traces(failed, make_span("b", end_time_unix_nano=START_NS - 1, kind=2)))
    tenant.send_requests(
        make_logs(make_log(time_unix_nano=0, observed_time_unix_nano=START_NS), make_log(time_unix_nano=0))
    )
    columns = "SpanName, SpanKind, StatusCode, Duration, Events.Name"
    assert [list(row.values()) for row in select_tenant_rows(tenant, "otel_traces", columns)] == [
        ["a", "Unspecified", "Error", 5_000_000, ["exception"]],
        ["b", "Server", "Unset", 0, []],
    ]
    times = f"toUnixTimestamp64Nano(Timestamp) = {START_NS} AS observed, Timestamp = Received AS received"
    assert [list(row.values()) for row in select_tenant_rows(tenant, "otel_logs", times)] == [[0, 1], [1, 0]]


def test_usage_counts_trace_of_ten_thousand_spans(tenant):
    tenant.send_requests(make_traces(*(make_chat_span(1, 1, trace_id=TRACE_ID) for _ in range(10_000))))
    assert get_usage(tenant) == (10_000, 10_000, 10_000)


def test_retries_change_nothing_in_any_batching(tenant):
    first, second, tool = make_chat_span(100, 10), make_chat_span(200, 20), make_tool_span()
    full_request = make_traces(first, second, tool)
    for timeout in (0.002, 0.004, 0.008):  # the client times out while the write commits
        with suppress(grpc.RpcError):
            otlp.export_grpc(tenant.server.grpc, full_request, token=tenant.ingest_token, timeout=timeout)
    tenant.send_requests(full_request, full_request)
    assert len(select_tenant_rows(tenant, "otel_traces", "SpanId")) == 3
    tenant.send_requests(make_traces(second), make_traces(tool, first))
    assert get_usage(tenant) == (2, 300, 30)
    assert len(tenant.call_operation("audit.list")) == 1
    assert len(select_tenant_rows(tenant, "otel_traces FINAL", "SpanId")) == 3


def test_tenants_can_use_same_ids(server):
    message = make_traces(make_tool_span(), make_chat_span())
    for tenant in (server.create_tenant(), server.create_tenant()):
        tenant.send_requests(message)
        assert len(tenant.call_operation("audit.list")) == 1
        assert len(select_tenant_rows(tenant, "otel_traces FINAL", "SpanId")) == 2


def test_usage_counts_parent_and_child_tokens_once_in_either_order(server):
    totals = {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 10}
    parent = make_span("invoke_agent a", totals, trace_id=TRACE_ID)
    child = make_chat_span(10, 0, trace_id=TRACE_ID, parent_span_id=parent.span_id)
    for order in ((parent, child), (child, parent)):
        tenant = server.create_tenant()
        tenant.send_requests(*map(make_traces, order))
        assert get_usage(tenant) == (1, 10, 0)


def test_usage_counts_cached_tokens_as_input_and_ignores_total(tenant):
    cached = make_chat_span(100, 0, {"gen_ai.usage.cache_read.input_tokens": 90})
    tenant.send_requests(make_traces(cached, make_chat_span(4, 1, {"gen_ai.usage.total_tokens": 58})))
    assert get_usage(tenant) == (2, 104, 1)
    assert [row["n"] for row in select_tenant_rows(tenant, "model_calls", "CacheReadTokens AS n")] == [0, 90]


def test_trace_with_missing_ancestors_is_one_run(tenant):
    topmost_span = make_tool_span("a", trace_id=TRACE_ID, parent_span_id=b"elsewher")
    tenant.send_requests(
        make_traces(make_tool_span("c", trace_id=TRACE_ID, parent_span_id=b"absent b")),
        make_traces(topmost_span),
    )
    assert {row["run_id"] for row in tenant.call_operation("audit.list")} == {TRACE_ID.hex()}
    query = f"SELECT uniqExact(TraceId) AS n FROM otel_traces_trace_id_ts WHERE Tenant = '{tenant.name}'"
    assert query_server(tenant.server, query) == [{"n": 1}]
