import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from genai_prices import Usage, calc_price

from spanledger_analysis.alerts.rises import evaluate_rise_rule
from spanledger_analysis.alerts.rules import RiseRule
from spanledger_analysis.attribution import FailureLabel, record_correction
from spanledger_analysis.summaries import log_summarizer, run_row
from spanledger_audit.model.controls import RetentionPolicy
from spanledger_common.errors import UnavailableError
from spanledger_server.auth.roles import Caller
from spanledger_server.consumers import steps, summaries
from spanledger_server.operations import alerts, failures, reports, retention
from spanledger_storage import ClickHouse
from spanledger_storage.delete.retention import delete_expired_rows
from spanledger_storage.parts import PartChecker
from tests.support import otlp
from tests.support.clickhouse import count_rows
from tests.support.summaries import NS_PER_SECOND, PRICE_SETTINGS, OtlpTraceBuilder

SESSION = {"gen_ai.conversation.id": "session"}
ALL_ROWS_QUERY = "SELECT * EXCEPT Received FROM {} ORDER BY Run, Timestamp"


def query_summary_rows(instance):
    return [instance.query_sql(ALL_ROWS_QUERY.format(view)) for view in ("runs", "tool_calls")]


def invoke_operation(instance, operation, **arguments):
    return list(
        operation.invoke_handler(instance.writer, Caller("admin"), operation.arguments_type(**arguments))
    )


def make_session_spans():
    first, second, third = OtlpTraceBuilder(), OtlpTraceBuilder(), OtlpTraceBuilder()
    return [
        first.make_chat_span(1, 2),
        first.make_tool_span("search", 2, 3, failed=True),
        first.make_root_span(0, 4, SESSION),
        second.make_tool_span("search", 11, 12),
        second.make_root_span(10, 13, SESSION),
        third.make_chat_span(20, 21, attributes=SESSION),
        third.make_chat_span(21, 22),
        OtlpTraceBuilder().make_chat_span(30, 31),
    ]


def test_summaries_are_independent_of_order_and_resends(instance):
    spans = make_session_spans()
    shuffled_spans = random.Random(5).sample(spans, len(spans))
    # With the root spans last, each trace is at first a run of its own.
    shuffled_spans.sort(key=lambda span: span.name == "invoke_agent")
    observed_run_ids = set()
    for span, resent_span in zip(shuffled_spans, [shuffled_spans[0], *shuffled_spans], strict=False):
        instance.send_records(span, resent_span)
        observed_run_ids |= {row["Run"] for row in instance.query_sql("SELECT Run FROM runs")}
    runs, tools = incremental_rows = query_summary_rows(instance)
    assert len(observed_run_ids) >= 4
    assert sorted((run["Run"] == "session", run["ModelCalls"], run["ToolCalls"]) for run in runs) == [
        (False, 1, 0),
        (True, 3, 2),
    ]
    assert [(tool["Run"], tool["Retry"]) for tool in tools] == [("session", False), ("session", True)]
    calls_by_run_query = "SELECT Run, count() AS calls FROM model_calls GROUP BY Run ORDER BY Run"
    assert instance.query_sql(calls_by_run_query) == [
        {"Run": run["Run"], "calls": run["ModelCalls"]} for run in runs
    ]

    for table in ("run_summaries", "tool_call_summaries"):
        instance.writer.telemetry.start_clickhouse().execute_statement(f"TRUNCATE TABLE {table}")
    assert invoke_operation(instance, reports.rebuild_summaries) == [
        reports.RebuildResult(runs=2, tool_calls=2)
    ]
    assert query_summary_rows(instance) == incremental_rows


def test_summaries_recover_from_failure_of_each_insert(instance, monkeypatch):
    monkeypatch.setattr(log_summarizer, "BATCH_SIZE", 3)
    spans = make_session_spans()
    instance.send_records(*spans[:2], spans[3])
    query_summary_rows(instance)
    instance.send_records(*spans)
    instance.writer.telemetry.wait_for_spool_drain()
    insert_lines, attempts = ClickHouse.insert_lines, []

    def fail_first_two_inserts(self, table, *arguments):
        """Each table's first insert fails, and its second is stored but also raises."""
        attempts.append(table)
        if attempts.count(table) > 1:
            insert_lines(self, table, *arguments)
        if attempts.count(table) <= 2:
            raise UnavailableError("injected")

    monkeypatch.setattr(ClickHouse, "insert_lines", fail_first_two_inserts)
    failure_count = 0
    for _ in range(100):
        try:
            instance.writer.get_summaries().wait_for_summaries("default")
            break
        except UnavailableError:
            failure_count += 1
    else:
        pytest.fail("the summaries did not recover in 100 attempts")
    assert failure_count >= 5
    (totals,) = instance.get_report("runtime")
    assert (totals["runs"], totals["tool_calls"], totals["model_calls"]) == (2, 2, 4)
    assert instance.query_sql("SELECT Run, count() AS n FROM tool_calls GROUP BY Run") == [
        {"Run": "session", "n": 2}
    ]


def test_run_row_has_measures_and_follows_corrections_and_erasure(instance):
    trace = OtlpTraceBuilder({"spanledger.run.id": "r", "user.email": "someone@example.com"})
    citation_attributes = {"spanledger.decision.id": "d", "spanledger.approver.id": "reviewer@example.com"}
    instance.send_records(
        trace.make_chat_span(0, 2, failed=True, tokens=(0, 0)),
        trace.make_chat_span(2, 4, tokens=(9000, 10)),
        trace.make_tool_span("read", 4, 7),
        trace.make_tool_span("test", 5, 8, failed=True),
        trace.make_chat_span(8, 9, attributes={"spanledger.cost.usd": 0.5}),
        trace.make_event_span("policy", 9, decision__id="d", decision__outcome="require_approval"),
        trace.make_event_span(
            "approval", 69, decision__id="d", decision__outcome="allow", decision__decided_by="person"
        ),
        trace.make_tool_span("deploy", 69, 70, citation_attributes),
        trace.make_event_span(
            "policy", 71, decision__outcome="deny", policy__name="guard", policy__concern="injection"
        ),
        trace.make_event_span(
            "verification", 72, verifier__name="unit", resource__version="v", event__status="ok"
        ),
        trace.make_event_span(
            "verification", 73, verifier__name="unit", resource__version="v", event__status="error"
        ),
        trace.make_event_span(
            "run.end", 80, run__outcome="success", task__value_usd=40.0, repository__size=1800
        ),
    )
    (run,), tools = query_summary_rows(instance)
    expected = {
        "State": "terminated",
        "Duration": 80 * NS_PER_SECOND,
        "CriticalPath": 10 * NS_PER_SECOND,
        "ModelTime": 5 * NS_PER_SECOND,
        "ToolTime": 5 * NS_PER_SECOND,
        "WaitingTime": 60 * NS_PER_SECOND,
        "CostUsd": 9.52,
        "Retries": 1,
        "RetryModelCalls": 2,
        "ContextTokens": 9000,
        "Approvals": 1,
        "DeniedTools": ["guard"],
        "Concerns": ["injection"],
        "Verifiers": ["unit"],
        "VerifierFlips": [1],
        "FalseCompletion": True,
        "Attributed": True,
        "ValueUsd": 40,
    }
    assert {name: run[name] for name in expected} == expected
    assert (tools[-1]["Decision"], tools[-1]["DecidedBy"]) == ("allow", "person")
    assert (run["Actor"][:2], tools[-1]["Approver"][:2]) == ("p_", "p_")
    assert "example.com" not in str([run, tools])
    (row,) = instance.get_report("business", by=("repository_size", "context_length"))
    assert (row["repository_size"], row["context_length"], row["value_usd"]) == ("1k-10k", "8k-32k", 0)

    record_correction(
        instance.writer.tenants.get_log("default"), "r", [FailureLabel("environment", 1.0)], by="reviewer"
    )
    assert instance.get_report("runs")[0]["failure_class"] == "environment"

    invoke_operation(instance, retention.erase_records, person="someone@example.com", reason="asked")
    assert run["Actor"] not in str(instance.query_sql("SELECT * FROM run_summaries"))
    invoke_operation(instance, retention.erase_records, run="r", reason="asked")
    invoke_operation(instance, reports.rebuild_summaries)
    tables = ("run_summaries", "tool_call_summaries", "decision_links")
    assert [count_rows(instance.writer.telemetry.start_clickhouse(), table) for table in tables] == [0, 0, 0]


@pytest.mark.parametrize("late_record", ["decision", "effect"])
def test_run_findings_include_decision_from_another_trace(instance, late_record):
    denial = OtlpTraceBuilder().make_event_span("policy", 0, decision__id="d", decision__outcome="deny")
    effect = OtlpTraceBuilder({"spanledger.run.id": "r"}).make_tool_span(
        "rm", 5, 6, {"spanledger.decision.id": "d"}
    )
    for span in (effect, denial) if late_record == "decision" else (denial, effect):
        instance.send_records(span)
        matching_runs = instance.get_report("runs", where={"finding": "denied_but_executed"})
    assert [run["run"] for run in matching_runs] == ["r"]


def test_update_summaries_defers_long_run_and_resumes_after_restart(instance, monkeypatch):
    monkeypatch.setattr(log_summarizer, "LONG_RUN_RECORD_COUNT", 3)
    monkeypatch.setattr(log_summarizer, "DEBOUNCE_SECONDS_PER_RECORD", 1000)
    long_trace = OtlpTraceBuilder({"spanledger.run.id": "long"})

    def update_and_count_tool_calls():
        instance.writer.get_summaries().update_summaries()
        return count_rows(instance.writer.telemetry.start_clickhouse(), "tool_calls")

    instance.send_records(*(long_trace.make_tool_span("step", time) for time in range(3)))
    assert update_and_count_tool_calls() == 3
    instance.send_records(long_trace.make_tool_span("step", 3), OtlpTraceBuilder().make_tool_span("other", 0))
    assert update_and_count_tool_calls() == 4
    assert instance.get_report("tools")[0]["tool_calls"] == 4
    instance.send_records(long_trace.make_tool_span("step", 4))
    assert update_and_count_tool_calls() == 5
    with monkeypatch.context() as patched:  # as in a crash, the deferred run is not summarized at exit
        patched.setattr(summaries.SummaryProjector, "summarize_backlog", lambda *_: [])
        instance.reopen_writer()
    assert count_rows(instance.writer.telemetry.start_clickhouse(), "tool_calls") == 5
    assert update_and_count_tool_calls() == 6


def test_summary_survives_retirement_then_times_out_and_expires(instance, monkeypatch):
    trace = OtlpTraceBuilder(SESSION)
    instance.send_records(trace.make_chat_span(0, 1), trace.make_tool_span("search", 1, 2))
    assert instance.query_sql("SELECT State FROM runs") == [{"State": "running"}]
    log, clickhouse = instance.writer.tenants.get_log("default"), instance.writer.telemetry.start_clickhouse()
    log.set_policy(RetentionPolicy(audit=0), by="admin")
    assert log.retire_entries(by="admin").records == 1
    assert invoke_operation(instance, reports.rebuild_summaries) == [
        reports.RebuildResult(runs=1, tool_calls=1)
    ]

    clickhouse.execute_statement(
        "INSERT INTO run_summaries "
        "SELECT * REPLACE (Received - INTERVAL 31 MINUTE AS Received, "
        "Revision + 1 AS Revision) FROM run_summaries"
    )
    assert instance.query_sql("SELECT State, Outcome FROM runs") == [
        {"State": "timed_out", "Outcome": "unknown"}
    ]
    delete_expired_rows(clickhouse, {}, datetime.now(UTC) + timedelta(days=400))
    assert query_summary_rows(instance) == [[], []]


def test_summarizer_skips_only_the_run_that_raises(instance, monkeypatch, caplog):
    check_run = run_row.check_run
    monkeypatch.setattr(run_row, "check_run", lambda run, rules: {"valid": check_run}[run.id](run, rules))
    instance.send_records(
        *(
            OtlpTraceBuilder({"spanledger.run.id": name}).make_tool_span("search", 0)
            for name in ("valid", "malformed")
        )
    )
    assert [run["run"] for run in instance.get_report("runs")] == ["valid"]
    assert "cannot summarize a run of the tenant default" in caplog.text


def test_cost_prefers_reported_value_then_settings_then_library(instance):
    priced_calls = [  # plain, cached, over a tier, and by the time of day
        ("openai", "gpt-4o", 1000, 0, 0),
        ("", "claude-sonnet-4-5", 5000, 4000, 0),
        ("google", "gemini-2.5-pro", 200_000, 0, 0),
        ("google", "gemini-2.5-pro", 200_001, 0, 0),
        ("deepseek", "deepseek-v4-flash", 1000, 0, 0),
        ("deepseek", "deepseek-v4-flash", 1000, 0, 12 * 3600),
    ]
    trace, expected = OtlpTraceBuilder(), []
    for number, (provider, model, tokens, cached, time) in enumerate(priced_calls):
        model_attributes = {"gen_ai.provider.name": provider, "gen_ai.request.model": model}
        cache_attributes = {"gen_ai.usage.cache_read.input_tokens": cached}
        instance.send_records(
            trace.make_chat_span(
                time + number, tokens=(tokens, 50), attributes=model_attributes | cache_attributes
            )
        )
        usage = Usage(input_tokens=tokens, cache_read_tokens=cached, output_tokens=50)
        timestamp = datetime.fromtimestamp(otlp.START_NS // NS_PER_SECOND + time, UTC)
        price = calc_price(usage, model, provider_id=provider or None, genai_request_timestamp=timestamp)
        expected.append(float(price.total_price))
    assert expected[-1] != expected[-2]
    instance.send_records(
        trace.make_chat_span(50_000, attributes={"spanledger.cost.usd": 7.0}),
        trace.make_chat_span(50_001),
        trace.make_chat_span(50_002, attributes={"gen_ai.request.model": "in-house"}),
        trace.make_chat_span(50_003, tokens=(0, 0)),
    )
    costs = [
        row["CostUsd"] for row in instance.query_sql("SELECT CostUsd FROM model_calls ORDER BY Timestamp")
    ]
    assert costs == pytest.approx([*expected, 7, 0.12, None, None])

    instance.reopen_writer(PRICE_SETTINGS + '[prices."*"]\ninput = 0\noutput = 0\n')
    for name in ("usage", "overview"):
        (totals,) = instance.get_report(name)
        assert (totals["cost_usd"], totals["unpriced_calls"]) == (7.12, 1)


def test_summarizer_rewrites_truncated_part(instance, monkeypatch):
    """On a full disk the embedded engine commits a truncated part, and reports success."""
    monkeypatch.setattr(steps, "PartChecker", lambda *arguments, **_: PartChecker(*arguments, embedded=True))
    instance.send_records(OtlpTraceBuilder().make_tool_span("search", 0, 1))
    instance.writer.telemetry.wait_for_spool_drain()
    insert_lines = ClickHouse.insert_lines

    def insert_and_truncate_part(self, table, *arguments):
        insert_lines(self, table, *arguments)
        if table == "run_summaries":
            condition = f"database = currentDatabase() AND table = '{table}' AND active"
            (part,) = self.execute_statement(f"SELECT path FROM system.parts WHERE {condition}")
            Path(part["path"], "data.bin").write_bytes(b"")

    with monkeypatch.context() as patched:
        patched.setattr(ClickHouse, "insert_lines", insert_and_truncate_part)
        with pytest.raises(UnavailableError, match="could not write an insert whole"):
            instance.writer.get_summaries().wait_for_summaries("default")
    assert instance.query_sql("SELECT ToolCalls FROM runs") == [{"ToolCalls": 1}]


def test_failures_and_alerts_are_readable_without_waiting_for_summaries(instance):
    instance.send_records(
        OtlpTraceBuilder().make_root_span(0, 1, SESSION | {"spanledger.task.id": "task"}, failed=True)
    )
    assert invoke_operation(instance, failures.show_failure, run="session", wait=False)
    assert {alert.state for alert in invoke_operation(instance, alerts.list_alerts, wait=False)} == {
        "no_data"
    }
    assert invoke_operation(instance, failures.list_clusters, wait=False) == []
    assert len(invoke_operation(instance, failures.list_clusters)) == 1


@pytest.mark.parametrize("labeled_record", ["root", "chat", "plain", "log"])
def test_labels_are_resolved_from_any_record_of_the_run(instance, labeled_record):
    labels = {"task.id": "task", "task.family": "refund", "task.risk": "high", "harness.version": "9"}
    get_attributes = {labeled_record: {f"spanledger.{key}": value for key, value in labels.items()}}.get
    trace, ending = OtlpTraceBuilder(), {"spanledger.run.outcome": "success", "spanledger.actor.id": "bot"}
    records = [
        trace.make_chat_span(1, 2),
        trace.make_tool_span("search", 2, 3),
        trace.make_root_span(0, 5, SESSION | ending | get_attributes("root", {})),
        trace.make_chat_span(3, 4, attributes=get_attributes("chat")),
        otlp.make_span("plain", get_attributes("plain"), trace_id=trace.id),
        otlp.make_log(SESSION | get_attributes("log", {})),
    ]
    for record in (*records, records[0]):
        instance.send_records(record, resource={"service.version": "1"})
        instance.writer.get_summaries().wait_for_summaries("default")
    instance.send_records(records[0], records[3], resource={"service.version": "1"})

    where = {"task": "task", "family": "refund", "risk": "high", "version": "9"}
    assert [row["pass_hat_k"] for row in instance.get_report("reliability", where=where)] == [1]
    (run,) = instance.get_report("runs")
    (usage,) = instance.get_report("usage", by=("version", "actor"))
    assert (usage["version"], usage["actor"], usage["model_calls"]) == ("9", run["actor"], 2)


def test_backfill_keeps_stored_time_of_model_call(instance):
    trace, stored_query = OtlpTraceBuilder(), "SELECT max(Stored) FROM model_call_reports"
    instance.send_records(
        trace.make_chat_span(0, 1), trace.make_root_span(0, 2, {"spanledger.harness.version": "9"})
    )
    stored_before = instance.writer.telemetry.wait_for_spool_drain().select_rows(stored_query)
    assert instance.query_sql("SELECT Version FROM model_calls") == [{"Version": "9"}]
    assert instance.query_sql(stored_query) == stored_before


def test_plain_span_with_outcome_ends_its_run(instance):
    trace = OtlpTraceBuilder()
    ending = {"spanledger.run.id": "named", "spanledger.run.outcome": "failure"}
    instance.send_records(trace.make_tool_span("search", 0), otlp.make_span("job", ending, trace_id=trace.id))
    assert instance.query_sql("SELECT Run, Outcome, State, ToolCalls FROM runs") == [
        {"Run": "named", "Outcome": "failure", "State": "terminated", "ToolCalls": 1}
    ]


def test_views_agree_on_run_id_when_no_audit_event_names_the_session(instance):
    trace = OtlpTraceBuilder()
    instance.send_records(
        trace.make_chat_span(0, 1, attributes=SESSION), trace.make_tool_span("search", 1, 2)
    )

    def query_run_ids():
        return {
            row["Run"]
            for view in ("runs", "tool_calls", "model_calls")
            for row in instance.query_sql(f"FROM {view} SELECT Run")
        }

    assert query_run_ids() == {"session"}
    assert instance.get_report("usage", where={"run": "session"})[0]["model_calls"] == 1
    instance.send_records(trace.make_root_span(0, 3, SESSION))
    assert query_run_ids() == {"session"}


def test_extreme_timestamp_or_cost_breaks_no_listing_alert_or_total(instance):
    year_2200 = 174 * 365 * 86400
    instance.send_records(OtlpTraceBuilder().make_root_span(year_2200, year_2200, failed=True))
    instance.send_records(
        *(
            OtlpTraceBuilder().make_chat_span(0, attributes={"spanledger.cost.usd": cost})
            for cost in (1e308, 1e308, 1.0)
        )
    )
    assert [run.ended.year for run in invoke_operation(instance, failures.list_failures)] == [2200]
    assert [cluster.runs for cluster in invoke_operation(instance, failures.list_clusters)] == [1]
    rule = RiseRule(owner="sre", runbook="look", measure="failures")
    assert (
        evaluate_rise_rule(
            instance.writer.telemetry.start_clickhouse(), "default", rule, {}, datetime.now(UTC)
        ).status
        == "no_data"
    )
    assert instance.get_report("usage")[0]["cost_usd"] == 1.24  # two of them by the model's price
