"""Ingests unsampled spans and keep decisions from spool segments, and returns the spans that must be kept.

A segment is the write-ahead log for the buffer. It is deleted only after it has been ingested, in one
transaction, and the spans that it rescued are in ClickHouse. So every step can be repeated after a crash.
"""

import os
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, json

from spanledger_audit.run_membership import RunName, select_trace_runs
from spanledger_collector.spool.erasure import erase_from_frame
from spanledger_collector.spool.frames import (
    UNCOMPRESSED_VERSION,
    CompressedBlock,
    Frame,
    decode_frames,
    encode_frame,
)
from spanledger_collector.spool.tail_sampling.decision_feed import DecisionFeed, FeedCursor, KeepDecisionBatch
from spanledger_collector.spool.tail_sampling.index import BufferIndex, compute_index_key
from spanledger_common.files import fsync_path, make_directory, open_private, write_durably
from spanledger_common.memo import BoundedCache
from spanledger_storage.delete.erasure import RowErasure
from spanledger_storage.schema.blocks import decode_rows, encode_rows
from spanledger_storage.schema.rows import BufferedTraceRow, KeepDecisionRow, RowBlock, TraceRunRow

KEEP_DECISION_TTL_SECONDS = 24 * 3600  # how long a keep decision applies to spans that arrive after it
_BUCKET_COUNT = 16  # a bucket covers at most 1/16 of the buffer's duration, and of its size limit
_MAX_BUCKET_ENTRIES = 32_768
_ENTRY_BYTES = 40  # the estimated size of an entry or a mark in the index
_RESCUED_BATCH_BYTES = 16 << 20
_MAX_RECORDED_SEGMENTS = 1000
_KEY_CACHE_SIZE = 100_000
_FILE_SUFFIX = ".held"

_decode_keep_decisions = json.Decoder(KeepDecisionRow).decode_lines
_decode_trace_runs = json.Decoder(TraceRunRow).decode_lines
_decode_buffered_traces = json.Decoder(BufferedTraceRow).decode_lines


class SamplingCounts(Struct):
    """A tenant's span counts. Each span is counted in exactly one of the first four fields."""

    kept: int = 0  # sampled, and so stored at once
    held: int = 0  # in the buffer
    rescued: int = 0  # stored from the buffer after a keep decision
    dropped: int = 0
    decided_early: int = 0  # the part of `dropped` that was evicted by the size limit and not by age


class RescuedBatch(NamedTuple):
    token: str  # the deduplication token, which is stable until the batch is confirmed
    last_chunk: int
    frames: list[Frame]


class _Bucket(NamedTuple):
    id: int
    file_name: str
    file_size: int


class TailSamplingBuffer:
    """Keeps unsampled spans in `directory` for `duration_seconds`, within `max_bytes`.

    A method that raises OSError or sqlite3.Error has changed nothing. `counts` (by tenant) and `size_bytes`
    can be read without the lock.
    """

    def __init__(self, directory: Path, duration_seconds: float, max_bytes: int) -> None:
        self._directory, self._duration_seconds, self._max_bytes = directory, duration_seconds, max_bytes
        self._lock = threading.Lock()
        make_directory(directory)
        self._index = BufferIndex(directory / "index.sqlite")
        self._delete_unindexed_data()
        self._refresh_statistics()
        self._decision_feed = DecisionFeed(self._index.list_recent_marks())

    def close(self) -> None:
        with self._lock:
            self._index.db.close()

    def ingest_segment(self, segment_name: str, frames: Sequence[Frame]) -> None:
        """Buffer the unsampled spans in `frames` and apply their keep decisions, once per `segment_name`.

        Export every batch from `get_rescued_batch` before the next call of this or of `evict_expired`.
        """
        index = self._index
        frames_by_tenant: defaultdict[str, list[Frame]] = defaultdict(list)
        for frame in frames:
            if frame.request_digest:  # a retried dead letter has none, and was ingested before
                frames_by_tenant[frame.tenant].append(frame)
        with self._open_transaction():
            if not frames_by_tenant or index.execute_query(
                "SELECT 1 FROM absorbed WHERE segment = ?", segment_name
            ):
                return
            last_received = max(frame.received for frame in frames)
            ((segment_id,),) = index.execute_query(
                "INSERT INTO absorbed VALUES (NULL, ?, ?) RETURNING id", segment_name, last_received
            )
            index.execute_query("DELETE FROM absorbed WHERE id <= ?", segment_id - _MAX_RECORDED_SEGMENTS)
            for tenant, tenant_frames in frames_by_tenant.items():
                self._ingest_frames(tenant, tenant_frames, last_received / 1e9)

    def read_keep_decisions(self, since: FeedCursor) -> KeepDecisionBatch:
        """Return the keep decisions after `since`, with which a peer keeps its spans of the same runs."""
        with self._lock:
            return self._decision_feed.read_since(since)

    def get_rescued_batch(self) -> RescuedBatch | None:
        """Return the next batch of spans to store. It is the same batch until `confirm_batch` is called."""
        query = """
            SELECT chunks.id, file, start, chunks.size FROM chunks JOIN panes ON panes.id = pane
            WHERE chunks.id IN (SELECT chunk FROM rescued) ORDER BY chunks.id"""
        index = self._index
        with self._lock:
            if not (chunks := index.execute_query(query)):
                return None
            ((segment_name, last_received),) = index.execute_query(
                "SELECT segment, received FROM absorbed ORDER BY id DESC LIMIT 1"
            )
            frames, batch_bytes = [], 0
            for chunk_id, file_name, start, size in chunks:
                rows = index.execute_query("SELECT trace FROM rescued WHERE chunk = ?", chunk_id)
                trace_keys = {key for (key,) in rows}
                # TableWriter identifies stored rows by their received time, so each chunk gets a new one.
                received = last_received + 1 + chunk_id % 1_000_000
                for frame in self._read_chunk(file_name, start, size):
                    if (block := _extract_spans(frame, trace_keys, received)).row_count:
                        spans = CompressedBlock(block.row_count, block.lines, UNCOMPRESSED_VERSION)
                        frames.append(Frame(b"", received, {"spans": spans}, frame.tenant))
                        batch_bytes += len(block.lines)
                if batch_bytes >= _RESCUED_BATCH_BYTES:
                    break
        return RescuedBatch(f"{segment_name}-rescued-{chunks[0][0]}", chunk_id, frames)

    def confirm_batch(self, batch: RescuedBatch) -> None:
        """Record that ClickHouse has stored `batch`."""
        with self._open_transaction():
            self._index.execute_query("DELETE FROM rescued WHERE chunk <= ?", batch.last_chunk)

    def evict_expired(self, now: float) -> None:
        """Drop what has expired at the Unix time `now`, and then enforce the size limit.

        Every keep decision so far has been applied, so a span that is still buffered can be dropped.
        """
        index = self._index
        expired_query = "SELECT id, tenant, file FROM panes WHERE file IS NOT NULL AND last < ?"
        with self._open_transaction():
            file_names = []
            for bucket_id, tenant, name in index.execute_query(expired_query, now - self._duration_seconds):
                index.evict_bucket(tenant, bucket_id)
                file_names.append(name)
            for (bucket_id,) in index.execute_query(
                "SELECT id FROM panes WHERE file IS NULL AND last < ?", now - KEEP_DECISION_TTL_SECONDS
            ):
                index.delete_bucket_marks(bucket_id)
            while self._compute_size() > self._max_bytes:
                file_names += self._evict_from_largest_tenant()
        for name in file_names:
            (self._directory / name).unlink(missing_ok=True)

    def apply_erasure(self, erasure: RowErasure) -> None:
        """Return once no file of the buffer contains what `erasure` names, or a hash of it."""
        index, tenant = self._index, erasure.tenant
        with self._open_transaction():
            for bucket_id, file_name in index.execute_query(
                "SELECT id, file FROM panes WHERE tenant = ? AND size > 0", tenant
            ):
                self._erase_from_bucket(bucket_id, file_name, erasure)
            index.delete_keys(
                tenant, [compute_index_key(tenant, name) for name in erasure.traces | erasure.runs]
            )
        with self._lock:
            self._decision_feed = DecisionFeed(index.list_recent_marks())
            self._delete_unindexed_data()
            index.db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    def _ingest_frames(self, tenant: str, frames: list[Frame], now: float) -> None:
        index = self._index
        keys: BoundedCache[str, int] = BoundedCache(partial(compute_index_key, tenant), _KEY_CACHE_SIZE)
        index.update_counters(
            tenant, kept=sum(frame.blocks["spans"].row_count for frame in frames if "spans" in frame.blocks)
        )
        decisions = _decode_keep_decisions(_read_lines(frames, "alarms"))
        trace_runs = _decode_trace_runs(_read_lines(frames, "trace_runs"))
        span_frames = [frame for frame in frames if "held" in frame.blocks]
        if not (decisions or trace_runs or span_frames):
            return

        bucket = self._get_open_bucket(tenant, now)
        span_counts: Counter[tuple[int, int]] = Counter()  # by trace key and chunk
        for chunk_id, frame in zip(self._append_chunks(bucket, span_frames), span_frames, strict=True):
            for row in _decode_buffered_traces(_read_lines([frame], "held_traces")):
                span_counts[keys[row.trace_id], chunk_id] += row.span_count
        run_names: defaultdict[str, list[RunName]] = defaultdict(list)  # by trace id
        for trace_run in trace_runs:
            run_names[trace_run.trace_id].append((trace_run.run, trace_run.declared))
        links = {
            (keys[trace_id], keys[run_id])
            for trace_id, names in run_names.items()
            for run_id in select_trace_runs(names)
        }
        links |= {(run_key, trace_key) for trace_key, run_key in links}
        index.add_entries(bucket.id, [(*key, count) for key, count in span_counts.items()], links)
        index.update_counters(tenant, held=span_counts.total())

        trace_keys = {trace_key for trace_key, _ in span_counts}
        marked_keys = index.select_marked_keys(trace_keys.union(key for key, _ in links))
        keep_keys = {keys[name] for row in decisions for name in (row.trace_id, row.run) if name}
        keep_keys.update(linked_key for key, linked_key in links if key in marked_keys)
        keep_keys.update(row.keep_key for row in decisions if row.keep_key)
        new_marks = index.mark_linked_keys(tenant, bucket.id, keep_keys)
        self._decision_feed.publish_marks(tenant, new_marks)
        index.rescue_traces(tenant, new_marks | (trace_keys & marked_keys))

    def _get_open_bucket(self, tenant: str, now: float) -> _Bucket:
        """Return the newest bucket of `tenant`, or a new one if that is full or too old."""
        newest_query = """
            SELECT id, file, size, opened, entries FROM panes
            WHERE tenant = ? AND file IS NOT NULL ORDER BY id DESC LIMIT 1"""
        index = self._index
        for bucket_id, file_name, size, open_time, entry_count in index.execute_query(newest_query, tenant):
            if (
                entry_count < _MAX_BUCKET_ENTRIES
                and size + entry_count * _ENTRY_BYTES < self._max_bytes / _BUCKET_COUNT
                and now < open_time + self._duration_seconds / _BUCKET_COUNT
            ):
                index.execute_query("UPDATE panes SET last = max(last, ?) WHERE id = ?", now, bucket_id)
                return _Bucket(bucket_id, file_name, size)
        file_name = _generate_file_name()
        insert = "INSERT INTO panes (tenant, opened, last, file) VALUES (?, ?, ?, ?) RETURNING id"
        ((bucket_id,),) = index.execute_query(insert, tenant, now, now, file_name)
        return _Bucket(bucket_id, file_name, 0)

    def _append_chunks(self, bucket: _Bucket, frames: Sequence[Frame]) -> list[int]:
        """Append each frame's unsampled spans to the file of `bucket`, and return the chunk ids."""
        if not frames:
            return []
        chunk_ids, offset = [], bucket.file_size
        insert = "INSERT INTO chunks VALUES (NULL, ?, ?, ?) RETURNING id"
        with open(self._directory / bucket.file_name, "ab", opener=open_private) as file:
            file.truncate(offset)  # discard what a failed attempt wrote
            for frame in frames:
                size = file.write(encode_frame(Frame(b"", 0, {"held": frame.blocks["held"]}, frame.tenant)))
                chunk_ids.append(self._index.execute_query(insert, bucket.id, offset, size)[0][0])
                offset += size
            file.flush()
            os.fsync(file.fileno())
        if bucket.file_size == 0:
            fsync_path(self._directory)
        self._index.execute_query("UPDATE panes SET size = ? WHERE id = ?", offset, bucket.id)
        return chunk_ids

    def _read_chunk(self, file_name: str, start: int, size: int) -> list[Frame]:
        """Return the chunk's one frame, or no frame if it is corrupt or its file is missing."""
        try:
            with (self._directory / file_name).open("rb") as file:
                return decode_frames(os.pread(file.fileno(), size, start)).frames
        except FileNotFoundError:
            return []

    def _erase_from_bucket(self, bucket_id: int, file_name: str, erasure: RowErasure) -> None:
        """Write the bucket to a new file if `erasure` changes it, or if a chunk is unreadable."""
        index, content, is_changed, chunk_ranges = self._index, bytearray(), False, []
        for chunk_id, start, size in index.execute_query(
            "SELECT id, start, size FROM chunks WHERE pane = ?", bucket_id
        ):
            frames = self._read_chunk(file_name, start, size)
            edited_frames = [erase_from_frame(erasure, frame) for frame in frames]
            is_changed |= edited_frames != frames or not frames
            data = b"".join(map(encode_frame, edited_frames))
            chunk_ranges.append((len(content), len(data), chunk_id))
            content += data
        if is_changed:
            file_name = _generate_file_name()
            write_durably(self._directory / file_name, bytes(content))
            index.db.executemany("UPDATE chunks SET start = ?, size = ? WHERE id = ?", chunk_ranges)
            index.execute_query(
                "UPDATE panes SET file = ?, size = ? WHERE id = ?", file_name, len(content), bucket_id
            )

    def _evict_from_largest_tenant(self) -> list[str]:
        """Evict the oldest bucket's spans or marks, whichever the tenant has more bytes of.

        Returns the names of the files to delete after the transaction commits.
        """
        index = self._index
        ((tenant, span_bytes, mark_bytes),) = index.execute_query(
            f"SELECT tenant, sum(size + entries * {_ENTRY_BYTES}) AS span_bytes, "
            f"sum(marks * {_ENTRY_BYTES}) AS mark_bytes "
            "FROM panes GROUP BY tenant ORDER BY span_bytes + mark_bytes DESC LIMIT 1"
        )
        condition = "marks > 0" if mark_bytes > span_bytes else "file IS NOT NULL"
        ((bucket_id, file_name),) = index.execute_query(
            f"SELECT min(id), file FROM panes WHERE tenant = ? AND {condition}", tenant
        )
        if mark_bytes > span_bytes:
            index.delete_bucket_marks(bucket_id)
            return []
        index.update_counters(tenant, decided_early=index.evict_bucket(tenant, bucket_id))
        return [file_name]

    def _compute_size(self) -> int:
        query = f"SELECT total(size + (entries + marks) * {_ENTRY_BYTES}) FROM panes"
        return int(self._index.execute_query(query)[0][0])

    def _delete_unindexed_data(self) -> None:
        """Delete the files, and the ends of files, that a crash or an erasure left outside the index."""
        sizes = dict(self._index.execute_query("SELECT file, size FROM panes WHERE file IS NOT NULL"))
        for path in self._directory.glob(f"*{_FILE_SUFFIX}*"):
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        fsync_path(self._directory)

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        db = self._index.db
        with self._lock:
            change_count = db.total_changes
            with db:
                yield
            if db.total_changes != change_count:
                self._refresh_statistics()

    def _refresh_statistics(self) -> None:
        counts: defaultdict[str, SamplingCounts] = defaultdict(SamplingCounts)
        for tenant, name, value in self._index.execute_query("SELECT * FROM counts"):
            setattr(counts[tenant], name, value)
        self.counts, self.size_bytes = dict(counts), self._compute_size()


def _generate_file_name() -> str:
    return secrets.token_hex(8) + _FILE_SUFFIX


def _read_lines(frames: Sequence[Frame], block_name: str) -> bytes:
    blocks = (frame.blocks[block_name] for frame in frames if block_name in frame.blocks)
    return b"".join(block.decompress_lines() for block in blocks)


def _extract_spans(frame: Frame, trace_keys: set[int], received: int) -> RowBlock:
    """Return the buffered spans in `frame` whose trace is in `trace_keys`, with the time `received`."""
    rows = decode_rows("held", _read_lines([frame], "held"))
    trace_ids = {
        trace_id
        for trace_id in {row.trace_id for row in rows}
        if compute_index_key(frame.tenant, trace_id) in trace_keys
    }
    rows = [row for row in rows if row.trace_id in trace_ids]
    for row in rows:
        row.received = received
    return encode_rows(rows)
