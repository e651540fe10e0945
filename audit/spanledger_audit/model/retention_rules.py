"""Which parts may be retired, and when. The writer and the verifier apply the same rules.

Each query takes `at_index`, and considers only the entries before that index. `tag_scope` defines what
belongs to a held or extended run, and verify/rules_v1.py what did so before the log's `rules` entry.
"""

from collections.abc import Iterator

from spanledger_audit.model import controls
from spanledger_audit.model.entries import EntryStore
from spanledger_audit.model.leaves import (
    ALL_PARTS,
    NO_PARTS,
    NS_PER_SECOND,
    RUN_TAG_SLICE,
    TRACE_TAG_SLICE,
    EntryClass,
    EntryParts,
    Leaf,
)
from spanledger_audit.model.log_state import LoggedControl, LogState
from spanledger_audit.model.tag_scope import NEVER, LinkFinder, TagScopes

_EXPIRING_CLASSES = frozenset({EntryClass.EVENT, EntryClass.KEY_EVENT, EntryClass.ACCESS})
_EXTENDED_SCOPE = b""


def iter_marked_tags(
    entries: EntryStore, log_state: LogState, start: int = 0
) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the index, trace tag and run tag of each key event and extension from index `start`."""
    for index, leaf in entries.find_leaves_by_class([EntryClass.KEY_EVENT], start):
        yield index, leaf[TRACE_TAG_SLICE], leaf[RUN_TAG_SLICE]
    for extension in log_state.extensions:
        if extension.index >= start:
            yield extension.index, extension.control.run, extension.control.run


class HoldIndex:
    """Finds the hold that covered an entry at a given index of the log. Call `scan_new_entries` first."""

    def __init__(self, find_links: LinkFinder | None = None) -> None:
        self._scopes = TagScopes(find_links)  # named by the tag of the held run
        # Each hold with the index of its release.
        self._holds: list[tuple[LoggedControl[controls.LegalHold], int]] = []

    def scan_new_entries(self, entries: EntryStore, log_state: LogState, min_at_index: int = 0) -> None:
        """Holds released by `min_at_index` are skipped, so no query may have a lower `at_index`."""
        self._holds = [
            (hold, release_index)
            for index, hold in log_state.holds.items()
            if (release_index := log_state.hold_releases.get(index, NEVER)) > min_at_index
        ]
        run_tags = {hold.control.run for hold, _ in self._holds if hold.control.run}
        self._scan_held_runs(entries, log_state, run_tags)

    def find_covering_hold(self, leaf: Leaf, at_index: int) -> int | None:
        """Return the index of a hold that was active at `at_index` and covered `leaf`, or None."""
        for hold, release_index in self._holds:
            if hold.index < at_index < release_index and self._covers_leaf(hold.control, leaf, at_index):
                return hold.index
        return None

    def _covers_leaf(self, hold: controls.LegalHold, leaf: Leaf, at_index: int) -> bool:
        if hold.run:
            return self._run_covers_leaf(hold.run, leaf, at_index)
        since, until = hold.since or 0, NEVER if hold.until is None else hold.until
        # The leaf has the event's own time truncated to seconds.
        return since <= leaf.received < until or since - NS_PER_SECOND < leaf.event_time < until

    def _scan_held_runs(self, entries: EntryStore, log_state: LogState, run_tags: set[bytes]) -> None:
        for run_tag in run_tags:
            self._scopes.add_root(run_tag, run_tag)
        self._scopes.scan_new_entries(entries, log_state)

    def _run_covers_leaf(self, run_tag: bytes, leaf: Leaf, at_index: int) -> bool:
        return self._scopes.covers_leaf(run_tag, leaf, at_index)


class RetentionSchedule:
    """Finds the parts that had expired at a given index of the log. Call `scan_new_entries` first."""

    def __init__(self, find_links: LinkFinder | None = None) -> None:
        self._scanned_size = 0
        self._policies: list[LoggedControl[controls.RetentionPolicy]] = []
        self._floors: list[tuple[int, int, int]] = []  # each policy's start index, end index and floor
        self._scopes = TagScopes(find_links)

    def scan_new_entries(self, entries: EntryStore, log_state: LogState) -> None:
        self._policies = log_state.policies[::-1]
        end_indexes = [policy.index for policy in log_state.policies[1:]] + [NEVER]
        self._floors = [
            (policy.index, end, policy.control.floor)
            for policy, end in zip(log_state.policies, end_indexes, strict=False)
            if policy.control.floor
        ]
        if any(policy.control.extended for policy in log_state.policies):
            self._scan_extended_runs(entries, log_state)

    def get_expired_parts(self, index: int, leaf: Leaf, at_index: int, now: int) -> EntryParts:
        """Return the parts of entry `index` that had expired by `now`, under the policy at `at_index`."""
        policy = next((policy.control for policy in self._policies if policy.index < at_index), None)
        if policy is None or leaf.entry_class not in _EXPIRING_CLASSES:
            return NO_PARTS
        age = (now - leaf.received) // NS_PER_SECOND
        period = policy.extended if policy.extended and self._is_extended(leaf, at_index) else policy.audit
        if (
            period is not None
            and age >= period
            and all(age >= floor for start, end, floor in self._floors if start < at_index and index < end)
        ):
            return ALL_PARTS
        return EntryParts.VAULT if policy.vault is not None and age >= policy.vault else NO_PARTS

    def _is_extended(self, leaf: Leaf, at_index: int) -> bool:
        return leaf.entry_class == EntryClass.KEY_EVENT or self._is_in_extended_run(leaf, at_index)

    def _is_in_extended_run(self, leaf: Leaf, at_index: int) -> bool:
        return self._scopes.covers_leaf(_EXTENDED_SCOPE, leaf, at_index)

    def _scan_extended_runs(self, entries: EntryStore, log_state: LogState) -> None:
        for index, trace_tag, run_tag in iter_marked_tags(entries, log_state, self._scanned_size):
            self._scopes.add_root(_EXTENDED_SCOPE, trace_tag, index)
            self._scopes.add_root(_EXTENDED_SCOPE, run_tag, index)
        self._scanned_size = entries.size
        self._scopes.scan_new_entries(entries, log_state)
