import json

import pytest

from tests.support.otlp import START_NS, make_span, make_tool_span, make_traces
from tests.support.server import run_spanledger

NS_PER_DAY = 86_400 * 10**9


def make_shell_span(command, run, actor, start):
    attributes = {
        "gen_ai.tool.call.arguments": json.dumps({"command": command}),
        "spanledger.run.id": run,
        "spanledger.actor.id": actor,
    }
    return make_tool_span("shell", attributes, start_time_unix_nano=start, end_time_unix_nano=start + 1)


@pytest.fixture(scope="module")
def populated_tenant(server):
    """A tenant with shell events on 21 and 22 September 2026, and one event from another service."""
    tenant = server.create_tenant()
    tenant.send_requests(
        make_traces(
            make_shell_span("aws s3 rb s3://old-reports", "run-1", "cleaner", START_NS),
            make_shell_span("git status", "run-2", "coder", START_NS + NS_PER_DAY),
        ),
        make_traces(make_tool_span("search"), resource={"service.name": "finder"}),
    )
    return tenant


def test_audit_list_json_has_documented_keys(populated_tenant):
    first = populated_tenant.run_json("audit", "list")[0]
    assert first["event_id"] and first["received"] > first["time"] == "2026-09-21T14:13:20.000000Z"
    assert (len(first["trace_id"]), len(first["span_id"])) == (32, 16)
    expected = {
        "index": 1,
        "type": "effect",
        "run_id": "run-1",
        "actor": "cleaner",
        "tool": "shell",
        "decision": None,
    }
    assert expected.items() <= first.items()


@pytest.mark.parametrize(
    ("options", "expected_indexes"),
    [
        (["--run", "run-2"], [2]),
        (["--actor", "cleaner", "--target", "old-reports"], [1]),
        (["--service", "finder", "--tool", "search"], [3]),
        (["--from", "2026-09-22"], [2]),
        (["--from", "2026-09-21T16:13:20+02:00", "--to", "2026-09-22T14:13:20"], [1, 3]),
        (["--all"], [0, 1, 2, 3]),
    ],
)
def test_audit_list_applies_filters(populated_tenant, options, expected_indexes):
    assert [row["index"] for row in populated_tenant.run_json("audit", "list", *options)] == expected_indexes


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--from", "last tuesday"], "is not a time such as"),
        (["--from", "2026-09-22", "--to", "2026-09-22"], "the period is empty"),
        (["--run", "\udcff"], "not valid UTF-8"),
        (["--tenant", "missing"], "there is no tenant 'missing'"),
    ],
)
def test_audit_list_exits_2_on_invalid_options(server, options, expected_message):
    assert expected_message in server.run_command("audit", "list", *options, code=2).stderr


def test_audit_list_prints_one_table_row_per_event(populated_tenant):
    header, first, *other_rows = populated_tenant.get_output("audit", "list").splitlines()
    assert header.split()[:5] == ["INDEX", "TIME", "TYPE", "ACTOR", "TOOL"] and len(other_rows) == 2
    assert first.split()[:5] == ["1", "2026-09-21T14:13:20Z", "effect", "cleaner", "shell"]
    assert first.endswith("aws s3 rb s3://old-reports")


def test_commands_escape_terminal_control_characters(server, tenant):
    name = "[red]a\x1b[2J\x9b1m\u202e\nb 工具"
    tool = name.replace("\n", "") + "\n"  # the name filter digests a tool name with an inner newline
    span = make_tool_span(tool, {f"key{name}": 1, "spanledger.run.id": name})
    unknown_span = make_span("step", {"gen_ai.operation.name": "unknown"})  # `status` lists its service
    tenant.send_requests(make_traces(span, unknown_span, resource={"service.name": name}))
    query = f"SELECT SpanName, ServiceName FROM otel_traces WHERE Tenant = '{tenant.name}'"
    table, as_json = tenant.get_output("audit", "list"), tenant.get_output("audit", "list", "--json")
    for output in (table, as_json, tenant.get_output("status"), server.get_output("sql", query)):
        assert "[red]a" in output and output.replace("\n", "").isprintable()
    assert len(table.splitlines()) == 2 and "工具" in table
    event = json.loads(as_json)
    assert event["tool"] == tool and name in event.values()


def test_audit_list_streams_all_rows_and_exits_silently_on_closed_pipe(tenant):
    tenant.send_requests(make_traces(*(make_tool_span() for _ in range(3000))))
    auditor = tenant.make_remote_runner("auditor")
    assert [row["index"] for row in auditor.run_json("audit", "list")] == list(range(1, 3001))
    for runner in (tenant, auditor):
        with runner.start_command("audit", "list") as process:
            assert process.stdout.readline().startswith("INDEX")
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.parametrize("route", ["local", "api"])
def test_audit_verify_checks_export_and_proof_with_only_the_key(server, tenant, tmp_path, route):
    tenant.send_requests(
        make_traces(
            make_shell_span("aws s3 rb s3://old-reports", "run-1", "cleaner", START_NS),
            make_tool_span("other"),
        )
    )
    runner = tenant if route == "local" else tenant.make_remote_runner("auditor")
    export, proof, checkpoint_path = tmp_path / "export", tmp_path / "proof.json", tmp_path / "checkpoint"
    key = runner.get_output("audit", "key")
    checkpoint_path.write_text(runner.run_command("audit", "checkpoint").stdout)
    size = runner.run_json("audit", "export", export)[0]["size"]
    runner.run_command("audit", "prove", "--run", "run-1", "-o", proof)
    assert runner.get_output("audit", "verify", "--key", key, "--checkpoint", checkpoint_path).startswith(
        "OK"
    )

    def run_verify(path, *options, code=0):
        environment = {"SPANLEDGER_DATA_DIR": str(tmp_path / "missing")}
        return run_spanledger(
            "audit", "verify", path, "--key", key, *options, env=environment, code=code
        ).stdout

    assert json.loads(run_verify(export, "--checkpoint", checkpoint_path, "--json"))["size"] == size
    assert "Not checked" in run_verify(proof)
    assert not (tmp_path / "missing").exists()
    for path in filter(lambda path: path.is_file(), export.rglob("*")):
        path.write_bytes(path.read_bytes().replace(b"old-reports", b"tmp-scratch"))
    assert "First bad record: index 1" in run_verify(export, code=1)


def test_audit_verify_rejects_wrong_key_and_rollback(server, tenant, tmp_path):
    tenant.run_command("audit", "export", tmp_path / "old")
    tenant.send_requests(make_traces(make_tool_span()))
    (tmp_path / "checkpoint").write_text(tenant.call_operation("audit.checkpoint")[0]["checkpoint"])
    key, other_key = (
        tenant.call_operation("audit.key")[0]["key"],
        server.call_operation("audit.key")[0]["key"],
    )
    assert "needs --key" in run_spanledger("audit", "verify", tmp_path / "old", code=2).stderr
    run_spanledger(
        "audit", "verify", tmp_path / "old", "--key", key, "--checkpoint", tmp_path / "checkpoint", code=1
    )
    assert tenant.get_output("audit", "verify", "--key", other_key, code=1).startswith("FAILED")


def test_lightweight_commands_do_not_import_heavy_packages(populated_tenant, tmp_path):
    def list_imported_packages(*arguments):
        import_log = run_spanledger(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        return {line.rpartition("|")[2].strip().partition(".")[0] for line in import_log.splitlines()}

    heavy_packages = {
        "chdb",
        "grpc",
        "clickhouse_connect",
        "google",
        "starlette",
        "uvicorn",
        "spanledger_collector",
    }
    populated_tenant.run_command("audit", "export", tmp_path / "export")
    verify_imports = list_imported_packages(
        "audit",
        "verify",
        tmp_path / "export",
        "--key",
        populated_tenant.call_operation("audit.key")[0]["key"],
    )
    assert "cryptography" in verify_imports and not verify_imports & heavy_packages
    assert not list_imported_packages("audit", "key", *populated_tenant.options) & heavy_packages
    assert not list_imported_packages("--help") & (heavy_packages | {"msgspec", "cryptography"})
