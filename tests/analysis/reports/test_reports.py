from datetime import UTC, datetime, timedelta

import pytest

from spanledger_analysis.reports import REPORTS, Selection, build_drilldown_selection, run_report
from spanledger_common.errors import InvalidInputError, NotFoundError
from spanledger_server.operations.reports import FILTER_NAMES
from tests.support import otlp
from tests.support.summaries import OtlpTraceBuilder

DAY_SECONDS = 86_400


def make_run_end_spans(version, family, success_count, run_count, time=0, **attributes):
    return [
        OtlpTraceBuilder().make_event_span(
            "run.end",
            time,
            harness__version=version,
            task__family=family,
            run__outcome="success" if index < success_count else "failure",
            **attributes,
        )
        for index in range(run_count)
    ]


def test_regressions_report_adjusts_for_task_mix(instance):
    instance.send_records(
        *make_run_end_spans("9", "easy", 45, 50),
        *make_run_end_spans("9", "hard", 2, 10),
        *make_run_end_spans("10", "easy", 9, 10, time=1),
        *make_run_end_spans("10", "hard", 10, 50, time=1),
        *make_run_end_spans("11", "easy", 5, 30, time=2),
    )
    regressions = [
        (row["baseline"], row["version"], row["verdict"], row["change"])
        for row in instance.get_report("regressions")
    ]
    assert regressions == [
        ("10", "11", "regressed", pytest.approx(5 / 30 - 0.9)),
        ("9", "10", "no clear change", 0),
    ]
    rows = instance.get_report("compare", baseline="10", candidate="11", where={"family": "easy"})
    verdicts = {row["measure"]: row["verdict"] for row in rows}
    assert [verdicts[name] for name in ("success_rate", "failure_rate", "partial_rate", "runs")] == [
        "worse",
        "worse",
        "no clear change",
        "",
    ]


def test_cost_drivers_report_attributes_change_to_its_factor(instance):
    def make_run(day, tokens, failed=False):
        trace, time = OtlpTraceBuilder(), day * DAY_SECONDS
        retry_spans = [
            trace.make_tool_span("test", time + 1, failed=True),
            trace.make_chat_span(time + 2, tokens=(tokens, 0)),
        ]
        return [trace.make_chat_span(time, tokens=(tokens, 0)), *(retry_spans if failed else [])]

    instance.send_records(*make_run(0, 1000), *make_run(1, 3000), *make_run(2, 3000, failed=True))
    first_day, larger_context_day, retry_day = instance.get_report("cost-drivers")
    causes = ("from_volume", "from_steps", "from_retries", "from_context", "from_model")
    assert first_day["change_usd"] is None
    assert [larger_context_day[cause] for cause in causes] == [0, 0, 0, 2, 0]
    assert [retry_day[cause] for cause in causes] == [0, 0, 3, 0, 0]
    assert [row["input_tokens"] for row in instance.get_report("usage", by=("day",), limit=2)] == [3000, 6000]


def test_usage_report_by_run_counts_only_calls_in_period(instance):
    boundary_trace = OtlpTraceBuilder({"spanledger.run.id": "boundary"})
    instance.send_records(
        boundary_trace.make_chat_span(0),
        boundary_trace.make_chat_span(12),
        boundary_trace.make_chat_span(30),
        OtlpTraceBuilder({"spanledger.run.id": "inside"}).make_chat_span(11, 12),
    )
    instance.send_records(OtlpTraceBuilder().make_chat_span(40))
    start_time = datetime.fromtimestamp(otlp.START_NS // 10**9, UTC)
    rows = instance.get_report(
        "usage", by=("run",), start=start_time + timedelta(seconds=10), end=start_time + timedelta(seconds=20)
    )
    assert [(row["run"], row["model_calls"], row["cost_usd"]) for row in rows] == [
        ("boundary", 1, 0.12),
        ("inside", 1, 0.12),
    ]


def test_rates_count_only_runs_with_known_results(instance):
    instance.send_records(
        OtlpTraceBuilder().make_root_span(0, 1),
        OtlpTraceBuilder().make_root_span(0, 1, failed=True),
        OtlpTraceBuilder().make_tool_span("search", 0),
    )
    (row,) = instance.get_report("overview")
    assert (row["runs"], row["success_rate"], row["failure_rate"], row["cost_usd"]) == (3, None, 0.5, None)
    assert (row["failure_rate_low"], row["failure_rate_high"]) == pytest.approx((0.0945, 0.9055), abs=1e-4)
    assert instance.get_report("overview", where={"service": "none"})[0]["duration_p95"] is None

    instance.send_records(
        *make_run_end_spans("1", "a", 2, 3, task__id="x"), *make_run_end_spans("1", "a", 1, 1, task__id="y")
    )
    table = [
        (row["k"], row["tasks"], row["pass_at_k"], row["pass_hat_k"])
        for row in instance.get_report("reliability")
    ]
    assert table == [pytest.approx(row) for row in ((1, 2, 5 / 6, 5 / 6), (2, 1, 1, 1 / 3), (3, 1, 1, 0))]


@pytest.mark.parametrize(
    ("name", "selection", "hint"),
    [
        ("usage", {"by": ("1; DROP",)}, "service, team"),
        ("usage", {"where": {"family": "x"}}, "filtered by 'family'"),
        ("tasks", {"where": {"has": "luck"}}, "denials"),
        ("tasks", {"order": "1; DROP"}, "success_rate"),
        ("runs", {"limit": 0}, "from 1 to"),
        ("compare", {"baseline": "1"}, "two versions"),
    ],
)
def test_run_report_rejects_invalid_selection_and_lists_valid_values(engine, name, selection, hint):
    with pytest.raises(InvalidInputError, match=hint):
        run_report(engine, name, Selection("default", **selection))
    with pytest.raises(NotFoundError, match="usage"):
        run_report(engine, "usgae", Selection("default"))


def test_report_operation_accepts_every_filter():
    assert set(FILTER_NAMES) == {name for report in REPORTS.values() for name in report.filters}


def test_drilldown_selects_only_runs_with_matching_call_or_verifier(instance):
    first_trace, second_trace = (OtlpTraceBuilder({"spanledger.run.id": name}) for name in ("one", "two"))
    helper_attributes = {"gen_ai.agent.name": "helper", "gen_ai.provider.name": "other"}
    for trace, failing, passing in ((first_trace, "read", "write"), (second_trace, "write", "read")):
        instance.send_records(
            trace.make_tool_span(failing, 1, attributes={"error.type": f"{failing}-error"}, failed=True),
            trace.make_tool_span(passing, 2),
            trace.make_event_span("verification", 3, verifier__name=failing, event__status="error"),
            trace.make_event_span("verification", 4, verifier__name=passing, event__status="ok"),
            trace.make_chat_span(5),
            trace.make_root_span(0, 7200, {"gen_ai.agent.name": "main"}),
        )
    instance.send_records(first_trace.make_chat_span(3600, attributes=helper_attributes))

    def query_drilldown_runs(name, by, column_name):
        report, selection = REPORTS[name], Selection("default", by=(by,))
        (column,) = (column for column in report.get_columns(selection) if column.name == column_name)
        run_ids_by_group = {}
        for row in instance.get_report(name, by=(by,)):
            runs = run_report(
                instance.writer.telemetry.start_clickhouse(),
                "runs",
                build_drilldown_selection(report, selection, row, column),
            )
            run_ids_by_group[row[by]] = sorted(run["run"] for run in runs)
        return run_ids_by_group

    assert query_drilldown_runs("tools", "tool", "errors") == {"read": ["one"], "write": ["two"]}
    assert query_drilldown_runs("verifiers", "verifier", "failure_rate") == {
        "read": ["one"],
        "write": ["two"],
    }
    assert query_drilldown_runs("tools", "error_type", "errors") == {
        "": [],
        "read-error": ["one"],
        "write-error": ["two"],
    }
    assert query_drilldown_runs("usage", "agent", "cost_usd") == {"": ["one", "two"], "helper": ["one"]}
    assert query_drilldown_runs("usage", "provider", "model_calls")["other"] == ["one"]
    assert query_drilldown_runs("usage", "version", "unpriced_calls") == {"": []}
    assert sorted(query_drilldown_runs("usage", "hour", "model_calls").values()) == [["one"], ["one", "two"]]
