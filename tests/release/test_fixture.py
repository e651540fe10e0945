"""Data written by the first release opens in this one, with the answers that release gave. See README.md."""

import shutil
import sys
from collections import defaultdict

import pytest

from tests.release.fixture_runner import (
    COMMAND,
    MANIFEST,
    FixtureCopy,
    load_answers,
    post_with_token,
    read_request,
    send_otlp,
)


@pytest.fixture
def release(tmp_path):
    return FixtureCopy(tmp_path)


def find_differences(expected, actual, path="rows"):
    """Yield each recorded value that `actual` lacks or changes. Only added keys are allowed."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(value, actual[key], f"{path}.{key}")
            else:
                yield f"{path}.{key}: missing"
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield f"{path}: expected {len(expected)} items, got {len(actual)}"
            return
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(expected_item, actual_item, f"{path}[{index}]")
    elif actual != (pytest.approx(expected, rel=1e-12) if isinstance(expected, float) else expected):
        yield f"{path}: expected {expected!r}, got {actual!r}"


def assert_answers(release, name, ignored_columns=()):
    """Run the commands in answers/`name`.json in order, and compare their exit codes and rows."""
    differences = []
    for answer in load_answers(name):
        rows = release.run_command(*answer["arguments"], exit_code=answer["exit_code"])
        command = " ".join(answer["arguments"])
        expected_rows = [
            {key: value for key, value in row.items() if key not in ignored_columns} for row in answer["rows"]
        ]
        differences += [f"{command}: {text}" for text in find_differences(expected_rows, rows)]
    assert not differences, "\n".join(differences)


def get_checkpoints(release):
    return [release.run_command("audit", "checkpoint", "--tenant", tenant) for tenant in MANIFEST["keys"]]


@pytest.mark.parametrize(
    ("actual", "difference_count"),
    [
        ([{"run": "a", "tools": ["rm"], "added": 1}], 0),
        ([{"run": "b", "tools": ["rm"]}], 1),
        ([{"tools": ["rm"]}], 1),
        ([{"run": "a", "tools": None}], 1),
        ([{"run": "a", "tools": ["rm", "rm"]}], 1),
        ([], 1),
    ],
)
def test_find_differences_allows_only_added_keys(actual, difference_count):
    assert len(list(find_differences([{"run": "a", "tools": ["rm"]}], actual))) == difference_count


def test_data_directory_is_readable_without_server(release):
    assert_answers(release, "offline")


def test_export_and_proof_verify_with_key_from_before_rotation(release):
    shutil.rmtree(release.directory / "data")
    assert_answers(release, "export")


def test_backup_restores(release):
    shutil.rmtree(release.directory / "data")
    assert_answers(release, "restore")


def test_eval_result_baseline_and_recording_are_usable(release):
    assert_answers(release, "evals")


def test_server_ships_spool_and_retention_keeps_all_rows(release):
    with release.start_server():
        assert_answers(release, "telemetry")
        assert_answers(release, "summaries")
        for tenant in MANIFEST["keys"]:
            release.run_command("audit", "retire", "--yes", "--tenant", tenant)
    assert_answers(release, "telemetry")
    assert_answers(release, "summaries")


def test_server_reads_vault_counters_alert_state_and_eval_records(release):
    with release.start_server():
        release.run_command("sql", "SELECT count() FROM otel_traces")  # Waits until the spool is shipped.
        assert_answers(release, "records")
        alerts = [row for row in release.run_command("alert", "list") if row["rule"] == "low-traffic"]
        assert list(find_differences(load_answers("alert"), alerts)) == []
        exported = release.run_process([*COMMAND, "eval", "set", "export", "incidents@1"])
        assert "expectedOutput: 4 nuts" in exported.stdout, exported.stderr


def test_tokens_keep_role_expiry_and_revocation(release):
    expected = {"auditor": 200, "admin": 200, "expiring": 403, "tester": 403, "expired": 401, "revoked": 401}
    with release.start_server() as server:
        url = f"{server.console}/api/v1/audit.holds"
        assert {name: post_with_token(url, name, json={}).status_code for name in expected} == expected


def test_late_failure_stores_spans_from_tail_sampling_buffer(release):
    with release.start_server() as server:
        for run in ("buffered-b", "buffered-d"):
            send_otlp(server, "sampled", "logs", read_request(f"late-{run}-failure.logs.pb"))
        assert_answers(release, "late-failures")


def test_resend_adds_nothing(release):
    with release.start_server() as server:
        checkpoints = get_checkpoints(release)
        for request in MANIFEST["requests"]:
            send_otlp(server, request["tenant"], request["signal"], read_request(request["file"]))
        assert_answers(release, "telemetry")
        assert_answers(release, "summaries")
        assert get_checkpoints(release) == checkpoints


def test_resend_in_other_batches_changes_no_audit_log_or_summary(release):
    """New request digests miss the spool's deduplication, so each record is deduplicated or erased again."""
    payloads = defaultdict(bytes)
    for request in reversed(MANIFEST["requests"]):
        # Concatenated protobuf messages decode as one merged message.
        payloads[request["tenant"], request["signal"]] += read_request(request["file"])
    with release.start_server() as server:
        checkpoints = get_checkpoints(release)
        for (tenant, signal), payload in payloads.items():
            send_otlp(server, tenant, signal, payload)
        # The first release sets Received of a model call, and so of its run, to the time of the last resend.
        assert_answers(release, "summaries", ignored_columns={"Received"})
        assert get_checkpoints(release) == checkpoints
        for table in ("otel_traces", "otel_logs"):
            assert release.run_command("sql", f"SELECT Run FROM {table} WHERE Run = 'erased-4'") == []


def test_erasure_deletes_stored_run_and_respects_legal_hold(release):
    with release.start_server():
        release.run_command("audit", "erase", "--run", "approved-1", "--reason", "test", "--yes")
        release.run_command(
            "audit", "erase", "--run", "unapproved-2", "--reason", "test", "--yes", exit_code=1
        )
        for table in ("otel_traces", "otel_logs", "model_calls", "tool_calls", "runs"):
            query = f"SELECT DISTINCT Run FROM {table} WHERE Run IN ('approved-1', 'unapproved-2')"
            assert release.run_command("sql", query) == [{"Run": "unapproved-2"}], table
        (verdict,) = release.run_command("audit", "verify", "--key", MANIFEST["keys"]["default"])
        assert verdict["status"] == "ok"


def test_recorder_delivers_outbox(release):
    script = "from spanledger_semconv.recorder import Recorder; assert Recorder(outbox='outbox').flush()"
    with release.start_server() as server:
        result = release.run_process(
            [sys.executable, "-c", script],
            OTEL_EXPORTER_OTLP_ENDPOINT=server.http,
            OTEL_EXPORTER_OTLP_HEADERS=f"authorization=Bearer%20{MANIFEST['tokens']['ingest-default']}",
        )
        assert result.returncode == 0, result.stderr
        assert_answers(release, "outbox")
