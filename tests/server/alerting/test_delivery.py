"""Alert evaluation and delivery in a running server, with outages, restarts, erasure and tampering."""

import sqlite3
from contextlib import closing

from spanledger_audit.store.schema import LOG_FILE
from spanledger_semconv import attributes as keys
from tests.support.alerts import make_decision_span, make_span_times, make_unapproved_spans
from tests.support.otlp import make_chat_span, make_span, make_tool_span, make_traces, post_otlp
from tests.support.server import wait_until
from tests.support.webhook import SECRET_PATH, run_webhook_server

URL_UNSAFE_RUN_ID = "a/b c?<d>"


def get_violations_status(server):
    return next(
        status for status in server.call_operation("alert.list") if status["rule"] == "policy-violations"
    )


def test_alert_is_delivered_once_despite_webhook_outage_and_crash(ledger):
    with run_webhook_server() as webhook:
        ledger.write_settings(
            f'[alerts]\nwebhook = "{webhook.url}"\nevery_seconds = 1\n'
            "rules.policy-violations.settle_seconds = 2"
        )
        webhook.status = 503
        with ledger.start_server() as server:
            server.call_operation("alert.check")
            post_otlp(
                server.http,
                make_traces(
                    *make_unapproved_spans(URL_UNSAFE_RUN_ID), *make_unapproved_spans("run-to-erase")
                ),
            )
            wait_until(lambda: len(webhook.refused) > 1)
            undelivered_status = get_violations_status(server)
            assert (undelivered_status["state"], undelivered_status["undelivered"]) == ("firing", 1)
            assert undelivered_status["delivery_error"] == "the webhook returned HTTP 503"
            server.call_operation("audit.erase", run="run-to-erase", reason="asked")
            wait_until(lambda: "run-to-erase" not in (ledger.path / "state/alerts/default.json").read_text())
            assert (
                SECRET_PATH not in server.log_text + (ledger.path / "state/alerts/default.json").read_text()
            )
            server.kill_process()
        webhook.status = 200
        with ledger.start_server() as server:
            (notification,) = wait_until(lambda: webhook.accepted)
            assert {body["id"] for body in webhook.refused} == {notification["id"]}
            link = f"{server.console}/t/default/runs/a%2Fb%20c%3F%3Cd%3E"
            assert notification["examples"] == [{"run_id": URL_UNSAFE_RUN_ID, "url": link}]
            assert get_violations_status(server)["since"] == undelivered_status["since"]
            post_otlp(
                server.http, make_traces(make_decision_span(URL_UNSAFE_RUN_ID, "approval", "allow", 0.2))
            )
            wait_until(lambda: len(webhook.accepted) > 1)
            server.call_operation("alert.check")
        assert [body["status"] for body in webhook.accepted] == ["firing", "resolved"]


def test_late_approval_does_not_fire_alert(tenant):
    tenant.send_requests(make_traces(*make_unapproved_spans("run")))
    assert "pending" in {status["state"] for status in tenant.call_operation("alert.check")}
    tenant.send_requests(make_traces(make_decision_span("run", "approval", "allow", 0.2)))
    assert {status["state"] for status in tenant.call_operation("alert.check")} == {"ok", "no_data"}


def test_cost_rise_and_false_completions_fire_separate_alerts(tenant):
    def make_run(service, run_index, cost, is_verified, hours_ago):
        run_attributes, times = {keys.RUN_ID: f"{service}-{run_index}"}, make_span_times(hours_ago)
        verification_attributes = {
            keys.EVENT_TYPE: "verification",
            keys.EVENT_STATUS: "ok" if is_verified else "error",
        }
        return make_traces(
            make_chat_span(
                attributes=run_attributes | {keys.COST_USD: cost * (1 + run_index % 3 / 10)}, **times
            ),
            make_span("tests", run_attributes | verification_attributes, **times),
            make_span(
                "end", run_attributes | {keys.EVENT_TYPE: "run.end", keys.RUN_OUTCOME: "success"}, **times
            ),
            resource={"service.name": service},
        )

    request = make_traces()
    for run_index in range(50):
        is_recent = run_index < 10
        request.MergeFrom(
            make_run(
                "expensive", run_index, 0.5 if is_recent else 0.1, True, 0.1 if is_recent else 20 + run_index
            )
        )
        request.MergeFrom(
            make_run("false-success", run_index, 0.1, not is_recent, 0.1 if is_recent else 20 + run_index)
        )
    tenant.send_requests(request)
    firing_groups = {
        (status["rule"], status["group"])
        for status in tenant.call_operation("alert.check")
        if status["state"] == "firing"
    }
    assert firing_groups == {("cost", "expensive"), ("false-completions", "false-success")}


def test_tampered_log_fires_alert_while_ingest_continues(ledger):
    def replace_in_log(old_bytes, new_bytes):
        with closing(sqlite3.connect(ledger.path / "logs/default" / LOG_FILE, timeout=10)) as log, log:
            statement = (
                "UPDATE entries_0 SET facts = CAST(replace(facts, ?, ?) AS BLOB) WHERE instr(facts, ?)"
            )
            assert log.execute(statement, (old_bytes, new_bytes, old_bytes)).rowcount

    with run_webhook_server() as webhook:
        ledger.write_settings(
            f'[alerts]\nwebhook = "{webhook.url}"\nrules.log-verification.every_seconds = 1'
        )
        with ledger.start_server() as server:
            post_otlp(server.http, make_traces(make_tool_span("delete_bucket")))
            replace_in_log(b"delete_bucket", b"create_bucket")
            (notification,) = wait_until(lambda: webhook.accepted)
            assert (notification["rule"], notification["status"]) == ("log-verification", "firing")
            assert post_otlp(server.http, make_traces(make_tool_span())).status_code == 200
            replace_in_log(b"create_bucket", b"delete_bucket")
            server.call_operation("alert.check", verify=True)
            wait_until(lambda: len(webhook.accepted) > 1)
        assert [body["status"] for body in webhook.accepted] == ["firing", "resolved"]
