import asyncio
import socket
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from spanledger_audit.evidence.joining import runs
from spanledger_audit.model.leaves import CorruptEntryError
from spanledger_audit.store.database import LOG_FILE
from spanledger_collector.tenants import Sender
from spanledger_common.errors import UnavailableError
from spanledger_server.app import root
from spanledger_server.consumers import findings, log_consumer
from spanledger_server.consumers.passed_entries import PassedEntries
from spanledger_server.consumers.steps import CheckStep, SummaryStep, TargetOffsets
from spanledger_server.consumers.worker import ConsumerWorker
from spanledger_server.endpoints import Endpoints
from spanledger_server.settings import load_settings
from spanledger_storage import ClickHouse
from tests.support.lifecycle import make_run_traces, make_traces_request, open_locked_writer
from tests.support.summaries import PRICE_SETTINGS, OtlpTraceBuilder, instance  # noqa: F401

# ruff: noqa: F811

SETTINGS = PRICE_SETTINGS + '[rules]\nrequire_decision = ["rm"]\n'


@pytest.fixture(autouse=True)
def check_in_every_round(monkeypatch):
    monkeypatch.setattr(log_consumer, "CHECK_INTERVAL_SECONDS", 0)


@pytest.fixture
def expire_check_delay(monkeypatch):
    return lambda: monkeypatch.setattr(findings, "CHECK_DELAY_NANOSECONDS", 0)


@pytest.fixture
def join_counts(monkeypatch):
    """How often each run id has been joined in this process."""

    def count_and_group(records):
        members_by_run = group_by_run(records)
        counts.update(members_by_run.keys())
        return members_by_run

    counts, group_by_run = Counter(), runs.group_by_run
    monkeypatch.setattr(runs, "group_by_run", count_and_group)
    return counts


@pytest.fixture
def silent_listener():
    """A loopback socket that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def get_url(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def create_consumer(writer, *, is_primary=True):
    return log_consumer.LogConsumer(
        writer.registry,
        writer.replication,
        writer.get_summaries(),
        writer.get_findings(),
        lambda: None,
        is_primary=is_primary,
    )


def run_round(consumer):
    """Run a round that waits for the summaries, however slow the machine is."""
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(log_consumer, "SUMMARY_WAIT_SECONDS", 60)
        consumer.consume_logs()


def list_finding_kinds(context):
    return [record.body["kind"] for record in context.logs.create_reader("default").iter_records("finding")]


def make_effect(run_id, tool, attributes=None):
    return OtlpTraceBuilder({"spanledger.run.id": run_id}).make_tool_span(tool, 5, 6, attributes)


def send_run_with_finding(writer):
    request = make_traces_request(make_run_traces("violating"))
    assert not asyncio.run(writer.start_ingest().submit_request(Sender("default"), request)).rejected


def delete_log_entry(writer, index):
    log_path = writer.logs.get_log_directory("default") / LOG_FILE
    with closing(sqlite3.connect(log_path)) as connection, connection:
        assert connection.execute("DELETE FROM entries_0 WHERE idx = ?", [index]).rowcount == 1


def make_check_step(writer, start_index=1):
    log_directory, secrets = writer.logs.get_log_directory("default"), writer.logs.load_secrets("default")
    return CheckStep("default", log_directory, secrets, start_index, time.time_ns(), False)


def test_consumer_joins_only_runs_with_findings_twice(instance, join_counts, expire_check_delay):
    instance.reopen_writer(SETTINGS)
    consumer = create_consumer(instance.writer)
    instance.send_records(make_effect("a", "read"), make_effect("violating", "rm"), make_effect("b", "read"))
    run_round(consumer)
    assert join_counts == {"a": 1, "b": 1, "violating": 1}
    assert list_finding_kinds(instance.writer) == []

    expire_check_delay()
    run_round(consumer)
    assert join_counts == {"a": 1, "b": 1, "violating": 2}
    for _ in range(2):
        run_round(consumer)
    assert list_finding_kinds(instance.writer) == ["decision_missing"]
    assert (join_counts["a"], join_counts["b"]) == (1, 1)
    assert len(instance.query_sql("SELECT Run FROM runs")) == 3


@pytest.mark.parametrize(
    ("tool", "outcome", "expected_kinds"), [("rm", "allow", []), ("read", "deny", ["denied_but_executed"])]
)
def test_consumer_applies_decision_that_arrives_within_check_delay(
    instance, expire_check_delay, tool, outcome, expected_kinds
):
    instance.reopen_writer(SETTINGS)
    consumer = create_consumer(instance.writer)
    instance.send_records(make_effect("run", tool, {"spanledger.decision.id": "d"}))
    run_round(consumer)
    decision = OtlpTraceBuilder().make_event_span("policy", 0, decision__id="d", decision__outcome=outcome)
    instance.send_records(decision)
    expire_check_delay()
    run_round(consumer)
    assert list_finding_kinds(instance.writer) == expected_kinds


def test_consumer_signs_pending_finding_after_restart(instance, expire_check_delay):
    instance.reopen_writer(SETTINGS)
    instance.send_records(make_effect("violating", "rm"))
    run_round(create_consumer(instance.writer))
    assert list_finding_kinds(instance.writer) == []
    instance.reopen_writer(SETTINGS)
    expire_check_delay()
    run_round(create_consumer(instance.writer))
    assert list_finding_kinds(instance.writer) == ["decision_missing"]


def test_consumer_ignores_passed_entries_when_summaries_are_stale(instance, monkeypatch, expire_check_delay):
    def fail_statement(*_):
        raise UnavailableError("injected")

    consumer = create_consumer(instance.writer)
    instance.send_records(make_effect("run", "read", {"spanledger.decision.id": "d"}))
    run_round(consumer)
    denial = OtlpTraceBuilder().make_event_span("policy", 0, decision__id="d", decision__outcome="deny")
    instance.send_records(denial)
    expire_check_delay()
    with monkeypatch.context() as patched, pytest.raises(UnavailableError, match="injected"):
        patched.setattr(ClickHouse, "execute_statement", fail_statement)
        patched.setattr(log_consumer, "MAX_SUMMARY_LAG_NANOSECONDS", 0)
        run_round(consumer)
    assert list_finding_kinds(instance.writer) == ["denied_but_executed"]


def test_secondary_signs_findings_without_starting_clickhouse(instance, expire_check_delay):
    instance.reopen_writer(SETTINGS)
    instance.send_records(make_effect("violating", "rm"))
    instance.close()
    expire_check_delay()
    with open_locked_writer(instance.data_dir.path) as writer:
        run_round(create_consumer(writer, is_primary=False))
        assert list_finding_kinds(writer) == ["decision_missing"]
    assert not any(instance.data_dir.clickhouse_directory.iterdir())


@pytest.mark.parametrize("clickhouse_state", ["down", "hung"])
def test_server_job_signs_findings_while_clickhouse_is_unavailable(
    tmp_path, silent_listener, monkeypatch, expire_check_delay, clickhouse_state
):
    with open_locked_writer(tmp_path / "data") as writer:
        data_dir = writer.data_dir
    data_dir.settings_file.write_text(SETTINGS)
    settings = load_settings(data_dir.settings_file, {"clickhouse.url": get_url(silent_listener)})
    monkeypatch.setattr(log_consumer, "SUMMARY_WAIT_SECONDS", 0.2 if clickhouse_state == "hung" else 60)
    monkeypatch.setattr(root, "SHUTDOWN_DRAIN_SECONDS", 0)
    expire_check_delay()
    if clickhouse_state == "down":
        silent_listener.close()
    endpoints = Endpoints("", "", "", is_ingest_loopback_only=True)
    with root.open_server(data_dir, None, settings, endpoints) as server, silent_listener:
        send_run_with_finding(server)
        (job,) = (job for job in root.list_periodic_jobs(server) if job.name == "consume_logs")
        if clickhouse_state == "down":
            with pytest.raises(UnavailableError):
                job.function()
        else:
            job.function()
        assert list_finding_kinds(server) == ["decision_missing"]


def test_worker_runs_check_step_while_summary_step_hangs(instance, silent_listener, tmp_path):
    instance.reopen_writer(SETTINGS)
    send_run_with_finding(instance.writer)
    logs = instance.writer.logs
    log_arguments = ("default", logs.get_log_directory("default"), logs.load_secrets("default"))
    worker = ConsumerWorker(ClickHouse(tmp_path, get_url(silent_listener)), instance.writer.get_settings())
    with ThreadPoolExecutor() as threads, closing(worker):
        summary_step = SummaryStep(*log_arguments, TargetOffsets(1, 0, {}), False, False)
        summary_future = threads.submit(worker.run_summary_step, summary_step)
        with silent_listener.accept()[0]:
            check_future = threads.submit(
                worker.run_check_step, CheckStep(*log_arguments, 0, time.time_ns(), True)
            )
            assert [finding.kind for finding in check_future.result(20).findings] == ["decision_missing"]
            assert not summary_future.done()
    with pytest.raises(UnavailableError, match="log-consumer process has been stopped"):
        worker.run_check_step(CheckStep(*log_arguments, 0, time.time_ns(), True))


def test_worker_survives_unexpected_exception_in_step(instance, clickhouse, tmp_path, capfd):
    instance.reopen_writer(SETTINGS)
    send_run_with_finding(instance.writer)
    with closing(
        ConsumerWorker(ClickHouse(tmp_path, clickhouse.url), instance.writer.get_settings())
    ) as worker:
        assert worker.run_check_step(make_check_step(instance.writer)).findings
        pid = worker.process.pid
        with pytest.raises(UnavailableError, match=r"CheckStep of the tenant default .* \(TypeError\)"):
            worker.run_check_step(make_check_step(instance.writer, start_index="not an index"))
        assert worker.run_check_step(make_check_step(instance.writer)).findings
        assert worker.process.pid == pid
    assert "Traceback" in capfd.readouterr().err


def test_worker_reports_corrupt_entry(instance, clickhouse, tmp_path):
    send_run_with_finding(instance.writer)
    delete_log_entry(instance.writer, 0)
    worker = ConsumerWorker(ClickHouse(tmp_path, clickhouse.url), instance.writer.get_settings())
    with closing(worker), pytest.raises(CorruptEntryError, match="entry 0"):
        worker.run_check_step(make_check_step(instance.writer))


def test_consumer_signs_finding_after_missing_entry(instance, expire_check_delay):
    instance.reopen_writer(SETTINGS)
    instance.send_records(make_effect("a", "read"), make_effect("b", "read"), make_effect("violating", "rm"))
    delete_log_entry(instance.writer, 2)
    expire_check_delay()
    run_round(create_consumer(instance.writer, is_primary=False))
    assert list_finding_kinds(instance.writer) == ["decision_missing"]


def test_consumer_signs_finding_when_entry_at_cursor_is_missing(instance, expire_check_delay):
    instance.reopen_writer(SETTINGS)
    expire_check_delay()
    consumer = create_consumer(instance.writer, is_primary=False)
    instance.send_records(make_effect("a", "read"))
    run_round(consumer)
    cursor_index = len(list(instance.writer.logs.create_reader("default").iter_entries()))
    instance.send_records(make_effect("b", "read"), make_effect("violating", "rm"))
    delete_log_entry(instance.writer, cursor_index)
    run_round(consumer)
    assert list_finding_kinds(instance.writer) == ["decision_missing"]


def test_passed_entries_keeps_latest_result_until_discarded():
    passed_entries = PassedEntries()
    passed_entries.record_results([1, 2, 5000], [])
    passed_entries.record_results([], [2])
    assert passed_entries.exclude_passed([1, 2, 3, 5000]) == [2, 3]
    passed_entries.discard_before(4999)
    passed_entries.record_results([3], [])
    assert passed_entries.exclude_passed([1, 3, 5000]) == [1, 3]
