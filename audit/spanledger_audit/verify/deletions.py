"""Checks each retirement against the rules at its index, and each absent part against the retirements."""

from collections.abc import Iterator

from spanledger_audit.model.controls import PersonErasure, Retirement
from spanledger_audit.model.entries import VerifiableStore
from spanledger_audit.model.leaves import (
    LABEL_RECORD_KIND,
    CorruptEntryError,
    EntryClass,
    EntryParts,
    Leaf,
    parse_leaf,
)
from spanledger_audit.model.log_state import (
    LoggedControl,
    LogState,
    RetiredRange,
    get_retired_parts,
    group_retirements_by_tile,
)
from spanledger_audit.model.retention_rules import HoldIndex, RetentionSchedule
from spanledger_audit.tlog import TILE_WIDTH
from spanledger_audit.verify.rules_v1 import HoldIndexV1, RetentionScheduleV1
from spanledger_audit.verify.verdict import Verdict

_FACTS, _IDENTITIES, _VAULT = map(int, EntryParts)


class DeletionVerifier:
    def __init__(self, entries: VerifiableStore, log_state: LogState, verdict: Verdict) -> None:
        self._entries, self._log_state, self._verdict = entries, log_state, verdict
        self._rules = HoldIndex(), RetentionSchedule()
        self._rules_v1: tuple[HoldIndex, RetentionSchedule] = HoldIndexV1(), RetentionScheduleV1()
        self._unpurged_count = 0

    def verify_deletions(self, incomplete_tiles: set[int]) -> None:
        """Count the intact, retired and missing entries in the verdict, and raise for the first missing one.

        `incomplete_tiles` are the indexes of the tiles in which some part is absent.
        """
        log_state, verdict = self._log_state, self._verdict
        for rules in (self._rules_v1, self._rules):
            retirements = [entry for entry in log_state.retirements if self._get_rules(entry.index) is rules]
            holds, schedule = rules
            if retirements:
                holds.scan_new_entries(self._entries, log_state, retirements[0].index)
            if any(retirement.control.under not in log_state.erasures for retirement in retirements):
                schedule.scan_new_entries(self._entries, log_state)
        retired_by_tile = group_retirements_by_tile(log_state.retirements)
        first_error = None
        for tile_index in sorted(incomplete_tiles | retired_by_tile.keys()):
            for error in self._check_tile_deletions(tile_index, retired_by_tile.get(tile_index, [])):
                verdict.missing += 1
                first_error = first_error or error
        verdict.intact = verdict.size - verdict.retired - verdict.missing
        if self._unpurged_count:
            verdict.unchecked.append(f"deletion: {self._unpurged_count} entries are retired but still stored")
        if first_error:
            raise first_error

    def _get_rules(self, retirement_index: int) -> tuple[HoldIndex, RetentionSchedule]:
        upgrade_index = self._log_state.rules_upgrade_index
        return self._rules_v1 if upgrade_index is None or retirement_index < upgrade_index else self._rules

    def _check_tile_deletions(
        self, tile_index: int, retired_ranges: list[RetiredRange]
    ) -> Iterator[CorruptEntryError]:
        start, stop = tile_index * TILE_WIDTH, min((tile_index + 1) * TILE_WIDTH, self._entries.size)
        rows, vault = self._entries.read_rows(start, stop), self._entries.read_vault_parts(start, stop)
        leaves = {row[0]: parse_leaf(row[1]) for row in rows}
        violations = {
            index: f"was retired by entry {retirement.index} {violation}"
            for retirement, indexes in retired_ranges
            for index in indexes
            if (violation := self._find_violation(retirement, index, leaves[index]))
        }
        retired_parts = get_retired_parts(retired_ranges)
        for index, _, facts, identities in rows:
            committed_parts = int(leaves[index].parts) & (~_VAULT if vault is None else ~0)
            present_parts = _FACTS * (facts is not None) + _IDENTITIES * (identities is not None)
            present_parts += _VAULT * (vault is not None and index in vault)
            absent_parts, allowed_parts = committed_parts & ~present_parts, retired_parts.get(index, 0)
            missing_parts = absent_parts & ~allowed_parts
            self._unpurged_count += bool(present_parts & allowed_parts)
            if index in violations:
                yield CorruptEntryError(index, violations[index])
            elif missing_parts and not (missing_parts == _VAULT and self._was_lost_in_restore(index)):
                names = " and ".join(str(part.name).lower() for part in EntryParts(missing_parts))
                yield CorruptEntryError(index, f"lacks its {names}, and no retirement covers that")
            else:
                self._verdict.retired += bool(absent_parts)

    def _find_violation(
        self, logged_retirement: LoggedControl[Retirement], index: int, leaf: Leaf
    ) -> str | None:
        """Return why the retirement was not allowed to cover entry `index`, or None if it was."""
        retirement = logged_retirement.control
        holds, schedule = self._get_rules(logged_retirement.index)
        if (hold := holds.find_covering_hold(leaf, logged_retirement.index)) is not None:
            return f"while entry {hold} held it"
        erasure = self._log_state.erasures.get(retirement.under)
        if erasure is None:
            expired_parts = schedule.get_expired_parts(index, leaf, logged_retirement.index, retirement.as_of)
            return "before the policy allowed it" if retirement.parts & ~int(expired_parts) else None
        if leaf.entry_class in (EntryClass.CONTROL, EntryClass.ACCESS):
            # Their notes are free text, which can name any run or person.
            removes_author = retirement.parts & _IDENTITIES and not isinstance(erasure, PersonErasure)
            return "with its author, which erasing a run must keep" if removes_author else None
        if isinstance(erasure, PersonErasure):
            if leaf.entry_class == EntryClass.RECORD and leaf.extra == LABEL_RECORD_KIND.encode():
                return None  # its note is free text too
            return "with its facts, which erasing a person must keep" if retirement.parts & _FACTS else None
        erased_run = self._log_state.find_erased_run(erasure.run)
        return (
            None
            if erased_run and erased_run.run.includes_leaf(leaf)
            else "although it is not part of the erased run"
        )

    def _was_lost_in_restore(self, index: int) -> bool:
        """Return whether entry `index` was restored from an export, which has no vault content."""
        return any(
            restoration.backup_size <= index < restoration_index
            for restoration_index, restoration in self._log_state.get_restorations()
        )
