"""Finds a person in a log: the entries that name them, their other identifiers, and their runs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from itertools import batched

import msgspec
from msgspec import Struct

from spanledger_audit.events import Identities
from spanledger_audit.model.entries import ProgressCallback, split_range
from spanledger_audit.model.leaves import (
    NO_TAG,
    RUN_TAG_SLICE,
    TRACE_TAG_SLICE,
    decode_part,
    is_known_event,
)
from spanledger_audit.store.database import SqliteStore
from spanledger_audit.store.reader import LogReaderBase
from spanledger_semconv.attributes import ACTOR_ID
lazy from spanledger_audit.evidence.joining.membership import group_by_run
lazy from spanledger_audit.evidence.lookup import find_connected_records

_EMAIL_KEY = "user.email"
# Keys of the user's account. Addresses, devices and process or database users are often shared, and
# LiteLLM's `metadata.*` keys name two people: the owner of an API key and its end user.
_USER_KEY_PATTERN = re.compile(r"(?!process\.|db\.|metadata\.)(?:.*[._])?(?:end)?user(?:Id|[._].*)?")
# Default values and login names, which do not identify one person.
_GENERIC_IDENTIFIERS = frozenset(
    {
        *("anonymous", "anon", "guest", "unknown", "none", "null", "undefined", "n/a", "-", "0"),
        *("default", "default_user", "user", "system", "root", "admin", "ubuntu", "ec2-user", "runner"),
    }
)
_TAGS_PER_LOOKUP = 1_000


def iter_identity_names(identities: Identities) -> Iterator[str]:
    return filter(
        None, (identities.subject, identities.actor, identities.approver, *identities.claimed.values())
    )


def _get_user_identifiers(identities: Identities) -> dict[str, str]:
    """Return the case-folded identifiers of the one user of an event, by attribute key."""
    identifiers = {key: name for key, name in identities.claimed.items() if _USER_KEY_PATTERN.fullmatch(key)}
    # If another person approved, the account keys may be the approver's, and not the actor's.
    if identities.approver in ("", identities.actor):
        identifiers[ACTOR_ID] = identities.actor
    return {key: name.casefold() for key, name in identifiers.items() if name}


class IdentityMatch(Struct):
    """The entries that have equal `identities`, with their trace and run tags."""

    identities: Identities
    is_event: bool
    indexes: list[int] = []
    tags: set[bytes] = set()

    def select_spellings(self, folded_names: Set[str]) -> set[str]:
        return {name for name in iter_identity_names(self.identities) if name.casefold() in folded_names}


class IdentitySearch:
    """Finds the entries whose identities contain any of `folded_names`, ignoring case."""

    def __init__(self, folded_names: Set[str]) -> None:
        self._folded_names = folded_names
        self._encoded_names = [msgspec.json.encode(name) for name in folded_names]
        self._scanned_count = 0
        self._matches: dict[tuple[bytes, bool], IdentityMatch] = {}

    def scan_new_entries(
        self, store: SqliteStore, progress: ProgressCallback | None = None
    ) -> list[IdentityMatch]:
        """Scan the entries appended since the last call, and return all the matches so far."""
        for start, stop in split_range(self._scanned_count, store.size):
            for index, leaf, _, part in store.read_rows(start, stop):
                # Parsing every part would take five times as long.
                if part and (not part.isascii() or any(map(part.lower().__contains__, self._encoded_names))):
                    self._match_entry(index, leaf, part)
            if progress:
                progress(stop, store.size)
        self._scanned_count = store.size
        return list(self._matches.values())

    def _match_entry(self, index: int, leaf: bytes, part: bytes) -> None:
        match = IdentityMatch(decode_part(part, Identities) or Identities(), is_known_event(leaf))
        if match.select_spellings(self._folded_names):
            match = self._matches.setdefault((msgspec.json.encode(match.identities), match.is_event), match)
            match.indexes.append(index)
            match.tags.update((leaf[TRACE_TAG_SLICE], leaf[RUN_TAG_SLICE]))


def find_other_identifiers(folded_name: str, matches: Iterable[IdentityMatch]) -> set[str]:
    """Return the identifiers that `matches` give to the user `folded_name`, or none if users share it."""
    names_by_key = _collect_identifiers(folded_name, matches)
    # One person may have several devices or accounts, but then with one email address.
    compared_keys = names_by_key.keys() & {_EMAIL_KEY} or names_by_key.keys() - {ACTOR_ID}
    compared_keys |= names_by_key.keys() & {"enduser.id"}  # several mean that it acts for others
    if any(len(names_by_key[key]) > 1 for key in compared_keys):
        return set()
    names_by_key.pop(ACTOR_ID, None)  # an actor may be a bot or a service account
    return set[str]().union(*names_by_key.values()) - _GENERIC_IDENTIFIERS - {folded_name}


def remove_shared_identifiers(
    folded_name: str, candidates: Set[str], matches: list[IdentityMatch]
) -> set[str]:
    """Return the `candidates` that no entry in `matches` gives to a user other than `folded_name`."""
    own_keys = _collect_identifiers(folded_name, matches).keys()
    # An agent may act under several identities for one user, so the actor counts only as a last resort.
    is_known_by_actor = all(
        name != folded_name or key == ACTOR_ID
        for match in matches
        for key, name in _get_user_identifiers(match.identities).items()
    )
    compared_keys = {_EMAIL_KEY, *own_keys} - (set() if is_known_by_actor else {ACTOR_ID})
    own_names, shared_names = {folded_name, *candidates}, set[str]()
    for match in matches:
        identifiers = _get_user_identifiers(match.identities)
        if folded_name not in identifiers.values() and any(
            name not in own_names for key, name in identifiers.items() if key in compared_keys
        ):
            shared_names.update(identifiers.values())
        # A claimed login name such as `root` does not show that the token with that subject is theirs.
        if "@" not in match.identities.subject:
            shared_names.add(match.identities.subject.casefold())
    return set(candidates) - shared_names


def _collect_identifiers(folded_name: str, matches: Iterable[IdentityMatch]) -> dict[str, set[str]]:
    """Return, by attribute key, the identifiers on the events whose user is `folded_name`."""
    names_by_key = defaultdict(set)
    for match in matches:
        identifiers = _get_user_identifiers(match.identities)
        # An event with two email addresses may name two people, such as an operator and a customer.
        email_count = sum("@" in name for name in set(identifiers.values()))
        if folded_name in identifiers.values() and email_count <= 1:
            for key, name in identifiers.items():
                names_by_key[key].add(name)
    return dict(names_by_key)


class PersonRun(Struct):
    """A run of the person. `ids` has its id, and those of the traces that it shares with no other run."""

    ids: set[str]
    event_indexes: list[int]


def find_runs(
    reader: LogReaderBase,
    run_ids: Set[str],
    event_indexes: Set[int] = frozenset(),
    tags: Iterable[bytes] = (),
) -> list[PersonRun]:
    """Return the runs that have one of `run_ids` as a run or trace id, or an event at `event_indexes`.

    `tags` must include the tags of those events.
    """
    runs: dict[str, PersonRun] = {}
    all_tags = {*tags, *map(reader.compute_tag, run_ids)} - {NO_TAG}
    visited_tags: set[bytes] = set()
    for tag_batch in batched(all_tags, _TAGS_PER_LOOKUP, strict=False):
        records = find_connected_records(reader, set(tag_batch) - visited_tags)
        visited_tags.update(tag for record in records for tag in (record.trace_tag, record.run_tag))
        members_by_run = group_by_run(records)
        run_ids_by_trace = defaultdict(set)
        for run_id, members in members_by_run.items():
            for event in members.events:
                run_ids_by_trace[event.facts.trace_id].add(run_id)
        for run_id, members in members_by_run.items():
            trace_ids = {event.facts.trace_id for event in members.events} - {""}
            indexes = [event.index for event in members.events]
            if not (run_ids.isdisjoint({run_id, *trace_ids}) and event_indexes.isdisjoint(indexes)):
                own_trace_ids = {trace_id for trace_id in trace_ids if len(run_ids_by_trace[trace_id]) == 1}
                runs[run_id] = PersonRun({run_id, *own_trace_ids}, indexes)
    return list(runs.values())
