"""A tenant's log, open for writing. All methods are thread-safe."""

import re
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Self

from msgspec import Struct, to_builtins

from spanledger_audit.crypto import vault
from spanledger_audit.crypto.vault import DecryptedContent
from spanledger_audit.model import controls
from spanledger_audit.model.controls import encode_control
from spanledger_audit.model.encoding import encode_entry
from spanledger_audit.model.entries import ProgressCallback
from spanledger_audit.model.key_chain import KeyChain, endorse_key, get_key_path, save_signer
from spanledger_audit.model.leaves import DEDUP_KEY_BYTES, NO_TAG, EncodedEntry, EntryClass, parse_leaf
from spanledger_audit.model.log_state import LogState
from spanledger_audit.model.retention_rules import HoldIndex
from spanledger_audit.retention import erasure, person_erasure, retirement
from spanledger_audit.retention.erasure import LogErasureResult
from spanledger_audit.retention.late_events import add_filtered_entries
from spanledger_audit.retention.links import DelegationLinker, upgrade_rules
from spanledger_audit.retention.peer_sync import PeerLogSync, get_original_entry_id
from spanledger_audit.retention.purge import purge_retired_parts
from spanledger_audit.retention.retirement import LogRetirementResult
from spanledger_audit.store.appender import StoredParts
from spanledger_audit.store.reader import LogReader
from spanledger_audit.store.writer import Clock, LogWriter
from spanledger_audit.tlog import Signer, compute_root_hash, peek_checkpoint, split_note
from spanledger_common.errors import InvalidInputError, NotFoundError, SpanledgerError

_KIND_PATTERN = re.compile(r"[a-z][a-z0-9_.]{0,62}")


class AppendResult(Struct, frozen=True):
    """How many events `append_events` stored, and how many it skipped as duplicates."""

    stored_count: int
    duplicate_count: int
    skipped_indexes: list[int] = []  # positions in `keyed_events` whose dedup key was already known


def _require_text(text: str, description: str) -> str:
    if not text.strip():
        raise InvalidInputError(f"{description} is required")
    return text


class AuditLog:
    """A method that writes returns once its entries are fsynced under a signed checkpoint.

    If it raises UnavailableError, the entries may or may not be stored, and it is safe to call again. `by` is
    the identity that is logged as the entry's author. Methods that append one entry return its index.
    """

    def __init__(self, writer: LogWriter) -> None:
        self._writer = writer
        self.secrets = writer.secrets
        self.reader = LogReader(writer.directory, writer.secrets)
        self.peer_sync = PeerLogSync(writer)

    @classmethod
    def open_or_create(cls, directory: Path, keys_directory: Path, *, clock: Clock = time.time_ns) -> Self:
        """Open or create the log in `directory`. Its secrets and signing key are in `keys_directory`."""
        return cls(LogWriter(directory, keys_directory, clock))

    def close(self) -> None:
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def log_state(self) -> LogState:
        """The state as last loaded. No lock is taken, so it may grow while it is being read."""
        return self._writer.log_state

    @property
    def size(self) -> int:
        """The number of committed entries. Takes no lock and opens no file."""
        return self._writer.size

    def get_write_error(self) -> SpanledgerError | None:
        """Return why the log cannot be written, or None if it can. After a failure this attempts recovery."""
        return self._writer.get_write_error()

    def lock_writes(self) -> AbstractContextManager[object]:
        """Block other threads' writes, so that a read and an append are atomic."""
        return self._writer.lock

    # Appending

    def append_events(self, keyed_events: Sequence[tuple[bytes, Sequence[EncodedEntry]]]) -> AppendResult:
        """Store the events of each telemetry record, unless its dedup key is already in the log.

        `keyed_events` has a dedup key and the encoded events for each record.
        """
        dedup_keys = {dedup_key for dedup_key, events in keyed_events if events}
        if not dedup_keys:
            return AppendResult(0, 0)
        if set(map(len, dedup_keys)) != {DEDUP_KEY_BYTES}:
            raise InvalidInputError(f"a dedup key must be {DEDUP_KEY_BYTES} bytes long")
        leaves: list[bytes] = []
        parts: list[StoredParts] = []
        skipped_indexes = []
        with self._writer.begin_transaction() as store:
            known_keys, now = store.find_known_dedup_keys(dedup_keys), self._writer.clock()
            leaf_prefix = store.make_leaf_prefix(now)
            for position, (dedup_key, events) in enumerate(keyed_events):
                if dedup_key in known_keys:
                    skipped_indexes.append(position)
                    continue
                for event in events:
                    known_keys.add(dedup_key)
                    leaves.append(leaf_prefix + dedup_key + event.leaf_suffix)
                    parts.append((event.facts, event.identities, event.vault))
            if store.log_state.erasures:
                add_filtered_entries(store, self.secrets, leaves, parts, now)
            else:
                store.add_entries(leaves, parts)
            if duplicate_count := sum(len(keyed_events[position][1]) for position in skipped_indexes):
                store.set_state_value(
                    "duplicates", (store.get_state_value("duplicates") or 0) + duplicate_count
                )
        return AppendResult(len(leaves), duplicate_count, skipped_indexes)

    def append_record(self, kind: str, body: object, *, by: str, run: str = "") -> int:
        """Append `body`, which must be encodable as JSON. It is kept until `run` is erased."""
        return self._commit_record(EntryClass.RECORD, kind, body, by, run)

    def record_access(self, kind: str, details: object, *, by: str, run: str = "") -> int:
        """Record that `by` is about to read something. The entry has the retention period of audit events."""
        with self._writer.lock:
            return self._commit_record(EntryClass.ACCESS, kind, self._redact_erased_ids(details), by, run)

    def reveal_content(self, indexes: Iterable[int], *, by: str, purpose: str) -> list[DecryptedContent]:
        """Log the access, then decrypt the vault content that the entries at `indexes` still have."""
        _require_text(purpose, "a purpose")
        with self._writer.lock_store() as store:
            leaves = {index: parse_leaf(store.read_row(index)[1]) for index in sorted(indexes)}
            vault_parts = {
                part_index: part
                for index in leaves
                for part_index, part in store.read_vault_parts(index, index + 1).items()
            }
        if not vault_parts:
            raise NotFoundError("the vault holds no content for this")
        self.record_access("reveal", {"purpose": purpose, "indexes": list(vault_parts)}, by=by)
        return [
            vault.decrypt_content(self.secrets, index, part, leaves[index].facts_commitment)
            for index, part in vault_parts.items()
        ]

    # Retention

    def set_policy(self, policy: controls.RetentionPolicy, *, by: str, reason: str = "") -> int:
        encoded_entry = encode_control(policy, by, self._redact_erased_ids(reason))
        with self._writer.begin_transaction() as store:
            now = self._writer.clock()
            if not store.log_state.policies:
                store.set_state_value("clock", now)
            index = store.add_entry(encoded_entry, now)
            if policy.extended:
                upgrade_rules(store, now)
            return index

    def extend_retention(
        self, run: str, cause: Literal["failure", "denial", "takeover", "finding"], *, by: str
    ) -> int:
        """Give `run` the extended period. A failure, denial or takeover event does so without this call."""
        extension = controls.RetentionExtension(self.secrets.compute_tag(_require_text(run, "a run")), cause)
        return self._writer.commit_entry(encode_control(extension, by))

    def retire_entries(
        self,
        *,
        by: str,
        reason: str = "",
        dry_run: bool = False,
        automatic: bool = False,
        progress: ProgressCallback | None = None,
    ) -> LogRetirementResult:
        """Retire the expired parts. After a clock jump, `automatic` calls are refused until a manual call."""
        return retirement.retire_entries(
            self._writer, by, self._redact_erased_ids(reason), dry_run, automatic, progress
        )

    def get_suspension_reason(self) -> str | None:
        """Return why automatic retirement is suspended, or None if it is not."""
        with self._writer.lock_store() as store:
            return retirement.get_suspension_reason(store, self._writer.clock())

    def finish_retirements(self) -> None:
        """Delete the retired parts that a crash or a late event left in storage. Cheap if there are none."""
        purge_retired_parts(self._writer)

    # Holds and erasure

    def add_hold(
        self,
        *,
        by: str,
        reason: str,
        run: str | None = None,
        since: int | None = None,
        until: int | None = None,
    ) -> int:
        """Add a legal hold on `run`, on a time range, or with neither on the tenant. Its index is its id."""
        reason = self._prepare_reason(reason)
        if run is None:
            if since is not None and until is not None and since >= until:
                raise InvalidInputError(f"the hold's time range is empty: since={since}, until={until}")
            return self._writer.commit_entry(
                encode_control(controls.LegalHold(None, since, until), by, reason)
            )
        if since is not None or until is not None:
            raise InvalidInputError("a hold is on a run or on a time range, not both")
        tag = self.secrets.compute_tag(_require_text(run, "a run"))
        with self._writer.lock:
            name = "" if self.is_erased(run) else run
            encoded_entry = encode_control(controls.LegalHold(tag), by, reason, name, tag)
            with self._writer.begin_transaction() as store:
                linker, now = DelegationLinker(self.secrets.compute_tag), self._writer.clock()
                index = store.add_entry(encoded_entry, now)
                HoldIndex(linker.find_links).scan_new_entries(store, store.log_state, store.size)
                linker.log_links(store, now)
            return index

    def release_hold(self, hold: int, *, by: str, reason: str = "") -> int:
        with self._writer.lock_store() as store:
            logged_hold = store.log_state.holds.get(hold)
            if logged_hold is None or hold in store.log_state.hold_releases:
                raise NotFoundError(f"entry {hold} is not an active hold")
            with self._writer.begin_transaction():
                # Also release the holds that the first release derived from this one for peers' traces.
                for active_hold in store.log_state.get_active_holds():
                    if get_original_entry_id(active_hold) == get_original_entry_id(logged_hold):
                        release, tag = (
                            controls.HoldRelease(active_hold.index),
                            active_hold.control.run or NO_TAG,
                        )
                        index = store.add_entry(
                            encode_control(release, by, self._redact_erased_ids(reason), tag=tag),
                            self._writer.clock(),
                        )
            return index

    def erase_run(
        self, run: str, *, by: str, reason: str, traces: Iterable[str] = (), dry_run: bool = False
    ) -> LogErasureResult:
        """Erase `run`, and return once its bytes are deleted. `traces` are its trace ids in other stores."""
        reason = self._prepare_reason(reason)
        return erasure.erase_run(self._writer, _require_text(run, "a run"), traces, by, reason, dry_run)

    def erase_person(
        self,
        name: str,
        *,
        by: str,
        reason: str,
        identifiers: Collection[str] = (),
        run_ids: Collection[str] = (),
        dry_run: bool = False,
        progress: ProgressCallback | None = None,
    ) -> LogErasureResult:
        """Erase a person's identities and the vault content of their runs. The facts of events are kept.

        `identifiers` and `run_ids` are the person's, as found in other logs or by an interrupted attempt.
        """
        reason = self._prepare_reason(reason)
        return person_erasure.erase_person(
            self._writer, _require_text(name, "a name"), identifiers, run_ids, by, reason, dry_run, progress
        )

    @property
    def erasure_count(self) -> int:
        """The number of erasures in the log. The results of `is_erased` change only when this does."""
        return len(self._writer.log_state.erasures)

    def has_run(self, name: str) -> bool:
        """Return whether the run, session or trace id `name` ever had an event, a record or an erasure."""
        tag = self.secrets.compute_tag(name)
        with self.reader.open_entries() as store:
            return tag in self.log_state.erased_runs or any(
                parse_leaf(leaf).entry_class not in (EntryClass.CONTROL, EntryClass.ACCESS)
                for _, leaf in store.find_leaves_by_tag({tag})
            )

    def is_erased(self, name: str) -> bool:
        """Return whether the run, session or trace id `name` is of a fully erased run. Takes no lock."""
        erased_runs = self._writer.log_state.erased_runs
        return bool(erased_runs) and any(
            not run.partial for run in erased_runs.get(self.secrets.compute_tag(name), ())
        )

    # Keys, witnesses and copies

    def rotate_key(self, *, by: str, reason: str = "") -> str:
        """Switch to a new signing key, delete the old one, and return the new verifier key."""
        writer = self._writer
        with writer.lock_store() as store:
            old_signer, new_signer = writer.signer, Signer.generate_key(writer.signer.name)
            encoded_entry = encode_control(
                endorse_key(old_signer, new_signer.verifier, store.build_checkpoint(old_signer.name)),
                by,
                self._redact_erased_ids(reason),
            )
            save_signer(writer.keys_directory, new_signer)
            with writer.begin_transaction():
                store.add_entry(encoded_entry, writer.clock())
                writer.signer = new_signer
            get_key_path(writer.keys_directory, old_signer.verifier).unlink()
        return str(new_signer.verifier)

    def store_cosigned_checkpoint(self, note: bytes) -> None:
        """Store a cosigned checkpoint of this log. Only the newest is kept for each set of witnesses."""
        with self._writer.lock_store() as store:
            size = peek_checkpoint(note).size
            checkpoint = KeyChain(store.log_state.key_entries).verify_checkpoint(note, size)
            if size > store.size or checkpoint.root != compute_root_hash(size, store.make_tile_reader()):
                raise InvalidInputError("the cosigned checkpoint is not of this log")
            signers = {f"{signature.name}+{signature.key_id.hex()}" for signature in split_note(note)[1]}
            witnesses = " ".join(
                sorted(name for name in signers if not name.startswith(f"{checkpoint.origin}+"))
            )
            stored_note = store.query_scalar("SELECT note FROM cosigned WHERE witnesses = ?", witnesses)
            if witnesses and (stored_note is None or peek_checkpoint(stored_note).size <= size):
                with self._writer.begin_transaction():
                    store.connection.execute(
                        "INSERT OR REPLACE INTO cosigned VALUES (?, ?)", (witnesses, note)
                    )

    def record_copy(self, kind: Literal["export", "backup"], destination: Path, size: int) -> None:
        """Record a copy of the first `size` entries, so that a later erasure's result can list it."""
        with self._writer.begin_transaction() as store:
            row = (kind, str(destination.absolute()), size, self._writer.clock())
            store.connection.execute("INSERT OR REPLACE INTO copies VALUES (?, ?, ?, ?)", row)

    def _prepare_reason(self, reason: str) -> str:
        return str(self._redact_erased_ids(_require_text(reason, "a reason")))

    def _redact_erased_ids(self, value: object) -> Any:
        """Redact `value`, so that a mention of an erased run, as in a query, does not store its id again."""
        return erasure.redact_erased_ids(to_builtins(value), self.is_erased) if self.erasure_count else value

    def _commit_record(self, entry_class: EntryClass, kind: str, body: object, by: str, run: str) -> int:
        if not _KIND_PATTERN.fullmatch(kind):
            raise InvalidInputError(
                f"{kind!r} is not a valid record kind: use lower-case letters, digits, dots and underscores"
            )
        tag = self.secrets.compute_tag(run) if run else NO_TAG
        return self._writer.commit_entry(encode_entry(entry_class, kind.encode(), body, by, tag))
