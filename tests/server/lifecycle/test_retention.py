import asyncio
import os
import time
from datetime import UTC, datetime, timedelta

from spanledger_audit.model.controls import SECONDS_PER_DAY, RetentionPolicy
from spanledger_collector.tenants import Sender
from spanledger_semconv.attributes import DELEGATION_RUN_ID
from tests.support import clickhouse as clickhouse_support
from tests.support.lifecycle import make_run_traces, make_traces_request, open_locked_writer


def test_retention_policy_is_set_shown_and_applied(tenant):
    tenant.send_requests(make_run_traces("run-old"), make_run_traces("run-held"))
    tenant.call_operation("audit.hold", run="run-held", reason="case 4")
    assert "--yes" in tenant.run_command("retention", "set", "--audit", "0s", input="", code=1).stderr
    assert tenant.call_operation("retention.show")[0]["entry"] is None
    output = tenant.get_output("retention", "set", "--audit", "0s", "--spans", "6mo", "--yes")
    assert "186 days" in output
    assert "floor" in tenant.run_command("retention", "set", "--floor", "1y", "--yes", code=2).stderr

    assert "1 audit record" in tenant.get_output("audit", "retire", "--dry-run")
    assert [row["run_id"] for row in tenant.call_operation("audit.list")] == ["run-old", "run-held"]
    (result,) = tenant.run_json("audit", "retire", "--yes")
    assert (result["records"], result["held"]) == (1, 1)
    assert [row["run_id"] for row in tenant.call_operation("audit.list")] == [None, "run-held"]
    assert tenant.call_operation("audit.verify")[0]["status"] == "ok"


def test_retire_extends_run_with_finding_without_server(ledger, tmp_path):
    unapproved_attributes = {
        "spanledger.event.type": "effect",
        "spanledger.decision.outcome": "require_approval",
    }
    for name, attributes in (("run-plain", {}), ("run-unapproved", unapproved_attributes)):
        (tmp_path / "in.pb").write_bytes(make_run_traces(name, **attributes).SerializeToString())
        ledger.run_command("ingest", tmp_path / "in.pb")
    ledger.run_command("retention", "set", "--audit", "0s", "--extended", "1y", "--yes")
    assert "1 audit record" in ledger.get_output("audit", "retire", "--dry-run")
    ledger.run_command("audit", "retire", "--yes")
    assert "run-plain" not in ledger.get_output("audit", "list")
    assert "run-unapproved" in ledger.run_command("audit", "check", code=1).stdout


def test_scheduled_retirement_keeps_held_and_denied_runs_and_suspends_after_clock_jump(tmp_path, clickhouse):
    with open_locked_writer(tmp_path / "data", clickhouse) as writer:
        log, denied_trace_id = writer.tenants.get_log("default"), os.urandom(16)
        log.set_policy(RetentionPolicy(audit=50 * SECONDS_PER_DAY, extended=90 * SECONDS_PER_DAY), by="me")
        log.add_hold(by="me", reason="case 4", run="run-held")
        denial_attributes = {"spanledger.event.type": "policy", "spanledger.decision.outcome": "deny"}
        request = make_traces_request(make_run_traces("run-denied", denied_trace_id, **denial_attributes))
        asyncio.run(writer.start_ingest().submit_request(Sender("default"), request))
        old_rows = [
            clickhouse_support.make_span_row(span_name="old", run=run_id, trace_id=trace_id)
            for run_id, trace_id in (
                ("run-plain", "01" * 16),
                ("run-held", "02" * 16),
                ("", denied_trace_id.hex()),
            )
        ]
        writer.telemetry.open_spool().append_rows(
            [
                clickhouse_support.make_request_rows(
                    *old_rows, received=time.time_ns() - 40 * SECONDS_PER_DAY * 10**9
                )
            ]
        )
        writer.telemetry.wait_for_spool_drain()

        def select_remaining_runs():
            return {
                row["Run"]
                for row in clickhouse.select_rows("SELECT Run FROM otel_traces WHERE SpanName = 'old'")
            }

        writer.get_retention().clock.record_time("default", datetime.now(UTC) - timedelta(400))
        writer.get_retention().run_scheduled_retirement()
        assert select_remaining_runs() == {"run-plain", "run-held", ""}
        assert (
            "+400 days" in writer.get_retention().retire_entries("default", "me", "", True, print).suspension
        )
        writer.get_retention().retire_entries("default", "me", "", False, print)
        assert select_remaining_runs() == {"run-held", ""}

        log.release_hold(log.reader.read_log_state().get_active_holds()[0].index, by="me")
        writer.get_retention().run_scheduled_retirement()
        assert select_remaining_runs() == {""}


def test_scheduled_retirement_keeps_rows_of_runs_that_held_run_delegated_to(tmp_path, clickhouse):
    with open_locked_writer(tmp_path / "data", clickhouse) as writer:
        writer.tenants.get_log("default").add_hold(by="me", reason="case 4", run="run-held")
        for run_id, delegate_run_id in (("run-held", "run-child"), ("run-child", "run-without-events")):
            attributes = {"spanledger.event.type": "delegation", DELEGATION_RUN_ID: delegate_run_id}
            request = make_traces_request(make_run_traces(run_id, **attributes))
            asyncio.run(writer.start_ingest().submit_request(Sender("default"), request))
        old_rows = [
            clickhouse_support.make_span_row(span_name="old", run=run_id, trace_id=os.urandom(16).hex())
            for run_id in ("run-plain", "run-child", "run-without-events")
        ]
        writer.telemetry.open_spool().append_rows(
            [
                clickhouse_support.make_request_rows(
                    *old_rows, received=time.time_ns() - 40 * SECONDS_PER_DAY * 10**9
                )
            ]
        )
        engine = writer.telemetry.wait_for_spool_drain()
        writer.get_retention().run_scheduled_retirement()
        rows = engine.select_rows("SELECT Run FROM otel_traces WHERE SpanName = 'old'")
        assert {row["Run"] for row in rows} == {"run-child", "run-without-events"}
