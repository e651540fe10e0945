"""The HTTP transport of the embedded engine, with one thread per connection.

chdb's calls block, so an asynchronous server would pass every request and body chunk to a thread. With
uvicorn, that costs more start-up time and memory than `http.server` does, and saves no CPU time.
"""

import socket
from collections.abc import Iterator
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BufferedIOBase
from typing import override
from urllib.parse import parse_qsl, urlsplit

from spanledger_storage.embedded.engine import EmbeddedEngine, EngineError
from spanledger_storage.embedded.http_interface import (
    EngineRequest,
    EngineResponse,
    build_error_response,
    execute_request,
    has_password,
)

CHUNK_BYTES = 1 << 20
IDLE_TIMEOUT_SECONDS = 60


class EngineHttpServer(ThreadingHTTPServer):
    """Serves `engine` on `listener`, which is already listening, to clients that have `password`."""

    def __init__(self, listener: socket.socket, password: str, engine: EmbeddedEngine) -> None:
        super().__init__(listener.getsockname(), _RequestHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.engine = engine
        self._password = password

    def authenticate_request(self, request: EngineRequest) -> bool:
        return has_password(request, self._password)


class _RequestHandler(BaseHTTPRequestHandler):
    server: EngineHttpServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = IDLE_TIMEOUT_SECONDS

    def do_GET(self) -> None:
        if urlsplit(self.path).path == "/ping":
            self._write_response(EngineResponse(body=b"Ok.\n"))
        else:
            self.do_POST()

    def do_POST(self) -> None:
        arguments = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        request = EngineRequest(self.command, arguments, self.headers, iter_body(self.headers, self.rfile))
        try:
            if self.server.authenticate_request(request):
                response = execute_request(self.server.engine, request)
            else:
                self.close_connection = True  # the body is left unread
                error = EngineError(516, "AUTHENTICATION_FAILED", "Authentication failed")
                response = build_error_response(error)
            self._write_response(response)
        except OSError:
            self.close_connection = True

    @override
    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since a request line contains the query."""

    def _write_response(self, response: EngineResponse) -> None:
        self.send_response_only(response.status)
        for name, value in {**response.headers, "Content-Length": str(len(response.body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)


def iter_body(headers: Message, stream: BufferedIOBase) -> Iterator[bytes]:
    """Yield a request's body from `stream`, in pieces of at most CHUNK_BYTES.

    Raises ConnectionAbortedError if it is truncated, so that part of a batch is never stored under the
    deduplication token of the whole.
    """
    if headers.get("Transfer-Encoding", "").lower() != "chunked":
        yield from _iter_bytes(stream, int(headers.get("Content-Length", 0)))
        return
    while size := int(_read_line(stream).partition(b";")[0], 16):
        yield from _iter_bytes(stream, size)
        _read_line(stream)
    while _read_line(stream):  # trailers
        pass


def _iter_bytes(stream: BufferedIOBase, size: int) -> Iterator[bytes]:
    for start in range(0, size, CHUNK_BYTES):
        expected_size = min(size - start, CHUNK_BYTES)
        chunk = stream.read(expected_size)
        if len(chunk) < expected_size:
            raise ConnectionAbortedError
        yield chunk


def _read_line(stream: BufferedIOBase) -> bytes:
    line = stream.readline(CHUNK_BYTES)
    if not line.endswith(b"\n"):
        raise ConnectionAbortedError
    return line.strip()
