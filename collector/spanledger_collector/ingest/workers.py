"""Runs `prepare_request` in worker processes, so that large requests use every core."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from msgspec import msgpack, structs

from spanledger_collector.limits.fairness import FairQueue
from spanledger_collector.processing.pipeline import PreparedRequest, PrepareJob
from spanledger_collector.processing.request import prepare_request
from spanledger_collector.processing.worker import create_handler
from spanledger_common.workers import WorkerPool, WorkerProcess

type PrepareFunction = Callable[[PrepareJob], PreparedRequest]
type _Job = Callable[[PrepareFunction], PreparedRequest]

_decode_reply = msgpack.Decoder(PreparedRequest).decode


class PrepareWorkerPool:
    """`worker_count` threads that each drive one process. With 0, one thread prepares requests itself.

    The queue is fair by bytes, so a request waits behind another tenant's backlog for one request at most.
    """

    def __init__(self, worker_count: int) -> None:
        self.last_backlog_time = -math.inf  # when a job last had to wait, by time.monotonic
        self._prepare = self._prepare_in_worker if worker_count else prepare_request
        self._threads = ThreadPoolExecutor(max(worker_count, 1), thread_name_prefix="prepare")
        self._processes = WorkerPool(worker_count, partial(WorkerProcess, "ingest-worker", create_handler))
        self._lock = threading.Lock()
        self._queue: FairQueue[tuple[_Job, Future[PreparedRequest]]] = FairQueue()

    async def run_job(self, tenant: str, size: int, job: _Job) -> PreparedRequest:
        """Wait for a free worker, then call `job` on its thread with a function that prepares a request."""
        future: Future[PreparedRequest] = Future()
        future.set_running_or_notify_cancel()  # a queued job cannot be removed, so it cannot be cancelled
        with self._lock:
            self._queue.put_item(tenant, size, (job, future))
        self._threads.submit(self._run_next_job)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Kill the processes. Jobs that need one fail with UnavailableError."""
        self._threads.shutdown(wait=False)
        self._processes.close()

    def _run_next_job(self) -> None:
        with self._lock:
            job, future = self._queue.pop_item()
            if self._queue:
                self.last_backlog_time = time.monotonic()
        try:
            future.set_result(job(self._prepare))
        except Exception as error:
            future.set_exception(error)

    def _prepare_in_worker(self, job: PrepareJob) -> PreparedRequest:
        without_payload = structs.replace(job, request=job.request._replace(payload=b""))
        return _decode_reply(self._processes.send_request(without_payload, job.request.payload))
