"""Synchronizes a log with its peers: the logs that other collectors keep for the same tenant.

Each log must be verifiable alone, so the control entries that apply to all are copied into each. Every step
is idempotent.
"""

from collections.abc import Iterable, Sequence

from msgspec import structs

from spanledger_audit.model.controls import (
    Genesis,
    HoldRelease,
    LegalHold,
    OriginalEntryId,
    PeerKeys,
    RetentionExtension,
    RetentionPolicy,
    encode_control,
)
from spanledger_audit.model.entries import EntryStore
from spanledger_audit.model.leaves import NO_TAG, parse_leaf
from spanledger_audit.model.log_state import LoggedControl, LogState
from spanledger_audit.retention.late_events import erase_by_tags
from spanledger_audit.retention.links import (
    LogWithState,
    add_links,
    find_marked_tags,
    find_scope_tags,
    upgrade_rules,
)
from spanledger_audit.store.database import open_store
from spanledger_audit.store.reader import EntryDecoder, NonEventEntry
from spanledger_audit.store.writer import LogWriter
from spanledger_audit.tlog import Verifier
from spanledger_common.errors import RefusedError

PEER_ERASURE_REASON = "erased on another collector"


def get_original_entry_id(
    entry: LoggedControl[LegalHold] | LoggedControl[RetentionPolicy],
) -> OriginalEntryId:
    """Return the id that a hold or a policy shares with its copies."""
    return entry.control.copy_of or (entry.received, entry.index)


def get_revision(log_state: LogState) -> int:
    """Return a number that increases whenever the log has something new for its peers to copy."""
    shared_collections = (
        log_state.key_entries,
        log_state.peer_keys,
        log_state.policies,
        log_state.holds,
        log_state.hold_releases,
    )
    return sum(map(len, shared_collections)) + len(log_state.erasures)


def find_missing_logs(log_states: Iterable[LogState]) -> list[str]:
    """Return the origins that these logs list as peers, but that are not among them."""
    peer_origins, present_origins = set[str](), set[str]()
    for log_state in log_states:
        peer_origins.update(Verifier.from_text(key).name for key in log_state.peer_keys)
        present_origins.update(Verifier.from_text(entry.control.key).name for entry in log_state.key_entries)
    return sorted(peer_origins - present_origins)


class PeerLogSync:
    """Copies control entries from peer logs into the log of `writer`."""

    def __init__(self, writer: LogWriter) -> None:
        self._writer = writer

    def add_peer_keys(self, keys: Iterable[str]) -> None:
        """Add `keys` to the log's peers. A peer is never removed, because its entries remain evidence."""
        with self._writer.lock_store() as store:
            peer_keys = store.log_state.peer_keys
            known_origins = {
                Verifier.from_text(key).name
                for key in (*peer_keys, *(entry.control.key for entry in store.log_state.key_entries))
            }
            if new_keys := {
                origin: key for key in keys if (origin := Verifier.from_text(key).name) not in known_origins
            }:
                self._writer.commit_entry(
                    encode_control(PeerKeys(tuple(sorted([*peer_keys, *new_keys.values()]))))
                )

    def copy_controls(self, peer_entries: EntryStore, peer_state: LogState) -> None:
        """Copy a peer's keys, policies, holds and releases, and its erasures from before this log began."""
        writer = self._writer
        with writer.lock_store() as store:
            own_state = LogState.from_entries(store)
        genesis = peer_state.key_entries[0].control
        if not isinstance(genesis, Genesis) or genesis.secrets != writer.secrets.fingerprint:
            raise RefusedError("its log was written with other secrets, so the two cannot be joined")
        self.add_peer_keys([*peer_state.peer_keys, peer_state.key_entries[-1].control.key])
        released_ids = {
            get_original_entry_id(log_state.holds[index])
            for log_state in (own_state, peer_state)
            for index in log_state.hold_releases
        }
        known_hold_ids = released_ids | set(map(get_original_entry_id, own_state.holds.values()))
        latest_policy_id = max(map(get_original_entry_id, own_state.policies), default=(0, 0))
        new_entries: list[LoggedControl[LegalHold] | LoggedControl[RetentionPolicy]] = [
            *(policy for policy in peer_state.policies if get_original_entry_id(policy) > latest_policy_id),
            *(
                hold
                for hold in peer_state.get_active_holds()
                if get_original_entry_id(hold) not in known_hold_ids
            ),
        ]
        for logged_control in new_entries:
            self._copy_control(peer_entries, logged_control)
        with writer.lock_store() as store:
            for hold in store.log_state.get_active_holds():
                if get_original_entry_id(hold) in released_ids:
                    writer.commit_entry(
                        encode_control(HoldRelease(hold.index), reason="released on another collector")
                    )
        self.copy_erasures(peer_state, before=own_state.key_entries[0].received)

    def copy_erasures(self, peer_state: LogState, before: int) -> bool:
        """Erase by tag the runs that a peer erased before time `before`. Return whether any was new."""
        writer, initial_count = self._writer, len(self._writer.log_state.erasures)
        for tag in list(peer_state.erased_runs):
            peer_erased_run = peer_state.find_erased_run(tag)
            if peer_erased_run and peer_erased_run.received < before:
                own_erased_run = writer.log_state.find_erased_run(tag)
                if own_erased_run is None or not peer_erased_run.run.traces <= own_erased_run.run.traces:
                    with writer.begin_transaction() as store:
                        erase_by_tags(
                            store,
                            writer.secrets,
                            peer_erased_run.run,
                            peer_erased_run.partial,
                            writer.clock(),
                            PEER_ERASURE_REASON,
                        )
        # Names in events cannot be found by tag, so copy only erasures that predate this log's events.
        for tag, person_erasure in peer_state.erased_people.items():
            if (
                person_erasure.received < writer.log_state.key_entries[0].received
                and tag not in writer.log_state.erased_people
            ):
                writer.commit_entry(encode_control(person_erasure.control, reason=PEER_ERASURE_REASON))
        return len(writer.log_state.erasures) > initial_count

    def copy_protections(self, peer_logs: Sequence[LogWithState]) -> None:
        """Log links and extensions for the entries that are protected only through entries in `peer_logs`."""
        writer = self._writer
        with open_store(writer.directory, in_transaction=False) as snapshot:
            own_state = LogState.from_entries(snapshot)
            own_log = snapshot, own_state
            held_tags = {hold.control.run for hold in own_state.get_active_holds() if hold.control.run}
            links = {
                (held_tag, tag)
                for held_tag in held_tags
                for tag in self._find_unprotected_tags(own_log, {held_tag}, peer_logs, set())
            }
            extended_tags: set[bytes] = set()
            if any(policy.control.extended for policy in own_state.policies[-1:]):
                extended_tags = self._find_unprotected_tags(
                    own_log, find_marked_tags([own_log]), peer_logs, find_marked_tags(peer_logs)
                )
        if links or extended_tags:
            with writer.begin_transaction() as store:
                upgrade_rules(store, writer.clock())
                add_links(store, links, writer.clock())
                for tag in sorted(extended_tags):
                    store.add_entry(encode_control(RetentionExtension(tag, "sibling")), writer.clock())

    def _copy_control(
        self,
        peer_entries: EntryStore,
        logged_control: LoggedControl[LegalHold] | LoggedControl[RetentionPolicy],
    ) -> None:
        entry = EntryDecoder(peer_entries).decode_row(next(peer_entries.iter_rows_at([logged_control.index])))
        assert isinstance(entry, NonEventEntry)
        note = entry.body or {}
        copy = structs.replace(logged_control.control, copy_of=get_original_entry_id(logged_control))
        tag = (copy.run if isinstance(copy, LegalHold) else None) or NO_TAG
        encoded_entry = encode_control(copy, entry.by or "", note.get("reason", ""), note.get("run", ""), tag)
        with self._writer.begin_transaction() as store:
            if isinstance(copy, RetentionPolicy) and not store.log_state.policies:
                store.set_state_value("clock", self._writer.clock())
            store.add_entry(encoded_entry, self._writer.clock())

    def _find_unprotected_tags(
        self,
        own_log: LogWithState,
        own_roots: set[bytes],
        peer_logs: Sequence[LogWithState],
        peer_roots: set[bytes],
    ) -> set[bytes]:
        """Return the tags in `own_log` that are in the scope of the roots only when `peer_logs` are read."""
        compute_tag = self._writer.secrets.compute_tag
        tags = find_scope_tags([own_log, *peer_logs], own_roots | peer_roots, compute_tag)
        tags -= find_scope_tags([own_log], own_roots, compute_tag)
        leaves = (parse_leaf(leaf) for _, leaf in own_log[0].find_leaves_by_tag(tags))
        return tags & {tag for leaf in leaves for tag in (leaf.trace_tag, leaf.run_tag, leaf.citable_tag)}
