"""Tests the commands that join and check a log, against a real server or data directory."""

import json
import time
from datetime import UTC, datetime, timedelta

from spanledger_audit.evidence import Rules
from tests.support import otlp
from tests.support.lifecycle import open_locked_writer
from tests.support.server import LocalInstance, run_spanledger


def make_declared_span(event_type, run_id="cleanup", **fields):
    """Return a span with `fields` as attributes: `decision_id` becomes `spanledger.decision.id`."""
    fields = {"event_type": event_type, "run_id": run_id} | fields
    attributes = {"spanledger." + key.replace("_", ".", 1): value for key, value in fields.items()}
    return otlp.make_span(event_type, attributes)


def make_shell_span(command, call_id):
    attributes = {
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": json.dumps({"command": command}),
        "gen_ai.agent.name": "janitor",
        "spanledger.run.id": "cleanup",
    }
    return otlp.make_tool_span("shell", attributes)


def test_audit_effects_leads_from_target_to_approver_and_proof(tenant, tmp_path):
    approval = make_declared_span("approval", decision_outcome="allow", approver_id="reviewer@example.com")
    approval.attributes.extend(otlp.make_key_values({"gen_ai.tool.call.id": "c2"}))
    tenant.send_requests(
        otlp.make_traces(
            make_shell_span("aws s3 ls s3://scratch", "c1"),
            make_shell_span("aws s3 rb s3://old-reports --force", "c2"),
        )
    )
    tenant.send_requests(otlp.make_traces(approval, make_declared_span("run.end", run_outcome="success")))
    day = datetime.fromtimestamp(otlp.START_NS // 10**9, UTC).date()

    auditor = tenant.make_remote_runner("auditor")
    [effect_row] = auditor.run_json(
        "audit", "effects", "--target", "old-reports", "--from", day, "--to", day + timedelta(1)
    )
    assert (effect_row["action"], effect_row["agent"], effect_row["approver"]) == (
        "aws s3 rb",
        "janitor",
        "reviewer@example.com",
    )
    timeline = auditor.get_output("run", "show", effect_row["run_id"])
    assert "shell aws s3 rb s3://old-reports (ok" in timeline
    assert "allowed by reviewer@example.com" in timeline

    proof = tmp_path / "proof.json"
    auditor.run_command("audit", "prove", "--run", effect_row["run_id"], "-o", proof)
    run_spanledger(
        "audit",
        "verify",
        proof,
        "--key",
        tenant.call_operation("audit.key")[0]["key"],
        env={"HOME": str(tmp_path)},
    )
    assert effect_row["event_id"] in proof.read_text()

    assert tenant.call_operation("audit.effects", target="old-reports", end=f"{day}T00:00:00Z") == []
    [row] = tenant.run_json("report", "completeness")
    assert (row["terminated"], row["completeness"]) == (1, 1.0)
    assert tenant.server.post_api("audit.effects", tenant.create_token("viewer")).status_code == 403


def test_audit_check_logs_rules_and_matches_offline_check(tmp_path):
    instance = LocalInstance(tmp_path / "data")
    instance.write_settings('[tenants.default.rules]\nrequire_decision = ["aws s3 rb"]\n')
    denied_spans = [
        make_declared_span("policy", decision_id="d", decision_outcome="deny"),
        make_declared_span("effect", decision_id="d"),
    ]
    (tmp_path / "in.pb").write_bytes(
        otlp.make_traces(
            *denied_spans, make_shell_span("aws s3 rb s3://a", "c1"), make_shell_span("ls", "c2")
        ).SerializeToString()
    )
    instance.run_command("ingest", tmp_path / "in.pb")

    result = instance.run_command("audit", "check", "--json", code=1)
    findings = [json.loads(line) for line in result.stdout.splitlines()]
    assert {(finding["kind"], finding["run_id"]) for finding in findings} == {
        ("denied_but_executed", "cleanup"),
        ("decision_missing", "cleanup"),
    }
    assert "1 effect could not be judged" in result.stderr

    export, key = tmp_path / "export", instance.get_output("audit", "key")
    instance.run_command("audit", "export", export)
    offline_result = run_spanledger("audit", "check", export, "--key", key, "--json", code=1)
    assert offline_result.stdout == result.stdout
    assert Rules(require_decision=("aws s3 rb",)).compute_digest() in offline_result.stderr

    [bodies_path] = [path for path in export.rglob("*") if path.is_file() and b'"deny"' in path.read_bytes()]
    bodies_path.write_bytes(bodies_path.read_bytes().replace(b'"deny"', b'"okay"'))
    tampered_result = run_spanledger("audit", "check", export, "--key", key, code=1)
    assert (tampered_result.stdout, tampered_result.stderr[:6]) == ("", "error:")


def test_unjudged_effect_exits_3_and_is_shown_until_its_command_is_trusted(tmp_path):
    instance = LocalInstance(tmp_path / "data")
    settings = '[tenants.default.rules]\nrequire_person = ["git push"]\n'
    instance.write_settings(settings)
    spans = make_shell_span("make deploy", "c1"), make_shell_span("ls", "c2")
    (tmp_path / "in.pb").write_bytes(otlp.make_traces(*spans).SerializeToString())
    instance.run_command("ingest", tmp_path / "in.pb")

    result = instance.run_command("audit", "check", "--json", code=3)
    row = json.loads(result.stdout)
    assert (row["kind"], row["reason"], row["rule"]) == ("unjudged", "script_not_read", "require_person")
    assert row["message"].endswith("(make deploy)")
    assert row["message"] in instance.get_output("run", "show", "cleanup")
    export, key = tmp_path / "export", instance.get_output("audit", "key")
    instance.run_command("audit", "export", export)
    assert run_spanledger("audit", "check", export, "--key", key, "--json", code=3).stdout == result.stdout

    with open_locked_writer(instance.path) as writer:
        writer.get_findings().check_runs_until("default", time.time_ns())
    [line] = [line for line in instance.run_json("audit", "tail") if line["kind"] == "finding"]
    assert (line["body"]["kind"], line["body"]["reason"]) == ("unjudged", "script_not_read")

    instance.write_settings(settings + 'trusted_commands = ["make deploy"]\n')
    assert instance.run_json("audit", "check") == []


def test_run_show_follows_delegations_and_external_decisions(tenant):
    tenant.send_requests(
        otlp.make_traces(
            make_declared_span(
                "delegation", "parent", delegation_target="helper\x1b[2J", delegation_run_id="child"
            ),
            make_declared_span(
                "approval", "approval-service", decision_id="d", approver_id="reviewer@example.com"
            ),
            make_declared_span("effect", "child", decision_id="d"),
        )
    )
    parent, child = tenant.call_operation("run.show", run="parent")
    assert (parent["children"], child["effects"][0]["approver"]) == (["child"], "reviewer@example.com")
    assert tenant.call_operation("run.show", run=child["traces"][0]) == [child]
    assert r"delegated to helper\x1b[2J" in tenant.get_output("run", "show", "parent")
    assert "no run 'absent'" in tenant.run_command("run", "show", "absent", code=2).stderr
    assert len(tenant.get_output("run", "list").splitlines()) == 4


def test_external_decision_is_in_proof_and_inconclusive_after_erasure(tmp_path):
    instance = LocalInstance(tmp_path / "data")
    instance.write_settings('[tenants.default.rules]\nrequire_person = ["*"]\n')
    effects = [
        make_declared_span("effect", name, decision_id=name) for name in ("requests", "cites", "invents")
    ]
    for effect in effects:
        effect.attributes.extend(otlp.make_key_values({"gen_ai.tool.name": "rm"}))
    spans = [
        make_declared_span("policy", "requests", decision_id="requests", decision_outcome="require_approval"),
        make_declared_span(
            "approval", "approval-service", decision_id="requests", approver_id="first@example.com"
        ),
        make_declared_span(
            "approval", "approval-service", decision_id="cites", approver_id="second@example.com"
        ),
        *effects,
    ]
    (tmp_path / "in.pb").write_bytes(otlp.make_traces(*spans).SerializeToString())
    instance.run_command("ingest", tmp_path / "in.pb")
    proof = instance.get_output("audit", "prove", "--run", "requests")
    assert "first@example.com" in proof
    assert "second@example.com" not in proof

    instance.run_command("audit", "erase", "--run", "approval-service", "--reason", "a request", "--yes")
    result = instance.run_command("audit", "check", "--json", code=1)
    assert {
        row["run_id"]: row["reason"] or row["kind"] for row in map(json.loads, result.stdout.splitlines())
    } == {
        "invents": "approval_missing",
        "requests": "records_retired",
        "cites": "records_retired",
    }
    assert "2 effects could not be judged" in result.stderr
    instance.run_command("audit", "export", tmp_path / "export")
    key = instance.get_output("audit", "key")
    assert (
        run_spanledger("audit", "check", tmp_path / "export", "--key", key, "--json", code=1).stdout
        == result.stdout
    )
    for run_id in ("requests", "cites"):
        timeline = instance.get_output("run", "show", run_id)
        assert "one made in another run was retired" in timeline
        assert "approval_missing" not in timeline


def test_connect_prints_settings_and_rejects_unknown_agent():
    assert "secret-token" in run_spanledger("connect", "codex", "--token", "secret-token").stdout
    assert "codex" in run_spanledger("connect", "nobody", code=2).stderr


def test_run_show_follows_delegation_to_session_of_several_runs(tmp_path):
    instance = LocalInstance(tmp_path / "data")
    spans = [make_declared_span("delegation", "parent", delegation_run_id="session")]
    for run_id in ("first", "second"):
        spans.append(make_declared_span("delegation", run_id, delegation_run_id="session"))
        session_attributes = {"gen_ai.conversation.id": "session"}
        spans.append(otlp.make_tool_span("search", session_attributes, trace_id=spans[-1].trace_id))
    (tmp_path / "in.pb").write_bytes(otlp.make_traces(*spans).SerializeToString())
    instance.run_command("ingest", tmp_path / "in.pb")

    assert "is part of 2 runs" in instance.run_command("run", "show", "session", code=2).stderr
    details = instance.run_json("run", "show", "parent")
    assert [detail["run"]["run_id"] for detail in details] == ["parent", "first", "second"]
    export, key = tmp_path / "export", instance.get_output("audit", "key")
    instance.run_command("audit", "export", export)
    output = run_spanledger("run", "show", "parent", export, "--key", key, "--json").stdout
    assert list(map(json.loads, output.splitlines())) == details


def test_digested_tool_name_is_unjudged_if_tenant_has_rule(tmp_path):
    instance = LocalInstance(tmp_path / "data")
    instance.write_settings("")
    span = otlp.make_tool_span("Delete my old reports", {"gen_ai.tool.call.arguments": '{"days": 30}'})
    (tmp_path / "in.pb").write_bytes(otlp.make_traces(span).SerializeToString())
    instance.run_command("ingest", tmp_path / "in.pb")
    assert instance.run_json("audit", "check") == []

    instance.write_settings('[tenants.default.rules]\nrequire_person = ["Delete*"]\n')
    row = json.loads(instance.run_command("audit", "check", "--json", code=3).stdout)
    assert (row["kind"], row["reason"], row["tool"][:6]) == ("unjudged", "tool_not_reported", "[text:")
