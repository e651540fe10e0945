"""Measure ingest of other traffic shapes: captured requests, tiny requests, huge prompts, many tenants."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.support.captures import CAPTURES_DIRECTORY, load_captures
from benchmarks.support.clients import create_http_client, post_http, send_grpc
from benchmarks.support.resources import MIB, ResourceMonitor, describe_machine
from benchmarks.support.server import ServerProcess, run_server
from benchmarks.support.workload import Workload

CLIENT_COUNT = 8
CAPTURE_COPY_COUNT = 40
TENANT_COUNT = 100


@contextmanager
def measure_ingest(server: ServerProcess, label: str, record_count: int, size_bytes: int) -> Iterator[None]:
    """Measure from the start of the block until its records are stored, and print the rates."""
    with ResourceMonitor(server.process.pid) as usage:
        start_time = time.perf_counter()
        yield
        server.wait_for_spool_drain()
        seconds = time.perf_counter() - start_time
    print(
        f"{label:24} {record_count / seconds:9,.0f} records/s {size_bytes / seconds / 1e6:6.1f} MB/s"
        f" {usage.cpu_seconds / record_count * 1e6:7,.0f} µs of CPU per record"
        f" {usage.peak_bytes // MIB:5} MiB",
        flush=True,
    )


def measure_captures(server: ServerProcess) -> None:
    """Replay the captures over HTTP, in their original encodings and batches."""
    if not (captures := load_captures()):
        print(f"skipping the captures: there are none in {CAPTURES_DIRECTORY}")
        return

    def count_effects() -> int:
        return len(server.run_json("audit", "effects"))

    initial_count = count_effects()
    first_copy = [request for capture in captures for request in capture.copy_requests(0)]
    post_http(server.http_url, first_copy, client_count=1)
    effects_per_copy = count_effects() - initial_count
    requests = [
        request
        for copy_index in range(1, CAPTURE_COPY_COUNT + 1)
        for capture in captures
        for request in capture.copy_requests(copy_index)
    ]
    label = f"{len(captures)} captures, {CAPTURE_COPY_COUNT} times"
    record_count = CAPTURE_COPY_COUNT * sum(capture.record_count for capture in captures)
    with measure_ingest(server, label, record_count, sum(len(request.payload) for request in requests)):
        post_http(server.http_url, requests, CLIENT_COUNT)
    stored_count = count_effects() - initial_count - effects_per_copy
    if not effects_per_copy or stored_count != CAPTURE_COPY_COUNT * effects_per_copy:
        raise RuntimeError(
            f"one copy of the captures has {effects_per_copy} effects, "
            f"but {CAPTURE_COPY_COUNT} copies have {stored_count}"
        )


def measure_tiny_requests(server: ServerProcess) -> None:
    _measure_workload(server, "one span per request", Workload(1), request_count=5000, spans_per_request=1)


def measure_huge_prompts(server: ServerProcess) -> None:
    workload = Workload(2, text_bytes=100_000)
    _measure_workload(server, "prompts of 100 KB", workload, request_count=100, spans_per_request=24)


def _measure_workload(
    server: ServerProcess, label: str, workload: Workload, request_count: int, spans_per_request: int
) -> None:
    payloads = list(workload.generate_payloads(request_count, spans_per_request))
    with measure_ingest(server, label, request_count * spans_per_request, sum(map(len, payloads))):
        send_grpc(server.grpc_address, payloads, CLIENT_COUNT)


def measure_many_tenants(server: ServerProcess) -> None:
    requests_per_tenant, spans_per_request = 10, 64
    workload = Workload(3)
    payloads_by_token = {
        token: list(workload.generate_payloads(requests_per_tenant, spans_per_request))
        for token in _create_tenants(server)
    }

    def send_as_tenant(token: str) -> None:
        send_grpc(server.grpc_address, payloads_by_token[token], client_count=1, token=token)

    span_count = TENANT_COUNT * requests_per_tenant * spans_per_request
    size_bytes = sum(len(payload) for payloads in payloads_by_token.values() for payload in payloads)
    with (
        measure_ingest(server, f"{TENANT_COUNT} tenants", span_count, size_bytes),
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        list(pool.map(send_as_tenant, payloads_by_token))


def _create_tenants(server: ServerProcess) -> Iterator[str]:
    """Create TENANT_COUNT tenants, and yield an ingest token for each."""
    with create_http_client(f"{server.console_url}/api/v1", server.create_token("operator")) as client:
        for index in range(TENANT_COUNT):
            client.post("/tenant.create", json={"name": f"t{index}"}).raise_for_status()
            response = client.post("/token.create", json={"role": "ingest", "tenant": f"t{index}"})
            yield response.raise_for_status().json()["token"]


SCENARIOS = {
    "captures": measure_captures,
    "tiny": measure_tiny_requests,
    "huge": measure_huge_prompts,
    "tenants": measure_many_tenants,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    options = parser.parse_args()
    print(f"{describe_machine()}; a record is a span or a log record", flush=True)
    for name in options.only:
        with tempfile.TemporaryDirectory() as directory, run_server(Path(directory), "--keep-all") as server:
            send_grpc(server.grpc_address, Workload(0).generate_payloads(16), CLIENT_COUNT)
            server.run_command("report", "usage")  # waits until this warm-up is summarized
            SCENARIOS[name](server)


if __name__ == "__main__":
    main()
