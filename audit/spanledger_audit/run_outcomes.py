"""Whether a single event shows that its run failed. evidence/failure.py applies this to a joined run."""

from spanledger_audit.events import Facts

FAILED_OUTCOMES = ("failure", "partial", "escalated")


def reports_failed_run(facts: Facts) -> bool:
    """Return whether `facts` has one of FAILED_OUTCOMES, or ends a run with an error."""
    return facts.outcome in FAILED_OUTCOMES or (facts.type == "run.end" and facts.status == "error")
