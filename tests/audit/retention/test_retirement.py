import pytest

from spanledger_audit.model.controls import (
    SECONDS_PER_DAY,
    RetentionPolicy,
    Retirement,
    RunErasure,
    encode_control,
)
from spanledger_audit.model.leaves import ALL_PARTS, NS_PER_SECOND
from spanledger_audit.retention.retirement import LogRetirementResult
from spanledger_audit.verify import verify_path
from spanledger_common.errors import InvalidInputError, RefusedError
from tests.support.ledger import ADMIN, ADMIN_KWARGS, START_NS


def test_retire_keeps_everything_without_policy(ledger):
    ledger.add_event("kept")
    ledger.advance_clock(10_000)
    assert ledger.log.retire_entries(**ADMIN_KWARGS) == LogRetirementResult()
    assert ledger.get_event_ids() == ["kept"]


def test_retire_deletes_expired_entries_and_logs_retirement(ledger):
    policy = ledger.set_policy(audit=30)
    old_index = ledger.add_event("old-event", content=b"prompt")
    saved_checkpoint = ledger.reader.get_checkpoint().encode()
    ledger.advance_clock(1)
    ledger.add_event("young")
    ledger.advance_clock(29)
    assert ledger.log.retire_entries(**ADMIN_KWARGS, dry_run=True) == LogRetirementResult(records=1, vault=1)
    assert (ledger.contains_text("old-event"), ledger.reader.get_size()) == (True, 4)
    assert ledger.log.retire_entries(**ADMIN_KWARGS).records == 1
    assert (ledger.get_event_ids(), ledger.contains_text("old-event")) == (["young"], False)
    (entry,) = ledger.reader.iter_records("retirement")
    assert entry.control == Retirement(policy, ALL_PARTS, ((old_index, old_index + 1),), ledger.now)
    assert (entry.by, entry.body) == (ADMIN, {"reason": "ticket 17"})
    verdict = ledger.verify_log(checkpoint=saved_checkpoint)
    assert (verdict.status, verdict.retired, verdict.intact) == ("ok", 1, verdict.size - 1)
    assert ledger.log.retire_entries(**ADMIN_KWARGS) == LogRetirementResult()


def test_retire_applies_shorter_vault_period(ledger):
    ledger.set_policy(audit=30, vault=1, floor=30)
    index = ledger.add_event("event", content=b"prompt")
    ledger.advance_clock(2)
    assert ledger.log.retire_entries(**ADMIN_KWARGS).vault == 1
    assert (ledger.get_event_ids(), ledger.reader.find_in_vault([index])) == (["event"], set())
    ledger.assert_verifies()


@pytest.mark.parametrize(
    "key_event",
    [
        {"type": "run.end", "status": "error"},
        {"type": "run.end", "outcome": "escalated"},
        {"type": "run.end", "outcome": "partial"},
        {"type": "policy", "decision": "deny"},
        {"attributes": {"spanledger.run.takeover": True}},
    ],
)
def test_key_event_extends_retention_for_all_traces_of_run(ledger, key_event):
    ledger.set_policy(audit=30, extended=90)
    ledger.add_event("other trace", trace_id="t0")
    ledger.add_event("tie 0", trace_id="t0", session_id="chat")
    ledger.add_event("key", trace_id="t1", **key_event)
    ledger.add_event("tie 1", trace_id="t1", session_id="chat")
    ledger.add_event("ordinary", trace_id="t2", status="error")
    ledger.advance_clock(89)
    ledger.log.retire_entries(**ADMIN_KWARGS)
    assert ledger.get_event_ids() == ["other trace", "tie 0", "key", "tie 1"]
    ledger.advance_clock(1)
    assert ledger.log.retire_entries(**ADMIN_KWARGS).records == 4
    ledger.assert_verifies()


def test_extension_keeps_run_and_does_not_invalidate_earlier_retirement(ledger):
    ledger.set_policy(audit=30, extended=90)
    ledger.add_event("flagged", run_id="a")
    ledger.add_event(run_id="b")
    ledger.log.extend_retention("a", "finding", by=ADMIN)
    ledger.advance_clock(31)
    ledger.log.retire_entries(**ADMIN_KWARGS)
    ledger.add_event("late failure", run_id="b", outcome="failure")
    ledger.log.add_hold(**ADMIN_KWARGS)
    assert ledger.get_event_ids() == ["flagged", "late failure"]
    ledger.assert_verifies()


def test_later_policy_cannot_lower_floor_of_stored_entries(ledger):
    ledger.add_event("before")
    ledger.set_policy(audit=200, floor=184)
    ledger.add_event("under")
    ledger.set_policy(audit=1)
    ledger.add_event("after")
    ledger.advance_clock(183)
    ledger.log.retire_entries(**ADMIN_KWARGS)
    assert ledger.get_event_ids() == ["before", "under"]
    ledger.advance_clock(1)
    assert ledger.log.retire_entries(**ADMIN_KWARGS).records == 2
    ledger.assert_verifies()


@pytest.mark.parametrize("periods", [{"audit": 1, "floor": 2}, {"audit": 2, "extended": 1}, {"vault": -1}])
def test_set_policy_rejects_invalid_periods(ledger, periods):
    with pytest.raises(InvalidInputError):
        ledger.log.set_policy(RetentionPolicy(**periods), **ADMIN_KWARGS)
    assert ledger.reader.get_size() == 1


def test_holds_keep_runs_ranges_and_tenants_until_released(ledger):
    ledger.set_policy(audit=1)
    ledger.add_event("in range")
    ledger.advance_clock(1)
    ledger.add_event("happened in range", time=START_NS)
    ledger.add_event("untagged", trace_id="t1")
    holds = [
        ledger.log.add_hold(until=START_NS + 1, **ADMIN_KWARGS),
        ledger.log.add_hold(run="run", **ADMIN_KWARGS),
        ledger.log.add_hold(**ADMIN_KWARGS),
    ]
    ledger.add_event("later", run_id="run", trace_id="t1")
    ledger.add_event("free")
    ledger.advance_clock(2)
    assert ledger.log.retire_entries(**ADMIN_KWARGS) == LogRetirementResult(held=5)
    for expected_event_ids in (
        ["in range", "happened in range", "untagged", "later"],
        ["in range", "happened in range"],
        [],
    ):
        ledger.log.release_hold(holds.pop(), **ADMIN_KWARGS)
        ledger.log.retire_entries(**ADMIN_KWARGS)
        assert ledger.get_event_ids() == expected_event_ids
    ledger.assert_verifies()


def test_retire_respects_hold_added_during_scan(ledger, monkeypatch):
    monkeypatch.setattr("spanledger_audit.retention.retirement.SEGMENT_ENTRIES", 4)
    ledger.set_policy(audit=1)
    ledger.add_events(2)
    ledger.add_event("held", run_id="run")
    ledger.advance_clock(2)
    ledger.log.retire_entries(
        **ADMIN_KWARGS, progress=lambda *_: ledger.log.add_hold(run="run", **ADMIN_KWARGS)
    )
    assert ledger.get_event_ids() == ["held"]
    ledger.assert_verifies()


def test_clock_jump_suspends_automatic_retirement_until_confirmed(ledger):
    ledger.set_policy(audit=30)
    ledger.add_event("event")
    ledger.advance_clock(1)
    ledger.log.retire_entries(by="timer", automatic=True)
    ledger.advance_clock(400)
    for _ in range(2):
        with pytest.raises(RefusedError, match=r"\+400 days"):
            ledger.log.retire_entries(by="timer", automatic=True)
        ledger.reopen_log()
    assert (ledger.get_event_ids(), bool(ledger.log.get_suspension_reason())) == (["event"], True)
    ledger.log.retire_entries(**ADMIN_KWARGS)
    assert (ledger.get_event_ids(), ledger.log.get_suspension_reason()) == ([], None)
    assert [entry.by for entry in ledger.reader.iter_records("clock_confirmation")] == [ADMIN]


def test_retire_shrinks_database_file(ledger):
    ledger.set_policy(audit=1)
    ledger.add_events(1000, name="x" * 2000)
    ledger.reopen_log()
    bytes_before = sum(path.stat().st_size for path in ledger.directory.iterdir())
    ledger.advance_clock(1)
    ledger.log.retire_entries(**ADMIN_KWARGS)
    assert sum(path.stat().st_size for path in ledger.directory.iterdir()) < bytes_before / 4


def sign_retirement(ledger, index, authorizing_index, as_of=None):
    """Append a retirement without the writer's checks, as anyone with the signing key could."""
    retirement = Retirement(authorizing_index, int(ALL_PARTS), ((index, index + 1),), as_of or ledger.now)
    ledger.log._writer.commit_entry(encode_control(retirement))
    ledger.log.finish_retirements()


@pytest.mark.parametrize(
    ("days", "fields", "problem"),
    [
        (29, {}, "before the policy allowed it"),
        (31, {"decision": "deny"}, "before the policy allowed it"),
        (31, {"trace_id": "t1"}, "held it"),
        (31, {}, ""),
    ],
)
def test_verify_rejects_signed_retirement_that_was_not_allowed(ledger, days, fields, problem):
    policy = ledger.set_policy(audit=30, extended=90)
    index = ledger.add_event(**fields)
    hold = ledger.log.add_hold(run="run", **ADMIN_KWARGS)
    ledger.add_event(run_id="run", trace_id="t1")
    ledger.advance_clock(days)
    sign_retirement(ledger, index, policy)
    ledger.log.release_hold(hold, **ADMIN_KWARGS)
    ledger.set_policy(audit=0)
    for verdict in (ledger.verify_log(), verify_path(ledger.export_log(), ledger.first_key)):
        assert problem in verdict.problem
        assert (verdict.first_bad, verdict.missing) == ((index, 1) if problem else (None, 0))


def test_verify_rejects_signed_retirement_below_floor(ledger):
    ledger.set_policy(audit=30, floor=30)
    index = ledger.add_event()
    policy = ledger.set_policy(audit=0)
    ledger.now += (30 * SECONDS_PER_DAY - 1) * NS_PER_SECOND
    sign_retirement(ledger, index, policy)
    assert ledger.verify_log().first_bad == index


def test_verify_rejects_run_erasure_that_covers_other_run(ledger):
    index = ledger.add_event(run_id="other")
    erasure = ledger.log._writer.commit_entry(
        encode_control(RunErasure(ledger.reader.compute_tag("run"), True, (), False))
    )
    sign_retirement(ledger, index, erasure)
    assert "not part of the erased run" in ledger.verify_log().problem


def test_verify_rejects_person_erasure_that_covers_facts(ledger):
    index = ledger.add_event(actor="ann")
    sign_retirement(ledger, index, ledger.log.erase_person("ann", **ADMIN_KWARGS).entries[0])
    assert "must keep" in ledger.verify_log().problem


def test_verify_rejects_run_erasure_that_covers_access_author(ledger):
    index = ledger.log.record_access("list", {}, by="reviewer@example.com")
    sign_retirement(ledger, index, ledger.log.erase_run("any-run", **ADMIN_KWARGS).entries[0])
    assert "with its author" in ledger.verify_log().problem
