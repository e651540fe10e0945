"""The two durable stages of a request: the tenant's audit log, and the spool. Both use group commit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct

from spanledger_audit.log import AuditLog
from spanledger_collector.counters import IngestCounters
from spanledger_collector.ingest.group_commit import GroupCommit
from spanledger_collector.ingest.results import describe_error
from spanledger_collector.ingest.trace_context_store import CandidatesByTrace, TraceContextStore
from spanledger_collector.privacy.erasure_filter import ErasureFilter, ErasureIndex
from spanledger_collector.processing.pipeline import PreparedRequest
from spanledger_collector.spool import Spool, SpoolFullError
from spanledger_collector.tenants import TenantProvider
from spanledger_common.errors import SpanledgerError, UnavailableError

_LOG_THREAD_COUNT = 8
_SPOOL_NAME = "spool"

logger = logging.getLogger(__name__)


class PendingRequest(Struct):
    """A processed request that is not durable yet."""

    tenant: str
    prepared: PreparedRequest
    applied_erasures: ErasureIndex | None = None

    def remove_erased_rows(self, erasure_filter: ErasureFilter) -> None:
        """Apply the tenant's erasures, unless they are applied already. Hold `erasure_filter.lock`."""
        erasures = erasure_filter.get_erasure_index(self.tenant)
        if erasures and erasures is not self.applied_erasures:
            self.prepared.rows = erasures.filter_rows(self.prepared.rows, erasure_filter.on_new_traces)
            self.applied_erasures = erasures


class CommitErrors:
    """The error message of each store whose last commit failed, by store name."""

    def __init__(self) -> None:
        self.messages: dict[str, str] = {}

    @contextmanager
    def track_commit(self, store_name: str) -> Iterator[None]:
        """Record whether the block succeeds, and map any error that it raises to UnavailableError."""
        try:
            yield
        except Exception as error:
            raise self.record_error(store_name, error) from None
        self.messages.pop(store_name, None)

    def record_error(self, store_name: str, error: Exception) -> UnavailableError:
        """Log `error` unless it is a repeat, and return the error for the clients."""
        message = describe_error(error)
        if self.messages.get(store_name) != message:
            logger.error("%s: %s", store_name, message)
        self.messages[store_name] = message
        # Whatever is wrong with a store, the request is not at fault: the client must keep it and retry.
        return UnavailableError(f"the {store_name} cannot be written just now")


class AuditLogAppender:
    """Appends to the tenants' audit logs. Each log commits independently of the others."""

    def __init__(
        self,
        tenants: TenantProvider,
        erasure_filter: ErasureFilter,
        counters: IngestCounters,
        commit_errors: CommitErrors,
        trace_context_directory: Path,
    ) -> None:
        self._tenants, self._erasure_filter = tenants, erasure_filter
        self._trace_context_directory = trace_context_directory
        self._counters, self._commit_errors = counters, commit_errors
        self._group_commit = GroupCommit[PendingRequest, int]("audit", self._commit_batch, _LOG_THREAD_COUNT)
        self._context_stores: dict[str, TraceContextStore] = {}  # by tenant

    async def append_events(self, request: PendingRequest) -> int:
        """Make the audit events of `request` durable, and return how many the log already had."""
        if not (request.prepared.audit_entries or request.prepared.trace_contexts):
            return 0
        return await self._group_commit.commit_item(request.tenant, request)

    def get_last_error(self, tenant: str) -> str | None:
        return self._commit_errors.messages.get(_format_log_name(tenant))

    def close(self) -> None:
        self._group_commit.close()
        for store in self._context_stores.values():
            store.close()

    def _commit_batch(self, tenant: str, batch: list[PendingRequest]) -> list[int]:
        keyed_entries = [entries for request in batch for entries in request.prepared.audit_entries]
        owners = [index for index, request in enumerate(batch) for _ in request.prepared.audit_entries]
        with self._commit_errors.track_commit(_format_log_name(tenant)):
            log = self._tenants.get_log(tenant)
            context_store = self._get_context_store(tenant, log)
            # Filter first: once the log has linked a trace to an erased run, the trace no longer looks new.
            if log.erasure_count:
                with self._erasure_filter.lock:
                    for request in batch:
                        request.remove_erased_rows(self._erasure_filter)
            result = log.append_events(keyed_entries)
            self._counters.record_audit_events(tenant, result.stored_count, result.duplicate_count)
            if contexts := [
                request.prepared.trace_contexts for request in batch if request.prepared.trace_contexts
            ]:
                context_store.merge_contexts(
                    contexts,
                    {keyed_entries[index][0] for index in result.skipped_indexes},
                    partial(self._append_candidates, tenant, log, batch),
                )

        duplicate_counts = [0] * len(batch)
        for skipped_index in result.skipped_indexes:
            duplicate_counts[owners[skipped_index]] += len(keyed_entries[skipped_index][1])
        return duplicate_counts

    def _get_context_store(self, tenant: str, log: AuditLog) -> TraceContextStore:
        if (store := self._context_stores.get(tenant)) and store.log is log:
            return store
        if store:  # the log was reopened
            self._context_stores.pop(tenant).close()
        path = self._trace_context_directory / f"{tenant}.db"
        store = self._context_stores[tenant] = TraceContextStore(log, path)
        return store

    def _append_candidates(
        self, tenant: str, log: AuditLog, batch: list[PendingRequest], candidates: CandidatesByTrace
    ) -> None:
        """Append `candidates`, and count each new one as an event of the last request with its trace."""
        requests = {trace_id: request for request in batch for trace_id in request.prepared.trace_contexts}
        owners = [requests[trace_id] for trace_id, group in candidates.items() for _ in group]
        keyed_entries = [(item.dedup_key, [item.entry]) for group in candidates.values() for item in group]
        result = log.append_events(keyed_entries)
        self._counters.record_audit_events(tenant, result.stored_count, result.duplicate_count)
        for index in sorted(set(range(len(owners))) - set(result.skipped_indexes)):
            owners[index].prepared.audit_entries.append(keyed_entries[index])


class SpoolAppender:
    """Appends to the spool. All tenants share each commit, but one tenant's error fails only its requests."""

    def __init__(
        self,
        tenants: TenantProvider,
        erasure_filter: ErasureFilter,
        spool: Spool,
        commit_errors: CommitErrors,
    ) -> None:
        self._tenants, self._erasure_filter = tenants, erasure_filter
        self._spool, self._commit_errors = spool, commit_errors
        self._group_commit = GroupCommit[PendingRequest, None]("spool", self._commit_batch, thread_count=1)

    async def append_rows(self, request: PendingRequest) -> None:
        """Make the rows of `request` durable, except those of erased runs."""
        prepared, rows = request.prepared, request.prepared.rows
        if prepared.audit_entries or rows.spans.row_count or rows.held.row_count or rows.logs.row_count:
            await self._group_commit.commit_item(_SPOOL_NAME, request)

    def close(self) -> None:
        self._group_commit.close()

    def _commit_batch(self, store_name: str, batch: list[PendingRequest]) -> list[Exception | None]:
        tenant_errors: dict[str, Exception] = {}
        # Holding the lock until the rows are in the spool keeps an erasure from missing them.
        with self._commit_errors.track_commit(store_name), self._erasure_filter.lock:
            for request in batch:
                try:
                    request.remove_erased_rows(self._erasure_filter)
                except SpanledgerError as error:
                    log_name = _format_log_name(request.tenant)
                    tenant_errors[request.tenant] = self._commit_errors.record_error(log_name, error)
            while True:
                try:
                    self._write_rows([request for request in batch if request.tenant not in tenant_errors])
                    break
                except SpoolFullError as error:  # nothing was written: retry without that tenant
                    tenant_errors[error.tenant] = error
        return [tenant_errors.get(request.tenant) for request in batch]

    def _write_rows(self, requests: list[PendingRequest]) -> None:
        get_profile = self._tenants.get_profile
        quotas = {request.tenant: get_profile(request.tenant).quota.spool_bytes for request in requests}
        self._spool.append_rows([request.prepared.rows for request in requests], quotas)


def _format_log_name(tenant: str) -> str:
    return f"audit log of {tenant}"
