"""Test telemetry for erasure, holds and retention, and a WriterContext that needs no server."""

import os
from contextlib import contextmanager

from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.records import Encoding, Signal
from spanledger_server.app.root import open_writer
from spanledger_server.data_directory import DataDir
from tests.support.otlp import make_chat_span, make_tool_span, make_traces


def make_run_traces(run_id, trace_id=None, person="someone@example.com", **attributes):
    """Return a tool call that names `run_id`, and a model call that only shares its trace."""
    trace_id = trace_id or os.urandom(16)
    identity = {"user.email": person}
    tool_attributes = (
        {"spanledger.run.id": run_id, "gen_ai.tool.call.arguments": f"notes of {run_id}"}
        | identity
        | attributes
    )
    return make_traces(
        make_tool_span("rm", tool_attributes, trace_id=trace_id),
        make_chat_span(attributes=identity, trace_id=trace_id),
    )


def make_traces_request(message):
    return OtlpRequest(Signal.TRACES, Encoding.PROTOBUF, message.SerializeToString())


@contextmanager
def open_locked_writer(path, clickhouse=None):
    """Yield a WriterContext under the write lock. It uses `clickhouse`, if given, and starts no engine."""
    data_dir = DataDir(path)
    data_dir.ensure_layout()
    flags = {"clickhouse.url": clickhouse and clickhouse.url}
    with data_dir.try_acquire_write_lock(), open_writer(data_dir, flags=flags) as writer:
        yield writer
