import os

import pytest

from spanledger_audit.events import Facts, Identities
from spanledger_audit.evidence.proof_selection import build_proof
from spanledger_audit.model.controls import MAX_ITEMS_PER_ENTRY
from spanledger_audit.retention.erasure import LogErasureResult
from spanledger_audit.run_membership import build_run_link
from spanledger_audit.store.database import open_store
from spanledger_audit.store.reader import EntryFilter
from spanledger_audit.verify import verify_path
from spanledger_common.errors import UnavailableError
from tests.support.ledger import ADMIN, ADMIN_KWARGS, directory_contains_text

RUN, TRACE, PERSON = "erased-run", "d00d" * 8, "Zoë@example.com"


def test_erase_run_deletes_all_bytes_and_keeps_proofs_valid(ledger):
    for iteration in range(40):  # rows of every size, so that some overflow their pages
        ledger.add_events(5, run_id="other", name="kept" * iteration * 30)
        ledger.add_event(
            trace_id=TRACE, name="canary" * iteration * 90, actor="canary-user", content=b"prompt"
        )
    ledger.add_event(run_id=RUN, trace_id=TRACE, session_id="chat")
    ledger.log.release_hold(ledger.log.add_hold(run=RUN, **ADMIN_KWARGS), by=ADMIN, reason="canary")
    ledger.log.record_access("read", {"filters": [f"--run {RUN}"]}, by="auditor@example.com")
    ledger.log.append_record("candidate", {"input": "canary"}, by=ADMIN, run=RUN)
    saved_checkpoint, export = ledger.reader.get_checkpoint().encode(), ledger.export_log()
    ledger.log.record_copy("export", export, ledger.reader.get_size())
    (ledger.base_directory / "proof").write_bytes(build_proof(ledger.reader, EntryFilter(run=RUN)))

    dry_run_result = ledger.log.erase_run(RUN, **ADMIN_KWARGS, dry_run=True)
    assert all(map(ledger.contains_text, (RUN, TRACE, "canary")))
    result = ledger.log.erase_run(RUN, by=ADMIN, reason=f"request about {RUN}")
    assert not any(map(ledger.contains_text, (RUN, TRACE, "canary")))
    for checked_result in (dry_run_result, result):
        assert (checked_result.records, checked_result.vault, checked_result.notes, checked_result.held) == (
            41,
            40,
            4,
            0,
        )
        assert checked_result.trace_ids == [TRACE]
        assert [copy.destination for copy in checked_result.copies] == [str(export)]
    assert len(ledger.get_event_ids()) == 200
    assert [entry.by for entry in ledger.reader.iter_records("read")] == ["auditor@example.com"]
    assert ledger.verify_log(checkpoint=saved_checkpoint).retired == 45
    assert verify_path(ledger.base_directory / "proof", ledger.first_key).intact == 41

    assert directory_contains_text(export, RUN)
    assert not directory_contains_text(ledger.export_log(), RUN)
    assert verify_path(export, ledger.first_key, saved_checkpoint).retired == 45


def test_erase_run_applies_to_resent_and_late_events(ledger):
    keyed_event = ledger.make_keyed_event(run_id=RUN, trace_id=TRACE)
    ledger.log.append_events([keyed_event])
    ledger.add_event("canary: not yet tied", trace_id="t2")
    ledger.log.erase_run(RUN, traces=["known-elsewhere"], **ADMIN_KWARGS)
    ledger.reopen_log()
    assert ledger.log.append_events([keyed_event]).stored_count == 0
    late_event_fields = [
        {"trace_id": TRACE},
        {"trace_id": "known-elsewhere"},
        {"trace_id": "t3"},
        {"run_id": RUN, "trace_id": "t3"},
    ]
    ledger.log.append_events(
        [
            ledger.make_keyed_event(name="late-event", content=b"prompt", **fields)
            for fields in late_event_fields
        ]
    )
    assert not ledger.contains_text("late-event")
    ledger.add_event(run_id=RUN, trace_id="t2")
    ledger.add_event("another run", run_id="other", trace_id=TRACE)
    ledger.log.finish_retirements()
    assert (ledger.get_event_ids(), ledger.contains_text("canary"), ledger.contains_text(RUN)) == (
        ["another run"],
        False,
        False,
    )
    assert all(map(ledger.log.is_erased, (RUN, TRACE, "t2", "t3", "known-elsewhere")))
    assert not ledger.log.is_erased("other")
    ledger.assert_verifies()


def test_hold_overrides_erasure_and_erasure_overrides_floor(ledger):
    ledger.set_policy(audit=200, floor=200)
    hold = ledger.log.add_hold(run=RUN, **ADMIN_KWARGS)
    ledger.add_event("held", run_id=RUN, trace_id=TRACE, actor=PERSON)
    assert ledger.log.erase_run(RUN, **ADMIN_KWARGS) == LogErasureResult(held=2, holds=[hold])
    assert ledger.log.erase_run(TRACE, **ADMIN_KWARGS) == LogErasureResult(held=1, holds=[hold])
    assert ledger.log.erase_person(PERSON, **ADMIN_KWARGS) == LogErasureResult(held=1, holds=[hold])
    assert (ledger.get_event_ids(actor=PERSON), ledger.log.erasure_count) == (["held"], 0)
    ledger.log.release_hold(hold, **ADMIN_KWARGS)
    assert ledger.log.erase_run(RUN, **ADMIN_KWARGS).records == 1
    ledger.log.add_hold(**ADMIN_KWARGS)
    ledger.add_event("late, but held", run_id=RUN, content=b"prompt")
    assert ledger.get_event_ids() == ["late, but held"]
    assert ledger.log.erase_run("has only spans", **ADMIN_KWARGS).holds
    ledger.assert_verifies()


def test_erase_run_keeps_held_traces(ledger):
    ledger.add_event("goes", run_id=RUN, trace_id="t1")
    ledger.advance_clock(1)
    ledger.add_event("stays", run_id=RUN, trace_id="t2")
    ledger.log.add_hold(since=ledger.now, **ADMIN_KWARGS)
    result = ledger.log.erase_run(RUN, **ADMIN_KWARGS)
    assert (result.records, result.held, result.trace_ids) == (1, 1, ["t1"])
    assert (ledger.get_event_ids(), ledger.log.is_erased("t2"), ledger.log.is_erased(RUN)) == (
        ["stays"],
        False,
        False,
    )
    ledger.assert_verifies()


def test_erase_person_deletes_identities_and_keeps_facts_provable(ledger):
    vault_index = ledger.add_event("acted", actor=PERSON, run_id="run", content=b"prompt")
    claimed = Identities(claimed={"user.email": PERSON.upper()})
    ledger.log.append_events(
        [(bytes(20), [ledger.encoder.encode_event(Facts("effect", "mapped", "claimed"), claimed)])]
    )
    ledger.add_event("namesake", actor="not-" + PERSON)
    ledger.log.record_access("reveal", {"purpose": f"complaint by {PERSON}."}, by=ADMIN)
    time_before_erasure = ledger.now
    ledger.advance_clock(1)
    result = ledger.log.erase_person(PERSON.lower(), by=ADMIN, reason=f"asked by {PERSON}")
    assert (result.records, result.vault, result.notes) == (2, 1, 1)
    assert result.spellings == sorted([PERSON, PERSON.upper(), PERSON.lower()])
    ledger.add_event("late", actor=PERSON, time=time_before_erasure)
    assert not any(map(ledger.contains_text, (f'"{PERSON}', f" {PERSON}", PERSON.upper())))
    assert (ledger.get_event_ids(), ledger.reader.find_in_vault([vault_index])) == (
        ["acted", "claimed", "namesake", "late"],
        set(),
    )
    ledger.advance_clock(1)
    ledger.add_event("new", actor=PERSON)
    assert ledger.get_event_ids(actor=PERSON) == ["new"]
    (ledger.base_directory / "proof").write_bytes(build_proof(ledger.reader, EntryFilter(run="run")))
    verdict = verify_path(ledger.base_directory / "proof", ledger.first_key)
    assert (verdict.status, verdict.retired) == ("ok", 1)
    ledger.assert_verifies()


def test_erase_run_splits_large_run_across_control_entries(ledger):
    count = MAX_ITEMS_PER_ENTRY + 1
    ledger.log.append_events(
        [
            ledger.make_keyed_event(run_id=run, trace_id=f"{run}{number}")
            for number in range(count)
            for run in ("a", "b")
        ]
    )
    result = ledger.log.erase_run("a", **ADMIN_KWARGS)
    assert (result.records, len(result.entries), len(ledger.get_event_ids())) == (count, 4, count)
    ledger.assert_verifies()


def test_erase_run_times_out_while_snapshot_is_open(ledger, monkeypatch):
    monkeypatch.setattr("spanledger_audit.retention.purge.READER_TIMEOUT_SECONDS", 0.05)
    ledger.add_event(run_id=RUN)
    with open_store(ledger.directory), pytest.raises(UnavailableError, match="a reader"):
        ledger.log.erase_run(RUN, **ADMIN_KWARGS)
    assert ledger.contains_text(RUN)
    ledger.reopen_log()
    ledger.log.finish_retirements()
    assert not ledger.contains_text(RUN)


def test_erase_run_is_not_blocked_by_paused_listing(ledger):
    ledger.add_events(300)
    ledger.add_event(run_id=RUN)
    listing = ledger.reader.iter_events()
    next(listing)
    ledger.log.erase_run(RUN, **ADMIN_KWARGS)
    assert not ledger.contains_text(RUN)
    assert list(listing)[-1].facts is None


def make_keyed_link(ledger, trace_id, run_id, is_declared=False):
    facts = build_run_link(trace_id, (run_id, is_declared), f"link-{run_id}", ledger.now)
    return bytes(4) + os.urandom(16), [ledger.encoder.encode_event(facts, Identities())]


@pytest.mark.parametrize("is_late", [False, True], ids=["stored link", "late link"])
@pytest.mark.parametrize("owner_field", ["run_id", "session_id", "link"])
def test_erase_run_keeps_linked_trace_of_other_run(ledger, owner_field, is_late):
    if is_late:
        ledger.log.erase_run("browser", **ADMIN_KWARGS)
    ledger.add_event("unnamed", trace_id=TRACE)
    ledger.log.append_events(
        [
            make_keyed_link(ledger, TRACE, "browser"),
            make_keyed_link(ledger, TRACE, "owner", is_declared=True)
            if owner_field == "link"
            else ledger.make_keyed_event("link-owner", trace_id=TRACE, **{owner_field: "owner"}),
        ]
    )
    ledger.add_event("erased", trace_id="own-trace")
    ledger.log.append_events([make_keyed_link(ledger, "own-trace", "browser")])
    for _ in range(2):  # the second erasure finds only the leaf of the link
        result = ledger.log.erase_run("browser", traces=[TRACE], **ADMIN_KWARGS)
        assert TRACE not in result.trace_ids
        assert result.other_run_trace_ids == [TRACE]
    ledger.add_event("late", trace_id=TRACE)
    assert ledger.get_event_ids() == ["unnamed", "link-owner", "late"]
    assert not ledger.contains_text("browser")
    ledger.assert_verifies()
