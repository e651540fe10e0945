"""The parts of the JSON API that the server and its clients share: paths, headers and the error format."""

import msgspec

from spanledger_common import errors

API_PATH = "/api/v1/"
JSON_LINES_MEDIA_TYPE = "application/x-ndjson"
LOCAL_USER_HEADER = "x-spanledger-user"  # read only on the Unix socket
ERROR_PREFIX = b'{"error":{"kind":'

# The exception class and HTTP status of each kind. A subclass must precede its base class.
ERROR_KINDS: dict[str, tuple[type[errors.SpanledgerError], int]] = {
    "unauthenticated": (errors.UnauthenticatedError, 401),
    "forbidden": (errors.ForbiddenError, 403),
    "refused": (errors.RefusedError, 409),
    "not_found": (errors.NotFoundError, 404),
    "too_large": (errors.TooLargeError, 413),
    "invalid_input": (errors.InvalidInputError, 400),
    "inconclusive": (errors.InconclusiveError, 422),
    "unavailable": (errors.UnavailableError, 503),
    "damaged": (errors.CorruptDataError, 500),
    "internal": (errors.SpanledgerError, 500),
}


class ErrorDetails(msgspec.Struct):
    kind: str
    message: str


class ErrorBody(msgspec.Struct):
    error: ErrorDetails


def encode_error(error: errors.SpanledgerError) -> tuple[int, bytes]:
    """Return the HTTP status and JSON line of `error`. The line is a whole body, or ends a failed stream."""
    kind, status = next(
        (kind, status) for kind, (error_type, status) in ERROR_KINDS.items() if isinstance(error, error_type)
    )
    return status, msgspec.json.encode(ErrorBody(ErrorDetails(kind, str(error)))) + b"\n"


def decode_error(line: bytes) -> errors.SpanledgerError:
    """Return the exception that `line` encodes. An unknown kind becomes a plain SpanledgerError."""
    details = msgspec.json.decode(line, type=ErrorBody).error
    error_type, _ = ERROR_KINDS.get(details.kind, ERROR_KINDS["internal"])
    return error_type(details.message)
