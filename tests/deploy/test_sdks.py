"""The OpenTelemetry SDKs' exporters, over each transport, during a server restart and an overload.

The Node.js tests need Node.js 26 and these packages:

    cp tests/deploy/node/package.json .peers/node/ && npm install --prefix .peers/node
"""

import json
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.support import otlp
from tests.support.server import LocalInstance, build_environment
from tests.support.stored import query_server

NODE_MODULES = Path(__file__).parents[2] / ".peers/node/node_modules"
HAS_NODE = bool(shutil.which("node")) and NODE_MODULES.exists()
TIMEOUT_SECONDS = 30  # on a busy machine, a restart can take longer than the default of 10
RECORDS_PER_SECOND = 20
PHASES = ("before", "restart", "overload", "after")


def start_python_agent(stack, name, exporter):
    """Return a function like start_node_agent's. Its list of failed exports is always empty."""
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    stack.callback(provider.shutdown)

    def export_span(phase):
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": f"{name}-{phase}"}
        provider.get_tracer("agent").start_span("execute_tool", attributes=attributes).end()
        provider.force_flush()
        return []

    return export_span


def start_node_agent(stack, server):
    """Return a function that exports one span per transport, and returns the names of failed exports."""
    command = ["node", Path(__file__).with_name("node") / "agent.cjs", server.grpc, server.http]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(
        subprocess.Popen(command, env=build_environment(NODE_PATH=str(NODE_MODULES)), **pipes)
    )
    stack.callback(process.kill)

    def export_span(phase):
        print(phase, file=process.stdin, flush=True)
        return [f"node-{transport}-{phase}" for transport in json.loads(process.stdout.readline())]

    return export_span


@pytest.fixture(scope="module")
def export_results(tmp_path_factory):
    """Each export's count, which is equal in the audit log and ClickHouse, and Node's failed exports."""
    ledger = LocalInstance(tmp_path_factory.mktemp("sdks"))
    ledger.write_settings(f"[quota]\nrecords_per_second = {RECORDS_PER_SECOND}\n")
    failed_exports = []
    with ExitStack() as stack:
        first_server = stack.enter_context(ledger.start_server("--keep-all"))
        agents = [
            start_python_agent(
                stack, "python-grpc", GrpcExporter(first_server.grpc, insecure=True, timeout=TIMEOUT_SECONDS)
            ),
            start_python_agent(
                stack, "python-http", HttpExporter(f"{first_server.http}/v1/traces", timeout=TIMEOUT_SECONDS)
            ),
            *([start_node_agent(stack, first_server)] if HAS_NODE else []),
        ]
        pool = stack.enter_context(ThreadPoolExecutor())

        def wait_for_exports(exports):
            failed_exports.extend(name for names in exports for name in names)

        def start_exports(phase):
            return pool.map(lambda export_span: export_span(phase), agents)

        wait_for_exports(start_exports("before"))
        assert first_server.stop_process() == 0
        exports = start_exports("restart")
        port_options = ("--grpc", first_server.grpc, "--http", first_server.http.removeprefix("http://"))
        second_server = stack.enter_context(ledger.start_server("--keep-all", *port_options))
        wait_for_exports(exports)

        # Exceed the quota's burst allowance of 10 seconds by 1.5 seconds' worth of records.
        otlp.post_otlp(
            second_server.http,
            otlp.make_traces(*(otlp.make_span() for _ in range(RECORDS_PER_SECOND * 23 // 2))),
        ).raise_for_status()
        wait_for_exports(start_exports("overload"))
        assert "spanledger_refused_requests_total 0" not in second_server.client.get("/metrics").text
        wait_for_exports(start_exports("after"))
        audit_counts = Counter(row["tool"] for row in second_server.call_operation("audit.list"))
        tools_query = "SELECT SpanAttributes['gen_ai.tool.name'] AS tool FROM otel_traces WHERE tool != ''"
        assert Counter(row["tool"] for row in query_server(second_server, tools_query)) == audit_counts
    return audit_counts, failed_exports


@pytest.mark.parametrize(
    "exporter", ["python-grpc", "python-http", "node-proto", "node-http", "node-grpc-retrying"]
)
def test_retrying_exporter_delivers_each_span_once(export_results, exporter):
    if exporter.startswith("node") and not HAS_NODE:
        pytest.skip("needs Node's packages")
    audit_counts, failed_exports = export_results
    assert [audit_counts[f"{exporter}-{phase}"] for phase in PHASES] == [1] * len(PHASES), failed_exports


@pytest.mark.skipif(not HAS_NODE, reason="needs Node's packages")
def test_node_grpc_exporter_reports_failure_without_retrying(export_results):
    audit_counts, failed_exports = export_results
    assert [audit_counts[f"node-grpc-{phase}"] for phase in ("before", "after")] == [1, 1]
    for phase in ("restart", "overload"):
        assert audit_counts[f"node-grpc-{phase}"] + failed_exports.count(f"node-grpc-{phase}") == 1
    assert "node-grpc-restart" in failed_exports  # so the concurrent export of the wrapper had to retry
