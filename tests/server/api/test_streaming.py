import asyncio
import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
import uvicorn

from spanledger_common.errors import CorruptDataError
from spanledger_server.api.streaming import BUFFER_BYTES, JsonLinesResponse
from tests.support.server import run_spanledger


@contextmanager
def serve_lines(lines):
    """Serve `lines` as the API does. Yield the URL, and the semaphore that is released when they end."""
    slot = threading.Semaphore(0)

    async def handle_request(scope, receive, send):
        await JsonLinesResponse(lines, slot)(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        http_server = uvicorn.Server(uvicorn.Config(handle_request, lifespan="off", log_config=None))
        thread = threading.Thread(target=asyncio.run, args=(http_server.serve([listener]),))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", slot
        finally:
            http_server.should_exit = True
            thread.join()


def yield_row_then_fail():
    yield b'{"index": 1}\n'
    raise CorruptDataError("entry 2 is unreadable")


def test_response_reports_failure_after_first_line_to_every_client():
    with serve_lines(yield_row_then_fail()) as (url, _), pytest.raises(httpx.RemoteProtocolError):
        httpx.get(url, trust_env=False)
    with serve_lines(yield_row_then_fail()) as (url, _):
        result = run_spanledger("audit", "list", "--json", "--server", url, "--token", "any", code=1)
    assert (result.stdout, result.stderr) == ('{"index":1}\n', "error: entry 2 is unreadable\n")


def test_response_sends_immediately_applies_backpressure_and_stops_on_disconnect():
    first_read, produced_chunks = threading.Event(), []

    def generate_endless_lines():
        yield b"first\n"
        assert first_read.wait(20)
        while True:
            produced_chunks.append(1)
            yield b"x" * BUFFER_BYTES

    with serve_lines(generate_endless_lines()) as (url, slot):
        with httpx.stream("GET", url, trust_env=False) as response:
            chunks = response.iter_raw()
            assert next(chunks) == b"first\n"
            first_read.set()
            assert not slot.acquire(timeout=0.3)
            assert 0 < len(produced_chunks) < 100  # bounded by the socket buffers
        assert slot.acquire(timeout=20)
