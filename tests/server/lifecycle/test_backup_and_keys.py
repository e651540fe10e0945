"""Exports, key rotation, witnesses, backup and restore, and data stored in format version 1."""

import shutil
from pathlib import Path

from spanledger_audit.tlog import Verifier
from spanledger_server.erasure_journal import ErasureRequest
from tests.support.lifecycle import make_run_traces, open_locked_writer
from tests.support.otlp import post_otlp
from tests.support.server import LocalInstance, run_spanledger, wait_until
from tests.support.stored import find_text_locations, query_server
from tests.support.tlog import run_mock_witness

FROZEN_DIRECTORY = Path(__file__).parent / "frozen"


def contains_text(directory, text):
    return any(text.encode() in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_remote_export_follows_erasure_and_key_rotation(tenant, tmp_path):
    export, auditor = tmp_path / "export", tenant.make_remote_runner("auditor")
    tenant.send_requests(make_run_traces("run-exported"))
    first_key = tenant.call_operation("audit.key")[0]["key"]
    auditor.run_command("audit", "export", export)
    assert contains_text(export, "run-exported")
    assert tenant.get_output("audit", "rotate-key", "--yes") != first_key
    (receipt,) = tenant.call_operation("audit.erase", run="run-exported", reason="r")
    assert receipt["copies"][0]["destination"].endswith(str(export))
    auditor.run_command("audit", "export", export)
    assert not contains_text(export, "run-exported")
    run_spanledger("audit", "verify", export, "--key", first_key)


def test_witnesses_cosign_periodically_and_verify_checks_quorum(ledger):
    with open_locked_writer(ledger.path) as writer:
        key = Verifier.from_text(writer.logs.create_reader("default").get_verifier_key())
    with run_mock_witness(key) as witness, run_mock_witness() as unconfigured_witness:
        servers = "".join(
            f'[[witnesses.servers]]\nurl = "{mock.url}"\nkey = "{mock.verifier}"\n'
            for mock in (witness, unconfigured_witness)
        )
        ledger.write_settings(f"[witnesses]\nevery_seconds = 1\n{servers}")
        with ledger.start_server() as server:
            post_otlp(server.http, make_run_traces("run-w")).raise_for_status()

            def get_witness_statuses():
                return server.call_operation("status")[0]["tenants"][0]["upkeep"]["witnesses"]

            wait_until(lambda: get_witness_statuses()[0]["cosigned_size"] == 2)
            assert "does not know this log" in server.get_output("status")
    witness_options = ("--witness", witness.verifier, "--witness", unconfigured_witness.verifier)
    assert ledger.run_json("audit", "verify", *witness_options, "--quorum", 1)[0]["witnessed"] == 2
    assert "too few witnesses" in ledger.get_output("audit", "verify", *witness_options, code=1)


def test_restore_reapplies_later_erasures_and_holds(ledger, tmp_path):
    backup, export, restored = tmp_path / "backup", tmp_path / "export", LocalInstance(tmp_path / "restored")
    ledger.write_settings('[privacy]\nvault = "all"\n')
    with ledger.start_server() as server:
        post_otlp(server.http, make_run_traces("run-erased")).raise_for_status()
        post_otlp(server.http, make_run_traces("run-kept", person="leaver@example.com")).raise_for_status()
        token, old_key = server.create_token("auditor"), server.call_operation("audit.key")[0]["key"]
        ((pseudonym,),) = (
            row.values()
            for row in query_server(server, "SELECT Actor FROM model_calls WHERE Run = 'run-kept'")
        )
        post_otlp(server.http, make_run_traces("run-vault")).raise_for_status()
        server.run_command("backup", backup)
    assert not list(backup.rglob("signing-*"))
    shutil.copytree(ledger.path / "clickhouse", restored.path / "clickhouse", symlinks=True)
    with open_locked_writer(ledger.path) as writer:
        for kind, name in (("run", "run-erased"), ("person", "leaver@example.com")):
            writer.get_erasure().execute_erasure(
                ErasureRequest(tenant="default", kind=kind, name=name, by="me", reason="r")
            )
        writer.tenants.get_log("default").add_hold(by="me", reason="case 4", run="run-vault")
    ledger.run_command("audit", "export", export)

    assert "--waive" in restored.run_command("restore", backup, code=2).stderr
    (result,) = restored.run_json("restore", backup, "--export", export)
    assert result["key"].partition("+")[0] != old_key.partition("+")[0]
    with restored.start_server() as server:
        wait_until(lambda: not server.call_operation("status")[0]["tenants"][0]["upkeep"]["erasures_pending"])
        assert find_text_locations(server, "run-erased", "leaver@example.com", pseudonym) == set()
        assert "otel_traces" in find_text_locations(server, "run-kept")
        assert [hold["run"] for hold in server.call_operation("audit.holds")] == ["run-vault"]
        assert server.call_operation("audit.verify", key=result["key"])[0]["status"] == "ok"
        assert server.post_api("audit.list", token).status_code == 401

        assert (
            server.post_api(
                "audit.reveal", server.create_token("viewer"), run="run-vault", purpose="p"
            ).status_code
            == 403
        )
        auditor = server.make_remote_runner(server.create_token("auditor", subject="reviewer@example.com"))
        assert "notes of run-vault" in auditor.get_output(
            "audit", "reveal", "--run", "run-vault", "--purpose", "case 4"
        )
        (access,) = (
            row for row in server.call_operation("audit.list", all=True) if row["type"] == "access.reveal"
        )
        assert (access["actor"], access["body"]["purpose"]) == ("reviewer@example.com", "case 4")


def test_format_version_1_data_opens_and_verifies(tmp_path):
    key = (FROZEN_DIRECTORY / "first-key").read_text().strip()
    instance = LocalInstance(shutil.copytree(FROZEN_DIRECTORY / "data", tmp_path / "data"))
    run_spanledger("audit", "verify", FROZEN_DIRECTORY / "export", "--key", key)
    with instance.start_server() as server:
        (verdict,) = server.call_operation("audit.verify", key=key)
        assert (verdict["status"], verdict["retired"]) == ("ok", 1)
        assert server.call_operation("audit.reveal", run="run-kept", purpose="p")[0]["content"]
        assert [hold["run"] for hold in server.call_operation("audit.holds")] == ["run-kept"]
        assert query_server(server, "SELECT Run FROM model_calls") == [{"Run": "run-kept"}]  # from the spool


def test_restore_with_waiver_replaces_one_tenants_corrupt_log(ledger, tmp_path):
    backup, checkpoint_path, tenant_options = (
        tmp_path / "backup",
        tmp_path / "checkpoint",
        ("--tenant", "acme"),
    )
    with ledger.start_server() as server:
        tenant = server.create_tenant("acme")
        tenant.send_requests(make_run_traces("run-before"))
        server.run_command("backup", backup)
        tenant.send_requests(make_run_traces("run-after"))
        checkpoint_path.write_text(tenant.call_operation("audit.checkpoint")[0]["checkpoint"])
        other_key = server.call_operation("audit.key")
    (ledger.path / "logs/acme/log.db").write_bytes(b"damaged" * 1000)
    ledger.run_command("audit", "verify", *tenant_options, code=1)

    restore_command = ("restore", backup, *tenant_options, "--waive", "there is no export")
    assert "move that directory elsewhere" in ledger.run_command(*restore_command, code=1).stderr
    (ledger.path / "logs/acme").rename(tmp_path / "damaged")
    (result,) = ledger.run_json(*restore_command)
    assert (result["tenant"], result["waived"]) == ("acme", True)
    with ledger.start_server() as server:
        post_otlp(server.http, make_run_traces("run-new"), token=tenant.ingest_token).raise_for_status()
        assert [row["run_id"] for row in server.call_operation("audit.list", tenant="acme")] == [
            "run-before",
            "run-new",
        ]
        assert server.call_operation("audit.key") == other_key
    assert "the operator waived that" in ledger.get_output(
        "audit", "verify", *tenant_options, "--key", result["key"]
    )
    # The saved checkpoint reveals the lost entries.
    ledger.run_command("audit", "verify", *tenant_options, "--checkpoint", checkpoint_path, code=1)
