"""Measures a run's waiting and working time, and detects which of its calls are retries."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

from spanledger_analysis.summaries.model_calls import StoredModelCall
from spanledger_audit.evidence import Effect, Run

type Period = tuple[int, int]  # the start and the end, in nanoseconds


def compute_union_duration(periods: Iterable[Period]) -> int:
    """Return the time that at least one of `periods` covers, so that parallel work counts once."""
    total = covered_until = 0
    for start, end in sorted(periods):
        if end > covered_until:
            total += end - (start if start > covered_until else covered_until)
            covered_until = end
    return total


def find_wait_periods(run: Run) -> Iterator[Period]:
    """Yield the period from each approval request or pause to its answer, or an approval's own duration."""
    request_times: dict[str, int] = {}  # by decision id and by call id
    for event in run.events:
        facts = event.facts
        keys = filter(None, (facts.decision_id, facts.call_id))
        if facts.decision == "require_approval" or facts.disposition in ("paused", "interrupted"):
            for key in keys:
                request_times.setdefault(key, event.end)
        elif facts.type == "approval" or facts.decided_by == "person":
            starts = [request_times.pop(key) for key in keys if key in request_times]
            if facts.decided_by != "policy":
                # A decision derived from a tool's report has the duration of the tool, not of the wait.
                has_own_duration = facts.basis == "declared" or (
                    facts.source == "span" and facts.basis == "mapped"
                )
                yield min([facts.time, *starts]), event.end if has_own_duration else facts.time
        elif (
            facts.type == "effect"
            and request_times
            and (starts := [request_times.pop(key) for key in keys if key in request_times])
        ):
            yield min(facts.time, *starts), facts.time  # resumed without a recorded answer


def detect_tool_retries(effects: Iterable[Effect]) -> Iterator[bool]:
    """For each of `effects`, yield whether the previous call of its tool and action had already failed."""
    failure_times: dict[tuple[str, str], int | None] = {}
    for effect in effects:
        facts = effect.facts
        failure_time = failure_times.get((facts.tool, facts.action))
        yield failure_time is not None and failure_time <= facts.time
        failure_times[facts.tool, facts.action] = (
            facts.time + facts.duration if effect.status == "error" else None
        )


def find_calls_after(failure_times: Iterable[int], calls: Sequence[StoredModelCall]) -> set[int]:
    """Return the index of the first of `calls` to start after each of `failure_times`."""
    starts = [call.time for call in calls]
    return {bisect_right(starts, time) for time in failure_times} - {len(calls)}
