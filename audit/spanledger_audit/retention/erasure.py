"""Erases a run on request, and has what that shares with `person_erasure`."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct

from spanledger_audit.events import Facts
from spanledger_audit.model.controls import RunErasure, encode_control
from spanledger_audit.model.leaves import (
    ALL_PARTS,
    NO_TAG,
    EntryClass,
    EntryParts,
    Leaf,
    decode_part,
    parse_leaf,
)
from spanledger_audit.model.retention_rules import HoldIndex
from spanledger_audit.model.run_tags import TaggedRun
from spanledger_audit.retention.links import DelegationLinker, TagFunction
from spanledger_audit.retention.purge import purge_retired_parts
from spanledger_audit.retention.retirement import add_retirements, split_into_batches
from spanledger_audit.retention.run_scope import find_erasable_run
from spanledger_audit.store.appender import LogAppender
from spanledger_audit.store.database import SqliteStore
from spanledger_audit.store.writer import LogWriter

PERSONAL_PARTS = EntryParts.IDENTITIES | EntryParts.VAULT
ERASED_PLACEHOLDER = "[erased]"

_NOTE_CLASSES = (EntryClass.CONTROL, EntryClass.ACCESS)
# The first finds an id that contains punctuation, and the second an id that is joined to other text by it.
_WORD_PATTERNS = (re.compile(r"\w(?:\S*\w)?"), re.compile(r"[\w-]+"))


class LogCopy(Struct, frozen=True):
    """An export or backup of the first `size` entries, made at time `made`."""

    kind: str  # export or backup
    destination: str
    size: int
    made: int


class LogErasureResult(Struct):
    """What an erasure deleted, or in a dry run would delete."""

    records: int = 0  # agents' events
    vault: int = 0
    notes: int = 0  # other entries that named the run or the person
    held: int = 0  # entries that a hold kept
    holds: list[int] = []
    entries: list[int] = []  # the control entries written
    copies: list[LogCopy] = []  # exports and backups that contain the erased data
    # For erasing from other stores; these lists are not stored. Held traces and runs are omitted.
    trace_ids: list[str] = []
    other_run_trace_ids: list[str] = []  # traces that mention the run, but belong to another run
    spellings: list[str] = []  # of the person's name and other identifiers, as found in the events
    run_ids: list[str] = []  # of the person's runs, with the ids of their traces
    identifiers: int = 0  # the person's identifiers other than the requested name
    kept_keys: list[str] = []  # keys on the person's events whose values may be other people's too


def get_erasable_parts(leaf: Leaf) -> EntryParts:
    """Return the parts that erasing a run deletes. The author of a hold or an access is kept."""
    return EntryParts.FACTS if leaf.entry_class in _NOTE_CLASSES else ALL_PARTS


def add_run_erasure(
    store: LogAppender, run: TaggedRun, traces: Iterable[bytes], partial: bool, now: int, by: str, reason: str
) -> int:
    """Append as many erasure entries as `traces` need, and return the index of the last."""
    for trace_batch in list(split_into_batches(sorted(traces))) or [()]:
        index = store.add_entry(
            encode_control(RunErasure(run.tag, run.declared, trace_batch, partial), by, reason), now
        )
    return index


class ErasureSelection:
    """Collects the parts to erase, except those already deleted or held, and counts them in `result`."""

    def __init__(self, store: LogAppender, result: LogErasureResult, compute_tag: TagFunction) -> None:
        self._store, self._result = store, result
        self.linker = DelegationLinker(compute_tag)
        self._holds = HoldIndex(self.linker.find_links)
        self._holds.scan_new_entries(store, store.log_state, store.size)
        self.selected_parts: dict[int, int] = {}

    def is_held(self, leaf: Leaf) -> bool:
        """Return whether a hold covers `leaf`, and add that hold to the result."""
        hold = self._holds.find_covering_hold(leaf, self._store.size)
        if hold is not None and hold not in self._result.holds:
            self._result.holds.append(hold)
        return hold is not None

    def select_parts(self, requested_parts: dict[int, EntryParts]) -> None:
        result = self._result
        for index, leaf_bytes, present_parts in self._store.iter_present_parts_at(sorted(requested_parts)):
            leaf, parts = parse_leaf(leaf_bytes), requested_parts[index]
            if not parts & present_parts:
                continue
            if self.is_held(leaf):
                result.held += 1
                continue
            self.selected_parts[index] = parts
            result.records += leaf.is_event and parts != EntryParts.VAULT
            result.notes += not leaf.is_event
            result.vault += EntryParts.VAULT in parts & present_parts
        query = "SELECT * FROM copies WHERE size > ? ORDER BY made"
        first_index = min(self.selected_parts, default=self._store.size)
        result.copies = [LogCopy(*row) for row in self._store.connection.execute(query, (first_index,))]


def compile_mention_pattern(*names: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, names))})(?![\w-])", re.IGNORECASE)


def _contains_mention(value: object, mention_pattern: re.Pattern[str]) -> bool:
    if isinstance(value, dict | list):
        return any(
            _contains_mention(item, mention_pattern)
            for item in (value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, str) and bool(mention_pattern.search(value))


def redact_erased_ids(value: Any, is_erased: Callable[[str], bool]) -> Any:
    """Replace the ids of erased runs in the JSON data `value`.

    The log has only their tags, so each word is tested with `is_erased`.
    """
    if isinstance(value, dict):
        return {key: redact_erased_ids(item, is_erased) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_erased_ids(item, is_erased) for item in value]
    if not isinstance(value, str):
        return value
    if is_erased(value.strip()):
        return ERASED_PLACEHOLDER
    for pattern in _WORD_PATTERNS:
        value = pattern.sub(lambda match: ERASED_PLACEHOLDER if is_erased(match[0]) else match[0], value)
    return value


def find_mentioning_notes(store: SqliteStore, mention_pattern: re.Pattern[str]) -> Iterator[int]:
    for index, _, note, _ in store.iter_rows_at(
        (index for index, _ in store.find_leaves_by_class(_NOTE_CLASSES))
    ):
        if _contains_mention(decode_part(note, object), mention_pattern):
            yield index


def erase_run(
    writer: LogWriter, name: str, traces: Iterable[str], by: str, reason: str, dry_run: bool
) -> LogErasureResult:
    """Implements AuditLog.erase_run."""
    result = LogErasureResult()
    compute_tag = writer.secrets.compute_tag
    mention_pattern = compile_mention_pattern(name)
    trace_ids = set(traces)
    with writer.lock:
        with writer.lock_store() as store:
            erased_run = store.log_state.find_erased_run(compute_tag(name))
            run, run_leaves = find_erasable_run(
                store,
                compute_tag(name),
                set(map(compute_tag, trace_ids)),
                erased_run.run.traces if erased_run else set(),
            )
            selection = ErasureSelection(store, result, compute_tag)
            note_parts = dict.fromkeys(find_mentioning_notes(store, mention_pattern), EntryParts.FACTS)
            selection.select_parts(
                note_parts | {index: get_erasable_parts(leaf) for index, leaf in run_leaves.items()}
            )
            # A hold may cover a run that has no event in the log, but has spans in other stores.
            now = writer.clock()
            placeholder_leaf = Leaf(0, now, b"", EntryClass.RECORD, 0, NO_TAG, run.tag, b"", b"", b"")
            held_trace_tags = {
                leaf.trace_tag
                for leaf in run_leaves.values() or [placeholder_leaf]
                if selection.is_held(leaf)
            }
            event_indexes = [
                index
                for index in selection.selected_parts
                if index in run_leaves and run_leaves[index].is_event
            ]
            facts = [
                event_facts
                for row in store.iter_rows_at(event_indexes)
                if (event_facts := decode_part(row[2], Facts))
            ]
        if held_trace_tags and not event_indexes:
            return LogErasureResult(held=result.held, holds=result.holds)
        trace_ids.update(event_facts.trace_id for event_facts in facts if event_facts.trace_id)
        result.other_run_trace_ids = sorted(
            trace_id for trace_id in trace_ids if trace_id != name and compute_tag(trace_id) not in run.traces
        )
        trace_ids.difference_update(result.other_run_trace_ids)
        result.trace_ids = sorted(
            trace_id for trace_id in trace_ids if compute_tag(trace_id) not in held_trace_tags
        )
        if dry_run:
            return result
        reason = compile_mention_pattern(name, *trace_ids).sub(ERASED_PLACEHOLDER, reason)
        with writer.begin_transaction() as store:
            selection.linker.log_links(store, now)
            first_index = store.size
            erasure_index = add_run_erasure(store, run, run.traces, bool(held_trace_tags), now, by, reason)
            add_retirements(store, selection.selected_parts, erasure_index, now, by, reason)
            result.entries = list(range(first_index, store.size))
    purge_retired_parts(writer)
    return result
