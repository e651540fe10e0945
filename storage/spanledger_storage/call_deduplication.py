"""Whether two reports describe one model call, and which of them counts.

Two instrumentations report one call as a parent span and its child. write/nested_calls.py stores the result
of this rule in the column `Standing`, which the views read. The eval harness applies it in memory.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from enum import IntEnum
from typing import Protocol

_INHERITED_FIELDS = ("run", "actor", "agent", "model")


class Standing(IntEnum):
    """The column `model_call_reports.Standing`. A row replaces those of the same call with a lower value."""

    REPORTED = 0
    MERGED = 1  # completed from its parent or its run
    DUPLICATE = 2  # repeats another call, and does not count


class CallReport(Protocol):
    """What deduplication reads of one report of a model call."""

    trace_id: str
    record_id: str
    parent_span_id: str
    run: str
    actor: str
    agent: str
    model: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    failed: bool


def select_counted_calls[Report: CallReport](reports: Sequence[Report]) -> list[Report]:
    """Return one tenant's `reports` without duplicates, each completed from the report that it replaces."""
    revisions = find_revisions(reports)
    latest = (revisions.get(index) or (report, Standing.REPORTED) for index, report in enumerate(reports))
    return [report for report, standing in latest if standing is not Standing.DUPLICATE]


def find_revisions[Report: CallReport](reports: Sequence[Report]) -> dict[int, tuple[Report, Standing]]:
    """Return the new content and standing of each of one tenant's `reports` that changes, by its index.

    Each pair is judged without regard to other reports, and the highest standing wins. The result is
    therefore the same however the pairs are split among calls of this function.
    """
    revisions: dict[int, tuple[Report, Standing]] = {}
    for parent_index, child_index in _find_nested_pairs(reports):
        parent, child = reports[parent_index], reports[child_index]
        if _has_tokens(child) or not _has_tokens(parent):
            # The child counts, since a parent may cover several attempts.
            revisions[parent_index] = parent, Standing.DUPLICATE
            revisions.setdefault(child_index, (_merge_reports(parent, child), Standing.MERGED))
        elif parent.failed or not child.failed:
            # Only the parent has usage, so it counts. A failed attempt under a success counts beside it.
            revisions[child_index] = child, Standing.DUPLICATE
    return revisions


def _find_nested_pairs(reports: Sequence[CallReport]) -> Iterator[tuple[int, int]]:
    """Yield the indexes of each parent and child. Of several copies of a parent, the last is used."""
    indexes = {(report.trace_id, report.record_id): index for index, report in enumerate(reports)}
    for child_index, child in enumerate(reports):
        if child.parent_span_id not in ("", child.record_id):
            parent_index = indexes.get((child.trace_id, child.parent_span_id))
            if parent_index is not None:
                yield parent_index, child_index


def _has_tokens(report: CallReport) -> bool:
    return report.input_tokens + report.output_tokens > 0


def _merge_reports[Report: CallReport](parent: Report, child: Report) -> Report:
    """Return a copy of `child` with what only `parent` reported. A cost applies only to the same tokens."""
    merged = copy(child)
    for field in _INHERITED_FIELDS:
        if not getattr(child, field):
            setattr(merged, field, getattr(parent, field))
    has_same_tokens = (child.input_tokens, child.output_tokens) == (parent.input_tokens, parent.output_tokens)
    if child.cost_usd is None and has_same_tokens:
        merged.cost_usd = parent.cost_usd
    return merged
