"""Calling an operation over HTTP, at a URL or on the data directory's Unix socket.

This uses http.client because importing httpx would slow the start of every command that calls a server.
"""

import socket
import ssl
from collections.abc import Iterator
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_server.auth.roles import get_os_user
from spanledger_server.operations import Operation
from spanledger_server.wire import (
    API_PATH,
    ERROR_PREFIX,
    JSON_LINES_MEDIA_TYPE,
    LOCAL_USER_HEADER,
    decode_error,
)

CONNECT_TIMEOUT_SECONDS = 10
READ_CHUNK_BYTES = 1 << 20


class RemoteServer(msgspec.Struct, frozen=True):
    """The values of --server, --token, --ca-cert, --client-cert and --client-key."""

    url: str
    token: str | None
    ca_cert: Path | None
    client_cert: Path | None
    client_key: Path | None


def call_local[R](
    server_socket: socket.socket, operation: Operation[Any, R], arguments: object
) -> Iterator[R]:
    """Run `operation` as the OS user over `server_socket`, and return an iterator of its rows."""
    connection = HTTPConnection("localhost")
    connection.sock = server_socket
    headers = {LOCAL_USER_HEADER: quote(get_os_user())}
    return _stream_rows(connection, "the server", "", headers, operation, arguments)


def call_remote[R](remote: RemoteServer, operation: Operation[Any, R], arguments: object) -> Iterator[R]:
    """Connect to `remote`, and return an iterator that runs `operation` there and yields its rows."""
    token = (remote.token or "").strip()
    if not token:
        raise InvalidInputError("--server needs a token: set SPANLEDGER_TOKEN or pass --token")
    if not (token.isascii() and token.isprintable()):
        raise InvalidInputError("--token is invalid: it must contain only printable ASCII characters")
    try:
        url = urlsplit(remote.url)
        if url.scheme not in ("http", "https") or not url.hostname or url.username is not None:
            raise ValueError
        connection = (
            HTTPSConnection(url.netloc, timeout=CONNECT_TIMEOUT_SECONDS, context=_create_tls_context(remote))
            if url.scheme == "https"
            else HTTPConnection(url.netloc, timeout=CONNECT_TIMEOUT_SECONDS)
        )
    except ValueError, HTTPException:
        raise InvalidInputError("--server must be the console's URL, such as http://localhost:4319") from None
    try:
        connection.connect()
    except OSError as error:
        raise UnavailableError(f"cannot connect to {remote.url}: {error.strerror or error}") from error
    connection.sock.settimeout(None)  # the server sends nothing for minutes while it verifies a long log
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    headers = {"authorization": f"Bearer {token}"}
    return _stream_rows(connection, remote.url, url.path.rstrip("/"), headers, operation, arguments)


def _create_tls_context(remote: RemoteServer) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=remote.ca_cert)
        if remote.client_cert:
            context.load_cert_chain(remote.client_cert, remote.client_key)
    except ssl.SSLError as error:
        raise InvalidInputError(f"cannot use --ca-cert, --client-cert or --client-key: {error}") from error
    return context


def _stream_rows[R](
    connection: HTTPConnection,
    server_name: str,
    base_path: str,
    headers: dict[str, str],
    operation: Operation[Any, R],
    arguments: object,
) -> Iterator[R]:
    """POST `arguments` to `operation`, yield the rows of the JSON Lines response, and close `connection`.

    An error line from the server is raised as its own exception type. Any other failure is raised as
    UnavailableError, whose message includes `server_name`.
    """
    decode_row = msgspec.json.Decoder(operation.row_type).decode
    body, headers = msgspec.json.encode(arguments), headers | {"content-type": "application/json"}
    try:
        with closing(connection):
            connection.request("POST", base_path + API_PATH + operation.name, body, headers)
            response = connection.getresponse()
            is_row_stream = (
                response.status == HTTPStatus.OK
                and response.getheader("content-type") == JSON_LINES_MEDIA_TYPE
            )
            for line in _read_lines(response) if is_row_stream else [response.read(READ_CHUNK_BYTES)]:
                if line.startswith(ERROR_PREFIX):
                    raise decode_error(line)
                if not is_row_stream:
                    raise UnavailableError(
                        f"{server_name} returned {response.status} {response.reason}, which is not a "
                        "Spanledger API response: is this the console's port?"
                    )
                yield decode_row(line)
    except msgspec.DecodeError as error:
        raise UnavailableError(f"cannot decode the response from {server_name}: {error}") from error
    except (OSError, HTTPException) as error:
        cause = getattr(error, "strerror", None) or "the connection was closed"
        raise UnavailableError(f"the response from {server_name} is incomplete: {cause}") from error


def _read_lines(response: HTTPResponse) -> Iterator[bytes]:
    """Yield the lines of `response`. Unlike `iter(response)`, raise HTTPException if it is truncated."""
    pending_chunks: list[bytes] = []
    while chunk := response.read1(READ_CHUNK_BYTES):
        pending_chunks.append(chunk)
        if b"\n" in chunk:
            *lines, partial_line = b"".join(pending_chunks).split(b"\n")
            pending_chunks = [partial_line]
            yield from lines
    if any(pending_chunks) or response.length:
        raise HTTPException
