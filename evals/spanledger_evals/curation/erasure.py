"""Propagating the erasure of a run to the candidate that was collected from it."""

from collections.abc import Iterator, Set

from spanledger_audit.log import AuditLog
from spanledger_audit.retention.erasure import LogErasureResult
from spanledger_evals.curation.ledger import CurationState
from spanledger_evals.curation.state import Candidate

ERASURE_REASON = "its source run was erased"


def erase_candidates(
    log: AuditLog, run_ids: Set[str], tags: Set[bytes], *, by: str, dry_run: bool
) -> Iterator[tuple[Candidate, LogErasureResult]]:
    """Erase and yield the candidates whose source run is in `run_ids` or has one of `tags`. Idempotent."""
    for candidate in CurationState(log.reader).candidates.values():
        if candidate.origin.run in run_ids or not tags.isdisjoint(candidate.origin.tags):
            result = log.erase_run(candidate.id, by=by, reason=ERASURE_REASON, dry_run=True)
            if result.holds:
                # Keep all its entries: without the first one, a later erasure could not find the rest.
                result = LogErasureResult(held=result.held + result.notes, holds=result.holds)
            elif not dry_run:
                result = log.erase_run(candidate.id, by=by, reason=ERASURE_REASON)
            yield candidate, result
