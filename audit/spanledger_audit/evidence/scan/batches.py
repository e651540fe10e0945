"""Groups a log's stored rows into batches by the tags in their leaves, and writes them to a spill file."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct, msgpack

from spanledger_audit.events import RecordedEvent
from spanledger_audit.evidence.checks.rules import RULES_RECORD_KIND
from spanledger_audit.evidence.scan.partition_index import ByteRange, PartitionIndex, make_fallback_tag
from spanledger_audit.model.leaves import (
    CLASS_OFFSET,
    NO_TAG,
    RUN_TAG_SLICE,
    TRACE_TAG_SLICE,
    EntryRow,
    is_known_event,
)
from spanledger_audit.store.reader import EntryDecoder, NonEventEntry
from spanledger_common.spill_file import SpillFile

_CLASS_AND_TAGS_SLICE = slice(CLASS_OFFSET, RUN_TAG_SLICE.stop)
_decode_batch = msgpack.Decoder(tuple[int, list[EntryRow]]).decode  # a decoder index and the rows


class PackedChunk(Struct):
    """The result of packing a contiguous range of one log."""

    batches: list[tuple[set[bytes], ByteRange]]  # the tags and location of each batch
    rules_entries: list[NonEventEntry]  # the entries of RULES_RECORD_KIND

    def add_to_index(self, partition_index: PartitionIndex) -> None:
        for tags, byte_range in self.batches:
            partition_index.add_batch(tags, byte_range)


def pack_batches(
    spill_file: SpillFile, decoder_index: int, decoder: EntryDecoder, tiles: Iterable[list[EntryRow]]
) -> PackedChunk:
    """Write the events in `tiles` to `spill_file` as batches. Events that have a tag are not decoded.

    `decoder_index` is the index of this log's `decoder` in the `decoders` that `unpack_batch` will receive.
    """
    rows_by_key: defaultdict[bytes, list[EntryRow]] = defaultdict(list)
    for rows in tiles:
        for row in rows:
            leaf = row[1]
            rows_by_key[leaf[:1] + leaf[_CLASS_AND_TAGS_SLICE]].append(row)  # the first byte is the version
    encoded_batches: list[tuple[set[bytes], bytes]] = []
    rules_entries = []
    for rows in rows_by_key.values():
        leaf = rows[0][1]
        if is_known_event(leaf) and (tags := {leaf[TRACE_TAG_SLICE], leaf[RUN_TAG_SLICE]} - {NO_TAG}):
            encoded_batches.append((tags, msgpack.encode((decoder_index, rows))))
            continue
        for row in rows:
            if isinstance(entry := decoder.decode_row(row), RecordedEvent):
                encoded_batches.append(
                    ({make_fallback_tag(entry.facts)}, msgpack.encode((decoder_index, [row])))
                )
            elif (entry.category, entry.kind) == ("record", RULES_RECORD_KIND):
                rules_entries.append(entry)
    offset = spill_file.append_bytes(b"".join([encoded_batch for _, encoded_batch in encoded_batches]))
    batches = []
    for tags, encoded_batch in encoded_batches:
        batches.append((tags, (offset, len(encoded_batch))))
        offset += len(encoded_batch)
    return PackedChunk(batches, rules_entries)


def unpack_batch(decoders: Sequence[EntryDecoder], encoded_batch: bytes) -> list[RecordedEvent]:
    """Decode a batch that `pack_batches` wrote. `decoders` has one decoder for each log."""
    decoder_index, rows = _decode_batch(encoded_batch)
    return decoders[decoder_index].decode_events(rows)
