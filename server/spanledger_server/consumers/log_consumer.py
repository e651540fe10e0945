"""The server's one job that follows the logs: it updates the summaries, then signs the findings that are due.

A summary step joins and checks each run as its records arrive, and remembers the entries whose runs have no
finding. When entries become due, only the others are joined again. Without recent summaries (ClickHouse is
unavailable, or this collector is not the primary), every due entry is joined from the log alone.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.consumers import findings
from spanledger_server.consumers.findings import FindingsRecorder
from spanledger_server.consumers.summaries import SummaryProjector
from spanledger_server.peers.replication import ReplicationService

SUMMARY_WAIT_SECONDS = 5.0  # after this, the job proceeds to the findings while the summary update continues
MAX_SUMMARY_LAG_NANOSECONDS = 30 * NS_PER_SECOND  # above this, findings no longer use the summaries' joins
CHECK_INTERVAL_SECONDS = 10.0
CHECK_TIME_LIMIT_SECONDS = 10.0  # per tenant and round, so that a backlog cannot starve the summaries


class LogConsumer:
    """Only the primary updates the summaries. `wait_until_idle` blocks while ingest has a backlog."""

    def __init__(
        self,
        registry: AccessRegistry,
        replication: ReplicationService,
        summaries: SummaryProjector,
        findings_recorder: FindingsRecorder,
        wait_until_idle: Callable[[], None],
        *,
        is_primary: bool,
    ) -> None:
        self._registry = registry
        self._replication = replication
        self._summaries = summaries
        self._findings_recorder = findings_recorder
        self._wait_until_idle = wait_until_idle
        self._is_primary = is_primary
        self._summary_update: Future[None] | None = None
        self._next_check_time = 0.0  # by time.monotonic

    def consume_logs(self) -> None:
        """Run one round for all tenants. An error of the summary update is raised after the findings."""
        if self._is_primary and self._summary_update is None:
            self._summary_update = self._start_summary_update()
            wait([self._summary_update], SUMMARY_WAIT_SECONDS)
        try:
            # A check reads every collector's log, so it could only time out on an unreachable peer.
            if time.monotonic() >= self._next_check_time and not self._replication.errors_by_url:
                self._next_check_time = time.monotonic() + CHECK_INTERVAL_SECONDS
                self._registry.for_each_tenant(self._sign_due_findings)
        finally:
            if (update := self._summary_update) and update.done():
                self._summary_update = None
                update.result()

    def _start_summary_update(self) -> Future[None]:
        """Update the summaries in a daemon thread, because a call to ClickHouse can block for minutes."""
        update: Future[None] = Future()

        def run_update() -> None:
            try:
                self._summaries.update_summaries(self._wait_until_idle)
            except BaseException as error:
                update.set_exception(error)
            else:
                update.set_result(None)

        threading.Thread(target=run_update, name="update_summaries", daemon=True).start()
        return update

    def _sign_due_findings(self, tenant: str) -> None:
        # A later record can give a run a finding. So the result of a summary step applies to an entry only
        # if the summaries cover all that arrived within the check delay after that entry.
        now, summarized_until = time.time_ns(), self._summaries.summarized_until.get(tenant, 0)
        has_recent_summaries = 0 <= now - summarized_until <= MAX_SUMMARY_LAG_NANOSECONDS
        is_finished = self._findings_recorder.check_runs_until(
            tenant,
            (summarized_until if has_recent_summaries else now) - findings.CHECK_DELAY_NANOSECONDS,
            skip_passed_entries=has_recent_summaries,
            time_limit_seconds=CHECK_TIME_LIMIT_SECONDS,
        )
        if not is_finished:
            self._next_check_time = 0.0
