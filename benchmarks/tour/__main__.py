"""Time every entry point on both stores, and print the slowest and those whose time grows most."""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.support.resources import Timing, describe_machine
from benchmarks.support.server import run_server
from benchmarks.tour import administration, entry_points, evals, queries
from benchmarks.tour.store import populate_store
from benchmarks.tour.timer import OperationTimer

SCALE_FACTOR = 10
MAX_TABLE_ROWS = 20
MIN_SIGNIFICANT_SECONDS = 0.5  # below this, growth is mostly noise


def time_entry_points(directory: Path, fleet_count: int) -> dict[str, Timing]:
    """Populate a store in `directory` with `fleet_count` fleets, and return its timings by label."""
    store = populate_store(directory / "data", fleet_count)
    print(f"a store of {store.size_description}", flush=True)
    start_time = time.perf_counter()
    with run_server(store.data_directory, "--keep-all") as server:
        cpu_times = psutil.Process(server.process.pid).cpu_times()
        startup = Timing(time.perf_counter() - start_time, cpu_times.user + cpu_times.system)
        with closing(OperationTimer(server)) as timer:
            queries.time_reports(timer, store)
            queries.time_failures(timer, store)
            queries.time_runs(timer, store)
            queries.time_log_queries(timer, store)
            queries.time_proofs(timer, store, directory)
            evals.time_harness(timer, store, directory)
            evals.time_curation_commands(timer, directory)
            evals.time_curation_requests(timer)
            administration.time_access(timer)
            administration.time_ingest(timer, directory)
            administration.time_backup_and_key_rotation(timer, directory)
            # These delete data, so they come last.
            administration.time_erasure(timer, store)
            administration.time_retirement(timer, store)
    print(file=sys.stderr)
    all_names = entry_points.list_entry_points(entry_points.list_routes())
    entry_points.check_coverage(all_names, {"serve", *timer.timed_names})
    return {"serve until ready": startup} | timer.timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=1, help="copies of the demo fleet in the small store")
    parser.add_argument("--all", action="store_true", help="print every timing")
    options = parser.parse_args()
    if options.fleets < 1:
        parser.error("--fleets must be at least 1")
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as small_directory, tempfile.TemporaryDirectory() as large_directory:
        small_timings = time_entry_points(Path(small_directory), options.fleets)
        large_timings = time_entry_points(Path(large_directory), options.fleets * SCALE_FACTOR)
    growth = {label: timing.seconds / small_timings[label].seconds for label, timing in large_timings.items()}

    def print_table(title: str, labels: Iterable[str]) -> None:
        print(f"\n{title}\n{'small':>7} {'large':>7} {'growth':>7} {'CPU':>7}")
        for label in labels:
            small_seconds, (large_seconds, cpu_seconds) = small_timings[label].seconds, large_timings[label]
            print(
                f"{small_seconds:7.2f} {large_seconds:7.2f} {growth[label]:7.1f} {cpu_seconds:7.2f}  {label}"
            )

    labels_by_time = sorted(large_timings, key=large_timings.__getitem__, reverse=True)
    print_table(
        "Slowest, in seconds; the CPU time is on the large store",
        labels_by_time if options.all else labels_by_time[:MAX_TABLE_ROWS],
    )
    slow_labels = [
        label for label in labels_by_time if large_timings[label].seconds > MIN_SIGNIFICANT_SECONDS
    ]
    print_table("Highest growth", sorted(slow_labels, key=growth.__getitem__, reverse=True)[:MAX_TABLE_ROWS])
    print(
        f"\nOn the large store, {len(slow_labels)} of {len(large_timings)} "
        f"take over {MIN_SIGNIFICANT_SECONDS} s."
    )
    for name, reason in entry_points.EXCLUSIONS.items():
        print(f"Excluded: {name}, because {reason}.")


if __name__ == "__main__":
    main()
