"""A request's path from a transport to disk: reserve, process, append to the log and the spool, reply."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self

from spanledger_collector.counters import IngestCounters
from spanledger_collector.ingest.admission import InFlightLimiter, TenantLimiter
from spanledger_collector.ingest.appenders import (
    AuditLogAppender,
    CommitErrors,
    PendingRequest,
    SpoolAppender,
)
from spanledger_collector.ingest.results import IngestResult, build_result, convert_to_rejection
from spanledger_collector.ingest.tasks import SHUTDOWN_TIMEOUT_SECONDS, FilePosition, RequestTask
from spanledger_collector.ingest.workers import PrepareFunction, PrepareWorkerPool
from spanledger_collector.limits.settings import MIB, IngestSettings
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.privacy.erasure_filter import ErasureFilter
from spanledger_collector.processing.pipeline import PreparedRequest, PrepareJob
from spanledger_collector.processing.request import prepare_request
from spanledger_collector.spool import Spool
from spanledger_collector.tenants import Sender, TenantProvider
from spanledger_common.errors import SpanledgerError, TooLargeError

__all__ = ["IngestOutcome", "IngestResult", "IngestService"]

_MAX_INLINE_BYTES = 16 * 1024  # up to this size, the round trip to a worker costs more than the processing
_MAX_INLINE_FILE_BYTES = MIB  # up to this size, a batch is processed before a worker could start
_REQUEST_OVERHEAD_BYTES = 16 * 1024  # reserved for each request, so that the number of tiny ones is bounded
_IDLE_SECONDS = 0.25  # the workers count as idle after this long without a backlog
_IDLE_TIMEOUT_SECONDS = 30

type IngestOutcome = IngestResult | SpanledgerError


class IngestService:
    """Stores OTLP requests for every transport and for file ingest. Use it as a context manager."""

    def __init__(
        self,
        tenants: TenantProvider,
        spool: Spool,
        counters: IngestCounters,
        settings: IngestSettings,
        erasure_filter: ErasureFilter,
        trace_context_directory: Path,
    ) -> None:
        self.settings = settings
        self.in_flight = InFlightLimiter(
            settings.max_inflight_bytes, settings.max_request_bytes + _REQUEST_OVERHEAD_BYTES
        )
        self._tenants, self._counters = tenants, counters
        self._tenant_limiters: dict[str, TenantLimiter] = {}
        self._workers = PrepareWorkerPool(settings.workers)
        self._commit_errors = CommitErrors()
        self._log_appender = AuditLogAppender(
            tenants, erasure_filter, counters, self._commit_errors, trace_context_directory
        )
        self._spool_appender = SpoolAppender(tenants, erasure_filter, spool, self._commit_errors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.in_flight.close(SHUTDOWN_TIMEOUT_SECONDS)
        self._workers.close()
        self._log_appender.close()
        self._spool_appender.close()

    async def submit_request(self, sender: Sender, request: OtlpRequest) -> IngestResult:
        """Store `request` in the audit log and the spool of the tenant of `sender`.

        Returns only once its audit events are fsynced under a signed checkpoint and its rows are fsynced in
        the spool. Raises InvalidInputError if it can never be stored, and UnavailableError if it should be
        sent again; the retry does not duplicate any part that was stored. Cancelling the caller, as a client
        that disconnects does, does not cancel the commit.
        """
        task = RequestTask(self._ingest_request(sender, request), eager_start=True)
        del request  # or the traceback of a rejection would keep the payload in memory
        outcome = await asyncio.shield(task)
        if isinstance(outcome, SpanledgerError):
            raise outcome
        return outcome

    async def _ingest_request(
        self, sender: Sender, request: OtlpRequest, file_position: FilePosition | None = None
    ) -> IngestOutcome:
        """The whole path of one request. `file_position` is None for a request from the network."""
        tenant, size = sender.tenant, len(request.payload)
        try:
            # Reserve memory, within the size limit and the tenant's rate limit.
            with self._reserve_capacity(tenant, size) as limiter:
                # Process: decode, then dialects, privacy and sampling.
                process = partial(_process_request, sender, request, limiter, file_position is None)
                if size <= _MAX_INLINE_BYTES or (file_position and file_position.is_inline):
                    prepared = process(prepare_request)
                else:
                    prepared = await self._workers.run_job(tenant, size, process)
                if file_position:
                    await file_position.wait_for_predecessors()

                # Append the audit events to the tenant's log, and wait for the group commit.
                pending = PendingRequest(tenant, prepared)
                duplicate_count = await self._log_appender.append_events(pending)

                # Append the rows to the spool, and wait for the group commit.
                await self._spool_appender.append_rows(pending)

                self._counters.record_stored_request(tenant, sender.token_id, request.signal, prepared.stats)
                return build_result(prepared, duplicate_count)
        except Exception as error:
            rejection = convert_to_rejection(error)
            self.record_rejection(sender, rejection)
            return rejection

    def submit_requests_in_order(
        self, sender: Sender, requests: Sequence[OtlpRequest]
    ) -> list[IngestOutcome]:
        """Like `submit_request`, for files: block, and return the result or the error of each of `requests`.

        They are processed in parallel, enter the log in the order given, and are never sampled. The calling
        thread must have no running event loop.
        """
        return asyncio.run(self._ingest_batch(sender, requests))

    def authenticate_sender(self, authorization: str | None) -> Sender:
        return self._tenants.authenticate_sender(authorization)

    def check_size(self, size: int) -> None:
        """Raise TooLargeError if `size` bytes exceed `intake.max_request_bytes`."""
        if size > self.settings.max_request_bytes:
            raise TooLargeError(
                f"the request is over {self.settings.max_request_bytes:,} bytes after inflation; "
                "send smaller batches or raise intake.max_request_bytes"
            )

    def record_rejection(self, sender: Sender, error: SpanledgerError) -> None:
        """Count a request that was rejected as a whole, under the message of `error`."""
        self._counters.record_rejection(sender.tenant, sender.token_id, str(error))

    def wait_until_idle(self) -> None:
        """Block a background job while requests queue for the workers, up to _IDLE_TIMEOUT_SECONDS."""
        deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
        while time.monotonic() < min(self._workers.last_backlog_time + _IDLE_SECONDS, deadline):
            time.sleep(_IDLE_SECONDS)

    def get_audit_commit_error(self, tenant: str) -> str | None:
        """Return why the last commit to the log or the trace context store of `tenant` failed, if it did."""
        return self._log_appender.get_last_error(tenant)

    def get_commit_errors(self) -> dict[str, str]:
        """Return the error of each store (the spool, or a tenant's log) whose last commit failed."""
        return dict(self._commit_errors.messages)

    async def _ingest_batch(self, sender: Sender, requests: Sequence[OtlpRequest]) -> list[IngestOutcome]:
        is_inline = sum(len(request.payload) for request in requests) <= _MAX_INLINE_FILE_BYTES
        tasks, read_ahead = [], deque[asyncio.Event]()
        for request in requests:
            position = FilePosition(tuple(read_ahead), is_inline)
            tasks.append(RequestTask(self._ingest_request(sender, request, position)))
            tasks[-1].add_done_callback(position.release_successors)
            read_ahead.append(position.released)
            # The rate limit is charged after processing, so reading further ahead would outrun it.
            if len(read_ahead) > 2 * self.settings.workers:
                await read_ahead.popleft().wait()
        return await asyncio.gather(*tasks)

    @contextmanager
    def _reserve_capacity(self, tenant: str, size: int) -> Iterator[TenantLimiter]:
        self.check_size(size)
        limiter = self._tenant_limiters.get(tenant) or self._tenant_limiters.setdefault(
            tenant, TenantLimiter(self._tenants.get_profile(tenant))
        )
        limiter.check_rate_limit()
        self.in_flight.reserve_bytes(tenant, size + _REQUEST_OVERHEAD_BYTES)
        try:
            yield limiter
        finally:
            self.in_flight.release_bytes(tenant, size + _REQUEST_OVERHEAD_BYTES)


def _process_request(
    sender: Sender, request: OtlpRequest, limiter: TenantLimiter, is_sampled: bool, prepare: PrepareFunction
) -> PreparedRequest:
    """Run `prepare` at the current sampling rates, and charge `limiter` before the worker's next job."""
    rates = limiter.get_sampling_rates() if is_sampled else {}
    prepared = prepare(PrepareJob(request, sender, limiter.profile, time.time_ns(), rates))
    limiter.charge_request(prepared, is_sampled)
    return prepared
