"""Joins a whole log through a spill file, without verifying it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import batched

from msgspec import msgpack

from spanledger_audit.events import RecordedEvent
from spanledger_audit.evidence.model import Run
from spanledger_audit.evidence.scan.batches import pack_batches, unpack_batch
from spanledger_audit.evidence.scan.partition_index import PartitionIndex, make_fallback_tag
from spanledger_audit.model.entries import ProgressCallback, split_range
from spanledger_audit.store.reader import MATCH_ALL, EntryDecoder, EntryFilter, LogReaderBase
from spanledger_audit.store.schema import SEGMENT_ENTRIES
from spanledger_common.spill_file import SpillFile

CHUNK_RECORDS = SEGMENT_ENTRIES // 4  # the number of records that are grouped into batches at a time


def join_stored(
    reader: LogReaderBase, where: EntryFilter = MATCH_ALL, progress: ProgressCallback | None = None
) -> Iterator[Run]:
    """Yield the runs in the logs of `reader` that may match `where`, as `PartitionIndex.iter_runs` does.

    Rows are spilled as stored, so an event with a tag is not decoded until its partition is joined.
    `progress` is called for each chunk of each log in the first pass.
    """
    decoders: list[EntryDecoder] = []
    with closing(SpillFile()) as spill_file:
        partition_index = PartitionIndex(spill_file, partial(unpack_batch, decoders))
        for decoder_index, log in enumerate(reader.logs):
            with log.open_entries() as entries:
                decoder = EntryDecoder(entries)
                decoders.append(decoder)
                for start, stop in split_range(0, entries.size, CHUNK_RECORDS):
                    chunk = pack_batches(spill_file, decoder_index, decoder, [entries.read_rows(start, stop)])
                    chunk.add_to_index(partition_index)
                    if progress:
                        progress(stop, entries.size)
        yield from partition_index.iter_runs(where)


def join_log(records: Iterable[RecordedEvent]) -> Iterator[Run]:
    """Yield the runs that `join` would return, approximately in log order, without holding all in memory.

    `records` must come from a log, because they are partitioned by their tags. All of them are read before
    the first run is yielded.
    """
    with closing(SpillFile()) as spill_file:
        partition_index = PartitionIndex(spill_file, msgpack.Decoder(list[RecordedEvent]).decode)
        for chunk in batched(records, CHUNK_RECORDS, strict=False):
            batches_by_tags: defaultdict[tuple[bytes, bytes], list[RecordedEvent]] = defaultdict(list)
            for record in chunk:
                trace_tag = record.trace_tag
                run_tag = record.run_tag or (b"" if trace_tag else make_fallback_tag(record.facts))
                batches_by_tags[trace_tag, run_tag].append(record)
            for tags, batch in batches_by_tags.items():
                encoded_batch = msgpack.encode(batch)
                offset = spill_file.append_bytes(encoded_batch)
                partition_index.add_batch(filter(None, tags), (offset, len(encoded_batch)))
        yield from partition_index.iter_runs()
