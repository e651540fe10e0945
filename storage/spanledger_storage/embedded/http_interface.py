"""The subset of ClickHouse's HTTP interface that its client libraries use, apart from the transport."""

import base64
import hmac
import re
from collections.abc import Iterator
from email.message import Message
from http import HTTPStatus
from itertools import chain

from msgspec import Struct

from spanledger_common.errors import InvalidInputError
from spanledger_storage.embedded import native
from spanledger_storage.embedded.engine import EmbeddedEngine, EngineError, StatementContext
from spanledger_storage.protocol import (
    ERROR_CODE_HEADER,
    FORMAT_HEADER,
    QUERY_PARAMETER_PREFIX,
    TRANSPORT_PARAMETERS,
    is_multipart_form,
    parse_error_code,
    parse_output_format,
    parse_query_form,
)

_UNKNOWN_EXCEPTION_CODE = 1002
_NON_SETTING_ARGUMENTS = TRANSPORT_PARAMETERS | {"query", "database", "default_format", "readonly"}
_INSERT = re.compile(rb"\s*(INSERT\s+INTO\s(?:`[^`]*`|[^`])*?)\sFORMAT\s+(\w+)[ \t]*\r?\n?", re.IGNORECASE)
_STATUS_BY_ERROR_CODE = {
    **dict.fromkeys((6, 26, 27, 36, 53, 62, 117), HTTPStatus.BAD_REQUEST),
    **dict.fromkeys((46, 47, 60, 73, 81, 115), HTTPStatus.NOT_FOUND),
    **dict.fromkeys((164, 497, 516), HTTPStatus.FORBIDDEN),
    159: HTTPStatus.REQUEST_TIMEOUT,
}


class EngineRequest(Struct, frozen=True):
    method: str
    arguments: dict[str, str]  # from the URL's query string
    headers: Message
    body: Iterator[bytes]


class EngineResponse(Struct, frozen=True):
    status: HTTPStatus = HTTPStatus.OK
    headers: dict[str, str] = {}
    body: bytes | bytearray | memoryview = b""
    body_owner: object = None  # keeps chdb's result alive while `body` points into it


def has_password(request: EngineRequest, password: str) -> bool:
    """Return whether `request` carries `password`, by basic authentication, header or URL argument."""
    supplied = request.headers.get("X-ClickHouse-Key", request.arguments.get("password", "")).encode()
    if match := re.fullmatch(r"Basic ([A-Za-z0-9+/]+)=*", request.headers.get("Authorization", "")):
        try:
            supplied = base64.b64decode(match[1] + "==").partition(b":")[2]
        except ValueError:
            return False
    return hmac.compare_digest(supplied, password.encode())


def execute_request(engine: EmbeddedEngine, request: EngineRequest) -> EngineResponse:
    """Run the statement in an authenticated `request`. A ClickHouse error becomes an error response.

    The request has every privilege. As on a server, GET or `readonly=1` restricts it to reading.
    """
    try:
        return _execute_statement(engine, request)
    except (RuntimeError, UnicodeDecodeError) as error:
        for _ in request.body:  # a client reads no response until it has sent the whole body
            pass
        return build_error_response(error)


def build_error_response(error: Exception) -> EngineResponse:
    code = parse_error_code(str(error)) or _UNKNOWN_EXCEPTION_CODE
    status = _STATUS_BY_ERROR_CODE.get(code, HTTPStatus.INTERNAL_SERVER_ERROR)
    return EngineResponse(status, {ERROR_CODE_HEADER: str(code)}, f"{error}\n".encode(errors="replace"))


def _execute_statement(engine: EmbeddedEngine, request: EngineRequest) -> EngineResponse:
    arguments, body = request.arguments, request.body
    if "Content-Encoding" in request.headers or arguments.get("decompress") == "1":
        raise EngineError(48, "NOT_IMPLEMENTED", "Compression is not supported: turn it off in the client")
    if is_multipart_form(content_type := request.headers.get("Content-Type", "")):
        try:
            arguments = arguments | parse_query_form(content_type, b"".join(body))
        except InvalidInputError as error:
            raise EngineError(36, "BAD_ARGUMENTS", str(error)) from None
    context = _build_context(request, arguments)
    # The statement is the `query` argument followed by the body, or else the body alone.
    head = arguments["query"].encode() + b"\n" if "query" in arguments else next(body, b"")
    if not context.read_only and (match := _INSERT.match(head)):
        chunks = filter(None, chain([head[match.end() :]], body))
        engine.insert_stream(context, match[1].decode(), match[2].decode(), chunks)
        return EngineResponse()
    return _execute_query(engine, context, b"".join(chain([head], body)), arguments)


def _build_context(request: EngineRequest, arguments: dict[str, str]) -> StatementContext:
    settings, parameters = {}, {}
    for name, value in arguments.items():
        if name.startswith(QUERY_PARAMETER_PREFIX):
            parameters[name.removeprefix(QUERY_PARAMETER_PREFIX)] = value
        elif name not in _NON_SETTING_ARGUMENTS:
            settings[name] = value
    return StatementContext(
        database=arguments.get("database", request.headers.get("X-ClickHouse-Database", "")),
        settings=settings,
        parameters=parameters,
        read_only=request.method == "GET" or arguments.get("readonly", "0") != "0",
    )


def _execute_query(
    engine: EmbeddedEngine, context: StatementContext, query: bytes, arguments: dict[str, str]
) -> EngineResponse:
    try:
        statement = query.decode()
    except UnicodeDecodeError:
        raise EngineError(62, "SYNTAX_ERROR", "The query is not UTF-8") from None
    default_format = arguments.get("default_format", "TabSeparated")
    result = engine.execute_query(context, statement, default_format)
    if not result.size():
        return EngineResponse()
    output_format, output = parse_output_format(statement, default_format), result.get_memview().view()
    revision = arguments.get("client_protocol_version", "")
    if (
        output_format == "Native"
        and revision.isdecimal()
        and float(revision) >= native.MIN_CONVERTED_REVISION
    ):
        output = native.convert_to_recent_revision(result.bytes())
    return EngineResponse(HTTPStatus.OK, {FORMAT_HEADER: output_format}, output, result)
