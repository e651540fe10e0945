def test_sql_supports_clickhouse_output_formats(server):
    query = "SELECT number AS n, 'a,b' AS text FROM numbers(2)"
    assert server.get_output("sql", query, "--format", "CSVWithNames") == '"n","text"\n0,"a,b"\n1,"a,b"'
    assert server.make_remote_runner(server.create_token("sql")).run_json("sql", "-", input=query)[1] == {
        "n": 1,
        "text": "a,b",
    }


def test_sql_rejects_invalid_query_and_write(server):
    assert "no_such_table" in server.run_command("sql", "SELECT * FROM no_such_table", code=2).stderr
    assert server.run_command("sql", "TRUNCATE TABLE otel_traces", code=None).returncode != 0
