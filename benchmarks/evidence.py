"""Time the commands `audit check` and `run show` on a log of declared runs."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.support.server import CommandResult, time_command
from spanledger_audit.events import Facts, Identities
from spanledger_audit.model.encoding import EntryEncoder
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_server.app.root import open_writer
from spanledger_server.auth.roles import DEFAULT_TENANT
from spanledger_server.data_directory import DataDir

CALLS_PER_RUN = 8
CONCURRENT_RUN_COUNT = 100
RUNS_PER_VIOLATION = 1000
ROUND_COUNT = 3


def generate_run_events(run_index: int, start_ns: int) -> Iterator[tuple[Facts, Identities]]:
    """Yield a run's events: a policy decision and an effect for each call, a verification and a commit.

    The last call requires an approval, which is missing if `run_index` is a multiple of RUNS_PER_VIOLATION.
    """
    steps: list[dict[str, Any]] = [{"type": "run.start"}]
    for call_index in range(CALLS_PER_RUN):
        call_fields = {
            "tool": "shell",
            "call_id": f"call-{call_index}",
            "decision_id": f"{run_index}-{call_index}",
            "arguments_digest": f"sha256:{os.urandom(32).hex()}",
            "policy_version": "7",
        }
        needs_approval = call_index == CALLS_PER_RUN - 1
        decision = "require_approval" if needs_approval else "allow"
        steps.append({"type": "policy", "decision": decision} | call_fields)
        if needs_approval and run_index % RUNS_PER_VIOLATION:
            steps.append({"type": "approval", "decision": "allow"} | call_fields)
        effect_fields = {"status": "ok", "action": "git apply", "state_after": f"v{call_index}"}
        steps.append({"type": "effect"} | effect_fields | call_fields)
    final_state = {"status": "ok", "resource_version": f"v{CALLS_PER_RUN - 1}"}
    steps += [
        {"type": "verification"} | final_state,
        {"type": "commit"} | final_state,
        {"type": "run.end", "outcome": "success"},
    ]
    trace_id = os.urandom(16).hex()
    for sequence, step_fields in enumerate(steps):
        facts = Facts(
            basis="declared",
            source="span",
            event_id=os.urandom(16).hex(),
            time=start_ns + sequence * NS_PER_SECOND,
            sequence=sequence,
            run_id=f"run-{run_index}",
            trace_id=trace_id,
            span_id=os.urandom(8).hex(),
            producer=f"p{run_index}",
            service="coder",
            **step_fields,
        )
        approver = "reviewer@example.com" if facts.type == "approval" else ""
        yield facts, Identities(subject="fleet", actor="coder", approver=approver)


def populate_log(data_directory: Path, min_event_count: int) -> tuple[int, int]:
    """Append interleaved runs to a new log, and return its event count and its run count."""
    data_dir, event_count, run_count = DataDir(data_directory), 0, 0
    data_dir.ensure_layout()
    with open_writer(data_dir) as writer:
        log = writer.tenants.get_log(DEFAULT_TENANT)
        encode_event = EntryEncoder(log.secrets).encode_event
        while event_count < min_event_count:
            now_ns = time.time_ns()
            runs = [generate_run_events(run_count + offset, now_ns) for offset in range(CONCURRENT_RUN_COUNT)]
            batch = []
            while next_events := [event for run in runs for event in islice(run, 1)]:
                batch += next_events
            key_prefix = (now_ns // NS_PER_SECOND).to_bytes(4)
            log.append_events([(key_prefix + os.urandom(16), [encode_event(*event)]) for event in batch])
            event_count += len(batch)
            run_count += CONCURRENT_RUN_COUNT
            print(f"\rwriting: {event_count:,}", end="", file=sys.stderr)
    print(file=sys.stderr)
    return event_count, run_count


def time_median_round(*arguments: object, expected_exit_code: int) -> CommandResult:
    """Run a command ROUND_COUNT times, and return the result with the median duration."""
    results = [
        time_command(*arguments, expected_exit_codes=(expected_exit_code,)) for _ in range(ROUND_COUNT)
    ]
    return sorted(results)[ROUND_COUNT // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        event_count, run_count = populate_log(Path(directory), options.events)
        check = time_median_round("audit", "check", "--json", "--data-dir", directory, expected_exit_code=1)
        # This run's approval is missing, so the command also searches every other run for it.
        run_id = f"run-{run_count // 2 // RUNS_PER_VIOLATION * RUNS_PER_VIOLATION}"
        show = time_median_round("run", "show", run_id, "--data-dir", directory, expected_exit_code=0)
    finding_count, line_count = check.output.count(b"\n"), show.output.count(b"\n")
    violation_count = len(range(0, run_count, RUNS_PER_VIOLATION))
    if finding_count != violation_count:
        sys.exit(f"audit check reported {finding_count} findings, expected {violation_count}")
    if line_count < CALLS_PER_RUN:
        sys.exit(f"run show printed {line_count} lines, expected at least {CALLS_PER_RUN}")
    rate = event_count / check.seconds
    print(f"audit check, {event_count:,} events: {rate:,.0f} events/s, {check.peak_mib:.0f} MiB")
    print(f"run show: {show.seconds:.2f} s")


if __name__ == "__main__":
    main()
