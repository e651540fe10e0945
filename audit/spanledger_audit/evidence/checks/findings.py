"""The results of a check: findings, and reasons for an inconclusive result. docs/checks.md defines each."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

from spanledger_audit.evidence.model import Citation, RunEvent

FindingKind = Literal[
    "denied_but_executed",
    "approval_missing",
    "decision_missing",
    "arguments_changed",
    "identity_changed",
    "resource_changed",
    "policy_version_mismatch",
    "approval_reused",
    "approval_expired",
    "self_approval",
    "unverified_commit",
    "sequence_gap",
    "conflicting_duplicate",
    "unjudged",  # not a violation: a rule could apply, and the evidence is inconclusive
]

# Why the evidence shows neither that an effect was authorized, nor that it was not.
InconclusiveReason = Literal[
    "records_retired",
    "identities_erased",
    "no_decision",
    "decision_not_recorded",
    "decision_not_linked",
    "answer_not_reported",
    "approver_unknown",
    "may_not_have_run",
    "order_unknown",
    "binding_not_reported",
    "decided_for_another_tool",
    "version_unknown",
    "context_not_reported",
    "command_not_reported",
    "command_truncated",
    "command_not_read",
    "script_not_read",
    "partial_match",
    "tool_not_reported",
    "arguments_not_reported",
    "target_not_read",
]

# The reasons that make an effect `unjudged` if a rule could apply to it. The others are only counted.
UNJUDGED_MESSAGES: dict[InconclusiveReason, str] = {
    "records_retired": "records that may have authorized it were retired",
    "decision_not_linked": "a decision that did not allow a call has no id that shows whether the call ran",
    "answer_not_reported": "no answer to its approval request is reported",
    "approver_unknown": "the telemetry does not show whether a person approved it",
    "may_not_have_run": "the telemetry does not show whether it ran",
    "order_unknown": "its decision has a later timestamp",
    "binding_not_reported": "it omits the arguments or resource version that its decision was for",
    "decided_for_another_tool": "its decision names another tool",
    "version_unknown": "the committed version is not reported",
    "command_not_reported": "its command is not reported",
    "command_truncated": "only part of its command was read",
    "command_not_read": "it runs a program that could not be identified",
    "script_not_read": "it runs code that is not in the telemetry or was not parsed",
    "partial_match": "its action matches part of a pattern",
    "tool_not_reported": "its tool name is missing or was replaced with a digest",
    "arguments_not_reported": "its arguments are not reported",
    "target_not_read": "its targets are not fully known",
}


class Finding(Struct, frozen=True, gc=False):
    """A contradiction in the evidence, or a violation of a tenant's rule, with the records that show it."""

    kind: FindingKind
    run_id: str
    message: str  # must name no person, so that it can be kept after a person's erasure
    time: int  # of the first record, by its emitter's clock
    records: tuple[Citation, ...]  # the first is the subject of the finding
    event_ids: tuple[str, ...]  # of `records`, in the same order
    tool: str = ""
    rule: str = ""  # the name of the violated rule; empty for a contradiction
    reason: InconclusiveReason | None = None  # set only for the kind `unjudged`


def make_finding(
    kind: FindingKind, run_id: str, message: str, events: Iterable[RunEvent], rule: str = ""
) -> Finding:
    """Return a finding that cites `events`. The first is its subject, and supplies its time and tool."""
    cited_events = list(events)
    subject = cited_events[0].facts
    citations = tuple(event.citation for event in cited_events)
    event_ids = tuple(event.facts.event_id for event in cited_events)
    return Finding(kind, run_id, message, subject.time, citations, event_ids, subject.tool, rule)


def make_unjudged_finding(
    run_id: str, events: Iterable[RunEvent], rule: str, reason: InconclusiveReason, names: Iterable[str] = ()
) -> Finding:
    """Return the `unjudged` entry for the effect that `events` report. `names` are its untrusted commands."""
    message = f"{reason}: the rule {rule} could apply, but {UNJUDGED_MESSAGES[reason]}"
    if name_list := ", ".join(names):
        message += f" ({name_list})"
    return structs.replace(make_finding("unjudged", run_id, message, events, rule), reason=reason)
