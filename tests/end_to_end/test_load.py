"""Under many tenants or connections, slow clients and huge requests, the server's memory is bounded."""

import asyncio
import gzip
import os
import resource
import shutil
import socket
import threading
from collections import Counter
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import grpc
import psutil
import pytest

from spanledger_collector.limits.settings import MIB
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.auth.roles import Role
from tests.support.otlp import (
    PROTOBUF_CONTENT_TYPE,
    encode_delimited_field,
    export_grpc,
    make_span,
    make_tool_span,
    make_traces,
    post_otlp,
)
from tests.support.server import LocalInstance, wait_until
from tests.support.stored import query_server, select_tenant_rows

EXPORT_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
UNSHARED_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
MEMORY_LIMIT_BYTES = 1024 * MIB
SETTINGS = """
[intake]
workers = 1
[tenants.unsampled.sampling]
keep_all = false
spans_per_second = 1
[tenants.capped.quota]
records_per_second = 10
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    ledger = LocalInstance(tmp_path_factory.mktemp("load"))
    ledger.write_settings(SETTINGS)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))  # the usual default
        server_process = stack.enter_context(ledger.start_server("--keep-all"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
        yield server_process
        server_process.kill_process()  # faster than closing every log


def measure_memory(server):
    """Return the resident bytes of each process of `server` by pid, excluding mapped files."""
    parent, sizes = psutil.Process(server.process.pid), {}
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.Error):
            memory_info = process.memory_info()
            sizes[process.pid] = memory_info.rss - getattr(memory_info, "shared", 0)
    return sizes


@contextmanager
def assert_memory_bounded(server):
    """Assert that the memory of `server` stays below MEMORY_LIMIT_BYTES during the block."""
    samples, done = [0], threading.Event()

    def sample_memory():
        while not done.wait(0.1):
            samples.append(sum(measure_memory(server).values()))

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    assert max(samples) < MEMORY_LIMIT_BYTES


def build_request_head(token, length, *extra_headers):
    lines = (
        "POST /v1/traces HTTP/1.1",
        "Host: localhost",
        f"Authorization: Bearer {token}",
        f"Content-Type: {PROTOBUF_CONTENT_TYPE}",
    )
    return "\r\n".join((*lines, f"Content-Length: {length}", *extra_headers, "", "")).encode()


def connect_http(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.http).port), timeout=90)


def export_concurrently(tenant, payloads, **options):
    """Send each of `payloads` on its own connection, all at once, and return their status code names."""

    async def export_payload(payload):
        async with grpc.aio.insecure_channel(tenant.server.grpc, UNSHARED_CHANNEL_OPTIONS) as channel:
            call = channel.unary_unary(EXPORT_METHOD)(
                payload, timeout=90, metadata=[("authorization", f"Bearer {tenant.ingest_token}")], **options
            )
            return (await call.code()).name

    async def export_all():
        return await asyncio.gather(*map(export_payload, payloads))

    return asyncio.run(export_all())


def test_rate_limit_rejects_only_its_tenant(server, tenant):
    limited_tenant = server.create_tenant("capped")
    limited_tenant.send_requests(make_traces(*(make_span() for _ in range(200))))
    rejection = post_otlp(server.http, make_traces(make_span()), token=limited_tenant.ingest_token)
    assert (rejection.status_code, rejection.headers["retry-after"]) == (503, "1")
    assert b"quota.records_per_second" in rejection.content
    tenant.send_requests(make_traces(make_span()))


def test_largest_request_is_stored_and_its_memory_released(server):
    tenant = server.create_tenant("unsampled")  # --keep-all overrides its settings

    def make_request(span_count):
        message = make_traces(*[make_span("big", {"step.state": "x" * 1930})] * span_count)
        for span in message.resource_spans[0].scope_spans[0].spans:
            span.span_id = os.urandom(8)
        return message

    # Warm up: start the worker, the spool exporter and the summary worker, and their imports.
    tenant.send_requests(make_request(100))
    tenant.call_operation("report", name="usage")
    baseline, huge_request = measure_memory(server), make_request(33_000)
    assert 63 * MIB < huge_request.ByteSize() <= 64 * MIB
    with assert_memory_bounded(server):
        export_grpc(server.grpc, huge_request, token=tenant.ingest_token)
    python_pids = [pid for pid in baseline if "clickhouse" not in " ".join(psutil.Process(pid).cmdline())]
    # The server may keep the buffers in which it exported the rows, but no copy of the request.
    allowed_growth = dict.fromkeys(python_pids, 24 * MIB) | {server.process.pid: 56 * MIB}
    wait_until(
        lambda: all(measure_memory(server)[pid] < baseline[pid] + allowed_growth[pid] for pid in python_pids)
    )
    assert query_server(server, "SELECT count() AS spans FROM otel_traces WHERE SpanName = 'big'") == [
        {"spans": 33_100}
    ]


def test_thousand_connections_are_served_on_each_transport(server, tenant):
    spans = [make_span("concurrent", {"padding": "x" * 15_000}) for _ in range(2000)]
    payloads = [make_traces(span).SerializeToString() for span in spans]
    http_payloads, grpc_payloads = payloads[:1000], payloads[1000:]
    with assert_memory_bounded(server), ExitStack() as stack:
        clients = [stack.enter_context(connect_http(server)) for _ in http_payloads]
        for client, payload in zip(clients, http_payloads, strict=True):
            client.sendall(build_request_head(tenant.ingest_token, len(payload)) + payload[:-1])
        for client, payload in zip(clients, http_payloads, strict=True):
            client.sendall(payload[-1:])
        # With their overhead, they reserve 30 MiB of the tenant's 112, so none may be rejected.
        assert Counter(client.recv(12)[-3:] for client in clients) == {b"200": 1000}
        codes = export_concurrently(tenant, grpc_payloads)
    # A call is rejected if 896 others wait for a read slot, or if it waits 5 s. Its retry must succeed.
    assert set(codes) <= {"OK", "UNAVAILABLE"}
    assert codes.count("OK") >= 500
    retries = [payload for payload, code in zip(grpc_payloads, codes, strict=True) if code != "OK"]
    assert export_concurrently(tenant, retries) == ["OK"] * len(retries)
    stored_ids = [row["SpanId"] for row in select_tenant_rows(tenant, "otel_traces", "SpanId")]
    assert stored_ids == sorted(span.span_id.hex() for span in spans)
    tenant.send_requests(make_traces(make_span()))


def test_slow_clients_exhaust_only_their_tenants_share(server, tenant):
    slow_tenant, release = server.create_tenant(), threading.Event()

    def iter_no_messages():
        release.wait(120)
        yield from ()

    baseline = measure_memory(server)[server.process.pid]
    with assert_memory_bounded(server), ExitStack() as stack:
        for _ in range(130):
            stack.enter_context(connect_http(server)).sendall(
                build_request_head(slow_tenant.ingest_token, 2 * MIB) + bytes(MIB)
            )
        channel = stack.enter_context(grpc.insecure_channel(server.grpc, UNSHARED_CHANNEL_OPTIONS))
        stack.callback(release.set)
        metadata = [("authorization", f"Bearer {slow_tenant.ingest_token}")]
        stalled_calls = [
            channel.stream_unary(EXPORT_METHOD).future(iter_no_messages(), metadata=metadata)
            for _ in range(6)
        ]
        large_request = make_traces(make_span("served", {"padding": "x" * 4 * MIB}))
        wait_until(
            lambda: post_otlp(server.http, large_request, token=slow_tenant.ingest_token).status_code == 503
        )
        tenant.send_requests(large_request)
        export_grpc(server.grpc, large_request, token=tenant.ingest_token, timeout=10)
        rejection = wait_until(
            lambda: next((call.exception() for call in stalled_calls if call.done()), None)
        )
    assert rejection.code() == grpc.StatusCode.UNAVAILABLE
    assert "too slowly" in rejection.details()
    wait_until(lambda: measure_memory(server)[server.process.pid] < baseline + 40 * MIB)


@pytest.mark.parametrize("coding", ["gzip", "zstd"])
def test_concurrent_requests_inflating_past_limit_are_rejected(server, tenant, coding):
    oversized_payload = encode_delimited_field(1, bytes(65 * MIB))
    compressed = {"gzip": gzip.compress, "zstd": zstd.compress}[coding](oversized_payload, 1)

    def post_compressed(_):
        headers = {"content-encoding": coding}
        return post_otlp(server.http, compressed, token=tenant.ingest_token, headers=headers).status_code

    with assert_memory_bounded(server), ThreadPoolExecutor(6) as pool:
        assert {413} <= {*pool.map(post_compressed, range(6)), post_compressed(0)} <= {413, 503}
        assert (
            export_concurrently(tenant, [oversized_payload] * 2, compression=grpc.Compression.Gzip)
            == ["RESOURCE_EXHAUSTED"] * 2
        )
    tenant.send_requests(make_traces(make_span()))


def test_five_hundred_tenants_are_served_concurrently(server):
    template_tenant, payload = (
        server.create_tenant("model"),
        make_traces(make_tool_span()).SerializeToString(),
    )
    tokens = []
    with closing(AccessRegistry(server.path / "state" / "access.sqlite")) as registry:
        for name in (f"load-{number}" for number in range(500)):  # copied, which saves a dozen fsyncs each
            for directory in ("logs", "keys"):
                shutil.copytree(
                    server.path / directory / template_tenant.name, server.path / directory / name
                )
            registry.add_tenant(name)
            tokens.append(registry.add_token(Role.INGEST, name, "", "", None)[1])

    with assert_memory_bounded(server), ExitStack() as stack:
        clients = [stack.enter_context(connect_http(server)) for _ in tokens]
        for client, token in zip(clients, tokens, strict=True):
            client.sendall(build_request_head(token, len(payload)) + payload)
        assert {client.recv(12)[-3:] for client in clients} == {b"200"}
        query = "SELECT uniqExact(Tenant) AS tenants FROM otel_traces WHERE Tenant LIKE 'load-%'"
        assert query_server(server, query) == [{"tenants": 500}]
