"""Two real collectors that share one ClickHouse."""

import itertools
import json
import os
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from spanledger_audit.exporter import write_export
from spanledger_audit.store.reader import LogReader
from spanledger_storage import ClickHouse
from spanledger_storage.settings import ClickHouseSettings
from tests.support.collectors import CollectorCluster
from tests.support.ledger import directory_contains_text
from tests.support.otlp import (
    make_chat_span,
    make_log,
    make_logs,
    make_span,
    make_tool_span,
    make_traces,
    post_otlp,
)
from tests.support.sampling import (
    DENIAL_ATTRIBUTES,
    PARENT_SPAN_ID,
    make_child_span,
    make_root_span,
    make_trace_id,
    make_unsampled_trace_id,
)
from tests.support.server import TenantClient, run_spanledger, wait_until

SAMPLING_SETTINGS = "[tenants.sampled.sampling]\nspans_per_second = 1\nburst_seconds = 1\n"
VAULT_SETTINGS = '[tenants.vaulted.privacy]\nvault = "all"\n'


@pytest.fixture(scope="module")
def database(engine, tmp_path_factory):
    settings = ClickHouseSettings(f"{engine.url}_{uuid.uuid4().hex}")
    with ClickHouse(tmp_path_factory.mktemp("database"), settings) as client:
        yield client
    engine.execute_statement(f"DROP DATABASE IF EXISTS {client.database}")


@pytest.fixture(scope="module")
def collectors(database, tmp_path_factory):
    with CollectorCluster(
        tmp_path_factory.mktemp("collectors"), database.url, settings=SAMPLING_SETTINGS + VAULT_SETTINGS
    ) as collectors:
        collectors.start_collector(0)
        collectors.start_collector(1)
        yield collectors


class ClusterTenant:
    """A tenant that is created on collector 1. Each method's `index` selects the collector to use."""

    def __init__(self, collectors, name=None):
        self.collectors = collectors
        tenant: TenantClient = collectors.servers[1].create_tenant(name)
        self.name, self.token = tenant.name, tenant.ingest_token

    def post_request(self, index, request):
        return post_otlp(self.collectors.servers[index].http, request, token=self.token)

    def send_spans(self, index, *spans):
        self.post_request(index, make_traces(*spans)).raise_for_status()

    def call_operation(self, index, operation, **arguments):
        return self.collectors.servers[index].call_operation(operation, tenant=self.name, **arguments)

    def get_error_message(self, index, operation, **arguments):
        with pytest.raises(AssertionError) as raised:
            self.call_operation(index, operation, **arguments)
        return str(raised.value)

    def export_logs(self, directory):
        for index in (0, 1):
            write_export(
                LogReader(self.collectors.servers[index].path / "logs" / self.name), directory / str(index)
            )
        return directory / "0", directory / "1"


@pytest.fixture
def cluster_tenant(collectors):
    return ClusterTenant(collectors)


def make_run_spans(run_id):
    """Return a chat span, two tool spans and their root span. Only the root has `run_id`."""
    trace_id = os.urandom(16)
    child_fields = {"trace_id": trace_id, "parent_span_id": PARENT_SPAN_ID}
    return (
        make_chat_span(100, 7, **child_fields),
        make_tool_span("read", **child_fields),
        make_tool_span("rm", **child_fields),
        make_root_span(trace_id, run_id),
    )


def count_tenant_rows(database, source, tenant):
    query = f"SELECT count() AS row_count FROM {source} WHERE Tenant = '{tenant.name}'"
    return database.execute_statement(query)[0]["row_count"]


def test_token_creation_and_revocation_apply_to_both_collectors(collectors, cluster_tenant):
    for index in (0, 1):
        cluster_tenant.send_spans(index, make_span())
    collectors.servers[0].call_operation("token.revoke", token=cluster_tenant.token)
    assert [cluster_tenant.post_request(index, make_traces(make_span())).status_code for index in (0, 1)] == [
        401,
        401,
    ]
    keys = [
        {path.name: path.read_text() for path in (server.path / "keys" / cluster_tenant.name).iterdir()}
        for server in collectors
    ]
    assert {name for name in keys[0] if keys[0][name] == keys[1].get(name)} == {"secrets"}


def test_peer_endpoints_require_shared_secret(collectors):
    server = collectors.servers[0]
    for token in ("", server.create_token("operator")):
        headers = {"authorization": f"Bearer {token}".strip()}
        assert server.client.post("/siblings/v1/seed", headers=headers).status_code == 401


def test_split_run_is_joined_on_either_collector_and_in_exports(cluster_tenant, tmp_path):
    chat_span, read_span, remove_span, root_span = make_run_spans("split")
    decision = {"spanledger.decision.id": "d-1"}
    denied_span = make_tool_span("drop_table", decision | {"spanledger.run.id": "disobedient"})
    cluster_tenant.send_spans(0, chat_span, read_span, denied_span)
    cluster_tenant.send_spans(1, read_span, remove_span, root_span)
    cluster_tenant.post_request(
        1, make_logs(make_log(DENIAL_ATTRIBUTES | decision | {"spanledger.run.id": "guard"}))
    ).raise_for_status()

    for index in (0, 1):
        assert sorted(
            row["tool"] for row in cluster_tenant.call_operation(index, "audit.effects", run="split")
        ) == [
            "read",
            "rm",
        ]
        (check_result,) = cluster_tenant.call_operation(index, "audit.check")
        assert [finding["run_id"] for finding in check_result["findings"]] == ["disobedient"]
    runs = {row["run"]: row for row in cluster_tenant.call_operation(1, "report", name="runs")}
    assert (runs["split"]["tool_calls"], runs["split"]["model_calls"]) == (2, 1)
    assert runs["disobedient"]["findings"] == [check_result["findings"][0]["kind"]]

    exports, key_options = (
        cluster_tenant.export_logs(tmp_path),
        ("--key", cluster_tenant.call_operation(0, "audit.key")[0]["key"]),
    )
    assert run_spanledger("audit", "verify", *exports[::-1], *key_options).stdout.count("OK:") == 2
    assert run_spanledger("audit", "effects", *exports, *key_options, "--json").stdout.count("\n") == 3
    assert "disobedient" in run_spanledger("audit", "check", *exports, *key_options, code=1).stdout
    assert {"read", "rm"} <= set(
        run_spanledger("run", "show", "split", *exports, *key_options).stdout.split()
    )


def test_legal_hold_and_erasure_apply_to_both_collectors(collectors, cluster_tenant, database):
    chat_span, read_span, remove_span, root_span = make_run_spans("to-be-erased")
    cluster_tenant.send_spans(0, chat_span, read_span)
    cluster_tenant.send_spans(1, remove_span, root_span)
    cluster_tenant.call_operation(0, "report", name="runs")
    assert count_tenant_rows(database, "runs", cluster_tenant) == 1

    cluster_tenant.call_operation(1, "audit.hold", run="to-be-erased", reason="litigation")
    cluster_tenant.call_operation(1, "retention.set", periods={"audit": 0})
    assert cluster_tenant.call_operation(0, "retention.show")[0]["periods"]["audit"] == 0
    # No entry in collector 0's log has the run id.
    assert [cluster_tenant.call_operation(0, "audit.retire")[0][name] for name in ("records", "held")] == [
        0,
        1,
    ]
    erase_arguments = {"run": "to-be-erased", "reason": "asked"}
    assert cluster_tenant.call_operation(0, "audit.erase", **erase_arguments)[0]["refused"]

    cluster_tenant.call_operation(
        0, "audit.release", hold=cluster_tenant.call_operation(0, "audit.holds")[0]["hold"]
    )
    assert (
        cluster_tenant.call_operation(0, "audit.holds")
        == cluster_tenant.call_operation(1, "audit.holds")
        == []
    )
    assert cluster_tenant.call_operation(0, "audit.erase", **erase_arguments)[0]["records"] == 3
    for index in (0, 1):
        cluster_tenant.send_spans(index, chat_span, read_span, remove_span, root_span)
    cluster_tenant.call_operation(0, "report", name="runs")
    for table in ("otel_traces", "model_calls", "run_summaries", "tool_call_summaries"):
        assert count_tenant_rows(database, table, cluster_tenant) == 0
    for index, text in itertools.product((0, 1), ("to-be-erased", root_span.trace_id.hex())):
        assert not directory_contains_text(
            collectors.servers[index].path / "logs" / cluster_tenant.name, text
        )
    assert [cluster_tenant.call_operation(index, "audit.verify")[0]["status"] for index in (0, 1)] == [
        "ok",
        "ok",
    ]


def test_split_run_is_drafted_and_scored_from_both_logs(collectors):
    vault_tenant, trace_id = ClusterTenant(collectors, "vaulted"), os.urandom(16)
    root_attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.input.messages": json.dumps([{"role": "user", "content": "Refund it."}]),
        "spanledger.run.id": "split",
        "spanledger.run.outcome": "failure",
        "user.id": "known-to-the-second",
    }
    tool_attributes = {"gen_ai.tool.call.result": "bought by known-to-the-second"}
    vault_tenant.send_spans(
        0, make_tool_span("lookup", tool_attributes, trace_id=trace_id, parent_span_id=PARENT_SPAN_ID)
    )
    vault_tenant.send_spans(1, make_span("invoke_agent", root_attributes, trace_id=trace_id))

    (candidate,) = vault_tenant.call_operation(0, "candidate.collect", run="split")
    (case,) = vault_tenant.call_operation(0, "candidate.case", candidate=candidate["id"], purpose="incident")[
        0
    ]["cases"]
    assert case["inputConversation"] == [{"role": "user", "content": "Refund it."}]
    assert case["mocks"]["tools"] == {"lookup": {"value": "bought by [person]"}}
    for index in (0, 1):
        entries = LogReader(collectors.servers[index].path / "logs/vaulted").iter_records("reveal")
        assert [entry.body["purpose"] for entry in entries] == ["incident"]
    for index in (0, 1):
        (revealed_trace,) = vault_tenant.call_operation(index, "eval.reveal", purpose="scoring")
        assert revealed_trace["outcome"] == "failure"
        assert [call["result"] for call in revealed_trace["calls"]] == ["bought by known-to-the-second"]

    assert (
        vault_tenant.call_operation(1, "audit.erase", run=trace_id.hex(), reason="asked")[0]["candidates"]
        == 1
    )
    assert vault_tenant.call_operation(0, "candidate.list") == []


def test_keep_decision_rescues_spans_buffered_on_peer(collectors, database):
    sampled_tenant, denied_trace_id, healthy_trace_id = (
        ClusterTenant(collectors, "sampled"),
        make_unsampled_trace_id(),
        make_unsampled_trace_id(),
    )
    for _ in range(2):
        sampled_tenant.send_spans(0, *(make_child_span(make_trace_id()) for _ in range(200)))
    sampled_tenant.send_spans(
        0,
        make_child_span(denied_trace_id),
        make_child_span(denied_trace_id),
        make_child_span(healthy_trace_id),
    )
    sampled_tenant.send_spans(1, make_root_span(denied_trace_id, "denied-run"))
    sampled_tenant.post_request(
        1, make_logs(make_log(DENIAL_ATTRIBUTES | {"session.id": "denied-run"}))
    ).raise_for_status()

    def count_stored_spans(trace_id):
        return count_tenant_rows(
            database, f"(SELECT * FROM otel_traces WHERE TraceId = '{trace_id.hex()}')", sampled_tenant
        )

    wait_until(lambda: count_stored_spans(denied_trace_id) == 3)
    assert count_stored_spans(healthy_trace_id) == 0


@pytest.mark.parametrize("victim", [0, 1])
def test_totals_are_exact_after_clients_fail_over_from_killed_collector(
    collectors, cluster_tenant, database, victim
):
    run_count, survivor = 120, 1 - victim
    revoked_token = collectors.servers[victim].create_token("ingest", tenant=cluster_tenant.name)
    spans_by_step = zip(*(make_run_spans(f"run-{index}") for index in range(run_count)), strict=True)
    requests = [
        make_traces(*spans[start : start + 5]) for spans in spans_by_step for start in range(0, run_count, 5)
    ]
    acknowledgement_counter, halfway_event, acknowledged = (
        itertools.count(1),
        threading.Event(),
        {0: [], 1: []},
    )

    def send_with_failover(request):
        for index in (victim, survivor):
            try:
                cluster_tenant.post_request(index, request).raise_for_status()
            except httpx.TransportError:
                continue
            acknowledged[index].append(request)
            if next(acknowledgement_counter) == len(requests) // 2 - 10:  # between each run's two tool calls
                halfway_event.set()
            return

    with ThreadPoolExecutor(4) as pool:
        send_results = pool.map(send_with_failover, requests)
        assert halfway_event.wait(30)
        collectors.servers[victim].kill_process()
        list(send_results)
    assert all(acknowledged.values())
    assert sum(map(len, acknowledged.values())) == len(requests)
    for request in acknowledged[victim][::3]:  # as if their responses had been lost
        cluster_tenant.post_request(survivor, request).raise_for_status()

    # While a collector is down, partial results are errors and nothing is deleted.
    victim_url = collectors.urls[victim]
    assert victim_url in cluster_tenant.get_error_message(survivor, "report", name="usage")
    assert victim_url in cluster_tenant.get_error_message(survivor, "audit.check")
    assert victim_url in cluster_tenant.get_error_message(
        survivor, "canary.check", baseline="1.0", candidate="1.1"
    )
    assert victim_url in cluster_tenant.get_error_message(
        survivor, "audit.erase", run="run-0", reason="asked"
    )
    assert victim_url in cluster_tenant.get_error_message(survivor, "audit.retire")
    assert "revoked here" in cluster_tenant.get_error_message(survivor, "token.revoke", token=revoked_token)
    cluster_tenant.call_operation(survivor, "audit.hold", run="run-0", reason="litigation")
    assert f'sibling_up{{url="{victim_url}"}} 0' in collectors.servers[survivor].client.get("/metrics").text

    assert (
        post_otlp(
            collectors.start_collector(victim).http, make_traces(make_span()), token=revoked_token
        ).status_code
        == 401
    )
    assert [hold["run"] for hold in cluster_tenant.call_operation(victim, "audit.holds")] == ["run-0"]
    (usage,) = cluster_tenant.call_operation(survivor, "report", name="usage")
    assert (usage["model_calls"], usage["input_tokens"]) == (run_count, 100 * run_count)
    run_rows = cluster_tenant.call_operation(victim, "report", name="runs")
    assert sorted((row["run"], row["model_calls"], row["tool_calls"]) for row in run_rows) == sorted(
        (f"run-{index}", 1, 2) for index in range(run_count)
    )
    assert (
        count_tenant_rows(database, "tool_calls", cluster_tenant)
        == len(cluster_tenant.call_operation(survivor, "audit.effects"))
        == 2 * run_count
    )
    assert count_tenant_rows(database, "otel_traces FINAL", cluster_tenant) == 4 * run_count
    assert [cluster_tenant.call_operation(index, "audit.verify")[0]["status"] for index in (0, 1)] == [
        "ok",
        "ok",
    ]


def test_audit_check_reports_log_of_lost_volume_as_missing(collectors, cluster_tenant):
    cluster_tenant.send_spans(1, make_tool_span("rm"))
    lost_origin = cluster_tenant.call_operation(1, "audit.key")[0]["key"].partition("+")[0]
    assert cluster_tenant.call_operation(0, "audit.check")[0]["missing_logs"] == []
    collectors.servers[1].kill_process()
    path = collectors.servers[1].path
    settings = (path / "spanledger.toml").read_text()
    shutil.rmtree(path)
    collectors.servers[1].write_settings(settings)

    assert collectors.start_collector(1).call_operation("audit.check", tenant=cluster_tenant.name)[0][
        "missing_logs"
    ] == [lost_origin]
    check_command = ("audit", "check", "--tenant", cluster_tenant.name)
    assert lost_origin in collectors.servers[0].run_command(*check_command, code=3).stderr
    assert lost_origin in collectors.servers[0].run_command(*check_command, "--partial").stderr
