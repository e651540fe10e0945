"""Populates a data directory through a real server."""

import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.clients import send_grpc
from benchmarks.support.server import run_server
from benchmarks.support.workload import Workload
from spanledger_cli.demo.fleet import REGRESSED_SERVICE, generate_fleet_requests
from spanledger_server.data_directory import SETTINGS_FILE

CLIENT_COUNT = 4
TOTALS_QUERY = "SELECT (SELECT count() FROM runs), (SELECT count() FROM otel_traces)"
SETTINGS = '[tenants.default.privacy]\nvault = "all"\n'


class PopulatedStore(NamedTuple):
    """A data directory, and values from it that the timed operations take as arguments."""

    data_directory: Path
    size_description: str
    midpoint_time: float  # when half of the requests had been received
    failed_runs: list[str]
    trace_id: str  # of the first failed run
    run_with_content: str


def populate_store(data_directory: Path, fleet_count: int) -> PopulatedStore:
    """Send `fleet_count` demo fleets, each with its own runs.

    The fleet sends no content, so one request of the workload is added to each.
    """
    data_directory.mkdir(mode=0o700)
    (data_directory / SETTINGS_FILE).write_text(SETTINGS)
    print("populating a store", file=sys.stderr)
    workload = Workload()
    payloads = [
        payload
        for fleet_index in range(fleet_count)
        for payload in (*_build_fleet_payloads(fleet_index), *workload.generate_payloads(1))
    ]
    midpoint_index = len(payloads) // 2
    with run_server(data_directory, "--keep-all") as server:
        send_grpc(server.grpc_address, payloads[:midpoint_index], CLIENT_COUNT)
        time.sleep(1)  # retention has a resolution of one second
        midpoint_time = time.time()
        send_grpc(server.grpc_address, payloads[midpoint_index:], CLIENT_COUNT)
        server.run_command("eval", "candidate", "collect", "--limit", str(5 * fleet_count))
        server.wait_for_spool_drain()

        failed_rows = server.run_json(
            "report", "runs", "--service", REGRESSED_SERVICE, "--outcome", "failure"
        )
        run_count, span_count = map(int, server.run_command("sql", TOTALS_QUERY, "--format", "TSV").split())
        entry_count = server.run_json("status")[0]["tenants"][0]["log_entries"]
        return PopulatedStore(
            data_directory,
            size_description=f"{run_count:,} runs, {span_count:,} spans, {entry_count:,} log entries",
            midpoint_time=midpoint_time,
            failed_runs=[row["run"] for row in failed_rows],
            trace_id=failed_rows[0]["trace_ids"][0],
            run_with_content=server.run_json("report", "runs", "--service", "agent-0")[0]["run"],
        )


def _build_fleet_payloads(fleet_index: int) -> list[bytes]:
    """Encode one fleet. Run ids start with `sim-` for every seed, so `fleet_index` replaces that prefix."""
    batches = generate_fleet_requests(time.time_ns(), seed=fleet_index)
    return [batch.request.SerializeToString().replace(b"sim-", b"%03d-" % fleet_index) for batch in batches]
