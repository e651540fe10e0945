"""Removes erased runs' rows and erased people's pseudonyms from requests, so a resend restores nothing."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable

import msgspec
from msgspec import Struct, structs

from spanledger_audit.log import AuditLog
from spanledger_audit.store.reader import LogReaderBase
from spanledger_collector.privacy.row_edits import find_pseudonyms, redact_pseudonyms, remove_erased_links
from spanledger_common.memo import BoundedCache
from spanledger_storage.schema.blocks import decode_rows, edit_rows, encode_rows
from spanledger_storage.schema.rows import BLOCK_NAMES, RequestRows, RowBlock, TraceRunRow
from spanledger_storage.schema.tables import RowHeader

_RECORD_KIND = "erased_pseudonyms"  # the kind of the audit log record
_TAG_CACHE_SIZE = 50_000

# Called with a tenant, an erased run, and the traces that a request has newly linked to that run.
type NewTracesCallback = Callable[[str, str, set[str]], None]


class _ErasedPseudonymsRecord(Struct):
    tags: list[bytes]
    held: bool  # a legal hold prevented the erasure of rows that were already stored


_decode_trace_runs = msgspec.json.Decoder(TraceRunRow).decode_lines


def record_erased_pseudonyms(log: AuditLog, pseudonyms: Iterable[str], held: bool) -> None:
    """Append the tags of an erased person's `pseudonyms` to `log`. Set `held` if a legal hold applied.

    The erasure record has only a tag of the person's name, from which a row's pseudonym cannot be derived.
    """
    log.append_record(
        _RECORD_KIND, _ErasedPseudonymsRecord(sorted(map(log.secrets.compute_tag, pseudonyms)), held), by=""
    )


def copy_erased_pseudonyms(log: AuditLog, peer_log: LogReaderBase) -> None:
    """Append the erased-pseudonym records of a peer's log to `log`."""
    for entry in peer_log.iter_records(_RECORD_KIND):
        if entry.body:
            log.append_record(_RECORD_KIND, entry.body, by="")


class ErasureIndex:
    """The erasures in one tenant's log. It has only keyed tags, so it can test an id but cannot list ids."""

    def __init__(self, log: AuditLog) -> None:
        log_state = log.reader.read_log_state()
        self.erasure_count = len(log_state.erasures)
        self._erased_runs = log_state.erased_runs
        self._tags = BoundedCache(log.secrets.compute_tag, _TAG_CACHE_SIZE)
        self._erasure_times: dict[bytes, int] = {}
        self._redaction_times: dict[bytes, int] = {}
        for entry in log.reader.iter_records(_RECORD_KIND) if log_state.erased_people else ():
            if entry.body:
                record = msgspec.convert(entry.body, _ErasedPseudonymsRecord)
                self._erasure_times |= dict.fromkeys(record.tags, entry.received)
                self._redaction_times |= dict.fromkeys(() if record.held else record.tags, entry.received)

    def is_run_erased(self, name: str) -> bool:
        tag = self._tags[name]
        return any(erased.run.tag == tag for erased in self._erased_runs.get(tag, ()))

    def is_trace_erased(self, trace_id: str, run: str = "", declared: bool = False) -> bool:
        """Return whether a row with `trace_id` and `run` is erased, by the log's rule in `includes_leaf`."""
        tag = self._tags[trace_id]
        return any(
            erased.run.tag == tag or not run or (erased.run.declared and not declared)
            for erased in self._erased_runs.get(tag, ())
        )

    def get_erasure_time(self, pseudonym: str) -> int:
        """Return when `pseudonym` was erased, in nanoseconds, or 0. Later activity is new evidence."""
        return self._erasure_times.get(self._tags[pseudonym], 0)

    def get_redaction_time(self, pseudonym: str) -> int:
        """Like `get_erasure_time`, but counting only erasures that no legal hold restricted."""
        return self._redaction_times.get(self._tags[pseudonym], 0)

    def filter_rows(self, rows: RequestRows, on_new_traces: NewTracesCallback) -> RequestRows:
        """Return `rows` without erased runs' rows, links to erased traces, and erased pseudonyms."""
        blocks: dict[str, RowBlock] = {name: getattr(rows, name) for name in BLOCK_NAMES}
        if self._erased_runs:
            blocks = self._remove_erased_runs(rows, on_new_traces)
        if self._erasure_times:
            blocks = {name: self._redact_erased_people(name, block) for name, block in blocks.items()}
        return structs.replace(rows, **blocks)

    def _remove_erased_runs(
        self, request: RequestRows, on_new_traces: NewTracesCallback
    ) -> dict[str, RowBlock]:
        rows_by_block = {name: decode_rows(name, getattr(request, name).lines) for name in BLOCK_NAMES}
        pairs = {(row.trace_id, row.run) for rows in rows_by_block.values() for row in rows}
        erased_pairs = self._select_erased_pairs(request, pairs, on_new_traces)
        blocks, is_trace_erased = {}, self.is_trace_erased
        for name, rows in rows_by_block.items():
            kept_rows = [
                remove_erased_links(row, is_trace_erased)
                for row in rows
                if not erased_pairs or (row.trace_id, row.run) not in erased_pairs
            ]
            blocks[name] = getattr(request, name) if kept_rows == rows else encode_rows(kept_rows)
        return blocks

    def _select_erased_pairs(
        self, request: RequestRows, pairs: set[tuple[str, str]], on_new_traces: NewTracesCallback
    ) -> set[tuple[str, str]]:
        """Return the (trace id, run) `pairs` whose rows are erased, and report new traces of erased runs."""
        tags, runs = self._tags, self._erased_runs
        candidates = [(trace, run) for trace, run in pairs if tags[trace] in runs or tags[run] in runs]
        if not candidates:
            return set()
        trace_runs = _decode_trace_runs(request.trace_runs.lines)
        declared_pairs = {(row.trace_id, row.run) for row in trace_runs if row.declared}
        erased_pairs = {
            pair
            for pair in candidates
            if self.is_run_erased(pair[1]) or self.is_trace_erased(*pair, pair in declared_pairs)
        }
        new_traces_by_run: defaultdict[str, set[str]] = defaultdict(set)
        for trace, run in erased_pairs:
            if trace and not self.is_trace_erased(trace):
                new_traces_by_run[run].add(trace)
        for run, traces in new_traces_by_run.items():
            on_new_traces(request.tenant, run, traces)
            erased_pairs.update((trace, "") for trace in traces)
        return erased_pairs

    def _redact_erased_people(self, block_name: str, block: RowBlock) -> RowBlock:
        """Remove each erased pseudonym from the rows whose timestamp is before its erasure."""
        erasure_times = {
            name: time for name in find_pseudonyms(block) if (time := self.get_erasure_time(name))
        }
        if not erasure_times:
            return block

        def redact_row(row: RowHeader) -> RowHeader:
            timestamp = getattr(row, "timestamp", 0)  # a row type without one is always redacted
            pseudonyms = [name for name, time in erasure_times.items() if timestamp < time]
            return redact_pseudonyms(row, pseudonyms) if pseudonyms else row

        return edit_rows(block_name, block, redact_row)


class ErasureFilter:
    """Caches an ErasureIndex for each tenant.

    Ingest holds `lock` from filtering rows until they are in the spool. So once an erasure is in the log and
    `invalidate_cache` has returned, a row that it covers is either already in the spool or never will be.
    """

    def __init__(self, get_log: Callable[[str], AuditLog], on_new_traces: NewTracesCallback) -> None:
        """`on_new_traces` must persist its traces before it returns, since they may have stored rows."""
        self.lock = threading.Lock()
        self.on_new_traces = on_new_traces
        self._get_log = get_log
        self._indexes_by_tenant: dict[str, ErasureIndex] = {}

    def get_erasure_index(self, tenant: str) -> ErasureIndex | None:
        """Return the index of `tenant`, or None if it has no erasure. Raises if its log is unreadable.

        The same object is returned until the next erasure.
        """
        log = self._get_log(tenant)
        if not log.erasure_count:
            return None
        index = self._indexes_by_tenant.get(tenant)
        if index is None or index.erasure_count != log.erasure_count:
            index = self._indexes_by_tenant[tenant] = ErasureIndex(log)
        return index

    def invalidate_cache(self, tenant: str) -> None:
        with self.lock:
            self._indexes_by_tenant.pop(tenant, None)
