"""Maps ClickHouse's error messages to our exceptions: transient errors, and faults of the statement."""

import re

from spanledger_common.errors import (
    InvalidInputError,
    RefusedError,
    SpanledgerError,
    TooLargeError,
    UnavailableError,
)

# Errors of the server, its disk or our account. The statement may succeed later, or after an operator's fix.
_TRANSIENT_ERRORS = frozenset(
    {
        *("ABORTED", "QUERY_WAS_CANCELLED", "UNFINISHED", "CANNOT_SCHEDULE_TASK", "DEADLOCK_AVOIDED"),
        *("SERVER_OVERLOADED", "TOO_MANY_SIMULTANEOUS_QUERIES", "TOO_MANY_PARTS", "QUOTA_EXCEEDED"),
        *("NETWORK_ERROR", "SOCKET_TIMEOUT", "ALL_CONNECTION_TRIES_FAILED", "POCO_EXCEPTION"),
        *("KEEPER_EXCEPTION", "NO_ZOOKEEPER", "TABLE_IS_READ_ONLY", "UNKNOWN_STATUS_OF_INSERT"),
        *("TOO_FEW_LIVE_REPLICAS", "UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE", "S3_ERROR"),
        *("NOT_ENOUGH_SPACE", "CANNOT_WRITE_TO_FILE_DESCRIPTOR", "CANNOT_OPEN_FILE", "CANNOT_FSYNC"),
        *("CANNOT_CREATE_DIRECTORY", "CANNOT_CLOSE_FILE", "CANNOT_LINK", "SYSTEM_ERROR"),
        *("CANNOT_ALLOCATE_MEMORY", "STD_EXCEPTION", "AUTHENTICATION_FAILED", "REQUIRED_PASSWORD"),
        *("IP_ADDRESS_NOT_ALLOWED", "DNS_ERROR", "CLUSTER_DOESNT_EXIST", "NOT_INITIALIZED"),
        *("NO_REMOTE_SHARD_AVAILABLE", "SHARD_HAS_NO_CONNECTIONS"),
        *("NO_ACTIVE_REPLICAS", "NO_AVAILABLE_REPLICA"),
        *("ALL_REPLICAS_ARE_STALE", "REPLICA_IS_NOT_IN_QUORUM", "UNEXPECTED_PACKET_FROM_SERVER"),
    }
)
_LIMIT_ERRORS = frozenset({"TIMEOUT_EXCEEDED", "TOO_SLOW", "MEMORY_LIMIT_EXCEEDED", "TOO_MANY_ROWS_OR_BYTES"})
_PERMISSION_ERRORS = frozenset({"READONLY", "ACCESS_DENIED"})
# Further errors of an insert that its rows did not cause.
_SETUP_ERRORS = frozenset(
    {
        *("UNKNOWN_DATABASE", "UNKNOWN_TABLE", "UNKNOWN_SETTING", "SETTING_CONSTRAINT_VIOLATION"),
        "ATTEMPT_TO_READ_AFTER_EOF",  # a shard closed the connection
    }
)

_ERROR_NAME = re.compile(r"\(([A-Z][A-Z0-9_]+)\)(?: \(version .*)?\s*\Z")
_ERROR_TEXT = re.compile(r"DB::\w*Exception: (.*)", re.DOTALL)
_MAX_MESSAGE_LENGTH = 600


def _parse_error_message(message: str) -> tuple[str, str]:
    """Return the symbolic error name in `message` (empty if there is none), and its text on one line."""
    message = message.rpartition(" (for url ")[0] or message
    name, body = _ERROR_NAME.search(message), _ERROR_TEXT.search(message)
    return name[1] if name else "", " ".join((body[1] if body else message).split())[:_MAX_MESSAGE_LENGTH]


def make_unavailable_error(server: str, message: str) -> SpanledgerError:
    return UnavailableError(f"ClickHouse ({server}) is unavailable: {_parse_error_message(message)[1]}")


def classify_query_error(server: str, message: str) -> SpanledgerError:
    """Return the exception for a query that failed with `message`. `server` names ClickHouse in its text."""
    name, text = _parse_error_message(message)
    if name in _TRANSIENT_ERRORS or "DB::" not in message:
        return make_unavailable_error(server, message)
    if name in _LIMIT_ERRORS:
        return TooLargeError(f"the query exceeded a limit: {text}")
    return RefusedError(text) if name in _PERMISSION_ERRORS else InvalidInputError(text)


def classify_insert_error(server: str, message: str) -> SpanledgerError:
    """Return InvalidInputError if the rows caused the failure, and otherwise UnavailableError.

    The former has only the symbolic error name, since ClickHouse's text quotes the rows.
    """
    name, _ = _parse_error_message(message)
    if not name or name in _TRANSIENT_ERRORS | _LIMIT_ERRORS | _PERMISSION_ERRORS | _SETUP_ERRORS:
        return make_unavailable_error(server, message)
    return InvalidInputError(name)
