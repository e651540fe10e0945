"""The JSON API: serves each operation at /api/v1/NAME, and their OpenAPI document next to them."""

import asyncio
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any
from urllib.parse import unquote

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from spanledger_common.errors import (
    InvalidInputError,
    NotFoundError,
    SpanledgerError,
    TooLargeError,
    UnavailableError,
)
from spanledger_common.validation_hints import format_validation_hint
from spanledger_server.api.openapi import encode_openapi_document
from spanledger_server.api.streaming import API_HEADERS, JsonLinesResponse, build_error_response
from spanledger_server.auth.roles import Caller
from spanledger_server.contexts import ServerContext
from spanledger_server.operations import MAX_ARGUMENT_BYTES, Operation, discover_api_operations
from spanledger_server.wire import API_PATH, LOCAL_USER_HEADER

MAX_CONCURRENT_CALLS = 64  # for each of the console port and the Unix socket
MAX_CONCURRENT_LARGE_CALLS = 2  # calls with a body over MAX_ARGUMENT_BYTES, which is buffered in memory
QUEUE_TIMEOUT_SECONDS = 10
QUEUE_POLL_SECONDS = 0.05
BODY_TIMEOUT_SECONDS = 300


def get_local_caller(request: Request) -> Caller:
    """Trust the user name in the request: access to the Unix socket implies write access to the data."""
    return Caller(unquote(request.headers.get(LOCAL_USER_HEADER, "local")))


def build_api_route(context: ServerContext, authenticate_request: Callable[[Request], Caller]) -> Route:
    """Return the route of all operations. `authenticate_request` returns the caller or raises an error."""
    operations = discover_api_operations()
    small_slots = threading.Semaphore(MAX_CONCURRENT_CALLS)
    large_slots = threading.Semaphore(MAX_CONCURRENT_LARGE_CALLS)

    async def handle_call(request: Request) -> Response:
        if request.path_params["name"] == "openapi.json" and request.method != "POST":
            # The document has no tenant data, so it requires no token.
            return Response(
                await run_in_threadpool(encode_openapi_document), 200, API_HEADERS, "application/json"
            )
        try:
            caller = authenticate_request(request)
            operation = operations.get(request.path_params["name"])
            if operation is None:
                raise NotFoundError(
                    f"there is no such operation: this server has {', '.join(sorted(operations))}"
                )
            # Authorize before buffering any of the body.
            context.authenticator.authorize_caller(caller, *operation.roles)
            max_bytes = operation.get_max_argument_bytes(context.get_settings())
            size = min(int(request.headers.get("content-length", max_bytes)), max_bytes)
            slots = large_slots if size > MAX_ARGUMENT_BYTES else small_slots
            await _acquire_slot(slots)
            try:
                arguments = await _read_arguments(request, operation, max_bytes)
            except BaseException:
                slots.release()
                raise
        except SpanledgerError as error:
            return build_error_response(error)
        return JsonLinesResponse(_encode_rows(operation.invoke_handler(context, caller, arguments)), slots)

    return Route(API_PATH + "{name}", handle_call, methods=["GET", "POST"])


async def _acquire_slot(slots: threading.Semaphore) -> None:
    deadline = time.monotonic() + QUEUE_TIMEOUT_SECONDS
    while not slots.acquire(blocking=False):
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"the server is busy: no call slot became free in {QUEUE_TIMEOUT_SECONDS} seconds; try again"
            )
        await asyncio.sleep(QUEUE_POLL_SECONDS)


async def _read_arguments(request: Request, operation: Operation[Any, Any], max_bytes: int) -> Any:
    """Decode the arguments of `operation` from the query string of a GET or the JSON body of a POST."""
    try:
        if request.method != "POST":
            if operation.is_mutating:
                raise InvalidInputError(f"{operation.name} modifies data, so it requires POST")
            return msgspec.convert(dict(request.query_params), operation.arguments_type, strict=False)
        if request.query_params:
            raise InvalidInputError("a POST takes its arguments in the body, not in the URL")
        # CSRF protection: a cross-origin request with this content type requires a CORS preflight.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise InvalidInputError("a POST requires the header `content-type: application/json`")
        body = await read_body(request, max_bytes)
        return msgspec.json.decode(body or b"{}", type=operation.arguments_type)
    except msgspec.ValidationError as error:
        hint = format_validation_hint(error, operation.arguments_type)
        raise InvalidInputError(f"invalid arguments for {operation.name}: {error}{hint}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInputError(f"invalid arguments for {operation.name}: {error}") from error


async def read_body(request: Request, max_bytes: int) -> bytearray:
    """Return the body of `request`. Raise TooLargeError as soon as it exceeds `max_bytes`."""
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise TooLargeError(f"the request is over {max_bytes:,} bytes")
    except ClientDisconnect, TimeoutError:
        raise InvalidInputError(
            f"incomplete request body: the client disconnected or took over {BODY_TIMEOUT_SECONDS} seconds"
        ) from None
    return body


def _encode_rows(rows: Generator[Any]) -> Generator[bytes]:
    encode = msgspec.json.Encoder().encode
    with closing(rows):
        for row in rows:
            yield encode(row) + b"\n"
