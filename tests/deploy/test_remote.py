"""Storage on a ClickHouse server and on a cluster, with the accounts that `clickhouse setup` creates."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from spanledger_analysis.reports import REPORTS, Selection, run_report
from spanledger_collector.spool import Spool, SpoolExporter, SpoolSettings
from spanledger_common.errors import InvalidInputError, RefusedError, UnavailableError
from spanledger_storage import ClickHouse, accounts, move
from spanledger_storage.connection import Account
from spanledger_storage.delete.erasure import RowErasure, erase_rows
from spanledger_storage.delete.retention import RetentionExemption, RowRetentionPolicy, delete_expired_rows
from spanledger_storage.gateway import handle_http_query, run_sql
from spanledger_storage.schema.cluster import DatabaseLayout
from spanledger_storage.schema.migrate import (
    SCHEMA_VERSION,
    build_migration_statements,
    load_table_definitions,
)
from spanledger_storage.settings import ClickHouseSettings
from tests.support import otlp
from tests.support.clickhouse import (
    count_rows,
    make_log_row,
    make_model_call_row,
    make_request_rows,
    make_span_row,
    make_trace_run_row,
)
from tests.support.remote import EXTERNAL_SERVER_URL
from tests.support.server import run_spanledger, wait_until

PSEUDONYM = "p_" + "ab" * 10
# On the fake server, skip the single-server case: other tests cover it on the same engine.
prefer_cluster_layout = pytest.mark.parametrize(
    "cluster", ["server", "cluster"] if EXTERNAL_SERVER_URL else ["cluster"], indirect=True
)


@pytest.fixture(scope="module")
def settings(remote, cluster):
    with remote.reserve_database(cluster) as settings:
        accounts.create_schema_and_accounts(settings, remote.administrator)
        yield settings


@pytest.fixture
def clickhouse(settings, tmp_path):
    with ClickHouse(tmp_path / "clickhouse", settings) as database:
        yield database


@pytest.fixture
def tenant_name():
    return f"t-{secrets.token_hex(4)}"


def make_run_rows(trace_id, run, **span_fields):
    rows = [make_row(trace_id=trace_id) for make_row in (make_log_row, make_model_call_row)]
    return [
        *rows,
        make_span_row(trace_id=trace_id, run=run, **span_fields),
        make_trace_run_row(trace_id=trace_id, run=run),
    ]


def select_trace_ids(clickhouse, table, tenant):
    rows = clickhouse.select_rows(f"SELECT TraceId FROM {table} WHERE Tenant = '{tenant}' ORDER BY TraceId")
    return [row["TraceId"] for row in rows]


@prefer_cluster_layout
def test_export_stores_batch_once_when_response_is_lost(store, clickhouse, tenant_name, monkeypatch):
    insert_lines = clickhouse.insert_lines

    def insert_and_lose_response(table, *arguments):
        insert_lines(table, *arguments)
        if table == "otel_traces_inlet":
            monkeypatch.undo()
            raise UnavailableError("no reply")

    monkeypatch.setattr(clickhouse, "insert_lines", insert_and_lose_response)
    nested_calls = [
        make_model_call_row(record_id="outer", input_tokens=7),
        make_model_call_row(parent_span_id="outer", input_tokens=7),
    ]
    store(make_request_rows(*make_run_rows("a", "run"), *nested_calls, tenant=tenant_name))
    assert (
        select_trace_ids(clickhouse, "otel_traces", tenant_name)
        == select_trace_ids(clickhouse, "otel_logs", tenant_name)
        == ["a"]
    )
    (usage,) = run_report(clickhouse, "usage", Selection(tenant_name))
    assert (usage["model_calls"], usage["input_tokens"]) == (2, 7)
    assert count_rows(clickhouse, f"model_calls WHERE Tenant = '{tenant_name}' AND Run = 'run'") == 1


@prefer_cluster_layout
def test_run_report_succeeds_for_every_report(clickhouse, tenant_name):
    for report in REPORTS:
        versions = {"baseline": "1", "candidate": "2"} if report == "compare" else {}
        assert isinstance(run_report(clickhouse, report, Selection(tenant_name, **versions)), list)


@prefer_cluster_layout
def test_erasure_and_retention_delete_from_storage_tables(
    store, spool_exporter, clickhouse, tenant_name, remote
):
    now = datetime.now(UTC)

    def get_past_time_ns(days):
        return int((now - timedelta(days)).timestamp()) * 10**9

    link_fields = dict.fromkeys(("links_trace_id", "links_span_id", "links_trace_state"), ("erased",))
    store(
        make_request_rows(
            make_span_row(trace_id="linking", links_attributes=({},), **link_fields), tenant=tenant_name
        ),
        make_request_rows(
            *make_run_rows("erased", "one"),
            *make_run_rows("kept", "two", span_name=PSEUDONYM),
            tenant=tenant_name,
        ),
        make_request_rows(
            *make_run_rows("held", "three"),
            *make_run_rows("due", "four"),
            tenant=tenant_name,
            received=get_past_time_ns(500),
        ),
        make_request_rows(
            *make_run_rows("dropped", "five"), tenant=tenant_name, received=get_past_time_ns(600)
        ),
    )
    spool_exporter.apply_erasure(
        RowErasure(tenant_name, runs=frozenset(["one"]), pseudonyms=frozenset([PSEUDONYM]))
    )
    delete_expired_rows(
        clickhouse,
        {tenant_name: RowRetentionPolicy(exemptions=(RetentionExemption(runs=frozenset(["three"])),))},
        now,
    )
    for table in ("otel_logs", "model_calls", "trace_runs"):
        assert select_trace_ids(clickhouse, table, tenant_name) == ["held", "kept"]
    assert select_trace_ids(clickhouse, "otel_traces", tenant_name) == ["held", "kept", "linking"]
    assert count_rows(clickhouse, f"otel_traces WHERE SpanName = '{PSEUDONYM}'") == 0
    assert (
        count_rows(clickhouse, f"otel_traces WHERE Tenant = '{tenant_name}' AND notEmpty(Links.TraceId)") == 0
    )
    mutations_query = (
        f"SELECT command FROM system.mutations WHERE database = '{clickhouse.layout.storage_database}'"
    )
    wait_until(
        lambda: "SHA256" not in remote.run_query(clickhouse.layout.build_all_replicas_query(mutations_query))
    )


def test_sql_gateway_uses_read_only_account(clickhouse, settings, remote, tmp_path):
    assert (
        handle_http_query(clickhouse, "", b"SELECT currentUser()", {}).body.decode().strip()
        == settings.sql_user
    )
    assert run_sql(clickhouse, "SELECT count() >= 0 FROM model_calls", "TSV") == b"1\n"
    sql_account = Account(settings.sql_user, settings.sql_password)
    for statement in (
        "INSERT INTO schema_versions (Version) SELECT 9",
        f"ALTER TABLE {clickhouse.layout.storage_database}.otel_logs DELETE WHERE 1",
        "SELECT * FROM system.users",
    ):
        assert "ACCESS_DENIED" in remote.post_query(statement, sql_account, database=clickhouse.database).text

    with ClickHouse(tmp_path, replace(settings, sql_user="")) as client_without_sql_user:
        response = handle_http_query(client_without_sql_user, "", b"SELECT 1", {})
        assert (response.status, b"clickhouse.sql_user" in response.body) == (403, True)
        assert run_sql(client_without_sql_user, "SELECT 1", "TSV", local=True) == b"1\n"


def test_writer_account_has_no_privileges_outside_its_database(clickhouse):
    clickhouse.execute_statement("TRUNCATE TABLE model_prices")
    for statement in ("CREATE DATABASE test_other", "CREATE USER test_other", "SELECT * FROM system.users"):
        with pytest.raises(RefusedError, match="privileges"):
            clickhouse.execute_statement(statement)


def test_tenant_account_reads_only_its_own_rows(store, clickhouse, settings, remote, tenant_name):
    store(
        make_request_rows(*make_run_rows("mine", "a"), tenant=tenant_name),
        make_request_rows(*make_run_rows("theirs", "b"), tenant=f"{tenant_name}-2"),
    )
    replaced_account = accounts.create_tenant_account(settings, remote.administrator, tenant_name)
    account = accounts.create_tenant_account(settings, remote.administrator, tenant_name)
    assert remote.post_query("SELECT 1", replaced_account).status_code != 200

    def query_as_tenant(query):
        return remote.run_query(query, account, database=clickhouse.database)

    storage_database = clickhouse.layout.storage_database
    for source in (
        "otel_traces",
        "otel_logs",
        "model_calls",
        f"merge('{storage_database}', '^otel_traces$')",
    ):
        assert query_as_tenant(f"SELECT TraceId FROM {source}") == "mine"
    assert query_as_tenant("SELECT count() FROM otel_traces") == "1"
    for definition in load_table_definitions():
        if definition.kind == "VIEW" or definition.has_column("Tenant"):
            assert (
                query_as_tenant(f"SELECT count() FROM {definition.name} WHERE Tenant != '{tenant_name}'")
                == "0"
            )
    assert select_trace_ids(clickhouse, "otel_traces", f"{tenant_name}-2") == ["theirs"]
    assert (
        run_sql(clickhouse, f"SELECT TraceId FROM otel_logs WHERE Tenant = '{tenant_name}-2'", "TSV")
        == b"theirs\n"
    )


def test_concurrent_migrations_succeed_with_writer_account(clickhouse, settings, remote, tmp_path):
    layout = clickhouse.layout
    for table in ("schema_versions", "runs"):
        remote.run_query(f"DROP TABLE {layout.database}.{table}{layout.on_cluster_clause} SYNC")

    def read_schema_version(_):
        with ClickHouse(tmp_path, settings) as collector:
            return collector.select_rows("SELECT max(Version) AS version FROM schema_versions")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(read_schema_version, range(3))) == [[{"version": SCHEMA_VERSION}]] * 3
    assert count_rows(clickhouse, "runs WHERE Tenant = ''") == 0


def test_export_rejects_wrong_cluster_setting_without_dead_letters(settings, spool, tmp_path):
    spool.append_rows([make_request_rows(make_span_row())])
    wrong_settings = replace(settings, cluster="" if settings.cluster else "one")
    with (
        ClickHouse(tmp_path, wrong_settings) as clickhouse,
        SpoolExporter(spool, clickhouse) as spool_exporter,
    ):
        assert not spool_exporter.drain_spool()
    assert "set clickhouse.cluster" in spool_exporter.get_status().last_error
    assert spool.get_status().dead_letter_batches == []


@prefer_cluster_layout
def test_move_embedded_rows_copies_each_row_once_after_interruption(
    clickhouse, tenant_name, tmp_path, monkeypatch
):
    tables = ("otel_traces", "otel_logs", "model_calls")

    def read_tables(source):
        rows_by_table = (
            source.select_rows(f"SELECT * FROM {table} WHERE Tenant = '{tenant_name}'") for table in tables
        )
        return [sorted(map(json.dumps, rows)) for rows in rows_by_table]

    with (
        ClickHouse(clickhouse.directory) as embedded,
        Spool(tmp_path / "old", SpoolSettings()) as spool,
        SpoolExporter(spool, embedded) as spool_exporter,
    ):
        span_fields = {"span_attributes": {"a": "\0\N{ROCKET}", "SampleRate": "4"}}
        spool.append_rows(
            [
                make_request_rows(*make_run_rows(f"t{index}", "run", **span_fields), tenant=tenant_name)
                for index in range(20)
            ]
        )
        assert spool_exporter.drain_spool(30)
        expected_rows = read_tables(embedded)
    with pytest.raises(RefusedError, match="clickhouse move"):
        erase_rows(clickhouse, RowErasure(tenant_name, runs=frozenset(["run"])))

    def interrupt_halfway(done_count, total_count):
        if done_count > total_count / 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(move, "CHUNK_BYTES", 1500)
    with pytest.raises(KeyboardInterrupt):
        move.move_embedded_rows(clickhouse, interrupt_halfway)
    assert move.move_embedded_rows(clickhouse, lambda *_: None)["otel_traces"] == 20
    assert read_tables(clickhouse) == expected_rows
    assert len(set(select_trace_ids(clickhouse, "otel_traces_trace_id_ts", tenant_name))) == 20
    assert not clickhouse.directory.exists()


def test_clickhouse_commands_move_data_directory_to_server(remote, ledger, tmp_path):
    request_path = tmp_path / "traces.pb"
    trace_fields = {"trace_id": secrets.token_bytes(16)}
    tool_span = otlp.make_tool_span(attributes={"spanledger.harness.version": "9"}, **trace_fields)
    request_path.write_bytes(
        otlp.make_traces(tool_span, otlp.make_chat_span(**trace_fields)).SerializeToString()
    )
    ledger.run_command("ingest", request_path)
    with remote.reserve_database(remote.cluster) as settings:
        keys = ("url", "password", "sql_user", "sql_password", "cluster")
        ledger.write_settings(
            "[clickhouse]\n" + "".join(f'{key} = "{getattr(settings, key)}"\n' for key in keys)
        )
        admin_options = ["--admin", remote.administrator.user]
        env = {"SPANLEDGER_CLICKHOUSE_ADMIN_PASSWORD": remote.administrator.password}
        run_spanledger("clickhouse", "setup", *admin_options, *ledger.options, env=env)
        assert {"table": "otel_traces", "rows": 2} in ledger.run_json("clickhouse", "move")
        runs = ledger.run_json("report", "runs", "--via", "usage", "--version", "9")
        assert [(run["model_calls"], run["tool_calls"]) for run in runs] == [(1, 1)]
        assert ledger.query_sql("SELECT Run FROM model_calls") == [{"Run": runs[0]["run"]}]
        (account,) = ledger.run_json("clickhouse", "account", "default", *admin_options, env=env)
        database = settings.url.rpartition("/")[2]
        assert (
            remote.run_query(f"SELECT sum(InputTokens) FROM {database}.model_calls", Account(**account))
            == "100"
        )


@pytest.mark.parametrize(
    ("invalid_settings", "expected_message"),
    [
        (ClickHouseSettings(), "embedded engine has no accounts"),
        (ClickHouseSettings("http://default:x@127.0.0.1:1"), "name the administrator"),
        (ClickHouseSettings("http://writer@127.0.0.1:1"), "no password"),
        (
            ClickHouseSettings("http://writer:x@127.0.0.1:1", sql_user="writer"),
            "must not be the account",
        ),
        (ClickHouseSettings("http://writer:x@127.0.0.1:1", ca="ca.pem"), "https://"),
        (ClickHouseSettings("https://writer:x@127.0.0.1:1", ca="none.pem"), "none.pem.*No such file"),
        (ClickHouseSettings("https://writer:x@127.0.0.1:1", key="key.pem"), "set together"),
    ],
)
def test_create_schema_and_accounts_rejects_invalid_settings(fake_server, invalid_settings, expected_message):
    url = invalid_settings.url.replace(".1:1", f".1:{fake_server.tls_port}")
    with pytest.raises(InvalidInputError, match=expected_message):
        accounts.create_schema_and_accounts(replace(invalid_settings, url=url), Account("default", ""))


def test_tls_verifies_server_and_client_certificates(fake_server, tmp_path):
    files = {"ca": "ca.pem", "certificate": "client.pem", "key": "client-key.pem"}
    settings = ClickHouseSettings(
        f"https://default@127.0.0.1:{fake_server.tls_port}/test_tls",
        fake_server.remote.administrator.password,
        **{key: str(fake_server.directory / file_name) for key, file_name in files.items()},
    )
    with ClickHouse(tmp_path, settings) as clickhouse:
        assert run_sql(clickhouse, "SELECT count() FROM otel_traces", "TSV", local=True) == b"0\n"
    for wrong_settings, expected_message in (
        (replace(settings, ca=""), "CERTIFICATE_VERIFY_FAILED"),
        (replace(settings, url=settings.url.replace("127.0.0.1", "localhost")), "mismatch"),
        (replace(settings, certificate="", key=""), "unavailable"),
    ):
        with (
            ClickHouse(tmp_path, wrong_settings) as clickhouse,
            pytest.raises(UnavailableError, match=expected_message),
        ):
            clickhouse.select_rows("SELECT 1")


def test_cluster_migration_creates_replicated_and_distributed_tables(fake_server):
    remote, layout = fake_server.remote, DatabaseLayout("replicated", "one")
    for database in layout.databases:
        remote.run_query(f"CREATE DATABASE {database}")
    for statement in build_migration_statements(layout):
        if not statement.startswith("INSERT"):
            assert " ON CLUSTER 'one'" in statement
            remote.run_query(statement)
    tables_json = remote.run_query(
        "SELECT database, name, engine_full FROM system.tables WHERE database LIKE 'replicated%' FORMAT JSON"
    )
    engines = {(row["database"], row["name"]): row["engine_full"] for row in json.loads(tables_json)["data"]}
    for definition in load_table_definitions():
        if definition.stores_rows and definition.has_column("TraceId"):
            assert "Replicated" in engines["replicated_local", definition.name]
            assert f"/{{shard}}/replicated/{definition.name}'" in engines["replicated_local", definition.name]
            assert engines["replicated", definition.name].startswith("Distributed(")
    for table in ("otel_traces", "otel_traces_inlet", "trace_runs"):
        assert engines["replicated", table].endswith(" cityHash64(TraceId))")
    assert "/all/" in engines["replicated", "model_prices"]
