"""The log consumer's two units of work, each one batch of one tenant, and the code that runs them."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.events import RecordedEvent
from spanledger_audit.evidence import check_run
from spanledger_audit.evidence.checks.findings import Finding
from spanledger_audit.evidence.joining.runs import join_with_decisions
from spanledger_audit.evidence.lookup import find_connected_records
from spanledger_audit.store.reader import EntryDecoder, LogReader, UnionLogReader
from spanledger_server.consumers.passed_entries import PassedEntries
from spanledger_server.settings import Settings
lazy from spanledger_analysis.summaries.log_summarizer import OUTPUT_TABLES, Cursor, LogSummarizer
lazy from spanledger_analysis.summaries.price_table import PriceTable
lazy from spanledger_analysis.summaries.run_row import RunSummarizer
lazy from spanledger_server.peers.client import PeerClient
lazy from spanledger_storage import ClickHouse
lazy from spanledger_storage.parts import PartChecker

CHECK_BATCH_SIZE = 8192  # log entries


class TargetOffsets(Struct, frozen=True):
    """How far a tenant's summaries must advance."""

    log_size: int
    stored_until: int  # for model calls, in microseconds by ClickHouse's clock
    peer_sizes: dict[str, int | None]  # by URL, the size of each peer's log, or None if it is unreadable

    @property
    def entry_count(self) -> int:
        return self.log_size + sum(filter(None, self.peer_sizes.values()))


class SummaryStep(Struct, frozen=True):
    """Summarize the next batch of each of the tenant's logs, up to `target`."""

    tenant: str
    log_directory: Path
    secrets: TenantSecrets
    target: TargetOffsets
    flush_deferred: bool  # also summarize the long runs that are debounced
    restart: bool  # first reset the cursors


class SummaryResult(Struct, frozen=True):
    position: int  # the number of entries read, in all logs
    reached_target: bool
    has_deferred_runs: bool


class CheckStep(Struct, frozen=True):
    """Check the runs of the next batch of the local log: from `start_index`, received by `received_until`.

    The entry at `start_index` must be due. `skip_passed_entries` leaves out the entries whose runs had no
    finding when a summary step last joined them.
    """

    tenant: str
    log_directory: Path
    secrets: TenantSecrets
    start_index: int
    received_until: int
    skip_passed_entries: bool


class CheckResult(Struct, frozen=True):
    stop_index: int
    findings: list[Finding]


class StepExecutor(Protocol):
    """Runs steps: StepRunner in this process, or ConsumerWorker in a child.

    One summary step and one check step can run concurrently, but not two of a kind.
    """

    def run_summary_step(self, step: SummaryStep) -> SummaryResult: ...

    def run_check_step(self, step: CheckStep) -> CheckResult: ...


class StepRunner:
    """Runs steps in the calling process. Only a summary step calls `get_clickhouse`.

    `is_embedded` says whether ClickHouse is the embedded engine.
    """

    def __init__(
        self,
        get_clickhouse: Callable[[], ClickHouse],
        settings: Settings,
        peer_clients: Mapping[str, PeerClient],
        *,
        is_embedded: bool,
    ) -> None:
        self._get_clickhouse = get_clickhouse
        self._settings = settings
        self._peer_clients = peer_clients
        self._is_embedded = is_embedded
        self._price_table: PriceTable | None = None
        self._part_checker: PartChecker | None = None
        # By tenant: which peers' logs were readable, and the summarizers that were created for that state.
        self._summarizers: dict[str, tuple[dict[str, bool], list[LogSummarizer]]] = {}
        self._passed_entries: dict[str, PassedEntries] = {}  # by tenant

    def run_summary_step(self, step: SummaryStep) -> SummaryResult:
        peer_sizes = {url: size for url, size in step.target.peer_sizes.items() if size != 0}
        readable_by_url = {url: size is not None for url, size in peer_sizes.items()}
        # Summarizers are discarded if they raise, or if the readable logs change. New ones start from the
        # saved cursors, and so repeat what was summarized while a peer's log was unreadable.
        previously_readable, summarizers = self._summarizers.pop(step.tenant, (None, []))
        if previously_readable != readable_by_url:
            summarizers = self._create_summarizers(step, readable_by_url)
        if step.restart:
            for summarizer in summarizers:
                summarizer.reset_cursor()
        targets = [
            Cursor(step.target.log_size, step.target.stored_until),
            *map(Cursor, filter(None, peer_sizes.values())),
        ]
        cursors = [
            summarizer.process_batch(target, flush_deferred=step.flush_deferred)
            for summarizer, target in zip(summarizers, targets, strict=True)
        ]
        self._summarizers[step.tenant] = readable_by_url, summarizers
        return SummaryResult(
            sum(cursor.log_index for cursor in cursors),
            all(map(Cursor.has_reached, cursors, targets, strict=True)),
            any(summarizer.has_deferred_runs for summarizer in summarizers),
        )

    def run_check_step(self, step: CheckStep) -> CheckResult:
        local_reader = LogReader(step.log_directory, step.secrets)
        stop_index, events = self._read_due_events(local_reader, step)
        if not events:
            return CheckResult(stop_index, [])
        clients = self._peer_clients.values()
        reader = UnionLogReader(
            local_reader, (client.create_log_reader(step.tenant, step.secrets) for client in clients)
        )
        rules = self._settings.get_tenant_settings(step.tenant).rules
        runs = join_with_decisions(find_connected_records(reader, records=events), reader.find_decisions)
        runs.sort(key=lambda run: (run.start, run.id))
        return CheckResult(stop_index, [finding for run in runs for finding in check_run(run, rules)])

    def _read_due_events(self, reader: LogReader, step: CheckStep) -> tuple[int, list[RecordedEvent]]:
        """Return the end of the batch of `step`, and its events whose runs must be joined."""
        passed_entries = self._get_passed_entries(step.tenant)
        passed_entries.discard_before(step.start_index)
        with reader.open_entries() as store:
            decoder = EntryDecoder(store)

            def read_received_time(index: int) -> int:
                # A missing entry counts as due, so that it does not block the checks of the later ones.
                row = next(store.iter_rows_at([index]), None)
                return decoder.decode_row(row).received if row else 0

            # Bisection avoids decoding the passed entries. Times can be out of order, so the loop below
            # also tests each entry that it reads.
            max_stop_index = min(step.start_index + CHECK_BATCH_SIZE, store.size)
            stop_index = bisect_right(
                range(max_stop_index), step.received_until, lo=step.start_index + 1, key=read_received_time
            )
            indexes = list(range(step.start_index, stop_index))
            if step.skip_passed_entries:
                indexes = passed_entries.exclude_passed(indexes)
            events: list[RecordedEvent] = []
            for entry in map(decoder.decode_row, store.iter_rows_at(indexes)):
                if entry.received > step.received_until:
                    return entry.index, events
                if isinstance(entry, RecordedEvent) and entry.facts:
                    events.append(entry)
        return stop_index, events

    def _get_passed_entries(self, tenant: str) -> PassedEntries:
        return self._passed_entries.setdefault(tenant, PassedEntries())

    def _create_summarizers(self, step: SummaryStep, readable_by_url: dict[str, bool]) -> list[LogSummarizer]:
        """Return a summarizer for the local log, followed by one for each readable log of a peer."""
        clickhouse = self._get_clickhouse()
        if self._part_checker is None:
            self._part_checker = PartChecker(clickhouse, OUTPUT_TABLES, embedded=self._is_embedded)
        self._part_checker.check_new_parts()  # a failed step may have left an unreadable part
        if self._price_table is None:
            self._price_table = PriceTable(clickhouse, self._settings.prices)
        rules = self._settings.get_tenant_settings(step.tenant).rules
        peer_readers = [
            self._peer_clients[url].create_log_reader(step.tenant)
            for url, is_readable in readable_by_url.items()
            if is_readable
        ]
        readers = [LogReader(step.log_directory), *peer_readers]
        summarizers: list[LogSummarizer] = []
        for log_number in range(len(readers)):
            summarizers.append(
                LogSummarizer(
                    clickhouse,
                    readers,
                    log_number,
                    RunSummarizer(step.tenant, step.secrets, rules),
                    self._price_table,
                    self._part_checker,
                    self._get_passed_entries(step.tenant).record_results,
                    leader=summarizers[0] if summarizers else None,
                    is_provisional=not all(readable_by_url.values()),
                )
            )
        return summarizers
