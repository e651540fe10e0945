"""Exports events in the background, and deletes each one only after the collector acknowledges it.

The SDK's batch processor is unsuitable: it drops records when its queue is full and when an export fails.
"""

import logging
import threading
from collections import deque
from itertools import islice

from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.logs.export import LogRecordExporter, LogRecordExportResult

from spanledger_semconv._outbox.event import decode_event
from spanledger_semconv._outbox.queues import EventStorage
from spanledger_semconv.backoff import Backoff

MAX_BATCH_EVENTS = 512
MAX_BATCH_BYTES = 2 << 20  # a batch can exceed this by one event, and still fit gRPC's default 4 MiB
LINGER_SECONDS = 0.05  # delay before an export, so that a burst of events shares one request
EXPORT_BACKOFF = Backoff(initial_seconds=0.5, max_seconds=30.0, jitter=0.5)

logger = logging.getLogger(__name__)


class Outbox:
    """Exports the events in `storage` through `exporter`, in order, and retries until acknowledged.

    The constructor starts a daemon thread, which first sends any events that `storage` already contains.
    """

    def __init__(self, storage: EventStorage, exporter: LogRecordExporter) -> None:
        self.storage = storage
        self._exporter = exporter
        self._pending_names = deque(storage.list_names())
        self._staged_names: set[str] = set()
        self._is_accepting = True
        self._is_closed = False
        self._state_changed = threading.Condition()
        self._send_now = threading.Event()  # interrupts the linger delay and the backoff
        threading.Thread(target=self._send_until_closed, name="spanledger-outbox", daemon=True).start()

    def stage_event(self, name: str, data: bytes) -> None:
        """Store an event without queueing it for export.

        It is sent only if the outbox closes or the process dies before `enqueue_event` replaces it.
        """
        with self._state_changed:
            self._store_event(name, data)
            self._staged_names.add(name)

    def enqueue_event(self, name: str, data: bytes) -> None:
        """Store an event, replacing any staged event with this `name`, and queue it for export."""
        with self._state_changed:
            self._store_event(name, data)
            self._staged_names.discard(name)
            self._pending_names.append(name)
            self._state_changed.notify_all()

    def flush(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for every queued event to be acknowledged. Return False on timeout."""
        with self._state_changed:
            if self._pending_names:
                self._send_now.set()
            return self._state_changed.wait_for(lambda: not self._pending_names, timeout)

    def close(self, timeout: float) -> int:
        """Queue any staged events, flush for up to `timeout` seconds, and stop.

        Returns the number of unacknowledged events.
        """
        with self._state_changed:
            if not self._is_accepting:
                return len(self._pending_names)
            self._is_accepting = False
            self._pending_names += sorted(self._staged_names)
            self._state_changed.notify_all()
            self.flush(timeout)
            self._is_closed = True
            self._state_changed.notify_all()
            self._send_now.set()
            self.storage.close()
        self._exporter.shutdown()
        return len(self._pending_names)

    def _store_event(self, name: str, data: bytes) -> None:
        if not self._is_accepting:
            raise RuntimeError("the Recorder is closed")
        self.storage.write(name, data)

    def _send_until_closed(self) -> None:
        failure_count = 0
        while True:
            with self._state_changed:
                self._state_changed.wait_for(lambda: self._pending_names or self._is_closed)
            if len(self._pending_names) < MAX_BATCH_EVENTS:
                self._send_now.wait(LINGER_SECONDS)
            if self._is_closed:
                return
            self._send_now.clear()
            try:
                is_acknowledged = self._send_batch()
            except Exception:
                logger.exception("failed to export audit events; they remain in the outbox for a retry")
                is_acknowledged = False
            if is_acknowledged:
                failure_count = 0
            else:
                failure_count += 1
                self._send_now.wait(EXPORT_BACKOFF.get_delay(failure_count))

    def _send_batch(self) -> bool:
        """Export the oldest queued events and delete them. Return False if the export failed."""
        batch = self._read_batch()
        if batch and self._exporter.export(list(batch.values())) != LogRecordExportResult.SUCCESS:
            return False
        with self._state_changed:
            # After close(), another process may own the storage directory.
            for name in () if self._is_closed else batch:
                self.storage.remove_event(name)
                self._pending_names.popleft()
            self._state_changed.notify_all()
        return True

    def _read_batch(self) -> dict[str, ReadableLogRecord]:
        with self._state_changed:
            names = list(islice(self._pending_names, MAX_BATCH_EVENTS))
        batch, batch_bytes = {}, 0
        for name in names:
            try:
                data = self.storage.read(name)
                batch[name] = decode_event(data)
            except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
                logger.error("skipping unreadable outbox event %s, which is not deleted: %s", name, error)
                with self._state_changed:
                    self._pending_names.remove(name)
                continue
            batch_bytes += len(data)
            if batch_bytes > MAX_BATCH_BYTES:
                break
        return batch
