"""Measures how complete the evidence is for the runs in a time window, by the collector's clock."""

import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec import Struct

from spanledger_audit.evidence.checks.checker import NO_RULES, check
from spanledger_audit.evidence.checks.findings import FindingKind
from spanledger_audit.evidence.checks.rules import Rules
from spanledger_audit.evidence.graph import has_cycle, iter_dependency_edges
from spanledger_audit.evidence.joining.membership import UNASSIGNED_PREFIX
from spanledger_audit.evidence.model import IDLE_TIMEOUT_NS, Citation, Run

# These findings mean that a required event is missing or ambiguous. The other kinds are complete evidence
# of a violation.
_INCOMPLETE_FINDING_KINDS: tuple[FindingKind, ...] = (
    "approval_missing",
    "decision_missing",
    "unverified_commit",
    "sequence_gap",
    "conflicting_duplicate",
)
_HEX_DIGIT_COUNTS = {"sha1": 40, "sha256": 64, "sha384": 96, "sha512": 128}
# A URI, a path or a full Git hash.
_LOCATOR_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:\S+|[.~]*/.+|[0-9a-f]{40}|[0-9a-f]{64}")

# Returns those of the given entries whose content is still in the vault.
type VaultLookup = Callable[[Iterable[Citation]], Collection[Citation]]


class Completeness(Struct):
    """The counts for one window. The field names are the JSON keys that docs/checks.md defines."""

    # Run counts, which reconcile: open_at_start + started = running + timed_out + terminated.
    open_at_start: int = 0
    started: int = 0
    running: int = 0
    timed_out: int = 0
    terminated: int = 0
    # Among the terminated runs
    complete: int = 0  # retired records do not make a run incomplete
    completeness: float | None = None  # complete / terminated
    replayable: int = 0
    with_retired_records: int = 0
    # Runs with retired records and no ending, which may have been retired too. The reconciliation omits them.
    retired: int = 0
    # Among all runs in the window
    orphans: int = 0  # events with no run, and effects that cite a decision that is not recorded
    duplicates: int = 0
    conflicting_duplicates: int = 0
    unreadable_references: int = 0
    missing_dependencies: int = 0
    dependency_cycles: int = 0  # the number of runs with a cycle
    sequence_gaps: int = 0


def compute_completeness(
    runs: Iterable[Run],
    start: int,
    end: int,
    rules: Rules = NO_RULES,
    vault_lookup: VaultLookup = lambda _: (),
) -> Completeness:
    """Count the `runs` that were open at any time from `start` until `end`.

    A terminated run is complete unless it has an orphaned effect, an unreadable reference, a missing
    dependency, a dependency cycle, or a finding of _INCOMPLETE_FINDING_KINDS.

    Pass all runs, since one outside the window may contain a dependency or fill a sequence gap. `end` must
    not be in the future, because a run that was idle for IDLE_TIMEOUT_NS before `end` counts as timed out.
    """
    counter = _WindowCounter(start, end)
    findings = check(counter.count_runs(runs), rules).findings
    report = counter.report
    incomplete_run_ids = {finding.run_id for finding in findings if finding.kind in _INCOMPLETE_FINDING_KINDS}
    report.sequence_gaps = sum(
        finding.kind == "sequence_gap" and finding.run_id in counter.run_ids for finding in findings
    )

    # A dependency may be in another run, such as the one that delegated.
    missing_hashes = {id_hash for _, id_hash in counter.external_dependencies}.difference(
        counter.event_id_hashes
    )
    for run_id, id_hash in counter.external_dependencies:
        if id_hash in missing_hashes:
            report.missing_dependencies += 1
            incomplete_run_ids.add(run_id)

    complete_runs = {
        run_id: entries
        for run_id, entries in counter.candidate_runs.items()
        if run_id not in incomplete_run_ids
    }
    entries_in_vault = vault_lookup(entry for entries in complete_runs.values() for entry in entries or ())
    report.complete = len(complete_runs)
    report.replayable = sum(
        entries is not None and all(entry in entries_in_vault for entry in entries)
        for entries in complete_runs.values()
    )
    report.completeness = report.complete / report.terminated if report.terminated else None
    return report


class _WindowCounter:
    """Accumulates the counts that each run determines alone, and the inputs for those that span runs."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._end = start, end
        self.report = Completeness()
        self.run_ids: set[str] = set()  # of the runs in the window
        self.event_id_hashes = array("q")  # of all runs; hashed to save memory
        # A run id and the hash of an event id that the run depends on, but does not contain.
        self.external_dependencies: list[tuple[str, int]] = []
        # The terminated runs without internal defects, each with the vault entries that its replay needs.
        # None means that records were retired, so that it cannot be replayed.
        self.candidate_runs: dict[str, tuple[Citation, ...] | None] = {}

    def count_runs(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Count each of `runs` and yield it, so that one pass serves both this counter and `check`."""
        for run in runs:
            self.event_id_hashes.extend([hash(event.facts.event_id) for event in run.events])
            close_time = run.ending.received if run.ending else run.last_received + IDLE_TIMEOUT_NS
            if run.first_received < self._end and close_time >= self._start:
                self.run_ids.add(run.id)
                self._count_run(run, is_closed=close_time < self._end)
            yield run

    def _count_run(self, run: Run, *, is_closed: bool) -> None:
        report = self.report
        defect_count = self._count_defects(run)
        if run.id.startswith(UNASSIGNED_PREFIX):
            report.orphans += len(run.events)
            return
        if run.retired and not run.ending:
            report.retired += 1
            return
        report.open_at_start += run.first_received < self._start
        report.started += run.first_received >= self._start
        if not is_closed:
            report.running += 1
        elif not run.ending:
            report.timed_out += 1
        else:
            report.terminated += 1
            has_retired = bool(run.retired) or any(
                effect.decision_retired for effect in (*run.effects, *run.commits)
            )
            report.with_retired_records += has_retired
            if not defect_count:
                self.candidate_runs[run.id] = None if has_retired else _get_replay_entries(run)

    def _count_defects(self, run: Run) -> int:
        """Add the defects within `run` to the report, and return the number that make it incomplete.

        With retired records, orphans and dependencies are not counted: what is absent may have been retired.
        """
        report = self.report
        unreadable_count = sum(
            not _is_readable_reference(reference)
            for event in run.events
            for reference in (*event.facts.input_refs, *event.facts.output_refs)
        )
        dependency_ids = {event_id for event in run.events for event_id in event.facts.depends_on}
        is_cyclic = bool(dependency_ids) and has_cycle(iter_dependency_edges(run))
        orphan_count = 0
        if not run.retired:
            citing_effects = (effect for effect in (*run.effects, *run.commits) if effect.facts.decision_id)
            orphan_count = sum(not (effect.decisions or effect.decision_retired) for effect in citing_effects)
            if dependency_ids:
                external_ids = dependency_ids.difference(event.facts.event_id for event in run.events)
                self.external_dependencies += [(run.id, hash(event_id)) for event_id in external_ids]
        report.orphans += orphan_count
        report.duplicates += run.duplicates
        report.conflicting_duplicates += len(run.conflicts)
        report.unreadable_references += unreadable_count
        report.dependency_cycles += is_cyclic
        return unreadable_count + is_cyclic + orphan_count


def _is_readable_reference(reference: str) -> bool:
    """Return whether `reference` is a well-formed content hash or locator. Its target is never fetched."""
    scheme, _, digits = reference.partition(":")
    if scheme in _HEX_DIGIT_COUNTS:
        return bool(re.fullmatch(f"(//)?[0-9a-fA-F]{{{_HEX_DIGIT_COUNTS[scheme]}}}", digits))
    return bool(_LOCATOR_PATTERN.fullmatch(reference))


def _get_replay_entries(run: Run) -> tuple[Citation, ...]:
    """Return the entries whose vault content a replay of `run` needs: its effects without `input_refs`."""
    return tuple(effect.reports[0].citation for effect in run.effects if not effect.facts.input_refs)
