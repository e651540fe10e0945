"""Tests how `join` turns records into runs, effects and commits."""

import random

import msgspec
import pytest

from spanledger_audit.evidence import check, compute_completeness, iter_edges, join, join_log
from spanledger_audit.evidence.scan import stream
from tests.support.evidence import (
    make_approval,
    make_effect,
    make_event,
    make_mapped_effect,
    make_policy_decision,
    make_retired,
)

CALL_ID = {"call_id": "c1"}


def get_effect_statuses(*records):
    return [effect.status for run in join(records) for effect in run.effects]


def make_root_span(start=0, **fields):
    return make_event(
        "run.end", start, **{"basis": "mapped", "duration_seconds": 100, "status": "ok"} | fields
    )


def count_events_by_run(*records):
    return {run.id: len(run.events) for run in join(records)}


def test_join_groups_by_run_id_then_session_then_trace():
    assert count_events_by_run(
        make_effect(trace_id="a", run_id="run"),
        make_effect(trace_id="a", session_id="ignored"),
        make_effect(trace_id="b"),
        make_root_span(trace_id="b", session_id="session"),
        make_effect(trace_id="", session_id="session"),
        make_effect(trace_id="c"),
    ) == {"run": 2, "session": 3, "c": 1}


def test_join_splits_trace_with_two_runs_by_ancestry():
    parent, child = join(
        [
            make_root_span(run_id="parent", span_id="p"),
            make_event("delegation", 1, span_id="d", parent_span_id="p"),
            make_root_span(2, run_id="child", span_id="c", parent_span_id="d"),
            make_mapped_effect(parent_span_id="c"),
        ]
    )
    assert (parent.children, len(parent.delegations), len(parent.effects), len(child.effects)) == (
        ("child",),
        1,
        0,
        1,
    )


def test_agent_called_as_tool_is_delegation_and_does_not_fail_run():
    [run] = join(
        [
            make_root_span(session_id="outer", span_id="r", agent="lead"),
            make_mapped_effect(span_id="t", parent_span_id="r"),
            make_root_span(
                10,
                duration_seconds=1,
                session_id="inner",
                parent_span_id="t",
                agent="subagent",
                status="error",
            ),
        ]
    )
    assert (run.id, run.status) == ("outer", "ok")
    assert [(delegation.agent, delegation.delegate) for delegation in run.delegations] == [
        ("lead", "subagent")
    ]


@pytest.mark.parametrize(
    ("records", "outcome", "has_ended"),
    [
        ([make_root_span()], "unknown", True),
        ([make_root_span(status="error", parent_span_id="http")], "failure", True),
        ([make_root_span(status="error"), make_event("run.end", 5, outcome="escalated")], "escalated", True),
        ([make_root_span(), make_mapped_effect(500)], "unknown", False),
    ],
)
def test_join_derives_outcome_and_ending(records, outcome, has_ended):
    [run] = join([*records, *([] if has_ended else [make_root_span(-200)])])
    assert (run.outcome, run.ending is not None) == (outcome, has_ended)


def test_join_merges_reports_of_one_call():
    nested_spans = [
        make_mapped_effect(span_id="a", tool="fs_rm"),
        make_mapped_effect(span_id="b", parent_span_id="a"),
        make_mapped_effect(parent_span_id="b", status="error"),
    ]
    assert get_effect_statuses(*nested_spans) == ["error"]
    [run] = join(
        [make_mapped_effect(**CALL_ID), make_mapped_effect(source="log", action="git push", **CALL_ID)]
    )
    assert [(effect.facts.action, len(effect.reports)) for effect in run.effects] == [("git push", 2)]
    assert get_effect_statuses(
        make_mapped_effect(parent_span_id="batch", **CALL_ID),
        make_mapped_effect(source="log", span_id="batch"),
    ) == ["ok"]


def test_join_keeps_separate_executions():
    assert get_effect_statuses(make_mapped_effect(**CALL_ID), make_mapped_effect(20, **CALL_ID)) == [
        "ok",
        "ok",
    ]
    assert get_effect_statuses(
        make_mapped_effect(span_id="a"), make_mapped_effect(parent_span_id="a", tool="ls")
    ) == [
        "ok",
        "ok",
    ]
    assert (
        len(
            get_effect_statuses(
                make_mapped_effect(span_id="a"),
                make_mapped_effect(parent_span_id="a"),
                make_mapped_effect(12, parent_span_id="a"),
            )
        )
        == 2
    )


def test_join_drops_pauses_and_denied_calls():
    assert get_effect_statuses(
        make_mapped_effect(disposition="paused", **CALL_ID), make_mapped_effect(20, **CALL_ID)
    ) == ["ok"]
    assert get_effect_statuses(
        make_mapped_effect(disposition="interrupted", **CALL_ID), make_mapped_effect(20, **CALL_ID)
    ) == ["unknown"]
    assert get_effect_statuses(
        make_mapped_effect(disposition="interrupted", **CALL_ID),
        make_approval(15, **CALL_ID),
        make_mapped_effect(20, **CALL_ID),
    ) == ["ok"]
    assert (
        get_effect_statuses(
            make_mapped_effect(disposition="tentative", **CALL_ID),
            make_policy_decision("deny", basis="mapped", **CALL_ID),
        )
        == []
    )
    assert get_effect_statuses(
        make_mapped_effect(disposition="tentative", **CALL_ID), make_policy_decision("deny", **CALL_ID)
    ) == ["unknown"]
    assert get_effect_statuses(
        make_mapped_effect(disposition="denied", **CALL_ID), make_effect(source="log", **CALL_ID)
    ) == ["unknown"]


def test_verification_covers_only_its_version():
    [run] = join(
        [
            make_effect(state_after="v1"),
            make_effect(20, state_after="v2"),
            make_event("verification", 30, resource_version="v2"),
        ]
    )
    assert [len(effect.verifications) for effect in run.effects] == [0, 1]
    assert list(iter_edges(run)) == [(2, 1, "verifies")]


def test_join_deduplicates_commit_repeated_by_retried_request():
    inferred_fields = {"basis": "inferred", "source": "log", "call_id": "c", "status": "ok"}
    [run] = join(
        [
            make_event("commit", start, resource_version=version, **inferred_fields)
            for start, version in enumerate(("a", "a", "b"))
        ]
    )
    assert [commit.facts.resource_version for commit in run.commits] == ["a", "b"]


def test_join_counts_retired_records_by_run():
    runs = join(
        [
            make_effect(),
            make_retired(make_effect()),
            make_retired(make_effect(trace_id="t", run_id="r")),
            make_retired(make_effect(trace_id="t")),
        ]
    )
    assert {run.id: run.retired for run in runs} == {"trace": 1, "retired:72": 2}


def generate_records(rng):
    def choose_value(*values):
        return rng.choice(values)

    for _ in range(40):
        record = make_event(
            choose_value(
                "effect", "effect", "policy", "approval", "commit", "verification", "run.end", "delegation"
            ),
            rng.randrange(5),
            duration_seconds=rng.randrange(3),
            basis=choose_value("declared", "mapped"),
            source=choose_value("span", "span", "log"),
            trace_id=choose_value("t1", "t2", "t3", "t4", ""),
            run_id=choose_value("", "", "", "", "", "", "r1", "r2"),
            session_id=choose_value("", "", "", "x", "y"),
            span_id=f"s{rng.randrange(30)}",
            parent_span_id=choose_value("", f"s{rng.randrange(30)}"),
            event_id=f"e{rng.randrange(200)}",
            tool=choose_value("rm", "ls"),
            call_id=choose_value("", "c1", "c2"),
            decision_id=choose_value("", "d1", "d2"),
            status=choose_value("ok", "error"),
            decision=choose_value("allow", "deny", "require_approval"),
            sequence=choose_value(None, rng.randrange(9)),
            disposition=choose_value("", "", "", "paused", "interrupted", "denied", "tentative"),
        )
        yield make_retired(record) if rng.random() < 0.01 else record


@pytest.mark.parametrize("seed", range(60))
def test_join_ignores_order_and_copies(seed, monkeypatch):
    monkeypatch.setattr(stream, "CHUNK_RECORDS", 7)
    rng = random.Random(seed)
    records = list(generate_records(rng))
    copies = [
        msgspec.structs.replace(record, origin="other")
        for record in records
        if record.facts and rng.random() < 0.5
    ]
    shuffled_records = rng.sample(records + copies, len(records + copies))

    def normalize_runs(runs):
        return {run.id: msgspec.structs.replace(run, duplicates=0) for run in runs}

    assert (
        normalize_runs(join(shuffled_records))
        == normalize_runs(join_log(shuffled_records))
        == normalize_runs(join(records))
    )
    assert check(join_log(shuffled_records)).findings == check(join(records)).findings


def test_join_terminates_on_long_run_with_cycles_and_shared_ids():
    record_count = 5_000
    records = [make_approval(index, decision_id="d", standing=True) for index in range(record_count)]
    records += [
        make_effect(
            record_count + index,
            event_id=f"x{index}",
            depends_on=(f"x{(index + 1) % record_count}",),
            span_id=f"x{index}",
            parent_span_id=f"x{(index + 1) % record_count}",
            decision_id="d",
            **CALL_ID,
        )
        for index in range(record_count)
    ]
    [run] = join(records)
    assert sum(len(effect.decisions) for effect in run.effects) < 3 * record_count
    assert compute_completeness([run], 0, 10**15).dependency_cycles == 1
