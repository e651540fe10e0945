"""The content of the pages, and which roles can see it."""

import html
import re
import socket
import time
from urllib.parse import quote

import pytest

from spanledger_analysis.reports import REPORTS
from spanledger_audit.verify import Verdict
from spanledger_common.errors import UnavailableError
from spanledger_server.auth.roles import Caller, Role
from spanledger_server.console import page_context
from spanledger_server.console.app import discover_pages
from spanledger_server.console.pages.audit import _render_audit_page
from spanledger_server.console_urls import build_run_url
from spanledger_server.contexts import ReaderContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
from tests.support.console import SAME_ORIGIN_HEADERS, ParsedPage, sign_in_client
from tests.support.lifecycle import open_locked_writer
from tests.support.otlp import START_NS, make_span, make_tool_span, make_traces

MENU_PATHS = [definition.path for definition in discover_pages() if definition.menu_item]
MARKUP = "<em onclick='x'>\"{{7*7}}&amp;"
# The name filter digests MARKUP in a tool name or an error type, but keeps these.
TOOL_MARKUP = "<em>{{7*7}}&amp;"
ERROR_TYPE_MARKUP = "Error<em>"


def make_failed_run(run_id, name="deploy", version="1.0", start=START_NS, tool=None, error_type=None):
    """A run in which a tool that was denied ran anyway, and later failed."""
    tool, error_type = tool or name, error_type or name
    common_attributes = {
        "spanledger.run.id": run_id,
        "spanledger.task.family": name,
        "gen_ai.tool.call.id": "call-1",
    }
    denial = {"spanledger.event.type": "policy", "spanledger.decision.outcome": "deny"}
    end = {"spanledger.event.type": "run.end", "spanledger.run.outcome": "failure"}
    retry = {"gen_ai.tool.call.id": "call-2", "error.type": error_type}

    def make_timestamps(second):
        return {
            "start_time_unix_nano": start + second * 10**9,
            "end_time_unix_nano": start + (second + 1) * 10**9,
        }

    return make_traces(
        make_span("policy", common_attributes | denial | {"gen_ai.tool.name": tool}, **make_timestamps(0)),
        make_tool_span(
            tool, common_attributes | {"spanledger.actor.id": "deployer@example.com"}, **make_timestamps(3)
        ),
        make_tool_span(tool, common_attributes | retry, status={"code": 2}, **make_timestamps(5)),
        make_span("end", common_attributes | end, **make_timestamps(9)),
        resource={"service.name": name, "service.version": version},
    )


def send_and_summarize(tenant, *requests):
    tenant.send_requests(*requests)
    tenant.call_operation("report", name="overview")  # waits for the summaries


def list_access_events(tenant):
    return [
        row["type"]
        for row in tenant.call_operation("audit.list", all=True)
        if row["type"].startswith("access.")
    ]


def test_pages_of_empty_tenant_link_to_connect_page(tenant):
    client = sign_in_client(tenant, "viewer")
    pages = {path: client.get_page(path) for path in MENU_PATHS}
    for path in ("", "runs", "compare", "failures", "findings"):
        assert pages[path].links.count(f"/t/{tenant.name}/connect") == 2  # in the menu and in the content
    assert tenant.server.http in pages["connect"].text and "--role ingest" in pages["connect"].text


def test_report_index_links_to_page_for_each_report(fleet):
    client = sign_in_client(fleet, "viewer")
    links = [link for link in client.get_page("reports").links if "/reports/" in link]
    assert len(links) == len(REPORTS) - 2 + 1  # without runs and compare, and with completeness
    for link in links:
        assert any("/runs?" in target for target in client.get_page(link).links), link


def test_drilldown_link_lists_as_many_runs_as_its_count(fleet):
    client = sign_in_client(fleet, "viewer")
    overview = client.get("").text
    bar = re.search(r'href="([^"]+)" aria-label="[^"]*UTC: (\d+) failed, (\d+) succeeded"', overview)
    stats = re.findall(r'href="([^"]+)">\s*<span>Runs[^<]*</span><b>(\d+)<', overview)
    cluster = re.search(r'"numeric"><a href="([^"]+cluster=[^"]+)">(\d+)<', client.get("failures").text)
    cell = re.search(r'href="([^"]+family=[^"]+has=failure)">(\d+)<', overview)
    assert len(stats) == 2
    for url, run_count in ((bar[1], int(bar[2]) + int(bar[3])), *stats, cluster.groups(), cell.groups()):
        assert f'id="total">{run_count}<' in client.get(client.origin + html.unescape(url)).text, url


def test_tool_report_drilldown_lists_calling_runs(fleet):
    client = sign_in_client(fleet, "viewer")
    links = client.get_page("reports/tools?by=error_type").links
    page = client.get_page(next(link for link in links if re.search("error_type=[A-Za-z]", link)))
    assert "selected by the tools report" in page.text
    assert any("/runs/" in link for link in page.links)


def test_runs_page_filters_orders_and_paginates(fleet):
    client = sign_in_client(fleet, "viewer")
    expected_rows = fleet.call_operation("report", name="runs", family="bug-fix", order="cost_usd", limit=100)
    first_page = client.get_page("refine?page=runs&order=cost_usd&filter=family&value=bug-fix")
    second_page = client.get_page(next(link for link in first_page.links if "offset=50" in link))
    run_links = [link for link in first_page.links + second_page.links if "/runs/" in link]
    assert run_links == [build_run_url(fleet.name, row["run"]) for row in expected_rows]


def test_pages_hide_audit_records_from_viewer_and_log_auditor_reads(tenant):
    send_and_summarize(tenant, make_failed_run("r1"))
    tenant.call_operation("audit.hold", run="r1", reason="Incident review")
    viewer, auditor = sign_in_client(tenant, "viewer"), sign_in_client(tenant)

    page = viewer.get_page("runs/r1")
    assert "execute_tool deploy" in page.text and "deployer@example.com" not in page.text
    assert "Incident review" not in viewer.get_page("audit").text
    viewer.get_page("proof?run=r1", 403)
    for url in ("audit", "findings", "label?run=r1"):
        assert viewer.submit_form(url, class0="permission").status_code == 403
    assert list_access_events(tenant) == []

    assert "deployer@example.com" in auditor.get_page("runs/r1").text
    assert "Incident review" in auditor.get_page("audit").text
    assert auditor.get("proof?run=r1").json()["entries"]
    assert {"access.run", "access.holds", "access.prove"} <= set(list_access_events(tenant))
    assert "denied but executed" in ParsedPage(auditor.submit_form("findings?period=all")).text


def test_check_and_run_pages_show_unjudged_effect(ledger):
    ledger.write_settings('[rules]\nrequire_person = ["git push"]\n')
    with ledger.start_server() as server:
        tenant = server.create_tenant()
        send_and_summarize(tenant, make_traces(make_tool_span("bash", {"spanledger.run.id": "r1"})))
        client = sign_in_client(tenant)
        assert "unjudged" in client.get_page("findings?period=all").text
        assert "command_not_reported" in client.get_page("runs/r1").text
        check_text = ParsedPage(client.submit_form("findings?period=all")).text
        assert "The check cannot pass" in check_text and "command_not_reported" in check_text


def test_run_page_does_not_show_paused_call_as_effect(tenant):
    paused = make_tool_span("refund", {"spanledger.run.id": "r1", "error.type": "GraphInterrupt"})
    send_and_summarize(tenant, make_traces(paused, scope="opentelemetry.instrumentation.langchain"))
    text = sign_in_client(tenant).get_page("runs/r1").text
    assert "Call refund paused" in text and "Effect" not in text


def test_pages_isolate_tenants(tenant, fleet):
    client = sign_in_client(tenant, "admin")
    (other_run,) = fleet.call_operation("report", name="runs", limit=1)
    for definition in discover_pages():
        path = re.sub(r"\{.*\}", "1", definition.path)
        response = client.request(
            definition.method, f"{client.origin}/t/{fleet.name}/{path}", headers=SAME_ORIGIN_HEADERS
        )
        assert response.status_code == 403, path
    client.get_page(f"runs/{other_run['run']}", 404)
    client.get_page(f"proof?run={other_run['run']}&tenant={fleet.name}", 404)
    assert "No runs" in client.get_page(f"runs?tenant={fleet.name}").text
    assert fleet.call_operation("span.list", traces=other_run["trace_ids"])
    assert not tenant.call_operation("span.list", traces=other_run["trace_ids"])


def test_pages_accept_any_run_id_and_escape_markup(tenant):
    run_ids = ["a/b/../c?d#e%2F f", "..", "täsk 🙂", "two\nlines", MARKUP]
    recent_ns = time.time_ns() - 3600 * 10**9
    runs = [
        make_failed_run(
            run_id, MARKUP, f"{MARKUP}{index % 2}\u202e", recent_ns + index, TOOL_MARKUP, ERROR_TYPE_MARKUP
        )
        for index, run_id in enumerate(run_ids)
    ]
    send_and_summarize(tenant, *runs)
    client = sign_in_client(tenant)
    assert {build_run_url(tenant.name, run_id) for run_id in run_ids} <= set(client.get_page("runs").links)
    for run_id in run_ids:
        assert f"Run {' '.join(run_id.split())} ·" in client.get_page(build_run_url(tenant.name, run_id)).text
    proof = client.get("proof", params={"run": MARKUP})
    assert re.fullmatch(r'attachment; filename="[\w.-]+"', proof.headers["content-disposition"])

    versions = f"compare?baseline={quote(MARKUP)}0%E2%80%AE&candidate={quote(MARKUP)}1%E2%80%AE"
    for url in (
        "",
        "runs",
        "compare",
        versions,
        "failures",
        "findings",
        "reports/tools",
        f"run?id={quote(MARKUP)}",
    ):
        page = client.get_page(url)
        expected = TOOL_MARKUP if url == "reports/tools" else MARKUP
        assert expected in page.text and "em" not in page.tags and "\u202e" not in page.text, url
    run_text = client.get_page(f"run?id={quote(MARKUP)}").text
    assert TOOL_MARKUP in run_text and ERROR_TYPE_MARKUP in run_text
    assert "\\u202e" in client.get_page("runs").text


@pytest.mark.parametrize("role", ["viewer", "auditor"])
def test_run_page_shows_spans_of_200_traces(tenant, role):
    spans = [make_tool_span(f"tool-{index}", {"spanledger.run.id": "r1"}) for index in range(200)]
    assert len({span.trace_id for span in spans}) == 200
    send_and_summarize(tenant, make_traces(*spans))
    response = sign_in_client(tenant, role).get("runs/r1")
    assert response.status_code == 200 and "page is unavailable" not in response.text
    assert set(re.findall(r'id="span-(\w+)"', response.text)) == {span.span_id.hex() for span in spans}


@pytest.mark.parametrize(
    ("status", "expected_heading"),
    [("failed", "Verification failed:"), ("inconclusive", "Verification is inconclusive:")],
)
def test_audit_page_shows_reason_for_unsuccessful_verification(tmp_path, status, expected_heading):
    verdict = Verdict(status=status, problem="entry 3 is missing")
    with open_locked_writer(tmp_path) as writer:
        writer.tenants.get_log("default")
        page = page_context.PageContext(writer, Caller("someone"), "default", "audit", {}, {}, {}, [])
        body = _render_audit_page(page, verdict).body.decode()
    assert f"{expected_heading}</strong> entry 3 is missing" in body


def test_run_search_resolves_trace_id(fleet):
    (run,) = fleet.call_operation("report", name="runs", limit=1)
    assert f"Run {run['run']} ·" in sign_in_client(fleet).get_page(f"run?id=+{run['trace_ids'][0]}+").text


def test_erased_run_appears_only_as_retirement(tenant):
    send_and_summarize(tenant, make_failed_run("gone"))
    tenant.call_operation("audit.erase", run="gone", reason="Asked for")
    viewer, auditor = sign_in_client(tenant, "viewer"), sign_in_client(tenant)
    viewer.get_page("runs/gone", 404)
    assert "deploy" not in auditor.get("runs/gone").text
    assert "Run erasure" in viewer.get_page("audit").text
    assert "Verification passed" in auditor.submit_form("audit").text


def test_run_page_shows_evidence_while_clickhouse_is_down(ledger):
    with socket.socket() as unreachable_socket:
        unreachable_socket.bind(("127.0.0.1", 0))
        server = ledger.start_server(
            "--clickhouse", f"http://127.0.0.1:{unreachable_socket.getsockname()[1]}"
        )
        with server:
            tenant = server.create_tenant()
            tenant.send_requests(make_failed_run("r1"))
            client = sign_in_client(tenant)
            page = client.get_page("runs/r1")
            assert "Part of this page is unavailable" in page.text and "Denied but executed" in page.text
            assert "No spans are stored" not in page.text
            client.get_page("audit")
            assert "ClickHouse" in client.get_page("", 503).text
            server.kill_process()  # stopping would wait for ClickHouse


def test_eval_page_compares_result_with_baseline(tenant, tmp_path):
    (tmp_path / "suite.yaml").write_text(
        "cases:\n- {caseId: greets, inputConversation: [{role: user, content: hi}], expectedOutput: hello}"
    )
    command = ("eval", "run", tmp_path / "suite.yaml", "--audit", "--command")
    tenant.run_command(*command, "echo hello", "--report-json", tmp_path / "good.json")
    tenant.run_command(*command, "echo bye", "--baseline", tmp_path / "good.json", code=3)
    client = sign_in_client(tenant, "viewer")
    newest, baseline = (link for link in client.get_page("evals").links if "/evals/" in link)
    page = client.get_page(newest)
    assert "INCONCLUSIVE" in page.text and "1 of 1 0 of 1" in page.text and baseline in page.links
    assert "no baseline" in client.get_page(baseline).text


@pytest.mark.parametrize(
    ("url", "status", "expected_text"),
    [
        ("?period=ever", 400, "must be one of 1h, 24h"),
        ("?start=yesterday", 400, "must be a time such as"),
        ("?start=0001-01-01T00:00%2B10:00", 400, "between the years"),
        ("?start=2027-02-01&end=2027-01-01", 400, "period is empty"),
        ("?start=2200-01-01", 200, "No runs in this period"),
        ("runs?offset=-1", 400, "must be an integer from 0"),
        ("runs?order=1;DROP", 400, "cannot be ordered by"),
        ("runs?has=luck", 400, "Unknown value 'luck'"),
        ("runs?service=%27%5C%00%FF", 200, "No run matches"),
        ("compare?baseline=none&candidate=such", 200, "No failed runs in this period"),
        ("reports/usage?by=mood", 400, "cannot be grouped by"),
        ("reports/nothing", 404, "no report"),
        ("connect?agent=nobody", 404, "Unknown agent 'nobody'"),
        ("evals/1", 404, "entry 1 is not an eval result"),
        ("proof", 400, "exactly one"),
        ("run", 400, "must be a run id"),
        ("nowhere/", 404, "no such page"),
    ],
)
def test_page_explains_invalid_or_empty_query(fleet, url, status, expected_text):
    assert expected_text in sign_in_client(fleet).get_page(url, status).text


def test_call_operation_raises_after_page_timeout(tmp_path, monkeypatch):
    @operation("endless", Role.VIEWER)
    def run_forever(call: OperationCall[ReaderContext], arguments: OperationArguments):
        while True:
            call.progress(0, 1)
            yield from ()

    monkeypatch.setattr(page_context, "PAGE_TIMEOUT_SECONDS", 0.05)
    with (
        open_locked_writer(tmp_path) as writer,
        pytest.raises(UnavailableError, match=r"timed out after 0\.05 seconds"),
    ):
        page_context.PageContext(writer, Caller("someone"), "default", "", {}, {}, {}, []).call_operation(
            run_forever
        )


def test_run_page_and_run_show_name_inferred_delegation(tenant):
    def make_agent_span(agent, **fields):
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
        return make_span(f"invoke_agent {agent}", attributes, trace_id=trace_id, **fields)

    trace_id = bytes(range(16))
    manager = make_agent_span("manager")
    call = make_tool_span("research", trace_id=trace_id, parent_span_id=manager.span_id)
    worker = make_agent_span("worker", parent_span_id=call.span_id)
    send_and_summarize(tenant, make_traces(manager, call, worker))

    timeline = tenant.get_output("run", "show", trace_id.hex())
    assert timeline.count("manager delegated to worker") == 1 and "agent worker" in timeline
    page = sign_in_client(tenant, "auditor").get_page(f"runs/{trace_id.hex()}")
    assert "manager delegated to worker" in page.text
