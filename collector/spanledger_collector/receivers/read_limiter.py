"""Bounds the memory of gRPC messages that are still arriving.

gRPC reveals neither a message nor its size until all of it has arrived. So each read counts as a request of
the maximum size, and only a few run at once. Flow control limits what a waiting call can send.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from spanledger_collector.limits.fairness import CapacityPool
from spanledger_collector.limits.settings import BODY_TIMEOUT_SECONDS
from spanledger_common.errors import UnavailableError

MAX_WAITING_CALLS = 1024
QUEUE_TIMEOUT_SECONDS = 5  # well within an exporter's default timeout of 10 seconds
CONTENDED_READ_TIMEOUT_SECONDS = 2  # for each read but the oldest, while other calls wait for a slot


class ReadLimiter:
    """Allows `slot_count` concurrent reads, on one event loop.

    No tenant can hold every slot, and the waiting tenant that holds the fewest gets the next one.
    """

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._slots_in_use: Counter[str] = Counter()
        self._call_pool = CapacityPool(MAX_WAITING_CALLS)
        self._waiters: dict[str, deque[asyncio.Future[None]]] = {}
        self._active_reads: dict[asyncio.Timeout, float] = {}  # the start time of each read, oldest first

    @asynccontextmanager
    async def acquire_slot(self, tenant: str) -> AsyncIterator[None]:
        """Hold a slot for the block. Raises UnavailableError if the wait or the block times out."""
        if not self._call_pool.has_capacity(tenant, 1):
            raise UnavailableError("too many calls wait to be read; send again shortly")
        loop = asyncio.get_running_loop()
        grant: asyncio.Future[None] = loop.create_future()
        self._call_pool.add_usage(tenant, 1)
        self._waiters.setdefault(tenant, deque()).append(grant)
        self._update_slots()
        timeout = asyncio.timeout(QUEUE_TIMEOUT_SECONDS)
        try:
            async with timeout:
                await grant
                self._active_reads[timeout] = loop.time()
                self._update_slots()
                yield
        except TimeoutError:
            was_reading = timeout in self._active_reads
            cause = "the message arrived too slowly" if was_reading else "the collector is busy"
            raise UnavailableError(f"{cause}; send again shortly") from None
        finally:
            self._call_pool.add_usage(tenant, -1)
            self._active_reads.pop(timeout, None)
            if grant.done() and not grant.cancelled():
                self._slots_in_use -= Counter([tenant])
            elif grant in (queue := self._waiters.get(tenant, deque())):
                queue.remove(grant)
                if not queue:
                    del self._waiters[tenant]
            self._update_slots()

    def _update_slots(self) -> None:
        """Grant the free slots, then set the timeout of each read by whether calls still wait."""
        while self._waiters and self._slots_in_use.total() < self._slot_count:
            tenant = min(self._waiters, key=self._slots_in_use.__getitem__)
            if self._slots_in_use[tenant] >= self._slot_count - 1:
                break
            queue = self._waiters.pop(tenant)
            grant = queue.popleft()
            if queue:
                self._waiters[tenant] = queue  # reinserted last, so that ties rotate among tenants
            if not grant.cancelled():
                grant.set_result(None)
                self._slots_in_use[tenant] += 1
        for index, (timeout, start_time) in enumerate(self._active_reads.items()):
            deadline = start_time + (
                CONTENDED_READ_TIMEOUT_SECONDS if self._waiters and index else BODY_TIMEOUT_SECONDS
            )
            if timeout.when() != deadline and not timeout.expired():
                timeout.reschedule(deadline)
