"""Runs every check on joined runs, and collects the findings in a report."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct, field

from spanledger_audit.evidence.checks.authorization import AuthorizationCheck, is_trivially_allowed
from spanledger_audit.evidence.checks.findings import (
    Finding,
    InconclusiveReason,
    make_finding,
    make_unjudged_finding,
)
from spanledger_audit.evidence.checks.rules import Rules, matches_patterns
from spanledger_audit.evidence.checks.sequences import SequenceTracker
from spanledger_audit.evidence.checks.unlinked_decisions import (
    check_unlinked_denials,
    find_denials_without_context,
    list_unlinked_denials,
)
from spanledger_audit.evidence.joining.effects import get_checked_versions
from spanledger_audit.evidence.model import Citation, Effect, Run, RunEvent

NO_RULES = Rules()
MAX_CITED_VERIFICATIONS = 10  # in one `unverified_commit` finding


class CheckReport(Struct):
    """The findings and counts for the checked runs."""

    findings: list[Finding] = []  # in time order
    runs: int = 0
    effects: int = 0  # includes declared commits
    # The number of effects with inconclusive evidence and no authorization finding, by reason.
    unjudged: Counter[InconclusiveReason] = field(default_factory=Counter)
    unknown_runs: int = 0  # runs that were not checked because they have retired records
    # The inconclusive effects and commits that a rule could apply to, in time order. Each is `unjudged`.
    unjudged_effects: list[Finding] = []


class _ApprovalUse(Struct, order=True, gc=False):
    """An effect that ran under a single-use approval. Uses sort by time."""

    time: int
    event_id: str
    citation: Citation
    run_id: str
    call_id: str
    tool: str
    failed: bool


class _ApprovalKey(Struct, frozen=True, gc=False):
    """Identifies a single-use approval."""

    event_id: str
    time: int
    citation: Citation
    used_by_type: str  # `effect` or `commit`: one approval may cover both a call and the commit that it made


type _UsesByApproval = dict[_ApprovalKey, list[_ApprovalUse]]
type RunFilter = Callable[[Run], bool] | None  # None selects every run


class RunChecker:
    """Checks runs incrementally, in any order, with the result of `check`.

    Runs can be divided among several checkers: merging them gives the same report as one checker would.
    """

    def __init__(self, rules: Rules, run_filter: RunFilter) -> None:
        self._rules, self._run_filter = rules, run_filter
        self._report, self._sequence_tracker = CheckReport(), SequenceTracker()
        self._uses_by_approval: _UsesByApproval = {}
        self._excluded_run_ids: set[str] = set()

    def add_run(self, run: Run) -> None:
        self._sequence_tracker.add_run(run)
        if self._run_filter is None or self._run_filter(run):
            _check_run_into(run, self._rules, self._report, self._uses_by_approval)
        else:
            # The report is discarded. Only the run's uses of approvals are needed.
            self._excluded_run_ids.add(run.id)
            _check_run_into(run, NO_RULES, CheckReport(), self._uses_by_approval)

    def merge_results(self, other: RunChecker) -> None:
        """Add the state of `other`, which must have checked different runs."""
        report, other_report = self._report, other._report
        report.findings += other_report.findings
        report.unjudged_effects += other_report.unjudged_effects
        report.runs += other_report.runs
        report.effects += other_report.effects
        report.unjudged += other_report.unjudged
        report.unknown_runs += other_report.unknown_runs
        self._sequence_tracker.merge_ranges(other._sequence_tracker)
        for approval, uses in other._uses_by_approval.items():
            self._uses_by_approval.setdefault(approval, []).extend(uses)
        self._excluded_run_ids |= other._excluded_run_ids

    def build_report(self) -> CheckReport:
        """Add the findings that can involve several runs, and return the report. Call it once, at the end."""
        report = self._report
        cross_run_findings = (
            *self._sequence_tracker.find_gaps(),
            *_find_reused_approvals(self._uses_by_approval),
        )
        report.findings += [
            finding for finding in cross_run_findings if finding.run_id not in self._excluded_run_ids
        ]
        report.findings.sort(key=_get_sort_key)
        report.unjudged_effects.sort(key=_get_sort_key)
        return report


def check(runs: Iterable[Run], rules: Rules = NO_RULES, run_filter: RunFilter = None) -> CheckReport:
    """Check `runs` for contradictions and for violations of `rules`.

    The report covers only the runs that `run_filter` accepts. The others are still evidence: they can fill a
    sequence gap, or contain the first use of an approval.
    """
    checker = RunChecker(rules, run_filter)
    for run in runs:
        checker.add_run(run)
    return checker.build_report()


def check_run(run: Run, rules: Rules = NO_RULES) -> list[Finding]:
    """Return the findings that `run` alone shows in time order, followed by its `unjudged` effects.

    That excludes sequence gaps, which another run may fill, and approvals reused across runs.
    """
    report = CheckReport()
    uses_by_approval: _UsesByApproval = {}
    _check_run_into(run, rules, report, uses_by_approval)
    findings = sorted([*report.findings, *_find_reused_approvals(uses_by_approval)], key=_get_sort_key)
    return findings + sorted(report.unjudged_effects, key=_get_sort_key)


def _get_sort_key(finding: Finding) -> tuple[int, str, str, tuple[str, ...]]:
    return finding.time, finding.run_id, finding.kind, finding.event_ids


def _check_run_into(run: Run, rules: Rules, report: CheckReport, uses_by_approval: _UsesByApproval) -> None:
    """Add the findings and counts of `run` to `report`, and its uses of approvals to `uses_by_approval`.

    A run with retired records has no findings, because any of them may have been the missing evidence.
    """
    effects = [*run.effects, *(commit for commit in run.commits if commit.facts.basis == "declared")]
    report.runs += 1
    report.effects += len(effects)
    if run.retired:
        report.unknown_runs += 1
        report.unjudged.update(["records_retired"] * len(effects))
        report.unjudged_effects += _find_unjudged_in_retired_run(run, rules)
        return
    has_effect_rules = rules.has_requirements
    denials = list_unlinked_denials(run)
    report.unjudged_effects += find_denials_without_context(run.id, denials)
    for effect in effects:
        if not (has_effect_rules or denials) and is_trivially_allowed(effect):
            continue
        authorization = AuthorizationCheck(run.id, effect, rules)
        facts, reasons = effect.facts, authorization.inconclusive_reasons
        reason = reasons[-1] if reasons else None
        # In a run with verifications, a commit needs no decision: its version is checked against them.
        if facts.type == "commit" and reason == "no_decision" and run.verifications:
            reason = None if facts.resource_version or facts.state_after else "version_unknown"
        if authorization.findings:
            report.findings += authorization.findings
        elif unjudged := authorization.unjudged or check_unlinked_denials(run.id, effect, denials):
            _add_unjudged(report, unjudged)
        elif reason:
            report.unjudged[reason] += 1
        approval = authorization.approval
        if approval and approval.facts.basis == "declared" and not approval.facts.standing:
            _record_approval_use(uses_by_approval, approval, effect, run.id)
    if run.commits:
        for finding in _find_unverified_commits(run, rules):
            (report.unjudged_effects if finding.reason else report.findings).append(finding)
    for events in run.conflicts:
        message = f"{len(events)} different events have the id {events[0].facts.event_id}"
        report.findings.append(make_finding("conflicting_duplicate", run.id, message, events))


def _add_unjudged(report: CheckReport, finding: Finding) -> None:
    report.unjudged_effects.append(finding)
    if finding.reason:
        report.unjudged[finding.reason] += 1


def _find_unjudged_in_retired_run(run: Run, rules: Rules) -> Iterator[Finding]:
    """Yield `unjudged` for each effect and commit whose remaining evidence does not satisfy `rules`."""
    if not rules.has_requirements:
        return
    for effect in run.effects:
        if unjudged := AuthorizationCheck(run.id, effect, rules, is_retired=True).unjudged:
            yield unjudged
    for commit in run.commits:
        is_verified = any(event.facts.status == "ok" for event in commit.verifications)
        if not (is_verified or commit.status == "error") and matches_patterns(
            rules.require_verification, commit.facts
        ):
            yield make_unjudged_finding(run.id, commit.reports, "require_verification", "records_retired")


def _record_approval_use(
    uses_by_approval: _UsesByApproval, approval: RunEvent, effect: Effect, run_id: str
) -> None:
    facts = effect.facts
    if facts.basis != "declared" and effect.status == "unknown":
        return  # it may be the pause for this approval, not an execution
    key = _ApprovalKey(approval.facts.event_id, approval.facts.time, approval.citation, facts.type)
    citation, failed = effect.reports[0].citation, effect.status == "error"
    uses_by_approval.setdefault(key, []).append(
        _ApprovalUse(facts.time, facts.event_id, citation, run_id, facts.call_id, facts.tool, failed)
    )


def _find_reused_approvals(uses_by_approval: _UsesByApproval) -> Iterator[Finding]:
    """Yield `approval_reused` for each use of an approval after its first, which is the authorized use.

    A later use becomes the authorized one instead if it retries that use after a failure, with the same run
    and call id, or if it has the same event id.
    """
    for approval, uses in uses_by_approval.items():
        if len(uses) < 2:
            continue
        authorized_use, *later_uses = sorted(uses)
        for use in later_uses:
            is_retry = (
                authorized_use.failed
                and use.call_id
                and (use.run_id, use.call_id) == (authorized_use.run_id, authorized_use.call_id)
            )
            if is_retry or (use.event_id and use.event_id == authorized_use.event_id):
                authorized_use = use
            else:
                message = "the approval is not a standing approval, and another call had already used it"
                records = use.citation, approval.citation, authorized_use.citation
                event_ids = use.event_id, approval.event_id, authorized_use.event_id
                yield Finding("approval_reused", use.run_id, message, use.time, records, event_ids, use.tool)


def _find_unverified_commits(run: Run, rules: Rules) -> Iterator[Finding]:
    """Yield `unverified_commit` for the commits that did not fail and have no passing verification.

    Such a commit is a contradiction if the run has relevant verifications, and the commit is declared with a
    version, or has verifications of its own, or no relevant verification passed. Otherwise it is reported
    only if `require_verification` matches it, and it has a version or no relevant verification passed.
    A matching commit without a version is `unjudged` if some verification passed.
    """
    # A framework's score for an answer names no version, so it is irrelevant to commits.
    relevant_verifications = [
        event
        for event in run.verifications
        if event.facts.basis == "declared" or get_checked_versions(event.facts)
    ]
    any_passed = any(event.facts.status == "ok" for event in relevant_verifications)
    # Commits of one version share a tuple of verifications, so each tuple is scanned only once.
    groups_by_id = {id(commit.verifications): commit.verifications for commit in run.commits}
    passing_group_ids = {
        group_id
        for group_id, group in groups_by_id.items()
        if any(event.facts.status == "ok" for event in group)
    }
    for commit in run.commits:
        facts = commit.facts
        if commit.status == "error" or id(commit.verifications) in passing_group_ids:
            continue
        version = facts.resource_version or facts.state_after
        # A hash read from Git's output did not exist before the commit, so no earlier test could name it.
        is_comparable = facts.basis == "declared" and bool(version)
        if relevant_verifications and (is_comparable or commit.verifications or not any_passed):
            rule = ""
        elif not matches_patterns(rules.require_verification, facts):
            continue
        elif version or not any_passed:
            rule = "require_verification"
        else:
            yield make_unjudged_finding(run.id, commit.reports, "require_verification", "version_unknown")
            continue
        cited_verifications = (commit.verifications or relevant_verifications)[-MAX_CITED_VERIFICATIONS:]
        message = f"no passing verification of {version or 'the committed version'} is recorded"
        yield make_finding(
            "unverified_commit", run.id, message, (*commit.reports, *cited_verifications), rule
        )
