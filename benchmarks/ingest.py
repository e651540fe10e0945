"""Compare ingest throughput, until every span is stored, with Rotel writing to the same ClickHouse engine."""

import argparse
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from benchmarks.support.clients import post_http, send_grpc
from benchmarks.support.resources import MIB, ResourceMonitor, describe_machine
from benchmarks.support.server import run_server, time_command, wait_until
from benchmarks.support.third_party import ThirdPartyPackage, ensure_virtualenv, get_base_prefix
from benchmarks.support.workload import Workload, to_json_payload
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.records import Encoding, Signal
from spanledger_storage import ClickHouse

SPANS_PER_REQUEST = 512
WARM_UP_REQUEST_COUNT = 16
CLIENT_COUNT = 8
ROTEL = ThirdPartyPackage("rotel", "rotel==0.0.1a15", python_version="3.13")
# The configuration that each other one is compared with.
BASELINES = {"keep-all": "rotel", "default": "rotel", "json": "keep-all"}


class IngestResult(NamedTuple):
    spans_per_second: float
    cpu_microseconds_per_span: float
    peak_bytes: int
    summary_seconds: float | None = None  # from when the spans are stored until a report includes them all


def measure_ingest(
    payloads: Sequence[bytes], store_payloads: Callable[[Sequence[bytes]], None], *pids: int
) -> IngestResult:
    """Time `store_payloads` after a warm-up, while monitoring the processes `pids`."""
    store_payloads(payloads[:WARM_UP_REQUEST_COUNT])
    with ResourceMonitor(*pids) as usage:
        start_time = time.perf_counter()
        store_payloads(payloads[WARM_UP_REQUEST_COUNT:])
        seconds = time.perf_counter() - start_time
    span_count = (len(payloads) - WARM_UP_REQUEST_COUNT) * SPANS_PER_REQUEST
    return IngestResult(span_count / seconds, usage.cpu_seconds / span_count * 1e6, usage.peak_bytes)


def measure_spanledger(
    data_directory: Path, payloads: Sequence[bytes], *, keep_all: bool, as_json: bool = False
) -> IngestResult:
    """Send `payloads` as protobuf over gRPC or, with `as_json`, as JSON over HTTP."""
    with run_server(data_directory, *(["--keep-all"] if keep_all else [])) as server:

        def store_payloads(batch: Sequence[bytes]) -> None:
            if as_json:
                requests = [OtlpRequest(Signal.TRACES, Encoding.JSON, payload) for payload in batch]
                post_http(server.http_url, requests, CLIENT_COUNT)
            else:
                send_grpc(server.grpc_address, batch, CLIENT_COUNT)
            server.wait_for_spool_drain()

        result = measure_ingest(payloads, store_payloads, server.process.pid)
        with ResourceMonitor(server.process.pid) as usage:
            summary_seconds = time_command("report", "usage", "--data-dir", data_directory).seconds
        sent_count = len(payloads) * SPANS_PER_REQUEST
        (tenant_status,) = server.run_json("status")[0]["tenants"]
        event_count = tenant_status["received"]["audit_events"]
        stored_count = int(server.run_command("sql", "SELECT count() FROM otel_traces", "--format", "TSV"))
    if event_count < sent_count // 3 or (keep_all and stored_count != sent_count):
        raise RuntimeError(
            f"sent {sent_count} spans, but stored {stored_count} and {event_count} audit events"
        )
    return result._replace(
        peak_bytes=max(result.peak_bytes, usage.peak_bytes), summary_seconds=summary_seconds
    )


def measure_rotel(data_directory: Path, payloads: Sequence[bytes]) -> IngestResult:
    virtualenv = ensure_virtualenv(ROTEL)
    executable = next(virtualenv.glob("lib/*/site-packages/rotel/rotel-agent"))
    # The executable embeds Python, and links to the shared library of its wheel's version.
    python_prefix = get_base_prefix(virtualenv)
    environment = {"LD_LIBRARY_PATH": str(python_prefix / "lib"), "PYTHONHOME": str(python_prefix)}
    # Report a missing library now, and not as an export that times out.
    subprocess.run([executable, "--version"], check=True, stdout=subprocess.DEVNULL, env=environment)
    with ClickHouse(data_directory) as clickhouse:
        clickhouse.execute_statement("CREATE DATABASE otel")
        table_ddl = Path(__file__).with_name("stock_table.sql").read_text()
        clickhouse.execute_statement(table_ddl.replace("otel_traces", "otel.otel_traces"))
        engine_url, grpc_address = urlsplit(clickhouse.url), _find_free_address()
        options = {
            "otlp-grpc-endpoint": grpc_address,
            "otlp-http-endpoint": _find_free_address(),
            "exporter": "clickhouse",
            "clickhouse-exporter-endpoint": f"http://{engine_url.hostname}:{engine_url.port}",
            "clickhouse-exporter-user": engine_url.username,
            "clickhouse-exporter-password": engine_url.password,
            "clickhouse-exporter-compression": "none",
        }
        command = [str(executable), "start", *(f"--{name}={value}" for name, value in options.items())]

        def count_stored_spans() -> int:
            return int(clickhouse.select_rows("SELECT count() AS spans FROM otel.otel_traces")[0]["spans"])

        def store_payloads(batch: Sequence[bytes]) -> None:
            expected_count = count_stored_spans() + len(batch) * SPANS_PER_REQUEST
            send_grpc(grpc_address, batch, CLIENT_COUNT)
            wait_until(
                lambda: count_stored_spans() >= expected_count, f"Rotel to store {expected_count} spans"
            )

        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
            try:
                child_pids = [child.pid for child in psutil.Process().children()]  # Rotel and the engine
                return measure_ingest(payloads, store_payloads, *child_pids)
            finally:
                process.terminate()


def _find_free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def format_result(result: IngestResult) -> str:
    return (
        f"{result.spans_per_second:9,.0f} spans/s {result.cpu_microseconds_per_span:6.1f} µs of CPU per span"
        f" {result.peak_bytes // MIB:6} MiB"
    ) + ("" if result.summary_seconds is None else f", summaries {result.summary_seconds:.1f} s later")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="json sends a quarter as many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=("rotel", "keep-all", "default", "json"))
    options = parser.parse_args()
    if options.requests < 4:
        parser.error("--requests must be at least 4")

    print(f"{describe_machine()}; {options.requests} requests of {SPANS_PER_REQUEST} spans", flush=True)
    payloads = list(Workload().generate_payloads(options.requests + WARM_UP_REQUEST_COUNT, SPANS_PER_REQUEST))

    @cache
    def get_json_payloads() -> list[bytes]:
        return list(map(to_json_payload, payloads[: WARM_UP_REQUEST_COUNT + options.requests // 4]))

    configurations: dict[str, Callable[[Path], IngestResult]] = {
        "rotel": lambda path: measure_rotel(path, payloads),
        "keep-all": lambda path: measure_spanledger(path, payloads, keep_all=True),
        "default": lambda path: measure_spanledger(path, payloads, keep_all=False),
        "json": lambda path: measure_spanledger(path, get_json_payloads(), keep_all=True, as_json=True),
    }
    rates_by_name: dict[str, list[float]] = {name: [] for name in options.only or configurations}
    for _ in range(options.rounds):
        for name, rates in rates_by_name.items():
            with tempfile.TemporaryDirectory() as directory:
                result = configurations[name](Path(directory, "data"))
            rates.append(result.spans_per_second)
            print(f"{name:10} {format_result(result)}", flush=True)
    median_rates = {name: statistics.median(rates) for name, rates in rates_by_name.items()}
    for name, rate in median_rates.items():
        baseline = BASELINES.get(name)
        ratio = f", {rate / median_rates[baseline]:.2f} times {baseline}" if baseline in median_rates else ""
        print(f"median of {name}: {rate:,.0f} spans/s{ratio}")


if __name__ == "__main__":
    main()
