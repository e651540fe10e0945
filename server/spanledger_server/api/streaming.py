"""Streams JSON lines from a blocking generator, in bounded memory, so that a client cannot miss a failure.

Starlette's StreamingResponse does not fit. It switches threads for every line, which makes a long listing
about ten times slower. Batching lines in the generator avoids that, but delays each until its batch is full.
"""

import asyncio
import logging
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from typing import override

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanledger_common.errors import SpanledgerError, UnauthenticatedError
from spanledger_server.wire import JSON_LINES_MEDIA_TYPE, encode_error

BUFFER_BYTES = 256 << 10
SEND_TIMEOUT_SECONDS = 600  # disconnect a client that reads nothing for this long
API_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

logger = logging.getLogger(__name__)


def build_error_response(error: SpanledgerError) -> Response:
    status, body = encode_error(error)
    challenge = {"www-authenticate": "Bearer"} if isinstance(error, UnauthenticatedError) else {}
    return Response(body, status, API_HEADERS | challenge, "application/json")


class JsonLinesResponse(Response):
    """Runs a generator of lines in its own thread, and sends each line as soon as the client can accept it.

    An error before the first line sets the HTTP status. A later error is sent as the last line, and the
    connection is then closed without terminating the chunked body, which every HTTP client reports.
    """

    def __init__(self, lines: Generator[bytes], slots: threading.Semaphore) -> None:
        """The caller must have acquired `slots`. The response releases it when `lines` ends or is closed."""
        self._lines = lines
        self._slots = slots
        self._loop = asyncio.get_running_loop()
        self._readable = asyncio.Event()  # wakes the event loop
        self._writable = threading.Condition()  # wakes the producer, and guards the fields below
        self._buffer = bytearray()
        self._is_finished = False
        self._is_cancelled = False
        self._error: SpanledgerError | None = None
        self.status_code = 200
        self.init_headers(API_HEADERS | {"content-type": JSON_LINES_MEDIA_TYPE})

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        threading.Thread(target=self._run_producer, name="operation", daemon=True).start()
        disconnect_task = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            chunk, is_last = await self._read_chunk()
            if self._error and is_last and not chunk:
                await build_error_response(self._error)(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while not is_last:
                await _send_chunk(send, chunk, more_body=True)
                chunk, is_last = await self._read_chunk()
            if self._error:
                chunk += encode_error(self._error)[1]
            # Returning while more_body is set makes the ASGI server close the connection.
            await _send_chunk(send, chunk, more_body=bool(self._error))
        finally:
            disconnect_task.cancel()
            self._cancel_producer()

    async def _read_chunk(self) -> tuple[bytes, bool]:
        """Wait for output, empty the buffer, and return its contents and whether the producer finished."""
        while True:
            self._readable.clear()
            with self._writable:
                if self._buffer or self._is_finished:
                    chunk, self._buffer = bytes(self._buffer), bytearray()
                    self._writable.notify()
                    return chunk, self._is_finished
            await self._readable.wait()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel_producer()

    def _cancel_producer(self) -> None:
        with self._writable:
            self._is_cancelled = True
            self._writable.notify()

    def _run_producer(self) -> None:
        failure = None
        try:
            with closing(self._lines):
                for line in self._lines:
                    self._write_line(line)
        except SpanledgerError as error:
            failure = error
        except Exception:
            logger.exception("an operation failed")
            failure = SpanledgerError("internal error: see the server's log for the cause")
        self._slots.release()
        with self._writable:
            self._error, self._is_finished = failure, True
        self._notify_readable()

    def _write_line(self, line: bytes) -> None:
        """Append `line` to the buffer. Block while the buffer has BUFFER_BYTES or more."""
        with self._writable:
            while len(self._buffer) >= BUFFER_BYTES and not self._is_cancelled:
                self._writable.wait()
            if self._is_cancelled:
                raise SpanledgerError("the client disconnected")
            if not self._buffer:
                self._notify_readable()
            self._buffer += line

    def _notify_readable(self) -> None:
        with suppress(RuntimeError):  # the loop is closed: the server stopped before this response ended
            self._loop.call_soon_threadsafe(self._readable.set)


async def _send_chunk(send: Send, chunk: bytes, more_body: bool) -> None:
    async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
        await send({"type": "http.response.body", "body": chunk, "more_body": more_body})
