"""Send agent traffic at a constant rate, and check that the server's memory does not grow."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.clients import send_grpc
from benchmarks.support.resources import MIB, ResourceMonitor, describe_machine
from benchmarks.support.server import ServerProcess, run_server
from benchmarks.support.workload import Workload

SPANS_PER_REQUEST = 250
CLIENT_COUNT = 2
INTERVAL_COUNT = 20
MAX_MEMORY_GROWTH = 0.10  # from the second quarter of the run to the last; the first is the warm-up


class IntervalResult(NamedTuple):
    span_count: int
    seconds: float
    peak_bytes: int
    max_latency_seconds: float


def send_load(server: ServerProcess, spans_per_second: int, seconds: int) -> Iterator[IntervalResult]:
    """Send traffic for `seconds`, and yield the result of each of INTERVAL_COUNT equal intervals."""
    requests_per_second = max(spans_per_second // SPANS_PER_REQUEST, 1)
    payloads = Workload().generate_payloads(requests_per_second * seconds, SPANS_PER_REQUEST)
    for _ in range(INTERVAL_COUNT):
        start_time, latencies = time.monotonic(), []
        with ResourceMonitor(server.process.pid) as usage:
            for second in range(seconds // INTERVAL_COUNT):
                if time.monotonic() > start_time + seconds / INTERVAL_COUNT:
                    break  # the machine cannot sustain the rate
                batch = list(islice(payloads, requests_per_second))
                latencies += send_grpc(server.grpc_address, batch, CLIENT_COUNT)
                time.sleep(max(start_time + second + 1 - time.monotonic(), 0))
        span_count = len(latencies) * SPANS_PER_REQUEST
        yield IntervalResult(span_count, time.monotonic() - start_time, usage.peak_bytes, max(latencies))


def measure_disk_usage(server: ServerProcess) -> dict[str, int]:
    """Return the bytes on disk of each store."""
    parts_query = "SELECT sum(bytes_on_disk) AS bytes FROM system.parts WHERE active"
    return {
        "audit log": sum(path.stat().st_size for path in server.data_directory.glob("logs/*/*")),
        "ClickHouse": server.run_json("sql", parts_query)[0]["bytes"],
    }


def check_memory_growth(intervals: list[IntervalResult]) -> bool:
    """Print the growth in memory over `intervals`, and return whether it is within MAX_MEMORY_GROWTH."""
    quarter_length = len(intervals) // 4
    early_bytes, late_bytes = (
        statistics.median(interval.peak_bytes for interval in quarter)
        for quarter in (intervals[quarter_length : 2 * quarter_length], intervals[-quarter_length:])
    )
    growth = late_bytes / early_bytes - 1
    is_flat = growth <= MAX_MEMORY_GROWTH
    print(
        f"Memory is {'flat' if is_flat else 'NOT flat'}: {early_bytes / MIB:.0f} MiB in the second quarter, "
        f"{late_bytes / MIB:.0f} MiB in the last ({growth:+.1%}; the limit is {MAX_MEMORY_GROWTH:+.0%})."
    )
    return is_flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument(
        "--rate", type=int, default=2000, help=f"spans per second, in multiples of {SPANS_PER_REQUEST}"
    )
    options = parser.parse_args()
    if options.minutes < 1:
        parser.error("--minutes must be at least 1")

    print(f"{describe_machine()}. Memory is the peak resident size of the server and its children, summed.")
    print("seconds  spans/s  memory MiB  max latency ms")
    intervals: list[IntervalResult] = []
    elapsed_seconds = 0.0
    with tempfile.TemporaryDirectory() as directory, run_server(Path(directory), "--keep-all") as server:
        for interval in send_load(server, options.rate, options.minutes * 60):
            intervals.append(interval)
            elapsed_seconds += interval.seconds
            print(
                f"{elapsed_seconds:7.0f}  {interval.span_count / interval.seconds:7.0f}  "
                f"{interval.peak_bytes / MIB:10.0f}  {interval.max_latency_seconds * 1000:14.0f}",
                flush=True,
            )
        stored_count = server.run_json("sql", "SELECT count() AS spans FROM otel_traces")[0]["spans"]
        disk_usage = measure_disk_usage(server)

    sent_count = sum(interval.span_count for interval in intervals)
    print(
        f"{sent_count:,} spans sent at {sent_count / elapsed_seconds:,.0f} per second "
        f"(--rate {options.rate}); {stored_count:,} stored."
    )
    sizes = (f"{store} {size_bytes / sent_count:.0f}" for store, size_bytes in disk_usage.items())
    print("Bytes on disk per span:", ", ".join(sizes))
    return 0 if check_memory_growth(intervals) and stored_count == sent_count else 1


if __name__ == "__main__":
    sys.exit(main())
