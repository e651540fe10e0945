"""Effects, runs and findings as rows for the commands, the console and the API."""

from typing import Annotated

from msgspec import Meta, Struct, structs

from spanledger_audit.events import ACTIVITY_TYPE, Identities
from spanledger_audit.evidence import (
    CheckReport,
    Edge,
    Effect,
    Finding,
    Rules,
    Run,
    RunEvent,
    check_run,
    iter_edges,
)
from spanledger_audit.evidence.joining.decisions import is_approval
from spanledger_semconv.attributes import VERIFIER_NAME
from spanledger_server.results.audit import format_rfc3339

MAX_VERIFICATIONS_PER_EFFECT = 10  # an effect's row has only the latest ones


class StepRow(Struct):
    """One event of a run."""

    origin: Annotated[str, Meta(description="Origin (name) of the log that has the entry.")]
    index: Annotated[int, Meta(description="Index of the entry in the audit log.")]
    event_id: str
    type: str
    time: str
    duration: Annotated[int, Meta(description="In nanoseconds.")]
    basis: str
    trace_id: str
    span_id: str
    name: str
    status: str | None
    tool: str
    agent: str
    decision: str
    decided_by: str
    standing: bool  # an approval for more than one call
    approver: str
    policy: str
    policy_version: str
    resource_version: str
    state_after: str
    delegate: str
    outcome: str


class EffectRow(Struct):
    run_id: str
    tool: str
    status: str
    type: Annotated[str, Meta(description="`effect`, or in `run.show` also `commit`.")]
    time: str
    duration: Annotated[int, Meta(description="In nanoseconds.")]
    origin: Annotated[str, Meta(description="Origin (name) of the log that has the entry.")]
    index: Annotated[int, Meta(description="Index of the entry in the audit log.")]
    event_id: str
    records: Annotated[list[int], Meta(description="Log indexes of all events that report it.")]
    trace_id: str
    span_id: str
    call_id: str
    action: str
    targets: tuple[str, ...]
    exit_code: int | None
    error_type: str
    service: str
    agent: str
    actor: str
    subject: Annotated[str, Meta(description="The subject of the token that sent it.")]
    claimed: Annotated[dict[str, str], Meta(description="Identities that the telemetry asserts.")]
    decision: str
    approver: str
    policy_version: str
    decisions: list[StepRow]
    decision_retired: Annotated[bool, Meta(description="Its decision was in another run and is retired.")]
    resource_version: str
    state_before: str
    state_after: str
    verifications: list[StepRow]


class DelegationRow(Struct):
    agent: str
    delegate: str
    origin: Annotated[str, Meta(description="Origin (name) of the log that has the entry.")]
    index: Annotated[int, Meta(description="Log index of the delegating call, or of the delegate's span.")]


class RunRow(Struct):
    run_id: str
    start: str
    duration: Annotated[int, Meta(description="In nanoseconds.")]
    service: str
    agent: str
    task_family: str
    state: str
    status: str
    outcome: str
    events: int
    effects: int
    failed_effects: int
    denials: int
    delegations: int
    commits: int
    retired: Annotated[int, Meta(description="Number of its records that were retired.")]


class FindingRow(Struct):
    kind: str
    run_id: str
    time: str
    tool: str
    message: str
    rule: str
    origin: Annotated[str, Meta(description="Origin (name) of the log that has the entry.")]
    records: Annotated[list[int], Meta(description="Log indexes of the evidence.")]
    event_ids: tuple[str, ...]
    reason: Annotated[str, Meta(description="For the kind `unjudged`, why the effect cannot be judged.")] = ""


class RunDetail(Struct):
    run: RunRow
    traces: list[str]
    effects: Annotated[list[EffectRow], Meta(description="Effects and commits.")]
    steps: list[StepRow]
    decisions: Annotated[list[int], Meta(description="Log indexes of the decisions, without duplicates.")]
    edges: Annotated[
        list[Edge], Meta(description="Each is `[source, target, kind]`, with indexes into `steps`.")
    ]
    delegations: Annotated[
        list[DelegationRow], Meta(description="Those that were reported, and those that nested agents show.")
    ]
    children: Annotated[tuple[str, ...], Meta(description="Ids of the runs that it delegated to.")]
    findings: Annotated[
        list[FindingRow], Meta(description="From this run alone, without verifying its records.")
    ]


class CheckResult(Struct):
    findings: Annotated[list[FindingRow], Meta(description="Findings, followed by the `unjudged` effects.")]
    runs: int
    effects: int
    unjudged: Annotated[dict[str, int], Meta(description="Number of inconclusive effects, by reason.")]
    unknown_runs: Annotated[int, Meta(description="Number of runs with retired records.")]
    rules_digest: str
    rules_logged: Annotated[bool, Meta(description="The rules are the last ones recorded in the log.")]
    missing_logs: Annotated[
        list[str], Meta(description="Logs that are referenced, but that no collector has.")
    ] = []


def build_step_row(event: RunEvent) -> StepRow:
    facts = event.facts
    return StepRow(
        origin=event.origin,
        index=event.index,
        event_id=facts.event_id,
        type=facts.type,
        time=format_rfc3339(facts.time),
        duration=facts.duration,
        basis=facts.basis,
        trace_id=facts.trace_id,
        span_id=facts.span_id,
        name=str(facts.attributes.get(VERIFIER_NAME) or facts.name),
        status=facts.disposition if facts.disposition not in ("", "tentative") else facts.status,
        tool=facts.tool,
        agent=facts.agent,
        decision=_get_decision(event),
        decided_by=facts.decided_by,
        standing=facts.standing,
        approver=event.approver,
        policy=facts.policy,
        policy_version=facts.policy_version,
        resource_version=facts.resource_version,
        state_after=facts.state_after,
        delegate=facts.delegate,
        outcome=facts.outcome,
    )


def build_effect_row(run: Run, effect: Effect) -> EffectRow:
    facts, first_report, decision = effect.facts, effect.reports[0], effect.decision
    identities = first_report.identities or Identities()
    return EffectRow(
        run_id=run.id,
        tool=facts.tool,
        status=effect.status,
        type=facts.type,
        time=format_rfc3339(facts.time),
        duration=facts.duration,
        origin=first_report.origin,
        index=first_report.index,
        event_id=first_report.facts.event_id,
        records=[report.index for report in effect.reports],
        trace_id=facts.trace_id,
        span_id=facts.span_id,
        call_id=facts.call_id,
        action=facts.action,
        targets=facts.targets,
        exit_code=facts.exit_code,
        error_type=facts.error_type,
        service=facts.service,
        agent=effect.agent,
        actor=effect.actor,
        subject=identities.subject,
        claimed=effect.claimed,
        decision=_get_decision(decision) if decision else "",
        approver=effect.approver,
        policy_version=effect.policy_version,
        decisions=[build_step_row(event) for event in effect.decisions],
        decision_retired=effect.decision_retired,
        resource_version=facts.resource_version,
        state_before=facts.state_before,
        state_after=facts.state_after,
        verifications=[
            build_step_row(event) for event in effect.verifications[-MAX_VERIFICATIONS_PER_EFFECT:]
        ],
    )


def build_run_row(run: Run, now: int) -> RunRow:
    return RunRow(
        run_id=run.id,
        start=format_rfc3339(run.start),
        duration=run.end - run.start,
        service=run.get_label("service"),
        agent=run.get_label("agent"),
        task_family=run.get_label("task_family"),
        state="retired" if run.retired and not run.ending else run.get_state(now),
        status=run.status,
        outcome=run.outcome,
        events=len(run.events),
        effects=len(run.effects),
        failed_effects=sum(effect.status == "error" for effect in run.effects),
        denials=sum(decision.facts.decision == "deny" for decision in run.decisions),
        delegations=len(run.delegations),
        commits=len(run.commits),
        retired=run.retired,
    )


def build_run_detail(run: Run, rules: Rules, now: int) -> RunDetail:
    step_run = structs.replace(
        run, events=tuple(event for event in run.events if event.facts.type != ACTIVITY_TYPE)
    )
    return RunDetail(
        run=build_run_row(run, now),
        traces=run.trace_ids,
        effects=[build_effect_row(run, effect) for effect in (*run.effects, *run.commits)],
        steps=[build_step_row(event) for event in step_run.events],
        decisions=[decision.index for decision in run.decisions],
        edges=list(iter_edges(step_run)),
        delegations=[
            DelegationRow(
                delegation.agent, delegation.delegate, delegation.event.origin, delegation.event.index
            )
            for delegation in run.delegations
        ],
        children=run.children,
        findings=[_build_finding_row(finding) for finding in check_run(run, rules)],
    )


def index_delegations(detail: RunDetail) -> dict[tuple[str, int], DelegationRow]:
    """Return the delegations of `detail`, keyed by the origin and index of their steps."""
    return {(delegation.origin, delegation.index): delegation for delegation in detail.delegations}


def build_check_result(report: CheckReport, rules: Rules, rules_logged: bool) -> CheckResult:
    return CheckResult(
        findings=[_build_finding_row(finding) for finding in (*report.findings, *report.unjudged_effects)],
        runs=report.runs,
        effects=report.effects,
        unjudged={str(reason): count for reason, count in report.unjudged.most_common()},
        unknown_runs=report.unknown_runs,
        rules_digest=rules.compute_digest(),
        rules_logged=rules_logged,
    )


def _build_finding_row(finding: Finding) -> FindingRow:
    return FindingRow(
        kind=finding.kind,
        run_id=finding.run_id,
        time=format_rfc3339(finding.time),
        tool=finding.tool,
        message=finding.message,
        rule=finding.rule,
        origin=finding.records[0].origin,
        records=[record.position for record in finding.records],
        event_ids=finding.event_ids,
        reason=finding.reason or "",
    )


def _get_decision(event: RunEvent) -> str:
    """Return the decision as `audit check` reads it: a declared approval need not state its outcome."""
    return "allow" if is_approval(event) else event.facts.decision
