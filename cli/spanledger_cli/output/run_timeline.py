"""The text of `run show`: a run's steps in order, with each effect's evidence below it."""

from collections.abc import Iterator

from spanledger_audit.events import DECISION_TYPES
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_cli.output.terminal import format_count, truncate_to_seconds
from spanledger_server.results.evidence import DelegationRow, EffectRow, RunDetail, StepRow, index_delegations

_DECISION_LABELS = {"allow": "allowed", "deny": "denied", "require_approval": "approval required"}
_VERIFICATION_LABELS = {"ok": "passed", "error": "failed"}
_SECONDS_PER_UNIT = {"days": 86400, "h": 3600, "min": 60}
_EVIDENCE_INDENT = " " * 11
_MAX_DEPTH = 8


def format_run_timeline(detail: RunDetail) -> Iterator[str]:
    """Yield the lines for `detail`: a header, the timeline, the child runs and the findings."""
    run = detail.run
    yield f"Run {run.run_id}"
    outcome = f"outcome {run.outcome}" if run.outcome != "unknown" or run.status != "ok" else "without error"
    yield "  " + _join_with_commas(
        *dict.fromkeys((run.service, run.agent)), run.task_family, run.state.replace("_", " "), outcome
    )
    yield "  " + _join_with_commas(
        truncate_to_seconds(run.start),
        format_duration(run.duration),
        format_count(run.effects, "effect"),
        format_count(len(detail.traces), "trace"),
    )
    if run.retired:
        yield f"  {format_count(run.retired, 'record')} retired: the timeline may be incomplete"
    yield ""
    yield from _format_steps(detail)
    if detail.children:
        yield from ("", f"Delegated to: {', '.join(detail.children)}")
    if detail.findings:
        yield from ("", "Findings")
        for finding in detail.findings:
            subject = _join_with_spaces(finding.kind, finding.tool and f"({finding.tool})")
            yield f"  {subject}: {finding.message}  {_format_indexes(finding.records)}"


def _format_steps(detail: RunDetail) -> Iterator[str]:
    """Yield the timeline's lines. Steps show only the time of day, so each new date gets its own line."""
    previous_date = detail.run.start.partition("T")[0]
    for time, headline, *evidence in _build_entries(detail):
        date, _, time_of_day = time.partition("T")
        if date != previous_date:
            yield f"  {date}"
            previous_date = date
        yield f"  {time_of_day.partition('.')[0]} {headline}"
        yield from (_EVIDENCE_INDENT + line for line in evidence)


def _build_entries(detail: RunDetail) -> Iterator[tuple[str, ...]]:
    """Yield (time, headline, *evidence lines) for each step that is not shown as an effect's evidence."""
    effects = {effect.index: effect for effect in detail.effects}
    hidden_indexes = {
        index
        for effect in detail.effects
        for index in (*effect.records, *(step.index for step in effect.decisions))
    }
    hidden_indexes |= {step.index for step in detail.steps if step.type in DECISION_TYPES} - set(
        detail.decisions
    )
    parent_positions = {
        edge.target: edge.source
        for edge in detail.edges
        if edge.kind == "contains" and detail.steps[edge.source].type != "run.start"
    }
    delegations = index_delegations(detail)
    depths: dict[int, int] = {}
    run_end_entries = []
    for position, step in enumerate(detail.steps):
        depths[position] = 0
        if (parent_position := parent_positions.get(position)) is not None:
            parent_step = detail.steps[parent_position]
            depths[position] = depths.get(parent_position, 0) + (
                parent_step.index in effects or parent_step.type == "delegation"
            )
        indent = "  " * min(depths[position], _MAX_DEPTH)
        if delegation := delegations.get((step.origin, step.index)):
            yield step.time, f"{indent}{_format_delegation(delegation)}  {_format_indexes([step.index])}"
            if step.type == "delegation":  # any other step is the delegate's span, which has its own line
                continue
        if effect := effects.get(step.index):
            evidence = (f"{indent}  {label:<9}{text}" for label, text in _list_evidence(effect) if text)
            yield (
                step.time,
                f"{indent}{_format_headline(effect)}  {_format_indexes(effect.records)}",
                *evidence,
            )
        elif step.type == "run.end" and parent_position is None and step.basis == "declared":
            run_end_entries.append((step.time, f"{_format_step(step)}  {_format_indexes([step.index])}"))
        elif step.index not in hidden_indexes:
            yield step.time, f"{indent}{_format_step(step)}  {_format_indexes([step.index])}"
    yield from run_end_entries


def _format_headline(effect: EffectRow) -> str:
    status = _join_with_commas(
        effect.status, effect.error_type, f"exit {effect.exit_code}" if effect.exit_code else ""
    )
    subject = (
        _join_with_spaces("commit", effect.resource_version)
        if effect.type == "commit"
        else effect.tool or "effect"
    )
    duration = format_duration(effect.duration) if effect.duration else ""
    return f"{_join_with_spaces(subject, format_action(effect))} ({_join_with_commas(status, duration)})"


def _list_evidence(effect: EffectRow) -> Iterator[tuple[str, str]]:
    """Yield (label, text) for the identities, decisions, state change and verifications of `effect`."""
    if effect.type == "effect":
        sender = effect.subject and f"sent by {effect.subject}"
        yield (
            "by",
            _join_with_commas(*dict.fromkeys((effect.actor, effect.agent, *effect.claimed.values())), sender),
        )
    for decision in effect.decisions:
        yield decision.type, f"{_format_decision_step(decision)}  {_format_indexes([decision.index])}"
    if effect.decision_retired:
        yield "decision", "one made in another run was retired"
    if effect.state_before or effect.state_after:
        yield "state", f"{effect.state_before or '?'} -> {effect.state_after or '?'}"
    for verification in effect.verifications:
        yield "check", f"{_format_verification(verification)}  {_format_indexes([verification.index])}"


def _format_step(step: StepRow) -> str:
    if step.type in DECISION_TYPES:
        return _join_with_spaces(step.type, step.tool and f"for {step.tool}:", _format_decision_step(step))
    if step.type == "verification":
        return _join_with_spaces(
            "check", _format_verification(step), step.resource_version and f"on {step.resource_version}"
        )
    if step.type == "delegation":
        return _format_delegation(step)
    if step.type == "effect":
        return f"{step.tool} did not run" + (
            f" ({step.status})" if step.status in ("paused", "interrupted", "denied") else ""
        )
    if step.type == "run.end" and step.basis != "declared":
        details = _join_with_commas(step.status or "", format_duration(step.duration))
        return f"{_join_with_spaces('agent', step.agent)} ({details})"
    return _join_with_spaces(
        step.type.replace(".", " "), step.outcome, step.state_after or step.resource_version
    )


def _format_delegation(row: DelegationRow | StepRow) -> str:
    return _join_with_spaces(row.agent, "delegated", row.delegate and f"to {row.delegate}")


def _format_decision_step(step: StepRow) -> str:
    decider = step.approver or ("a person" if step.decided_by == "person" else step.policy)
    version = step.policy_version and f"(policy {step.policy_version})"
    return _join_with_spaces(
        _DECISION_LABELS.get(step.decision, "no verdict reported"),
        decider and f"by {decider}",
        "(standing)" if step.standing else "",
        version,
    )


def _format_verification(step: StepRow) -> str:
    return _join_with_spaces(
        step.policy or step.name, _VERIFICATION_LABELS.get(step.status or "", "gave no result")
    )


def format_decision(effect: EffectRow) -> str:
    is_standing = effect.decision == "allow" and any(decision.standing for decision in effect.decisions)
    return _join_with_spaces(
        effect.decision, effect.approver and f"by {effect.approver}", "(standing)" if is_standing else ""
    )


def format_action(effect: EffectRow) -> str:
    return _join_with_spaces(effect.action, *effect.targets)


def format_duration(nanoseconds: int) -> str:
    seconds = nanoseconds / NS_PER_SECOND
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.1f} s"


def _format_indexes(indexes: list[int]) -> str:
    return f"[{', '.join(map(str, indexes))}]"


def _join_with_spaces(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _join_with_commas(*parts: str) -> str:
    return ", ".join(filter(None, parts))
