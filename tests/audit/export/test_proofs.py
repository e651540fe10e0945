import json

import pytest

from spanledger_audit.evidence.proof_selection import build_proof
from spanledger_audit.store.reader import EntryFilter
from spanledger_audit.verify import verify_path
from spanledger_common.errors import NotFoundError
from tests.support.ledger import ADMIN_KWARGS


@pytest.fixture
def proof(ledger):
    for _ in range(3):
        ledger.add_events(100, run_id="bystander", actor="bystander")
        ledger.add_event(run_id="run", tool="delete", actor="ann")
    return json.loads(build_proof(ledger.reader, EntryFilter(run="run")))


def verify_proof(ledger, proof, **options):
    (ledger.base_directory / "proof").write_bytes(
        proof if isinstance(proof, bytes) else json.dumps(proof).encode()
    )
    return verify_path(ledger.base_directory / "proof", ledger.first_key, **options)


def test_run_proof_excludes_other_runs_and_survives_reformatting(ledger, proof):
    assert "bystander" not in json.dumps(proof)
    verdict = verify_proof(
        ledger, b"\xef\xbb\xbf" + json.dumps(proof, indent=2).replace("\n", "\r\n").encode()
    )
    assert (verdict.status, verdict.intact, verdict.size) == ("ok", 3, 304)
    assert any("completeness" in line for line in verdict.unchecked)


def test_proof_selects_event_by_id(ledger):
    ledger.add_event("selected")
    ledger.add_event()
    assert verify_proof(ledger, build_proof(ledger.reader, EntryFilter(event_id="selected"))).intact == 1
    with pytest.raises(NotFoundError):
        build_proof(ledger.reader, EntryFilter(run="unknown"))


CHANGES = {
    "facts": lambda proof: proof["entries"][1].update(
        facts=proof["entries"][1]["facts"].replace("delete", "list")
    ),
    "no identities": lambda proof: proof["entries"][1].pop("identities"),
    "index": lambda proof: proof["entries"][1].update(index=150),
    "negative index": lambda proof: proof["entries"][0].update(index=-1),
    "leaf": lambda proof: proof["entries"][1].update(leaf=""),
    "hashes": lambda proof: proof["entries"][1]["hashes"].pop(),
    "repeated": lambda proof: proof["entries"].append(proof["entries"][-1]),
    "reordered": lambda proof: proof["entries"].reverse(),
    "no entries": lambda proof: proof["entries"].clear(),
    "no key": lambda proof: proof["context"].clear(),
    "checkpoint": lambda proof: proof.update(checkpoint=proof["checkpoint"].replace("\n304\n", "\n305\n")),
    "a claim": lambda proof: proof.update(approved=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_modified_proof_fails(ledger, proof, change):
    CHANGES[change](proof)
    assert verify_proof(ledger, proof).status == "failed"


@pytest.mark.parametrize(
    "data", [b"", b"\xff\x00", b"[]", b'{"a":' * 100_000, b'{"format":"x","version":1}'], ids=len
)
def test_malformed_proof_fails(ledger, data):
    assert verify_proof(ledger, data).status == "failed"


def test_newer_proof_version_is_inconclusive(ledger, proof):
    assert verify_proof(ledger, proof | {"version": 2, "more": 1}).exit_code == 3


def test_proof_is_inconclusive_for_checkpoint_of_other_size(ledger, proof):
    assert verify_proof(ledger, proof, checkpoint=ledger.reader.get_checkpoint().encode()).status == "ok"
    ledger.add_event()
    assert verify_proof(ledger, proof, checkpoint=ledger.reader.get_checkpoint().encode()).exit_code == 3


def test_proof_of_erased_run_shows_retirement(ledger, proof):
    ledger.log.erase_run("run", **ADMIN_KWARGS)
    assert verify_proof(ledger, build_proof(ledger.reader, EntryFilter(run="run"))).retired == 3
