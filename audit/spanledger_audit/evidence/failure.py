"""Whether a joined run failed.

The summaries store the result in the column `runs.Attributed`, which a person's failure label also sets.
SQL reads that column, and does not restate the rule.
"""

from spanledger_audit.events import Facts
from spanledger_audit.evidence.model import Run
from spanledger_audit.run_outcomes import FAILED_OUTCOMES
from spanledger_semconv.attributes import VERIFIER_NAME


def has_failed(run: Run) -> bool:
    """Return whether `run` has one of FAILED_OUTCOMES, or is a false completion."""
    return run.outcome in FAILED_OUTCOMES or is_false_completion(run)


def is_false_completion(run: Run) -> bool:
    """Return whether `run` claimed success although some verifier's last verdict was a failure."""
    if run.outcome != "success":
        return False
    last_statuses = {get_verifier_name(event.facts): event.facts.status for event in run.verifications}
    return "error" in last_statuses.values()


def get_verifier_name(facts: Facts) -> str:
    """Return the name under which the verdicts of one verifier are grouped."""
    return str(facts.attributes.get(VERIFIER_NAME) or facts.policy or facts.action or facts.name or "a check")
