"""Reads one tenant's new log entries and model calls, and summarizes each run that they belong to.

A run is always summarized from all its records, so the order of arrival does not matter. Rows are written
before the cursor is saved and writing them is idempotent, so a crash does not change the result either.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import ExitStack
from itertools import chain
from typing import NamedTuple

from spanledger_analysis.summaries.labels import LabelResolver
from spanledger_analysis.summaries.model_calls import ModelCallReader, StoredModelCall, group_calls_by_run
from spanledger_analysis.summaries.price_table import PRICES_TABLE, PriceTable
from spanledger_analysis.summaries.run_loader import (
    DecisionLinkIndex,
    LogSnapshot,
    RunLoader,
    get_correlation_ids,
    is_indexed_decision,
)
from spanledger_analysis.summaries.run_row import RunSummarizer
from spanledger_audit.events import RecordedEvent
from spanledger_audit.evidence import Run
from spanledger_audit.evidence.joining.membership import RunResolver
from spanledger_audit.store.reader import LogReaderBase
from spanledger_audit.tlog import peek_checkpoint
from spanledger_common.errors import UnavailableError
from spanledger_storage import ClickHouse
from spanledger_storage.parts import PartChecker
from spanledger_storage.schema.summary_rows import RunRow, SummaryRow, ToolCallRow
from spanledger_storage.schema.tables import DECISION_LINKS_TABLE, RUNS_TABLE, TOOL_CALLS_TABLE, Table
from spanledger_storage.write.summaries import (
    MAX_TIMESTAMP_NANOSECONDS,
    insert_rows,
    replace_rows,
    select_stored_rows,
)

METHOD_VERSION = 2  # increment it when a run's rows change, so that all runs are summarized again
BATCH_SIZE = 16_384  # log entries, and model call rows, per batch; it amortizes about a dozen queries
LONG_RUN_RECORD_COUNT = 1000  # a run with at least this many records is debounced after each summary
DEBOUNCE_SECONDS_PER_RECORD = 0.002
MAX_CACHE_ENTRIES = 200_000
_MAX_TARGET_REORDER_MICROSECONDS = 600 * 10**6  # a target further back means that the clock was set back

_CURSORS_TABLE = Table("summary_cursors", True, ("Tenant", "Origin", "Method", "Position", "Stored"))
OUTPUT_TABLES = tuple(
    table.name for table in (RUNS_TABLE, TOOL_CALLS_TABLE, DECISION_LINKS_TABLE, PRICES_TABLE, _CURSORS_TABLE)
)

logger = logging.getLogger(__name__)


class Cursor(NamedTuple):
    log_index: int = 0
    stored_microseconds: int = 0  # the position among the model calls, by their column Stored

    def has_reached(self, other: Cursor) -> bool:
        return self.log_index >= other.log_index and self.stored_microseconds >= other.stored_microseconds


class _Deferral(NamedTuple):
    due_time: float  # by time.monotonic
    cursor: Cursor  # the saved cursor must not pass this until the run is summarized


class LogSummarizer:
    """Follows `readers[log_number]`. `readers` has all of a tenant's readable logs, the local one first.

    Each log has its own summarizer, and a run can have records in any of them. Only the one without a
    `leader` follows the model calls. With `is_provisional`, some log is unreadable, so the cursor is not
    saved and the work will be repeated.

    After each join, `record_check_results` receives two sets of indexes in the local log: the events whose
    runs have no finding, and the other events that were loaded.
    """

    def __init__(
        self,
        clickhouse: ClickHouse,
        readers: Sequence[LogReaderBase],
        log_number: int,
        run_summarizer: RunSummarizer,
        price_table: PriceTable,
        part_checker: PartChecker,
        record_check_results: Callable[[Set[int], Set[int]], None],
        *,
        leader: LogSummarizer | None,
        is_provisional: bool,
    ) -> None:
        self._clickhouse = clickhouse
        self._readers = readers
        self._log_number = log_number
        self._run_summarizer = run_summarizer
        self._price_table = price_table
        self._part_checker = part_checker
        self._record_check_results = record_check_results
        self._leader = leader
        self._is_provisional = is_provisional
        self._tenant, self._secrets = run_summarizer.tenant, run_summarizer.secrets
        with readers[log_number].open_entries() as store:
            self._origin = peek_checkpoint(store.checkpoint).origin
        self._method = f"{METHOD_VERSION} {price_table.config_digest} {run_summarizer.rules.compute_digest()}"
        self._call_reader = ModelCallReader(clickhouse, self._tenant)
        self._decision_links = DecisionLinkIndex(clickhouse, self._tenant, self._secrets)
        self._reset_state(self._load_cursor())

    def _reset_state(self, cursor: Cursor) -> None:
        self._cursor = self._target = self._saved_cursor = cursor
        self._summarized_ids: set[str] = set()  # the correlation ids that are summarized up to the target
        self._summarized_indexes: set[int] = set()  # events past the cursor that were loaded with their runs
        self._debounce_deadlines: dict[str, float] = {}  # by the correlation ids of long runs
        self._deferrals: dict[str, _Deferral] = {}  # by correlation id

    @property
    def has_deferred_runs(self) -> bool:
        """Whether a debounced run has records that were read but not summarized."""
        return bool(self._deferrals)

    def reset_cursor(self) -> None:
        self._save_cursor(Cursor())
        self._reset_state(Cursor())

    def process_batch(self, target: Cursor, *, flush_deferred: bool) -> Cursor:
        """Summarize the next batch up to `target`, and return the read position.

        All model calls before `target` must be in ClickHouse. With `flush_deferred`, the batch that reaches
        `target` also summarizes the deferred runs.
        """
        if self._cursor.has_reached(self._target):
            self._set_target(target)
        if len(self._summarized_ids) + len(self._summarized_indexes) > MAX_CACHE_ENTRIES:
            self._summarized_ids.clear()
            self._summarized_indexes.clear()
        with ExitStack() as stack:
            logs = [LogSnapshot(stack.enter_context(reader.open_entries())) for reader in self._readers]
            if logs[self._log_number].decoder.origins[-1] != self._origin:
                raise UnavailableError(f"a log of {self._tenant} no longer has origin {self._origin}: retry")
            cursor, correlation_ids, events = self._read_batch(logs)
            now, is_flushing = time.monotonic(), flush_deferred and cursor.has_reached(target)
            due_ids = {
                correlation_id
                for correlation_id, deferral in self._deferrals.items()
                if is_flushing or deferral.due_time <= now
            }
            if correlation_ids or events or due_ids:
                loader = RunLoader(logs, self._secrets, self._call_reader)
                loader.load_runs(correlation_ids | due_ids, events)
                runs = self._decision_links.join_runs(logs, loader.events.values())
                runs_to_recheck = self._summarize_runs(loader, runs)
                self._report_check_results(logs[0], loader, runs_to_recheck)
                self._part_checker.check_new_parts()
                self._summarized_ids |= loader.correlation_ids
                self._summarized_indexes.update(
                    index
                    for (origin, index), event in loader.events.items()
                    if index >= cursor.log_index and origin == self._origin and not is_indexed_decision(event)
                )
                for correlation_id in due_ids:
                    del self._deferrals[correlation_id]
        self._cursor = cursor
        deferred_cursors = (deferral.cursor for deferral in self._deferrals.values())
        safe_cursor = Cursor(*map(min, zip(cursor, *deferred_cursors, strict=True)))
        has_advanced = safe_cursor.log_index != self._saved_cursor.log_index or correlation_ids or due_ids
        if has_advanced and not self._is_provisional:
            self._save_cursor(safe_cursor)
        self._saved_cursor = safe_cursor
        return cursor

    def _set_target(self, target: Cursor) -> None:
        if (
            target.stored_microseconds
            < self._saved_cursor.stored_microseconds - _MAX_TARGET_REORDER_MICROSECONDS
        ):
            rewound_time = target.stored_microseconds - _MAX_TARGET_REORDER_MICROSECONDS
            self._reset_state(Cursor(self._saved_cursor.log_index, rewound_time))
        if not self._leader:
            self._price_table.insert_missing_prices(self._tenant, self._cursor.stored_microseconds)
        self._target = Cursor(*map(max, target, self._cursor, strict=True))
        self._summarized_ids.clear()

    def _read_batch(self, logs: Sequence[LogSnapshot]) -> tuple[Cursor, set[str], list[RecordedEvent]]:
        """Return the end of the next batch, and the correlation ids and events to summarize for it."""
        stop_index = min(self._cursor.log_index + BATCH_SIZE, self._target.log_index)
        indexes = range(self._cursor.log_index, stop_index)
        events_by_ids: defaultdict[tuple[str, str], list[RecordedEvent]] = defaultdict(list)
        for entry in logs[self._log_number].read_entries(set(indexes) - self._summarized_indexes):
            group = events_by_ids[get_correlation_ids(entry)]  # an annotation adds only the key
            if isinstance(entry, RecordedEvent) and entry.facts:
                group.append(entry)
        self._summarized_indexes.difference_update(indexes)
        changed_id_pairs, stored_until = (
            (set(), self._target.stored_microseconds)
            if self._leader
            else self._call_reader.query_changes(
                self._cursor.stored_microseconds, self._target.stored_microseconds, BATCH_SIZE
            )
        )
        ready_ids = self._defer_debounced_runs(events_by_ids.keys() | changed_id_pairs)
        ready_ids = ready_ids - self._summarized_ids | {""}
        events = [
            event
            for id_pair, group in events_by_ids.items()
            if ready_ids.issuperset(id_pair)
            for event in group
        ]
        citing_events = self._decision_links.index_decisions(
            logs, chain.from_iterable(events_by_ids.values())
        )
        correlation_ids = ready_ids.union(*map(get_correlation_ids, citing_events)) - {""}
        return Cursor(stop_index, stored_until), correlation_ids, events + citing_events

    def _defer_debounced_runs(self, id_pairs: Iterable[tuple[str, str]]) -> set[str]:
        """Defer those of `id_pairs` that belong to a debounced run, and return the ids of the others."""
        now = time.monotonic()
        deadlines = self._debounce_deadlines = {
            correlation_id: deadline
            for correlation_id, deadline in self._debounce_deadlines.items()
            if deadline > now
        }
        ready_ids: set[str] = set()
        for id_pair in id_pairs:
            if id_pair[0] in deadlines or id_pair[1] in deadlines:
                due_time = max(deadlines.get(correlation_id, 0) for correlation_id in id_pair)
                for correlation_id in filter(None, id_pair):
                    self._deferrals.setdefault(correlation_id, _Deferral(due_time, self._cursor))
            else:
                ready_ids.update(id_pair)
        return ready_ids

    def _summarize_runs(self, loader: RunLoader, joined_runs: Iterable[Run]) -> list[Run]:
        """Replace the rows of all runs in `loader`. Return the runs that may have a finding."""
        runs = {run.id: run for run in joined_runs if run.events}
        correlation_ids = loader.correlation_ids | runs.keys()
        old_run_rows = select_stored_rows(self._clickhouse, RUNS_TABLE, self._tenant, correlation_ids)
        calls = self._call_reader.query_calls(
            loader.correlation_ids,
            min((row.timestamp for row in old_run_rows), default=MAX_TIMESTAMP_NANOSECONDS),
            (self._leader or self)._saved_cursor.stored_microseconds,
        )
        run_resolver = RunResolver(runs.values(), loader.run_names)
        calls_by_run = group_calls_by_run(calls, run_resolver)

        # Summaries can outlive their records. A run that has lost records keeps its row until it receives a
        # newer record. `preserved_rows` has the Received time of each such row, by run id.
        preserved_ids = self._select_ids_with_deleted_records(loader, correlation_ids)
        preserved_ids |= {run.id for run in runs.values() if run.retired}
        preserved_rows = {
            row.run: row.received for row in old_run_rows if not row.deleted and row.run in preserved_ids
        }

        run_rows: list[RunRow] = []
        tool_rows: list[ToolCallRow] = []
        runs_to_recheck = []
        run_ids = runs.keys() | calls_by_run.keys()
        label_resolver = LabelResolver(self._clickhouse, self._tenant, correlation_ids)
        for run_id in run_ids:
            run, run_calls = runs.get(run_id) or Run(run_id, 0, 0), calls_by_run.get(run_id, [])
            labels = label_resolver.resolve_labels(run, run_calls, run_ids)
            try:
                row, run_tool_rows = self._run_summarizer.build_rows(
                    run, run_calls, labels, loader.get_annotations(run_id)
                )
            except Exception:  # one malformed run must not block the summaries of all later runs
                logger.exception("cannot summarize a run of the tenant %s", self._tenant)
                preserved_ids.add(run_id)
                preserved_rows[run_id] = MAX_TIMESTAMP_NANOSECONDS
                runs_to_recheck.append(run)
                continue
            if row.received > preserved_rows.get(run_id, 0):
                preserved_rows.pop(run_id, None)
                run_rows.append(row)
                tool_rows += run_tool_rows
                label_resolver.queue_backfill(run_calls, labels["harness_version"], row.actor)
                label_resolver.queue_run_backfill(run_calls, run_id, run_resolver)
            is_debounced = self._debounce_if_long(run, run_calls)
            # A debounced run can gain a finding from a peer's record whose summary is still deferred.
            if row.findings or (is_debounced and len(self._readers) > 1):
                runs_to_recheck.append(run)

        label_resolver.backfill_calls()
        old_tool_rows: Sequence[SummaryRow] = ()
        if times := [event.facts.time for event in loader.events.values() if event.facts]:
            old_tool_rows = select_stored_rows(
                self._clickhouse, TOOL_CALLS_TABLE, self._tenant, correlation_ids, (min(times), max(times))
            )
        replace_rows(self._clickhouse, TOOL_CALLS_TABLE, old_tool_rows, tool_rows, preserved_ids)
        replace_rows(self._clickhouse, RUNS_TABLE, old_run_rows, run_rows, preserved_rows)
        return runs_to_recheck

    def _report_check_results(
        self, local_log: LogSnapshot, loader: RunLoader, runs_to_recheck: Iterable[Run]
    ) -> None:
        indexes = set(local_log.decoder.select_own_indexes(loader.events))
        citations = (event.citation for run in runs_to_recheck for event in run.events)
        recheck_indexes = set(
            local_log.decoder.select_own_indexes(
                (citation.origin, citation.position) for citation in citations
            )
        )
        if self._is_provisional:
            recheck_indexes = indexes
        self._record_check_results(indexes - recheck_indexes, recheck_indexes)

    def _select_ids_with_deleted_records(self, loader: RunLoader, correlation_ids: Set[str]) -> set[str]:
        tags = {
            tag
            for event in loader.events.values()
            if not event.facts
            for tag in (event.trace_tag, event.run_tag)
        }
        if not tags:
            return set()
        return {
            correlation_id
            for correlation_id in correlation_ids
            if self._secrets.compute_tag(correlation_id) in tags
        }

    def _debounce_if_long(self, run: Run, calls: Sequence[StoredModelCall]) -> bool:
        """Delay the next summary of a long run in proportion to its size. Return whether it is long."""
        record_count = len(run.events) + len(calls)
        if record_count < LONG_RUN_RECORD_COUNT:
            return False
        correlation_ids = {
            run.id,
            *(event.facts.trace_id for event in run.events),
            *(call.trace_id for call in calls),
        }
        deadline = time.monotonic() + record_count * DEBOUNCE_SECONDS_PER_RECORD
        self._debounce_deadlines |= dict.fromkeys(correlation_ids - {""}, deadline)
        return True

    def _load_cursor(self) -> Cursor:
        """Return the saved cursor, or the start if the method has changed or the log is shorter than that."""
        rows = self._clickhouse.execute_statement(
            f"SELECT * FROM {_CURSORS_TABLE.name} FINAL "
            "WHERE Tenant = {tenant:String} AND Origin = {origin:String}",
            {"tenant": self._tenant, "origin": self._origin},
        )
        for row in rows:
            if (
                row["Method"] == self._method
                and row["Position"] <= self._readers[self._log_number].get_size()
            ):
                return Cursor(row["Position"], row["Stored"])
        return Cursor()

    def _save_cursor(self, cursor: Cursor) -> None:
        insert_rows(self._clickhouse, _CURSORS_TABLE, [(self._tenant, self._origin, self._method, *cursor)])
