"""The child process of a `Function` agent. It runs one trial at a time.

Requests arrive on standard input. Telemetry and replies share standard output. Each message is MessagePack
with a length prefix.
"""

import asyncio
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, BinaryIO

from msgspec import Struct, json, msgpack

# Lazy, so that they load from the parent's sys.path and only after the agent's module.
lazy from opentelemetry import logs, trace
lazy from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
lazy from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
lazy from opentelemetry.sdk.logs import LoggerProvider
lazy from opentelemetry.sdk.trace import TracerProvider

from spanledger_evals.user_code import load_module

WORKER_PATH_VARIABLE = "SPANLEDGER_EVAL_WORKER"  # set in workers only, to the parent's sys.path
_LENGTH_BYTES = 4


class Export(Struct, tag=True):
    """One OTLP request, in protobuf."""

    signal: str
    payload: bytes


class Reply(Struct, tag=True):
    """The result of a trial. The first Reply instead reports whether the agent could be imported."""

    output: str = ""
    error: str | None = None
    latency_ms: float = 0.0
    reusable: bool = True  # false if a span is still open, since its work could leak into the next trial


def encode_frame(message: object) -> bytes:
    data = msgpack.encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def pop_frame(buffer: bytearray) -> bytes | None:
    """Remove and return the first message in `buffer`, or return None if it is incomplete."""
    end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])
    if len(buffer) < end:
        return None
    data = bytes(buffer[_LENGTH_BYTES:end])
    del buffer[:end]
    return data


class _MessageWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = threading.Lock()

    def send_message(self, message: Export | Reply) -> None:
        with self._lock:
            self._file.write(encode_frame(message))
            self._file.flush()


class _ForwardingProcessor:
    """A span and log processor that sends each record at once, so that a kill loses no ended span."""

    def __init__(self, writer: _MessageWriter) -> None:
        self.open_span_count = 0
        self._writer = writer
        # Resolve the lazy imports now, so that they do not count toward the first trial's latency.
        self._encode_spans, self._encode_logs = encode_spans, encode_logs

    def on_start(self, span: Any, parent_context: object = None) -> None:
        self.open_span_count += 1

    def on_end(self, span: Any) -> None:
        self.open_span_count -= 1
        self._writer.send_message(Export("traces", self._encode_spans([span]).SerializeToString()))

    def on_emit(self, record: Any) -> None:
        self._writer.send_message(Export("logs", self._encode_logs([record]).SerializeToString()))

    def __getattr__(self, hook: str) -> Callable[..., bool]:
        return lambda *args, **kwargs: True  # the SDK's other hooks are no-ops


def _add_to_global_providers(processor: Any) -> None:
    """Add `processor` to the global providers, creating those that the agent has not set."""
    if not isinstance(tracer_provider := trace.get_tracer_provider(), TracerProvider):
        trace.set_tracer_provider(tracer_provider := TracerProvider())
    tracer_provider.add_span_processor(processor)
    if not isinstance(logger_provider := logs.get_logger_provider(), LoggerProvider):
        logs.set_logger_provider(logger_provider := LoggerProvider())
    logger_provider.add_log_record_processor(processor)


def _find_providers() -> list[Any]:
    """Return every SDK provider. One that is not global exports by itself, but must be flushed."""
    return [
        instance
        for instance in gc.get_objects()
        if issubclass(type(instance), TracerProvider | LoggerProvider)
    ]


@functools.cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()  # shared by all trials, since an agent's clients are bound to it


def _call_agent(agent: Callable[[Any], Any], request: Any) -> Reply:
    start_time = time.perf_counter()
    try:
        answer = agent(request)
        if isinstance(answer, Awaitable):
            answer = _get_event_loop().run_until_complete(answer)
        if not isinstance(answer, str | None):
            answer = json.encode(answer, enc_hook=str).decode()
        reply = Reply(_replace_surrogates(answer or ""))
    except Exception as error:
        reply = Reply(error=_format_error(error))
    reply.latency_ms = (time.perf_counter() - start_time) * 1000
    return reply


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def _format_error(error: Exception) -> str:
    return _replace_surrogates(f"{type(error).__name__}: {error}")


def main(target: str) -> None:
    """Import the function `target`, and call it for each request until standard input closes."""
    # Move the pipes to new descriptors. The agent reads /dev/null, and its output goes to standard error.
    requests, writer = os.fdopen(os.dup(0), "rb"), _MessageWriter(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:] = os.environ[WORKER_PATH_VARIABLE].split(os.pathsep)
    module, _, name = target.rpartition(":")
    try:
        agent: Any = functools.reduce(getattr, name.split("."), load_module(module))
    except Exception as error:
        writer.send_message(Reply(error=_format_error(error)))
        return
    processor = _ForwardingProcessor(writer)
    _add_to_global_providers(processor)
    writer.send_message(Reply())
    providers: list[Any] = []
    while length_prefix := requests.read(_LENGTH_BYTES):
        reply = _call_agent(agent, msgpack.decode(requests.read(int.from_bytes(length_prefix))))
        providers = providers or _find_providers()
        for provider in providers:
            provider.force_flush()
        reply.reusable = processor.open_span_count <= 0
        writer.send_message(reply)


if __name__ == "__main__":
    main(sys.argv[1])
