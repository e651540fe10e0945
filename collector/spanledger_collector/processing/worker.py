"""The code that runs in an ingest worker process."""

import threading
from collections.abc import Callable

from msgspec import msgpack

from spanledger_collector.limits.memory import TRIM_THRESHOLD_BYTES, configure_allocator, trim_heap
from spanledger_collector.processing.pipeline import PrepareJob
from spanledger_collector.processing.request import prepare_request

_TRIM_DELAY_SECONDS = 1  # by then the reply has been sent, and it and the payload have been freed

# MessagePack, because pickle takes three times as long over the many small objects.
_encode_reply = msgpack.Encoder().encode


def create_handler() -> Callable[[PrepareJob, bytes], bytes]:
    """Initialize the process, and return the handler for WorkerProcess."""
    configure_allocator()
    return _handle_job


def _handle_job(job: PrepareJob, payload: bytes) -> bytes:
    """Return the encoded PreparedRequest. `payload` is sent apart from `job`, since pickle would copy it."""
    job.request = job.request._replace(payload=payload)
    try:
        return _encode_reply(prepare_request(job))
    finally:
        if len(payload) >= TRIM_THRESHOLD_BYTES:
            threading.Timer(_TRIM_DELAY_SECONDS, trim_heap).start()
