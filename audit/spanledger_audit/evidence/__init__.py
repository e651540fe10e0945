"""Derives runs, effects, findings and completeness from the events in an audit log.

The data flows in one direction:

    RecordedEvent --joining--> Run (with its effects and decisions) --checks--> Finding, Completeness

Start with `model` for the result types. Then read the package docstrings of `joining`, which lists the steps
from records to runs, and `checks`, which says where each kind of finding comes from. docs/checks.md describes
the same rules for users.

The other modules have no join or check rules. `scan` joins a whole log, `lookup` loads one run through the
log's index, `selection` filters joined runs, and `proof_selection` chooses the entries of a proof. `graph`
and `failure` derive a run's edges and whether it failed.

Terms used throughout:

    record    One stored copy of an event. A resend or a second collector can store more than one.
    retired   A record whose facts were deleted. Only its position, received time and tags remain.
    tag       A keyed hash of a trace, run or decision id, which outlives the facts.
    report    An event of type `effect` or `commit`. Several reports can describe one tool call.
    decision  An event of type `policy` or `approval`. A `require_approval` decision is a request.
    cite      An effect cites a decision by having its `decision_id`.
    basis     The source of an event's meaning: `declared` with Spanledger's conventions, `mapped` from a
              framework's telemetry, or `inferred` from content. Many rules trust only declared events.

Times are in nanoseconds since the epoch. `facts.time` is by the emitter's clock, and `received` is by the
collector's.
"""

from spanledger_audit.evidence.checks.checker import CheckReport, check, check_run
from spanledger_audit.evidence.checks.completeness import Completeness, compute_completeness
from spanledger_audit.evidence.checks.findings import Finding
from spanledger_audit.evidence.checks.rules import Rules
from spanledger_audit.evidence.graph import Edge, iter_edges
from spanledger_audit.evidence.joining.runs import join, unlogged
from spanledger_audit.evidence.model import Citation, Delegation, Effect, Run, RunEvent
from spanledger_audit.evidence.scan.stream import join_log

__all__ = [
    "CheckReport",
    "Citation",
    "Completeness",
    "Delegation",
    "Edge",
    "Effect",
    "Finding",
    "Rules",
    "Run",
    "RunEvent",
    "check",
    "check_run",
    "compute_completeness",
    "iter_edges",
    "join",
    "join_log",
    "unlogged",
]
