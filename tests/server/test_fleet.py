"""The alert and failure operations, on a real server that has received the demo's simulated fleet."""

import pytest

from spanledger_analysis.attribution import FailureClass
from spanledger_cli.demo import fleet
from tests.support.server import LocalInstance, wait_until
from tests.support.webhook import run_webhook_server

SETTINGS = """
[listen]
console_url = "https://ledger.example.com"
[alerts]
webhook = "{url}"
[alerts.rules.policy-violations]
settle_seconds = 0
[alerts.rules.failing]
kind = "threshold"
report = "tasks"
measure = "failure_rate"
above = 0.25
by = ["service", "version"]
hours = 48
owner = "sre"
runbook = "Roll back."
"""


@pytest.fixture(scope="module")
def webhook():
    with run_webhook_server() as webhook_server:
        yield webhook_server


@pytest.fixture(scope="module")
def fleet_server(tmp_path_factory, webhook):
    instance = LocalInstance(tmp_path_factory.mktemp("fleet"))
    instance.write_settings(SETTINGS.format(url=webhook.url))
    with instance.start_server() as server:
        fleet.send_fleet(server.http)
        yield server


def test_alert_check_fires_only_for_regression_and_violations(fleet_server, webhook):
    statuses = fleet_server.run_json("alert", "check", code=1)
    expected = {
        ("unknown-tool-errors", fleet.REGRESSED_SERVICE),
        ("failing", f"{fleet.REGRESSED_SERVICE}, {fleet.REGRESSED_VERSION}"),
        ("policy-violations", "ops-agent: approval_missing"),
        ("policy-violations", "ops-agent: arguments_changed"),
        ("policy-violations", "ops-agent: denied_but_executed"),
    }
    assert {
        (status["rule"], status["group"]) for status in statuses if status["state"] == "firing"
    } == expected
    assert {status["rule"] for status in statuses if status["state"] == "ok"} == {
        "audit-coverage",
        "cost",
        "false-completions",
    }
    fleet_server.call_operation("alert.check")
    wait_until(lambda: len(webhook.accepted) >= len(expected))
    assert sorted((body["rule"], body["group"]) for body in webhook.accepted) == sorted(expected)

    (notification,) = webhook.get_accepted_by_rule("unknown-tool-errors")
    assert (notification["status"], notification["version"], notification["owner"]) == (
        "firing",
        fleet.REGRESSED_VERSION,
        "sre-on-call",
    )
    for example in (notification["examples"][0], webhook.get_accepted_by_rule("failing")[0]["examples"][0]):
        assert example["url"] == f"https://ledger.example.com/t/default/runs/{example['run_id']}"
        assert (
            fleet_server.call_operation("report", name="runs", run=example["run_id"])[0]["version"]
            == fleet.REGRESSED_VERSION
        )


def test_failure_clusters_lists_regression_first(fleet_server):
    clusters = fleet_server.call_operation("failure.clusters")
    largest = clusters[0]
    assert (largest["failure_class"], largest["versions"]) == ("tool_execution", [fleet.REGRESSED_VERSION])
    assert len({cluster["failure_class"] for cluster in clusters} & set(FailureClass)) >= 10
    assert len(fleet_server.call_operation("failure.list", cluster=largest["cluster"])) == largest["runs"]
    low_confidence_runs = fleet_server.call_operation("failure.list", below_confidence=0.3)
    assert low_confidence_runs and all(run["confidence"] < 0.3 for run in low_confidence_runs)


def test_failure_show_uses_passing_runs_to_explain_unclassified_run(fleet_server):
    (unclassified_run,) = fleet_server.call_operation(
        "failure.list", failure_class="", family="order-change", limit=1
    )
    output = fleet_server.get_output("failure", "show", unclassified_run["run_id"])
    assert "1. cancel_order is foreign to the task (tool_selection" in output


def test_failure_label_overrides_attribution_and_logs_history(fleet_server):
    (original_row,) = fleet_server.call_operation("failure.list", failure_class="permission", limit=1)
    run_id = original_row["run_id"]
    event_id = fleet_server.call_operation("failure.show", run=run_id)[0]["candidates"][0]["event_id"]
    fleet_server.run_command(
        "failure",
        "label",
        run_id,
        "environment=0.4",
        "task-specification",
        "--event",
        event_id,
        "--note",
        "why",
    )
    auditor_token = fleet_server.create_token("auditor", subject="reviewer@example.com")
    fleet_server.post_api(
        "failure.label", auditor_token, run=run_id, labels=[{"failure_class": "coordination"}]
    ).raise_for_status()

    (attribution,) = fleet_server.call_operation("failure.show", run=run_id)
    first, second = attribution["corrections"]
    assert [label["failure_class"] for label in first["labels"]] == ["task_specification", "environment"]
    assert (first["event_id"], first["note"], second["by"]) == (event_id, "why", "reviewer@example.com")
    assert attribution["labels"] == [{"failure_class": "coordination", "confidence": 1}]
    assert attribution["candidates"][0]["failure_class"] == "permission"
    (corrected_row,) = fleet_server.call_operation("failure.list", cluster=attribution["cluster"])
    assert (corrected_row["run_id"], corrected_row["failure_class"], corrected_row["confidence"]) == (
        run_id,
        "coordination",
        1,
    )
    assert fleet_server.call_operation("audit.verify")[0]["status"] == "ok"


@pytest.mark.parametrize(
    ("role", "overrides", "expected_status"),
    [
        ("viewer", {}, 403),
        ("auditor", {"run": "nobody"}, 404),
        ("auditor", {"event_id": "none"}, 400),
        ("auditor", {"labels": []}, 400),
        ("auditor", {"labels": [{"failure_class": "other"}]}, 400),
        ("auditor", {"labels": [{"failure_class": "verifier", "confidence": 80}]}, 400),
        ("auditor", {"labels": [{"failure_class": "verifier"}] * 2}, 400),
    ],
)
def test_failure_label_rejects_invalid_correction_without_writing(
    fleet_server, role, overrides, expected_status
):
    token, arguments = (
        fleet_server.create_token(role),
        {"run": "sim-ops-0001", "labels": [{"failure_class": "verifier"}]},
    )
    checkpoint = fleet_server.call_operation("audit.checkpoint")
    assert (
        fleet_server.post_api("failure.label", token, **arguments | overrides).status_code == expected_status
    )
    assert fleet_server.call_operation("audit.checkpoint") == checkpoint


def test_failures_and_alerts_are_isolated_by_tenant(fleet_server):
    other_tenant = fleet_server.create_tenant()
    assert (
        other_tenant.call_operation("failure.clusters") == other_tenant.call_operation("failure.list") == []
    )
    assert {status["state"] for status in other_tenant.call_operation("alert.list")} == {"ok", "no_data"}
