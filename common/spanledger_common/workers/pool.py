"""Several worker processes that run the same handler."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue

from spanledger_common.workers.process import WorkerProcess


class WorkerPool[Reply]:
    """`size` workers from `create_worker`. Each process starts only when a call finds the others busy."""

    def __init__(self, size: int, create_worker: Callable[[], WorkerProcess[Reply]]) -> None:
        self._workers = [create_worker() for _ in range(size)]
        self._idle_workers: LifoQueue[WorkerProcess[Reply]] = LifoQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)

    def send_request(self, request: object, *payloads: bytes) -> Reply:
        """Wait for an idle worker, and return its reply. See WorkerProcess.send_request."""
        worker = self._idle_workers.get()
        try:
            return worker.send_request(request, *payloads)
        finally:
            self._idle_workers.put(worker)

    def map_requests(self, requests: Iterable[object]) -> Iterator[Reply]:
        """Yield the reply to each of `requests` in order, with at most two a worker computed ahead."""
        threads = ThreadPoolExecutor(len(self._workers))
        pending: deque[Future[Reply]] = deque()
        try:
            for request in requests:
                pending.append(threads.submit(self.send_request, request))
                if len(pending) > 2 * len(self._workers):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
