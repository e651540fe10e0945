"""The work that AlertMonitor and BackgroundVerifier skip for an idle tenant or a backlog, and its limits."""

import os
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from spanledger_analysis.alerts.rises import evaluate_rise_rule
from spanledger_analysis.alerts.rules import RiseRule
from spanledger_analysis.summaries import log_summarizer
from spanledger_audit.store.schema import LOG_FILE
from spanledger_audit.verify import Verdict
from spanledger_semconv import attributes as keys
from spanledger_server.alerting.verifier import BackgroundVerifier, CachedVerdict
from spanledger_server.consumers.summaries import SummaryProjector
from spanledger_storage import ClickHouse
from tests.support.alerts import make_decision_span, make_span_times, make_unapproved_spans
from tests.support.lifecycle import open_locked_writer
from tests.support.otlp import make_chat_span, make_span, make_tool_span
from tests.support.summaries import PRICE_SETTINGS, instance  # noqa: F401

NO_SETTLE_DELAY_SETTINGS = PRICE_SETTINGS + "[alerts.rules.policy-violations]\nsettle_seconds = 0\n"


def get_rule_state(monitor, rule="policy-violations"):
    (state,) = (status.state for status in monitor.list_statuses() if status.rule == rule)
    return state


def test_monitor_skips_queries_until_telemetry_arrives(instance, monkeypatch):  # noqa: F811
    instance.reopen_writer(NO_SETTLE_DELAY_SETTINGS)
    instance.send_records(make_chat_span(**make_span_times(0.1)))
    monitor = instance.writer.get_alert_monitor("default")
    monitor.evaluate_rules()
    instance.writer.get_summaries().update_summaries()
    with monkeypatch.context() as patch:
        for method in ("select_rows", "execute_statement"):
            patch.setattr(ClickHouse, method, lambda *_: pytest.fail("ClickHouse was queried"))
        monitor.evaluate_rules(all_rules=False)
    instance.send_records(*make_unapproved_spans("run"))
    monitor.evaluate_rules(all_rules=False)
    assert get_rule_state(monitor) == "firing"


def test_rise_result_ttl_ends_when_window_shift_causes_breach(instance):  # noqa: F811
    def make_runs(run_count, outcome, hours_ago):
        attributes = {keys.EVENT_TYPE: "run.end", keys.RUN_OUTCOME: outcome}
        return [
            make_span("end", attributes, trace_id=os.urandom(16), **make_span_times(hours_ago))
            for _ in range(run_count)
        ]

    def evaluate_rule(offset_seconds=0):
        now = datetime.now(UTC) + timedelta(seconds=offset_seconds)
        return evaluate_rise_rule(
            instance.writer.get_summaries().wait_for_summaries("default"), "default", rule, {}, now
        )

    rule = RiseRule(measure="failures", factor=10, windows_hours=(1,), owner="sre", runbook="look")
    instance.send_records(
        *make_runs(190, "success", 5.1), *make_runs(10, "failure", 5.1), *make_runs(40, "success", 0.75)
    )
    assert evaluate_rule().ttl_seconds > 3600  # no recent run has failed
    instance.send_records(*make_runs(8, "failure", 0.1))
    result = evaluate_rule()
    assert (result.breaches, result.ttl_seconds) == ((), pytest.approx(900, abs=120))
    assert evaluate_rule(result.ttl_seconds + 1).breaches  # the successes have left the window


def test_alert_fires_but_does_not_resolve_during_backlog(instance, monkeypatch):  # noqa: F811
    def evaluate_with_backlog():
        instance.writer.get_summaries().wait_for_summaries("default")
        instance.send_records(make_tool_span(), make_tool_span())
        with monkeypatch.context() as patch:  # the timeout allows one step of one entry
            patch.setattr(log_summarizer, "BATCH_SIZE", 1)
            patch.setattr(
                SummaryProjector, "wait_for_summaries", lambda self, tenant: self.summarize_backlog(tenant, 0)
            )
            monitor.evaluate_rules()

    instance.reopen_writer(NO_SETTLE_DELAY_SETTINGS)
    monitor = instance.writer.get_alert_monitor("default")
    instance.send_records(*make_unapproved_spans("run"))
    evaluate_with_backlog()
    assert (get_rule_state(monitor), get_rule_state(monitor, "cost")) == ("firing", "behind")
    instance.send_records(make_decision_span("run", "approval", "allow", 0.2))
    evaluate_with_backlog()
    assert get_rule_state(monitor) == "firing"
    monitor.evaluate_rules(all_rules=False)
    assert get_rule_state(monitor) == "ok"


def test_cached_verdict_is_reused_only_while_files_are_unchanged(tmp_path):
    with open_locked_writer(tmp_path) as writer:
        writer.tenants.get_log("default").append_record("note", "honest", by="someone")
    directory = tmp_path / "logs/default"
    with open_locked_writer(tmp_path) as writer, closing(BackgroundVerifier()) as verifier:
        writer.tenants.get_log("default")
        first_verdict = verifier.verify_log(directory, None)
        assert first_verdict.verdict.status == "ok"
        sentinel_verdict = CachedVerdict(Verdict(size=-1), first_verdict.files_digest)
        assert verifier.verify_log(directory, sentinel_verdict) == sentinel_verdict
        with closing(sqlite3.connect(directory / LOG_FILE)) as log, log:
            log.execute("UPDATE entries_0 SET facts = CAST(replace(facts, 'honest', 'forged') AS BLOB)")
        assert verifier.verify_log(directory, sentinel_verdict).verdict.status == "failed"
