"""Runs users' SQL, read-only and within limits, for `spanledger sql` and for tokens with the `sql` role."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import parse_qsl

from msgspec import Struct

from spanledger_common.errors import InvalidInputError, RefusedError, SpanledgerError, TooLargeError
from spanledger_storage.client import MAX_QUERY_SECONDS, ClickHouse
from spanledger_storage.errors import classify_query_error
from spanledger_storage.protocol import (
    ERROR_CODE_HEADER,
    FORMAT_HEADER,
    TRANSPORT_PARAMETERS,
    is_multipart_form,
    parse_query_form,
)

MAX_QUERY_BYTES = 256 << 10

# Arguments that affect only the result, and can neither raise a limit nor name a file.
_ALLOWED_ARGUMENT = re.compile(
    r"param_\w+|client_protocol_version|default_format|database|limit|offset|final|join_use_nulls|session_timezone"
    r"|date_time_(input|output)_format|cast_string_to_dynamic_use_inference"
    r"|output_format_(json|csv|tsv|pretty|native|arrow|parquet|decimal)_\w+",
    re.ASCII,
)
# clickhouse-connect sends only the settings that this query reports as changeable, and under readonly=1 none
# is. The replacement reports the allowed ones.
_SETTINGS_PROBE = b"SELECT name, value, readonly FROM system.settings LIMIT"
_SETTINGS_PROBE_REPLACEMENT = (
    f"SELECT name, value, NOT match(name, '^(max_execution_time|{_ALLOWED_ARGUMENT.pattern})$') AS readonly "
    "FROM system.settings LIMIT"
).encode()
_RELAYED_HEADERS = (ERROR_CODE_HEADER, FORMAT_HEADER)
# A query controls the response body, so a browser must not interpret it on the console's origin.
_PLAIN_TEXT_HEADERS = {"Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff"}


class GatewayResponse(Struct, frozen=True):
    status: int
    headers: dict[str, str]
    body: bytes


def run_sql(
    clickhouse: ClickHouse, query: str, format: str = "PrettyCompact", *, local: bool = False
) -> bytes:
    """Return the result of `query` in the ClickHouse output `format`. For `local`, see `proxy_query`."""
    arguments = {"default_format": format, "output_format_pretty_color": "0"}
    response = clickhouse.proxy_query(
        _validate_query(query.encode(errors="surrogateescape")), arguments, local=local
    )
    if response.status != HTTPStatus.OK:
        raise classify_query_error(clickhouse.description, response.data.decode(errors="replace"))
    return response.data


def handle_http_query(
    clickhouse: ClickHouse, query_string: str, body: bytes, headers: Mapping[str, str]
) -> GatewayResponse:
    """Handle a request to ClickHouse's HTTP interface. The caller must have authenticated it."""
    request_arguments = dict(parse_qsl(query_string, keep_blank_values=True))
    headers = {name.lower(): value for name, value in headers.items()}
    for header, name in (("x-clickhouse-database", "database"), ("x-clickhouse-format", "default_format")):
        if header in headers:
            request_arguments.setdefault(name, headers[header])
    try:
        if "content-encoding" in headers or "1" in (
            request_arguments.get("compress"),
            request_arguments.get("decompress"),
        ):
            raise InvalidInputError("compression is not supported here: turn it off in the client")
        if is_multipart_form(content_type := headers.get("content-type", "")):
            request_arguments, body = (
                request_arguments | parse_query_form(content_type, _validate_query(body)),
                b"",
            )
        query = _validate_query(request_arguments.pop("query", "").encode() + b"\n" + body)
        if query.startswith(_SETTINGS_PROBE):
            query = query.replace(_SETTINGS_PROBE, _SETTINGS_PROBE_REPLACEMENT, 1)
        response = clickhouse.proxy_query(query, _filter_arguments(request_arguments))
    except SpanledgerError as error:
        if isinstance(error, RefusedError):
            return GatewayResponse(HTTPStatus.FORBIDDEN, dict(_PLAIN_TEXT_HEADERS), f"{error}\n".encode())
        status = (
            HTTPStatus.BAD_REQUEST if isinstance(error, InvalidInputError) else HTTPStatus.SERVICE_UNAVAILABLE
        )
        return GatewayResponse(status, dict(_PLAIN_TEXT_HEADERS), f"{error}\n".encode())
    relayed_headers = {name: response.headers[name] for name in _RELAYED_HEADERS if name in response.headers}
    return GatewayResponse(response.status, {**_PLAIN_TEXT_HEADERS, **relayed_headers}, response.data)


def _validate_query(query: bytes) -> bytes:
    """Return `query` without surrounding whitespace. Raises if it is empty or too long."""
    if len(query) > MAX_QUERY_BYTES:
        raise TooLargeError(f"the query has {len(query)} bytes, and the limit is {MAX_QUERY_BYTES}")
    if not query.strip():
        raise InvalidInputError("the query is empty")
    return query.strip()


def _filter_arguments(request_arguments: Mapping[str, str]) -> dict[str, str]:
    """Return the arguments to forward. Raises InvalidInputError for a setting that is not allowed."""
    arguments = {}
    for name, value in request_arguments.items():
        if name == "max_execution_time":
            arguments[name] = str(_clamp_execution_time(value))
        elif (name, value) == ("database", "default"):
            continue  # clients send this when the user has not chosen a database
        elif _ALLOWED_ARGUMENT.fullmatch(name):
            arguments[name] = value
        elif name not in TRANSPORT_PARAMETERS and name != "readonly":
            raise InvalidInputError(f"the setting {name!r} cannot be changed here")
    return arguments


def _clamp_execution_time(requested_seconds: str) -> float:
    try:
        seconds = float(requested_seconds)
    except ValueError:
        raise InvalidInputError("max_execution_time must be a number of seconds") from None
    # ClickHouse treats zero, and any value that rounds to zero, as no limit.
    return max(seconds, 0.001) if 0 < seconds < MAX_QUERY_SECONDS else MAX_QUERY_SECONDS
