"""C2SP tlog-checkpoint: a log's signed statement of its size and root."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from spanledger_audit.tlog.errors import MalformedNoteError, UnknownKeyError
from spanledger_audit.tlog.keys import Signer, Verifier
from spanledger_audit.tlog.merkle import EMPTY_ROOT
from spanledger_audit.tlog.note import open_note, sign_note, split_note
from spanledger_audit.tlog.text import parse_decimal, parse_hash, to_base64


class Checkpoint(Struct, frozen=True):
    origin: str
    size: int
    root: bytes

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `text`. Extension lines are rejected: we write none, and cannot verify their meaning."""
        lines = text.split("\n")
        if len(lines) != 4 or not lines[0] or lines[3]:
            raise MalformedNoteError("a checkpoint has exactly three lines: origin, size and root")
        try:
            checkpoint = cls(lines[0], parse_decimal(lines[1]), parse_hash(lines[2]))
        except ValueError as error:
            raise MalformedNoteError(f"the checkpoint cannot be read: {error}") from None
        if checkpoint.size == 0 and checkpoint.root != EMPTY_ROOT:
            raise MalformedNoteError("the checkpoint has size 0 but not the root of the empty tree")
        return checkpoint

    def to_text(self) -> str:
        return f"{self.origin}\n{self.size}\n{to_base64(self.root)}\n"

    def to_signed_note(self, *signers: Signer) -> bytes:
        return sign_note(self.to_text(), *signers)


def open_checkpoint(note: bytes, verifiers: Iterable[Verifier]) -> Checkpoint:
    """Parse and verify `note`. It must be signed by a log key in `verifiers` whose name is the origin."""
    opened_note = open_note(note, verifiers)
    checkpoint = Checkpoint.from_text(opened_note.text)
    signers = (verified.verifier for verified in opened_note.verified)
    if not any(signer.name == checkpoint.origin and not signer.is_witness for signer in signers):
        raise UnknownKeyError(f"no given key of the log {checkpoint.origin!r} signed its checkpoint")
    return checkpoint


def peek_checkpoint(note: bytes) -> Checkpoint:
    """Parse `note` without verifying any signature."""
    return Checkpoint.from_text(split_note(note)[0])
