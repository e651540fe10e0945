"""A fake OTLP/HTTP collector for the semconv tests, and the environment for agent subprocesses."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest


def build_agent_environment(endpoint, **extra_variables):
    """Return an environment that exports only to `endpoint`, with frameworks' vendor telemetry disabled."""
    excluded_prefixes = ("OTEL_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_")
    return {
        **{key: value for key, value in os.environ.items() if not key.startswith(excluded_prefixes)},
        "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
        "LANGSMITH_TRACING": "false",
        "LANGSMITH_ENDPOINT": endpoint,
        "LOGFIRE_SEND_TO_LOGFIRE": "false",
        "DO_NOT_TRACK": "1",
        **extra_variables,
    }


def _decode_value(value):
    kind = value.WhichOneof("value")
    return (
        [_decode_value(item) for item in value.array_value.values]
        if kind == "array_value"
        else getattr(value, kind)
    )


def _decode_events(body):
    for group in ExportLogsServiceRequest.FromString(body).resource_logs:
        resource = {pair.key: _decode_value(pair.value) for pair in group.resource.attributes}
        for scope in group.scope_logs:
            for record in scope.log_records:
                attributes = {pair.key: _decode_value(pair.value) for pair in record.attributes}
                yield {**attributes, "record": record, "resource": resource}


@contextmanager
def run_log_sink():
    """Serve OTLP logs on loopback, and respond with the HTTP status `sink.status`.

    Each event is appended as a dict to `sink.events` if the status is 200, else to `sink.rejected_events`.
    """
    sink = SimpleNamespace(status=200, events=[], rejected_events=[], request_received=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status = sink.status
            body = self.rfile.read(int(self.headers["content-length"]))
            (sink.events if status == 200 else sink.rejected_events).extend(_decode_events(body))
            self.send_response(status)
            self.send_header("content-length", "0")
            self.end_headers()
            sink.request_received.set()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        sink.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield sink
        finally:
            server.shutdown()
