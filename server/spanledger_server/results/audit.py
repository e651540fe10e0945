"""Converts log entries to the rows of the commands, the API and the SIEM feed."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec

from spanledger_audit.events import RecordedEvent
from spanledger_audit.run_membership import get_named_run_id
from spanledger_audit.store.reader import NonEventEntry

_EPOCH = datetime.fromtimestamp(0, UTC)
_MINUTE_STRINGS = [f"{hour:02}:{minute:02}" for hour in range(24) for minute in range(60)]
# Every row has these keys, in this order, followed by any other reported fields.
_COMMON_KEYS = dict.fromkeys(
    (
        "index",
        "event_id",
        "type",
        "time",
        "received",
        "run_id",
        "trace_id",
        "span_id",
        "actor",
        "tool",
        "decision",
    )
)


def build_event_row(event: RecordedEvent) -> dict[str, Any]:
    """Return the row of `event`. Its `erased` key lists the parts that were deleted, if any."""
    facts = event.facts
    row = {
        **_COMMON_KEYS,
        "index": event.index,
        "received": format_rfc3339(event.received),
        "origin": event.origin,
    }
    if facts:
        row |= msgspec.to_builtins(facts)
        row["time"] = format_rfc3339(facts.time) if facts.time else None
        row["run_id"] = get_named_run_id(facts) or facts.trace_id or None
    if event.identities:
        row |= msgspec.to_builtins(event.identities)
    if facts is None or event.identities is None:
        row["erased"] = [
            name for name, part in (("facts", facts), ("identities", event.identities)) if part is None
        ]
    return row


def build_entry_row(entry: NonEventEntry) -> dict[str, Any]:
    """Return the row of a control or access entry."""
    received = format_rfc3339(entry.received)
    return _COMMON_KEYS | {
        "index": entry.index,
        "type": f"{entry.category}.{entry.kind}",
        "time": received,
        "received": received,
        "actor": entry.by,
        "origin": entry.origin,
        "control": msgspec.to_builtins(entry.control),
        "body": entry.body,
    }


def format_rfc3339(nanoseconds: int) -> str:
    """Format a Unix time in UTC, to the microsecond. Using `datetime` took a fifth of a listing's time."""
    minutes, microseconds = divmod(nanoseconds // 1000, 60_000_000)
    epoch_day, minute = divmod(minutes, len(_MINUTE_STRINGS))
    digits = str(microseconds).zfill(8)
    return f"{_format_date(epoch_day)}T{_MINUTE_STRINGS[minute]}:{digits[:2]}.{digits[2:]}Z"


@lru_cache(maxsize=1024)
def _format_date(epoch_day: int) -> str:
    return (_EPOCH + timedelta(days=epoch_day)).date().isoformat()
