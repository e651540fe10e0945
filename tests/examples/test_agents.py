"""Runs the example agents as subprocesses against a real server."""

import subprocess
import sys
from pathlib import Path

from spanledger_audit.evidence import check, join
from spanledger_audit.verify import verified_events
from tests.support.semconv import build_agent_environment

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, tenant, protocol="http/protobuf"):
    environment = build_agent_environment(
        f"http://{tenant.server.grpc}" if protocol == "grpc" else tenant.server.http,
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_EXPORTER_OTLP_HEADERS=f"authorization=Bearer%20{tenant.ingest_token}",
    )
    process = subprocess.run(
        [sys.executable, EXAMPLES / name], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def export_single_run(tenant, output_directory):
    """Return the tenant's only run as an external auditor reads it: exported, then verified by public key."""
    tenant.run_command("audit", "export", output_directory / "export")
    [run] = join(verified_events(output_directory / "export", tenant.call_operation("audit.key")[0]["key"]))
    return run


def test_pydantic_ai_example_is_audited_without_spanledger_imports(tenant, tmp_path):
    assert "spanledger" not in (EXAMPLES / "pydantic_ai_agent.py").read_text()
    assert "invoices" in run_example("pydantic_ai_agent.py", tenant)
    run = export_single_run(tenant, tmp_path)
    assert {(effect.facts.tool, effect.status) for effect in run.effects} == {
        ("delete_bucket", "ok"),
        ("list_buckets", "ok"),
    }
    assert len(run.effects) == 2
    assert "invoices" not in str(tenant.call_operation("audit.list"))


def test_coding_task_example_records_events_from_policy_to_commit(tenant, tmp_path):
    run_id = run_example("coding_task.py", tenant, "grpc")
    assert " ".join(event["type"] for event in tenant.call_operation("audit.list")) == (
        "run.start checkpoint verification policy effect verification policy approval effect commit run.end"
    )
    run = export_single_run(tenant, tmp_path)
    assert (run.id, run.outcome) == (run_id, "success")
    assert not check([run]).findings
    assert [(effect.facts.tool, effect.status, effect.approver) for effect in run.effects] == [
        ("write_file", "ok", ""),
        ("publish", "ok", "reviewer@example.com"),
    ]
    [commit] = run.commits
    assert [verification.facts.status for verification in commit.verifications] == ["ok"]
