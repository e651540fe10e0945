import asyncio

import pytest

from spanledger_common.errors import UnavailableError
from spanledger_common.retry import Backoff
from spanledger_evals import chat
from tests.support.evals import run_json_server


def request_completion(statuses):
    """Call a server that removes the first of `statuses` for each request, and responds with it."""

    async def call_server(url):
        client = chat.ChatClient(url)
        try:
            return await client.create_completion({})
        finally:
            await client.close()

    with run_json_server(lambda *_: (statuses.pop(0), "body")) as url:
        return asyncio.run(call_server(url))


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(chat, "RETRY_BACKOFF", Backoff(0, 0))


def test_create_completion_retries_overloaded_endpoint():
    assert request_completion([429, 502, 503, 200]) == b'"body"'


@pytest.mark.parametrize("error_statuses", [[500], [504] * chat.MAX_ATTEMPTS])
def test_create_completion_stops_at_other_status_or_attempt_limit(error_statuses):
    statuses = [*error_statuses, 200]
    with pytest.raises(UnavailableError, match=f"returned HTTP {error_statuses[0]}"):
        request_completion(statuses)
    assert statuses == [200]
