"""Group commit: concurrent requests share one fsync."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from spanledger_common.errors import UnavailableError


class GroupCommit[Item, Result]:
    """Calls `commit_batch(queue_key, items)` on a thread, with all that was queued during the previous call.

    `commit_batch` returns a result or an exception for each item; if it raises, every item fails. There is
    no timer, so a lone item is committed at once. Each queue has one commit at a time, in order, and a slow
    queue blocks only one of the `thread_count` threads. Callers may be on different event loops.
    """

    def __init__(
        self,
        name: str,
        commit_batch: Callable[[str, list[Item]], Sequence[Result | Exception]],
        thread_count: int,
    ) -> None:
        self._name, self._commit_batch = name, commit_batch
        # Plain threads, since ThreadPoolExecutor's bookkeeping is a measurable part of a small request.
        self._max_thread_count, self._thread_count = thread_count, 0
        self._ready_keys: SimpleQueue[str | None] = SimpleQueue()  # None stops a thread
        self._lock = threading.Lock()
        # A key is present while its queue is scheduled or committing.
        self._queues: dict[str, list[tuple[Item, asyncio.Future[Result]]]] = {}
        self._is_closed = False

    def commit_item(self, queue_key: str, item: Item) -> asyncio.Future[Result]:
        """Queue `item` now, and return a future that completes when its batch has been committed."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        with self._lock:
            if self._is_closed:
                raise UnavailableError("the collector is shutting down")
            if queue_key not in self._queues:
                if self._thread_count < min(len(self._queues) + 1, self._max_thread_count):
                    threading.Thread(target=self._run_thread, name=self._name, daemon=True).start()
                    self._thread_count += 1
                self._queues[queue_key] = []
                self._ready_keys.put(queue_key)
            self._queues[queue_key].append((item, future))
        return future

    def close(self) -> None:
        """Reject new items, without waiting for the queued ones."""
        with self._lock:
            self._is_closed = True
            for _ in range(self._thread_count):
                self._ready_keys.put(None)

    def _run_thread(self) -> None:
        for queue_key in iter(self._ready_keys.get, None):
            self._drain_queue(queue_key)

    def _drain_queue(self, queue_key: str) -> None:
        while True:
            self._commit_queued_items(queue_key)
            with self._lock:
                if not self._queues[queue_key]:
                    del self._queues[queue_key]
                    return
                if len(self._queues) > self._thread_count and not self._is_closed:
                    # Yield the thread, so that a busy queue cannot starve those that wait for one.
                    self._ready_keys.put(queue_key)
                    return

    def _commit_queued_items(self, queue_key: str) -> None:
        with self._lock:
            batch, self._queues[queue_key] = self._queues[queue_key], []
        try:
            outcomes = self._commit_batch(queue_key, [item for item, _ in batch])
        except Exception as error:
            outcomes = [error] * len(batch)

        # Wake each event loop once a batch, not once an item.
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Result], Result | Exception]]] = {}
        for (_, future), outcome in zip(batch, outcomes, strict=True):
            by_loop.setdefault(future.get_loop(), []).append((future, outcome))
        for loop, completions in by_loop.items():
            with suppress(RuntimeError):  # the loop is closed, so nothing awaits these futures
                loop.call_soon_threadsafe(_complete_futures, completions)


def _complete_futures[Result](completions: list[tuple[asyncio.Future[Result], Result | Exception]]) -> None:
    for future, outcome in completions:
        if future.cancelled():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
