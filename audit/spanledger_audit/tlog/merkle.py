"""The Merkle tree of RFC 6962: hashes, and proofs of inclusion and consistency. No I/O."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Protocol

from spanledger_audit.tlog.errors import InvalidProofError
from spanledger_common.errors import InvalidInputError

HASH_BYTES = 32
EMPTY_ROOT = sha256().digest()

type LeafRange = tuple[int, int]  # a half-open range of leaf indexes


class HashReader(Protocol):
    def read_hash(self, level: int, index: int, /) -> bytes:
        """Return the root of the complete subtree of 2**level leaves that starts at leaf index * 2**level."""


def hash_leaf(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry).digest()


def hash_node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def hash_pairs(hashes: Sequence[bytes]) -> list[bytes]:
    """Return the parent of each pair in `hashes`, whose length must be even."""
    pairs = iter(hashes)
    return [sha256(b"\x01" + left + right).digest() for left, right in zip(pairs, pairs, strict=True)]


def iter_complete_subtrees(start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the level and index of each complete subtree in a node's leaf range, from left to right."""
    while start < end:
        level = (end - start).bit_length() - 1
        yield level, start >> level
        start += 1 << level


def hash_subtrees(hashes: Sequence[bytes]) -> bytes:
    """Return the root over the `hashes` of complete subtrees of decreasing size."""
    if not hashes:
        return EMPTY_ROOT
    root = hashes[-1]
    for left in reversed(hashes[:-1]):
        root = hash_node(left, root)
    return root


def compute_root_hash(size: int, reader: HashReader) -> bytes:
    return _compute_node_hash((0, size), reader)


def prove_inclusion(index: int, size: int, reader: HashReader) -> list[bytes]:
    if not 0 <= index < size:
        raise InvalidInputError(f"a tree of {size} entries has no entry {index}")
    return [_compute_node_hash(sibling, reader) for sibling in _get_sibling_ranges((index, index + 1), size)]


def check_inclusion(proof: Sequence[bytes], index: int, size: int, leaf: bytes, root: bytes) -> None:
    """Raise InvalidProofError unless the hash `leaf` is at `index` in the tree with `size` and `root`."""
    if not 0 <= index < size:
        raise InvalidProofError(f"a tree of {size} entries has no entry {index}")
    siblings = _get_sibling_ranges((index, index + 1), size)
    _check_proof_lengths(proof, len(siblings), leaf)
    computed_root = leaf
    for (start, _), sibling in zip(siblings, proof, strict=True):
        computed_root = (
            hash_node(sibling, computed_root) if start < index else hash_node(computed_root, sibling)
        )
    if computed_root != root:
        raise InvalidProofError(f"the proof of entry {index} does not lead to the root of the tree of {size}")


def prove_consistency(old_size: int, size: int, reader: HashReader) -> list[bytes]:
    if not 0 <= old_size <= size:
        raise InvalidInputError(f"a tree of {size} entries cannot extend one of {old_size}")
    if old_size in (0, size):
        return []
    last_subtree = _get_last_subtree(old_size)
    # RFC 6962, 2.1.2: where the last subtree is the whole old tree, the verifier has its hash already.
    nodes = [last_subtree] if last_subtree[0] else []
    return [_compute_node_hash(node, reader) for node in nodes + _get_sibling_ranges(last_subtree, size)]


def check_consistency(proof: Sequence[bytes], old_size: int, old_root: bytes, size: int, root: bytes) -> None:
    """Raise InvalidProofError unless the old tree, which may be empty, is a prefix of the new one."""
    if not 0 <= old_size <= size:
        raise InvalidProofError(f"a tree of {size} entries cannot extend one of {old_size}")
    if old_size in (0, size):
        _check_proof_lengths(proof, 0, root)
        is_consistent = (old_size > 0 or old_root == EMPTY_ROOT) and (old_size < size or old_root == root)
    else:
        is_consistent = _compute_old_and_new_roots(proof, old_size, old_root, size) == (old_root, root)
    if not is_consistent:
        raise InvalidProofError(f"the tree of {size} entries does not extend the given tree of {old_size}")


def _compute_old_and_new_roots(
    proof: Sequence[bytes], old_size: int, old_root: bytes, size: int
) -> tuple[bytes, bytes]:
    last_subtree = _get_last_subtree(old_size)
    siblings = _get_sibling_ranges(last_subtree, size)
    _check_proof_lengths(proof, len(siblings) + bool(last_subtree[0]), old_root)
    old_hash, *path = proof if last_subtree[0] else (old_root, *proof)
    new_hash = old_hash
    for (start, _), sibling in zip(siblings, path, strict=True):
        if start < old_size:
            old_hash, new_hash = hash_node(sibling, old_hash), hash_node(sibling, new_hash)
        else:
            new_hash = hash_node(new_hash, sibling)
    return old_hash, new_hash


def _get_last_subtree(size: int) -> LeafRange:
    return size - (size & -size), size


def _get_sibling_ranges(node: LeafRange, size: int) -> list[LeafRange]:
    """Return the leaf ranges of the sibling nodes on the path from `node` up to the root."""
    siblings = []
    start, end = 0, size
    while (start, end) != node:
        split = start + (1 << ((end - start - 1).bit_length() - 1))
        if node[0] < split:
            siblings.append((split, end))
            end = split
        else:
            siblings.append((start, split))
            start = split
    return siblings[::-1]


def _compute_node_hash(node: LeafRange, reader: HashReader) -> bytes:
    return hash_subtrees([reader.read_hash(level, index) for level, index in iter_complete_subtrees(*node)])


def _check_proof_lengths(proof: Sequence[bytes], expected_length: int, initial_hash: bytes) -> None:
    if len(proof) != expected_length:
        raise InvalidProofError(f"the proof has {len(proof)} hashes, expected {expected_length}")
    if any(len(digest) != HASH_BYTES for digest in (initial_hash, *proof)):
        raise InvalidProofError(f"a hash in the proof is not {HASH_BYTES} bytes long")
