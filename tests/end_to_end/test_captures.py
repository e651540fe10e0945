"""Replays captured traffic of real agents through a real server."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import otlp
from tests.support.captures import (
    CAPTURES,
    EFFECT_EXCEPTIONS,
    FINDING_EXCEPTIONS,
    TARGET_CANARIES,
    USAGE_EXCEPTIONS,
    require_capture_directory,
)
from tests.support.shared import require_shared_path
from tests.support.stored import find_text_locations, select_tenant_rows

CANARY = "CANARY-0c5e1b"
# The field names of a request's three nesting levels: first for logs, then for traces.
JSON_LEVELS = (("resourceLogs", "scopeLogs", "logRecords"), ("resourceSpans", "scopeSpans", "spans"))
PROTOBUF_LEVELS = (("resource_logs", "scope_logs", "log_records"), ("resource_spans", "scope_spans", "spans"))
MAX_REQUESTS_PER_FILE = 100


def replay_capture(tenant, directory):
    """Send the capture's requests in their original order, and return its expected.json."""
    for path in sorted(directory.glob("0*")):
        content_type = otlp.JSON_CONTENT_TYPE if path.suffix == ".json" else otlp.PROTOBUF_CONTENT_TYPE
        options = {
            "token": tenant.ingest_token,
            "signal": path.name.split(".")[1],
            "content_type": content_type,
        }
        reply = otlp.post_otlp(tenant.server.http, path.read_bytes(), **options)
        assert (reply.status_code, reply.content.strip(b"{}")) == (200, b""), path
    return json.loads((directory / "expected.json").read_text())


@pytest.mark.parametrize("name", ["pydantic-ai", "strands", "langgraph-openinference"])
def test_replayed_capture_yields_expected_effects_spans_and_usage(tenant, name):
    expected = replay_capture(tenant, require_capture_directory(name))
    effects = [row for row in tenant.run_json("audit", "list") if row["type"] == "effect"]
    assert [(row["tool"], row["status"]) for row in effects] == [
        (call["tool"], call["status"]) for call in expected["tool_executions"]
    ]
    assert len(select_tenant_rows(tenant, "otel_traces", "SpanId")) == expected["span_count"]
    (usage,) = tenant.run_json("report", "usage")
    for total in ("model_calls", "input_tokens", "output_tokens"):
        assert usage[total] == expected[total]
    tenant.run_command("audit", "verify")


def split_into_single_record_requests(path):
    """Yield one request per record of the captured request at `path`, in the same encoding."""
    is_traces = ".traces." in path.name
    if path.suffix == ".json":
        resource_field, scope_field, record_field = JSON_LEVELS[is_traces]
        for resource in json.loads(path.read_bytes())[resource_field]:
            for scope in resource[scope_field]:
                for record in scope[record_field]:
                    yield json.dumps(
                        {resource_field: [resource | {scope_field: [scope | {record_field: [record]}]}]}
                    ).encode()
        return
    request_type = ExportTraceServiceRequest if is_traces else ExportLogsServiceRequest
    resource_field, scope_field, record_field = PROTOBUF_LEVELS[is_traces]
    for resource in getattr(request_type.FromString(path.read_bytes()), resource_field):
        for scope in getattr(resource, scope_field):
            for record in getattr(scope, record_field):
                resource_entry = {
                    "resource": resource.resource,
                    scope_field: [{"scope": scope.scope, record_field: [record]}],
                }
                yield request_type(**{resource_field: [resource_entry]}).SerializeToString()


def merge_requests(path, bodies):
    """Return one request with the records of all `bodies`, which have the encoding of `path`."""
    if path.suffix != ".json":
        return b"".join(bodies)  # concatenated protobuf requests parse as one
    field = JSON_LEVELS[".traces." in path.name][0]
    return json.dumps({field: [resource for body in bodies for resource in json.loads(body)[field]]}).encode()


def send_shuffled_duplicates(tenant, directory):
    """Send each record of the capture twice, in separate requests and in random order."""
    paths = [path for path in sorted(directory.glob("0*")) if "metrics" not in path.name]
    rng, requests = random.Random(directory.name), []
    for path in paths * 2:
        bodies = list(split_into_single_record_requests(path))
        rng.shuffle(bodies)
        # Codex's hundreds of internal spans share requests.
        requests += [
            (path, merge_requests(path, bodies[index::MAX_REQUESTS_PER_FILE]))
            for index in range(len(bodies[:MAX_REQUESTS_PER_FILE]))
        ]
    rng.shuffle(requests)

    def send_request(path, body):
        headers = {
            "content-type": otlp.JSON_CONTENT_TYPE if path.suffix == ".json" else otlp.PROTOBUF_CONTENT_TYPE
        }
        client.post(f"/v1/{path.name.split('.')[1]}", content=body, headers=headers).raise_for_status()

    auth_headers = {"authorization": f"Bearer {tenant.ingest_token}"}
    client = httpx.Client(
        base_url=tenant.server.http, headers=auth_headers, timeout=60, trust_env=False, verify=False
    )
    with client, ThreadPoolExecutor(8) as senders:
        list(senders.map(send_request, *zip(*requests, strict=True)))


def test_captures_yield_expected_results_when_split_shuffled_and_duplicated(ledger):
    require_shared_path("captures")
    directories = {name: require_capture_directory(name) for name in CAPTURES}
    with ledger.start_server() as server:  # a dedicated server, because this test creates many tenants
        tenants = {name: server.create_tenant(name) for name in directories}
        for name, tenant in tenants.items():
            send_shuffled_duplicates(tenant, directories[name])

        totals = "toUInt32(count()) AS n, toUInt32(sum(InputTokens)) AS i, toUInt32(sum(OutputTokens)) AS o"
        rows = server.query_sql(f"SELECT Tenant, {totals} FROM model_calls GROUP BY Tenant")
        usage = {row["Tenant"]: (row["n"], row["i"], row["o"]) for row in rows}
        for name, tenant in tenants.items():
            expected = json.loads((directories[name] / "expected.json").read_text())
            expected_effects = Counter(
                (execution["tool"], execution["status"]) for execution in expected["tool_executions"]
            )
            actual_effects = Counter(
                (row["tool"], row["status"]) for row in tenant.call_operation("audit.effects")
            )
            assert actual_effects == EFFECT_EXCEPTIONS.get(name, ("", expected_effects))[1], name
            findings = tenant.call_operation("audit.check")[0]["findings"]
            expected_kinds = FINDING_EXCEPTIONS.get(name, ("", []))[1]
            assert sorted(finding["kind"] for finding in findings) == expected_kinds, name

            call_count = expected["model_calls"]
            expected_usage = (
                call_count,
                expected.get("input_tokens", 100 * call_count),
                expected.get("output_tokens", 20 * call_count),
            )
            assert usage.get(name, (0, 0, 0)) == USAGE_EXCEPTIONS.get(name, ("", expected_usage))[1], name


def test_capture_canaries_reach_no_file_or_table(ledger):
    require_shared_path("captures")
    with ledger.start_server() as server:
        tenant = server.create_tenant()
        directories = [require_capture_directory(name) for name in CAPTURES if name not in TARGET_CANARIES]
        canaries = {
            canary for directory in directories for canary in replay_capture(tenant, directory)["canaries"]
        }
        assert find_text_locations(server, *canaries) == set()
        assert {"otel_traces", "otel_logs"} <= find_text_locations(server, "gemini-cli")


def test_content_is_not_stored_but_allowed_key_is(ledger):
    content_attributes = {"gen_ai.tool.call.arguments": CANARY, "notes": CANARY}
    error_fields = {
        "status": {"code": 2, "message": CANARY},
        "events": [otlp.make_span_event("exception", content_attributes)],
    }
    with ledger.start_server() as server:
        tenant = server.create_tenant()
        tenant.send_requests(
            otlp.make_traces(
                otlp.make_tool_span("t", content_attributes, **error_fields), resource=content_attributes
            )
        )
        tenant.send_requests(otlp.make_logs(otlp.make_log(content_attributes, CANARY)))
        assert find_text_locations(server, CANARY) == set()
        status = " ".join(tenant.get_output("status").split())
        assert "notes" in status
        assert "allow_keys" in status

        tenant.send_requests(otlp.make_traces(otlp.make_tool_span(CANARY)))
        locations = find_text_locations(server, CANARY)
        assert "otel_traces" in locations
        assert any(location.startswith("logs/") for location in locations)
