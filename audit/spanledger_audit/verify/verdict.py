"""The verifier's trusted inputs and its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Self

from msgspec import Struct, field

from spanledger_audit.model.key_chain import KeyChain
from spanledger_audit.model.leaves import CorruptEntryError
from spanledger_audit.tlog import Checkpoint, Verifier, WitnessPolicy, peek_checkpoint
from spanledger_common.errors import CorruptDataError, InconclusiveError, InvalidInputError, UnavailableError


class Verdict(Struct):
    """The result of a verification. `unchecked` lists what could not be checked with the given inputs."""

    status: Literal["ok", "failed", "inconclusive"] = "ok"
    problem: str = ""  # the error message, unless the status is ok
    first_bad: int | None = None  # the index of the first corrupt entry, if known
    origin: str = ""
    key: str = ""  # the log's current verifier key
    size: int = 0
    intact: int = 0
    retired: int = 0  # entries that lack a part under a valid retirement
    missing: int = 0  # entries that lack a part without one
    witnessed: int = 0  # how many entries a quorum has cosigned
    earlier_origins: tuple[str, ...] = ()  # before a restoration
    peer_keys: tuple[str, ...] = field(name="siblings", default=())  # the keys of the tenant's other logs
    unchecked: list[str] = []

    @property
    def exit_code(self) -> int:
        return {"ok": 0, "failed": CorruptDataError.exit_code, "inconclusive": InconclusiveError.exit_code}[
            self.status
        ]

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Suppress a verification error, and record it as the status."""
        try:
            yield
        except CorruptDataError as error:
            self.status, self.problem = "failed", str(error)
            self.first_bad = error.index if isinstance(error, CorruptEntryError) else None
        except (InconclusiveError, UnavailableError) as error:
            self.status, self.problem = "inconclusive", str(error)


class TrustAnchors(Struct):
    """The verifier's inputs that do not come from the log."""

    key: Verifier | None = None
    saved_checkpoint: bytes | None = None
    witnesses: WitnessPolicy | None = None

    @classmethod
    def from_inputs(cls, key: str | None, checkpoint: bytes | None, witnesses: WitnessPolicy | None) -> Self:
        """Parse user input. `checkpoint` may have a byte order mark, CRLF or surrounding whitespace."""
        if checkpoint is not None:
            checkpoint = checkpoint.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").strip() + b"\n"
            try:
                peek_checkpoint(checkpoint)
            except CorruptDataError as error:
                raise InvalidInputError(f"the saved checkpoint cannot be read: {error}") from None
        return cls(None if key is None else Verifier.from_text(key), checkpoint, witnesses)

    def check_signature(self, chain: KeyChain, note: bytes, verdict: Verdict) -> Checkpoint:
        """Verify the checkpoint `note` under `chain`, and `chain` against the pinned key if there is one."""
        if self.key:
            chain.check_pinned_key(self.key)
        else:
            verdict.unchecked.append("the key: it was read from the log itself; pin it with --key")
        checkpoint = chain.verify_checkpoint(note, peek_checkpoint(note).size)
        verdict.key = str(chain.keys[-1])
        verdict.earlier_origins = tuple(sorted({key.name for key in chain.keys} - {checkpoint.origin}))
        return checkpoint

    def verify_saved_checkpoint(self, chain: KeyChain, size: int, verdict: Verdict) -> Checkpoint | None:
        """Verify and return the saved checkpoint, if any. The caller must check that the log extends it."""
        if self.saved_checkpoint is None:
            verdict.unchecked.append(
                "rollback: that needs a checkpoint saved earlier, given with --checkpoint"
            )
            return None
        try:
            saved_checkpoint = chain.verify_checkpoint(
                self.saved_checkpoint, peek_checkpoint(self.saved_checkpoint).size
            )
        except CorruptDataError as error:
            raise CorruptDataError(f"the saved checkpoint is not of this log: {error}") from None
        if saved_checkpoint.size > size:
            raise CorruptDataError(
                f"the saved checkpoint has {saved_checkpoint.size} entries, but this has only {size}"
            )
        return saved_checkpoint
