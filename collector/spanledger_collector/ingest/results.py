"""The result or the error that a request is answered with, in any transport."""

import logging
from operator import itemgetter

from msgspec import Struct

from spanledger_collector.otlp.encoding import REJECTED_VALUE
from spanledger_collector.processing.pipeline import PreparedRequest
from spanledger_common.errors import InvalidInputError, SpanledgerError, UnavailableError

_MAX_REASONS_IN_REPLY = 5

logger = logging.getLogger(__name__)


class IngestResult(Struct):
    """The record and audit event counts of a stored request."""

    accepted: int = 0
    rejected: int = 0
    message: str = ""  # OTLP's partial-success message: why records or values were rejected
    audit_events: int = 0  # excluding duplicates
    audit_duplicates: int = 0


def build_result(prepared: PreparedRequest, duplicate_count: int) -> IngestResult:
    """Summarize `prepared`, of whose audit events the log already had `duplicate_count`."""
    stats = prepared.stats
    most_common = sorted(stats.rejected.items(), key=itemgetter(1), reverse=True)[:_MAX_REASONS_IN_REPLY]
    reasons = [f"{count} refused: {reason}" for reason, count in most_common]
    if REJECTED_VALUE in stats.repaired:
        reasons.append(REJECTED_VALUE)
    new_count = sum(len(entries) for _, entries in prepared.audit_entries) - duplicate_count
    return IngestResult(
        stats.accepted, stats.rejected_records, "; ".join(reasons), new_count, duplicate_count
    )


def convert_to_rejection(error: Exception) -> SpanledgerError:
    """Map `error` to InvalidInputError if the request is at fault, and otherwise to UnavailableError."""
    if isinstance(error, InvalidInputError | UnavailableError):
        rejection = error
    else:
        rejection = UnavailableError(describe_error(error))
    # A traceback would keep the request in memory, outside the in-flight limit, until the next cyclic GC.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return rejection


def describe_error(error: Exception) -> str:
    """Return a message that is safe to send. An unexpected `error` is logged, and only its type is named."""
    if isinstance(error, SpanledgerError):
        return str(error)
    logger.error("unexpected error while ingesting a request", exc_info=error)
    return f"internal error ({type(error).__name__}); see the collector's log"
