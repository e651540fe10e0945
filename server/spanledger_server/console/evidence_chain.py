"""Orders a run's decisions, approvals, effects, verifications and commits for the run page."""

from collections import defaultdict
from datetime import datetime

from msgspec import Struct

from spanledger_server.console.formatting import convert_to_datetime
from spanledger_server.results.evidence import (
    DelegationRow,
    EffectRow,
    FindingRow,
    RunDetail,
    StepRow,
    index_delegations,
)


class EvidenceItem(Struct):
    """One audit event in the chain, with its effect and the findings that refer to it."""

    step: StepRow
    offset_seconds: float  # from the start of the run
    effect: EffectRow | None  # merged from all the records of one tool call or commit
    findings: list[FindingRow]
    delegation: DelegationRow | None


def build_evidence_chain(detail: RunDetail) -> list[EvidenceItem]:
    """Return the steps of `detail` in time order. Several records of one effect become one item."""
    effects_by_index = {effect.index: effect for effect in detail.effects}
    effect_index_by_record = {index: effect.index for effect in detail.effects for index in effect.records}
    findings_by_index: defaultdict[int, list[FindingRow]] = defaultdict(list)
    for finding in detail.findings:
        record_index = finding.records[0]
        findings_by_index[effect_index_by_record.get(record_index, record_index)].append(finding)
    delegations = index_delegations(detail)
    run_start = convert_to_datetime(detail.run.start)
    items = [
        EvidenceItem(
            step,
            _compute_offset_seconds(run_start, step),
            effects_by_index.get(step.index),
            findings_by_index[step.index],
            delegations.get((step.origin, step.index)),
        )
        for step in detail.steps
        if effect_index_by_record.get(step.index, step.index) == step.index
    ]
    return sorted(items, key=lambda item: item.offset_seconds)


def _compute_offset_seconds(run_start: datetime, step: StepRow) -> float:
    offset_seconds = (convert_to_datetime(step.time) - run_start).total_seconds()
    # An agent span is recorded as `run.end`, but its timestamp is the start of the span.
    return offset_seconds + (step.duration / 1e9 if step.type == "run.end" else 0)
