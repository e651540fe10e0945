"""The audit log's status, its verification, and downloads of proofs and the checkpoint."""

import re

from starlette.responses import Response

from spanledger_audit.verify import Verdict
from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.operations import audit, proofs, retention
from spanledger_server.operations.retirements import list_retirements
from spanledger_server.operations.status import get_status
from spanledger_storage.delete.retention import RowRetentionPolicy

RETIREMENTS_PER_PAGE = 50


@define_page("audit", menu_item=MenuItem("Audit log", "Assurance", order=70, shortcut_key="l"))
def render_audit_log(page: PageContext) -> Response:
    return _render_audit_page(page, verdict=None)


@define_page("audit", method="POST")
def verify_audit_log(page: PageContext) -> Response:
    return _render_audit_page(page, page.call_for_single_row(proofs.verify_log))


@define_page("proof")
def download_proof(page: PageContext) -> Response:
    selector = {name: page.query[name] for name in ("run", "event_id", "index") if page.query.get(name)}
    proof = page.call_for_single_row(proofs.create_proof, **selector).proof
    return _build_download(proof, build_proof_filename(*selector.values()), "application/json")


@define_page("audit/checkpoint")
def download_checkpoint(page: PageContext) -> Response:
    checkpoint = page.call_for_single_row(audit.get_checkpoint).checkpoint
    return _build_download(checkpoint.encode(), f"{page.tenant}.checkpoint", "text/plain")


def build_proof_filename(identifier: str) -> str:
    """Return a filename for the proof of `identifier` that is safe in a header, a path and a shell."""
    return f"proof-{re.sub(r'[^A-Za-z0-9_-]+', '-', identifier)[:64]}.json"


def _build_download(content: bytes, filename: str, media_type: str) -> Response:
    return Response(content, 200, {"content-disposition": f'attachment; filename="{filename}"'}, media_type)


def _render_audit_page(page: PageContext, verdict: Verdict | None) -> Response:
    retirements = page.call_operation(list_retirements)
    offset = page.get_int_parameter("offset")
    return page.render_response(
        "audit.html",
        verdict=verdict,
        tenant_status=page.call_for_single_row(get_status).tenants[0],
        verifier_key=page.call_for_single_row(audit.get_key).key,
        checkpoint=page.call_for_single_row(audit.get_checkpoint).checkpoint,
        retention_periods=page.call_for_single_row(retention.show_policy).periods,
        default_retention=RowRetentionPolicy(),
        holds=page.call_operation(retention.list_holds) if page.has_role("auditor") else None,
        retirements=retirements[offset : offset + RETIREMENTS_PER_PAGE],
        retirement_count=len(retirements),
        page_size=RETIREMENTS_PER_PAGE,
    )
