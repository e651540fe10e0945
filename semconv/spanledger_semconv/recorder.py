"""The entry point for agents: create one Recorder per process, and from it one Run per task."""

import atexit
import logging
import multiprocessing.util
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Self

from opentelemetry import trace
from opentelemetry.sdk.logs.export import LogRecordExporter
from opentelemetry.sdk.resources import Resource

from spanledger_semconv import attributes as keys
from spanledger_semconv._outbox.event import Attributes, encode_resource
from spanledger_semconv._outbox.queues import DiskStorage, MemoryStorage, OutboxFull
from spanledger_semconv._outbox.sender import Outbox
from spanledger_semconv._outbox.sequencer import EventSequencer
from spanledger_semconv.run import Decision, Effect, Run

__all__ = ["Decision", "Effect", "OutboxFull", "Recorder", "Run"]

FLUSH_TIMEOUT_SECONDS = 10.0

logger = logging.getLogger(__name__)
_recorders: weakref.WeakSet["Recorder"] = weakref.WeakSet()


def create_otlp_exporter() -> LogRecordExporter:
    """Create the SDK's OTLP log exporter, configured by the standard OTEL_EXPORTER_OTLP_* variables."""
    protocol = os.getenv("OTEL_EXPORTER_OTLP_LOGS_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    # Only the selected transport is imported. `lazy import` is not available on Python 3.11.
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import log_exporter as grpc

        return grpc.OTLPLogExporter()
    from opentelemetry.exporter.otlp.proto.http import log_exporter as http

    return http.OTLPLogExporter()


class Recorder:
    """Exports audit events as OTLP log records, bypassing the SDK's samplers and lossy queues.

    Recording never blocks on the network. Events are stored until the collector acknowledges them: in memory,
    or in the directory `outbox`, where they survive a process exit. `exporter` is a factory that is called
    once per process. `resource` defaults to that of the global tracer provider.
    """

    def __init__(
        self,
        *,
        outbox: str | os.PathLike[str] | None = None,
        exporter: Callable[[], LogRecordExporter] = create_otlp_exporter,
        resource: Resource | None = None,
    ) -> None:
        self._outbox_directory = None if outbox is None else Path(outbox).expanduser().absolute()
        self._create_exporter = exporter
        self._resource = resource
        self._fallback_resource = Resource.create()
        self._outbox_lock = threading.Lock()
        self._outbox: Outbox | None = None
        self._get_or_open_outbox()
        _recorders.add(self)
        atexit.register(self.close)

    def run(
        self,
        id: str | None = None,
        *,
        actor: str | None = None,
        agent: str | None = None,
        task: str | None = None,
        family: str | None = None,
        policy_version: str | None = None,
        attributes: Attributes | None = None,
    ) -> Run:
        """Return the Run with this `id`, which defaults to a random one.

        Use it as a context manager to record the run's start and end. Without `with`, it adds events to an
        existing run. The keyword arguments are set as attributes on every event of the run.
        """
        id = id or uuid.uuid4().hex
        shared_attributes = {
            keys.RUN_ID: id,
            keys.ACTOR_ID: actor,
            "gen_ai.agent.name": agent,
            keys.TASK_ID: task,
            keys.TASK_FAMILY: family,
            keys.POLICY_VERSION: policy_version,
            **(attributes or {}),
        }
        resource = self._resource or getattr(trace.get_tracer_provider(), "resource", self._fallback_resource)
        return Run(id, EventSequencer(self._get_or_open_outbox, encode_resource(resource), shared_attributes))

    def flush(self, timeout: float = FLUSH_TIMEOUT_SECONDS) -> bool:
        """Wait up to `timeout` seconds.

        Return True once the collector has acknowledged every finished event.
        """
        return self._get_or_open_outbox().flush(timeout)

    def close(self, timeout: float = FLUSH_TIMEOUT_SECONDS) -> bool:
        """Flush for up to `timeout` seconds and stop. Return True if every event was acknowledged.

        This is also called when the interpreter exits.
        """
        atexit.unregister(self.close)
        _recorders.discard(self)
        if self._outbox is None:
            return True
        self._worker_finalizer.cancel()
        unsent_count = self._outbox.close(timeout)
        if unsent_count and self._outbox_directory:
            logger.warning(
                "%d unacknowledged audit events remain in %s and will be sent on the next start",
                unsent_count,
                self._outbox_directory,
            )
        elif unsent_count:
            logger.error(
                "%d unacknowledged audit events were lost; Recorder(outbox=...) stores them on disk",
                unsent_count,
            )
        return not unsent_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_or_open_outbox(self) -> Outbox:
        with self._outbox_lock:
            if self._outbox is None:
                exporter = self._create_exporter()
                self._outbox = Outbox(
                    DiskStorage(self._outbox_directory) if self._outbox_directory else MemoryStorage(),
                    exporter,
                )
                # A worker forked by multiprocessing exits without running atexit handlers.
                self._worker_finalizer = multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            return self._outbox


def _reset_after_fork() -> None:
    """Detach a forked child from its parent's outboxes. The child opens its own when it first records."""
    for recorder in _recorders:
        if recorder._outbox:
            recorder._outbox.storage.close()
        recorder._outbox, recorder._outbox_lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
