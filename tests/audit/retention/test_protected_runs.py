"""A hold or an extended period keeps everything that `run show` reports, and the verifier checks that."""

import random
from contextlib import suppress

import pytest

from spanledger_audit.evidence import Rules, check_run
from spanledger_audit.evidence.lookup import load_run
from spanledger_audit.model.controls import (
    SECONDS_PER_DAY,
    LegalHold,
    RetentionPolicy,
    Retirement,
    encode_control,
)
from spanledger_audit.model.leaves import ALL_PARTS
from spanledger_audit.store import schema
from spanledger_audit.verify import verify_path
from spanledger_common.errors import InvalidInputError, NotFoundError
from spanledger_server.results.evidence import build_run_detail
from tests.support.ledger import ADMIN, ADMIN_KWARGS, START_NS

RUN = "protected-run"
# Events that connect other entries to RUN.
RUN_EVENTS = [
    {"run_id": RUN, "trace_id": "t1", "decision_id": "cited", "status": "ok"},
    {"run_id": RUN, "type": "policy", "decision": "require_approval", "decision_id": "requested"},
    {"run_id": RUN, "trace_id": "t1", "type": "delegation", "delegate_run": "child"},
    {"session_id": "subagent", "trace_id": "t1"},
    {"session_id": "subagent", "trace_id": "t2"},
    {"run_id": "child", "trace_id": "t3", "type": "delegation", "delegate_run": "grandchild"},
]
DEPENDENT_EVENTS = {
    "cited decision": {"run_id": "approvals", "type": "policy", "decision": "allow", "decision_id": "cited"},
    "answer": {"trace_id": "approval-trace", "type": "approval", "decision_id": "requested"},
    "delegated run": {"trace_id": "t3"},
    "second delegation": {"session_id": "grandchild"},
    "trace of a session": {"trace_id": "t2"},
}


def protect_run(ledger, protection):
    if protection == "hold":
        ledger.log.add_hold(run=RUN, **ADMIN_KWARGS)
    else:
        ledger.log.extend_retention(RUN, "finding", by=ADMIN)


def show_run(ledger, run_id):
    """Return the details of `run_id` and of its descendants, as `run show` does."""
    details, pending_ids = {}, [run_id]
    while pending_ids:
        if (run_id := pending_ids.pop()) not in details:
            with suppress(NotFoundError, InvalidInputError):  # no run has this name, or several do
                run = load_run(ledger.reader, run_id)
                details[run_id] = build_run_detail(run, Rules(), START_NS)
                pending_ids += run.children
    return details


def commit_control(ledger, control):
    """Append `control` without the writer's checks, and without a `rules` entry."""
    index = ledger.log._writer.commit_entry(encode_control(control))
    ledger.log.finish_retirements()
    return index


def get_verdicts(ledger):
    return ledger.verify_log(), verify_path(ledger.export_log(), ledger.first_key)


@pytest.mark.parametrize("protection", ["hold", "extension"])
@pytest.mark.parametrize("is_protected_first", [False, True])
def test_retire_keeps_entries_that_protected_run_depends_on(ledger, protection, is_protected_first):
    ledger.set_policy(audit=1, extended=9)
    if is_protected_first:
        protect_run(ledger, protection)
    for event_id, fields in DEPENDENT_EVENTS.items():
        ledger.add_event(event_id, **fields)
    for fields in RUN_EVENTS:
        ledger.add_event(**fields)
    ledger.add_event("other decision", run_id="approvals", type="approval", decision_id="other")
    ledger.add_event("caller", run_id="parent", type="delegation", delegate_run=RUN)
    if not is_protected_first:
        protect_run(ledger, protection)
    ledger.advance_clock(2)
    assert ledger.log.retire_entries(**ADMIN_KWARGS, dry_run=True).records == 2
    assert ledger.log.retire_entries(**ADMIN_KWARGS).records == 2
    assert set(DEPENDENT_EVENTS) <= set(ledger.get_event_ids())
    for hold in ledger.log.log_state.get_active_holds():
        ledger.log.release_hold(hold.index, **ADMIN_KWARGS)
    ledger.advance_clock(8)
    ledger.log.retire_entries(**ADMIN_KWARGS)
    assert ledger.get_event_ids() == []
    ledger.assert_verifies()


def test_hold_keeps_denial_reported_under_another_run(ledger):
    ledger.set_policy(audit=1)
    ledger.add_event(run_id="policy-service", type="policy", decision="deny", decision_id="d1", tool="rm")
    ledger.add_event(run_id=RUN, decision_id="d1", tool="rm", status="ok", time=ledger.now + 10**10)
    protect_run(ledger, "hold")
    ledger.advance_clock(2)
    ledger.log.retire_entries(**ADMIN_KWARGS)
    assert ledger.log.erase_run("policy-service", **ADMIN_KWARGS).held == 1
    findings = check_run(load_run(ledger.reader, RUN), Rules())
    assert [finding.kind for finding in findings] == ["denied_but_executed"]


def test_hold_blocks_erasure_of_run_delegated_after_hold(ledger):
    hold = ledger.log.add_hold(run=RUN, **ADMIN_KWARGS)
    ledger.add_event(run_id=RUN, type="delegation", delegate_run="child")
    ledger.add_event("kept", run_id="child", actor="ann")
    assert ledger.log.erase_run("child", **ADMIN_KWARGS).holds == [hold]
    assert ledger.log.erase_person("ann", **ADMIN_KWARGS).holds == [hold]
    assert ledger.get_event_ids(actor="ann") == ["kept"]


@pytest.mark.parametrize("protection", ["hold", "extension"])
@pytest.mark.parametrize("fields", DEPENDENT_EVENTS.values(), ids=DEPENDENT_EVENTS)
def test_verify_rejects_retirement_of_entry_that_protected_run_depends_on(ledger, protection, fields):
    policy = ledger.set_policy(audit=1, extended=9)
    ledger.add_event("unrelated")
    protect_run(ledger, protection)
    for run_fields in RUN_EVENTS:
        ledger.add_event(**run_fields)
    index = ledger.add_event(**fields)
    ledger.advance_clock(2)
    assert ledger.log.retire_entries(**ADMIN_KWARGS).records == 1
    commit_control(ledger, Retirement(policy, int(ALL_PARTS), ((index, index + 1),), ledger.now))
    assert [(verdict.status, verdict.first_bad) for verdict in get_verdicts(ledger)] == [
        ("failed", index)
    ] * 2


@pytest.mark.parametrize("protection", ["hold", "extension"])
@pytest.mark.parametrize("includes_own_trace", [False, True])
def test_verify_applies_first_rules_before_upgrade(ledger, protection, includes_own_trace):
    policy = commit_control(ledger, RetentionPolicy(audit=SECONDS_PER_DAY, extended=9 * SECONDS_PER_DAY))
    if protection == "hold":
        commit_control(ledger, LegalHold(ledger.reader.compute_tag(RUN)))
    else:
        protect_run(ledger, protection)
    for fields in RUN_EVENTS:
        ledger.add_event(**fields)
    indexes = [ledger.add_event(**fields) for fields in DEPENDENT_EVENTS.values()]
    own_index = ledger.add_event(trace_id="t1")
    ledger.advance_clock(2)
    ranges = ((indexes[0], own_index + includes_own_trace),)
    commit_control(ledger, Retirement(policy, int(ALL_PARTS), ranges, ledger.now))
    ledger.log.add_hold(run=RUN, **ADMIN_KWARGS)
    assert ledger.log.log_state.rules_upgrade_index
    expected = ("failed", own_index) if includes_own_trace else ("ok", None)
    assert [(verdict.status, verdict.first_bad) for verdict in get_verdicts(ledger)] == [expected] * 2


def make_random_fields(generator):
    """Return an event's fields. The id ranges are large enough that some entries stay unconnected."""

    def choose_id(prefix, count, probability=1.0):
        return f"{prefix}-{generator.randrange(count)}" if generator.random() < probability else ""

    fields = {"trace_id": choose_id("trace", 40, 0.8), "tool": "rm", "actor": choose_id("user", 3)}
    fields[generator.choice(["run_id", "run_id", "session_id"])] = choose_id("run", 20, 0.7)
    return fields | generator.choice(
        [
            {"type": "effect", "status": "ok", "decision_id": choose_id("decision", 8, 0.8)},
            {"type": "approval", "decision_id": choose_id("decision", 8)},
            {
                "type": "policy",
                "decision": generator.choice(["allow", "deny", "require_approval"]),
                "decision_id": choose_id("decision", 8),
            },
            {"type": "delegation", "delegate_run": choose_id("run", 20)},
        ]
    )


@pytest.mark.parametrize("protection", ["hold", "extension"])
@pytest.mark.parametrize("seed", range(15))
def test_protected_run_has_same_timeline_and_findings_after_any_retirement(
    ledger, monkeypatch, protection, seed
):
    monkeypatch.setattr(schema, "INDEX_BLOCK_ENTRIES", 8)
    generator = random.Random(seed)
    ledger.set_policy(audit=1, **({"extended": 100} if protection == "extension" else {}))
    ledger.add_event(run_id=RUN, trace_id="trace-0")
    protect_run(ledger, protection)
    retired_count = 0
    for _ in range(3):
        events = [make_random_fields(generator) for _ in range(25)]
        events += [make_random_fields(generator) | {"run_id": RUN} for _ in range(2)]
        generator.shuffle(events)
        ledger.log.append_events(
            [
                ledger.make_keyed_event(time=ledger.now + position * 10**10, **fields)
                for position, fields in enumerate(events)
            ]
        )
        expected_details = show_run(ledger, RUN)
        ledger.advance_clock(generator.choice([1, 2]))
        retired_count += ledger.log.retire_entries(**ADMIN_KWARGS).records
        assert show_run(ledger, RUN) == expected_details
    assert retired_count
    ledger.assert_verifies()
