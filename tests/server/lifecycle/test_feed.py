import asyncio
import json
import os
import time

from spanledger_collector.tenants import Sender
from spanledger_server.consumers.steps import StepRunner
from tests.support.lifecycle import make_run_traces, make_traces_request, open_locked_writer
from tests.support.server import parse_rows


def test_feed_resumes_from_cursor_and_reports_erasures(tenant, tmp_path):
    cursor, auditor = tmp_path / "cursor", tenant.make_remote_runner("auditor")
    tenant.send_requests(make_run_traces("run-1"))
    with auditor.start_command("audit", "tail", "--follow", "--cursor", cursor) as tail_process:
        try:
            lines = (json.loads(line) for line in tail_process.stdout)
            events = (line for line in lines if line["kind"] == "event")
            assert next(events)["run_id"] == "run-1"
            tenant.send_requests(make_run_traces("run-2"))
            second_event = next(events)
        finally:
            tail_process.terminate()
    tenant.call_operation("audit.erase", run="run-2", reason="r")
    remaining_lines = auditor.run_json("audit", "tail", "--cursor", cursor)
    assert all(line["index"] > second_event["index"] for line in remaining_lines)
    erased_ranges = [line["ranges"] for line in remaining_lines if line["kind"] == "erasure"]
    assert [[second_event["index"], second_event["index"] + 1]] in erased_ranges


def test_idle_feed_becomes_empty_and_rejects_invalid_cursors(tenant):
    token, after, line_counts = tenant.create_token("auditor"), "", []
    for _ in range(3):
        lines = parse_rows(tenant.server.post_api("audit.tail", token, after=after))
        after = lines[-1]["cursor"] if lines else after
        line_counts.append(len(lines))
    assert line_counts == [1, 1, 0]
    assert tenant.server.post_api("audit.tail", token, after="spanledger/other:0").status_code == 409
    assert tenant.server.post_api("audit.tail", token, after="7").status_code == 400


def test_feed_has_each_finding_once_in_ocsf_format(ledger, clickhouse):
    ledger.write_settings('[rules]\nrequire_decision = ["rm"]\n\n[intake]\nworkers = 0\n')
    trace_id = os.urandom(16)
    with open_locked_writer(ledger.path, clickhouse) as writer:
        asyncio.run(
            writer.start_ingest().submit_request(
                Sender("default"), make_traces_request(make_run_traces("run-bad", trace_id))
            )
        )
        writer.get_findings().check_runs_until("default", 0)
        assert not list(writer.logs.create_reader("default").iter_records("finding"))
        writer.get_findings().check_runs_until("default", time.time_ns())
        (writer.data_dir.state_directory / "findings/default.json").unlink()  # as after a crash
    with open_locked_writer(ledger.path) as writer:
        writer.get_findings().check_runs_until("default", time.time_ns())
    assert [row["type"] for row in ledger.run_json("audit", "list", "--all")].count("control.extension") == 1
    events = ledger.run_json("audit", "tail", "--ocsf")
    (finding,) = (event for event in events if event["class_uid"] == 2004)
    assert finding["type_uid"] == 200401
    assert (finding["finding_info"]["title"], finding["metadata"]["correlation_uid"]) == (
        "decision_missing",
        "run-bad",
    )
    tool_event = events[1]
    assert (tool_event["type_uid"], tool_event["api"], tool_event["src_endpoint"]) == (
        600399,
        {"operation": "rm"},
        {"svc_name": "test-agent"},
    )


def test_recorder_signs_no_finding_of_run_erased_during_check(ledger, clickhouse, monkeypatch):
    def check_then_erase(runner, step):
        result = run_check_step(runner, step)
        if step.start_index == 0:
            assert {finding.run_id for finding in result.findings} == {"erased", "kept"}
            writer.tenants.get_log("default").erase_run("erased", by="someone", reason="asked")
        return result

    run_check_step = StepRunner.run_check_step
    monkeypatch.setattr(StepRunner, "run_check_step", check_then_erase)
    ledger.write_settings('[rules]\nrequire_decision = ["rm"]\n')
    with open_locked_writer(ledger.path, clickhouse) as writer:
        for name in ("erased", "kept"):
            asyncio.run(
                writer.start_ingest().submit_request(
                    Sender("default"), make_traces_request(make_run_traces(name))
                )
            )
        writer.get_findings().check_runs_until("default", time.time_ns())
        assert [
            entry.body["indexes"] for entry in writer.logs.create_reader("default").iter_records("finding")
        ] == [[2]]
