"""One run: its summary and spans for a viewer, and also its evidence and attribution for an auditor."""

from collections.abc import Callable

from starlette.responses import Response

from spanledger_analysis.attribution import FAILURE_CLASS_DESCRIPTIONS
from spanledger_analysis.reports import Row, Selection
from spanledger_common.errors import InvalidInputError, NotFoundError, UnavailableError
from spanledger_server.console.evidence_chain import build_evidence_chain
from spanledger_server.console.page_context import PageContext, build_redirect, define_page
from spanledger_server.console.pages.audit import build_proof_filename
from spanledger_server.console.tables import build_table_for_selection
from spanledger_server.console.waterfall import build_waterfall
from spanledger_server.operations import audit, evidence, failures
from spanledger_server.operations.spans import MAX_TRACES, SpanRow, list_spans

SPANS_PER_PAGE = 500
STEPS_PER_PAGE = 300
MAX_FORM_LABELS = 3  # failure classes in the form that corrects an attribution


@define_page("runs/{run:text}")
def render_run(page: PageContext) -> Response:
    return _render_run_page(page, page.path_params["run"])


@define_page("run")
def find_run(page: PageContext) -> Response:
    """Serve the search form, and the run ids `.` and `..`, which cannot be path segments."""
    run_id = page.query.get("id", "").strip()
    if not run_id:
        raise InvalidInputError("the parameter `id` must be a run id, but is empty")
    url = page.build_run_url(run_id)
    return _render_run_page(page, run_id) if "?" in url else build_redirect(url)


@define_page("label", method="POST")
def label_run(page: PageContext) -> Response:
    form, run_id = page.form, page.query.get("run", "")
    labels = [
        {"failure_class": form[f"class{index}"], "confidence": form.get(f"confidence{index}", "1")}
        for index in range(MAX_FORM_LABELS)
        if form.get(f"class{index}")
    ]
    page.call_for_single_row(
        failures.label_failure,
        run=run_id,
        labels=labels,
        event_id=form.get("event_id"),
        note=form.get("note"),
    )
    return build_redirect(f"{page.build_run_url(run_id)}#attribution")


def _render_run_page(page: PageContext, run_id: str) -> Response:
    """Render what is available: the audit log and ClickHouse can fail independently."""
    errors: list[UnavailableError] = []

    def try_load[T](load: Callable[[], T]) -> T | None:
        try:
            return load()
        except NotFoundError:
            return None
        except UnavailableError as error:
            errors.append(error)
            return None

    detail = None
    if page.has_role("auditor"):
        detail = try_load(lambda: page.call_operation(evidence.show_run, 1, run=run_id)[0])
    if detail and detail.run.run_id != run_id:  # `run_id` is one of the run's trace or session ids
        return build_redirect(page.build_run_url(detail.run.run_id))
    summary = try_load(lambda: _load_summary(page, run_id))
    if not (summary or detail):
        raise errors[0] if errors else NotFoundError(f"there is no run {run_id!r}")

    trace_ids = [*(summary["trace_ids"] if summary else ()), *(detail.traces if detail else ())]
    span_offset = page.get_int_parameter("offset")
    spans = [] if errors else try_load(lambda: _load_spans(page, trace_ids, span_offset)) or []
    evidence_chain = build_evidence_chain(detail)[page.get_int_parameter("steps") :] if detail else []
    has_succeeded = summary and summary["outcome"] == "success" and not summary["failure_class"]
    attribution = None
    if detail and not (has_succeeded or errors):
        attribution = try_load(
            lambda: page.call_for_single_row(failures.show_failure, run=run_id, wait=False)
        )
    return page.render_response(
        "run.html",
        run_id=run_id,
        error_messages=[str(error) for error in errors],
        run_summary=summary,
        detail=detail,
        waterfall=build_waterfall(spans[:SPANS_PER_PAGE]),
        has_more_spans=len(spans) > SPANS_PER_PAGE,
        spans_per_page=SPANS_PER_PAGE,
        span_ids={span.span_id for span in spans[:SPANS_PER_PAGE]},
        evidence_chain=evidence_chain[:STEPS_PER_PAGE],
        has_more_steps=len(evidence_chain) > STEPS_PER_PAGE,
        steps_per_page=STEPS_PER_PAGE,
        attribution=attribution,
        max_form_labels=MAX_FORM_LABELS,
        class_descriptions=FAILURE_CLASS_DESCRIPTIONS,
        verifier_key=page.call_for_single_row(audit.get_key).key,
        proof_filename=build_proof_filename(run_id),
    )


def _load_summary(page: PageContext, run_id: str) -> Row | None:
    selection = Selection(page.tenant, where={"run": run_id})
    for wait in (False, True):  # a run that has just arrived has no summary until the consumer reaches it
        if rows := build_table_for_selection(page, "runs", selection, wait=wait).rows:
            return rows[0]
    return None


def _load_spans(page: PageContext, trace_ids: list[str], offset: int) -> list[SpanRow]:
    """Return one page of the spans of `trace_ids`, plus one span if there is another page."""
    unique_trace_ids = list(dict.fromkeys(trace_ids))[:MAX_TRACES]
    return page.call_operation(list_spans, traces=unique_trace_ids, offset=offset, limit=SPANS_PER_PAGE + 1)
