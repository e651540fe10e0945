"""Compare ingest, `audit verify` and `audit export` on a very large log with the same on a small one."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support.clients import send_grpc
from benchmarks.support.resources import describe_machine
from benchmarks.support.server import run_server, time_command
from benchmarks.support.workload import Workload
from spanledger_audit.events import Facts, Identities
from spanledger_audit.model.encoding import EncodedEntry, EntryEncoder
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_server.app.root import open_writer
from spanledger_server.auth.roles import DEFAULT_TENANT
from spanledger_server.data_directory import DataDir

EVENTS_PER_BATCH = 4096
EVENTS_PER_RUN = 8
EVENTS_PER_SECOND = 1000  # of simulated time
KEY_BYTES = 16  # of a dedup key, after its timestamp
REQUEST_COUNT = 400
WARM_UP_REQUEST_COUNT = 16
SPANS_PER_REQUEST = 512
CLIENT_COUNT = 8


def populate_log(data_directory: Path, event_count: int) -> None:
    """Append `event_count` events to a new log, with timestamps that end at the current time."""
    data_dir = DataDir(data_directory)
    data_dir.ensure_layout()
    with open_writer(data_dir) as writer:
        log = writer.tenants.get_log(DEFAULT_TENANT)
        encoder, first_second = EntryEncoder(log.secrets), int(time.time()) - event_count // EVENTS_PER_SECOND
        for start_index in range(0, event_count, EVENTS_PER_BATCH):
            batch = _build_batch(encoder, first_second + start_index // EVENTS_PER_SECOND)
            log.append_events(batch[: event_count - start_index])
            print(f"\rwriting: {start_index:,} of {event_count:,}", end="", file=sys.stderr)
    print(file=sys.stderr)


def _build_batch(encoder: EntryEncoder, second: int) -> list[tuple[bytes, list[EncodedEntry]]]:
    """Build events with distinct dedup keys. A run's events share one body, as encoding is not measured."""
    random_bytes, key_prefix = os.urandom(EVENTS_PER_BATCH * KEY_BYTES), second.to_bytes(4)
    keys = [
        key_prefix + random_bytes[offset : offset + KEY_BYTES]
        for offset in range(0, len(random_bytes), KEY_BYTES)
    ]
    entries_by_run = []
    for key in keys[::EVENTS_PER_RUN]:
        trace_id = key[-KEY_BYTES:].hex()
        facts = Facts("effect", "mapped", trace_id, second * NS_PER_SECOND, tool="search", trace_id=trace_id)
        entries_by_run.append([encoder.encode_event(facts, Identities())])
    return [(key, entries_by_run[index // EVENTS_PER_RUN]) for index, key in enumerate(keys)]


def measure_ingest_rate(data_directory: Path, payloads: list[bytes]) -> float:
    """Return the spans stored per second, after a warm-up."""
    timed_payloads = payloads[WARM_UP_REQUEST_COUNT:]
    with run_server(data_directory, "--keep-all") as server:
        send_grpc(server.grpc_address, payloads[:WARM_UP_REQUEST_COUNT], CLIENT_COUNT)
        server.wait_for_spool_drain()
        start_time = time.perf_counter()
        send_grpc(server.grpc_address, timed_payloads, CLIENT_COUNT)
        server.wait_for_spool_drain()
        return len(timed_payloads) * SPANS_PER_REQUEST / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000, help="the size of the large log")
    parser.add_argument("--requests", type=int, default=REQUEST_COUNT, help="sent to each log")
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        small_directory, large_directory = Path(directory, "small"), Path(directory, "large")
        populate_log(large_directory, options.records)
        request_count = WARM_UP_REQUEST_COUNT + options.requests
        payloads = list(Workload().generate_payloads(request_count, SPANS_PER_REQUEST))
        baseline_rate = measure_ingest_rate(small_directory, payloads)
        rate = measure_ingest_rate(large_directory, payloads)
        ratio = f"{rate / baseline_rate:.2f} times an empty log's"
        print(f"ingest into {options.records:,} records: {rate:,.0f} spans/s, {ratio}", flush=True)
        for command in ("verify", "export"):
            for data_directory in (small_directory, large_directory):
                destination = [data_directory.with_suffix(".export")] if command == "export" else []
                result = time_command("audit", command, *destination, "--json", "--data-dir", data_directory)
                entry_count = json.loads(result.output)["size"]
                memory = f"a peak of {result.peak_mib:.0f} MiB in all its processes"
                print(f"{command} of {entry_count:,} entries: {result.seconds:.1f} s, {memory}", flush=True)


if __name__ == "__main__":
    main()
