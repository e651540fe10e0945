"""The logs of one tenant: what each copies from its peers, and verifying their exports together."""

import shutil

import pytest

from spanledger_audit.backup import restore_log, write_backup
from spanledger_audit.crypto.secrets import ensure_secrets
from spanledger_audit.evidence.scan.verified import join_verified, load_verified_run_tree
from spanledger_audit.model.log_state import LogState
from spanledger_audit.verify import UnionVerifier
from spanledger_common.errors import InconclusiveError, InvalidInputError, RefusedError
from tests.support.ledger import ADMIN, ADMIN_KWARGS, START_NS, AuditLogFixture


@pytest.fixture
def create_ledger(tmp_path):
    ledgers = []

    def create_ledger(seed=b"s" * 32, now=START_NS):
        directory = tmp_path / str(len(ledgers))
        ensure_secrets(directory / "keys", seed)
        ledgers.append(AuditLogFixture(directory, now))
        return ledgers[-1]

    yield create_ledger
    for ledger in ledgers:
        ledger.log.close()


def copy_controls(source, target, *, with_protections=False):
    with source.reader.open_entries() as entries:
        target.log.peer_sync.copy_controls(entries, LogState.from_entries(entries))
        if with_protections:
            target.log.peer_sync.copy_protections([(entries, LogState.from_entries(entries))])


@pytest.fixture
def peer_ledgers(create_ledger):
    first, second = create_ledger(), create_ledger()
    for source, target in ((first, second), (second, first)):
        copy_controls(source, target)
    return first, second


def verify_union(ledgers, keys, saved_checkpoints=(), **options):
    union = UnionVerifier([ledger.export_log() for ledger in ledgers], keys, **options)
    return [verdict.status for verdict in union.verify_logs(saved_checkpoints)]


def test_holds_and_policies_propagate_through_third_log_once(create_ledger):
    ledgers = first, second, three = create_ledger(), create_ledger(), create_ledger()
    first.set_policy(audit=30, floor=20)
    hold = first.log.add_hold(run="run", **ADMIN_KWARGS)
    three.advance_clock(1)
    three.set_policy(audit=40)

    def sync_all():
        for source, target in ((first, second), (second, three), (three, second), (second, first)):
            copy_controls(source, target)
        return [ledger.reader.get_size() for ledger in ledgers]

    assert sync_all() == sync_all()
    for ledger in ledgers:
        log_state = ledger.reader.read_log_state()
        assert (len(log_state.get_active_holds()), len(log_state.peer_keys)) == (1, 2)
        assert log_state.policies[-1].control.audit == 40 * 86_400
    (copied,) = three.reader.iter_records("hold")
    assert (copied.by, copied.body) == (ADMIN, {"reason": "ticket 17", "run": "run"})

    first.log.release_hold(hold, by=ADMIN)
    assert sync_all() == sync_all()
    for ledger in ledgers:
        assert not ledger.reader.read_log_state().get_active_holds()
        ledger.assert_verifies()


def test_copy_protections_keeps_traces_held_or_failed_in_peer(peer_ledgers):
    first, second = peer_ledgers
    first.set_policy(audit=1, extended=9)
    first.log.add_hold(run="held", **ADMIN_KWARGS)
    first.add_event(trace_id="trace-1", run_id="held")
    first.add_event(trace_id="trace-2", run_id="failed", type="run.end", outcome="failure")
    for name, trace in (("of-held", "trace-1"), ("of-failed", "trace-2"), ("plain", "trace-3")):
        second.add_event(name, trace_id=trace)
    copy_controls(first, second, with_protections=True)
    size = second.reader.get_size()
    copy_controls(first, second, with_protections=True)
    assert second.reader.get_size() == size
    for days, expected_event_ids in ((2, ["of-held", "of-failed"]), (8, ["of-held"])):
        second.advance_clock(days)
        second.log.retire_entries(**ADMIN_KWARGS)
        assert second.get_event_ids() == expected_event_ids
    second.assert_verifies()


@pytest.mark.parametrize("protection", ["hold", "failure"])
def test_copy_protections_follows_delegations_and_decisions_across_three_logs(create_ledger, protection):
    own, second, third = create_ledger(), create_ledger(), create_ledger()
    own.set_policy(audit=1, extended=9)
    if protection == "hold":
        own.log.add_hold(run="parent", **ADMIN_KWARGS)
    else:
        own.add_event(run_id="parent", type="run.end", outcome="failure")
    third.add_event(run_id="parent", type="delegation", delegate_run="child")
    second.add_event(run_id="child", trace_id="child-trace", decision_id="d1")
    own.add_event("in child", trace_id="child-trace")
    own.add_event("cited", type="approval", run_id="approvals", decision_id="d1")
    own.add_event("not cited", type="approval", run_id="approvals", decision_id="d2")
    with second.reader.open_entries() as second_entries, third.reader.open_entries() as third_entries:
        own.log.peer_sync.copy_protections(
            [(entries, LogState.from_entries(entries)) for entries in (second_entries, third_entries)]
        )
    own.advance_clock(2)
    assert own.log.retire_entries(**ADMIN_KWARGS).records == 1
    assert own.get_event_ids()[-2:] == ["in child", "cited"]
    own.assert_verifies()


def test_new_log_applies_earlier_erasures(create_ledger):
    old = create_ledger()
    old.add_event(trace_id="trace", run_id="run")
    old.log.erase_run("run", **ADMIN_KWARGS)
    old.log.erase_person("ada", **ADMIN_KWARGS)
    late = create_ledger(now=START_NS + 10**9)
    copy_controls(old, late)
    late.add_event("resent", trace_id="trace")
    late.add_event("signed", actor="ada", time=START_NS)
    assert late.get_event_ids() == ["signed"]
    assert not late.get_event_ids(actor="ada")
    late.assert_verifies()


def test_copy_erasures_erases_missed_run_by_tags(peer_ledgers):
    first, second = peer_ledgers
    first.add_event(trace_id="trace", run_id="run")
    second.add_event("part", trace_id="trace", tool="unique-tool")
    first.log.erase_run("run", **ADMIN_KWARGS)
    assert second.log.peer_sync.copy_erasures(first.reader.read_log_state(), before=START_NS + 1)
    assert not second.log.peer_sync.copy_erasures(first.reader.read_log_state(), before=START_NS + 1)
    second.log.finish_retirements()
    assert not second.contains_text("unique-tool")
    second.assert_verifies()


def test_copy_controls_rejects_log_with_other_secrets(create_ledger):
    with pytest.raises(RefusedError, match="other secrets"):
        copy_controls(create_ledger(b"x" * 32), create_ledger())


def test_union_verifies_from_one_key_and_detects_missing_or_foreign_log(peer_ledgers, create_ledger):
    first, second = peer_ledgers
    key = [first.first_key]
    second.log.rotate_key(by=ADMIN)
    assert verify_union([second, first], key) == ["ok", "ok"]
    assert verify_union([first], key) == ["ok", "inconclusive"]
    assert verify_union([first], key, partial=True) == ["ok"]
    assert verify_union([first, second, create_ledger()], key) == ["ok", "ok", "failed"]
    with pytest.raises(InconclusiveError, match=f"{second.first_key.partition('+')[0]} is missing"):
        next(join_verified(UnionVerifier([first.export_log()], key).iter_verified_rows()))
    with pytest.raises(InvalidInputError, match="copies of one log"):
        UnionVerifier([first.export_log(), first.export_log("again")], key).verify_logs()


def test_union_rejects_modified_or_rolled_back_peer(peer_ledgers):
    first, second = peer_ledgers
    old = second.export_log("old")
    second.add_event(tool="honest")
    saved_checkpoints = [ledger.reader.get_checkpoint().encode() for ledger in peer_ledgers]
    assert verify_union(peer_ledgers, [first.first_key], saved_checkpoints) == ["ok", "ok"]
    assert (
        UnionVerifier([first.export_log(), old], [first.first_key]).verify_logs(saved_checkpoints)[-1].status
        == "failed"
    )
    (facts,) = second.export_log().glob("facts/**/*.jsonl")
    facts.write_bytes(facts.read_bytes().replace(b"honest", b"forged"))
    assert (
        UnionVerifier([first.export_log(), second.base_directory / "export"], [first.first_key])
        .verify_logs()[-1]
        .status
        == "failed"
    )


def test_union_accepts_restored_log_for_its_earlier_origin(peer_ledgers):
    first, second = peer_ledgers
    write_backup(second.reader, second.base_directory / "backup")
    export = second.export_log("latest")
    second.log.close()
    shutil.rmtree(second.directory)
    restore_log(
        second.base_directory / "backup", second.directory, second.keys_directory, by=ADMIN, export=export
    )
    second.reopen_log()
    copy_controls(second, first)
    assert verify_union(peer_ledgers, [first.first_key]) == ["ok", "ok"]


def test_union_deduplicates_events_and_finds_delegated_run_in_peer(peer_ledgers):
    first, second = peer_ledgers
    for ledger in peer_ledgers:
        ledger.add_event("twice", run_id="parent", tool="rm")
    first.add_event(run_id="parent", type="delegation", delegate_run="child")
    second.add_event(run_id="child", tool="ls")
    runs, _ = load_verified_run_tree(
        UnionVerifier([first.export_log(), second.export_log()], [second.first_key]).iter_verified_rows(),
        "parent",
    )
    assert [(run.id, [effect.facts.tool for effect in run.effects]) for run in runs] == [
        ("parent", ["rm"]),
        ("child", ["ls"]),
    ]
