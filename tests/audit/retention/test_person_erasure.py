"""What erasing a person reaches beyond the entries that have the requested name."""

import os

import pytest

from spanledger_analysis.attribution import FailureClass, FailureLabel, extract_corrections, record_correction
from spanledger_audit.events import Facts, Identities
from spanledger_audit.model.controls import Retirement, encode_control
from spanledger_audit.model.leaves import EntryParts
from spanledger_audit.store.reader import EntryFilter
from spanledger_semconv.attributes import ACTOR_ID
from tests.support.ledger import ADMIN, ADMIN_KWARGS

ANN, BOB = "ann@example.com", "bob@example.com"
LABELS = (FailureLabel(next(iter(FailureClass)), 1.0),)


def add_event(ledger, claimed=None, *, actor="", approver="", subject="collector", **fields):
    """Append an event that has vault content and is dated before any erasure. Return its index."""
    identities = Identities(subject, "", actor, approver, claimed or {})
    event = ledger.encoder.encode_event(Facts("effect", "mapped", **fields), identities, b"prompt", "secret")
    index = ledger.reader.get_size()
    ledger.log.append_events([(bytes(4) + os.urandom(16), [event])])
    return index


def get_identified_indexes(ledger):
    return [event.index for event in ledger.reader.iter_events() if event.identities]


@pytest.mark.parametrize("name", [ANN, "U-1001"])
def test_erase_person_follows_identifiers_on_same_record(ledger, name):
    add_event(ledger, {"user.email": ANN, "user.id": "u-1001", "client.address": "192.0.2.1"})
    add_event(ledger, {"ai.telemetry.metadata.userId": "u-1001"})
    add_event(ledger, actor=ANN)
    same_address = add_event(ledger, {"client.address": "192.0.2.1"})
    ledger.log.record_access("list", {"actor": "u-1001"}, by=ADMIN)
    result = ledger.log.erase_person(name, **ADMIN_KWARGS)
    assert (result.records, result.notes, result.identifiers) == (3, 1, 1)
    assert result.kept_keys == ["client.address"]
    add_event(ledger, {"user.id": "u-1001"})
    assert get_identified_indexes(ledger) == [same_address]
    assert not any(map(ledger.contains_text, (ANN, "u-1001")))
    ledger.assert_verifies()


@pytest.mark.parametrize(
    ("own_fields", "other_fields"),
    [
        ({"claimed": {"user.id": "anonymous"}}, {"claimed": {"user.email": BOB, "user.id": "anonymous"}}),
        ({"actor": "deploy-bot"}, {"claimed": {"user.email": BOB}, "actor": "deploy-bot"}),
        ({"actor": BOB, "approver": ANN}, {"actor": BOB}),
        ({"actor": ANN, "approver": BOB}, {"actor": BOB}),
        ({"claimed": {"user.name": "root"}}, {"subject": "root"}),
        ({"claimed": {"process.user.name": "app"}}, {"claimed": {"process.user.name": "app"}}),
        ({"claimed": {"user.id": "Anonymous"}}, {"claimed": {"user.id": "anonymous"}}),
        ({"actor": BOB}, {"claimed": {"user.email": BOB}}),
        ({"claimed": {"enduser.id": BOB}}, {"claimed": {"user.email": BOB}}),
    ],
    ids=[
        *("shared id", "shared actor", "approved actor", "approver", "token subject", "process user"),
        *("placeholder id", "actor with another email", "end user with another email"),
    ],
)
def test_erase_person_keeps_records_of_others_with_same_identifier(ledger, own_fields, other_fields):
    add_event(ledger, **own_fields | {"claimed": {"user.email": ANN} | own_fields.get("claimed", {})})
    other_index = add_event(ledger, **other_fields)
    assert ledger.log.erase_person(ANN, **ADMIN_KWARGS).identifiers == 0
    assert get_identified_indexes(ledger) == [other_index]


def test_erase_person_follows_no_identifier_of_name_that_users_share(ledger):
    for email in (ANN, BOB):
        add_event(ledger, {"user.email": email}, actor="deploy-bot")
    kept_index = add_event(ledger, {"user.email": BOB})
    assert ledger.log.erase_person("deploy-bot", **ADMIN_KWARGS).kept_keys == ["user.email"]
    assert get_identified_indexes(ledger) == [kept_index]


@pytest.mark.parametrize("key", ["enduser.id", "metadata.user_api_key_end_user_id"])
def test_erase_person_keeps_end_users_of_their_account(ledger, key):
    for end_user in ("customer-1", "customer-2"):
        add_event(ledger, {"user.email": ANN, key: end_user})
    kept_index = add_event(ledger, {key: "customer-1"})
    assert ledger.log.erase_person(ANN, **ADMIN_KWARGS).kept_keys == [key]
    assert get_identified_indexes(ledger) == [kept_index]


def test_erase_person_deletes_vault_content_of_their_runs_only(ledger):
    add_event(ledger, actor=ANN, trace_id="t1")
    add_event(ledger, session_id="chat", trace_id="t1")
    add_event(ledger, session_id="chat", trace_id="t2")
    add_event(ledger, actor=ANN, run_id="own", trace_id="shared")
    add_event(ledger, approver=ANN, run_id="approved")
    kept_indexes = {
        add_event(ledger, run_id="approved"),
        add_event(ledger, run_id="other", trace_id="shared"),
    }
    result = ledger.log.erase_person(ANN, **ADMIN_KWARGS)
    assert (result.records, result.vault, result.run_ids) == (3, 5, ["chat", "own", "t1", "t2"])
    assert ledger.reader.find_in_vault(range(ledger.reader.get_size())) == kept_indexes
    ledger.assert_verifies()


def test_erase_person_deletes_label_notes_and_keeps_failure_class(ledger):
    add_event(ledger, actor=ANN, run_id="own")
    for run_id, note in (
        ("own", "canary: her salary"),
        ("mentioning", f"canary: reported by {ANN}"),
        ("relabelled", f"canary: {ANN}"),
        ("relabelled", "second opinion"),
        ("unrelated", "timeout"),
    ):
        record_correction(ledger.log, run_id, LABELS, by=ADMIN, note=note)
    assert ledger.log.erase_person(ANN, **ADMIN_KWARGS).notes == 3
    assert not any(map(ledger.contains_text, ("canary", ANN)))
    expected_notes = {
        "own": "[erased]",
        "mentioning": "[erased]",
        "relabelled": "second opinion",
        "unrelated": "timeout",
    }
    for run_id, note in expected_notes.items():
        (correction,) = extract_corrections(ledger.reader.iter_entries(EntryFilter(run=run_id)))
        assert (correction.labels, correction.by, correction.note) == (LABELS, ADMIN, note)
    assert ledger.log.erase_person(ANN, run_ids=["own"], **ADMIN_KWARGS).notes == 0
    ledger.assert_verifies()


def test_erase_person_omits_held_run(ledger):
    add_event(ledger, actor=ANN, run_id="free")
    held_indexes = {add_event(ledger, actor=ANN, run_id="held"), add_event(ledger, run_id="held")}
    record_correction(ledger.log, "held", LABELS, by=ADMIN, note="kept note")
    ledger.log.add_hold(run="held", **ADMIN_KWARGS)
    result = ledger.log.erase_person(ANN, **ADMIN_KWARGS)
    assert (result.run_ids, result.held, ledger.contains_text("kept note")) == (["free"], 3, True)
    assert ledger.reader.find_in_vault(range(ledger.reader.get_size())) == held_indexes
    ledger.assert_verifies()


def test_verify_rejects_person_erasure_that_covers_other_record(ledger):
    index = ledger.log.append_record("finding", {}, by=ADMIN)
    erasure_index = ledger.log.erase_person(ANN, **ADMIN_KWARGS).entries[0]
    retirement = Retirement(erasure_index, int(EntryParts.FACTS), ((index, index + 1),), ledger.now)
    ledger.log._writer.commit_entry(encode_control(retirement))
    assert "must keep" in ledger.verify_log().problem


def test_erase_person_keeps_other_events_of_bot_seen_with_only_their_email(ledger):
    add_event(ledger, {"user.email": ANN}, actor="deploy-bot", run_id="own")
    kept_index = add_event(ledger, actor="deploy-bot", run_id="nightly")
    result = ledger.log.erase_person(ANN, **ADMIN_KWARGS)
    assert (result.identifiers, result.run_ids, result.kept_keys) == (0, ["own"], [ACTOR_ID])
    assert get_identified_indexes(ledger) == [kept_index]
    assert ledger.reader.find_in_vault(range(ledger.reader.get_size())) == {kept_index}
    ledger.assert_verifies()
