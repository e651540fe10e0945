"""Tests the counts of `compute_completeness`."""

import pytest

from spanledger_audit.evidence import compute_completeness, join
from spanledger_audit.evidence.model import IDLE_TIMEOUT_NS
from spanledger_audit.model.leaves import NS_PER_SECOND
from tests.support.evidence import (
    make_effect,
    make_event,
    make_retired,
)


def test_completeness_counts_crashed_run_as_timed_out():
    def make_run_records(run_id, *times):
        return [
            make_event(event_type, time, run_id=run_id, trace_id=run_id)
            for event_type, time in zip(("run.start", "run.end"), times, strict=False)
        ]

    start, end = 10_000, 10_000 + 2 * IDLE_TIMEOUT_NS // NS_PER_SECOND
    records = [
        *make_run_records("before", 0, 1),
        *make_run_records("across", start - 1, start + 1),
        *make_run_records("crashed", start),
        *make_run_records("busy", end - 1, end + 1),
        *make_run_records("after", end),
    ]
    result = compute_completeness(join(records), start * NS_PER_SECOND, end * NS_PER_SECOND)
    assert (result.open_at_start, result.started) == (1, 2)
    assert (result.running, result.timed_out, result.terminated, result.completeness) == (1, 1, 1, 1.0)


@pytest.mark.parametrize(
    ("records", "counter_name", "complete", "replayable"),
    [
        ([make_effect(input_refs=("sha256:" + "a" * 64, "s3://bucket/key"))], None, 1, 1),
        ([make_effect()], None, 1, 0),
        ([make_retired(make_effect())], "with_retired_records", 1, 0),
        ([make_effect(event_id="x"), make_effect(event_id="x")], "duplicates", 1, 0),
        ([make_effect(output_refs=("sha256:abc",))], "unreadable_references", 0, 0),
        ([make_effect(decision_id="lost")], "orphans", 0, 0),
        ([make_effect(depends_on=("lost",))], "missing_dependencies", 0, 0),
        (
            [make_effect(depends_on=("x",)), make_event("delegation", event_id="x", trace_id="other")],
            None,
            1,
            0,
        ),
        ([make_effect(event_id="x", depends_on=("x",))], "dependency_cycles", 0, 0),
        ([make_effect(sequence=1), make_effect(sequence=3)], "sequence_gaps", 0, 0),
    ],
)
def test_completeness_counts_each_defect(records, counter_name, complete, replayable):
    result = compute_completeness(join([*records, make_event("run.end", 99)]), 0, 100 * NS_PER_SECOND)
    assert (result.terminated, result.complete, result.replayable) == (1, complete, replayable)
    assert counter_name is None or getattr(result, counter_name) == 1


def test_vault_content_makes_run_replayable():
    runs = join([make_effect(), make_event("run.end", 99)])
    assert compute_completeness(runs, 0, 100 * NS_PER_SECOND, vault_lookup=set).replayable == 1
