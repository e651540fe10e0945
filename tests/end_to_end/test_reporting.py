"""Reports, through the real server and command."""

import csv
import json
import re
from pathlib import Path

import pytest

from spanledger_analysis.reports import REPORTS, Selection, build_drilldown_selection
from spanledger_cli.demo.fleet import BASELINE_VERSION, REGRESSED_SERVICE, REGRESSED_VERSION, send_fleet
from tests.support import otlp
from tests.support.server import parse_rows, wait_until
from tests.support.shared import require_shared_path
from tests.support.summaries import OtlpTraceBuilder

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
VERSIONS = {"baseline": BASELINE_VERSION, "candidate": REGRESSED_VERSION}


@pytest.fixture(scope="module")
def fleet(server):
    tenant = server.create_tenant()
    tenant.fleet_result = send_fleet(server.http, tenant.ingest_token)
    return tenant


def test_reliability_report_matches_published_tau_bench_table(tenant):
    trials = list(
        map(json.loads, require_shared_path("tau-bench", "tau_airline_gpt4o.jsonl").read_text().splitlines())
    )
    spans = []
    for trial in trials:
        trace = OtlpTraceBuilder()
        spans += [
            trace.make_tool_span(call["name"], call["step"], failed=bool(call["error"]))
            for call in trial["tool_calls"]
        ]
        outcome = "success" if trial["reward"] == 1 else "failure"
        spans.append(
            trace.make_root_span(
                0, 200, {"spanledger.task.id": trial["task_id"], "spanledger.run.outcome": outcome}
            )
        )
    tenant.send_requests(otlp.make_traces(*spans[:700]), otlp.make_traces(*spans[500:]))
    table = tenant.run_json("report", "reliability")
    assert [row["k"] for row in table] == [1, 2, 3, 4]
    assert [round(row["pass_hat_k"], 3) for row in table] == [0.420, 0.273, 0.220, 0.200]
    assert [round(row["pass_at_k"], 3) for row in table] == [0.420, 0.567, 0.660, 0.720]
    assert tenant.call_operation("report", name="runtime")[0]["tool_calls"] == len(spans) - len(trials)


def test_fleet_reports_identify_regression_and_agree_on_totals(fleet):
    worst_row, *other_rows = fleet.call_operation("report", name="regressions")
    assert (worst_row["service"], worst_row["version"], worst_row["verdict"]) == (
        REGRESSED_SERVICE,
        REGRESSED_VERSION,
        "regressed",
    )
    assert "regressed" not in {row["verdict"] for row in other_rows}
    assert f"{worst_row['change']:+.1%}" in fleet.get_output("report", "regressions")
    (runtime,), (usage,) = (fleet.call_operation("report", name=name) for name in ("runtime", "usage"))
    assert (runtime["runs"], runtime["model_calls"]) == (fleet.fleet_result.run_count, usage["model_calls"])
    assert runtime["cost_usd"] == pytest.approx(usage["cost_usd"])
    tokens_from_runs, tokens_from_calls = (
        {row["run"]: row["input_tokens"] for row in fleet.call_operation("report", name="usage", by=by)}
        for by in ("run", "run,service")
    )
    assert tokens_from_runs == tokens_from_calls


@pytest.mark.parametrize("report", REPORTS.values(), ids=REPORTS)
def test_report_has_declared_columns_and_matching_drilldowns(fleet, report):
    by = tuple(dict.fromkeys((*report.default_by, "service", "day"))) if report.groups else ()
    selection = Selection(fleet.name, by=by, **VERSIONS)
    columns = report.get_columns(selection)
    row = fleet.call_operation(
        "report", name=report.name, by=",".join(by), order=columns[-1].name, **VERSIONS
    )[0]
    assert {re.sub("_(low|high|of)$", "", name) for name in row} == {column.name for column in columns}
    assert f"`{report.name}`" in (DOCS_DIRECTORY / "reports.md").read_text()

    def count_drilldown_runs(column=None):
        drilldown = build_drilldown_selection(report, selection, row, column)
        period = {name: time.isoformat() for name in ("start", "end") if (time := getattr(drilldown, name))}
        return len(
            fleet.call_operation(
                "report", name="runs", via=drilldown.via, wait=False, **period, **drilldown.where
            )
        )

    assert count_drilldown_runs() > 0
    for column in columns:
        if column.name in ("runs", "graded", "failures", "runs_with_findings", "takeovers"):
            assert count_drilldown_runs(column) == row[column.name]


def test_overview_filter_returns_matching_group(fleet):
    for name in set(REPORTS["overview"].groups) & set(REPORTS["overview"].filters):
        group = fleet.call_operation("report", name="overview", by=name, limit=1, wait=False)[0]
        assert fleet.call_operation(
            "report", name="overview", by=name, wait=False, **{name: group[name]}
        ) == [group]


def test_documented_queries_return_rows(fleet):
    queries = re.findall(r"```sql\n(.*?)```", (DOCS_DIRECTORY / "queries.md").read_text(), re.DOTALL)
    assert len(queries) == 10
    for query in queries:
        assert "'default'" in query
        assert fleet.server.call_operation("sql", query=query.replace("'default'", f"'{fleet.name}'")), query


def test_viewer_reports_are_limited_to_tenant_and_escape_agent_text(fleet, tenant):
    formula = '=HYPERLINK("x")\n\x1b[31m'
    tool = "@SUM(A1)\x1b[31m\n"  # the name filter keeps this, but digests `formula` in a tool name
    span = OtlpTraceBuilder().make_tool_span(tool, 0, 1)
    tenant.send_requests(otlp.make_traces(span, resource={"service.name": formula}))
    # With wait=False, only the server's background job can produce the summary.
    wait_until(lambda: tenant.call_operation("report", name="runs", wait=False), 60)
    viewer = tenant.make_remote_runner("viewer")
    (row,) = csv.DictReader(viewer.get_output("report", "tools", "--csv").splitlines())
    assert (row["tool"], row["tool_calls"]) == (r"'@SUM(A1)\x1b[31m\n", "1")
    (run,) = csv.DictReader(viewer.get_output("report", "runs", "--csv").splitlines())
    assert "'" + r'=HYPERLINK("x")\n\x1b[31m' in run.values()
    table = viewer.get_output("report", "tools", "--tool", tool)
    assert "0.0% (0-79)" in table
    assert "@SUM(A1)" in table and "\x1b" not in table
    token, post_api = tenant.create_token("viewer"), tenant.server.post_api
    assert post_api("report", token, name="runs", tenant=fleet.name).status_code == 403
    assert post_api("report.rebuild", token).status_code == 403
    assert [report["name"] for report in parse_rows(post_api("report.list", token))] == list(REPORTS)
