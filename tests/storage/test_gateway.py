import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode, urlsplit

import clickhouse_connect
import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from spanledger_common.errors import InvalidInputError, RefusedError, TooLargeError
from spanledger_storage.gateway import handle_http_query, run_sql


def send_query(clickhouse, query, **arguments):
    return handle_http_query(clickhouse, urlencode(arguments), query.encode(), {})


@pytest.mark.parametrize(
    ("query", "format", "expected"),
    [
        ("SELECT 1 AS a, 'é' AS b;", "CSVWithNames", '"a","b"\n1,"é"\n'),
        ("SELECT 1 AS a FORMAT JSONEachRow", "CSV", '{"a":1}\n'),
        ("SELECT count() FROM model_calls -- none yet", "TSV", "0\n"),
        ("SHOW TABLES LIKE 'otel_logs'", "TSV", "otel_logs\n"),
        ("SELECT 1 WHERE 0", "TSV", ""),
    ],
)
def test_run_sql_returns_requested_format(engine, query, format, expected):
    assert run_sql(engine, query, format).decode() == expected


@pytest.mark.parametrize(
    ("query", "format", "cause"),
    [
        ("SELECT nothing", "TSV", "nothing"),
        ("SELECT 1", "Nope", "Unknown format Nope"),
        ("SELECT FROM WHERE (", "TSV", "Syntax error"),
        ("SELECT 1; SELECT 2", "TSV", "one statement"),
        ("SELECT '\udcff'", "TSV", "UTF-8"),
        (" ", "TSV", "empty"),
    ],
)
def test_run_sql_reports_invalid_query_in_one_line(engine, query, format, cause):
    with pytest.raises(InvalidInputError, match=cause) as raised:
        run_sql(engine, query, format)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "query",
    [
        "INSERT INTO schema_versions (Version) VALUES (5)",
        "INSERT INTO schema_versions (Version) FORMAT TSV\n5",
        "DROP TABLE otel_logs",
        "ALTER TABLE otel_logs DELETE WHERE 1",
        "CREATE TEMPORARY TABLE t (a UInt8)",
        "SYSTEM STOP MERGES",
        "KILL QUERY WHERE 1",
        "SET readonly = 0",
        "SELECT 1 SETTINGS readonly = 0",
        "SELECT 1 SETTINGS max_memory_usage = 0",
    ],
)
def test_run_sql_rejects_statements_that_change_state(engine, query):
    with pytest.raises(RefusedError):
        run_sql(engine, query)


def test_query_cannot_access_files_or_network(engine, tmp_path):
    secret_path, output_path = tmp_path / "key.csv", tmp_path / "written"
    secret_path.write_text("canary\n")
    assert engine.execute_statement(f"SELECT file('{secret_path}') AS text") == [{"text": "canary\n"}]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        sources = [
            f"file('{secret_path}')",
            f"'{secret_path}'",
            f"url('http://{host}/', CSV)",
            f"s3('http://{host}/bucket/key', NOSIGN, CSV)",
            f"remote('{host}', system.one)",
            f"view(SELECT * FROM url('http://{host}/', CSV))",
            f"(SELECT * FROM url('http://{host}/', CSV) SETTINGS readonly = 0)",
            f"(SELECT file('{secret_path}') SETTINGS restrict_local_filesystem_access = 0)",
            f"executable('touch {output_path}', TSV, 'a String')",
        ]
        queries = [f"{verb} {source}" for verb in ("SELECT * FROM", "DESCRIBE") for source in sources]
        for query in (*queries, f"SELECT file('{secret_path}')", f"SELECT 1 INTO OUTFILE '{output_path}'"):
            response = send_query(engine, query, max_execution_time=1)
            assert response.status != 200, query
            assert b"canary" not in response.body
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not output_path.exists()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM system.numbers",
        "SELECT repeat('x', 900000) FROM numbers(1000)",
        "SELECT repeat('x', 100) FROM numbers(700000)",
        "SELECT '" + "x" * 300_000 + "'",
    ],
    ids=["rows", "memory", "output", "text"],
)
def test_run_sql_enforces_size_limits(engine, query):
    with pytest.raises(TooLargeError):
        run_sql(engine, query, "TSV")


@pytest.mark.parametrize(
    ("requested", "expected"), [("0", 30), ("3600", 30), ("nan", 30), ("-1", 30), ("5", 5)]
)
def test_max_execution_time_can_only_be_lowered(engine, requested, expected):
    response = send_query(
        engine, "SELECT getSetting('max_execution_time')", max_execution_time=requested, readonly=0
    )
    assert float(response.body) == expected


def test_subquery_cannot_raise_limit(engine):
    query = "SELECT * FROM (SELECT getSetting('max_execution_time') SETTINGS max_execution_time = 0)"
    assert float(run_sql(engine, query, "TSV")) == 30


def test_slow_query_times_out(engine):
    response = send_query(engine, "SELECT sum(number) FROM system.numbers", max_execution_time=0.1)
    assert b"TIMEOUT_EXCEEDED" in response.body


@pytest.mark.parametrize("setting", ["max_result_rows", "profile", "format_template_resultset", "role"])
def test_disallowed_setting_is_rejected_by_name(engine, setting):
    response = send_query(engine, "SELECT 1", **{setting: "0"})
    assert (response.status, setting.encode() in response.body) == (400, True)


def test_native_output_uses_revision_that_grafana_requests(engine):
    arguments = {
        "default_format": "Native",
        "client_protocol_version": 54460,
        "max_execution_time": 65,
        "limit": 1,
    }
    response = send_query(
        engine, "SELECT arrayJoin(['x', 'y']) AS a, toUInt8(7) AS b", database="default", **arguments
    )
    block_info = b"\x01\x00\x02\xff\xff\xff\xff\x00"
    assert response.body == block_info + b"\x02\x01" + b"\x01a\x06String\x00\x01x" + b"\x01b\x05UInt8\x00\x07"
    assert (
        send_query(engine, "SELECT displayName(), version(), revision(), timezone()", **arguments).status
        == 200
    )


@pytest.mark.parametrize(
    "column",
    [
        "repeat('x', number)",
        "toLowCardinality(toString(number))",
        "toLowCardinality(toNullable(toString(number)))",
        "[map(toLowCardinality('k'), toString(number)), map()]",
        "CAST([], 'Array(Map(LowCardinality(String), String))')",
        "CAST((1, ['a']), 'Tuple(`a, (b` Nullable(Int128), c Array(LowCardinality(String)))')",
        "CAST(1, 'Enum16(\\'LowCardinality(a), \\' = 1)')",
        "(toDateTime64(1, 9, 'UTC'), toDateTime(1), toDate(1), toDate32(1), generateUUIDv4(), NULL)",
        "(toDecimal32(1, 2), toDecimal128(1, 2), toFixedString('a', 3), true, toIPv6('::1'), INTERVAL 1 DAY)",
    ],
)
def test_native_conversion_finds_end_of_each_column_type(engine, column):
    query = f"SELECT {column} AS a, toUInt8(7) AS b FROM numbers(300)"
    original = send_query(engine, query, default_format="Native")
    converted = send_query(engine, query, default_format="Native", client_protocol_version=54460)
    assert len(converted.body) == len(original.body) + 10, converted.body
    assert converted.body.endswith(b"\x01b\x05UInt8\x00" + b"\x07" * 300)


def test_gateway_serves_clickhouse_connect(engine):
    class GatewayHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = handle_http_query(engine, urlsplit(self.path).query, body, dict(self.headers))
            self.send_response_only(response.status)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), GatewayHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        client = clickhouse_connect.get_client(host="127.0.0.1", port=server.server_port)
        query = "SELECT number, map(toLowCardinality('k'), {text:String}), [NULL, 1] FROM numbers(70000)"
        rows = client.query(query, {"text": "it's\t\\"}).result_rows
        assert (len(rows), rows[-1]) == (70000, (69999, {"k": "it's\t\\"}, [None, 1]))
        trace_ids = [f"{number:032x}" for number in range(200)]  # enough to be sent as a multipart form
        assert client.query("SELECT {ids:Array(String)}", {"ids": trace_ids}).result_rows == [(trace_ids,)]
        assert client.query("SELECT * FROM otel_traces").result_rows == []
        assert client.command("SELECT count() FROM model_calls") == 0
        assert (
            client.command("SELECT getSetting('max_execution_time')", settings={"max_execution_time": 9}) == 9
        )
        with pytest.raises(DatabaseError, match="READONLY"):
            client.command("DROP TABLE otel_logs")
        server.shutdown()
