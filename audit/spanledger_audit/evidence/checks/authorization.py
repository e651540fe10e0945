"""Checks one effect against the decisions that the join attached to it, and against the tenant's rules.

In this module, "effect" includes a declared commit. A decision's *bindings* are the values that it was made
for: the arguments digest, action, targets, resource version, policy version and actor.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

from spanledger_audit.commands import TRUNCATION_MARKER
from spanledger_audit.events import ACTION_SEPARATOR, Facts
from spanledger_audit.evidence.checks.applicability import EvidenceGap, find_evidence_gap, find_unread_command
from spanledger_audit.evidence.checks.findings import (
    UNJUDGED_MESSAGES,
    Finding,
    FindingKind,
    InconclusiveReason,
    make_finding,
    make_unjudged_finding,
)
from spanledger_audit.evidence.checks.rules import Rules, matches_patterns
from spanledger_audit.evidence.joining.calls import is_same_tool
from spanledger_audit.evidence.joining.decisions import find_active_denial, is_approval
from spanledger_audit.evidence.model import BASIS_RANK, CLOCK_TOLERANCE_NS, Effect, RunEvent
from spanledger_audit.model.leaves import NS_PER_SECOND

# The bindings that are fields of Facts, each with the finding for a mismatch. `_bindings_match` repeats them.
_BOUND_FIELDS: tuple[tuple[FindingKind, str], ...] = (
    ("arguments_changed", "arguments_digest"),
    ("resource_changed", "resource_version"),
    ("policy_version_mismatch", "policy_version"),
)
# By rule, the finding for a violation and the start of its message.
_VIOLATIONS: dict[str, tuple[FindingKind, str]] = {
    "require_person": ("approval_missing", "no approval by a person is recorded"),
    "require_decision": ("decision_missing", "no decision is recorded"),
}


def is_trivially_allowed(effect: Effect) -> bool:
    """Return whether one automatic policy decision allowed exactly this call, with no approver involved.

    This is a fast path for the common case. If it returns True, AuthorizationCheck must have nothing to
    report for `effect` unless a tenant's rule applies.
    """
    if len(effect.decisions) != 1 or effect.decision_retired:
        return False
    decision, effect_identities = effect.decisions[0], effect.reports[0].identities
    decision_facts, decision_identities = decision.facts, decision.identities
    return (
        decision_facts.decision == "allow"
        and decision_facts.type == "policy"
        and decision_facts.decided_by != "person"
        and decision_facts.tool == effect.facts.tool
        and not (effect_identities and effect_identities.approver)
        and not (decision_identities and decision_identities.approver)
        and _bindings_match(effect)
    )


def _bindings_match(effect: Effect) -> bool:
    """Return whether `effect` has every value that its decisions bind. False if identities were erased."""
    effect_facts, effect_identities = effect.facts, effect.reports[0].identities
    for decision in effect.decisions:
        decision_facts, decision_identities = decision.facts, decision.identities
        if (
            effect_identities is None
            or decision_identities is None
            or decision_identities.actor not in ("", effect_identities.actor)
            or decision_facts.arguments_digest not in ("", effect_facts.arguments_digest)
            or decision_facts.resource_version not in ("", effect_facts.resource_version)
            or decision_facts.policy_version not in ("", effect_facts.policy_version)
            or decision_facts.action not in ("", effect_facts.action)
            or decision_facts.targets not in ((), effect_facts.targets)
        ):
            return False
    return True


def _list_call_values(facts: Facts, field: str) -> Sequence[str]:
    """Return the commands of the action if `field` is "action", and otherwise the targets."""
    return (
        facts.targets if field == "targets" else facts.action.split(ACTION_SEPARATOR) if facts.action else ()
    )


def _is_covered(effect: Facts, decision: Facts, field: str) -> bool:
    """Return whether `decision` was made for the action or targets, as `field` selects, of `effect`.

    A decision for this one call must have the same values. Any other may have more. A truncated list is
    compared only as far as it goes.
    """
    actual_values, bound_values = (set(_list_call_values(facts, field)) for facts in (effect, decision))
    if field == "targets" and effect.unresolved_targets and len(actual_values) == len(bound_values):
        # The decision may have the paths as they were written, before a `cd` was applied.
        return bound_values <= actual_values.union(effect.unresolved_targets)
    is_effect_truncated, is_decision_truncated = (
        TRUNCATION_MARKER in facts.action or TRUNCATION_MARKER in facts.targets
        for facts in (effect, decision)
    )
    may_have_more = is_effect_truncated or decision.standing or not _is_same_call(effect, decision)
    return (is_decision_truncated or actual_values - {TRUNCATION_MARKER} <= bound_values) and (
        may_have_more or bound_values - {TRUNCATION_MARKER} <= actual_values
    )


def _is_same_call(effect: Facts, decision: Facts) -> bool:
    return bool(effect.call_id) and effect.call_id == decision.call_id


def _has_completed(effect: Effect) -> bool:
    """Return whether `effect` succeeded, or is declared with no status. An error may represent a denial."""
    facts = effect.facts
    return effect.status == "ok" or (facts.basis == "declared" and facts.status is None)


class AuthorizationCheck:
    """The result of checking one `effect` of the run `run_id`. The constructor runs these steps in order:

    1. If a decision from outside the run was retired, the result is inconclusive, and only step 4 runs.
    2. `_check_decisions` evaluates the attached decisions. If there are none, the effect's own `decision`
       value is checked instead.
    3. `_check_self_approval` compares the approver with the actor.
    4. `_check_rules` applies the tenant's `rules`, unless the effect is a commit.

    `inconclusive_reasons` has every reason that a step found. `unjudged` is set if a rule could apply and the
    evidence is inconclusive. The caller ignores both if there are `findings`. If `is_retired`, the run lacks
    records, so a violated rule is `unjudged`, and the caller must ignore `findings`.
    `approval` is the approval that the effect ran under, if any.
    """

    __slots__ = (
        "_effect",
        "_is_retired",
        "_run_id",
        "approval",
        "findings",
        "inconclusive_reasons",
        "unjudged",
    )

    def __init__(self, run_id: str, effect: Effect, rules: Rules, *, is_retired: bool = False) -> None:
        self._run_id, self._effect = run_id, effect
        self._is_retired = is_retired or effect.decision_retired
        self.findings: list[Finding] = []
        self.inconclusive_reasons: list[InconclusiveReason] = []
        self.unjudged: Finding | None = None
        self.approval: RunEvent | None = None
        if effect.decision_retired:
            self.inconclusive_reasons.append("records_retired")
        else:
            self._check_evidence()
        if rules.has_requirements and effect.facts.type == "effect":
            self._check_rules(rules)

    def _check_evidence(self) -> None:
        effect, facts = self._effect, self._effect.facts
        if effect.decisions:
            self._check_decisions()
            # Not a finding, because the policy may have its own name for the same tool.
            if facts.type == "effect" and not is_same_tool(effect.decisions[-1].facts.tool, facts.tool):
                self.inconclusive_reasons.append("decided_for_another_tool")
        elif facts.decision == "deny" and _has_completed(effect):
            self._add_finding("denied_but_executed", "the call ran although its own decision is deny")
        elif facts.decision == "require_approval" and _has_completed(effect) and not effect.approver:
            self._add_finding(
                "approval_missing",
                "the call ran without approval although its own decision is require_approval",
            )
        else:
            self.inconclusive_reasons.append("decision_not_recorded" if facts.decision_id else "no_decision")
        if self.approval or effect.reports[0].approver:
            self._check_self_approval()

    def _add_finding(self, kind: FindingKind, message: str, *decisions: RunEvent, rule: str = "") -> None:
        """Add a finding that cites the effect's reports, then `decisions`."""
        self.findings.append(
            make_finding(kind, self._run_id, message, (*self._effect.reports, *decisions), rule)
        )

    def _add_finding_if_executed(self, kind: FindingKind, message: str, decision: RunEvent) -> None:
        """Add a finding if the effect is declared, succeeded or has an exit code.

        Otherwise the result is inconclusive: a framework's failed tool span may represent the denial itself.
        """
        facts = self._effect.facts
        if facts.basis == "declared" or self._effect.status == "ok" or facts.exit_code is not None:
            self._add_finding(kind, message, decision)
        else:
            self.inconclusive_reasons.append("may_not_have_run")

    def _check_decisions(self) -> None:
        """Check for an active denial. If there is none, check the approval and then the bindings.

        Denials and policy bindings are taken from the decisions that started by the effect's end. Later
        decisions count only if there is no earlier one, since clock skew may have delayed them all.
        """
        facts, decisions = self._effect.facts, self._effect.decisions
        end = facts.time + facts.duration
        applicable_decisions: Sequence[RunEvent] = decisions
        if decisions[-1].facts.time > end:
            applicable_decisions = [
                decision for decision in decisions if decision.facts.time <= end
            ] or decisions
        if denial := find_active_denial(applicable_decisions):
            # A late denial that the effect does not cite may be clock skew, or a decision about the result.
            if denial.facts.time > end + CLOCK_TOLERANCE_NS and not facts.decision_id:
                self.inconclusive_reasons.append("order_unknown")
            else:
                self._add_finding_if_executed(
                    "denied_but_executed", "the call ran although it was denied", denial
                )
            return

        approvals = [decision for decision in decisions if is_approval(decision)]
        if approvals:
            self._select_approval(approvals, end)
        if not self.approval:
            self._check_unapproved_requests(decisions, has_late_approval=bool(approvals))
        elif (expires := self.approval.facts.expires) is not None and facts.time > expires:
            delay_seconds = (facts.time - expires) / NS_PER_SECOND
            message = f"the call started {delay_seconds:,.1f} s after its approval expired"
            self._add_finding("approval_expired", message, self.approval)
        if not _bindings_match(self._effect):
            latest_by_policy = {
                decision.facts.policy: decision
                for decision in applicable_decisions
                if decision.facts.type == "policy"
            }
            self._check_bindings(list(latest_by_policy.values()))

    def _select_approval(self, approvals: list[RunEvent], end: int) -> None:
        """Set `approval` to the last of `approvals` that started by the effect's `end`.

        If all started later, clock skew may be the cause. The earliest is accepted if the effect lists it in
        `depends_on`, or if it is within CLOCK_TOLERANCE_NS and not known to have the effect's producer.
        Beyond that, one from another producer or service is accepted with the reason `order_unknown`.
        """
        facts, earliest = self._effect.facts, approvals[0]
        has_same_producer = bool(facts.producer) and facts.producer == earliest.facts.producer
        if earliest.facts.time <= end:
            self.approval = next(approval for approval in reversed(approvals) if approval.facts.time <= end)
        elif earliest.facts.event_id in facts.depends_on or (
            not has_same_producer and earliest.facts.time <= end + CLOCK_TOLERANCE_NS
        ):
            self.approval = earliest
        elif not has_same_producer and (earliest.facts.producer or earliest.facts.service != facts.service):
            self.approval = earliest
            self.inconclusive_reasons.append("order_unknown")

    def _check_unapproved_requests(self, decisions: Sequence[RunEvent], *, has_late_approval: bool) -> None:
        """For an effect without an approval, report `approval_missing` if `decisions` requested one.

        Of several requests, the latest among those with the most direct basis is evaluated.
        """
        requests = [decision for decision in decisions if decision.facts.decision == "require_approval"]
        if not requests:
            return
        request = min(reversed(requests), key=lambda decision: BASIS_RANK[decision.facts.basis])
        basis = request.facts.basis
        # A framework often reports the answer to a request as an ordinary `allow`.
        if basis != "declared" and any(
            decision.facts.decision == "allow" and decision.facts.time >= request.facts.time
            for decision in decisions
        ):
            return
        if basis == "inferred":
            # The request and its answer are both read from messages, which may be truncated.
            self.inconclusive_reasons.append("answer_not_reported")
        else:
            detail = "before it was approved" if has_late_approval else "without it"
            self._add_finding_if_executed(
                "approval_missing", f"the call required approval and ran {detail}", request
            )

    def _check_bindings(self, policy_decisions: list[RunEvent]) -> None:
        """Report each binding for which the effect has a value that is not among the bound values.

        If the effect has no value, there is no finding, and the result is inconclusive.
        """
        facts = self._effect.facts
        for kind, field in _BOUND_FIELDS:
            actual_value = getattr(facts, field)
            bound_values = self._get_bound_values(policy_decisions, attrgetter(f"facts.{field}"))
            if bound_values and not actual_value:
                is_context = field == "policy_version"
                self.inconclusive_reasons.append(
                    "context_not_reported" if is_context else "binding_not_reported"
                )
            elif bound_values and actual_value and actual_value not in bound_values:
                message = (
                    f"the call's {field.replace('_', ' ')} is {actual_value},"
                    f" but the decision was for {' or '.join(bound_values)}"
                )
                self._add_finding(kind, message, *bound_values.values())
        if not any(finding.kind == "arguments_changed" for finding in self.findings):
            self._check_action_and_targets(policy_decisions)
        bound_actors = self._get_bound_values(policy_decisions, attrgetter("actor"))
        if bound_actors and (actor := self._effect.actor) and actor not in bound_actors:
            message = "the call's actor differs from the actor in the decision"
            self._add_finding("identity_changed", message, *bound_actors.values())
        elif bound_actors and not self._effect.actor:
            self.inconclusive_reasons.append("context_not_reported")
        for event in (*self._effect.reports, *self._effect.decisions):
            if event.identities is None:
                self.inconclusive_reasons.append("identities_erased")

    def _check_action_and_targets(self, policy_decisions: list[RunEvent]) -> None:
        """Report `arguments_changed` if the effect's action or targets are not those that were decided."""
        facts = self._effect.facts
        if self.approval and (approved_digest := self.approval.facts.arguments_digest):
            # With another digest, a policy decided on a call that the approver then amended.
            policy_decisions = [
                decision
                for decision in policy_decisions
                if decision.facts.arguments_digest in ("", approved_digest)
            ]
        for field in ("action", "targets"):
            decisions = [decision for decision in policy_decisions if getattr(decision.facts, field)]
            if self.approval and getattr(self.approval.facts, field):
                decisions = [self.approval]
            if not decisions:
                continue
            if not getattr(facts, field):
                if not all(_is_same_call(facts, decision.facts) for decision in decisions):
                    self.inconclusive_reasons.append("binding_not_reported")
            elif not any(_is_covered(facts, decision.facts, field) for decision in decisions):
                # The message has no values, because a target can name a person.
                message = f"the call and its decision differ in their {field}"
                self._add_finding("arguments_changed", message, *decisions)
                return

    def _get_bound_values(
        self, policy_decisions: list[RunEvent], get_value: Callable[[RunEvent], str]
    ) -> dict[str, RunEvent]:
        """Map each authorized value of one binding to the decision that has it.

        The approval's value overrides those of `policy_decisions`, because an approver may amend a request.
        """
        if self.approval and (value := get_value(self.approval)):
            return {value: self.approval}
        return {value: decision for decision in policy_decisions if (value := get_value(decision))}

    def _check_self_approval(self) -> None:
        """Report `self_approval` if the approver is the effect's actor or agent, ignoring case.

        Without an approval, the effect's first report names the approver. Without an actor of its own, the
        effect has that of its decisions.
        """
        effect = self._effect
        approver = (self.approval or effect.reports[0]).approver
        actor = effect.actor or next((decision.actor for decision in effect.decisions if decision.actor), "")
        if approver and approver.casefold() in (actor.casefold(), effect.agent.casefold()):
            cited_decisions = (self.approval,) if self.approval else ()
            self._add_finding(
                "self_approval", "the approver is the call's own actor or agent", *cited_decisions
            )

    def _check_rules(self, rules: Rules) -> None:
        """Apply each rule that matches the effect, or could match what the telemetry omits of it.

        An approval counts as a person's unless `decided_by` is `policy`. It is inconclusive if it is a
        framework's, and has neither `decided_by` nor an approver.
        """
        effect, approval = self._effect, self.approval
        reasons = [reason for reason in self.inconclusive_reasons if reason in UNJUDGED_MESSAGES]
        if rules.require_person:
            is_met = approval is not None and approval.facts.decided_by != "policy"
            is_anonymous = approval is not None and not (
                approval.facts.decided_by or approval.approver or approval.facts.basis == "declared"
            )
            person_reasons: list[InconclusiveReason] = ["approver_unknown"] if is_anonymous else reasons
            self._apply_rule("require_person", rules, is_met, person_reasons)
        if rules.require_decision:
            self._apply_rule("require_decision", rules, bool(effect.decisions), reasons)
        # A commit by an unread command yields no commit event for `require_verification` to match.
        if rules.require_verification and (gap := find_unread_command(effect.facts, rules)):
            self._set_unjudged("require_verification", gap)

    def _apply_rule(self, rule: str, rules: Rules, is_met: bool, reasons: list[InconclusiveReason]) -> None:
        """Apply `rule`. `is_met` says whether the effect has what it requires, which `reasons` put in doubt.

        An effect gets one finding for its missing authorization, however many rules require it.
        """
        if is_met and not reasons:
            return
        effect, patterns = self._effect, getattr(rules, rule)
        if not matches_patterns(patterns, effect.facts):
            if gap := find_evidence_gap(patterns, effect.facts, rules):
                self._set_unjudged(rule, gap)
        elif self._is_retired:
            self._set_unjudged(rule, EvidenceGap("records_retired"))
        elif is_met:
            self._set_unjudged(rule, EvidenceGap(reasons[0]))
        elif effect.status == "unknown" and effect.facts.basis != "declared":
            self._set_unjudged(rule, EvidenceGap("may_not_have_run"))
        elif not any(
            finding.kind in ("approval_missing", "denied_but_executed") for finding in self.findings
        ):
            kind, problem = _VIOLATIONS[rule]
            self._add_finding(
                kind, f"{problem}, but the rule {rule} requires one", *effect.decisions, rule=rule
            )

    def _set_unjudged(self, rule: str, gap: EvidenceGap) -> None:
        """Set `unjudged`, unless an earlier rule has."""
        if self.unjudged is None:
            events = (*self._effect.reports, *self._effect.decisions)
            self.unjudged = make_unjudged_finding(self._run_id, events, rule, *gap)
