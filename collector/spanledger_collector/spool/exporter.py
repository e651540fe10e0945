"""The thread that exports closed segments from the spool to ClickHouse, oldest first."""

import logging
import sqlite3
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Self

from msgspec import Struct, structs

from spanledger_collector.spool.erasure import erase_from_frame
from spanledger_collector.spool.expiry import expire_from_frame
from spanledger_collector.spool.frames import Frame, compress_blocks, read_segment
from spanledger_collector.spool.spool import Spool, SpoolStatus
from spanledger_common.errors import SpanledgerError, UnavailableError
from spanledger_common.retry import Backoff
from spanledger_storage.client import ClickHouse
from spanledger_storage.delete.erasure import RowErasure, add_run_traces, erase_rows
from spanledger_storage.delete.retention import RowRetentionPolicy, delete_expired_rows
from spanledger_storage.parts import PartChecker
from spanledger_storage.schema.rows import RowBlock
from spanledger_storage.schema.tables import EXPORTED_TABLE_NAMES, TABLES_BY_BLOCK, read_received_time
from spanledger_storage.write.table_writer import TableWriter

EXPORT_INTERVAL_SECONDS = 1.5  # half of the three seconds within which a span must become queryable
RETRY_BACKOFF = Backoff(initial_seconds=0.25, max_seconds=5.0)
MAX_DRAIN_ATTEMPTS = 3
ERASE_DRAIN_TIMEOUT_SECONDS = 300.0
STOP_TIMEOUT_SECONDS = 2.0
MAX_PENDING_KEEP_DECISIONS = 10_000

logger = logging.getLogger(__name__)


class SpoolExporterStatus(Struct, frozen=True):
    """The counts are since this process started."""

    last_error: str  # of the latest attempt; empty if it succeeded
    exported_spans: int
    exported_logs: int
    exported_model_calls: int
    spool: SpoolStatus


class SpoolExporter:
    """Exports `spool` to `clickhouse`, each row exactly once. The thread runs within a `with` block."""

    def __init__(self, spool: Spool, clickhouse: ClickHouse) -> None:
        self._spool = spool
        self._clickhouse = clickhouse
        self._part_checker = PartChecker(clickhouse, EXPORTED_TABLE_NAMES)
        self._thread = threading.Thread(target=self._export_loop, name="spool-exporter", daemon=True)
        self._export_lock = threading.Lock()
        self._attempt_finished = threading.Condition()
        self._wake_event = threading.Event()
        self._stopping = False
        # Whether an interrupted attempt may have stored part of the oldest segment.
        self._in_doubt = bool(spool.list_closed_segments())
        self._failure_count = 0
        self._last_error: str | None = None
        self._exported_counts: Counter[str] = Counter()
        # Keep decisions that could not be written to the tail-sampling buffer yet.
        self._pending_keep_decisions: deque[Frame] = deque(maxlen=MAX_PENDING_KEEP_DECISIONS)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop without draining. A blocked insert is abandoned, and is retried at the next start."""
        self._stopping = True
        self._wake_event.set()
        self._thread.join(STOP_TIMEOUT_SECONDS)

    def drain_spool(self, timeout: float = 10.0) -> bool:
        """Wait until every row appended so far is in ClickHouse or in a dead-letter batch.

        Returns False after `timeout` seconds, or after MAX_DRAIN_ATTEMPTS failed export attempts.
        """
        deadline = time.monotonic() + timeout
        self._spool.rotate_segment()
        pending_segments = set(self._spool.list_closed_segments())
        with self._attempt_finished:
            max_failure_count = self._failure_count + MAX_DRAIN_ATTEMPTS
            while pending_segments.intersection(self._spool.list_closed_segments()):
                remaining_seconds = deadline - time.monotonic()
                if remaining_seconds <= 0 or self._failure_count >= max_failure_count:
                    return False
                self._wake_event.set()
                self._attempt_finished.wait(remaining_seconds)
        return True

    def apply_erasure(self, erasure: RowErasure) -> None:
        """Erase from the spool, the tail-sampling buffer and ClickHouse. Return once no file has the data.

        The caller must first stop new matching rows from arriving, and must retry after UnavailableError.
        """
        # ClickHouse knows which traces make up a run only once it has their rows.
        if not self.drain_spool(ERASE_DRAIN_TIMEOUT_SECONDS):
            raise UnavailableError(
                f"cannot erase until the spool has been exported: {self._last_error or 'timed out'}"
            )
        erasure = add_run_traces(self._clickhouse, erasure)
        with self._export_lock:
            try:
                self._spool.rewrite_segments(partial(erase_from_frame, erasure))
                self._spool.sampling_buffer.apply_erasure(erasure)
            except (OSError, sqlite3.Error) as error:
                raise UnavailableError(f"cannot rewrite the spool: {error}") from error
        erase_rows(self._clickhouse, erasure)

    def apply_retention(self, policies: Mapping[str, RowRetentionPolicy], now: datetime) -> None:
        """Delete the rows that have expired at `now` from ClickHouse and from the dead-letter batches."""
        policies = delete_expired_rows(self._clickhouse, policies, now)
        with self._export_lock:
            try:
                self._spool.rewrite_dead_letters(partial(expire_from_frame, policies, now))
            except OSError as error:
                raise UnavailableError(f"cannot rewrite the spool: {error}") from error

    def get_status(self) -> SpoolExporterStatus:
        row_counts = self._exported_counts
        return SpoolExporterStatus(
            self._last_error or "",
            row_counts["spans"],
            row_counts["logs"],
            row_counts["model_calls"],
            self._spool.get_status(),
        )

    def _export_loop(self) -> None:
        consecutive_failures = 0
        while not self._stopping:
            self._wake_event.clear()
            start_time = time.monotonic()
            if self._try_export():
                consecutive_failures = 0
                if not self._spool.list_closed_segments():
                    self._wake_event.wait(start_time + EXPORT_INTERVAL_SECONDS - time.monotonic())
                    # Rotate only when there is no backlog, so that a backlog consists of large segments.
                    if not self._stopping and not self._spool.list_closed_segments():
                        self._spool.rotate_segment()
            else:
                self._spool.save_index()
                consecutive_failures += 1
                # `drain_spool` can shorten the delay, but not below the initial one.
                time.sleep(RETRY_BACKOFF.initial_seconds)
                self._wake_event.wait(
                    RETRY_BACKOFF.get_delay(consecutive_failures) - RETRY_BACKOFF.initial_seconds
                )

    def _try_export(self) -> bool:
        """Export the oldest closed segment, if there is one, and return whether the attempt succeeded."""
        error_message = None
        try:
            with self._export_lock:
                for segment in self._spool.list_closed_segments()[:1]:
                    self._export_segment(segment)
                with suppress(OSError, sqlite3.Error):  # eviction is retried once the disk is writable
                    self._spool.sampling_buffer.evict_expired(self._spool.get_export_watermark())
        except Exception as error:  # the rows are still in the spool, and the thread must survive to retry
            error_message = str(error) or repr(error)
            if not self._last_error and not self._stopping:
                is_expected = isinstance(error, SpanledgerError | OSError)
                logger.warning(
                    "export failed, so rows remain in the spool: %s", error_message, exc_info=not is_expected
                )
        with self._attempt_finished:
            self._last_error, self._in_doubt = error_message, bool(error_message)
            self._failure_count += bool(error_message)
            self._attempt_finished.notify_all()
        return not error_message

    def _export_segment(self, segment: Path) -> None:
        if self._in_doubt:
            self._part_checker.check_new_parts()
        contents = read_segment(segment)
        self._export_rescued_spans()  # left by a failed attempt
        unbuffered_frames = self._buffer_frames(segment.stem, contents.frames)
        row_counts = self._insert_frames(segment.stem, contents.frames)
        if unbuffered_frames:
            row_counts += self._insert_frames(f"{segment.stem}-unheld", unbuffered_frames)
        self._export_rescued_spans()
        self._exported_counts.update(row_counts)
        self._spool.remove_segment(segment, contents.damaged_bytes)

    def _buffer_frames(self, segment_name: str, frames: list[Frame]) -> list[Frame]:
        """Pass `frames` to the tail-sampling buffer, and return the spans that it could not store.

        The caller exports those directly, since only export frees space on a full disk.
        """
        try:
            self._spool.sampling_buffer.ingest_segment(segment_name, [*self._pending_keep_decisions, *frames])
        except (OSError, sqlite3.Error) as error:
            logger.warning(
                "cannot write to the tail-sampling buffer, so unsampled spans are exported: %s", error
            )
            self._pending_keep_decisions += _extract_block("alarms", frames, "alarms")
            return _extract_block("held", frames, "spans")
        self._pending_keep_decisions.clear()
        return []

    def _export_rescued_spans(self) -> None:
        while batch := self._spool.sampling_buffer.get_rescued_batch():
            row_counts = self._insert_frames(batch.token, batch.frames)
            self._spool.sampling_buffer.confirm_batch(batch)
            self._exported_counts.update(row_counts)

    def _insert_frames(self, token: str, frames: list[Frame]) -> Counter[str]:
        """Insert the rows of `frames`, idempotently under `token`, and return row counts by block name."""
        row_counts: Counter[str] = Counter()
        rejected_frames: list[Frame] = []
        reasons = []
        for name, table in TABLES_BY_BLOCK.items():
            if blocks := [(frame.received, frame.blocks[name]) for frame in frames if name in frame.blocks]:
                writer = TableWriter(self._clickhouse, table)
                requests = [(received, block.decompress_lines) for received, block in blocks]
                writer.write_batch(requests, token, in_doubt=self._in_doubt)
                row_counts[name] = sum(block.row_count for _, block in blocks) - len(writer.rejected_lines)
                if writer.rejected_lines:
                    rejected_frames += _build_dead_letter_frames(name, writer.rejected_lines)
                    reasons.append(f"{len(writer.rejected_lines)} refused by {writer.rejection_reason}")
        self._part_checker.check_new_parts()
        if rejected_frames:
            self._spool.write_dead_letter_batch(token, rejected_frames, "; ".join(reasons))
        return row_counts


def _extract_block(name: str, frames: list[Frame], new_name: str) -> list[Frame]:
    """Return the frames that have the block `name`, with only that block, under `new_name`."""
    matching_frames = (frame for frame in frames if name in frame.blocks)
    return [structs.replace(frame, blocks={new_name: frame.blocks[name]}) for frame in matching_frames]


def _build_dead_letter_frames(name: str, lines: list[bytes]) -> Iterator[Frame]:
    """Group rejected `lines` into one frame for each received time."""
    for received, group in groupby(lines, read_received_time):
        rows = list(group)
        yield Frame(b"", received, compress_blocks({name: RowBlock(b"".join(rows), len(rows))}))
