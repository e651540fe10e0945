"""Facts about ClickHouse's HTTP interface that the client, the gateway and the embedded engine share."""

import re
lazy from email.parser import BytesParser

from spanledger_common.errors import InvalidInputError

ERROR_CODE_HEADER = "X-ClickHouse-Exception-Code"
FORMAT_HEADER = "X-ClickHouse-Format"
QUERY_PARAMETER_PREFIX = "param_"  # the argument `param_name` is the value of `{name:Type}`

# URL arguments that control the transport or the session, and do not change a result.
TRANSPORT_PARAMETERS = frozenset(
    {
        "buffer_size",
        "client_protocol_version",
        "compress",
        "decompress",
        "enable_http_compression",
        "http_headers_progress_interval_ms",
        "password",
        "query_id",
        "quota_key",
        "send_progress_in_http_headers",
        "session_check",
        "session_id",
        "session_timeout",
        "user",
        "wait_end_of_query",
    }
)

_ERROR_CODE = re.compile(r"Code: (\d+)")
_FORMAT_CLAUSE = re.compile(r"\bFORMAT\s+(\w+)[\s;]*\Z", re.IGNORECASE | re.ASCII)


def parse_error_code(message: str) -> int | None:
    match = _ERROR_CODE.search(message)
    return int(match[1]) if match else None


def parse_output_format(statement: str, default: str) -> str:
    """Return the format in the trailing FORMAT clause of `statement`, or `default` if it has none."""
    match = _FORMAT_CLAUSE.search(statement)
    return match[1] if match else default


def is_multipart_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


def parse_query_form(content_type: str, body: bytes) -> dict[str, str]:
    """Return the `query` and `param_*` fields of a multipart form.

    clickhouse-connect sends such a form when the parameters would take more than 4,096 bytes of the URL.
    Raises InvalidInputError for any other field, so a form cannot override a setting such as `readonly`.
    """
    form = BytesParser().parsebytes(f"Content-Type: {content_type}\r\n\r\n".encode(errors="replace") + body)
    parts = form.get_payload()
    if form.defects or not isinstance(parts, list):
        raise InvalidInputError("the multipart form is malformed")
    fields = {}
    for part in parts:
        assert not isinstance(part, str)
        name, value = part.get_param("name", header="Content-Disposition"), part.get_payload(decode=True)
        is_allowed = isinstance(name, str) and (name == "query" or name.startswith(QUERY_PARAMETER_PREFIX))
        if not is_allowed or not isinstance(value, bytes):
            raise InvalidInputError("a multipart form may have only the fields query and param_*")
        try:
            fields[str(name)] = value.decode()
        except UnicodeDecodeError:
            raise InvalidInputError("a field of the multipart form is not UTF-8") from None
    return fields
