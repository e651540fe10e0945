"""C2SP signed-note: a text, an empty line, and one line for each signature."""

import re
from collections.abc import Iterable

from msgspec import Struct

from spanledger_audit.tlog.errors import MalformedNoteError, UnknownKeyError
from spanledger_audit.tlog.keys import KEY_ID_BYTES, KEY_NAME_PATTERN, Signer, Verifier
from spanledger_audit.tlog.text import from_base64, to_base64
from spanledger_common.errors import InvalidInputError

MAX_NOTE_BYTES = 1 << 20
MAX_SIGNATURES = 100

_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f]")
_SIGNATURE_LINE = re.compile(rf"\u2014 ({KEY_NAME_PATTERN.pattern}) (\S+)")


class Signature(Struct, frozen=True):
    """A signature line, which may not have been verified."""

    name: str
    key_id: bytes
    value: bytes

    def to_line(self) -> str:
        return f"\u2014 {self.name} {to_base64(self.key_id + self.value)}\n"

    def matches_key(self, verifier: Verifier) -> bool:
        return self.name == verifier.name and self.key_id == verifier.key_id


class VerifiedSignature(Struct, frozen=True):
    verifier: Verifier
    time: int | None  # when a witness cosigned, in seconds since the epoch
    signature: Signature


class Note(Struct, frozen=True):
    text: str
    verified: tuple[VerifiedSignature, ...]  # one for each given key that signed
    signatures: tuple[Signature, ...]  # all signatures, including those of unknown keys


def sign_note(text: str, *signers: Signer) -> bytes:
    if not signers or not text.endswith("\n") or _CONTROL_CHARACTER.search(text):
        raise InvalidInputError("a note needs a signer, and a text of whole lines without control characters")
    return _encode_note(
        text, [Signature(signer.name, signer.verifier.key_id, signer.sign_text(text)) for signer in signers]
    )


def open_note(note: bytes, verifiers: Iterable[Verifier]) -> Note:
    """Parse and verify `note`. At least one of `verifiers` must have signed; other keys are ignored."""
    text, signatures = split_note(note)
    verified = {
        verifier: VerifiedSignature(verifier, verifier.verify_signature(text, signature.value), signature)
        for verifier in verifiers
        for signature in signatures
        if signature.matches_key(verifier)
    }
    if not verified:
        first_signature = signatures[0]
        raise UnknownKeyError(
            f"no given key signed this; it is signed by {first_signature.name!r},"
            f" id {first_signature.key_id.hex()}"
        )
    return Note(text, tuple(verified.values()), signatures)


def split_note(note: bytes) -> tuple[str, tuple[Signature, ...]]:
    """Split `note` into its text and signatures, checking only the syntax. Nothing is authenticated."""
    if len(note) > MAX_NOTE_BYTES:
        raise MalformedNoteError(f"the note is longer than {MAX_NOTE_BYTES} bytes")
    try:
        decoded_note = note.decode()
    except UnicodeDecodeError:
        raise MalformedNoteError("the note is not UTF-8") from None
    if control := _CONTROL_CHARACTER.search(decoded_note):
        raise MalformedNoteError(f"the note has the control character {control[0]!r}")
    text, separator, signature_block = decoded_note.rpartition("\n\n")
    if not separator or not signature_block.endswith("\n"):
        raise MalformedNoteError("the note does not end with an empty line and whole signature lines")
    lines = signature_block[:-1].split("\n")
    if len(lines) > MAX_SIGNATURES:
        raise MalformedNoteError(f"the note has more than {MAX_SIGNATURES} signatures")
    return text + "\n", tuple(map(_parse_signature, lines))


def add_signatures(note: bytes, lines: bytes) -> bytes:
    """Return `note` with the signature `lines` added. Each replaces an earlier one by the same key."""
    text, signatures = split_note(note + lines)
    return _encode_note(
        text, {(signature.name, signature.key_id): signature for signature in signatures}.values()
    )


def _encode_note(text: str, signatures: Iterable[Signature]) -> bytes:
    return f"{text}\n{''.join(signature.to_line() for signature in signatures)}".encode()


def _parse_signature(line: str) -> Signature:
    match = _SIGNATURE_LINE.fullmatch(line)
    if not match:
        raise MalformedNoteError(f"{line[:40]!r} is not a signature line")
    try:
        decoded_signature = from_base64(match[2])
    except ValueError as error:
        raise MalformedNoteError(f"the signature by {match[1]!r} cannot be read: {error}") from None
    if len(decoded_signature) <= KEY_ID_BYTES:
        raise MalformedNoteError(f"the signature by {match[1]!r} is empty")
    return Signature(match[1], decoded_signature[:KEY_ID_BYTES], decoded_signature[KEY_ID_BYTES:])
