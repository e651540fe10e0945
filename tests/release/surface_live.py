"""Collect the names that only a running server shows, through its HTTP API and its commands."""

import json
import os
import socket
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.release.surface_keys import list_value_paths
from tests.support import otlp
from tests.support.console import sign_in_client
from tests.support.server import LocalInstance, parse_rows, wait_until
from tests.support.webhook import run_webhook_server

VERSIONS = {"baseline": "1.0", "candidate": "2.0"}
SETTINGS = """
[alerts]
webhook = "{webhook_url}"
every_seconds = 86400
rules.policy-violations.settle_seconds = 0
"""
PEER_SETTINGS = """
[clickhouse]
url = "{unreachable_url}"
[collectors]
urls = ["{own_url}", "{unreachable_url}"]
own = "{own_url}"
secret_file = "secret"
"""
CASE_FILE = {"cases": [{"caseId": "echo", "inputConversation": [{"role": "user", "content": "Hello."}]}]}


@contextmanager
def start_populated_server(working_directory):
    """Start a server whose tenant has data for every report, console page and kind of feed line."""
    ledger = LocalInstance(working_directory / "data")
    with run_webhook_server() as receiver:
        ledger.write_settings(SETTINGS.format(webhook_url=receiver.url))
        with ledger.start_server("--keep-all") as server:
            tenant = server.create_tenant("surface")
            for version in VERSIONS.values():
                tenant.send_requests(
                    *(_build_run(f"{name}-{version}", version, name) for name in ("success", "failure"))
                )
            tenant.send_requests(_build_run("erased", "1.0", "success"))
            tenant.call_operation("audit.erase", run="erased", reason="test")
            _append_findings(tenant)
            tenant.call_operation("set.create", set="incidents", purpose="regression")
            tenant.call_operation("canary.check", **VERSIONS)
            case_path, result_path = working_directory / "cases.json", working_directory / "result.json"
            case_path.write_text(json.dumps(CASE_FILE))
            tenant.run_command(
                "eval", "run", case_path, "--command=cat", "--audit", "--report-json", result_path, code=None
            )
            placeholders = {
                "TENANT": tenant.name,
                "RUN_ID": "failure-2.0",
                "SET_NAME": "incidents",
                "CANDIDATE_ID": tenant.call_operation("candidate.collect", run="failure-2.0")[0]["id"],
                "RESULT_INDEX": str(tenant.call_operation("eval.results")[0]["index"]),
            }
            yield SimpleNamespace(
                server=server,
                tenant=tenant,
                receiver=receiver,
                placeholders=placeholders,
                result_path=result_path,
            )


def _append_findings(tenant):
    """Avoid the timer's 60 s delay: `audit.retire` first logs findings older than the `audit` period."""
    time.sleep(1.1)
    tenant.call_operation("retention.set", periods={"audit": 1, "extended": 10**9}, reason="test")
    tenant.call_operation("audit.retire", dry_run=True)
    tenant.call_operation("retention.set", periods={"audit": 10**8}, reason="test")


def _build_run(run_id, version, outcome):
    """Build a run with a model call, a verification, and a tool call that was denied and still executed."""
    trace_id, start = os.urandom(16), time.time_ns() - 60 * 10**9

    def build_fields(second):
        begin = start + second * 10**9
        return {"trace_id": trace_id, "start_time_unix_nano": begin, "end_time_unix_nano": begin + 10**8}

    def build_event(second, event_type, attributes):
        common = {"spanledger.event.type": event_type, "spanledger.actor.id": "agent:test"}
        return otlp.make_span(event_type, common | attributes, **build_fields(second))

    call = {"gen_ai.tool.name": "shell", "gen_ai.tool.call.id": run_id}
    verification = {"spanledger.verifier.name": "tests", "spanledger.resource.version": "a"}
    return otlp.make_traces(
        otlp.make_chat_span(attributes={"spanledger.cost.usd": 0.5}, **build_fields(0)),
        build_event(1, "policy", call | {"spanledger.decision.outcome": "deny"}),
        build_event(2, "effect", call | {"spanledger.effect.targets": ["s3://bucket"]}),
        build_event(3, "verification", verification | {"spanledger.event.status": "ok"}),
        build_event(4, "run.end", {"spanledger.run.outcome": outcome}),
        resource={
            "service.version": version,
            "spanledger.run.id": run_id,
            "spanledger.task.id": "task",
            "spanledger.task.family": "family",
        },
    )


def list_reports(live, released_names):
    """No operation lists the traits of `--has`, so each released trait is requested."""
    live.tenant.call_operation("report", name="overview")  # Waits for the summaries.
    for report in live.tenant.call_operation("report.list"):
        name = report["name"]
        yield name
        yield from (f"{name} group {group}" for group in report["groups"])
        yield from (f"{name} filter {key}" for key in report["filters"])
        for row in live.tenant.call_operation(
            "report", name=name, wait=False, **VERSIONS if name == "compare" else {}
        ):
            yield from (f"{name} column {key}" for key in row)
    for row in live.tenant.call_operation("report", name="completeness"):
        yield "completeness"
        yield from (f"completeness column {key}" for key in row)
    token = live.tenant.create_token("viewer")
    for name in released_names:
        trait = name.removeprefix("runs has ")
        if (
            trait != name
            and live.server.post_api("report", token, name="runs", has=trait, wait=False).is_success
        ):
            yield name


def list_untyped_response_keys(live):
    """The response keys that have no msgspec type, from real responses."""
    for operation, arguments in (("audit.list", {"all": True}), ("report.list", {}), ("canary.list", {})):
        for row in live.tenant.call_operation(operation, **arguments):
            yield from (f"{operation} {path}" for path in list_value_paths(row))
    token = live.tenant.create_token("viewer")
    for response in (
        live.server.post_api("status", "invalid"),
        live.server.post_api("audit.list", token),
        live.server.post_api("unknown", token),
        live.server.post_api("status", token, unknown=1),
        live.server.post_api("status", token, tenant="x" * (1 << 20)),
        live.server.post_api(
            "set.create", live.tenant.create_token("approver"), set="incidents", purpose="regression"
        ),
    ):
        yield from list_value_paths(response.json())
        yield f"error.kind={response.json()['error']['kind']} status={response.status_code}"


def list_feed_keys(live):
    token = live.tenant.create_token("auditor")
    live.server.post_api("audit.list", token).raise_for_status()  # Appends an access entry.
    for line in parse_rows(live.server.post_api("audit.tail", token)):
        yield from (f"{line['kind']} {path}" for path in list_value_paths(line))
    for line in parse_rows(live.server.post_api("audit.tail", token, ocsf=True)):
        yield from (f"ocsf-{line['class_uid']} {path}" for path in list_value_paths(line | {"unmapped": {}}))


def list_alert_names(live):
    yield from (f"rule {status['rule']}" for status in live.tenant.call_operation("alert.check"))
    for notice in wait_until(lambda: live.receiver.get_accepted_by_rule("policy-violations")):
        yield from (f"webhook {path}" for path in list_value_paths(notice))


def list_eval_protocol_keys(live):
    """The agent was `cat`, so the trial's output is the request that the agent received."""
    result = json.loads(live.result_path.read_text())
    request = json.loads(result["cases"][0]["trials"][0]["output"])
    yield from (f"agent-request {path}" for path in list_value_paths(request))
    labels = {"labels": [{"caseId": "echo", "trial": 1, "passed": True}]}
    labels_path = live.result_path.with_name("labels.json")
    labels_path.write_text(json.dumps(labels))
    arguments = ("eval", "agreement", live.result_path, labels_path, "--min", 0)
    if LocalInstance(live.server.path).run_command(*arguments, code=None).returncode == 0:
        yield from (f"labels-file {path}" for path in list_value_paths(labels))


def list_sql_names(live):
    for row in live.server.query_sql(
        "SELECT table, name FROM system.columns WHERE database = currentDatabase()"
    ):
        yield row["table"]
        yield f"{row['table']} {row['name']}"


def list_routes(live, released_names):
    """Request each released `PORT METHOD PATH`, and yield those that the server routes.

    A GET of a console page must succeed. Any other request lacks valid arguments or the required role,
    so it changes nothing, and must only not be answered with 404 or 405.
    """
    origins = {"console": live.server.console, "otlp": live.server.http}
    # The API reports a GET of a POST-only operation as 400, but only to a role that may call it.
    tokens = [live.tenant.create_token(role) for role in ("admin", "ingest")]
    tokens += [live.server.create_token(role) for role in ("operator", "sql")]
    with closing(sign_in_client(live.tenant)) as browser:
        # /sign-out ends the session, so it is requested last.
        for name in sorted(released_names, key=lambda name: name.endswith("/sign-out")):
            port, method, path = name.split()
            for placeholder, value in live.placeholders.items():
                path = path.replace(placeholder, value)
            url = origins[port] + path
            if path.startswith("/api/"):
                is_routed = _accepts_api_get(live.server.client, url, tokens)
            else:
                response = browser.request(method, url, headers={"sec-fetch-site": "same-origin"})
                is_page = method == "GET" and path.startswith("/t/")
                is_routed = response.is_success if is_page else response.status_code not in (404, 405)
            if is_routed:
                yield name


def _accepts_api_get(client, url, tokens):
    """Return whether the request reaches argument validation, which rejects it."""
    return any(
        "unknown_argument" in client.get(f"{url}?unknown_argument=1", auth=httpx.BasicAuth("", token)).text
        for token in tokens
    )


def list_metrics(working_directory):
    """Scrape a collector that has a peer, since `spanledger_sibling_up` has no sample without one.

    The peer's and ClickHouse's URLs name sockets that are bound and not listening, so connections fail.
    """
    ledger = LocalInstance(working_directory / "data")
    with socket.socket() as own_socket, socket.socket() as unreachable_socket:
        urls = {}
        for name, bound_socket in (("own_url", own_socket), ("unreachable_url", unreachable_socket)):
            bound_socket.bind(("127.0.0.1", 0))
            urls[name] = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        ledger.write_settings(PEER_SETTINGS.format(**urls))
        (ledger.path / "secret").write_text("0" * 64)
        with ledger.start_server() as server:
            exposition = server.client.get("/metrics").raise_for_status().text
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            yield f"{sample.name} type={family.type}"
            yield from (f"{sample.name} label={label}" for label in sample.labels)
