"""The state that results from a log's control entries. The writer and the verifier both replay them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from spanledger_audit.model import controls
from spanledger_audit.model.controls import Control, parse_control
from spanledger_audit.model.entries import EntryStore, split_range
from spanledger_audit.model.leaves import CorruptEntryError, EntryClass, EntryParts, EntryRow, parse_leaf
from spanledger_audit.model.run_tags import TaggedRun
from spanledger_audit.tlog import TILE_WIDTH

KeyEntry = controls.Genesis | controls.KeyChange | controls.Restoration


class LoggedControl[C](Struct, frozen=True):
    """A control entry with its index and received time."""

    index: int
    received: int
    control: C


class ErasedRun(Struct):
    run: TaggedRun
    erasure_index: int  # of its latest erasure
    partial: bool
    received: int  # of its first erasure


type RetiredRange = tuple[LoggedControl[controls.Retirement], range]


def group_retirements_by_tile(
    retirements: Iterable[LoggedControl[controls.Retirement]],
) -> dict[int, list[RetiredRange]]:
    """Map each tile index to the retirements that overlap the tile, each with its range there."""
    ranges_by_tile = defaultdict(list)
    for retirement in retirements:
        for start, stop in retirement.control.ranges:
            for first, end in split_range(start, stop):
                ranges_by_tile[first // TILE_WIDTH].append((retirement, range(first, end)))
    return dict(ranges_by_tile)


def get_retired_parts(retired_ranges: Iterable[RetiredRange]) -> dict[int, int]:
    """Map each entry index in `retired_ranges` to the EntryParts mask that is retired."""
    parts: dict[int, int] = {}
    for retirement, indexes in retired_ranges:
        for index in indexes:
            parts[index] = parts.get(index, 0) | retirement.control.parts
    return parts


def strip_retired_parts(rows: Iterable[EntryRow], retired_ranges: Iterable[RetiredRange]) -> list[EntryRow]:
    """Replace retired parts with None. A retirement applies from its commit, before the purge has ended."""
    if not (retired_parts := get_retired_parts(retired_ranges)):
        return list(rows)
    return [
        (
            index,
            leaf,
            None if retired_mask & EntryParts.FACTS else facts,
            None if retired_mask & EntryParts.IDENTITIES else identities,
        )
        if (retired_mask := retired_parts.get(index))
        else (index, leaf, facts, identities)
        for index, leaf, facts, identities in rows
    ]


class LogState:
    """The keys, policies, holds, erasures and retirements of a log."""

    def __init__(self) -> None:
        self.key_entries: list[LoggedControl[KeyEntry]] = []
        self.peer_keys: tuple[str, ...] = ()
        self.policies: list[LoggedControl[controls.RetentionPolicy]] = []
        self.extensions: list[LoggedControl[controls.RetentionExtension]] = []
        self.holds: dict[int, LoggedControl[controls.LegalHold]] = {}
        self.hold_releases: dict[int, int] = {}  # hold index -> release index
        self.rules_upgrade_index: int | None = None
        self.links: list[LoggedControl[controls.TagLinks]] = []
        self.erasures: dict[int, controls.RunErasure | controls.PersonErasure] = {}
        self.erased_runs: dict[bytes, list[ErasedRun]] = {}  # keyed by the run's tag and by each trace's tag
        self.erased_people: dict[bytes, LoggedControl[controls.PersonErasure]] = {}
        self.retirements: list[LoggedControl[controls.Retirement]] = []

    @classmethod
    def from_entries(cls, entries: EntryStore) -> Self:
        log_state = cls()
        for index, leaf_bytes in entries.find_leaves_by_class([EntryClass.CONTROL]):
            log_state.apply_control(index, leaf_bytes)
        if not log_state.key_entries:
            raise CorruptEntryError(0, "is not a genesis entry")
        return log_state

    def get_active_holds(self) -> list[LoggedControl[controls.LegalHold]]:
        return [hold for index, hold in self.holds.items() if index not in self.hold_releases]

    def get_restorations(self) -> list[tuple[int, controls.Restoration]]:
        return [
            (key.index, key.control)
            for key in self.key_entries
            if isinstance(key.control, controls.Restoration)
        ]

    def get_retirements_since(self, index: int) -> list[LoggedControl[controls.Retirement]]:
        return [retirement for retirement in self.retirements if retirement.index >= index]

    def find_erased_run(self, tag: bytes) -> ErasedRun | None:
        return next(
            (erased_run for erased_run in self.erased_runs.get(tag, ()) if erased_run.run.tag == tag), None
        )

    def apply_control(self, index: int, leaf_bytes: bytes) -> None:
        """Apply the control entry at `index`. Raises CorruptEntryError if it is invalid in this state."""
        leaf = parse_leaf(leaf_bytes)
        control = parse_control(leaf.extra)
        self._check_control(index, leaf.received, control)
        match control:
            case controls.Genesis() | controls.KeyChange() | controls.Restoration():
                self.key_entries.append(LoggedControl(index, leaf.received, control))
            case controls.PeerKeys():
                self.peer_keys = control.keys
            case controls.RetentionPolicy():
                self.policies.append(LoggedControl(index, leaf.received, control))
            case controls.RetentionExtension():
                self.extensions.append(LoggedControl(index, leaf.received, control))
            case controls.LegalHold():
                self.holds[index] = LoggedControl(index, leaf.received, control)
            case controls.HoldRelease():
                self.hold_releases[control.hold] = index
            case controls.RulesUpgrade():
                self.rules_upgrade_index = self.rules_upgrade_index or index
            case controls.TagLinks():
                self.links.append(LoggedControl(index, leaf.received, control))
            case controls.RunErasure():
                self._apply_run_erasure(index, leaf.received, control)
            case controls.PersonErasure():
                self.erasures[index] = control
                self.erased_people[control.person] = LoggedControl(index, leaf.received, control)
            case controls.Retirement():
                self.retirements.append(LoggedControl(index, leaf.received, control))

    def _apply_run_erasure(self, index: int, received: int, erasure: controls.RunErasure) -> None:
        self.erasures[index] = erasure
        erased_run = self.find_erased_run(erasure.run) or ErasedRun(
            TaggedRun(erasure.run), index, erasure.partial, received
        )
        erased_run.erasure_index, erased_run.partial = index, erasure.partial
        erased_run.run.declared |= erasure.declared
        erased_run.run.traces.update(erasure.traces)
        for tag in (erasure.run, *erasure.traces):
            erased_runs = self.erased_runs.setdefault(tag, [])
            if erased_run not in erased_runs:
                erased_runs.append(erased_run)

    def _check_control(self, index: int, received: int, control: Control) -> None:
        if isinstance(control, controls.Genesis) != (index == 0):
            raise CorruptEntryError(index, "is misplaced: entry 0, and no other, must be a genesis entry")
        if isinstance(control, controls.HoldRelease) and (
            control.hold not in self.holds or control.hold in self.hold_releases
        ):
            raise CorruptEntryError(index, f"releases entry {control.hold}, which is not an active hold")
        if isinstance(control, controls.Retirement):
            if not all(start < stop <= index for start, stop in control.ranges):
                raise CorruptEntryError(index, "retires entries that do not precede it")
            if control.as_of > received:
                raise CorruptEntryError(index, "is a retirement dated after it was received")
            if control.under not in (policy.index for policy in self.policies[-1:]) and (
                control.under not in self.erasures
            ):
                raise CorruptEntryError(
                    index,
                    f"retires under entry {control.under}, which is not an erasure or the current policy",
                )
