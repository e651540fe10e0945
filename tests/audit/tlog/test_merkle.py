import json
import random
from base64 import b64decode

import pytest

from spanledger_audit import tlog
from spanledger_common.errors import InvalidInputError
from tests.support.shared import require_shared_path
from tests.support.tlog import MemoryLog

LOG = MemoryLog(70)


def is_accepted(check, *arguments):
    try:
        check(*arguments)
    except tlog.InvalidProofError:
        return False
    return True


def flip_bit(digest):
    return bytes([digest[0] ^ 1]) + digest[1:]


def iter_corrupt_proofs(proof):
    for index, digest in enumerate(proof):
        yield [*proof[:index], flip_bit(digest), *proof[index + 1 :]]
        yield proof[:index] + proof[index + 1 :]
    yield [*proof, tlog.EMPTY_ROOT]


def test_check_inclusion_accepts_every_proof_and_rejects_corrupt_ones():
    for size in range(1, len(LOG.leaves) + 1):
        root = tlog.compute_root_hash(size, LOG)
        assert root == LOG.compute_root(size)
        for index, leaf in enumerate(LOG.leaves[:size]):
            proof = tlog.prove_inclusion(index, size, LOG)
            tlog.check_inclusion(proof, index, size, leaf, root)
            assert not is_accepted(tlog.check_inclusion, proof, index ^ 1, size, leaf, root)
            assert not is_accepted(tlog.check_inclusion, proof, index, size, flip_bit(leaf), root)
            assert not any(
                is_accepted(tlog.check_inclusion, corrupt_proof, index, size, leaf, root)
                for corrupt_proof in iter_corrupt_proofs(proof)
            )


def test_check_consistency_accepts_every_proof_and_rejects_corrupt_ones():
    for size in range(len(LOG.leaves) + 1):
        root = LOG.compute_root(size)
        for old_size in range(size + 1):
            proof, old_root = tlog.prove_consistency(old_size, size, LOG), LOG.compute_root(old_size)
            tlog.check_consistency(proof, old_size, old_root, size, root)
            assert not is_accepted(tlog.check_consistency, proof, old_size, flip_bit(old_root), size, root)
            assert is_accepted(tlog.check_consistency, proof, old_size, old_root, size, flip_bit(root)) == (
                0 == old_size < size
            )
            assert not any(
                is_accepted(tlog.check_consistency, corrupt_proof, old_size, old_root, size, root)
                for corrupt_proof in iter_corrupt_proofs(proof)
            )


def test_check_inclusion_rejects_bytes_moved_between_hashes():
    left, right = LOG.leaves[:2]
    assert not is_accepted(tlog.check_inclusion, [right[1:]], 0, 2, left + right[:1], LOG.compute_root(2))


@pytest.mark.parametrize(
    ("prove", "position"),
    [(tlog.prove_inclusion, 5), (tlog.prove_inclusion, -1), (tlog.prove_consistency, 6)],
)
def test_prove_rejects_position_outside_tree(prove, position):
    with pytest.raises(InvalidInputError, match="tree of 5"):
        prove(position, 5, LOG)


def load_vectors(name):
    cases = json.loads(require_shared_path("vectors", name).read_text())
    assert len(cases) == 98
    return [(case, [b64decode(digest) for digest in case["proof"] or ()]) for case in cases]


def test_check_inclusion_matches_public_vectors():
    for case, proof in load_vectors("merkle-inclusion.json"):
        arguments = case["leafIdx"], case["treeSize"], b64decode(case["leafHash"]), b64decode(case["root"])
        assert is_accepted(tlog.check_inclusion, proof, *arguments) != case["wantErr"], case["file"]


def test_check_consistency_matches_public_vectors():
    for case, proof in load_vectors("merkle-consistency.json"):
        arguments = case["size1"], b64decode(case["root1"]), case["size2"], b64decode(case["root2"])
        # One case expects two equal roots of 12 bytes to pass. We require 32.
        expects_error = (
            case["wantErr"] or case["file"] == "additional/sizes-are-equal-one-and-proof-is-empty.json"
        )
        assert is_accepted(tlog.check_consistency, proof, *arguments) != expects_error, case["file"]


def test_frontier_computes_root_in_any_batching():
    log, rng = MemoryLog(1500), random.Random(1)
    frontier = tlog.Frontier()
    assert frontier.compute_root() == tlog.EMPTY_ROOT
    while frontier.size < len(log.leaves):
        frontier.append_hashes(log.leaves[frontier.size :][: rng.choice([0, 1, 2, 3, 7, 64, 100])])
        assert frontier.compute_root() == log.compute_root(frontier.size)
        assert frontier.hashes == tlog.Frontier.from_reader(frontier.size, log).hashes


def test_frontier_rejects_hashes_of_other_size():
    with pytest.raises(tlog.MalformedDataError, match="tree of 3"):
        tlog.Frontier(3, [tlog.EMPTY_ROOT])
