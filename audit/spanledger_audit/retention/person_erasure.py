"""Erases a person on request: their identifiers, the vault content of their runs, and notes about them."""

import re
from collections import defaultdict
from collections.abc import Collection, Set
from typing import Any

from spanledger_audit.events import Identities
from spanledger_audit.model.controls import PersonErasure, encode_control
from spanledger_audit.model.encoding import encode_entry
from spanledger_audit.model.entries import ProgressCallback
from spanledger_audit.model.leaves import (
    LABEL_RECORD_KIND,
    NO_PARTS,
    RUN_TAG_SLICE,
    EntryClass,
    EntryParts,
    decode_part,
    get_leaf_extra,
)
from spanledger_audit.retention.erasure import (
    ERASED_PLACEHOLDER,
    PERSONAL_PARTS,
    ErasureSelection,
    LogErasureResult,
    compile_mention_pattern,
    find_mentioning_notes,
)
from spanledger_audit.retention.links import upgrade_rules
from spanledger_audit.retention.person_search import (
    IdentityMatch,
    IdentitySearch,
    find_other_identifiers,
    find_runs,
    remove_shared_identifiers,
)
from spanledger_audit.retention.purge import purge_retired_parts
from spanledger_audit.retention.retirement import add_retirements
from spanledger_audit.store.appender import LogAppender
from spanledger_audit.store.database import SqliteStore, open_store
from spanledger_audit.store.reader import LogReader
from spanledger_audit.store.writer import LogWriter
from spanledger_semconv.attributes import ACTOR_ID

# A shorter identifier, such as the user id 17, occurs in unrelated notes.
MIN_MENTIONED_IDENTIFIER_LENGTH = 5


def erase_person(
    writer: LogWriter,
    name: str,
    known_identifiers: Collection[str],
    known_run_ids: Collection[str],
    by: str,
    reason: str,
    dry_run: bool,
    progress: ProgressCallback | None,
) -> LogErasureResult:
    """Implements AuditLog.erase_person."""
    # Scan without the writer's lock first, so that only the newest entries are scanned under it.
    with open_store(writer.directory, in_transaction=False) as snapshot:
        search, folded_names = _search_identifiers(snapshot, name.casefold(), known_identifiers, progress)
        own_matches = _select_own_events(search.scan_new_entries(snapshot), folded_names)
    own_indexes = {index for match in own_matches for index in match.indexes}
    own_tags = {tag for match in own_matches for tag in match.tags}
    runs = find_runs(LogReader(writer.directory, writer.secrets), set(known_run_ids), own_indexes, own_tags)
    run_ids = set(known_run_ids).union(*(run.ids for run in runs))
    result, compute_tag = LogErasureResult(), writer.secrets.compute_tag
    with writer.lock:
        with writer.lock_store() as store:
            matches = [
                match for match in search.scan_new_entries(store) if match.select_spellings(folded_names)
            ]
            spellings = {name}.union(*(match.select_spellings(folded_names) for match in matches))
            spellings.update(known for known in known_identifiers if known.casefold() in folded_names)
            mention_pattern = compile_mention_pattern(
                name, *(text for text in spellings if len(text) >= MIN_MENTIONED_IDENTIFIER_LENGTH)
            )
            labels = _LabelNotes(store, mention_pattern, set(map(compute_tag, run_ids)))
            requested_parts = defaultdict[int, EntryParts](lambda: NO_PARTS)
            for index in (index for run in runs for index in run.event_indexes):
                requested_parts[index] = EntryParts.VAULT
            for match in matches:
                parts = PERSONAL_PARTS if match.is_event else EntryParts.IDENTITIES
                requested_parts.update(dict.fromkeys(match.indexes, parts))
            for index in (*find_mentioning_notes(store, mention_pattern), *labels.indexes):
                requested_parts[index] |= EntryParts.FACTS
            selection = ErasureSelection(store, result, compute_tag)
            selection.select_parts(requested_parts)
        if result.held and not selection.selected_parts:
            return result
        held_indexes = own_indexes - selection.selected_parts.keys()
        held_runs = (run for run in runs if not held_indexes.isdisjoint(run.event_indexes))
        result.run_ids = sorted(run_ids.difference(*(run.ids for run in held_runs)))
        result.spellings, result.identifiers = sorted(spellings), len(folded_names) - 1
        result.kept_keys = _list_kept_keys(own_matches, folded_names)
        if dry_run:
            return result
        by, reason = (mention_pattern.sub(ERASED_PLACEHOLDER, text) for text in (by, reason))
        now = writer.clock()
        with writer.begin_transaction() as store:
            selection.linker.log_links(store, now)
            if not selection.selected_parts.keys().isdisjoint(labels.indexes):
                upgrade_rules(store, now)
            person_tags = sorted(map(writer.secrets.compute_person_tag, folded_names))
            erasure_indexes = [
                store.add_entry(encode_control(PersonErasure(tag), by, reason), now) for tag in person_tags
            ]
            retirement_indexes = add_retirements(
                store, selection.selected_parts, erasure_indexes[0], now, by, reason
            )
            result.entries = erasure_indexes + retirement_indexes
            labels.restore_current_labels(store, selection.selected_parts, now)
    purge_retired_parts(writer)
    return result


def _search_identifiers(
    store: SqliteStore,
    folded_name: str,
    known_identifiers: Collection[str],
    progress: ProgressCallback | None,
) -> tuple[IdentitySearch, set[str]]:
    """Return the person's case-folded identifiers, with a search that covers at least those."""
    search = IdentitySearch({folded_name})
    candidates = find_other_identifiers(folded_name, search.scan_new_entries(store, progress))
    candidates |= {identifier.casefold() for identifier in known_identifiers} - {folded_name}
    if candidates:
        search = IdentitySearch({folded_name, *candidates})
        candidates = remove_shared_identifiers(folded_name, candidates, search.scan_new_entries(store))
    return search, {folded_name, *candidates}


def _select_own_events(matches: list[IdentityMatch], folded_names: Set[str]) -> list[IdentityMatch]:
    """Return the events that make a run the person's. An approval does not: it can be in anyone's run."""
    return [
        match
        for match in matches
        if match.is_event
        and match.select_spellings(folded_names)
        and match.identities.approver.casefold() not in folded_names
    ]


def _list_kept_keys(own_matches: list[IdentityMatch], folded_names: Set[str]) -> list[str]:
    """Return the attribute keys on the person's events whose values are not treated as the person's."""
    return sorted(
        {
            key
            for match in own_matches
            for key, name in _get_attribute_values(match.identities).items()
            if name.casefold() not in folded_names and "approver" not in key
        }
    )


def _get_attribute_values(identities: Identities) -> dict[str, str]:
    """Return `identities.claimed`, with the actor unless it was copied from one of those attributes."""
    if identities.actor in ("", *identities.claimed.values()):
        return identities.claimed
    return identities.claimed | {ACTOR_ID: identities.actor}


class _LabelNotes:
    """The failure labels with a note that matches `mention_pattern`, or that is on one of `run_tags`."""

    def __init__(self, store: SqliteStore, mention_pattern: re.Pattern[str], run_tags: Set[bytes]) -> None:
        self.indexes: list[int] = []
        self._current_labels: dict[bytes, tuple[int, dict[str, Any], str]] = {}  # index, body and author
        label_indexes = (
            index
            for index, leaf in store.find_leaves_by_class([EntryClass.RECORD])
            if get_leaf_extra(leaf) == LABEL_RECORD_KIND.encode()
        )
        for index, leaf, facts, identities in store.iter_rows_at(label_indexes):
            if not (body := decode_part(facts, dict)):
                continue
            run_tag, note = leaf[RUN_TAG_SLICE], body.get("note", "")
            self._current_labels.pop(run_tag, None)
            if note not in ("", ERASED_PLACEHOLDER) and (run_tag in run_tags or mention_pattern.search(note)):
                self.indexes.append(index)
                author = (decode_part(identities, Identities) or Identities()).subject
                self._current_labels[run_tag] = index, body, author

    def restore_current_labels(self, store: LogAppender, erased_parts: dict[int, int], now: int) -> None:
        """Append each run's latest label again without its note, so that the run keeps its failure class."""
        for run_tag, (index, body, author) in self._current_labels.items():
            if index in erased_parts:
                by = ERASED_PLACEHOLDER if erased_parts[index] & EntryParts.IDENTITIES else author
                copy = body | {"note": ERASED_PLACEHOLDER}
                store.add_entry(
                    encode_entry(EntryClass.RECORD, LABEL_RECORD_KIND.encode(), copy, by, run_tag), now
                )
