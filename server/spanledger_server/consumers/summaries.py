"""Decides which summary steps to run: in each round of the log consumer, and before a report."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from spanledger_audit.model.entries import ProgressCallback
from spanledger_common.errors import SpanledgerError, UnavailableError
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.consumers.steps import StepExecutor, SummaryResult, SummaryStep, TargetOffsets
from spanledger_server.log_readers import LogReaders
from spanledger_server.peers.group import PeerGroup
from spanledger_server.peers.replication import ReplicationService
from spanledger_server.telemetry_store import BacklogTimeoutError, TelemetryStore
from spanledger_server.tenants import TenantManager
from spanledger_storage import ClickHouse
from spanledger_storage.schema.tables import SUMMARY_INPUT_TABLE_NAMES
lazy from spanledger_server.peers.protocol import PeerApi

IDLE_CACHE_TTL_SECONDS = 10  # TTL of the cached result that `is_idle` uses; it spans a few rounds

_LAST_STORED_QUERY = " UNION ALL ".join(
    f"SELECT Tenant, max(Stored) AS last FROM {table} WHERE Stored >= {{since:Int64}} GROUP BY Tenant"
    for table in SUMMARY_INPUT_TABLE_NAMES
)


class SummaryProjector:
    """Keeps the summaries up to date by passing steps to `executor`.

    `timeout_seconds` limits how long a caller waits for the summaries, except for a rebuild.
    """

    def __init__(
        self,
        registry: AccessRegistry,
        logs: LogReaders,
        tenants: TenantManager,
        telemetry: TelemetryStore,
        peers: PeerGroup,
        replication: ReplicationService,
        executor: StepExecutor,
        timeout_seconds: float,
    ) -> None:
        self._registry = registry
        self._logs = logs
        self._tenants = tenants
        self._telemetry = telemetry
        self._peers = peers
        self._replication = replication
        self._executor = executor
        self._timeout_seconds = timeout_seconds
        self.step_counts: Counter[str] = Counter()  # by tenant; its summaries change only with this count
        # By tenant, a Unix time in nanoseconds. Steps have read what every log had received by then.
        self.summarized_until: dict[str, int] = {}
        self._step_lock = threading.Lock()
        self._turnstile = threading.Lock()  # lets a waiting thread take `_step_lock` between two steps
        self._completed_targets: dict[str, TargetOffsets] = {}  # of the tenants with no work left
        self._idle_check_times: dict[str, float] = {}  # by tenant, when it was last found to have no new data

    def wait_for_summaries(
        self,
        tenant: str | None,
        progress: ProgressCallback | None = None,
        *,
        require_all_peers: bool = False,
        restart: bool = False,
    ) -> ClickHouse:
        """Return ClickHouse once the summaries of `tenant` (None for all) cover all acknowledged data.

        An unreachable collector is left out, or with `require_all_peers` raises UnavailableError. `restart`
        summarizes every run again.
        """
        peer_errors = self.update_group_summaries(tenant, progress, restart=restart)
        if peer_errors and require_all_peers:
            raise UnavailableError(
                f"{'; '.join(peer_errors)}. Totals may be incomplete: pass --no-wait to read them anyway"
            )
        return self._telemetry.start_clickhouse()

    def update_group_summaries(
        self, tenant: str | None, progress: ProgressCallback | None = None, *, restart: bool = False
    ) -> list[str]:
        """Have the primary update the summaries. Return an error message for each log that is left out."""
        if self._peers.is_primary:
            timeout_seconds = math.inf if restart else self._timeout_seconds
            return self.summarize_backlog(tenant, timeout_seconds, progress, restart=restart)
        self._telemetry.wait_for_spool_drain()
        try:
            primary = self._peers.clients[self._peers.urls[0]]
            return primary.call_rpc(PeerApi.update_summaries, tenant, restart)
        except UnavailableError as error:
            return [str(error)]

    @contextmanager
    def pause_updates(self) -> Iterator[None]:
        """Exclude summary steps from the block, so that none can write what it read before an erasure."""
        with self._turnstile:
            self._step_lock.acquire()
        try:
            yield
        finally:
            self._step_lock.release()

    def is_idle(self, tenant: str) -> bool:
        """Return whether a recent round found no new data of `tenant`, and its log has not grown since."""
        target = self._completed_targets.get(tenant)
        is_recent = time.monotonic() < self._idle_check_times.get(tenant, -math.inf) + IDLE_CACHE_TTL_SECONDS
        return target is not None and is_recent and target.log_size == self._tenants.get_log_size(tenant)

    def update_summaries(self, wait_until_idle: Callable[[], None] = lambda: None) -> None:
        """Summarize the new data of all tenants, one step for each in turn. Long runs stay debounced.

        An error of one tenant is raised once the others are done. `wait_until_idle` precedes each pass.
        """
        wait_until_idle()
        start_time = time.time_ns()
        targets, _ = self._find_targets(None)
        last_error = None
        while targets:
            for tenant, target in list(targets.items()):
                try:
                    if self._run_step(tenant, target, flush_deferred=False).reached_target:
                        self._record_summarized_time(tenant, targets.pop(tenant), start_time)
                except SpanledgerError as error:
                    last_error = error
                    del targets[tenant]
            if targets:
                wait_until_idle()
        if last_error:
            raise last_error

    def summarize_backlog(
        self,
        tenant: str | None,
        timeout_seconds: float,
        progress: ProgressCallback | None = None,
        *,
        restart: bool = False,
    ) -> list[str]:
        """Summarize all data of `tenant` (None for all) that was acknowledged before this call.

        Returns an error message for each peer's log that is left out. Raises BacklogTimeoutError after
        `timeout_seconds`.
        """
        deadline = time.monotonic() + timeout_seconds
        if restart and tenant:
            self._completed_targets.pop(tenant, None)
        targets, peer_errors = self._find_targets([tenant] if tenant else None)
        for name, target in targets.items():
            result = self._run_step(name, target, flush_deferred=True, restart=restart)
            while not result.reached_target:
                if time.monotonic() > deadline:
                    raise BacklogTimeoutError(
                        f"the summaries of {name} have reached entry {result.position:,} of "
                        f"{target.entry_count:,} after {timeout_seconds:g} seconds: "
                        "retry, or pass --no-wait to read them anyway"
                    )
                if progress:
                    progress(min(result.position, target.entry_count), target.entry_count)
                result = self._run_step(name, target, flush_deferred=True)
        return peer_errors

    def _find_targets(self, tenants: Sequence[str] | None) -> tuple[dict[str, TargetOffsets], list[str]]:
        """Return the targets of those of `tenants` (None for all) with new data, and the peers' errors."""
        start_time = time.time_ns()
        # Store the spooled rows before reading the clock. Otherwise they would fall after the target while
        # their log entries precede it, and the next round would join their runs again.
        (clock_row,) = self._telemetry.wait_for_spool_drain().execute_statement(
            "SELECT toUnixTimestamp64Micro(now64(6)) AS now"
        )
        stored_until = clock_row["now"]
        self._telemetry.wait_for_spool_drain()  # completes every insert that began before `stored_until`
        sizes_by_url, errors_by_url = self._replication.fetch_log_sizes()
        peer_errors = list(errors_by_url.values())
        names = tenants or [tenant.name for tenant in self._registry.list_tenants()]
        completed_targets = {name: target for name in names if (target := self._completed_targets.get(name))}
        unchanged_targets = self._select_without_new_rows(completed_targets, stored_until)
        targets = {}
        for name in names:
            # A peer that does not know the tenant yet has an empty log of it.
            peer_sizes = {
                url: sizes_by_url[url].get(name, 0) if url in sizes_by_url else None
                for url in self._peers.clients
            }
            peer_errors += (
                f"{url} cannot read its log of {name}" for url in sizes_by_url if peer_sizes[url] is None
            )
            try:
                target = TargetOffsets(self._tenants.get_log_size(name), stored_until, peer_sizes)
            except SpanledgerError:
                if tenants:
                    raise
                continue  # `status` reports a corrupt log, which must not block the other tenants
            previous = unchanged_targets.get(name)
            if previous and (previous.log_size, previous.peer_sizes) == (target.log_size, peer_sizes):
                self._completed_targets[name], self._idle_check_times[name] = target, time.monotonic()
                self._record_summarized_time(name, target, start_time)
            else:
                targets[name] = target
        return targets, peer_errors

    def _select_without_new_rows(
        self, targets: dict[str, TargetOffsets], stored_until: int
    ) -> dict[str, TargetOffsets]:
        """Return those of `targets` whose tenant has stored no input row in ClickHouse since the target."""
        since = min((target.stored_until for target in targets.values()), default=None)
        if since is None or since > stored_until:  # the latter if ClickHouse's clock was set back
            return {}
        rows = self._telemetry.start_clickhouse().execute_statement(_LAST_STORED_QUERY, {"since": since})
        changed_tenants = {
            row["Tenant"]
            for row in rows
            if (target := targets.get(row["Tenant"])) and row["last"] >= target.stored_until
        }
        return {tenant: target for tenant, target in targets.items() if tenant not in changed_tenants}

    def _record_summarized_time(self, tenant: str, target: TargetOffsets, start_time: int) -> None:
        """Record that `target`, which was read after `start_time`, is reached, unless it lacks a log."""
        if None not in target.peer_sizes.values():
            self.summarized_until[tenant] = start_time

    def _run_step(
        self, tenant: str, target: TargetOffsets, *, flush_deferred: bool, restart: bool = False
    ) -> SummaryResult:
        log_directory, secrets = self._logs.get_log_directory(tenant), self._logs.load_secrets(tenant)
        step = SummaryStep(tenant, log_directory, secrets, target, flush_deferred, restart)
        with self.pause_updates():
            self._completed_targets.pop(tenant, None)
            try:
                result = self._executor.run_summary_step(step)
            finally:
                self.step_counts[tenant] += 1
            if result.reached_target and not result.has_deferred_runs:
                self._completed_targets[tenant] = target
        return result
