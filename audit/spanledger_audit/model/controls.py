"""The permanent part of each kind of control entry. It contains only keys, tags, indexes, times and codes."""

from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta, Struct

from spanledger_audit.model.encoding import encode_entry
from spanledger_audit.model.leaves import NO_TAG, EncodedEntry, EntryClass
from spanledger_common.errors import InconclusiveError, InvalidInputError

SECONDS_PER_DAY = 86_400
MAX_ITEMS_PER_ENTRY = 1_500  # the most tags or ranges in one entry, so that it fits in a leaf
RULES_VERSION: Final = 2  # of the rules for retirements

Index = Annotated[int, Meta(ge=0)]
Seconds = Annotated[int, Meta(ge=0)]
Tag = Annotated[bytes, Meta(min_length=16, max_length=16)]
OriginalEntryId = tuple[int, int]  # the received time and index of an entry in its original log


class _Control(Struct, frozen=True, tag_field="kind", omit_defaults=True, forbid_unknown_fields=True):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Genesis(_Control, frozen=True, tag="genesis"):
    """Entry 0 of every log."""

    key: str  # the verifier key, whose name is the origin
    secrets: str  # the fingerprint of the tenant's secrets


class KeyChange(_Control, frozen=True, tag="key_change"):
    key: str
    endorsement: str  # a note, signed by the old key, that names the new key


class Restoration(_Control, frozen=True, tag="restoration"):
    """The log was rebuilt from a backup, and continues under a new key and origin."""

    key: str
    predecessor: str  # the old origin's checkpoint of all entries before this one
    backup_size: Index  # later entries came from an export, which has no vault content
    waived: bool  # the operator chose to restore without an export


class PeerKeys(_Control, frozen=True, tag="siblings"):
    keys: tuple[str, ...]  # the verifier keys of the tenant's other logs


class RetentionPolicy(_Control, frozen=True, tag="policy"):
    """Retention periods, in seconds from the received time. A period of None means forever."""

    audit: Seconds | None = None
    extended: Seconds | None = None  # for failed, denied and taken-over runs; defaults to `audit`
    vault: Seconds | None = None  # content is also deleted with its event
    spans: Seconds | None = None  # `spans` and `summaries` are applied in ClickHouse
    summaries: Seconds | None = None
    # The minimum period for bodies stored before or under this policy. No later policy can shorten it.
    floor: Seconds = 0
    copy_of: OriginalEntryId | None = None

    def __post_init__(self) -> None:
        if self.audit is not None and self.audit < self.floor:
            raise InvalidInputError("the retention period for audit records is shorter than the floor")
        if self.extended is not None and (self.audit is None or self.extended < self.audit):
            raise InvalidInputError("the period for failed runs is shorter than that for other audit records")


class RetentionExtension(_Control, frozen=True, tag="extension"):
    """Gives a run the extended period, if none of its own events does."""

    run: Tag
    cause: Literal["failure", "denial", "takeover", "finding", "sibling"]


class LegalHold(_Control, frozen=True, tag="hold"):
    """A hold on a run, on a time range in nanoseconds, or with neither on the whole tenant."""

    run: Tag | None = None
    since: int | None = None
    until: int | None = None
    copy_of: OriginalEntryId | None = None


class HoldRelease(_Control, frozen=True, tag="release"):
    hold: Index


class RulesUpgrade(_Control, frozen=True, tag="rules"):
    """Later retirements are validated under `version` of the rules. Earlier ones are under version 1."""

    version: Literal[2]


class TagLinks(_Control, frozen=True, tag="links"):
    """A hold or an extended period that applies to the first tag of a pair also applies to the second."""

    links: tuple[tuple[Tag, Tag], ...]


class RunErasure(_Control, frozen=True, tag="run_erasure"):
    run: Tag
    declared: bool
    traces: tuple[Tag, ...]
    partial: bool  # a hold kept part of the run


class PersonErasure(_Control, frozen=True, tag="person_erasure"):
    person: Tag


class Retirement(_Control, frozen=True, tag="retirement"):
    """Allows the deletion of `parts`, an EntryParts mask, from the entries in `ranges`."""

    under: Index  # the index of the policy or erasure that allows it
    parts: Annotated[int, Meta(ge=1, le=7)]
    ranges: tuple[tuple[Index, Index], ...]  # half-open
    as_of: int  # the writer's clock, in nanoseconds

    def covers_index(self, index: int) -> bool:
        return any(start <= index < stop for start, stop in self.ranges)


class ClockConfirmation(_Control, frozen=True, tag="clock_confirmation"):
    """An operator confirmed that the clock is correct after a jump from `previous` to `now`."""

    previous: int
    now: int


Control = (
    Genesis
    | KeyChange
    | Restoration
    | PeerKeys
    | RetentionPolicy
    | RetentionExtension
    | LegalHold
    | HoldRelease
    | RulesUpgrade
    | TagLinks
    | RunErasure
    | PersonErasure
    | Retirement
    | ClockConfirmation
)

_decoder: msgspec.json.Decoder[Control] = msgspec.json.Decoder(Control)


def parse_control(data: bytes) -> Control:
    """Decode a control entry. Raises InconclusiveError on failure, as a newer release may have written it."""
    try:
        return _decoder.decode(data)
    except (ValueError, RecursionError, InvalidInputError) as error:
        raise InconclusiveError(
            f"a control entry has a kind or field that this release does not support: {error}"
        ) from None


def encode_control(
    control: Control, by: str = "", reason: str = "", run: str = "", tag: bytes = NO_TAG
) -> EncodedEntry:
    """Encode `control` as an entry.

    `by`, `reason` and `run` are stored in its erasable parts. Erasing the run with `tag` erases the note.
    """
    permanent = msgspec.json.encode(control)
    try:
        _decoder.decode(permanent)  # an undecodable entry would make every later verdict inconclusive
    except ValueError as error:
        raise InvalidInputError(f"the {control.kind} is not valid: {error}") from None
    note = {name: text for name, text in (("reason", reason), ("run", run)) if text}
    return encode_entry(EntryClass.CONTROL, permanent, note, by, tag)
