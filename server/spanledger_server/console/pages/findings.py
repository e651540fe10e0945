"""Runs whose evidence violates a rule or is inconsistent."""

from starlette.responses import Response

from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.console.tables import build_table
from spanledger_server.operations import evidence

MAX_DISPLAYED_FINDINGS = 200


@define_page("findings", menu_item=MenuItem("Findings", "Assurance", order=60, shortcut_key="i"))
def render_findings(page: PageContext) -> Response:
    """Show the findings in the run summaries, which is fast and needs only the viewer role."""
    kind_filter = {"finding": page.query["finding"]} if "finding" in page.query else {}
    return page.render_response(
        "findings.html",
        safety_table=build_table(page, "safety"),
        kinds_table=build_table(page, "failures", {"has": "findings"}, by=("finding",), order="runs"),
        denials_table=build_table(page, "denials", limit=10),
        runs_table=build_table(
            page, "runs", {"has": "findings"} | kind_filter, offset=page.get_int_parameter("offset")
        ),
    )


@define_page("findings", method="POST")
def run_audit_check(page: PageContext) -> Response:
    """Compute the findings from the audit log, which is verified as it is read."""
    check_result = page.call_for_single_row(
        evidence.check_evidence,
        start=page.time_range.start,
        end=page.time_range.end,
        service=page.query.get("service"),
    )
    findings = sorted(check_result.findings, key=lambda finding: finding.time, reverse=True)
    return page.render_response(
        "check.html", check_result=check_result, findings=findings[:MAX_DISPLAYED_FINDINGS]
    )
