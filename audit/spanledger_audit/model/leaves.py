"""The bytes of an entry: a permanent leaf, and the erasable parts that it commits to.

docs/audit-format.md specifies them.
"""

from collections.abc import Callable
from enum import IntEnum, IntFlag
from functools import cache
from hashlib import sha256
from struct import Struct as Layout
from typing import NamedTuple

import msgspec
from msgspec import Struct

from spanledger_common.errors import CorruptDataError, InconclusiveError

LEAF_VERSION = 1
NS_PER_SECOND = 10**9
DEDUP_KEY_BYTES = 20
SALT_BYTES = 16
MAX_LEAF_BYTES = 65_535  # the entry size limit of a C2SP entry bundle
NO_DEDUP_KEY = bytes(DEDUP_KEY_BYTES)
NO_TAG = bytes(16)
LABEL_RECORD_KIND = "failure.label"  # the one kind of record whose body a person's erasure may delete

_LAYOUT = Layout(">BQ20sBB16s16s32s32s")
LEAF_FIXED_BYTES = _LAYOUT.size

# Field positions, for hot loops that cannot afford to parse a whole leaf.
RECEIVED_SLICE = slice(1, 9)
DEDUP_KEY_SLICE = slice(9, 29)
CLASS_OFFSET = 29
FLAGS_OFFSET = 30
CLASS_AND_FLAGS_SLICE = slice(29, 31)
TRACE_TAG_SLICE = slice(31, 47)
RUN_TAG_SLICE = slice(47, 63)
COMMITMENTS_SLICE = slice(63, 127)
DECISION_TAG_SLICE = slice(127, 143)  # present only if one of DECISION_TAG_FLAGS is set

# Flags
FLAG_DECLARED_RUN = 1  # the run tag is of a declared run id, not of a session id
FLAG_CITABLE = 2  # a decision that other runs may cite; the leaf has the tag of its id
# An effect or commit that cites a decision. The tag shows, without any secret, whether that was retired.
FLAG_CITES = 4
DECISION_TAG_FLAGS = FLAG_CITABLE | FLAG_CITES


class EntryClass(IntEnum):
    EVENT = 1
    KEY_EVENT = 2  # shows that its run failed, was denied or was taken over, which extends its retention
    CONTROL = 3
    ACCESS = 4
    RECORD = 5  # any other signed record, such as an eval result


EVENT_CLASSES = frozenset({EntryClass.EVENT, EntryClass.KEY_EVENT})
KNOWN_CLASSES_AND_FLAGS = frozenset(
    bytes([entry_class, run_flag | decision_flag])
    for entry_class in EntryClass
    for run_flag in (0, FLAG_DECLARED_RUN)
    for decision_flag in ((0, FLAG_CITABLE, FLAG_CITES) if entry_class in EVENT_CLASSES else (0,))
)


class EntryParts(IntFlag):
    FACTS = 1  # for a control or access entry, its note
    IDENTITIES = 2
    VAULT = 4


NO_PARTS = EntryParts(0)
BODY_PARTS = EntryParts.FACTS | EntryParts.IDENTITIES
ALL_PARTS = BODY_PARTS | EntryParts.VAULT


class CorruptEntryError(CorruptDataError):
    """Corruption that is attributable to the entry at `index`."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"entry {index} {problem}")
        self.index = index


class Leaf(NamedTuple):
    version: int
    received: int
    dedup_key: bytes
    entry_class: int
    flags: int
    trace_tag: bytes
    run_tag: bytes
    facts_commitment: bytes
    identities_commitment: bytes
    extra: bytes  # an event's vault commitment, a control entry's JSON, or any other entry's kind
    citable_tag: bytes = NO_TAG  # the decision tag, if FLAG_CITABLE is set

    @property
    def is_event(self) -> bool:
        return self.entry_class in EVENT_CLASSES

    @property
    def category(self) -> str:
        return EntryClass(self.entry_class).name.lower()

    @property
    def parts(self) -> EntryParts:
        """The parts that the leaf commits to."""
        return ALL_PARTS if self.extra and self.is_event else BODY_PARTS

    @property
    def event_time(self) -> int:
        """An event's time by its emitter's clock, truncated to seconds. For other entries, `received`."""
        return int.from_bytes(self.dedup_key[:4]) * NS_PER_SECOND if self.is_event else self.received


type EntryRow = tuple[int, bytes, bytes | None, bytes | None]  # index, leaf, facts and identities


class EncodedEntry(Struct, array_like=True, gc=False):
    """An entry that lacks only its index, received time and dedup key."""

    leaf_suffix: bytes  # the leaf from CLASS_OFFSET onward
    facts: bytes
    identities: bytes
    vault: bytes | None = None


class _Part[T](Struct, array_like=True, gc=False):
    salt: str
    body: T


def encode_leaf_prefix(received: int) -> bytes:
    """Return the bytes before the dedup key: the version and the `received` time."""
    return bytes([LEAF_VERSION]) + received.to_bytes(8)


def is_known_event(leaf: bytes) -> bool:
    """Return whether `leaf` is an agent's event in the layout that this release supports."""
    return len(leaf) >= LEAF_FIXED_BYTES and leaf[0] == LEAF_VERSION and leaf[CLASS_OFFSET] in EVENT_CLASSES


def get_leaf_extra(leaf: bytes) -> bytes:
    return leaf[DECISION_TAG_SLICE.stop if leaf[FLAGS_OFFSET] & DECISION_TAG_FLAGS else LEAF_FIXED_BYTES :]


def parse_leaf(data: bytes) -> Leaf:
    """Parse a leaf. Raises InconclusiveError for an unknown version, class or flag."""
    # Not `check_format_version`: no other version, lower or higher, may be read with this layout.
    if data and data[0] != LEAF_VERSION:
        raise InconclusiveError(f"leaf version {data[0]} is not supported by this release")
    if len(data) < LEAF_FIXED_BYTES:
        raise CorruptDataError(f"a leaf is truncated: {len(data)} of at least {LEAF_FIXED_BYTES} bytes")
    if data[CLASS_AND_FLAGS_SLICE] not in KNOWN_CLASSES_AND_FLAGS:
        raise InconclusiveError("a leaf has a class or flag that this release does not support")
    citable_tag = data[DECISION_TAG_SLICE] if data[FLAGS_OFFSET] & FLAG_CITABLE else NO_TAG
    return Leaf._make((*_LAYOUT.unpack_from(data), get_leaf_extra(data), citable_tag))


def compute_commitment(part: bytes) -> bytes:
    return sha256(part).digest()


@cache
def get_part_decoder[T](body_type: type[T]) -> Callable[[bytes], _Part[T]]:
    """Return a decoder for hot loops. Unlike `decode_part`, it raises ValueError or TypeError."""
    return msgspec.json.Decoder(_Part[body_type]).decode  # type: ignore[valid-type]


def make_decode_error(error: Exception) -> CorruptDataError:
    return CorruptDataError(f"a stored record cannot be read ({error}); run `audit verify`")


def decode_part[T](part: bytes | None, body_type: type[T]) -> T | None:
    try:
        return None if part is None else get_part_decoder(body_type)(part).body  # type: ignore[arg-type]
    except (ValueError, TypeError) as error:
        raise make_decode_error(error) from error
