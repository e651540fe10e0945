"""Loads one run through the log's tag index, without scanning the log."""

from collections.abc import Iterable
from contextlib import suppress

from spanledger_audit.events import RecordedEvent
from spanledger_audit.evidence.joining.membership import RETIRED_PREFIX, UNASSIGNED_PREFIX
from spanledger_audit.evidence.joining.runs import join_with_decisions
from spanledger_audit.evidence.model import Run
from spanledger_audit.evidence.selection import is_named
from spanledger_audit.store.reader import EntryFilter, LogReaderBase, OriginAndIndex
from spanledger_common.errors import InvalidInputError, NotFoundError


def load_run(reader: LogReaderBase, name: str) -> Run:
    """Return the run whose id is `name`, else the only run with that trace or session id.

    Raises NotFoundError if no run matches, and InvalidInputError if several do.
    """
    return select_run_by_name(load_runs(reader, name), name)


def load_runs(reader: LogReaderBase, name: str) -> list[Run]:
    """Return the run whose id is `name`, else every run with that trace or session id."""
    runs = join_with_decisions(_find_records_by_name(reader, name), reader.find_decisions)
    # A run with only retired records has no ids to compare. It was found by the tag of `name`.
    return select_runs_by_name([run for run in runs if not run.events or is_named(run, name)], name)


def select_runs_by_name(candidates: list[Run], name: str) -> list[Run]:
    """Return the run in `candidates` whose id is `name`, else all of them in time order."""
    matching_runs = [run for run in candidates if run.id == name] or candidates
    return sorted(matching_runs, key=lambda run: (run.start, run.id))


def select_run_by_name(candidates: list[Run], name: str) -> Run:
    """Return the run in `candidates` whose id is `name`, else the only candidate. Raises like `load_run`."""
    matching_runs = select_runs_by_name(candidates, name)
    if len(matching_runs) == 1:
        return matching_runs[0]
    if matching_runs:
        raise InvalidInputError(
            f"the trace or session {name!r} is part of {len(matching_runs)} runs;"
            f" give a run id, such as {matching_runs[0].id!r}"
        )
    raise NotFoundError(f"there is no run {name!r}; `spanledger run list` lists the runs")


def find_connected_records(
    reader: LogReaderBase, tags: Iterable[bytes] = (), records: Iterable[RecordedEvent] = ()
) -> list[RecordedEvent]:
    """Return `records`, the records with any of `tags`, and all that transitively share a tag."""
    connected_records: dict[OriginAndIndex, RecordedEvent] = {}
    pending_tags, queried_tags = set(tags), {b""}  # an empty tag connects nothing
    while True:
        for record in records:
            connected_records[record.origin, record.index] = record
            pending_tags.update((record.trace_tag, record.run_tag))
        if not (pending_tags := pending_tags - queried_tags):
            return list(connected_records.values())
        queried_tags |= pending_tags
        records = list(reader.find_events_by_tag(pending_tags, connected_records))


def _find_records_by_name(reader: LogReaderBase, name: str) -> list[RecordedEvent]:
    """Return the records connected to `name`: a run, session or trace id, or an id that the join made."""
    tags = {reader.compute_tag(name)}
    if name.startswith(RETIRED_PREFIX):
        with suppress(ValueError):
            tags.add(bytes.fromhex(name.removeprefix(RETIRED_PREFIX)))
    records = find_connected_records(reader, tags)
    if not records and name.startswith(UNASSIGNED_PREFIX):
        return list(reader.iter_events(EntryFilter(event_id=name.removeprefix(UNASSIGNED_PREFIX))))
    return records
