"""Compare appending audit events over gRPC, and `audit verify`, with the Agent Governance Toolkit's log."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.clients import send_grpc
from benchmarks.support.resources import describe_machine
from benchmarks.support.server import run_server, time_command
from benchmarks.support.third_party import ThirdPartyPackage, ensure_virtualenv
from benchmarks.support.workload import Workload

TOOLKIT = ThirdPartyPackage("toolkit", "agent-governance-toolkit-core==5.0.0", python_version="3.14")
EVENTS_PER_REQUEST = 512
WARM_UP_REQUEST_COUNT = 8
CLIENT_COUNT = 8

# The toolkit is timed inside its process, which excludes its start-up. `audit verify` is timed from outside.
TOOLKIT_PROGRAM = """
import json, os, sys, time
from agentmesh.governance.audit import AuditLog
from agentmesh.governance.audit_backends import FileAuditSink

sink, event_count = FileAuditSink(sys.argv[1], os.urandom(32)), int(sys.argv[2])
log = AuditLog(sink=sink)
call_ids = [os.urandom(16).hex() for _ in range(event_count)]
append_start = time.perf_counter()
for call_id in call_ids:
    log.log("tool_invocation", "agent-7", "lookup_order", data={"call": call_id}, trace_id=call_id)
verify_start = time.perf_counter()
assert sink.verify_integrity()[0]
durations = verify_start - append_start, time.perf_counter() - verify_start
print(json.dumps([event_count / seconds for seconds in durations]))
"""


class EventRates(NamedTuple):
    """Events per second."""

    appended: float
    verified: float


def measure_toolkit(directory: Path, event_count: int) -> EventRates:
    python = ensure_virtualenv(TOOLKIT) / "bin/python"
    command = [str(python), "-c", TOOLKIT_PROGRAM, str(directory / "log"), str(event_count)]
    result = subprocess.run(command, check=True, capture_output=True, env={"OTEL_SDK_DISABLED": "true"})
    return EventRates(*json.loads(result.stdout))


def measure_spanledger(data_directory: Path, payloads: list[bytes]) -> EventRates:
    timed_payloads = payloads[WARM_UP_REQUEST_COUNT:]
    with run_server(data_directory) as server:
        send_grpc(server.grpc_address, payloads[:WARM_UP_REQUEST_COUNT], CLIENT_COUNT)
        start_time = time.perf_counter()
        send_grpc(server.grpc_address, timed_payloads, CLIENT_COUNT)
        append_rate = len(timed_payloads) * EVENTS_PER_REQUEST / (time.perf_counter() - start_time)
    verification = time_command("audit", "verify", "--json", "--data-dir", data_directory)
    verdict, sent_count = json.loads(verification.output), len(payloads) * EVENTS_PER_REQUEST
    if verdict["status"] != "ok" or verdict["intact"] < sent_count:
        raise RuntimeError(f"expected at least {sent_count} intact entries, got {verdict}")
    return EventRates(append_rate, verdict["intact"] / verification.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=400_000)
    parser.add_argument("--toolkit-events", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    request_count = options.events // EVENTS_PER_REQUEST
    if request_count <= WARM_UP_REQUEST_COUNT:
        parser.error(f"--events must be at least {(WARM_UP_REQUEST_COUNT + 1) * EVENTS_PER_REQUEST}")

    print(describe_machine(), flush=True)
    payloads = list(Workload().generate_audit_payloads(request_count, EVENTS_PER_REQUEST))
    toolkit_rounds, spanledger_rounds = [], []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as directory:
            toolkit_rounds.append(measure_toolkit(Path(directory), options.toolkit_events))
            spanledger_rounds.append(measure_spanledger(Path(directory, "data"), payloads))
        for name, rates in (("toolkit", toolkit_rounds[-1]), ("spanledger", spanledger_rounds[-1])):
            print(f"{name:10} {rates.appended:9,.0f} appended/s {rates.verified:9,.0f} verified/s")
    for index, operation in enumerate(EventRates._fields):
        toolkit_rate = statistics.median(rates[index] for rates in toolkit_rounds)
        rate = statistics.median(rates[index] for rates in spanledger_rounds)
        print(
            f"median {operation}/s: {rate:,.0f} against {toolkit_rate:,.0f}, {rate / toolkit_rate:.1f} times"
        )


if __name__ == "__main__":
    main()
