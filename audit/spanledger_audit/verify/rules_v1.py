"""Version 1 of the retention rules, which applies to the retirements before a log's `rules` entry.

It protects only a run and its own traces. Do not change it: existing logs were written under it.
"""

from collections.abc import Iterator, Set
from typing import override

from spanledger_audit.model.entries import EntryStore
from spanledger_audit.model.leaves import NO_TAG, RUN_TAG_SLICE, TRACE_TAG_SLICE, Leaf
from spanledger_audit.model.log_state import LogState
from spanledger_audit.model.retention_rules import HoldIndex, RetentionSchedule, iter_marked_tags
from spanledger_audit.model.tag_scope import NEVER, IncrementalTagSearch


def _iter_tag_pairs(entries: EntryStore, tags: Set[bytes]) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the index, trace tag and run tag of each leaf that matches `tags` and has both tags."""
    for index, leaf in IncrementalTagSearch().find_new_leaves(entries, tags):
        if NO_TAG not in (leaf[TRACE_TAG_SLICE], leaf[RUN_TAG_SLICE]):
            yield index, leaf[TRACE_TAG_SLICE], leaf[RUN_TAG_SLICE]


def _record_first_index(first_indexes: dict[bytes, int], tag: bytes, index: int) -> None:
    if tag != NO_TAG and index < first_indexes.get(tag, NEVER):
        first_indexes[tag] = index


class HoldIndexV1(HoldIndex):
    """A hold on a run covers the leaves with its tag, and the traces that a leaf ties to it."""

    def __init__(self) -> None:
        super().__init__()
        # held run tag -> trace tag -> index of the first entry that links the two
        self._held_traces: dict[bytes, dict[bytes, int]] = {}

    @override
    def _scan_held_runs(self, entries: EntryStore, log_state: LogState, run_tags: set[bytes]) -> None:
        self._held_traces = {run_tag: {} for run_tag in run_tags}
        for index, trace_tag, run_tag in _iter_tag_pairs(entries, run_tags):
            if run_tag in run_tags:
                _record_first_index(self._held_traces[run_tag], trace_tag, index)

    @override
    def _run_covers_leaf(self, run_tag: bytes, leaf: Leaf, at_index: int) -> bool:
        return (
            run_tag in (leaf.run_tag, leaf.trace_tag)
            or self._held_traces[run_tag].get(leaf.trace_tag, NEVER) < at_index
        )


class RetentionScheduleV1(RetentionSchedule):
    """The run of a marked trace is extended, and so is each trace of an extended run."""

    def __init__(self) -> None:
        super().__init__()
        # The index from which each tag has the extended period.
        self._extended_runs: dict[bytes, int] = {}
        self._extended_traces: dict[bytes, int] = {}

    @override
    def _scan_extended_runs(self, entries: EntryStore, log_state: LogState) -> None:
        marked_tags: dict[bytes, int] = {}
        for index, trace_tag, run_tag in iter_marked_tags(entries, log_state):
            _record_first_index(marked_tags, trace_tag, index)
            _record_first_index(self._extended_traces, trace_tag, index)
            _record_first_index(self._extended_runs, run_tag, index)
        for index, trace_tag, run_tag in _iter_tag_pairs(entries, set(marked_tags)):
            _record_first_index(self._extended_runs, run_tag, max(index, marked_tags.get(trace_tag, NEVER)))
        for index, trace_tag, run_tag in _iter_tag_pairs(entries, set(self._extended_runs)):
            _record_first_index(
                self._extended_traces, trace_tag, max(index, self._extended_runs.get(run_tag, NEVER))
            )

    @override
    def _is_in_extended_run(self, leaf: Leaf, at_index: int) -> bool:
        return (
            self._extended_runs.get(leaf.run_tag, NEVER) < at_index
            or self._extended_traces.get(leaf.trace_tag, NEVER) < at_index
        )
