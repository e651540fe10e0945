"""Which entries belong to a run, determined from their leaves alone.

This is spanledger_audit.run_membership as far as blinded tags can express it. The log format fixes it, since
a verifier must apply it to entries whose bodies are gone.
"""

from collections.abc import Iterable

from msgspec import Struct

from spanledger_audit.model.entries import EntryStore
from spanledger_audit.model.leaves import FLAG_DECLARED_RUN, NO_TAG, Leaf, parse_leaf


class TaggedRun(Struct):
    """A run as holds and erasures identify it. Unlike a joined run, it needs no event bodies."""

    tag: bytes  # of a run, session or trace id
    declared: bool = False
    traces: set[bytes] = set()  # the tags of the traces in which some event has this run's id

    def includes_leaf(self, leaf: Leaf) -> bool:
        if self.tag in (leaf.run_tag, leaf.trace_tag):
            return True
        # Within its traces, a declared run includes events with only a session id, but never another run's.
        has_other_run = leaf.run_tag != NO_TAG and (bool(leaf.flags & FLAG_DECLARED_RUN) or not self.declared)
        return leaf.trace_tag in self.traces and not has_other_run

    def update_from_leaf(self, leaf: Leaf) -> None:
        if leaf.run_tag == self.tag:
            self.declared |= bool(leaf.flags & FLAG_DECLARED_RUN)
            if leaf.trace_tag != NO_TAG:
                self.traces.add(leaf.trace_tag)


def find_run(
    entries: EntryStore, tag: bytes, traces: Iterable[bytes] = (), *, declared: bool = False
) -> tuple[TaggedRun, dict[int, Leaf]]:
    """Return the run with `tag`, and its leaves in index order. `traces` are already known to be its own."""
    run = TaggedRun(tag, declared, set(traces))
    for _, leaf_bytes in entries.find_leaves_by_tag({tag}):
        run.update_from_leaf(parse_leaf(leaf_bytes))
    leaves = (
        (index, parse_leaf(leaf_bytes))
        for index, leaf_bytes in entries.find_leaves_by_tag({tag, *run.traces})
    )
    return run, {index: leaf for index, leaf in leaves if run.includes_leaf(leaf)}
