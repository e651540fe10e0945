"""The entries that a hold or an extended period on a run protects: all that `run show` reads for it.

This is the lookup in evidence/lookup.py, applied to leaves. Starting from a root tag, a scope contains:

- both tags of every leaf whose trace or run tag it contains
- the decision tag of each such leaf, which matches citable decisions in any run
- the target of every logged link whose source it contains. Links record delegations, which no leaf shows.
"""

from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Set
from heapq import heappop, heappush
from itertools import chain

from spanledger_audit.model.entries import EntryStore, IndexedLeaf
from spanledger_audit.model.leaves import (
    DECISION_TAG_FLAGS,
    DECISION_TAG_SLICE,
    FLAGS_OFFSET,
    NO_TAG,
    RUN_TAG_SLICE,
    TRACE_TAG_SLICE,
    Leaf,
)
from spanledger_audit.model.log_state import LogState

NEVER = 1 << 64  # greater than any index or time

type TagLink = tuple[bytes, bytes]  # source and target
# Returns the links that the facts of the entries at the given ascending indexes imply.
type LinkFinder = Callable[[EntryStore, list[int]], Iterable[TagLink]]

_EMPTY: Mapping[bytes, int] = {}


class IncrementalTagSearch:
    """Finds the entries with any of a growing set of tags in a growing log, without repeating work."""

    def __init__(self) -> None:
        self._tags: Set[bytes] = frozenset()
        self._scanned_size = 0

    def find_new_leaves(self, entries: EntryStore, tags: Set[bytes]) -> Iterator[IndexedLeaf]:
        """Yield the leaves that were appended, or whose tag was added to `tags`, since the last call."""
        searches = []
        if self._tags and self._scanned_size < entries.size:
            searches.append(entries.find_leaves_by_tag(self._tags, self._scanned_size))
        if new_tags := tags - self._tags:
            searches.append(entries.find_leaves_by_tag(new_tags))
        self._tags, self._scanned_size = frozenset(tags), entries.size
        return chain.from_iterable(searches)


class TagScopes:
    """Any number of named scopes in one growing log, each tag with the index from which it is in scope.

    The writer passes `find_links`, so that a delegation counts before its link is logged.
    """

    def __init__(self, find_links: LinkFinder | None = None) -> None:
        self._find_links = find_links
        self._search = IncrementalTagSearch()
        self._applied_link_count = 0
        self._start_indexes: dict[bytes, dict[bytes, int]] = {}  # tag -> scope name -> first index in scope
        self._edges: dict[bytes, dict[bytes, int]] = {}  # source -> target -> index of the first evidence
        self._decision_tags: set[bytes] = set()  # they have no outgoing edges, so they need no search

    @property
    def tags(self) -> KeysView[bytes]:
        """The tags that are in any scope."""
        return self._start_indexes.keys()

    def add_root(self, scope_name: bytes, tag: bytes, index: int = 0) -> None:
        """Add `tag` and all that is reachable from it to a scope, from entry `index` on."""
        pending = [(index, tag)] if tag != NO_TAG else []
        while pending:
            index, tag = heappop(pending)
            start_indexes = self._start_indexes.setdefault(tag, {})
            if index < start_indexes.get(scope_name, NEVER):
                start_indexes[scope_name] = index
                for target, edge_index in self._edges.get(tag, _EMPTY).items():
                    heappush(pending, (max(index, edge_index), target))

    def scan_new_entries(self, entries: EntryStore, log_state: LogState) -> None:
        """Extend every scope until no entry adds a tag. Call this after `add_root`."""
        for logged_links in log_state.links[self._applied_link_count :]:
            for source, target in logged_links.control.links:
                self._add_edge(source, target, logged_links.index)
        self._applied_link_count = len(log_state.links)
        while indexes := self._scan_new_leaves(entries):
            if self._find_links:
                for source, target in self._find_links(entries, sorted(indexes)):
                    self._add_edge(source, target, 0)

    def covers_leaf(self, scope_name: bytes, leaf: Leaf, at_index: int) -> bool:
        """Return whether the entries before `at_index` put `leaf` in the scope."""
        return any(
            self._start_indexes.get(tag, _EMPTY).get(scope_name, NEVER) < at_index
            for tag in (leaf.run_tag, leaf.trace_tag, leaf.citable_tag)
        )

    def _scan_new_leaves(self, entries: EntryStore) -> set[int]:
        """Add the edges of the leaves that are newly in a scope, and return the indexes of those leaves."""
        indexes = set()
        for index, leaf in self._search.find_new_leaves(entries, self.tags - self._decision_tags):
            trace_tag, run_tag = leaf[TRACE_TAG_SLICE], leaf[RUN_TAG_SLICE]
            if trace_tag not in self._start_indexes and run_tag not in self._start_indexes:
                continue  # a cited decision, whose own run is not in scope
            indexes.add(index)
            self._add_edge(trace_tag, run_tag, index)
            self._add_edge(run_tag, trace_tag, index)
            if leaf[FLAGS_OFFSET] & DECISION_TAG_FLAGS:
                self._decision_tags.add(decision_tag := leaf[DECISION_TAG_SLICE])
                self._add_edge(trace_tag, decision_tag, index)
                self._add_edge(run_tag, decision_tag, index)
        return indexes

    def _add_edge(self, source: bytes, target: bytes, index: int) -> None:
        if NO_TAG in (source, target) or index >= self._edges.get(source, _EMPTY).get(target, NEVER):
            return
        self._edges.setdefault(source, {})[target] = index
        for scope_name, start_index in list(self._start_indexes.get(source, _EMPTY).items()):
            self.add_root(scope_name, target, max(index, start_index))
