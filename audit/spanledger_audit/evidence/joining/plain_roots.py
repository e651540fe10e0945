"""How a plain root span, such as a server's span for a request, ends the run below it."""

from spanledger_audit.events import Status
from spanledger_audit.evidence.model import CLOCK_TOLERANCE_NS, RunEvent


def apply_plain_roots(
    roots: list[RunEvent], events: list[RunEvent], ending: RunEvent | None, status: Status, outcome: str
) -> tuple[RunEvent | None, Status, str]:
    """Return the run's ending, status and outcome, given those that its other `events` show.

    The last of `roots` ends the run unless one of `events` outlasts it: the root of one turn does not end a
    session, nor that of a request the work that it only started. An agent's own `ending` is kept, since it
    has the agent's labels and answer. An error on a root fails the run, and no root clears an agent's error.
    """
    last_root = max(roots, key=lambda root: root.end)
    if ending is None and all(event.end <= last_root.end + CLOCK_TOLERANCE_NS for event in events):
        ending = last_root
        if status == "unknown":
            status = last_root.facts.status or "unknown"
    if outcome == "unknown" and ending and last_root.facts.outcome:
        outcome = last_root.facts.outcome
    if outcome == "failure" or any(root.facts.status == "error" for root in roots):
        return ending, "error", "failure" if outcome == "unknown" else outcome
    return ending, status, outcome
