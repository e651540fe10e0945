"""A log's signing keys: their files, and the chain of key changes that a verifier follows."""

import os
from collections.abc import Sequence
from pathlib import Path

from spanledger_audit.model.controls import Genesis, KeyChange, Restoration
from spanledger_audit.model.leaves import CorruptEntryError
from spanledger_audit.model.log_state import KeyEntry, LoggedControl
from spanledger_audit.tlog import Checkpoint, Signer, Verifier, open_checkpoint, open_note, sign_note
from spanledger_common.errors import CorruptDataError, InvalidInputError, UnavailableError
from spanledger_common.files import write_durably

KEY_FILE_GLOB = "signing-*.key"
_ENDORSEMENT_HEADING = "spanledger key change v1\n"


def generate_signer() -> Signer:
    """Generate a key for a new origin. The origin is random, because witnesses see it."""
    return Signer.generate_key(f"spanledger/{os.urandom(16).hex()}")


def get_key_path(keys_directory: Path, verifier: Verifier) -> Path:
    return keys_directory / KEY_FILE_GLOB.replace("*", verifier.public_key[:8].hex())


def save_signer(keys_directory: Path, signer: Signer) -> None:
    write_durably(get_key_path(keys_directory, signer.verifier), f"{signer.to_private_text()}\n".encode())


def load_signer(keys_directory: Path, verifier: Verifier) -> Signer:
    path = get_key_path(keys_directory, verifier)
    try:
        signer = Signer.from_text(path.read_text("utf-8"))
    except OSError as error:
        raise UnavailableError(f"cannot read the signing key at {path}: {error.strerror}") from error
    except (InvalidInputError, ValueError) as error:
        raise UnavailableError(f"{path} is not a signing key: {error}") from error
    if signer.verifier != verifier:
        raise UnavailableError(f"{path} is not the key that the log names")
    return signer


def endorse_key(old_signer: Signer, new_verifier: Verifier, checkpoint: Checkpoint) -> KeyChange:
    """Return the entry in which `old_signer` endorses `new_verifier` for the entries after `checkpoint`."""
    return KeyChange(
        str(new_verifier),
        sign_note(f"{_ENDORSEMENT_HEADING}{new_verifier}\n{checkpoint.to_text()}", old_signer).decode(),
    )


class KeyChain:
    """A log's keys in order. The constructor verifies each change against the preceding key."""

    def __init__(self, entries: Sequence[LoggedControl[KeyEntry]]) -> None:
        if not entries or not isinstance(entries[0].control, Genesis):
            raise CorruptEntryError(0, "is not a genesis entry")
        self._entries = entries
        self.keys: list[Verifier] = []
        self.rotation_checkpoints: list[Checkpoint] = []  # the last tree that each replaced key signed
        for entry in entries:
            try:
                self._apply_key_entry(entry)
            except (CorruptDataError, InvalidInputError) as error:
                raise CorruptEntryError(entry.index, f"is not a valid key change: {error}") from None

    def verify_checkpoint(self, note: bytes, size: int) -> Checkpoint:
        """Verify `note` against the only key that may sign a tree of `size` entries."""
        key_count = sum(entry.index < size for entry in self._entries)
        return open_checkpoint(note, [self.keys[max(key_count - 1, 0)]])

    def check_pinned_key(self, pinned_key: Verifier) -> None:
        """Raise CorruptDataError unless `pinned_key` is the current key, or leads to it by endorsements."""
        if pinned_key not in self.keys:
            raise CorruptDataError(
                f"the given key is not a key of this log, which is signed by {self.keys[-1].label}"
            )
        for entry in self._entries[self.keys.index(pinned_key) + 1 :]:
            if isinstance(entry.control, Restoration):
                raise CorruptDataError(
                    f"the log was restored at entry {entry.index} under a new key, which the given key"
                    " has not endorsed; get the new key from the log's operator"
                )

    def _apply_key_entry(self, entry: LoggedControl[KeyEntry]) -> None:
        control = entry.control
        key = Verifier.from_text(control.key)
        if key in self.keys:
            raise CorruptDataError("the key has been used before")
        if isinstance(control, KeyChange):
            text = open_note(control.endorsement.encode(), self.keys[-1:]).text
            heading = f"{_ENDORSEMENT_HEADING}{key}\n"
            if not text.startswith(heading) or key.name != self.keys[-1].name:
                raise CorruptDataError("the old key endorsed a different key")
            self.rotation_checkpoints.append(Checkpoint.from_text(text.removeprefix(heading)))
        elif isinstance(control, Restoration):
            if any(key.name == earlier_key.name for earlier_key in self.keys):
                raise CorruptDataError("a restored log needs a new origin")
            self.rotation_checkpoints.append(open_checkpoint(control.predecessor.encode(), self.keys[-1:]))
        if self.keys and (signed_size := self.rotation_checkpoints[-1].size) != entry.index:
            raise CorruptDataError(f"the old key signed a tree of {signed_size} entries, not {entry.index}")
        self.keys.append(key)
