import asyncio

import pytest

from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_common.retry import Backoff, call_with_retries, call_with_retries_async


def test_backoff_grows_to_maximum():
    backoff = Backoff(0.5, 3)
    assert [backoff.get_delay(count) for count in (1, 2, 3, 4, 10**9)] == [0.5, 1, 2, 3, 3]


def test_backoff_jitter_only_shortens_delay():
    delays = {Backoff(4, 4, jitter=0.5).get_delay(1) for _ in range(100)}
    assert len(delays) > 1
    assert all(2 <= delay <= 4 for delay in delays)


@pytest.mark.parametrize(("error_type", "expected_calls"), [(UnavailableError, 3), (InvalidInputError, 1)])
def test_call_with_retries_retries_only_transient_errors(error_type, expected_calls):
    calls = []

    def raise_error():
        calls.append(None)
        raise error_type("failed")

    with pytest.raises(error_type):
        call_with_retries(raise_error, Backoff(0, 0), max_attempts=3)
    assert len(calls) == expected_calls


@pytest.mark.parametrize(("error_type", "expected_calls"), [(TimeoutError, 3), (UnavailableError, 1)])
def test_call_with_retries_async_retries_only_given_error_type(error_type, expected_calls):
    calls = []

    async def raise_error():
        calls.append(None)
        raise error_type("failed")

    with pytest.raises(error_type):
        asyncio.run(call_with_retries_async(raise_error, Backoff(0, 0), 3, retry_on=TimeoutError))
    assert len(calls) == expected_calls
