import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import httpx
import pytest

from spanledger_common.errors import InconclusiveError, InvalidInputError, UnavailableError
from spanledger_storage import ClickHouse
from spanledger_storage.schema.migrate import SCHEMA_VERSION
from tests.support.clickhouse import count_rows, make_request_rows, make_span_row
from tests.support.server import wait_until


def create_http_client(clickhouse):
    address = urlsplit(clickhouse.url)
    return httpx.Client(
        base_url=f"http://127.0.0.1:{address.port}",
        headers={"X-ClickHouse-Key": address.password},
        params={"database": clickhouse.database},
        trust_env=False,
    )


@pytest.mark.parametrize("auth", [None, ("spanledger", "wrong"), ("default", "")])
def test_engine_rejects_request_without_password(engine, auth):
    url = f"http://127.0.0.1:{urlsplit(engine.url).port}"
    response = httpx.post(url, content="SELECT 42", auth=auth, trust_env=False)
    assert response.status_code == 403
    assert "42" not in response.text


def test_chunked_insert_stores_binary_rows_unless_truncated(clickhouse):
    clickhouse.execute_statement("CREATE TABLE bytes (`a FORMAT b` UInt8) ENGINE = MergeTree ORDER BY ()")
    address = urlsplit(clickhouse.url)
    with socket.create_connection(("127.0.0.1", address.port)) as truncated_connection:
        truncated_connection.sendall(
            f"POST /?password={address.password}&database={clickhouse.database}"
            "&query=INSERT+INTO+bytes+FORMAT+RowBinary HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
            "2\r\nxx\r\n".encode()
        )
        truncated_connection.shutdown(socket.SHUT_WR)
        assert truncated_connection.recv(100) == b""
    with create_http_client(clickhouse) as http:
        query = "INSERT INTO bytes(`a FORMAT b`) FORMAT RowBinary"
        http.post("/", params={"query": query}, content=iter([b"\n ", b"\xff"])).raise_for_status()
        assert http.post("/", content="SELECT * FROM bytes").text == "10\n32\n255\n"


@pytest.mark.parametrize("id_count", [200, 20_000])
def test_select_rows_accepts_parameters_too_large_for_url(engine, id_count):
    trace_ids, text = [f"{number:032x}" for number in range(id_count)], "é'\\\t\r\n--\r\n"
    rows = engine.select_rows(
        "SELECT {ids:Array(String)} AS ids, {text:String} AS text", {"ids": trace_ids, "text": text}
    )
    assert rows == [{"ids": trace_ids, "text": text}]


@pytest.mark.parametrize(
    ("fields", "error_name"),
    [
        ({"query": "DROP TABLE otel_logs"}, "READONLY"),
        ({"query": "DROP TABLE otel_logs", "readonly": "0"}, "BAD_ARGUMENTS"),
        ({"query": b"SELECT '\xff'"}, "BAD_ARGUMENTS"),
    ],
)
def test_multipart_form_rejects_writes_settings_and_invalid_text(clickhouse, fields, error_name):
    assert count_rows(clickhouse, "otel_logs") == 0
    with create_http_client(clickhouse) as http:
        form = {name: (None, value) for name, value in fields.items()}
        assert error_name in http.post("/", params={"readonly": 1}, files=form).text
    assert count_rows(clickhouse, "otel_logs") == 0


def test_engine_files_are_private(engine, engine_directory):
    engine.select_rows("SELECT 1")
    paths = [
        engine_directory / "config.xml",
        engine_directory / "tmp",
        *(engine_directory / "data").iterdir(),
    ]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_slow_query_does_not_block_inserts(engine, clickhouse, store):
    store(make_request_rows(make_span_row()))
    with create_http_client(clickhouse) as http:
        slow_query = {"query": "SELECT sum(sleepEachRow(0.1)) FROM numbers(600)", "max_block_size": 1}
        reader = threading.Thread(
            target=http.get, args=["/"], kwargs={"params": slow_query | {"max_execution_time": 2}}
        )
        reader.start()
        wait_until(lambda: count_rows(clickhouse, "system.processes WHERE query LIKE 'SELECT sum(sleep%'"))
        store(make_request_rows(make_span_row()))
        assert reader.is_alive()
        reader.join()
    assert count_rows(clickhouse, "otel_traces") == 2


def test_supervisor_restarts_killed_engine_in_directory_with_url_characters(tmp_path, monkeypatch):
    with socket.socket() as closed_socket, ClickHouse(tmp_path / "what? 100% & more") as clickhouse:
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.delenv("no_proxy", raising=False)
        assert count_rows(clickhouse, "schema_versions") == SCHEMA_VERSION
        first_pid = clickhouse.engine.pid
        os.kill(first_pid, signal.SIGKILL)
        wait_until(lambda: clickhouse.engine.pid not in (first_pid, None))
        assert count_rows(clickhouse, "schema_versions") == SCHEMA_VERSION
    assert [path.name for path in tmp_path.iterdir()] == ["what? 100% & more"]


LOW_DISK_SCRIPT = """
import time
from spanledger_storage.embedded import engine
chdb, context = engine.EmbeddedEngine(), engine.StatementContext("", {}, {}, read_only=False)
chdb.execute_query(context, "CREATE TABLE t (a UInt8) ENGINE = MergeTree ORDER BY a", "TSV")
for reserved_bytes in (0, 0, 1 << 60, 0):
    engine.RESERVED_DISK_BYTES = reserved_bytes
    time.sleep(0.2)
    try:
        chdb.insert_stream(context, "INSERT INTO t", "TSV", [b"1"])
    except RuntimeError as error:
        print(error)
    try:
        chdb.execute_query(context, "/* not matched by the disk space check */ OPTIMIZE TABLE t FINAL", "TSV")
    except RuntimeError as error:
        print(error)
print(chdb.execute_query(context, "SELECT count(), uniq(_part) FROM t", "CSV").data())
"""


def test_inserts_and_merges_pause_on_low_disk_space(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", LOW_DISK_SCRIPT], cwd=tmp_path, text=True)
    insert_error, merge_error, counts = output.strip().splitlines()
    assert "NOT_ENOUGH_SPACE" in insert_error
    assert "ABORTED" in merge_error
    assert counts == "3,1"


def test_start_failure_reports_os_error(tmp_path):
    (tmp_path / "file").touch()
    with ClickHouse(tmp_path / "file") as clickhouse, pytest.raises(UnavailableError, match="File exists"):
        clickhouse.select_rows("SELECT 1")


def test_start_failure_reports_chdb_error_without_stack_trace(tmp_path):
    with ClickHouse(tmp_path / "first") as clickhouse:
        clickhouse.select_rows("SELECT 1")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")  # replaces symbolic links with directories
    with (
        ClickHouse(tmp_path / "copy") as copy,
        pytest.raises(UnavailableError, match=r"engine\.log.*already exists"),
    ):
        copy.select_rows("SELECT 1")


def test_migration_is_idempotent_and_rejects_newer_schema(clickhouse, tmp_path):
    clickhouse.execute_statement("TRUNCATE schema_versions")
    assert count_rows(ClickHouse(tmp_path, clickhouse.url), "schema_versions") == SCHEMA_VERSION
    clickhouse.execute_statement("INSERT INTO schema_versions (Version) SELECT 99")
    with pytest.raises(InconclusiveError, match="format version 99"):
        ClickHouse(tmp_path, clickhouse.url).select_rows("SELECT 1")


@pytest.mark.parametrize("url", ["host:8123", "tcp://host", "http://u:secret@host:port", "http://host/a`b"])
def test_client_rejects_invalid_url_without_echoing_it(tmp_path, url):
    with pytest.raises(InvalidInputError, match="has the form") as raised:
        ClickHouse(tmp_path, url)
    assert "secret" not in str(raised.value)
