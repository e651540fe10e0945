"""The queue of candidates for eval cases, and the review of one candidate."""

from collections import Counter
from typing import get_args

from starlette.responses import Response

from spanledger_common.errors import NotFoundError, RefusedError
from spanledger_evals.cases.suite import dump_yaml
from spanledger_evals.curation.state import NEXT_STAGE, Stage
from spanledger_server.console.page_context import MenuItem, PageContext, build_redirect, define_page
from spanledger_server.operations import candidates

CANDIDATES_PER_PAGE = 50


@define_page("review", menu_item=MenuItem("Review queue", "Assurance", order=82, shortcut_key="q"))
def render_review_queue(page: PageContext) -> Response:
    """List the candidates in the `stage` parameter, or all pending ones. Successful runs come last."""
    all_candidates = page.call_operation(candidates.list_candidates)
    selected_stage = page.query.get("stage", "")
    stages = {selected_stage} if selected_stage else set(NEXT_STAGE)
    queue = sorted(
        (candidate for candidate in all_candidates if candidate.stage in stages),
        key=lambda candidate: candidate.origin.source == "success",
    )[page.get_int_parameter("offset") :]
    stage_counts = Counter(candidate.stage for candidate in all_candidates)
    return page.render_response(
        "review.html",
        candidates=queue[:CANDIDATES_PER_PAGE],
        has_more=len(queue) > CANDIDATES_PER_PAGE,
        page_size=CANDIDATES_PER_PAGE,
        selected_stage=selected_stage,
        stage_counts={stage: stage_counts[stage] for stage in get_args(Stage)},
    )


@define_page("review/{id}")
def render_candidate(page: PageContext) -> Response:
    candidate_id = page.path_params["id"]
    all_candidates = page.call_operation(candidates.list_candidates)
    candidate = next((candidate for candidate in all_candidates if candidate.id == candidate_id), None)
    if candidate is None:
        raise NotFoundError(f"there is no candidate {candidate_id!r}")
    case_yaml = read_error = None
    if candidate.case_entry_index is not None:
        try:
            case_yaml = dump_yaml(page.call_for_single_row(candidates.read_case, candidate=candidate.id))
        except RefusedError as error:
            read_error = str(error)
    return page.render_response(
        "candidate.html",
        candidate=candidate,
        case_yaml=case_yaml,
        read_error=read_error,
        next_stage=NEXT_STAGE.get(candidate.stage),
    )


@define_page("review/{id}/approve", method="POST")
def approve_candidate(page: PageContext) -> Response:
    page.call_for_single_row(
        candidates.approve_candidate,
        candidate=page.path_params["id"],
        revision=page.form.get("revision"),
        held_out="held_out" in page.form,
    )
    return build_redirect(page.build_url("review"))


@define_page("review/{id}/reject", method="POST")
def reject_candidate(page: PageContext) -> Response:
    page.call_for_single_row(
        candidates.reject_candidate, candidate=page.path_params["id"], reason=page.form.get("reason")
    )
    return build_redirect(page.build_url("review"))
