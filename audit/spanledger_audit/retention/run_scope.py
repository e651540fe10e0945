"""Which traces the erasure of a run covers.

model/run_tags.py gives a run every trace in which a leaf has its tag, even if that leaf is a `run.link` event
that the join ignores. An erasure entry lists its traces, so it can omit those without a change to that rule.
"""

from collections import defaultdict
from collections.abc import Iterable, Set

from spanledger_audit.model.entries import EntryStore
from spanledger_audit.model.leaves import FLAG_DECLARED_RUN, NO_TAG, Leaf, parse_leaf
from spanledger_audit.model.run_tags import TaggedRun, find_run
from spanledger_audit.run_membership import select_trace_runs


def is_run_link(leaf: Leaf) -> bool:
    """Return whether `leaf` is a `run.link` event, whose deduplication key has no timestamp."""
    return leaf.is_event and leaf.run_tag != NO_TAG and not leaf.event_time


def find_other_run_traces(
    entries: EntryStore, run_tag: bytes, trace_tags: Set[bytes], new_leaves: Iterable[Leaf] = ()
) -> set[bytes]:
    """Return those of `trace_tags` in which the join assigns no event to `run_tag`, but names another run.

    `new_leaves` are not in `entries` yet.
    """
    leaves_by_trace: defaultdict[bytes, list[Leaf]] = defaultdict(list)
    for leaf in (*(parse_leaf(data) for _, data in entries.find_leaves_by_tag(set(trace_tags))), *new_leaves):
        if leaf.is_event and leaf.run_tag != NO_TAG and leaf.trace_tag in trace_tags:
            leaves_by_trace[leaf.trace_tag].append(leaf)
    leaves_by_trace.pop(run_tag, None)  # the erasure names the trace itself
    return {tag for tag, leaves in leaves_by_trace.items() if _belongs_to_other_run(run_tag, leaves)}


def _belongs_to_other_run(run_tag: bytes, leaves: list[Leaf]) -> bool:
    """`leaves` are the events of one trace that have a run tag."""
    if all(leaf.run_tag != run_tag for leaf in leaves):
        # A peer's log or ClickHouse ties the trace to `run_tag`, and that id may outrank a session id.
        return any(leaf.flags & FLAG_DECLARED_RUN for leaf in leaves)
    if event_run_tags := {leaf.run_tag for leaf in leaves if not is_run_link(leaf)}:
        return run_tag not in event_run_tags
    run_names = ((leaf.run_tag.hex(), bool(leaf.flags & FLAG_DECLARED_RUN)) for leaf in leaves)
    return select_trace_runs(run_names) != {run_tag.hex()}


def find_erasable_run(
    entries: EntryStore,
    run_tag: bytes,
    candidate_traces: Set[bytes],
    erased_traces: Set[bytes],
    *,
    declared: bool = False,
) -> tuple[TaggedRun, dict[int, Leaf]]:
    """Like `find_run`, but without the traces of other runs. `erased_traces` are included regardless."""
    tagged_run, leaves = find_run(entries, run_tag, {*candidate_traces, *erased_traces}, declared=declared)
    other_traces = find_other_run_traces(entries, run_tag, tagged_run.traces - erased_traces)
    run = TaggedRun(run_tag, declared, tagged_run.traces - other_traces)
    for leaf in leaves.values():
        if leaf.trace_tag not in other_traces:
            run.update_from_leaf(leaf)
    return run, {index: leaf for index, leaf in leaves.items() if run.includes_leaf(leaf)}
