"""Retrying a call after a transient error."""

import time
from collections.abc import Awaitable, Callable
lazy import asyncio

from spanledger_common.errors import UnavailableError
from spanledger_semconv.backoff import Backoff

__all__ = ["Backoff", "call_with_retries", "call_with_retries_async"]


def call_with_retries[T](function: Callable[[], T], backoff: Backoff, max_attempts: int) -> T:
    """Call `function` until it does not raise UnavailableError, at most `max_attempts` times."""
    for failure_count in range(1, max_attempts):
        try:
            return function()
        except UnavailableError:
            time.sleep(backoff.get_delay(failure_count))
    return function()


async def call_with_retries_async[T](
    function: Callable[[], Awaitable[T]],
    backoff: Backoff,
    max_attempts: int,
    *,
    retry_on: type[Exception] = UnavailableError,
) -> T:
    """Await `function()` until it does not raise `retry_on`, at most `max_attempts` times."""
    for failure_count in range(1, max_attempts):
        try:
            return await function()
        except retry_on:
            await asyncio.sleep(backoff.get_delay(failure_count))
    return await function()
