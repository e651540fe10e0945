"""Human corrections of failure labels. Each is a signed audit log record, so none overwrites another."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from msgspec import Struct, convert

from spanledger_analysis.attribution.model import Correction, FailureLabel
from spanledger_audit.events import RecordedEvent
from spanledger_audit.model.leaves import LABEL_RECORD_KIND as LABEL_RECORD_KIND
from spanledger_audit.store.reader import NonEventEntry
from spanledger_common.errors import InvalidInputError
from spanledger_common.versions import check_format_version
lazy from spanledger_audit.log import AuditLog

FORMAT_VERSION = 1


class _LabelRecord(Struct):
    format: int
    run: str
    labels: tuple[FailureLabel, ...]
    event_id: str
    note: str


def record_correction(
    log: AuditLog, run_id: str, labels: Sequence[FailureLabel], *, by: str, event_id: str = "", note: str = ""
) -> Correction:
    """Append a correction of the run `run_id` to `log`, and return it as stored.

    `by` identifies the author, and `event_id` the earliest correctable event.
    """
    if not labels or len({label.failure_class for label in labels}) < len(labels):
        raise InvalidInputError("labels must have at least one failure class, and no duplicate classes")
    sorted_labels = tuple(sorted(labels, key=lambda label: -label.confidence))
    index = log.append_record(
        LABEL_RECORD_KIND,
        _LabelRecord(FORMAT_VERSION, run_id, sorted_labels, event_id, note),
        by=by,
        run=run_id,
    )
    return _decode_correction(next(log.reader.iter_records(LABEL_RECORD_KIND, index)))


def extract_corrections(entries: Iterable[RecordedEvent | NonEventEntry]) -> list[Correction]:
    """Return the corrections among one run's `entries`, in the same order."""
    label_entries = (
        entry for entry in entries if isinstance(entry, NonEventEntry) and entry.kind == LABEL_RECORD_KIND
    )
    return [_decode_correction(entry) for entry in label_entries if entry.body is not None]


def _decode_correction(entry: NonEventEntry) -> Correction:
    check_format_version(f"the failure label in entry {entry.index}", entry.body["format"], FORMAT_VERSION)
    body = convert(entry.body, _LabelRecord)
    time = datetime.fromtimestamp(entry.received / 1e9, UTC)
    return Correction(entry.index, time, entry.by, body.labels, body.event_id, body.note)
