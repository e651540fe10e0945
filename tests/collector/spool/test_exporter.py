import os
import random
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from spanledger_collector.spool import Spool, SpoolExporter, SpoolSettings
from spanledger_common.errors import UnavailableError
from spanledger_storage import ClickHouse
from tests.support.clickhouse import (
    START_NS,
    TRACE_ID,
    count_rows,
    make_log_row,
    make_model_call_row,
    make_request_rows,
    make_span_row,
)
from tests.support.server import wait_until


def test_exporter_stores_rows_in_contrib_columns_without_drain(spool, spool_exporter, clickhouse):
    text = 'a "quote", \\ \0 \n \N{ROCKET}'
    span = make_span_row(
        span_attributes={text: text, "SampleRate": "4"},
        timestamp=START_NS + 123_456_789,
        events_timestamp=(START_NS,),
        events_name=("exception",),
        events_attributes=({"exception.type": "OSError"},),
    )
    spool.append_rows([make_request_rows(span, make_log_row(severity_number=9, log_attributes={"a": "b"}))])
    wait_until(lambda: spool_exporter.get_status().exported_logs)
    (row,) = clickhouse.select_rows("SELECT * FROM otel_traces")
    assert row["SpanAttributes"] == span.span_attributes
    assert (row["Timestamp"], row["SampleRate"]) == ("2026-09-21T14:13:20.123456789Z", 4)
    assert row["Events.Attributes"] == [{"exception.type": "OSError"}]
    assert count_rows(clickhouse, "otel_logs WHERE LogAttributes['a'] = 'b' AND SeverityNumber = 9") == 1
    assert (
        count_rows(
            clickhouse,
            f"otel_traces_trace_id_ts WHERE TraceId = '{TRACE_ID}' AND Start = {START_NS // 10**9}",
        )
        == 1
    )


def test_extreme_timestamps_share_one_partition(store, clickhouse, spool):
    timestamps = [0, 2**63 - 1, *range(START_NS, START_NS + 300 * 86400 * 10**9, 86400 * 10**9)]
    store(
        make_request_rows(
            *(
                make_row(timestamp=timestamp)
                for timestamp in timestamps
                for make_row in (make_span_row, make_log_row, make_model_call_row)
            )
        )
    )
    assert spool.get_status().dead_letter_batches == []
    for table in ("otel_traces", "otel_logs", "model_call_reports"):
        assert clickhouse.select_rows(f"SELECT count() n, uniq(_partition_id) p FROM {table}") == [
            {"n": 302, "p": 1}
        ]


def test_duplicate_spans_from_different_requests_merge_within_tenant(store, clickhouse):
    first, second = make_span_row(), make_span_row()
    store(make_request_rows(first, first), make_request_rows(first, tenant="other"))
    store(make_request_rows(second, first))
    clickhouse.execute_statement("OPTIMIZE TABLE otel_traces FINAL")
    assert count_rows(clickhouse, "otel_traces") == 3


def test_rejected_row_is_dead_lettered_alone_and_can_be_retried(store, spool, spool_exporter, clickhouse):
    clickhouse.execute_statement(
        "ALTER TABLE otel_traces ADD CONSTRAINT reject_marked_spans CHECK SpanName != 'secret name'"
    )
    store(
        make_request_rows(
            *(make_span_row() for _ in range(9)),
            make_span_row(span_name="secret name"),
            make_model_call_row(),
        ),
        make_request_rows(make_span_row()),
    )
    store(make_request_rows(make_span_row()))
    (batch,) = spool_exporter.get_status().spool.dead_letter_batches
    assert batch.reason == "1 refused by otel_traces: VIOLATED_CONSTRAINT"
    assert (count_rows(clickhouse, "otel_traces"), count_rows(clickhouse, "model_calls")) == (11, 1)

    clickhouse.execute_statement("ALTER TABLE otel_traces DROP CONSTRAINT reject_marked_spans")
    assert spool.retry_dead_letters() == 1
    store()
    assert count_rows(clickhouse, "otel_traces") == 12
    assert (spool.get_status().dead_letter_batches, spool.get_status().bytes) == ([], 0)


def test_malformed_row_is_dead_lettered_even_if_it_quotes_transient_error(store, spool, clickhouse):
    store(
        make_request_rows(
            make_span_row(),
            make_span_row(span_attributes="(NOT_ENOUGH_SPACE) Code: 243. " * 100),
            make_span_row(),
        )
    )
    assert (count_rows(clickhouse, "otel_traces"), len(spool.get_status().dead_letter_batches)) == (2, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_rows_stay_in_spool_while_engine_cannot_write(spool, tmp_path):
    with ClickHouse(tmp_path / "engine") as clickhouse, SpoolExporter(spool, clickhouse) as spool_exporter:
        clickhouse.select_rows("SELECT 1")
        process = psutil.Process(clickhouse.engine.pid)
        process.terminate()  # as a signal to the whole service would
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (100, limits[1]))
        spool.append_rows([make_request_rows(make_span_row(), make_model_call_row())])
        assert not spool_exporter.drain_spool()
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
        assert spool_exporter.drain_spool(), spool_exporter.get_status().last_error
        for table in ("otel_traces", "otel_traces_trace_id_ts", "model_calls"):
            assert clickhouse.select_rows(f"SELECT TraceId FROM {table}") == [{"TraceId": TRACE_ID}]
        assert clickhouse.engine.pid == process.pid


@pytest.mark.parametrize("part_survives", [True, False])
def test_insert_with_lost_reply_is_stored_once(store, clickhouse, monkeypatch, part_survives):
    clickhouse.execute_statement("SYSTEM STOP MERGES otel_traces")
    insert_lines = clickhouse.insert_lines

    def lose_reply(*arguments):
        monkeypatch.undo()
        insert_lines(*arguments)
        if not part_survives:  # as after a crash between recording the token and committing the part
            clickhouse.execute_statement("SYSTEM START MERGES otel_traces")
            clickhouse.execute_statement(
                "ALTER TABLE otel_traces DELETE WHERE Duration = 0 SETTINGS mutations_sync = 1"
            )
        raise UnavailableError("no reply")

    monkeypatch.setattr(clickhouse, "insert_lines", lose_reply)
    store(make_request_rows(make_span_row(), make_span_row()))
    assert count_rows(clickhouse, "otel_traces") == 2


def test_rows_stay_in_spool_while_clickhouse_is_down(spool, clickhouse, tmp_path):
    spool.append_rows([make_request_rows(make_span_row())])
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        unreachable = ClickHouse(tmp_path, f"http://user:secret@127.0.0.1:{closed_socket.getsockname()[1]}")
        with SpoolExporter(spool, unreachable) as spool_exporter:
            assert not spool_exporter.drain_spool(60)
    assert "unavailable" in spool_exporter.get_status().last_error
    assert "secret" not in spool_exporter.get_status().last_error
    with SpoolExporter(spool, clickhouse) as spool_exporter:
        assert spool_exporter.drain_spool()
    assert count_rows(clickhouse, "otel_traces") == 1


SENDER_SCRIPT = """
import itertools, pathlib, sys, time
import msgspec
from spanledger_collector.spool import Spool, SpoolExporter, SpoolSettings, exporter
from spanledger_storage import ClickHouse
from tests.support.clickhouse import make_model_call_row, make_request_rows, make_span_row
exporter.EXPORT_INTERVAL_SECONDS = 0.01
directory = pathlib.Path(sys.argv[1])
with ClickHouse(directory / "engine") as clickhouse, Spool(directory / "spool", SpoolSettings()) as spool:
    clickhouse.execute_statement("SYSTEM STOP MERGES")
    print(clickhouse.engine.pid, flush=True)
    with SpoolExporter(spool, clickhouse):
        for number in itertools.count(int(sys.argv[2])):
            span, call = make_span_row(span_id=str(number)), make_model_call_row(record_id=str(number))
            rows = make_request_rows(span, call)
            spool.append_rows([msgspec.structs.replace(rows, request_digest=b"%d" % number)])
            print(number, flush=True)
            time.sleep(0.002)
"""


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigkill_loses_and_duplicates_no_rows_and_stops_engine(tmp_path, pytestconfig):
    generator, acknowledged_count = random.Random(7), 0
    for kill_engine_too in (True, False, True):
        command = [sys.executable, "-c", SENDER_SCRIPT, tmp_path, str(max(acknowledged_count - 5, 0))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as sender:
            engine = psutil.Process(int(sender.stdout.readline()))
            sender.stdout.readline()
            time.sleep(generator.uniform(0.2, 0.5))
            sender.kill()
            if kill_engine_too:
                os.kill(engine.pid, signal.SIGKILL)
            acknowledged_count = max([acknowledged_count, *(int(line) + 1 for line in sender.stdout)])
        wait_until(partial(has_exited, engine))

    with (
        ClickHouse(tmp_path / "engine") as clickhouse,
        Spool(tmp_path / "spool", SpoolSettings()) as spool,
        SpoolExporter(spool, clickhouse) as spool_exporter,
    ):
        clickhouse.execute_statement("SYSTEM STOP MERGES")
        assert spool_exporter.drain_spool(30)
        for column, table in (("SpanId", "otel_traces"), ("RecordId", "model_calls")):
            stored_numbers = [
                row["n"]
                for row in clickhouse.select_rows(f"SELECT toUInt32({column}) n FROM {table} ORDER BY n")
            ]
            assert stored_numbers in (list(range(acknowledged_count)), list(range(acknowledged_count + 1)))
