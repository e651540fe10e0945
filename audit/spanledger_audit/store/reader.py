"""Reads a log from any process, concurrently with its writer. Needs no lock or key, and verifies nothing."""

import struct
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct, json

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.events import Facts, Identities, RecordedEvent
from spanledger_audit.model.controls import Control, Genesis, parse_control
from spanledger_audit.model.entries import EntryStore, split_range
from spanledger_audit.model.leaves import (
    CLASS_OFFSET,
    DECISION_TAG_FLAGS,
    DECISION_TAG_SLICE,
    FLAG_CITABLE,
    FLAGS_OFFSET,
    LEAF_FIXED_BYTES,
    NO_TAG,
    RECEIVED_SLICE,
    RUN_TAG_SLICE,
    TRACE_TAG_SLICE,
    EntryClass,
    EntryParts,
    EntryRow,
    decode_part,
    get_part_decoder,
    is_known_event,
    make_decode_error,
    parse_leaf,
)
from spanledger_audit.model.log_state import LogState
from spanledger_audit.model.run_tags import find_run
from spanledger_audit.store.database import SqliteStore, open_store, require_log_file
from spanledger_audit.tlog import peek_checkpoint
from spanledger_common.errors import InvalidInputError

_NON_EVENT_CLASSES = (EntryClass.CONTROL, EntryClass.ACCESS, EntryClass.RECORD)
_decode_facts = get_part_decoder(Facts)
_decode_identities = get_part_decoder(Identities)
_unpack_received = struct.Struct(">Q").unpack_from

type OriginAndIndex = tuple[str, int]


class NonEventEntry(Struct, frozen=True):
    """An entry that is not an agent's event. `body` and `by` are None once erased."""

    origin: str
    index: int
    received: int
    category: str  # control, access or record
    kind: str
    control: Control | None
    body: Any
    by: str | None


class EntryFilter(Struct, frozen=True):
    """Selects the entries that match all of the fields that are set."""

    since: int | None = None  # nanoseconds, by the event's own clock; `until` is exclusive
    until: int | None = None
    run: str = ""
    actor: str = ""
    service: str = ""
    tool: str = ""
    target: str = ""  # a substring of a target
    event_id: str = ""

    def covers_time(self, time: int) -> bool:
        return (self.since is None or time >= self.since) and (self.until is None or time < self.until)

    def get_search_bytes(self) -> list[bytes]:
        """Return the byte strings that a match must contain. Searching for them is cheaper than decoding."""
        values = (self.actor, self.service, self.tool, self.target, self.event_id)
        return [json.encode(value)[1:-1] for value in values if value]

    def matches_entry(self, entry: RecordedEvent | NonEventEntry) -> bool:
        """Match `entry` on every field except `run`, since one entry does not show run membership."""
        facts = entry.facts if isinstance(entry, RecordedEvent) else None
        time = facts.time if facts and facts.time else entry.received
        if not self.covers_time(time):
            return False
        if self.actor and self.actor not in _get_actors(entry):
            return False
        if facts is None:
            return not (self.service or self.tool or self.target or self.event_id)
        return (
            self.service in ("", facts.service)
            and self.tool in ("", facts.tool)
            and self.event_id in ("", facts.event_id)
            and (not self.target or any(self.target in target for target in facts.targets))
        )


MATCH_ALL = EntryFilter()


def _row_contains(text: bytes, row: EntryRow) -> bool:
    return text in (row[2] or b"") or text in (row[3] or b"")


def _get_actors(entry: RecordedEvent | NonEventEntry) -> tuple[str | None, ...]:
    if isinstance(entry, NonEventEntry):
        return (entry.by,)
    identities = entry.identities or Identities()
    return (
        identities.actor,
        identities.subject,
        *identities.claimed.values(),
        entry.facts.agent if entry.facts else None,
    )


class EntryDecoder:
    """Decodes rows. An entry keeps the origin under which it was first signed, also after a restore."""

    def __init__(self, entries: EntryStore) -> None:
        self._origin_start_indexes, self.origins = [0], [peek_checkpoint(entries.checkpoint).origin]
        first_controls = [parse_control(parse_leaf(leaf).extra) for _, leaf in entries.iter_leaves(0, 1)]
        # Replay the control entries only if the origin has changed since entry 0.
        if not any(
            isinstance(control, Genesis) and control.key.startswith(f"{self.origins[0]}+")
            for control in first_controls
        ):
            key_entries = LogState.from_entries(entries).key_entries
            self._origin_start_indexes = [entry.index for entry in key_entries]
            self.origins = [entry.control.key.partition("+")[0] for entry in key_entries]

    def get_origin(self, index: int) -> str:
        return self.origins[bisect_right(self._origin_start_indexes, index) - 1]

    def select_own_indexes(self, entries: Iterable[OriginAndIndex]) -> set[int]:
        return {index for origin, index in entries if origin in self.origins}

    def decode_events(self, rows: Sequence[EntryRow]) -> list[RecordedEvent]:
        """Decode `rows`, which must be events that all have the same trace and run tags."""
        trace_tag, run_tag = rows[0][1][TRACE_TAG_SLICE], rows[0][1][RUN_TAG_SLICE]
        trace_tag, run_tag = b"" if trace_tag == NO_TAG else trace_tag, b"" if run_tag == NO_TAG else run_tag
        origin, origin_start_index = self.origins[-1], self._origin_start_indexes[-1]
        try:
            return [
                RecordedEvent(
                    origin if index >= origin_start_index else self.get_origin(index),
                    index,
                    _unpack_received(leaf, RECEIVED_SLICE.start)[0],
                    trace_tag,
                    run_tag,
                    None if facts is None else _decode_facts(facts).body,
                    None if identities is None else _decode_identities(identities).body,
                    leaf[DECISION_TAG_SLICE]
                    if leaf[FLAGS_OFFSET] & (DECISION_TAG_FLAGS if facts else FLAG_CITABLE)
                    else b"",
                )
                for index, leaf, facts, identities in rows
            ]
        except (ValueError, TypeError) as error:
            raise make_decode_error(error) from error

    def decode_row(self, row: EntryRow) -> RecordedEvent | NonEventEntry:
        index, leaf_bytes, facts, identities = row
        if is_known_event(leaf_bytes):
            return self.decode_events((row,))[0]
        leaf = parse_leaf(leaf_bytes)
        control = parse_control(leaf.extra) if leaf.entry_class == EntryClass.CONTROL else None
        kind = control.kind if control else leaf.extra.decode(errors="replace")
        body = decode_part(facts, object)
        by = author.subject if (author := decode_part(identities, Identities)) else None
        return NonEventEntry(
            self.get_origin(index), index, leaf.received, leaf.category, kind, control, body, by
        )


class LogReaderBase(ABC):
    """Each call sees the log's current state. Thread-safe, with nothing to close."""

    def __init__(self, secrets: TenantSecrets | None) -> None:
        self._secrets = secrets

    @abstractmethod
    def open_entries(self) -> AbstractContextManager[EntryStore]:
        """Open the log at its current size. Parts may be deleted while it is open."""

    @abstractmethod
    def find_in_vault(self, indexes: Iterable[int]) -> set[int]:
        """Return those of `indexes` whose entries still have vault content."""

    @property
    def logs(self) -> Sequence[LogReaderBase]:
        return (self,)

    def compute_tag(self, name: str) -> bytes:
        return self._require_secrets().compute_tag(name)

    def find_decisions(self, ids: Iterable[str]) -> Iterator[RecordedEvent]:
        """Yield the citable decisions with these `ids`, from any run."""
        return self.find_events_by_tag(map(self._require_secrets().compute_decision_tag, ids))

    def read_log_state(self) -> LogState:
        with self.open_entries() as store:
            return LogState.from_entries(store)

    def get_size(self) -> int:
        with self.open_entries() as store:
            return store.size

    def iter_entries(
        self, where: EntryFilter = MATCH_ALL, start: int = 0, stop: int | None = None
    ) -> Iterator[RecordedEvent | NonEventEntry]:
        with self.open_entries() as store:
            rows = self._iter_rows(store, where.run, start, stop)
            for text in where.get_search_bytes():
                rows = filter(partial(_row_contains, text), rows)
            entries = map(EntryDecoder(store).decode_row, rows)
            yield from entries if where == MATCH_ALL else filter(where.matches_entry, entries)

    def iter_events(
        self, where: EntryFilter = MATCH_ALL, start: int = 0, stop: int | None = None
    ) -> Iterator[RecordedEvent]:
        return (entry for entry in self.iter_entries(where, start, stop) if isinstance(entry, RecordedEvent))

    def find_events_by_tag(
        self, tags: Iterable[bytes], exclude: Collection[OriginAndIndex] = ()
    ) -> Iterator[RecordedEvent]:
        """Yield the events whose trace, run or decision tag is in `tags`, except those in `exclude`."""
        with self.open_entries() as store:
            decoder = EntryDecoder(store)
            excluded_indexes = decoder.select_own_indexes(exclude)
            indexes = (
                index
                for index, _ in store.find_leaves_by_tag(frozenset(tags))
                if index not in excluded_indexes
            )
            entries = map(decoder.decode_row, store.iter_rows_at(indexes))
            yield from (entry for entry in entries if isinstance(entry, RecordedEvent))

    def iter_records(self, kind: str = "", start: int = 0) -> Iterator[NonEventEntry]:
        """Yield the non-event entries from index `start`: those of `kind`, or all if it is empty."""
        with self.open_entries() as store:
            indexes = (
                index
                for index, leaf in store.find_leaves_by_class(_NON_EVENT_CLASSES, start)
                if not kind
                or leaf[CLASS_OFFSET] == EntryClass.CONTROL
                or leaf[LEAF_FIXED_BYTES:] == kind.encode()
            )
            entries = map(EntryDecoder(store).decode_row, store.iter_rows_at(indexes))
            yield from (
                entry for entry in entries if isinstance(entry, NonEventEntry) and kind in ("", entry.kind)
            )

    def _require_secrets(self) -> TenantSecrets:
        if self._secrets is None:
            raise InvalidInputError("looking up a run needs the tenant's secrets")
        return self._secrets

    def _iter_rows(self, store: EntryStore, run: str, start: int, stop: int | None) -> Iterator[EntryRow]:
        requested_range = range(max(start, 0), store.size if stop is None else min(stop, store.size))
        if run:
            return store.iter_rows_at(
                index for index in find_run(store, self.compute_tag(run))[1] if index in requested_range
            )
        return (
            row
            for index_range in split_range(requested_range.start, requested_range.stop)
            for row in store.read_rows(*index_range)
        )


class LogReader(LogReaderBase):
    """A log on this machine."""

    def __init__(self, directory: Path, secrets: TenantSecrets | None = None) -> None:
        super().__init__(secrets)
        require_log_file(directory)
        self.directory = directory

    def open_entries(self) -> AbstractContextManager[SqliteStore]:
        return open_store(self.directory, in_transaction=False)

    def get_verifier_key(self) -> str:
        return self.read_log_state().key_entries[-1].control.key

    def get_checkpoint(self) -> str:
        with open_store(self.directory) as store:
            return store.checkpoint.decode()

    def get_duplicate_count(self) -> int:
        with open_store(self.directory) as store:
            return store.get_state_value("duplicates") or 0

    def get_dropped_event_count(self) -> int:
        """Return the number of events that were discarded on arrival because their run was erased."""
        with open_store(self.directory) as store:
            return store.get_state_value("dropped") or 0

    def find_in_vault(self, indexes: Iterable[int]) -> set[int]:
        with open_store(self.directory) as store:
            rows = store.iter_present_parts_at(sorted(index for index in indexes if 0 <= index < store.size))
            return {index for index, _, parts in rows if parts & EntryParts.VAULT}


class UnionLogReader(LogReaderBase):
    """Searches all of a tenant's logs in turn for entries and events. Other methods read only `primary`."""

    def __init__(self, primary: LogReaderBase, peers: Iterable[LogReaderBase]) -> None:
        super().__init__(primary._secrets)
        self._logs = (primary, *peers)

    def open_entries(self) -> AbstractContextManager[EntryStore]:
        return self._logs[0].open_entries()

    def find_in_vault(self, indexes: Iterable[int]) -> set[int]:
        return self._logs[0].find_in_vault(indexes)

    @property
    def logs(self) -> Sequence[LogReaderBase]:
        return self._logs

    def iter_entries(
        self, where: EntryFilter = MATCH_ALL, start: int = 0, stop: int | None = None
    ) -> Iterator[RecordedEvent | NonEventEntry]:
        return (entry for log in self._logs for entry in log.iter_entries(where, start, stop))

    def find_events_by_tag(
        self, tags: Iterable[bytes], exclude: Collection[OriginAndIndex] = ()
    ) -> Iterator[RecordedEvent]:
        tag_set = frozenset(tags)
        return (event for log in self._logs for event in log.find_events_by_tag(tag_set, exclude))
