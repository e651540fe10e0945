"""The eval results that are recorded in the audit log, each compared with its baseline."""

from starlette.responses import Response

from spanledger_common.errors import NotFoundError
from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.operations.evals import list_results

RESULTS_PER_PAGE = 50
CASES_PER_PAGE = 200


@define_page("evals", menu_item=MenuItem("Evals", "Assurance", order=80, shortcut_key="e"))
def render_results(page: PageContext) -> Response:
    offset = page.get_int_parameter("offset")
    logged_results = page.call_operation(list_results)[::-1][offset:]
    return page.render_response(
        "evals.html",
        logged_results=logged_results[:RESULTS_PER_PAGE],
        has_more=len(logged_results) > RESULTS_PER_PAGE,
        page_size=RESULTS_PER_PAGE,
    )


@define_page("evals/{index:int}")
def render_result(page: PageContext) -> Response:
    logged_results = page.call_operation(list_results)
    index = int(page.path_params["index"])
    logged_result = next((entry for entry in logged_results if entry.index == index), None)
    if logged_result is None:
        raise NotFoundError(f"log entry {index} is not an eval result")
    comparison = logged_result.result.comparison
    logged_baseline = next(
        (entry for entry in logged_results if comparison and entry.result.id == comparison.baseline_id), None
    )
    baseline_cases = logged_baseline.result.cases if logged_baseline else []
    offset = page.get_int_parameter("offset")
    cases = sorted(logged_result.result.cases, key=lambda case: case.passes / case.trials)[offset:]
    return page.render_response(
        "eval.html",
        logged_result=logged_result,
        result=logged_result.result,
        comparison=comparison,
        logged_baseline=logged_baseline,
        baseline_cases={case.case_id: case for case in baseline_cases},
        cases=cases[:CASES_PER_PAGE],
        has_more=len(cases) > CASES_PER_PAGE,
        page_size=CASES_PER_PAGE,
    )
