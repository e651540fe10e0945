"""Scheduling of the task that stores a request: cancellation at shutdown, and the order of a file."""

import asyncio
from collections.abc import Sequence
from typing import override

SHUTDOWN_TIMEOUT_SECONDS = 10  # for the requests in flight


class RequestTask[Result](asyncio.Task[Result]):
    """A task whose cancellation takes effect only after SHUTDOWN_TIMEOUT_SECONDS.

    An event loop that shuts down cancels its tasks and waits for them, so the requests in flight get that
    long to finish their commits.
    """

    @override
    def cancel(self, msg: object = None) -> bool:
        if self.done():
            return False
        self.get_loop().call_later(SHUTDOWN_TIMEOUT_SECONDS, super().cancel, msg)
        return True


class FilePosition:
    """Keeps one request of a file behind the earlier ones, although they are processed in parallel."""

    def __init__(self, predecessors: Sequence[asyncio.Event], is_inline: bool) -> None:
        """`predecessors` has the `released` event of each earlier request that may still be processing."""
        self.is_inline = is_inline  # whether the whole batch is too small to start a worker for
        self.released = asyncio.Event()  # set once the request is queued for the log, or has failed
        self._predecessors = predecessors

    async def wait_for_predecessors(self) -> None:
        """Wait for the earlier requests. The caller must then queue its events before it next suspends."""
        for predecessor in self._predecessors:
            await predecessor.wait()
        self.released.set()

    def release_successors(self, _task: object) -> None:
        """The task's done callback, so that a request that fails early does not block the later ones."""
        self.released.set()
