import pytest

from spanledger_audit.export.proofs import prove_entries
from spanledger_audit.model.controls import SECONDS_PER_DAY, encode_control
from spanledger_audit.model.key_chain import endorse_key, load_signer
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_audit.tlog import Signer, Verifier, WitnessPolicy, add_signatures, peek_checkpoint
from spanledger_audit.verify import verify_path, verify_store
from spanledger_common.errors import CorruptDataError
from tests.support.ledger import ADMIN_KWARGS
from tests.support.tlog import Cosigner


def get_checkpoint(ledger):
    return peek_checkpoint(ledger.reader.get_checkpoint().encode())


def test_first_key_verifies_log_after_rotations(ledger):
    index, saved_checkpoint = ledger.add_event(), ledger.reader.get_checkpoint().encode()
    keys = [ledger.first_key, ledger.log.rotate_key(**ADMIN_KWARGS), ledger.log.rotate_key(**ADMIN_KWARGS)]
    ledger.reopen_log()
    ledger.add_event()
    (ledger.base_directory / "proof").write_bytes(prove_entries(ledger.reader, [index]))
    for key in keys:
        assert (
            verify_store(ledger.directory, key, saved_checkpoint).key
            == keys[-1]
            == ledger.reader.get_verifier_key()
        )
        assert verify_path(ledger.export_log(), key, saved_checkpoint).status == "ok"
        assert verify_path(ledger.base_directory / "proof", key).status == "ok"
    assert len(list(ledger.keys_directory.glob("signing-*"))) == 1


def test_replaced_key_cannot_sign_later_checkpoint(ledger):
    old_signer = load_signer(ledger.keys_directory, Verifier.from_text(ledger.first_key))
    ledger.log.rotate_key(**ADMIN_KWARGS)
    forged, export = get_checkpoint(ledger).to_signed_note(old_signer), ledger.export_log()
    assert ledger.verify_log(checkpoint=forged).status == "failed"
    (export / "checkpoint").write_bytes(forged)
    assert verify_path(export, ledger.first_key).status == "failed"


def test_verify_rejects_unendorsed_key(ledger):
    unendorsed_signer = Signer.generate_key(get_checkpoint(ledger).origin)
    ledger.log._writer.signer = unendorsed_signer
    index = ledger.log._writer.commit_entry(
        encode_control(endorse_key(unendorsed_signer, unendorsed_signer.verifier, get_checkpoint(ledger)))
    )
    assert ledger.verify_log().first_bad == index


def cosign_checkpoint(ledger, *witnesses):
    note = ledger.reader.get_checkpoint().encode()
    ledger.log.store_cosigned_checkpoint(
        add_signatures(
            note,
            b"".join(witness.make_signature_line(note, ledger.now // NS_PER_SECOND) for witness in witnesses),
        )
    )


@pytest.fixture
def witnesses():
    return [Cosigner(f"example.com/witness-{number}") for number in range(3)]


def make_witness_policy(witnesses, count):
    return WitnessPolicy.from_keys([str(witness.verifier) for witness in witnesses], count)


def test_verify_reports_prefix_cosigned_by_quorum(ledger, witnesses):
    assert ledger.verify_log(witnesses=make_witness_policy(witnesses, 1)).status == "failed"
    ledger.add_event()
    cosign_checkpoint(ledger, *witnesses[:2])
    ledger.add_event()
    cosign_checkpoint(ledger, witnesses[0])
    export = ledger.export_log()
    for count, status, witnessed in [(1, "ok", 3), (2, "ok", 2), (3, "failed", 0)]:
        policy = make_witness_policy(witnesses, count)
        for verdict in (
            ledger.verify_log(witnesses=policy),
            verify_path(export, ledger.first_key, None, policy),
        ):
            assert (verdict.status, verdict.witnessed) == (status, witnessed)
    assert any(
        "from entry 2 on" in line
        for line in ledger.verify_log(witnesses=make_witness_policy(witnesses, 2)).unchecked
    )
    assert any("cosignatures" in line for line in ledger.verify_log().unchecked)
    (export / "cosigned/0").write_bytes((export / "cosigned/0").read_bytes().replace(b"\n2\n", b"\n1\n"))
    assert verify_path(export, ledger.first_key).status == "failed"


def test_store_cosigned_checkpoint_rejects_other_key(ledger):
    with pytest.raises(CorruptDataError):
        ledger.log.store_cosigned_checkpoint(
            get_checkpoint(ledger).to_signed_note(Signer.generate_key(get_checkpoint(ledger).origin))
        )


def test_verify_rejects_retirement_dated_after_cosignature(ledger, witnesses):
    ledger.set_policy(audit=30)
    ledger.add_event()
    ledger.advance_clock(31)
    (retirement,) = ledger.log.retire_entries(**ADMIN_KWARGS).entries
    ledger.now -= 31 * SECONDS_PER_DAY * NS_PER_SECOND
    cosign_checkpoint(ledger, *witnesses)
    assert ledger.verify_log().status == "ok"
    assert ledger.verify_log(witnesses=make_witness_policy(witnesses, 2)).first_bad == retirement
