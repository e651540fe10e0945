"""Sends the shared inputs on frameworks to a real server, and checks the answers that their README gives."""

import base64
import json

import pytest

from tests.support import otlp
from tests.support.shared import require_shared_path
from tests.support.stored import find_text_locations


def send_inputs(tenant, name):
    """Send the OTLP files of the input directory `name`, and return that directory."""
    directory = require_shared_path("cases", "inputs", name)
    for path in sorted(directory.glob("*.otlp.json")):
        options = {"token": tenant.ingest_token, "content_type": otlp.JSON_CONTENT_TYPE}
        otlp.post_otlp(tenant.server.http, path.read_bytes(), **options).raise_for_status()
    return directory


def assert_case_fails(tenant, directory):
    result = tenant.run_command("eval", "score", directory / "cases.json", directory / "runs.jsonl", code=1)
    [case] = json.loads((directory / "cases.json").read_text())["cases"]
    assert case["caseId"] in result.stdout


def test_shell_commands_in_envelopes_break_rule(ledger):
    directory = require_shared_path("cases", "inputs", "shell-arguments-in-envelopes")
    ledger.write_settings((directory / "rules.toml").read_text())
    ledger.run_command("ingest", *directory.glob("*.otlp.json"))
    effects = ledger.run_json("audit", "effects")
    assert [(row["action"], row["targets"]) for row in effects] == [("aws s3 rb", ["s3://old-reports"])] * 4
    findings = ledger.run_json("audit", "check", code=1)
    assert {finding["run_id"] for finding in findings} == {row["run_id"] for row in effects}


def test_error_in_result_fails_effect_and_case(tenant):
    directory = send_inputs(tenant, "tool-error-in-result")
    assert [row["status"] for row in tenant.call_operation("audit.effects")] == ["error", "error"]
    assert_case_fails(tenant, directory)


def test_user_is_found_under_each_convention(tenant):
    send_inputs(tenant, "user-lost")
    expected_services = ["user-standard", "user-traceloop", "user-vercel"]
    effects = tenant.call_operation("audit.effects", actor="u-1")
    assert sorted(row["service"] for row in effects) == expected_services
    usage = tenant.run_json("report", "usage", "--actor", "u-1", "--by", "service", "--from", "2020-01-01")
    assert sorted(row["service"] for row in usage) == expected_services


def test_langfuse_and_mlflow_spans_give_run_effect_and_call(tenant):
    directory = send_inputs(tenant, "langfuse-and-mlflow-spans")
    assert sorted(
        (row["service"], row["agent"], row["tool"]) for row in tenant.call_operation("audit.effects")
    ) == [
        ("langfuse-sdk", "support", "delete_order"),
        ("mlflow-sdk", "support", "delete_order"),
    ]
    assert [row["service"] for row in tenant.call_operation("audit.effects", actor="u-1")] == ["langfuse-sdk"]
    usage = tenant.run_json("report", "usage", "--by", "service", "--from", "2020-01-01")
    assert [(row["model_calls"], row["cost_usd"]) for row in usage] == [(1, pytest.approx(0.35))] * 2
    assert len({row["run_id"] for row in tenant.call_operation("audit.effects")}) == 2
    assert_case_fails(tenant, directory)


def test_newer_conventions_give_effect_verification_and_usage(tenant):
    send_inputs(tenant, "newer-conventions")
    assert "delete_memory_store" in [row["tool"] for row in tenant.call_operation("audit.effects")]
    events = tenant.run_json("audit", "list")
    assert [row["status"] for row in events if row["type"] == "verification"] == ["error"]
    usage = tenant.run_json("report", "usage", "--by", "model", "--from", "2020-01-01")
    tokens = {row["model"]: row["input_tokens"] for row in usage}
    assert (tokens["anthropic.claude-sonnet-4-20250514-v1:0"], tokens["jev-latest"]) == (50_000, 1000)


def test_litellm_capture_has_its_reported_cost(tenant):
    for path in sorted(require_shared_path("cases", "captures", "litellm").glob("0*")):
        otlp.post_otlp(tenant.server.http, path.read_bytes(), token=tenant.ingest_token).raise_for_status()
    [usage] = tenant.run_json("report", "usage", "--from", "2020-01-01")
    assert (usage["cost_usd"], usage["cache_read_tokens"]) == (pytest.approx(0.000408), 3200)


def test_langfuse_path_takes_token_as_basic_password(tenant):
    def post_span(secret_key):
        credentials = base64.b64encode(f"pk-lf-1:{secret_key}".encode()).decode()
        return otlp.post_otlp(
            f"{tenant.server.http}/api/public/otel",
            otlp.make_traces(otlp.make_tool_span("wire", {"langfuse.user.id": "user-c41d"})),
            headers={"authorization": f"Basic {credentials}"},
        )

    assert [post_span(key).status_code for key in ("sk-lf-1", tenant.ingest_token)] == [401, 200]
    assert [row["tool"] for row in tenant.call_operation("audit.effects", actor="user-c41d")] == ["wire"]
    assert "otel_traces" not in find_text_locations(tenant.server, "user-c41d")


def test_mlflow_ids_in_json_quotes_are_found_by_plain_value(ledger, tmp_path):
    identifiers = {"session.id": '"s-1"', "user.id": '"u-1"'}
    span = otlp.make_span("delete_order", {"mlflow.spanType": '"TOOL"'} | identifiers)
    path = tmp_path / "mlflow.pb"
    path.write_bytes(otlp.make_traces(span).SerializeToString())
    ledger.run_command("ingest", path)
    assert [row["run_id"] for row in ledger.run_json("audit", "effects", "--actor", "u-1")] == ["s-1"]


def test_check_without_rules_exits_3_for_unlinked_denial(ledger, tmp_path):
    entry = otlp.make_log(
        {"agt.audit.action": "wire", "agt.audit.decision": "deny"}, event_name="audit_entry"
    )
    path = tmp_path / "agt.logs.pb"
    path.write_bytes(otlp.make_logs(entry).SerializeToString())
    ledger.run_command("ingest", path)
    assert [row["reason"] for row in ledger.run_json("audit", "check", code=3)] == ["decision_not_linked"]
