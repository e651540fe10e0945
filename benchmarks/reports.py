"""Time the reports and the console pages that show them, on a real server with ten million summary rows."""

import argparse
import statistics
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlencode

from benchmarks.support.clients import create_http_client
from benchmarks.support.resources import MIB, ResourceMonitor, describe_machine
from benchmarks.support.server import ServerProcess, run_server
from benchmarks.support.summary_rows import ROWS_PER_RUN, insert_summary_rows
from spanledger_analysis.reports import REPORTS
from spanledger_cli.demo.fleet import REGRESSED_SERVICE, send_fleet

PERIODS = ("7d", "all")  # the console's default, and every row


def list_report_arguments() -> list[dict[str, str]]:
    week_ago = (datetime.now(UTC) - timedelta(weeks=1)).isoformat(timespec="seconds")
    return [
        *({"name": name} for name in REPORTS if name != "compare"),
        {"name": "compare", "baseline": "1.8", "candidate": "1.9"},
        *({"name": "usage", "by": by} for by in ("service,model", "actor", "version", "day,team", "run")),
        {"name": "usage", "by": "run", "start": week_ago},
        {"name": "usage", "by": "run,model", "service": "service-1", "start": week_ago},
        {"name": "overview", "by": "day"},
        {"name": "runtime", "by": "tool"},
        {"name": "tasks", "by": "context_length,repository_size"},
        {"name": "tools", "by": "tool,version"},
        {"name": "runs", "version": "1.9", "has": "failure", "order": "cost_usd", "limit": "50"},
    ]


def list_page_paths(failed_run_id: str) -> list[str]:
    prefixes_with_period = [
        "?",
        "runs?",
        "runs?has=failure&order=cost_usd&offset=500&",
        "compare?",
        "compare?baseline=1.10&candidate=1.11&",
        "failures?",
        "findings?",
        *(f"reports/{name}?" for name in REPORTS if name not in ("runs", "compare")),
    ]
    paths = [f"{prefix}period={period}" for period in PERIODS for prefix in prefixes_with_period]
    return [*paths, f"runs/{failed_run_id}", "alerts", "audit", "evals", "connect"]


def ensure_failed_run(server: ServerProcess) -> str:
    """Return the id of a failed run of the demo fleet, which is sent first if the server does not have it.

    The run page needs spans and audit records, which the synthetic runs lack.
    """
    if not server.run_json("report", "runs", "--service", REGRESSED_SERVICE):
        send_fleet(server.http_url)
    failed_runs = server.run_json("report", "runs", "--service", REGRESSED_SERVICE, "--has", "failure")
    return str(failed_runs[0]["run"])


def time_requests(server: ServerProcess, prefix: str, paths: list[str], repeat_count: int) -> None:
    """Request `prefix` plus each of `paths` from the console port, and print a table of the costs."""
    print(f"\n{'seconds':>7} {'CPU':>5} {'MiB':>5} {'KiB out':>7}  {prefix}, the median of {repeat_count}")
    with create_http_client(server.console_url, server.create_token("auditor")) as client:
        for path in paths:
            with ResourceMonitor(server.process.pid) as usage:
                responses = [client.get(prefix + path).raise_for_status() for _ in range(repeat_count)]
            seconds = statistics.median(response.elapsed.total_seconds() for response in responses)
            print(
                f"{seconds:7.2f} {usage.cpu_seconds / repeat_count:5.2f} {usage.peak_bytes // MIB:5}"
                f" {len(responses[0].content) // 1024:7}  {path}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data-dir", type=Path, help="keep the rows here, or reuse them if it exists")
    options = parser.parse_args()
    print(f"{describe_machine()}; {options.runs * ROWS_PER_RUN:,} summary rows", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        data_directory = options.data_dir or Path(directory, "data")
        if not data_directory.exists():
            insert_summary_rows(data_directory, options.runs)
        with run_server(data_directory) as server:
            server.run_command("report", "overview")  # starts ClickHouse
            queries = [urlencode(arguments, safe=",:") for arguments in list_report_arguments()]
            time_requests(server, "/api/v1/report?", queries, options.repeats)
            time_requests(server, "/t/default/", list_page_paths(ensure_failed_run(server)), options.repeats)


if __name__ == "__main__":
    main()
