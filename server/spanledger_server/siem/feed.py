"""Builds the SIEM feed: one line for each log entry, in log order, resumable from a cursor."""

from typing import Any

from spanledger_audit.events import RecordedEvent
from spanledger_audit.model.controls import Restoration, Retirement
from spanledger_audit.store.reader import LogReader, NonEventEntry
from spanledger_common.errors import InvalidInputError, RefusedError
from spanledger_server.results.audit import build_entry_row, build_event_row
from spanledger_server.results.lifecycle import list_part_names

ACCESS_KIND = "tail"
FINDING_KIND = "finding"


def resolve_cursor(reader: LogReader, cursor: str) -> int:
    """Return the index of the first entry after `cursor`, which has the form ORIGIN:INDEX."""
    origin, _, index_text = cursor.rpartition(":")
    if not (origin and index_text.isascii() and index_text.isdecimal() and len(index_text) < 20):
        raise InvalidInputError("the cursor must have the form ORIGIN:INDEX, as in each line of the feed")
    key_entries, start = reader.read_log_state().key_entries, int(index_text) + 1
    origin_indexes = [
        key_entry.index for key_entry in key_entries if key_entry.control.key.startswith(f"{origin}+")
    ]
    if not origin_indexes:
        raise RefusedError(f"the cursor's origin {origin} is not an origin of this tenant's log")
    for key_entry in key_entries:
        if key_entry.index > origin_indexes[0] and isinstance(key_entry.control, Restoration):
            # After a restore, the new origin reuses the indexes of the entries that were lost.
            return min(start, key_entry.index)
    if start > reader.get_size():
        raise RefusedError(
            f"the cursor is at entry {index_text}, past the end of the log: it may have been rolled back"
        )
    return start


def is_feed_access_entry(entry: RecordedEvent | NonEventEntry) -> bool:
    """Return whether `entry` records a read of the feed.

    A read that returns only such entries must not be recorded, or every poll would add another.
    """
    return isinstance(entry, NonEventEntry) and (entry.category, entry.kind) == ("access", ACCESS_KIND)


def build_feed_line(reader: LogReader, entry: RecordedEvent | NonEventEntry) -> dict[str, Any]:
    """Return the JSON object that represents `entry` in the feed."""
    cursor_field = {"cursor": f"{entry.origin}:{entry.index}"}
    if isinstance(entry, RecordedEvent):
        return cursor_field | {"kind": "event"} | build_event_row(entry)
    row = {key: value for key, value in build_entry_row(entry).items() if value is not None}
    if isinstance(entry.control, Retirement):
        del row["control"]
        retirement_fields = {
            "under": entry.control.under,
            "ranges": entry.control.ranges,
            "parts": list_part_names(entry.control.parts),
        }
        return cursor_field | {"kind": "erasure"} | row | retirement_fields
    if (entry.category, entry.kind) == ("record", FINDING_KIND):
        return cursor_field | {"kind": "finding"} | row | _get_finding_subject(reader, entry)
    return cursor_field | {"kind": entry.category} | row


def _get_finding_subject(reader: LogReader, finding: NonEventEntry) -> dict[str, Any]:
    """Return the run, trace, tool, targets and service of the first event that `finding` cites.

    A finding is retained longer than the events that it cites, so it stores no copy of their fields.
    """
    for index in finding.body["indexes"][:1] if finding.body else ():
        for event in reader.iter_events(start=index, stop=index + 1):
            row = build_event_row(event)
            return {
                key: row[key] for key in ("run_id", "trace_id", "tool", "targets", "service") if row.get(key)
            }
    return {}
