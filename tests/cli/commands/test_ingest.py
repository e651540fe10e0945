import gzip
import json
import os
import time
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from spanledger_common import retry
from spanledger_server.auth.roles import Caller
from spanledger_server.operations import ingest as operations
from tests.support.lifecycle import make_traces_request, open_locked_writer
from tests.support.otlp import (
    make_chat_span,
    make_log,
    make_logs,
    make_span,
    make_tool_span,
    make_traces,
    prefix_lengths,
    to_otlp_json,
)
from tests.support.server import LocalInstance, wait_until
from tests.support.shared import require_shared_path


def write_json_lines(path, *requests):
    path.write_text("".join(json.dumps(to_otlp_json(request)) + "\n" for request in requests))
    return path


def test_ingest_without_server_preserves_order_and_deduplicates(ledger, tmp_path):
    first = tmp_path / "first.pb.gz"
    first.write_bytes(
        gzip.compress(
            make_traces(make_tool_span("0"), *(make_span() for _ in range(500))).SerializeToString()
        )
    )
    lines = write_json_lines(
        tmp_path / "more.jsonl",
        *(make_traces(make_tool_span(str(index))) for index in range(1, 300)),
        make_logs(make_log()),
    )
    (totals,) = ledger.run_json("ingest", first, lines, "--tenant", "default")
    assert (totals["spans"], totals["logs"], totals["audit_events"]) == (800, 1, 300)
    assert "Added 0 events to the audit log; 299 were duplicates." in ledger.get_output("ingest", lines)
    assert [row["tool"] for row in ledger.run_json("audit", "list")] == [str(index) for index in range(300)]
    assert ledger.get_output("sql", "SELECT count() FROM otel_traces", "--format", "CSV") == "800"


def test_ingest_preserves_order_of_requests_decoded_in_parallel(tenant, tmp_path):
    slow = make_traces(make_tool_span("0"), *(make_span() for _ in range(2000)))
    fast = (make_traces(make_tool_span(str(index), {"padding": "x" * (200 << 10)})) for index in range(1, 8))
    tenant.run_command(
        "ingest", write_json_lines(tmp_path / "large.jsonl", slow, *fast, make_traces(make_tool_span("8")))
    )
    assert [row["tool"] for row in tenant.call_operation("audit.list")] == [str(index) for index in range(9)]


def test_ingest_reports_unreadable_input_and_stores_the_rest(tenant, tmp_path):
    path = write_json_lines(
        tmp_path / "mixed.jsonl", make_traces(make_tool_span("a"), make_tool_span(trace_id=b"short"))
    )
    with path.open("a") as file:
        file.write(
            '{"resourceSpans": [{"cut\n' + json.dumps(to_otlp_json(make_traces(make_tool_span("b")))) + "\n"
        )
    (tmp_path / "notes.json").write_text('{"hello": 1}')
    (tmp_path / "empty.json").touch()
    result = tenant.run_command("ingest", tmp_path / "notes.json", tmp_path / "empty.json", path, code=2)
    locations = [line.split(": ")[1].removeprefix(f"{tmp_path}/") for line in result.stderr.splitlines()]
    assert locations == ["notes.json", "empty.json", "mixed.jsonl, request 1", "mixed.jsonl, request 2"]
    assert [row["tool"] for row in tenant.call_operation("audit.list")] == ["a", "b"]


def test_ingest_records_token_subject_or_os_user(server, tenant, tmp_path):
    large = make_tool_span("remote", {"gen_ai.tool.call.result": "x" * (3 << 20)})
    server.make_remote_runner(tenant.ingest_token).run_command(
        "ingest", write_json_lines(tmp_path / "a.json", make_traces(large))
    )
    tenant.run_command(
        "ingest",
        write_json_lines(tmp_path / "b.json", make_traces(make_tool_span("local"))),
        env={"USER": "someone-else"},
    )
    assert [row["subject"] for row in tenant.call_operation("audit.list")] == ["test-agent", tmp_path.owner()]
    assert (
        "needs the role ingest"
        in tenant.make_remote_runner("admin").run_command("ingest", tmp_path / "a.json", code=1).stderr
    )


def test_ingest_reports_that_metrics_are_not_stored(tenant, tmp_path):
    metric = {"name": "tokens", "gauge": {"dataPoints": [{"asInt": "1"}]}}
    (tmp_path / "m.json").write_text(
        json.dumps({"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]})
    )
    assert "Metrics are accepted but not stored" in tenant.get_output("ingest", tmp_path / "m.json")
    assert tenant.call_operation("status")[0]["tenants"][0]["received"]["metrics_not_stored"] == 1


def test_concurrent_commands_initialize_new_data_directory(ledger, tmp_path):
    files = [
        write_json_lines(tmp_path / f"{index}.json", make_traces(make_tool_span(), make_chat_span()))
        for index in range(2)
    ]
    processes = [ledger.start_command("ingest", path) for path in files] + [
        ledger.start_command("tenant", "create", "shop")
    ]
    errors = [process.communicate(timeout=120)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0], errors
    assert ledger.run_json("report", "usage")[0]["model_calls"] == 2


def test_long_ingest_blocks_neither_readers_nor_server_start(tmp_path):
    ledger, pipe = LocalInstance(tmp_path / "data"), tmp_path / "pipe"
    os.mkfifo(pipe)
    sent_count = 0

    def send_batch():
        nonlocal sent_count
        for _ in range(260):
            file.write(json.dumps(to_otlp_json(make_traces(make_tool_span()))) + "\n")
            sent_count += 1
        file.flush()

    with ledger.start_command("ingest", pipe) as ingest, ThreadPoolExecutor() as pool:
        with pipe.open("w") as file:
            send_batch()
            wait_until(lambda: ledger.get_output("audit", "list", code=None))
            assert ledger.run_json("status")[0]["system"]["spool"] is None  # ingest has the write lock
            server_future = pool.submit(ledger.start_server)
            wait_until(lambda: send_batch() or server_future.done())
            send_batch()
        with server_future.result() as server:
            assert ingest.wait(timeout=60) == 0
            assert len(server.call_operation("audit.list")) == sent_count


def test_ingest_waits_once_for_quota_rather_than_per_request(ledger, clickhouse, monkeypatch):
    def record_sleep(seconds):
        sleep_durations.append(seconds)
        time.sleep(seconds)

    sleep_durations = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=record_sleep))
    ledger.write_settings("[quota]\nrecords_per_second = 20\n\n[intake]\nworkers = 0\n")
    exceeds_burst = make_traces(*(make_span() for _ in range(204)))
    requests = [
        make_traces_request(traces)
        for traces in (exceeds_burst, *(make_traces(make_span()) for _ in range(5)))
    ]
    with open_locked_writer(ledger.path, clickhouse) as writer:
        rows = list(
            operations.ingest_requests.invoke_handler(
                writer, Caller("me"), operations.IngestArguments(requests=requests)
            )
        )
    assert [row.outcome.accepted for row in rows] == [204, 1, 1, 1, 1, 1]
    assert sum(sleep_durations) <= 0.5


def test_ingest_reads_zstd_files_and_reports_truncation(tenant, tmp_path):
    first, second, third = (
        zstd.compress(json.dumps(to_otlp_json(make_traces(make_tool_span(name)))).encode() + b"\n")
        for name in "abc"
    )
    (tmp_path / "framed.json").write_bytes(prefix_lengths(first))
    (tmp_path / "truncated.json.zst").write_bytes(second + third[:-5])
    result = tenant.run_command("ingest", tmp_path / "framed.json", tmp_path / "truncated.json.zst", code=2)
    assert "truncated.json.zst: the zstd data is truncated" in result.stderr
    assert [row["tool"] for row in tenant.call_operation("audit.list")] == ["a", "b"]


@pytest.mark.parametrize("name", ["framed-zstd.json", "framed-zstd.pb", "native.json.zst", "native.pb.zst"])
def test_ingest_reads_file_exporter_zstd(tenant, name):
    (totals,) = tenant.run_json(
        "ingest", require_shared_path("cases") / "inputs" / "file-exporter-zstd" / name
    )
    assert (totals["spans"], totals["unreadable"]) == (3, 0)
