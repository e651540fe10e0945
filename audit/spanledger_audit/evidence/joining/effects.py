"""Builds a run's effects and commits from their reports, and attaches verifications to them.

Some frameworks report a tool call even if it only paused for approval or was denied; `events.Disposition`
lists the cases. A call that certainly did not run is dropped. One that may have run has the status `unknown`.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from spanledger_audit.events import DECISION_TYPES, Disposition, Facts, Status
from spanledger_audit.evidence.joining.calls import CallReports, group_reports, is_same_tool
from spanledger_audit.evidence.joining.decisions import (
    DecisionLookup,
    attach_decisions,
    find_active_denial,
    is_approval,
)
from spanledger_audit.evidence.joining.emitters.codex import runs_before_escalation
from spanledger_audit.evidence.model import Effect, RunEvent

_NON_BLOCKING_DECISIONS = ("allow", "")  # an unreadable value may have allowed the call
_PAUSE_DISPOSITIONS = ("paused", "interrupted")
# When the reports of one call disagree, the earliest value in these tuples applies.
_STATUS_PRECEDENCE: tuple[Status, ...] = ("error", "unknown", "ok")
_DISPOSITION_PRECEDENCE: tuple[Disposition, ...] = ("denied", "interrupted", "paused", "", "tentative")

_MIN_HASH_LENGTH = 7  # Git's default abbreviation
_FULL_HASH_LENGTHS = (40, 64)  # SHA-1 and SHA-256
_HEX_DIGITS = frozenset("0123456789abcdef")


def build_executions(
    reports: list[RunEvent], decisions: list[RunEvent], look_up_decisions: DecisionLookup
) -> list[Effect]:
    """Return an Effect, with its decisions, for each call in `reports` that ran or may have run."""
    effects = [_merge_reports(call) for call in group_reports(reports)]
    if not [report for report in reports if report.facts.disposition]:  # the common case: every call ran
        attach_decisions(effects, decisions, look_up_decisions)
        return effects
    effects, resumed_effects = _remove_pauses(effects)
    attach_decisions(effects, decisions, look_up_decisions)
    # After an interruption, a denial is reported like a success. Only an approval shows that the tool ran.
    for effect in resumed_effects:
        if effect.status == "ok" and (
            find_active_denial(effect.decisions) or not any(map(is_approval, effect.decisions))
        ):
            effect.status = "unknown"
    return _remove_denied_calls(effects)


def add_unreported_calls(
    effects: list[Effect], decisions: list[RunEvent], events: list[RunEvent]
) -> list[Effect]:
    """Return `effects` and an `unknown` effect for each call that may be allowed and is not in `events`.

    The agent may have been killed during the call, so the allowing decision is the effect's only report. Only
    mapped decisions count: an inferred one recurs in the message history of later runs, and a declared one
    may be cited by an effect in another run.
    """
    decisions_by_call: defaultdict[str, list[RunEvent]] = defaultdict(list)
    for decision in decisions:
        if decision.facts.basis == "mapped" and decision.facts.call_id:
            decisions_by_call[decision.facts.call_id].append(decision)
    if not decisions_by_call:
        return effects
    reports = [event.facts for event in events if event.facts.type not in DECISION_TYPES]
    reported_ids = {facts.call_id for facts in reports}
    reported_ids.update(decision.facts.call_id for effect in effects for decision in effect.decisions)
    # A report without a call id may be that of any call of its tool.
    unidentified_tools = {effect.facts.tool for effect in effects if not effect.facts.call_id}
    unreported_calls = []
    for call_id, call_decisions in decisions_by_call.items():
        allowing = next(
            (d for d in call_decisions if d.facts.decision in _NON_BLOCKING_DECISIONS and d.facts.tool), None
        )
        if (
            allowing is None
            or call_id in reported_ids
            or any(is_same_tool(tool, allowing.facts.tool) for tool in unidentified_tools)
        ):
            continue
        is_stopped = (
            find_active_denial(call_decisions)
            or call_decisions[-1].facts.decision not in _NON_BLOCKING_DECISIONS
        )
        if not is_stopped or runs_before_escalation(allowing.facts):
            facts = structs.replace(
                allowing.facts,
                type="effect",
                status="unknown",
                duration=call_decisions[-1].end - allowing.facts.time,
                decision="",
                decided_by="",
                standing=False,
            )
            unreported_calls.append(Effect(facts, "unknown", (allowing,), decisions=tuple(call_decisions)))
    if not unreported_calls:
        return effects
    return sorted(effects + unreported_calls, key=lambda effect: effect.facts.time)


def build_commits(
    reports: list[RunEvent], decisions: list[RunEvent], look_up_decisions: DecisionLookup
) -> list[Effect]:
    """Return an Effect for each distinct commit in `reports`.

    Only declared commits get decisions. For a commit derived from a tool call, they are on the call's effect.
    """
    commits, visited_keys = [], set()
    for commit in map(_merge_reports, group_reports(reports)):
        facts = commit.facts
        key = facts.call_id, facts.resource_version
        # A commit derived from a model's message history recurs whenever that history is resent.
        if facts.basis == "declared" or not facts.call_id or key not in visited_keys:
            commits.append(commit)
        visited_keys.add(key)
    declared_commits = [commit for commit in commits if commit.facts.basis == "declared"]
    if any(
        commit.facts.decision_id or commit.facts.call_id or commit.facts.tool for commit in declared_commits
    ):
        attach_decisions(declared_commits, decisions, look_up_decisions)
    return commits


def _merge_reports(call: CallReports) -> Effect:
    """Merge the reports of one `call` into an Effect whose time span covers them all.

    The status comes from the reports without a disposition, if any of them has one. Status and disposition
    follow their precedence, and each other field has the first non-empty value.
    """
    first_facts = call[0].facts
    if len(call) == 1:
        return Effect(first_facts, first_facts.status or "unknown", (call[0],))
    all_facts = [report.facts for report in call]
    execution_facts = [facts for facts in all_facts if not facts.disposition]
    statuses = {facts.status for facts in execution_facts} - {None} or {facts.status for facts in all_facts}
    status: Status = next((value for value in _STATUS_PRECEDENCE if value in statuses), "unknown")

    dispositions = {facts.disposition for facts in all_facts}
    disposition = next((value for value in _DISPOSITION_PRECEDENCE if value in dispositions), "tentative")
    if disposition and any(facts.status == "ok" or facts.basis == "declared" for facts in execution_facts):
        disposition, status = "", "unknown"  # the reports disagree on whether the tool ran

    fields = structs.asdict(first_facts)
    for facts in all_facts[1:]:
        fields |= {
            name: value for name, value in structs.asdict(facts).items() if fields[name] in (None, "", (), {})
        }
    start = min(facts.time for facts in all_facts)
    fields |= {"time": start, "duration": max(report.end for report in call) - start}
    fields |= {"status": status, "disposition": disposition}
    return Effect(Facts(**fields), status, tuple(call))


def _remove_pauses(effects: list[Effect]) -> tuple[list[Effect], list[Effect]]:
    """Return the `effects` that are not pauses, and separately those that resume an `interrupted` call.

    A pause is a `paused` or `interrupted` call, or a `tentative` one that the next call resumes. The next
    call is the next with the same call id or, among calls without an id, with the same tool.
    """
    pause_ids: set[int] = set()  # object ids
    resumed_effects = []
    previous_by_key: dict[tuple[str, str], Effect] = {}
    for effect in effects:
        facts = effect.facts
        key = (facts.call_id, "") if facts.call_id else ("", facts.tool)
        previous = previous_by_key.pop(key, None)
        if facts.disposition in _PAUSE_DISPOSITIONS:
            pause_ids.add(id(effect))
        if previous and previous.facts.disposition == "interrupted":
            resumed_effects.append(effect)
        elif previous and _is_resumption(facts, previous):
            pause_ids.add(id(previous))
            if facts.disposition == "tentative" and effect.status == "error":
                effect.status = "unknown"  # the error is either the tool's failure or the denial
            continue  # a call pauses only once, so a later call does not resume this one
        previous_by_key[key] = effect
    return [effect for effect in effects if id(effect) not in pause_ids], resumed_effects


def _is_resumption(facts: Facts, previous: Effect) -> bool:
    """Return whether `previous` may be a pause, and `facts` repeats its call in another trace."""
    previous_facts = previous.facts
    may_be_pause = previous_facts.disposition == "paused" or (
        previous_facts.disposition == "tentative" and previous.status != "error"
    )
    return (
        may_be_pause
        and bool(facts.call_id)
        and facts.tool == previous_facts.tool
        and facts.trace_id != previous_facts.trace_id
    )


def _remove_denied_calls(effects: list[Effect]) -> list[Effect]:
    """Return `effects` without the `denied` calls, and the `tentative` ones that their framework denied.

    A framework enforces its own denials. A `tentative` report does not show whether it enforced a declared
    denial, so such a call is kept, and its status is set to `unknown`.
    """
    remaining_effects = []
    for effect in effects:
        disposition = effect.facts.disposition
        if disposition == "tentative" and (denial := find_active_denial(effect.decisions)):
            if denial.facts.basis == "declared":
                effect.status = "unknown"
                remaining_effects.append(effect)
        elif disposition != "denied":
            remaining_effects.append(effect)
    return remaining_effects


def attach_verifications(effects: Sequence[Effect], verifications: list[RunEvent]) -> None:
    """Give each of `effects` the `verifications` that name a version it produced, whenever they ran.

    An effect produces its `state_after` and `output_refs`. A commit with a `resource_version` produces only
    that. Effects with the same versions share one tuple, which the checks rely on to evaluate it once.
    """
    verifications_by_key: defaultdict[str, list[RunEvent]] = defaultdict(list)
    for verification in verifications:
        for key in {_get_version_key(version) for version in get_checked_versions(verification.facts)}:
            verifications_by_key[key].append(verification)
    matches_by_versions: dict[tuple[str, ...], tuple[RunEvent, ...]] = {}
    for effect in effects:
        facts = effect.facts
        versions = (facts.state_after, *facts.output_refs)
        if facts.type == "commit" and facts.resource_version:
            versions = (facts.resource_version,)
        if (
            len(versions) == 1
            and versions[0] not in verifications_by_key
            and versions[0][:_MIN_HASH_LENGTH] not in verifications_by_key
        ):
            continue  # the common case: nothing can match
        if versions not in matches_by_versions:
            matches = {
                id(verification): verification
                for version in filter(None, versions)
                for verification in verifications_by_key.get(_get_version_key(version), ())
                if any(
                    _is_same_version(version, checked_version)
                    for checked_version in get_checked_versions(verification.facts)
                )
            }
            matches_by_versions[versions] = tuple(matches.values())
        effect.verifications = matches_by_versions[versions]


def get_checked_versions(verification: Facts) -> tuple[str, ...]:
    """Return the versions that `verification` covers: its `resource_version`, else its `input_refs`."""
    return (verification.resource_version,) if verification.resource_version else verification.input_refs


def _is_hash(version: str) -> bool:
    return len(version) >= _MIN_HASH_LENGTH and _HEX_DIGITS.issuperset(version)


def _get_version_key(version: str) -> str:
    """Return an index key that is the same for a Git hash and its abbreviations."""
    # Zero-padded counters resemble hashes, and would all have the same prefix.
    return version[:_MIN_HASH_LENGTH] if _is_hash(version) and not version.startswith("0000") else version


def _is_same_version(left: str, right: str) -> bool:
    """Return whether `left` and `right` are equal, or are a full Git hash and its abbreviation."""
    shorter, longer = sorted((left, right), key=len)
    return left == right or (
        len(longer) in _FULL_HASH_LENGTHS
        and _is_hash(shorter)
        and _is_hash(longer)
        and longer.startswith(shorter)
    )
