"""Stores rows on disk until ClickHouse has them.

Frames are appended to one open segment. A segment that is closed, or found at start-up, never grows again, so
its name can be the deduplication token for its rows.
"""

import os
import secrets
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta, Struct, field

from spanledger_collector.spool.frames import Frame, compress_blocks, encode_frame, read_segment
from spanledger_collector.spool.index import SpoolIndex
from spanledger_collector.spool.quota import (
    DETAIL_BLOCKS,
    SpoolQuota,
    TenantUsage,
    compute_frame_usage,
    sum_usage_by_tenant,
)
from spanledger_collector.spool.tail_sampling import SamplingCounts, TailSamplingBuffer
from spanledger_common.errors import UnavailableError
from spanledger_common.files import PRIVATE_FILE_MODE, fsync_path, make_directory, write_durably
from spanledger_storage.schema.rows import BLOCK_NAMES, RequestRows
from spanledger_storage.schema.tables import read_received_time

MAX_SEGMENT_BYTES = 32 << 20  # of uncompressed rows, which is what an insert holds in memory
SEGMENT_SUFFIX = ".segment"


class SpoolSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[spool]` table."""

    max_bytes: Annotated[int, Meta(gt=0)] = 2 << 30  # above this, spans and logs are shed
    summary_bytes: Annotated[int, Meta(gt=0)] = 512 << 20  # additional capacity, for summary rows only
    # How long unsampled spans are buffered, and how long a resent request is recognized.
    hold_seconds: Annotated[float, Meta(gt=0)] = 900.0
    # Size limit of the tail-sampling buffer. Above it, the oldest unsampled spans are dropped.
    hold_bytes: Annotated[int, Meta(gt=0)] = 1 << 30


class SpoolFullError(UnavailableError):
    """The summary rows of `tenant` do not fit in the spool. Another tenant's still may."""

    def __init__(self, tenant: str, limit_bytes: int) -> None:
        super().__init__(
            f"the tenant's share of the spool is full (spool.summary_bytes = {limit_bytes}): "
            "retry once ClickHouse has stored its rows"
        )
        self.tenant = tenant


class DeadLetterBatch(Struct, frozen=True):
    """Rows that ClickHouse rejected."""

    name: str
    bytes: int
    reason: str


class SpoolStatus(Struct, frozen=True):
    bytes: int
    limit_bytes: int
    batches: int
    oldest_seconds: float
    shed_spans: int
    shed_logs: int
    resent_requests: int
    damaged_bytes: int
    last_error: str = field(name="trouble")  # empty if there is none
    dead_letter_batches: list[DeadLetterBatch] = field(name="set_aside")
    hold_bytes: int
    hold_limit_bytes: int
    sampling: dict[str, SamplingCounts]  # by tenant, as of the last exported segment


class _OpenSegment(Struct):
    path: Path
    descriptor: int
    row_bytes: int = 0


class Spool:
    """The segment files in `directory`, with their index and the tail-sampling buffer. Thread-safe."""

    def __init__(self, directory: Path, settings: SpoolSettings) -> None:
        self._directory = directory
        self._dead_letter_directory = directory / "set-aside"
        self._settings = settings
        self._lock = threading.RLock()
        self._open_segment: _OpenSegment | None = None
        self._last_error: str | None = None
        make_directory(self._dead_letter_directory)
        self._index = SpoolIndex(directory / "index.sqlite", settings.hold_seconds)
        self.sampling_buffer = TailSamplingBuffer(
            directory / "window", settings.hold_seconds, settings.hold_bytes
        )
        self._quota = SpoolQuota(settings.max_bytes, settings.summary_bytes)
        self._segment_sizes: dict[Path, int] = {}
        self._segment_usage: dict[Path, list[TenantUsage]] = {}
        for path in directory.rglob(f"*{SEGMENT_SUFFIX}"):
            saved_usage = self._index.saved_usage.get(path.name) if path.parent == directory else None
            self._record_segment(
                path, path.stat().st_size, saved_usage or _sum_frame_usage(read_segment(path).frames)
            )
        self._last_timestamp = max(map(_parse_segment_time, self._segment_sizes), default=0)
        self._recover_from_crash()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.rotate_segment()
            self._index.close()
        self.sampling_buffer.close()

    def append_rows(
        self, batches: Sequence[RequestRows], quotas: Mapping[str, int | None] | None = None
    ) -> None:
        """Make `batches` durable with one fsync, or raise UnavailableError and store none of them.

        A request that was appended within `hold_seconds` is skipped. A tenant's spans and logs are shed, and
        counted, above its share of the spool or its limit in `quotas`.
        """
        with self._lock:
            try:
                self._append_requests(batches, quotas or {})
            except (OSError, sqlite3.Error) as error:
                self._last_error = f"cannot write to the spool: {error}"
                raise UnavailableError(self._last_error) from error

    def get_status(self) -> SpoolStatus:
        with self._lock:
            queued_segments = self._list_segments(self._directory)
            counters = self._index.counters
            return SpoolStatus(
                bytes=sum(self._segment_sizes.values()),
                limit_bytes=self._settings.max_bytes,
                batches=len(queued_segments),
                oldest_seconds=max(time.time() - _parse_segment_time(queued_segments[0]) / 1e9, 0)
                if queued_segments
                else 0,
                shed_spans=counters["shed_spans"],
                shed_logs=counters["shed_logs"],
                resent_requests=counters["resent_requests"],
                damaged_bytes=counters["damaged_bytes"],
                last_error=self._last_error or "",
                dead_letter_batches=[
                    DeadLetterBatch(
                        path.stem, self._segment_sizes[path], path.with_suffix(".reason").read_text()
                    )
                    for path in self._list_segments(self._dead_letter_directory)
                ],
                hold_bytes=self.sampling_buffer.size_bytes,
                hold_limit_bytes=self._settings.hold_bytes,
                sampling=self.sampling_buffer.counts,
            )

    def retry_dead_letters(self) -> int:
        """Queue every dead-letter batch for export again, and return the number of batches."""
        with self._lock:
            self.rotate_segment()
            batches = self._list_segments(self._dead_letter_directory)
            for path in batches:
                queued_path = path.rename(self._generate_segment_path())
                self._segment_sizes[queued_path], self._segment_usage[queued_path] = (
                    self._segment_sizes.pop(path),
                    self._segment_usage.pop(path),
                )
                path.with_suffix(".reason").unlink()
            return len(batches)

    # The methods below are for SpoolExporter.

    def rotate_segment(self) -> None:
        """Close the open segment, and save the index."""
        with self._lock:
            if self._open_segment:
                segment, self._open_segment = self._open_segment, None
                os.close(segment.descriptor)
            self.save_index()

    def save_index(self) -> None:
        # On a full disk the changes stay in memory. Export must continue, since it frees disk space.
        with self._lock, suppress(sqlite3.Error):
            self._index.save_changes(
                time.time(), {path.name: self._segment_usage[path] for path in self.list_closed_segments()}
            )

    def list_closed_segments(self) -> list[Path]:
        """Return the segments that are ready for export, oldest first."""
        with self._lock:
            open_path = self._open_segment.path if self._open_segment else None
            return [path for path in self._list_segments(self._directory) if path != open_path]

    def get_export_watermark(self) -> float:
        """Return the Unix time before which every appended request has been exported."""
        with self._lock:
            return min(
                [
                    time.time(),
                    *(_parse_segment_time(path) / 1e9 for path in self._list_segments(self._directory)[:1]),
                ]
            )

    def remove_segment(self, segment: Path, damaged_bytes: int = 0) -> None:
        segment.unlink()
        with self._lock:
            del self._segment_sizes[segment]
            self._quota.release_capacity(self._segment_usage.pop(segment))
            self._index.counters["damaged_bytes"] += damaged_bytes
            self._last_error = None

    def write_dead_letter_batch(self, batch_name: str, frames: Sequence[Frame], reason: str) -> None:
        """Store the rejected `frames` of a batch. `batch_name` must start with the name of its segment."""
        path = self._dead_letter_directory / (batch_name + SEGMENT_SUFFIX)
        write_durably(path.with_suffix(".reason"), reason.encode())
        self._replace_segment(path, frames)

    def rewrite_segments(self, edit: Callable[[Frame], Frame]) -> None:
        """Apply `edit` to every queued and dead-letter frame, leaving no old copy. Export must be paused."""
        with self._lock:
            self.rotate_segment()
            segments = list(self._segment_sizes)
        for path in segments:
            contents = read_segment(path)
            frames = [edit(frame) for frame in contents.frames]
            if frames != contents.frames or contents.damaged_bytes:
                self._replace_segment(path, frames)
        fsync_path(self._directory)

    def rewrite_dead_letters(self, edit: Callable[[Frame], Frame]) -> None:
        """Apply `edit` to every dead-letter frame, and delete emptied batches. Export must be paused."""
        with self._lock:
            batches = self._list_segments(self._dead_letter_directory)
        for path in batches:
            with self._lock:  # per batch, so that appends are not blocked for long
                if path not in self._segment_sizes:  # it was just retried
                    continue
                frames = read_segment(path).frames
                kept_frames = [frame for frame in map(edit, frames) if frame.blocks]
                if not kept_frames:
                    self.remove_segment(path)
                    path.with_suffix(".reason").unlink()
                elif kept_frames != frames:
                    self._replace_segment(path, kept_frames)

    def _append_requests(self, batches: Sequence[RequestRows], quotas: Mapping[str, int | None]) -> None:
        now = time.time()
        frames: dict[bytes, bytes] = {}
        usages: list[TenantUsage] = []
        counter_changes: Counter[str] = Counter()
        row_bytes = 0
        try:
            for rows in batches:
                if rows.request_digest in frames or self._index.has_request(rows.request_digest, now):
                    counter_changes["resent_requests"] += 1
                    continue
                frame = self._build_frame(rows, quotas.get(rows.tenant), counter_changes)
                usages.append(compute_frame_usage(frame))
                self._quota.reserve_capacity(usages[-1:])
                frames[rows.request_digest] = encode_frame(frame) if frame.blocks else b""
                row_bytes += sum(len(getattr(rows, name).lines) for name in frame.blocks)
        finally:
            self._quota.release_capacity(usages)  # `_write_frames` reserves it permanently
        if data := b"".join(frames.values()):
            self._write_frames(data, row_bytes, usages)
            self._last_error = None
        for request_digest in frames:
            self._index.record_request(request_digest, now)
        self._index.counters.update(counter_changes)

    def _build_frame(self, rows: RequestRows, quota: int | None, counter_changes: Counter[str]) -> Frame:
        """Compress `rows`. If the detail blocks do not fit, omit them and count them in `counter_changes`."""
        blocks = {name: block for name in BLOCK_NAMES if (block := getattr(rows, name)).row_count}
        received = next((read_received_time(block.lines) for block in blocks.values()), 0)
        frame = Frame(rows.request_digest, received, compress_blocks(blocks), rows.tenant)
        usage = compute_frame_usage(frame)
        if not self._quota.has_summary_capacity(usage):
            if not self._quota.has_capacity_for_new_tenant(usage):
                self._last_error = (
                    f"the spool is full (spool.summary_bytes = {self._settings.summary_bytes}): "
                    "requests are rejected until ClickHouse has stored its rows"
                )
            raise SpoolFullError(rows.tenant, self._settings.summary_bytes)
        if not self._quota.has_detail_capacity(usage, quota):
            counter_changes.update(
                shed_spans=rows.spans.row_count + rows.held.row_count, shed_logs=rows.logs.row_count
            )
            frame.blocks = {name: block for name, block in frame.blocks.items() if name not in DETAIL_BLOCKS}
        return frame

    def _write_frames(self, data: bytes, row_bytes: int, usages: list[TenantUsage]) -> None:
        if self._open_segment and self._open_segment.row_bytes + row_bytes > MAX_SEGMENT_BYTES:
            self.rotate_segment()
        segment = self._open_segment = self._open_segment or self._create_segment()
        size = self._segment_sizes[segment.path]
        try:
            written_bytes = 0
            while written_bytes < len(data):
                written_bytes += os.write(segment.descriptor, data[written_bytes:])
            os.fsync(segment.descriptor)
            if size == 0:
                fsync_path(self._directory)
        except OSError:
            # After a failed write or fsync the file's state is unknown, so nothing more is appended to it.
            with suppress(OSError):
                os.ftruncate(segment.descriptor, size)
            self.rotate_segment()
            if size == 0:
                self.remove_segment(segment.path)
            raise
        segment.row_bytes += row_bytes
        self._record_segment(
            segment.path, size + len(data), sum_usage_by_tenant(self._segment_usage[segment.path] + usages)
        )

    def _create_segment(self) -> _OpenSegment:
        path = self._generate_segment_path()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, PRIVATE_FILE_MODE)
        self._record_segment(path, 0, [])
        return _OpenSegment(path, descriptor)

    def _generate_segment_path(self) -> Path:
        """Return a segment path that sorts last even if the clock steps back, and is unique among peers."""
        self._last_timestamp = max(time.time_ns(), self._last_timestamp + 1)
        return self._directory / f"{self._last_timestamp:020}-{secrets.token_hex(8)}{SEGMENT_SUFFIX}"

    def _replace_segment(self, path: Path, frames: Sequence[Frame]) -> None:
        data = b"".join(map(encode_frame, frames))
        write_durably(path, data)
        with self._lock:
            self._record_segment(path, len(data), _sum_frame_usage(frames))

    def _record_segment(self, path: Path, size: int, usages: list[TenantUsage]) -> None:
        self._quota.release_capacity(self._segment_usage.get(path, ()))
        self._quota.reserve_capacity(usages)
        self._segment_sizes[path], self._segment_usage[path] = size, usages

    def _list_segments(self, directory: Path) -> list[Path]:
        return sorted(
            (path for path in self._segment_sizes if path.parent == directory), key=lambda path: path.name
        )

    def _recover_from_crash(self) -> None:
        # A crash while a file is being replaced leaves a temporary copy, which erasure would not find.
        for temporary_path in self._directory.rglob(f"*{SEGMENT_SUFFIX}?*"):
            temporary_path.unlink()
        # Only the newest segment can be missing from the index. Its last frames may not have been fsynced,
        # and a resend of them will be acknowledged without another write.
        for newest_segment in self._list_segments(self._directory)[-1:]:
            fsync_path(newest_segment)
            for frame in read_segment(newest_segment).frames:
                self._index.record_request(frame.request_digest, newest_segment.stat().st_mtime)
        fsync_path(self._directory)
        self.save_index()


def _sum_frame_usage(frames: Sequence[Frame]) -> list[TenantUsage]:
    return sum_usage_by_tenant(map(compute_frame_usage, frames))


def _parse_segment_time(segment: Path) -> int:
    """Return the creation time in the name of `segment`, in nanoseconds."""
    return int(segment.name.partition("-")[0])
