"""C2SP tlog-policy: which witnesses to trust, and how many of them must cosign."""

import re
from collections.abc import Iterable, Sequence
from typing import Self

from msgspec import Struct

from spanledger_audit.tlog.errors import QuorumNotMetError, UnknownKeyError
from spanledger_audit.tlog.keys import Verifier
from spanledger_audit.tlog.note import open_note
from spanledger_audit.tlog.text import parse_decimal
from spanledger_common.errors import InvalidInputError

NO_QUORUM = "none"


class Witness(Struct, frozen=True):
    name: str
    verifier: Verifier
    url: str = ""


class WitnessGroup(Struct, frozen=True):
    """Satisfied when at least `threshold` of its `members`, which are witnesses or groups, are."""

    name: str
    threshold: int
    members: tuple[str, ...]


class WitnessPolicy:
    def __init__(self) -> None:
        self.logs: list[Verifier] = []
        self.witnesses: list[Witness] = []
        self.groups: list[WitnessGroup] = []  # each group comes after its members
        self.quorum = ""

    @classmethod
    def from_text(cls, text: str) -> Self:
        policy = cls()
        for line_number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
            words = re.findall(r"[^ \t\r]+", line)
            if words and not words[0].startswith("#"):
                try:
                    policy._parse_line(words)
                except (InvalidInputError, ValueError) as error:
                    raise InvalidInputError(f"line {line_number} of the witness policy: {error}") from None
        if not policy.quorum:
            raise InvalidInputError("the witness policy has no quorum line")
        return policy

    @classmethod
    def from_keys(cls, vkeys: Iterable[str], quorum: int | None = None) -> Self:
        """Return a policy that requires any `quorum` of the witnesses `vkeys`, or by default all."""
        policy = cls()
        for verifier in map(Verifier.from_text, vkeys):
            policy._add_witness(Witness(verifier.label, verifier))
        names = [witness.name for witness in policy.witnesses]
        policy._add_group("witnesses", len(names) if quorum is None else quorum, names)
        policy.quorum = "witnesses"
        return policy

    def check_quorum(self, note: bytes) -> dict[str, int]:
        """Return each witness's timestamp in seconds, or raise QuorumNotMetError.

        The log's own signature is not verified: use `open_checkpoint` for that.
        """
        names = {witness.verifier: witness.name for witness in self.witnesses}
        try:
            verified = open_note(note, names).verified
        except UnknownKeyError:
            verified = ()
        timestamps = {
            names[signature.verifier]: signature.time for signature in verified if signature.time is not None
        }
        satisfied = {NO_QUORUM, *timestamps}
        for group in self.groups:
            if len(satisfied.intersection(group.members)) >= group.threshold:
                satisfied.add(group.name)
        if self.quorum not in satisfied:
            missing = ", ".join(name for name in names.values() if name not in timestamps)
            raise QuorumNotMetError(f"too few witnesses cosigned the checkpoint; it lacks {missing}")
        return timestamps

    def _parse_line(self, words: list[str]) -> None:
        match words:
            case ["log", vkey, *url] if len(url) <= 1:
                self.logs.append(self._require_unused_key(Verifier.from_text(vkey)))
            case ["witness", name, vkey, *url] if len(url) <= 1:
                self._add_witness(Witness(name, Verifier.from_text(vkey), *url))
            case ["group", name, threshold, *members]:
                named_threshold = {"all": len(members), "any": 1}.get(threshold)
                self._add_group(
                    name, parse_decimal(threshold) if named_threshold is None else named_threshold, members
                )
            case ["quorum", name]:
                if self.quorum:
                    raise InvalidInputError("there is a quorum line already")
                self.quorum = name if name == NO_QUORUM else self._require_defined_name(name)
            case _:
                raise InvalidInputError(
                    "expected `log VKEY [URL]`, `witness NAME VKEY [URL]`, "
                    "`group NAME all|any|NUMBER MEMBER...` or `quorum NAME|none`"
                )

    def _add_witness(self, witness: Witness) -> None:
        if not witness.verifier.is_witness:
            raise InvalidInputError(f"{witness.verifier.label} is a log's key, not a witness's cosigning key")
        self._require_unused_key(witness.verifier)
        self._require_unused_name(witness.name)
        self.witnesses.append(witness)

    def _add_group(self, name: str, threshold: int, members: Sequence[str]) -> None:
        if not 1 <= threshold <= len(members):
            raise InvalidInputError(
                f"a quorum of {threshold} is not between 1 and the member count, {len(members)}"
            )
        # A witness that is counted twice could meet a quorum alone.
        grouped_members = {member for group in self.groups for member in group.members}
        for member in map(self._require_defined_name, members):
            if member in grouped_members:
                raise InvalidInputError(f"{member!r} is a member of a group already")
            grouped_members.add(member)
        self.groups.append(WitnessGroup(self._require_unused_name(name), threshold, tuple(members)))

    def _get_names(self) -> set[str]:
        return {witness.name for witness in self.witnesses} | {group.name for group in self.groups}

    def _require_defined_name(self, name: str) -> str:
        if name not in self._get_names():
            raise InvalidInputError(f"{name!r} is not a witness or group defined above")
        return name

    def _require_unused_name(self, name: str) -> str:
        if name == NO_QUORUM or name in self._get_names():
            raise InvalidInputError(f"the name {name!r} is already in use")
        return name

    def _require_unused_key(self, verifier: Verifier) -> Verifier:
        # A cosignature does not cover the signer's name, so one key under two names would count twice.
        listed_keys = [witness.verifier for witness in self.witnesses] if verifier.is_witness else self.logs
        if any(listed_key.public_key == verifier.public_key for listed_key in listed_keys):
            raise InvalidInputError(f"the key of {verifier.label} is listed twice")
        return verifier
