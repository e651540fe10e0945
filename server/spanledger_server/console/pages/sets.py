"""The sets of eval cases, and the health of the eval harness."""

from starlette.responses import Response

from spanledger_evals.curation.state import format_versioned_name
from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.operations import case_sets, evals, releases

CASES_PER_PAGE = 200
MAX_RECENT_ROWS = 20


@define_page("sets", menu_item=MenuItem("Sets", "Assurance", order=84, shortcut_key="s"))
def render_sets(page: PageContext) -> Response:
    return page.render_response("sets.html", set_summaries=page.call_operation(case_sets.list_sets))


@define_page("sets/{name}")
def render_set(page: PageContext) -> Response:
    set_summary = page.call_for_single_row(case_sets.list_sets, set=page.path_params["name"])
    case_set = set_summary.set
    suite_names = {format_versioned_name(case_set.name, use.version) for use in case_set.uses}
    logged_results = [
        entry for entry in page.call_operation(evals.list_results) if entry.result.suite in suite_names
    ]
    members = case_set.members[page.get_int_parameter("offset") :]
    return page.render_response(
        "set.html",
        set_summary=set_summary,
        members=members[:CASES_PER_PAGE],
        has_more=len(members) > CASES_PER_PAGE,
        page_size=CASES_PER_PAGE,
        uses=case_set.uses[::-1][:MAX_RECENT_ROWS],
        logged_results=logged_results[::-1][:MAX_RECENT_ROWS],
    )


@define_page("harness", menu_item=MenuItem("Harness", "Assurance", order=86, shortcut_key="h"))
def render_harness_health(page: PageContext) -> Response:
    health = page.call_for_single_row(
        releases.get_harness_health,
        start=page.time_range.start,
        end=page.time_range.end,
        service=page.query.get("service"),
        wait=False,
    )
    logged_canaries = page.call_operation(releases.list_canaries)[::-1][:MAX_RECENT_ROWS]
    return page.render_response("harness.html", health=health, logged_canaries=logged_canaries)
