"""Legal holds on a run, a time range and a tenant, through the CLI."""

import os
from datetime import UTC, datetime, timedelta

from tests.support.lifecycle import make_run_traces
from tests.support.otlp import START_NS, make_tool_span, make_traces
from tests.support.stored import find_text_locations, select_tenant_rows

EVENT_TIME = datetime.fromtimestamp(START_NS // 10**9, UTC)
ERASE_COMMAND = ("audit", "erase", "--reason", "request 17", "--yes")


def add_range_hold(tenant, center_time):
    start, end = ((center_time + timedelta(hours=hours)).isoformat() for hours in (-1, 1))
    return tenant.run_json("audit", "hold", "--from", start, "--to", end, "--reason", "inspection")[0]["hold"]


def make_next_day_traces(tool, run_id, **fields):
    start_time = START_NS + 86_400 * 10**9
    return make_traces(
        make_tool_span(tool, {"spanledger.run.id": run_id}, start_time_unix_nano=start_time, **fields)
    )


def list_tools(tenant):
    return [row["tool"] for row in tenant.call_operation("audit.list")]


def test_range_hold_keeps_its_part_of_run_until_released(tenant):
    held_trace_id, unheld_trace_id = os.urandom(16), os.urandom(16)
    tenant.send_requests(
        make_run_traces("run-split", held_trace_id),
        make_next_day_traces("ls", "run-split", trace_id=unheld_trace_id),
    )
    assert select_tenant_rows(tenant, "runs", "TraceIds") == [
        {"TraceIds": [held_trace_id.hex(), unheld_trace_id.hex()]}
    ]
    hold_index = add_range_hold(tenant, EVENT_TIME)
    (receipt,) = tenant.run_json(*ERASE_COMMAND, "--run", "run-split", code=1)
    assert (receipt["records"], receipt["held"], receipt["holds"]) == (1, 1, [hold_index])
    assert list_tools(tenant) == ["rm", None]
    assert [row["TraceId"] for row in select_tenant_rows(tenant, "otel_traces", "TraceId")] == [
        held_trace_id.hex()
    ] * 2
    assert find_text_locations(tenant.server, unheld_trace_id.hex()) == set()

    tenant.run_command("audit", "release", hold_index)
    tenant.run_command(*ERASE_COMMAND, "--run", "run-split")
    assert find_text_locations(tenant.server, "run-split", held_trace_id.hex()) == set()
    assert tenant.call_operation("audit.verify")[0]["status"] == "ok"


def test_range_hold_blocks_retirement(tenant):
    tenant.send_requests(make_run_traces("run-in-range"), make_next_day_traces("ls", "run-outside"))
    add_range_hold(tenant, EVENT_TIME)
    tenant.call_operation("retention.set", periods={"audit": 0})
    (result,) = tenant.call_operation("audit.retire")
    assert (result["records"], result["held"], list_tools(tenant)) == (1, 1, ["rm", None])
    assert tenant.call_operation("audit.verify")[0]["status"] == "ok"


def test_tenant_wide_hold_blocks_person_erasure(tenant):
    tenant.send_requests(make_run_traces("run-any", person="party@example.com"))
    tenant.run_command("audit", "hold", "--everything", "--reason", "litigation")
    assert tenant.run_json(*ERASE_COMMAND, "--person", "party@example.com", code=1)[0]["refused"]
    assert tenant.call_operation("audit.list")[0]["claimed"] == {"user.email": "party@example.com"}


def test_hold_strips_whitespace_from_run_id_and_warns_about_unknown_id(tenant):
    tenant.send_requests(make_run_traces("run-pasted"))
    assert tenant.run_command("audit", "hold", "--run", " run-pasted\r\n", "--reason", "case 4").stderr == ""
    assert tenant.call_operation("audit.erase", run="run-pasted", reason="r")[0]["refused"]
    assert (
        "spelling" in tenant.run_command("audit", "hold", "--run", "run-psated", "--reason", "case 4").stderr
    )
