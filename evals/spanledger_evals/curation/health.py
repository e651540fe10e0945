"""The report of `eval health`: incident coverage, false alarms, flaky cases and proposed retirements."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from spanledger_analysis.attribution.sampling import Incident
from spanledger_analysis.statistics import compute_percentile
from spanledger_evals.curation.ledger import CurationState
from spanledger_evals.curation.state import NEXT_STAGE, CaseSet, format_versioned_name
from spanledger_evals.results.recorded import RecordedResult

SATURATION_RESULT_COUNT = 5  # consecutive results in which every trial passed
EXPOSURE_USE_COUNT = 20  # uses after which a case should be retired
MAX_LISTED_ITEMS = 20


class Proposal(Struct):
    """A suggested change to a set. It takes effect only if an approver makes it."""

    set: str
    case_id: str
    action: Literal["move to regression", "retire"]
    reason: str


class FlakyCase(Struct):
    suite: str
    case_id: str
    mixed: int  # results in which the case both passed and failed
    repeated: int  # results in which the case had several trials


class HealthReport(Struct, kw_only=True):
    incidents: int  # clusters of failures or findings in production
    caught: int  # incidents with a reproducing case that is in a set
    incident_runs: int
    caught_runs: int
    missed: list[Incident]
    results: int
    alarms: int  # FAIL verdicts
    false_alarms: int
    result_seconds_p50: float | None
    result_seconds_p95: float | None
    approval_seconds_p50: float | None  # from collection to approval
    waiting: int  # candidates that are neither approved nor rejected
    flaky: list[FlakyCase]
    unstable_verifiers: list[dict[str, Any]]  # rows of the `verifiers` report
    sets: dict[str, int]  # counts by purpose; an exposed set counts as `validation`
    proposals: list[Proposal]


def generate_proposals(state: CurationState, results: Sequence[RecordedResult]) -> Iterator[Proposal]:
    """Yield a proposal for each saturated or overused case of a capability or validation set.

    Development and regression sets are skipped, since their cases are meant to be seen and to pass.
    """
    for case_set in state.sets.values():
        if case_set.purpose not in ("capability", "validation"):
            continue
        streaks = _count_pass_streaks(case_set, results) if case_set.purpose == "capability" else Counter()
        use_counts_by_version = Counter(use.version for use in case_set.uses)
        for case_id, member in case_set.active_members.items():
            use_count = sum(
                count for version, count in use_counts_by_version.items() if member.is_in_version(version)
            )
            if streaks[case_id] >= SATURATION_RESULT_COUNT:
                reason = f"it passed every trial of its last {streaks[case_id]} results"
                yield Proposal(case_set.name, case_id, "move to regression", reason)
            elif use_count >= EXPOSURE_USE_COUNT:
                yield Proposal(case_set.name, case_id, "retire", f"it has been handed out {use_count} times")


def _count_pass_streaks(case_set: CaseSet, results: Sequence[RecordedResult]) -> Counter[str]:
    """Count, for each active case of `case_set`, its latest consecutive results without a failed trial."""
    versions_by_suite = {
        format_versioned_name(case_set.name, use.version): use.version for use in case_set.uses
    }
    active_members, streaks = case_set.active_members, Counter[str]()
    for result in results:
        for case in result.cases if result.suite in versions_by_suite else ():
            if case.case_id in active_members and active_members[case.case_id].is_in_version(
                versions_by_suite[result.suite]
            ):
                streaks[case.case_id] = streaks[case.case_id] + 1 if case.passes == case.trials else 0
    return streaks


def _find_flaky_cases(results: Sequence[RecordedResult]) -> list[FlakyCase]:
    """Return the cases that both passed and failed within one result, where the agent is the same."""
    mixed_flags_by_case: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)
    for result in results:
        for case in result.cases:
            if case.trials > 1:
                mixed_flags_by_case[result.suite.partition("@")[0], case.case_id].append(
                    0 < case.passes < case.trials
                )
    flaky_cases = (
        FlakyCase(*key, sum(mixed_flags), len(mixed_flags))
        for key, mixed_flags in mixed_flags_by_case.items()
        if any(mixed_flags)
    )
    return sorted(flaky_cases, key=lambda case: (-case.mixed / case.repeated, -case.mixed))


def build_health_report(
    state: CurationState,
    results_by_index: Mapping[int, RecordedResult],
    incidents: Sequence[Incident],
    verifiers: Sequence[dict[str, Any]],
) -> HealthReport:
    """Build the report. `results_by_index` maps log indexes to results, in log order."""
    results, candidates = list(results_by_index.values()), state.candidates.values()
    active_case_ids = {case_id for case_set in state.sets.values() for case_id in case_set.active_members}
    covered_clusters = {
        candidate.origin.cluster for candidate in candidates if candidate.id in active_case_ids
    }
    caught = [incident for incident in incidents if incident.cluster in covered_clusters]
    durations = [result.duration_ms / 1000 for result in results]
    approval_seconds = [
        (candidate.history[-1].time - candidate.history[0].time) / 1e9
        for candidate in candidates
        if candidate.stage == "approved"
    ]
    return HealthReport(
        incidents=len(incidents),
        caught=len(caught),
        incident_runs=sum(incident.runs for incident in incidents),
        caught_runs=sum(incident.runs for incident in caught),
        missed=[incident for incident in incidents if incident.cluster not in covered_clusters][
            :MAX_LISTED_ITEMS
        ],
        results=len(results),
        alarms=sum(result.verdict == "FAIL" for result in results),
        false_alarms=len(state.false_alarms & results_by_index.keys()),
        result_seconds_p50=compute_percentile(durations, 50) if durations else None,
        result_seconds_p95=compute_percentile(durations, 95) if durations else None,
        approval_seconds_p50=compute_percentile(approval_seconds, 50) if approval_seconds else None,
        waiting=sum(candidate.stage in NEXT_STAGE for candidate in candidates),
        flaky=_find_flaky_cases(results)[:MAX_LISTED_ITEMS],
        unstable_verifiers=[row for row in verifiers if row["flips"]][:MAX_LISTED_ITEMS],
        sets=dict(Counter(case_set.purpose for case_set in state.sets.values())),
        proposals=list(generate_proposals(state, results)),
    )
