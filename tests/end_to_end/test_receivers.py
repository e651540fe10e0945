"""The OTLP specification's requirements for a server, tested through real sockets."""

import gzip
import json
import socket
import subprocess
import sys
import zlib
from compression import zstd
from urllib.parse import urlsplit

import grpc
import httpx
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.support import otlp
from tests.support.otlp import (
    JSON_CONTENT_TYPE,
    PROTOBUF_CONTENT_TYPE,
    export_grpc,
    make_log,
    make_logs,
    make_span,
    make_tool_span,
    make_traces,
)
from tests.support.server import build_environment, wait_until
from tests.support.stored import get_ingest_counters, select_tenant_rows

MIB = 1 << 20


def post_as_tenant(tenant, body, **options):
    return otlp.post_otlp(tenant.server.http, body, token=tenant.ingest_token, **options)


def catch_rpc_error(call):
    with pytest.raises(grpc.RpcError) as exception_info:
        call()
    return exception_info.value


def list_audited_tools(tenant):
    return [row["tool"] for row in tenant.call_operation("audit.list")]


def test_receivers_accept_every_encoding_and_compression(tenant):
    compressors = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
    names = []
    for content_type in (PROTOBUF_CONTENT_TYPE, JSON_CONTENT_TYPE, "Application/JSON; charset=utf-8"):
        for coding, compress in compressors.items():
            names.append(f"{content_type.partition(';')[0]} {coding}")
            span = make_tool_span(names[-1])
            body = (
                make_traces(span).SerializeToString()
                if content_type == PROTOBUF_CONTENT_TYPE
                else otlp.encode_json_traces(span)
            )
            reply = post_as_tenant(
                tenant, compress(body), content_type=content_type, headers={"content-encoding": coding}
            )
            expected = (
                (PROTOBUF_CONTENT_TYPE, b"")
                if content_type == PROTOBUF_CONTENT_TYPE
                else (JSON_CONTENT_TYPE, b"{}")
            )
            assert (reply.status_code, reply.headers["content-type"], reply.content) == (200, *expected)
    for compression in grpc.Compression:
        names.append(f"grpc {compression.name}")
        reply = export_grpc(
            tenant.server.grpc,
            make_traces(make_tool_span(names[-1])),
            token=tenant.ingest_token,
            compression=compression,
        )
        assert not reply.HasField("partial_success")
    assert list_audited_tools(tenant) == names
    assert len(select_tenant_rows(tenant, "otel_traces", "SpanId")) == len(names)


def test_log_ids_are_stored_in_every_encoding(tenant):
    ids = {"trace_id": b"\xab" * 16, "span_id": b"\xcd" * 8}
    export_grpc(tenant.server.grpc, make_logs(make_log(event_name="grpc", **ids)), token=tenant.ingest_token)
    post_as_tenant(tenant, make_logs(make_log(event_name="json", **ids)), content_type=JSON_CONTENT_TYPE)
    post_as_tenant(tenant, make_logs(make_log(event_name="protobuf", **ids)))
    assert select_tenant_rows(tenant, "otel_logs", "EventName, TraceId, SpanId") == [
        {"EventName": name, "TraceId": "ab" * 16, "SpanId": "cd" * 8} for name in ("grpc", "json", "protobuf")
    ]


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_http_accepts_chunked_body_of_several_compressed_members(tenant, coding, compress):
    members = [compress(make_traces(make_tool_span(name)).SerializeToString()) for name in "ab"]
    chunks = iter([members[0][:5], members[0][5:] + members[1][:7], members[1][7:]])
    reply = post_as_tenant(tenant, chunks, headers={"content-encoding": coding})
    assert reply.request.headers["transfer-encoding"] == "chunked"
    assert list_audited_tools(tenant) == ["a", "b"]


def test_receivers_accept_empty_requests(tenant):
    assert post_as_tenant(tenant, b"").status_code == 200
    assert post_as_tenant(tenant, b"{}", content_type=JSON_CONTENT_TYPE, signal="logs").json() == {}
    assert not export_grpc(tenant.server.grpc, type(make_traces())(), token=tenant.ingest_token).HasField(
        "partial_success"
    )


def test_invalid_record_gives_partial_success_and_shows_in_status(tenant):
    message = make_traces(make_tool_span("a"), make_tool_span("bad", trace_id=b"short"), make_tool_span("b"))
    grpc_response = export_grpc(tenant.server.grpc, message, token=tenant.ingest_token)
    assert grpc_response == ExportTraceServiceResponse.FromString(post_as_tenant(tenant, message).content)
    assert grpc_response.partial_success.rejected_spans == 1
    assert "trace id" in grpc_response.partial_success.error_message
    assert (
        post_as_tenant(tenant, message, content_type=JSON_CONTENT_TYPE).json()["partialSuccess"][
            "rejectedSpans"
        ]
        == "1"
    )
    log_response = post_as_tenant(
        tenant, otlp.encode_raw_request(b"\x0a\x7f", make_log().SerializeToString()), signal="logs"
    )
    assert (
        ExportLogsServiceResponse.FromString(log_response.content).partial_success.rejected_log_records == 1
    )

    assert list_audited_tools(tenant) == ["a", "b"]
    assert [
        (rejection["count"], rejection["unit"]) for rejection in get_ingest_counters(tenant)["refusals"]
    ] == [
        (3, "records"),
        (1, "records"),
    ]
    assert "trace id must be 16 bytes" in " ".join(tenant.get_output("status").split())


@pytest.mark.parametrize(
    ("body", "options", "status", "cause"),
    [
        (b"\xff\xff", {}, 400, "not OTLP protobuf"),
        (b"{", {"content_type": JSON_CONTENT_TYPE}, 400, "not OTLP JSON"),
        (b"plain", {"headers": {"content-encoding": "gzip"}}, 400, "not compressed"),
        (gzip.compress(b"{}")[:-4], {"headers": {"content-encoding": "gzip"}}, 400, "cut off"),
        (b"plain", {"headers": {"content-encoding": "zstd"}}, 400, "not valid zstd"),
        (zstd.compress(b"{}")[:-1], {"headers": {"content-encoding": "zstd"}}, 400, "truncated"),
        (otlp.compress_with_window(b"{}", 26), {"headers": {"content-encoding": "zstd"}}, 400, "window"),
        (b"", {"headers": {"content-encoding": "br"}}, 415, "Content-Encoding 'br'"),
        (b"", {"content_type": "text/plain"}, 415, "Content-Type"),
        (b"", {"signal": "profiles"}, 404, "/v1/traces"),
    ],
    ids=range(10),
)
def test_http_error_is_status_message_in_request_encoding(tenant, body, options, status, cause):
    reply = post_as_tenant(tenant, body, **options)
    assert reply.status_code == status
    if options.get("content_type", PROTOBUF_CONTENT_TYPE) == PROTOBUF_CONTENT_TYPE:
        assert cause in status_pb2.Status.FromString(reply.content).message
    else:
        assert cause in reply.json()["message"]


def test_unsupported_content_encoding_is_named_in_reply_and_status(tenant):
    for coding in ("snappy", "Snappy", "gzip, br", "x" * 100):
        assert post_as_tenant(tenant, b"", headers={"content-encoding": coding}).status_code == 415
    rejections = [
        (rejection["reason"].partition(" is not")[0], rejection["count"])
        for rejection in get_ingest_counters(tenant)["refusals"]
    ]
    assert rejections == [
        ("Content-Encoding 'snappy'", 2),
        ("Content-Encoding 'gzip, br'", 1),
        ("Content-Encoding (malformed)", 1),
    ]
    assert "Content-Encoding 'snappy' is not supported" in " ".join(tenant.get_output("status").split())


def export_with_grpc_encoding(tenant, coding, payload):
    """Return the reply's header block. It writes HTTP/2 itself, since grpcio cannot send such a coding."""
    data_type, headers_type, settings_type, end_stream, end_headers = 0, 1, 4, 1, 4

    def encode_frame(frame_type, flags, stream_id, content):
        return len(content).to_bytes(3) + bytes([frame_type, flags]) + stream_id.to_bytes(4) + content

    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        "grpc-encoding": coding,
        "authorization": f"Bearer {tenant.ingest_token}",
    }
    # HPACK literals, each under 127 bytes.
    block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())
    port = int(tenant.server.grpc.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), timeout=30) as client, client.makefile("rb") as reader:
        client.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + encode_frame(settings_type, 0, 0, b"")
            + encode_frame(headers_type, end_headers, 1, block.encode("ascii"))
            + encode_frame(data_type, end_stream, 1, b"\x01" + len(payload).to_bytes(4) + payload)
        )
        for _ in range(100):  # a few SETTINGS and WINDOW_UPDATE frames come first
            frame_header = reader.read(9)
            content = reader.read(int.from_bytes(frame_header[:3]))
            if frame_header[3] == headers_type:
                return content
    pytest.fail("the server sent no HEADERS frame")


@pytest.mark.parametrize("coding", ["zstd", "snappy"])
def test_unsupported_grpc_encoding_is_counted_in_status(tenant, coding):
    payload = zstd.compress(make_traces(make_tool_span()).SerializeToString())
    for _ in range(20):
        assert b"grpc-encoding" in export_with_grpc_encoding(tenant, coding, payload)
    wait_until(lambda: sum(rejection["count"] for rejection in get_ingest_counters(tenant)["refusals"]) == 20)
    (rejection,) = get_ingest_counters(tenant)["refusals"]
    assert "compression other than gzip or deflate" in rejection["reason"]
    assert list_audited_tools(tenant) == []


def test_zstd_request_is_limited_by_inflated_and_compressed_size(ledger):
    ledger.write_settings("[intake]\nmax_request_bytes = 100000\n")
    skippable_frame = b"\x50\x2a\x4d\x18" + (60_000).to_bytes(4, "little") + bytes(60_000)
    bodies = zstd.compress(bytes(60_000)) * 2, iter([skippable_frame] * 2)
    with ledger.start_server() as server:
        for body in bodies:
            assert otlp.post_otlp(server.http, body, headers={"content-encoding": "zstd"}).status_code == 413


def test_http_allows_only_post(server):
    reply = httpx.get(f"{server.http}/v1/traces", trust_env=False)
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")


def test_grpc_answers_undecodable_request_with_invalid_argument(tenant):
    with grpc.insecure_channel(tenant.server.grpc) as channel:
        call = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        error = catch_rpc_error(
            lambda: call(b"\xff\xff", metadata=[("authorization", f"Bearer {tenant.ingest_token}")])
        )
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "not OTLP protobuf" in error.details()


def test_receivers_accept_large_requests_and_truncate_values(tenant):
    large_attributes = {"gen_ai.tool.call.result": "r" * 5 * MIB, "gen_ai.response.id": "i" * 1_200_000}
    export_grpc(
        tenant.server.grpc, make_traces(make_tool_span("grpc", large_attributes)), token=tenant.ingest_token
    )
    body = gzip.compress(make_traces(make_tool_span("http", large_attributes)).SerializeToString())
    assert post_as_tenant(tenant, body, headers={"content-encoding": "gzip"}).status_code == 200
    assert list_audited_tools(tenant) == ["grpc", "http"]
    for row in select_tenant_rows(tenant, "otel_traces", "SpanAttributes['gen_ai.response.id'] AS id"):
        assert len(row["id"]) == 4096
        assert "[shortened from 1200000 characters" in row["id"]


def test_request_inflating_past_limit_is_not_retryable(tenant):
    oversized_request = make_traces(make_span("s", {"k": "x" * 65 * MIB}))
    reply = post_as_tenant(
        tenant, gzip.compress(oversized_request.SerializeToString(), 1), headers={"content-encoding": "gzip"}
    )
    assert reply.status_code == 413
    assert "max_request_bytes" in status_pb2.Status.FromString(reply.content).message
    error = catch_rpc_error(
        lambda: export_grpc(
            tenant.server.grpc,
            oversized_request,
            token=tenant.ingest_token,
            compression=grpc.Compression.Gzip,
        )
    )
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "google.rpc.retryinfo-bin" not in dict(error.trailing_metadata())
    tenant.send_requests(make_traces(make_tool_span("after")))
    assert list_audited_tools(tenant) == ["after"]
    assert len(get_ingest_counters(tenant)["refusals"]) == 2


def test_overload_reply_has_retry_delay_in_every_form(ledger):
    ledger.write_settings("[intake]\nmax_request_bytes = 100000\nmax_inflight_bytes = 100000\n")
    message = make_traces(make_tool_span("t", {"padding": "x" * 50_000}))

    def get_rejection():
        reply = otlp.post_otlp(server.http, message)
        return None if reply.status_code == 200 else reply

    with ledger.start_server() as server:
        with socket.create_connection(("localhost", urlsplit(server.http).port)) as slow_client:
            request_head = (
                "POST /v1/traces HTTP/1.1\r\nHost: localhost\r\n"
                f"Content-Type: {PROTOBUF_CONTENT_TYPE}\r\nContent-Length: 99999\r\n\r\n"
            )
            slow_client.sendall(request_head.encode() + b"\0" * 90_000)
            reply = wait_until(get_rejection)  # once the server has read the slow client's bytes
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
            error = catch_rpc_error(lambda: export_grpc(server.grpc, message))
        assert error.code() == grpc.StatusCode.UNAVAILABLE
        trailers = dict(error.trailing_metadata())
        assert (
            error_details_pb2.RetryInfo.FromString(trailers["google.rpc.retryinfo-bin"]).retry_delay.seconds
            == 1
        )
        details = status_pb2.Status.FromString(trailers["grpc-status-details-bin"]).details
        assert details[0].Is(error_details_pb2.RetryInfo.DESCRIPTOR)
        wait_until(lambda: otlp.post_otlp(server.http, message).status_code == 200)
        assert len(server.call_operation("audit.list")) == 1


def test_http_rejects_browser_request_without_token(ledger):
    with ledger.start_server() as server:
        assert (
            otlp.post_otlp(
                server.http, make_traces(make_span()), headers={"origin": "http://page.test"}
            ).status_code
            == 403
        )
        assert otlp.post_otlp(server.http, make_traces(make_span())).status_code == 200


def test_receivers_bind_ipv4_and_ipv6_loopback(tenant):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    for host in ("127.0.0.1", "[::1]"):
        export_grpc(
            tenant.server.grpc.replace("localhost", host),
            make_traces(make_tool_span()),
            token=tenant.ingest_token,
        )
        otlp.post_otlp(
            tenant.server.http.replace("localhost", host),
            make_traces(make_tool_span()),
            token=tenant.ingest_token,
        )
    assert len(list_audited_tools(tenant)) == 4


DEFAULT_SDK_AGENT = """
from importlib import import_module
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

for transport in ("grpc", "http"):
    package = f"opentelemetry.exporter.otlp.proto.{transport}"
    spans, logs = TracerProvider(), LoggerProvider()
    spans.add_span_processor(BatchSpanProcessor(import_module(f"{package}.trace_exporter").OTLPSpanExporter()))
    logs.add_log_record_processor(BatchLogRecordProcessor(import_module(f"{package}.log_exporter").OTLPLogExporter()))
    metric_exporter = import_module(f"{package}.metric_exporter").OTLPMetricExporter()
    metrics = MeterProvider([PeriodicExportingMetricReader(metric_exporter)])
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": transport}
    with spans.get_tracer("agent").start_as_current_span("execute_tool", attributes=tool):
        logs.get_logger("agent").emit(attributes={"spanledger.event.type": "commit"})
    metrics.get_meter("agent").create_counter("calls").add(1)
    for provider in (spans, logs, metrics):
        provider.shutdown()
"""


def test_default_sdk_reaches_default_server(ledger):
    for port in (4317, 4318):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            pytest.skip(f"port {port} is in use")
    process = ledger.start_command("serve", "--json", "--console", "localhost:0")
    try:
        assert json.loads(process.stdout.readline())["grpc"].endswith(":4317")
        agent = subprocess.run(
            [sys.executable, "-c", DEFAULT_SDK_AGENT],
            env=build_environment(),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (agent.returncode, agent.stderr) == (0, "")
        assert [row["type"] for row in ledger.run_json("audit", "list")] == ["effect", "commit"] * 2
        assert ledger.run_json("status")[0]["tenants"][0]["received"]["metrics_not_stored"] == 2
    finally:
        process.terminate()
        process.communicate(timeout=40)
