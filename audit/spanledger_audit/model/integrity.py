"""Checks a tile's entries against its hashes, and their parts against their commitments."""

from hashlib import sha256

from spanledger_audit.model.entries import VerifiableStore
from spanledger_audit.model.leaves import (
    COMMITMENTS_SLICE,
    LEAF_FIXED_BYTES,
    LEAF_VERSION,
    CorruptEntryError,
    EntryRow,
    compute_commitment,
)
from spanledger_audit.tlog import HASH_BYTES, Tile, hash_leaf
from spanledger_common.errors import CorruptDataError


def check_tile(entries: VerifiableStore, tile: Tile) -> tuple[list[EntryRow], list[bytes], bool]:
    """Check a level-0 `tile`. Return its rows, their leaf hashes, and whether no row lacks a body."""
    rows, stored_hashes = entries.read_rows(tile.start, tile.start + tile.width), entries.read_tile(tile)
    hashes = [sha256(b"\x00" + row[1]).digest() for row in rows]
    hashes_match = len(rows) == tile.width and b"".join(hashes) == stored_hashes
    # The common case, in one comprehension for speed. The loop below locates an error.
    if hashes_match and not [
        index
        for index, leaf, facts, identities in rows
        if not (
            facts
            and identities
            and sha256(facts).digest() + sha256(identities).digest() == leaf[COMMITMENTS_SLICE]
        )
    ]:
        return rows, hashes, True
    rows_by_index = {row[0]: row for row in rows}
    for offset, index in enumerate(range(tile.start, tile.start + tile.width)):
        if index not in rows_by_index:
            raise CorruptEntryError(index, "is missing")
        if (
            not hashes_match
            and hash_leaf(rows_by_index[index][1])
            != stored_hashes[offset * HASH_BYTES : (offset + 1) * HASH_BYTES]
        ):
            raise CorruptEntryError(
                index, "does not match its hash in the tree: it was changed, moved or replaced"
            )
        check_parts(rows_by_index[index])
    if len(rows) > tile.width:
        raise CorruptEntryError(rows[-1][0], "was added: the checkpoint does not cover it")
    if not hashes_match:
        raise CorruptDataError(f"{tile.path} has more hashes than the checkpoint covers")
    return rows, hashes, False


def check_parts(row: EntryRow) -> None:
    """Check the parts that `row` has against the commitments in its leaf."""
    index, leaf, facts, identities = row
    if leaf and leaf[0] != LEAF_VERSION:
        return  # its layout is unknown; the verifier reports that after checking the signature
    if len(leaf) < LEAF_FIXED_BYTES:
        raise CorruptEntryError(index, "has a truncated leaf")
    commitments = leaf[COMMITMENTS_SLICE]
    for name, part, offset in (("facts", facts, 0), ("identities", identities, HASH_BYTES)):
        if part is not None and compute_commitment(part) != commitments[offset : offset + HASH_BYTES]:
            raise CorruptEntryError(index, f"has {name} that differ from what was signed")
