"""In-memory indexes of the batches in a spill file: by partition, and by citable decision."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain
from zlib import crc32

from spanledger_audit.events import Facts, RecordedEvent
from spanledger_audit.evidence.joining.citations import collect_cited_decisions, index_citable_decisions
from spanledger_audit.evidence.joining.decisions import CitedDecisions
from spanledger_audit.evidence.joining.runs import join_partition
from spanledger_audit.evidence.model import Run
from spanledger_audit.store.reader import MATCH_ALL, EntryFilter
from spanledger_common.spill_file import SpillFile

_DECISION_CACHE_SIZE = 1024
_BATCH_CACHE_SIZE = 8

type BatchDecoder = Callable[[bytes], list[RecordedEvent]]
type ByteRange = tuple[int, int]  # the offset and length of a batch in the spill file
type Partition = list[ByteRange]


def make_fallback_tag(facts: Facts | None) -> bytes:
    """Return a tag for an event with no trace or run tag, which puts it in one partition with its copies."""
    return b"event " + (facts.event_id.encode() if facts else b"")


def _hash_key(key: str | bytes) -> int:
    return crc32(key.encode() if isinstance(key, str) else key)


class DecisionIndex:
    """Maps the id or tag of a citable decision to the batches that may contain it.

    It stores only a 32-bit hash of each key, so a result can include other batches. All additions must
    precede the first lookup.
    """

    def __init__(self) -> None:
        self._key_hashes = array("I")
        self._byte_ranges: list[ByteRange] = []  # parallel to `_key_hashes`

    def add_batch(self, byte_range: ByteRange, records: Iterable[RecordedEvent]) -> None:
        decisions = index_citable_decisions(records)
        self._key_hashes.extend(map(_hash_key, decisions))
        self._byte_ranges += [byte_range] * len(decisions)

    def merge_index(self, other: DecisionIndex) -> None:
        self._key_hashes += other._key_hashes
        self._byte_ranges += other._byte_ranges

    def find_byte_ranges(self, key: str | bytes) -> set[ByteRange]:
        key_hash, get_hash = _hash_key(key), self._key_hashes.__getitem__
        start = bisect_left(self._sorted_indexes, key_hash, key=get_hash)
        stop = bisect_right(self._sorted_indexes, key_hash, key=get_hash)
        return {self._byte_ranges[index] for index in self._sorted_indexes[start:stop]}

    @cached_property
    def _sorted_indexes(self) -> list[int]:
        return sorted(range(len(self._key_hashes)), key=self._key_hashes.__getitem__)


class PartitionIndex:
    """Groups the batches in `spill_file` into partitions, with a union-find over their tags, and joins them.

    All batches must be added before the first iteration. A batch's index is the order in which it was added.
    """

    def __init__(self, spill_file: SpillFile, decode_batch: BatchDecoder) -> None:
        self.spill_file, self.decode_batch = spill_file, decode_batch
        self.size_bytes = 0  # of all batches
        self._offsets, self._lengths = array("q"), array("q")
        self._parents = array("q")  # for each batch, an earlier batch of its partition, or itself for a root
        self._first_batch_by_tag: dict[bytes, int] = {}
        self._find_decisions = lru_cache(_DECISION_CACHE_SIZE)(self._load_decisions)
        self._get_batch_decisions = lru_cache(_BATCH_CACHE_SIZE)(
            lambda byte_range: index_citable_decisions(self._read_batch(byte_range))
        )

    def add_batch(self, tags: Iterable[bytes], byte_range: ByteRange) -> None:
        """Add a batch that is already in the spill file, and merge the partitions that have any of `tags`."""
        batch_index = len(self._parents)
        offset, length = byte_range
        self._parents.append(batch_index)
        self._offsets.append(offset)
        self._lengths.append(length)
        self.size_bytes += length
        for tag in tags:
            batch_root = self._find_root(batch_index)
            tag_root = self._find_root(self._first_batch_by_tag.setdefault(tag, batch_index))
            self._parents[max(batch_root, tag_root)] = min(batch_root, tag_root)

    def iter_partitions(self) -> Iterator[Partition]:
        """Yield the partitions in the order of their first batches, which is approximately log order."""
        self._first_batch_by_tag.clear()
        batch_count = len(self._parents)
        # A linked list for each partition, starting at its root. 0 ends a list, as batch 0 is always a root.
        next_indexes = array("q", [0]) * batch_count
        for batch_index in reversed(range(batch_count)):
            if (root := self._find_root(batch_index)) != batch_index:
                next_indexes[batch_index], next_indexes[root] = next_indexes[root], batch_index
        for root in range(batch_count):
            if self._parents[root] == root:
                batch_indexes = [root]
                while batch_index := next_indexes[batch_indexes[-1]]:
                    batch_indexes.append(batch_index)
                yield list(map(self._get_byte_range, batch_indexes))

    def load_runs(self, partition: Partition) -> list[Run]:
        """Read and join the records of `partition`."""
        return join_partition(chain.from_iterable(map(self._read_batch, partition)), self._find_decisions)

    def iter_runs(self, where: EntryFilter = MATCH_ALL) -> Iterator[Run]:
        """Yield every run that matches `where`, and possibly others. The caller must apply `selection`.

        `where` only skips the partitions that cannot match. It searches their bytes for JSON text, so any
        filter other than MATCH_ALL requires batches from `pack_batches`.
        """
        # The join builds some paths and MCP tool names from parts that no single record has together.
        search_terms = [
            part
            for term in where.get_search_bytes()
            for part in term.replace(b"__", b"/").split(b"/")
            if part
        ]
        has_time_range = (where.since, where.until) != (None, None)
        for partition in self.iter_partitions():
            if not all(
                any(term in self.spill_file.read(*byte_range) for byte_range in partition)
                for term in search_terms
            ):
                continue
            records = [record for byte_range in partition for record in self._read_batch(byte_range)]
            if not has_time_range or any(
                (facts := record.facts) and (not facts.time or where.covers_time(facts.time))
                for record in records
            ):
                yield from join_partition(records, self._find_decisions)

    @cached_property
    def decision_index(self) -> DecisionIndex:
        """Built, by reading every batch, when a run first needs a decision from outside it.

        A caller that has already read every batch can assign it instead.
        """
        decision_index = DecisionIndex()
        for byte_range in map(self._get_byte_range, range(len(self._parents))):
            decision_index.add_batch(byte_range, self._read_batch(byte_range))
        return decision_index

    def _load_decisions(self, decision_id: str, tag: bytes) -> CitedDecisions:
        keys: tuple[str | bytes, ...] = decision_id, tag
        return collect_cited_decisions(
            record
            for key in keys
            for byte_range in self.decision_index.find_byte_ranges(key)
            for record in self._get_batch_decisions(byte_range).get(key, ())
        )

    def _find_root(self, batch_index: int) -> int:
        """Return the first batch of the partition of `batch_index`, and shorten the path to it."""
        parents = self._parents
        while (parent := parents[batch_index]) != batch_index:
            parents[batch_index] = parents[parent]
            batch_index = parent
        return batch_index

    def _get_byte_range(self, batch_index: int) -> ByteRange:
        return self._offsets[batch_index], self._lengths[batch_index]

    def _read_batch(self, byte_range: ByteRange) -> list[RecordedEvent]:
        return self.decode_batch(self.spill_file.read(*byte_range))
