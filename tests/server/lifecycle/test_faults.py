"""A server with a failing disk, a missing signing key or a corrupt log."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.lifecycle import make_run_traces, open_locked_writer
from tests.support.otlp import make_span, make_traces, post_otlp
from tests.support.server import wait_until


def get_tenant_errors(server):
    return {tenant["name"]: tenant["trouble"] for tenant in server.call_operation("status")[0]["tenants"]}


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs LD_PRELOAD and a C compiler"
)
def test_disk_errors_block_acknowledgements_until_disk_recovers(ledger, tmp_path):
    library_path = tmp_path / "failing_disk.so"
    source_path = Path(__file__).with_name("failing_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library_path, source_path, "-ldl"], check=True)
    with ledger.start_server(env={"LD_PRELOAD": str(library_path), "FAILING_DISK": str(tmp_path)}) as server:
        # The first request creates the trace context store, so it fails before it reaches the log.
        (tmp_path / "full").touch()
        assert post_otlp(server.http, make_traces(make_span())).status_code == 503
        assert "cannot use the trace context store" in server.get_output("status", code=1)
        (tmp_path / "full").unlink()
        assert post_otlp(server.http, make_traces(make_span())).status_code == 200

        for fault, expected_message in (("full", "No space left on device"), ("sync", "Input/output error")):
            request = make_run_traces(f"run-{fault}")
            (tmp_path / fault).touch()
            assert post_otlp(server.http, request).status_code == 503
            child_span = make_span(parent_span_id=b"external")  # goes to the spool only
            assert post_otlp(server.http, make_traces(child_span)).status_code == 503
            output = server.get_output("status", code=1)
            assert expected_message in output
            assert "cannot use the audit log" in output
            (tmp_path / fault).unlink()
            assert post_otlp(server.http, request).status_code == 200
            assert get_tenant_errors(server) == {"default": ""}
        assert [row["run_id"] for row in server.call_operation("audit.list")] == ["run-full", "run-sync"]
        assert server.call_operation("audit.verify")[0]["status"] == "ok"


def test_missing_key_or_corrupt_log_affects_only_its_tenant(ledger, tmp_path):
    names = ("default", "keyless", "damaged")
    with open_locked_writer(ledger.path) as writer:
        for name in names[1:]:
            writer.tenants.create_tenant(name)
    (key_path,) = (ledger.path / "keys/keyless").glob("signing-*")
    moved_key_path = key_path.rename(tmp_path / "key")
    (ledger.path / "logs/damaged/log.db").write_bytes(b"not a log" * 1000)
    with ledger.start_server() as server:
        tokens = {name: server.create_token("ingest", tenant=name) for name in names}

        def get_ingest_status(name):
            return post_otlp(server.http, make_run_traces("run-1"), token=tokens[name]).status_code

        assert [get_ingest_status(name) for name in names] == [200, 503, 503]
        errors = get_tenant_errors(server)
        assert errors["default"] == ""
        assert "signing key" in errors["keyless"]
        assert "is corrupt" in errors["damaged"]
        moved_key_path.rename(key_path)
        wait_until(lambda: get_ingest_status("keyless") == 200)
