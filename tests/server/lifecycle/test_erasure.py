import asyncio
import os
import threading

import pytest

from spanledger_collector.tenants import Sender
from spanledger_common.errors import UnavailableError
from spanledger_server.erasure_journal import ErasureRequest
from tests.support.lifecycle import make_run_traces, make_traces_request, open_locked_writer
from tests.support.otlp import START_NS, make_chat_span, make_span, make_tool_span, make_traces, post_otlp
from tests.support.server import wait_until
from tests.support.stored import find_text_locations, select_tenant_rows


def call_erase(tenant, **arguments):
    return tenant.call_operation("audit.erase", reason="request 17", **arguments)[0]


def test_erase_run_removes_all_copies_survives_resend_and_keeps_proofs_valid(ledger, tmp_path):
    ledger.write_settings('[privacy]\nvault = "all"\n')
    trace_id = os.urandom(16)
    target_traces = make_run_traces("run-target", trace_id, **{"step.run-target": 1})
    with ledger.start_server() as server:
        tenant = server.create_tenant()
        tenant.send_requests(target_traces, make_run_traces("run-kept"))
        key, checkpoint_path, proof_path = (
            tenant.call_operation("audit.key")[0]["key"],
            tmp_path / "checkpoint",
            tmp_path / "proof",
        )
        checkpoint_path.write_text(tenant.call_operation("audit.checkpoint")[0]["checkpoint"])
        tenant.run_command("audit", "prove", "--run", "run-target", "-o", proof_path)
        tenant.run_command("audit", "export", tmp_path / "export")
        wait_until(lambda: "state/tally.json" in find_text_locations(server, "run-target"))
        locations_before = find_text_locations(server, "run-target", trace_id.hex())
        assert {"otel_traces", "model_call_reports", "state/tally.json"} <= locations_before
        assert any(location.startswith("logs/") for location in locations_before)

        declined_result = tenant.run_command(
            "audit", "erase", "--run", "run-target", "--reason", "r", input="n\n", code=1
        )
        assert "1 audit record" in declined_result.stderr
        (receipt,) = tenant.run_json("audit", "erase", "--run", "run-target", "--reason", "r", input="y\n")
        assert (receipt["records"], receipt["vault"]) == (1, 1)
        assert [copy["destination"] for copy in receipt["copies"]] == [str(tmp_path / "export")]
        assert find_text_locations(server, "run-target", trace_id.hex()) == set()

        tenant.send_requests(
            make_run_traces("run-target", trace_id), make_traces(make_chat_span(trace_id=trace_id))
        )
        assert find_text_locations(server, "run-target", trace_id.hex()) == set()
        assert len(select_tenant_rows(tenant, "otel_traces")) == 2
        tenant.run_command("audit", "verify", proof_path, "--key", key)
        assert (
            tenant.run_json("audit", "verify", "--key", key, "--checkpoint", checkpoint_path)[0]["retired"]
            == 2
        )


@pytest.mark.parametrize("parent_span_id", [b"", b"upstream"], ids=["an audit event", "a plain span"])
def test_late_span_of_erased_run_erases_its_whole_trace(tenant, parent_span_id):
    trace_id = os.urandom(16)
    tenant.send_requests(make_run_traces("run-late"), make_traces(make_span(trace_id=trace_id)))
    call_erase(tenant, run="run-late")
    assert len(select_tenant_rows(tenant, "otel_traces")) == 1
    tenant.send_requests(
        make_traces(
            make_span(
                "late", {"spanledger.run.id": "run-late"}, trace_id=trace_id, parent_span_id=parent_span_id
            )
        )
    )
    wait_until(lambda: not select_tenant_rows(tenant, "otel_traces"))


def test_erase_run_keeps_other_run_in_same_trace(tenant):
    trace_id = os.urandom(16)
    tenant.send_requests(make_run_traces("run-a", trace_id), make_run_traces("run-b", trace_id))
    call_erase(tenant, run="run-a")
    assert {row["Run"] for row in select_tenant_rows(tenant, "otel_traces", "Run")} - {""} == {"run-b"}


def test_erase_run_removes_spans_sent_concurrently(tenant):
    trace_id, stop = os.urandom(16), threading.Event()

    def send_until_stopped():
        while not stop.is_set():
            tenant.send_requests(
                make_traces(make_span("step", {"spanledger.run.id": "run-busy"}, trace_id=trace_id))
            )

    tenant.send_requests(make_run_traces("run-busy", trace_id))
    sender = threading.Thread(target=send_until_stopped)
    sender.start()
    try:
        call_erase(tenant, run="run-busy")
    finally:
        stop.set()
        sender.join()
    assert select_tenant_rows(tenant, "otel_traces") == []


def test_erase_person_removes_identity_and_keeps_actions(tenant):
    name = "departed@example.com"
    token = tenant.create_token("viewer", subject=name)
    tenant.send_requests(make_run_traces("run-p", person=name))
    (pseudonym,) = {row["Actor"] for row in select_tenant_rows(tenant, "model_call_reports", "Actor")}
    assert (
        tenant.call_operation("audit.reveal_pseudonym", pseudonym=pseudonym, purpose="p")[0]["name"] == name
    )
    assert "otel_traces" in find_text_locations(tenant.server, name, pseudonym)

    assert call_erase(tenant, person=name.title())["records"] == 1
    tenant.send_requests(make_run_traces("run-q", person=name))  # its timestamps precede the erasure
    assert find_text_locations(tenant.server, name, pseudonym) == set()
    assert [row["tool"] for row in tenant.call_operation("audit.list")] == ["rm", "rm"]
    assert tenant.server.post_api("audit.key", token).status_code == 401

    later_times = {"start_time_unix_nano": 2 * START_NS, "end_time_unix_nano": 2 * START_NS}
    tenant.send_requests(make_traces(make_chat_span(attributes={"user.email": name}, **later_times)))
    assert pseudonym in {row["Actor"] for row in select_tenant_rows(tenant, "model_call_reports", "Actor")}


def test_erase_person_removes_pseudonyms_of_their_other_identifiers(tenant):
    name, user_id = "departed@example.com", "account-4711"
    tenant.send_requests(
        make_run_traces("run-p", person=name, **{"user.id": user_id, "client.address": "192.0.2.7"}),
        make_traces(make_chat_span(attributes={"user.id": user_id})),
    )
    pseudonyms = {row["Actor"] for row in select_tenant_rows(tenant, "model_call_reports", "Actor")}
    assert len(pseudonyms - {""}) == 2
    output = tenant.get_output("audit", "erase", "--person", name, "--reason", "r", "--yes")
    assert "1 other identifier" in output
    assert "their client.address" in output.partition("Remaining:")[2]
    assert name not in output
    assert find_text_locations(tenant.server, name, user_id, *pseudonyms) == set()


def test_erase_run_without_records_requires_force_and_status_counts_dropped_events(tenant):
    command = ("audit", "erase", "--run", "run-future", "--reason", "r", "--yes")
    tenant.call_operation("audit.list", run="run-future")
    assert "--force" in tenant.run_command(*command, code=1).stderr
    assert tenant.call_operation("audit.retirements") == []
    tenant.run_command(*command, "--force")
    traces = make_run_traces("run-future")
    tenant.send_requests(traces, traces, make_run_traces("run-future"), make_run_traces("run-other"))
    (status,) = tenant.call_operation("status")[0]["tenants"]
    assert status["upkeep"]["erased_run_events"] == 2
    assert "dropped because their run was erased" in tenant.get_output("status")
    tenant.run_command(*command)  # repeating an erasure needs no --force


def test_erase_run_that_has_only_spans_needs_no_force(tenant):
    trace_id = os.urandom(16)
    tenant.send_requests(
        make_traces(
            make_chat_span(attributes={"gen_ai.conversation.id": "chat-only"}, parent_span_id=b"upstream")
        ),
        make_traces(make_span(trace_id=trace_id)),
    )
    for name in ("chat-only", trace_id.hex()):
        assert call_erase(tenant, run=name)["rows"]
    assert select_tenant_rows(tenant, "otel_traces") == []


def test_hold_blocks_erasure_until_released(tenant):
    tenant.send_requests(make_run_traces("run-held"))
    tenant.run_command("audit", "hold", "--run", "run-held", "--reason", "case 4")
    assert [(row["run"], row["reason"]) for row in tenant.call_operation("audit.holds")] == [
        ("run-held", "case 4")
    ]
    refused = tenant.run_command("audit", "erase", "--run", "run-held", "--reason", "r", "--yes", code=1)
    assert "Nothing can be erased" in refused.stdout
    assert len(select_tenant_rows(tenant, "otel_traces")) == 2
    tenant.run_command("audit", "release", "--run", "run-held")
    assert tenant.call_operation("audit.holds") == []
    assert call_erase(tenant, run="run-held")["records"] == 1


@pytest.mark.parametrize("operation", ["audit.erase", "audit.retire", "audit.hold", "retention.set"])
def test_auditor_cannot_delete_or_hold(tenant, operation):
    assert tenant.server.post_api(operation, tenant.create_token("auditor")).status_code == 403


def test_interrupted_erasure_is_completed_at_next_server_start(ledger, monkeypatch):
    trace_id = os.urandom(16)
    with open_locked_writer(ledger.path) as writer:
        request = make_traces_request(make_run_traces("run-cut", trace_id))
        asyncio.run(writer.start_ingest().submit_request(Sender("default"), request))

        def raise_unavailable(erasure):
            raise UnavailableError("ClickHouse is down")

        monkeypatch.setattr(writer.telemetry.start_exporter(), "apply_erasure", raise_unavailable)
        with pytest.raises(UnavailableError, match="not finished: ClickHouse is down"):
            writer.get_erasure().execute_erasure(
                ErasureRequest(tenant="default", kind="run", name="run-cut", by="me", reason="r")
            )
        assert writer.telemetry.start_clickhouse().select_rows("SELECT 1 FROM otel_traces")
    assert "have not reached every store" in ledger.get_output("status")
    with ledger.start_server() as server:
        wait_until(lambda: not server.call_operation("status")[0]["tenants"][0]["upkeep"]["erasures_pending"])
        post_otlp(server.http, make_run_traces("run-cut", trace_id)).raise_for_status()
        assert find_text_locations(server, "run-cut", trace_id.hex()) == set()


def test_operations_that_name_erased_run_do_not_store_its_id(tenant):
    trace_id, run_id = os.urandom(16), "team/run.named:1"
    tenant.send_requests(make_run_traces(run_id, trace_id))
    call_erase(tenant, run=run_id)
    auditor = tenant.create_token("auditor")
    for filters in ({"run": run_id}, {"run": trace_id.hex()}, {"target": run_id}):
        assert tenant.server.post_api("audit.list", auditor, **filters).status_code == 200
    tenant.call_operation("audit.hold", run=run_id, reason=f"case 4 ({run_id}), trace={trace_id.hex()}.")
    assert tenant.call_operation("audit.holds")[0]["reason"] == "case 4 ([erased]), trace=[erased]."
    tenant.make_remote_runner("admin").run_command(
        "audit", "release", "--run", run_id, "--reason", f"{run_id} is gone"
    )
    assert tenant.call_operation("audit.holds") == []
    assert find_text_locations(tenant.server, run_id, trace_id.hex()) == set()
    assert sum(row["type"] == "access.list" for row in tenant.call_operation("audit.list", all=True)) == 3


def test_erase_run_removes_span_links_to_its_trace(tenant):
    trace_id, other_trace_id = os.urandom(16), os.urandom(16)
    links = [{"trace_id": linked_id, "span_id": linked_id[:8]} for linked_id in (trace_id, other_trace_id)]
    tenant.send_requests(
        make_run_traces("run-linked", trace_id), make_traces(make_span("before", links=links))
    )
    call_erase(tenant, run="run-linked")
    tenant.send_requests(make_traces(make_span("late", links=links)))
    assert find_text_locations(tenant.server, trace_id.hex(), trace_id[:8].hex()) == set()
    rows = select_tenant_rows(tenant, "otel_traces", "Links.TraceId AS traces, Links.SpanId AS spans")
    assert rows == [{"traces": [other_trace_id.hex()], "spans": [other_trace_id[:8].hex()]}] * 2


def test_erase_session_keeps_trace_of_other_run_that_links_to_it(tenant):
    trace_id = os.urandom(16)
    page_span = make_span("page", {"session.id": "browser"}, trace_id=trace_id, parent_span_id=b"upstream")
    tenant.send_requests(make_traces(page_span, make_tool_span("ls", {}, trace_id=trace_id)))
    tenant.send_requests(make_run_traces("run-x", trace_id))
    assert call_erase(tenant, run="browser")["records"] == 1
    tenant.send_requests(make_traces(page_span))
    call_erase(tenant, run="browser")  # also completes the erasure that the resend enqueued
    assert [row["tool"] for row in tenant.call_operation("audit.list") if row["tool"]] == ["ls", "rm"]
    assert len(select_tenant_rows(tenant, "otel_traces")) == 3
