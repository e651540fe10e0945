"""Measure start-up times, and the latency of acknowledging one event on an idle and on a loaded server."""

import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.support.clients import send_grpc
from benchmarks.support.resources import describe_machine
from benchmarks.support.server import run_server, time_command
from benchmarks.support.workload import Workload

REPEAT_COUNT = 5
SPANS_PER_REQUEST = 512
PROBES_PER_SECOND = 50
LOAD_SECONDS = 15
LOAD_CLIENT_COUNT = 8
PROBE_CLIENT_COUNT = 32


def limit_rate(payloads: Iterable[bytes], payloads_per_second: float) -> Iterator[bytes]:
    start_time = time.monotonic()
    for index, payload in enumerate(payloads):
        time.sleep(max(start_time + index / payloads_per_second - time.monotonic(), 0))
        yield payload


def format_latencies(latencies: list[float]) -> str:
    percentiles = statistics.quantiles(latencies, n=100)
    return f"median {percentiles[49] * 1000:.1f} ms, p99 {percentiles[98] * 1000:.1f} ms"


def measure_startup(directory: Path) -> None:
    ready_durations = []
    for index in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        with run_server(directory / str(index)):
            ready_durations.append(time.perf_counter() - start_time)
    print(f"serve, until ready: {statistics.median(ready_durations):.2f} s")
    for arguments in (["--help"], ["audit", "key", "--data-dir", directory / "0"]):
        seconds = statistics.median(time_command(*arguments).seconds for _ in range(REPEAT_COUNT))
        print(f"{' '.join(map(str, arguments[:2]))}: {seconds:.2f} s")


def measure_acknowledgements(data_directory: Path) -> None:
    """Send one-event requests to an idle server, and then during a load of half its peak rate."""
    workload = Workload()
    with run_server(data_directory) as server:
        address = server.grpc_address
        send_grpc(address, workload.generate_payloads(16, SPANS_PER_REQUEST), LOAD_CLIENT_COUNT)
        server.wait_for_spool_drain()
        latencies = send_grpc(address, list(workload.generate_audit_payloads(500, 1)), client_count=1)
        print("one event, idle:", format_latencies(latencies))

        burst = list(workload.generate_payloads(200, SPANS_PER_REQUEST))
        start_time = time.perf_counter()
        send_grpc(address, burst, LOAD_CLIENT_COUNT)
        load_rate = len(burst) / (time.perf_counter() - start_time) / 2
        load = list(workload.generate_payloads(int(load_rate * LOAD_SECONDS), SPANS_PER_REQUEST))
        probes = list(workload.generate_audit_payloads(PROBES_PER_SECOND * LOAD_SECONDS, 1))
        with ThreadPoolExecutor(1) as pool:
            load_future = pool.submit(send_grpc, address, limit_rate(load, load_rate), LOAD_CLIENT_COUNT)
            latencies = send_grpc(address, limit_rate(probes, PROBES_PER_SECOND), PROBE_CLIENT_COUNT)
            load_future.result()  # raises if the load failed, which would make the latencies too low
        print(f"one event, under {load_rate * SPANS_PER_REQUEST:,.0f} spans/s:", format_latencies(latencies))


def main() -> None:
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        measure_startup(Path(directory))
        measure_acknowledgements(Path(directory, "acknowledgements"))


if __name__ == "__main__":
    main()
