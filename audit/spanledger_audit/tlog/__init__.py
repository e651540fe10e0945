"""A transparency log in the C2SP formats. Start with `merkle`, then `checkpoint` and `tiles`.

The client in `witness` needs an HTTP library, so it is not imported here.
"""

from spanledger_audit.tlog.checkpoint import Checkpoint, open_checkpoint, peek_checkpoint
from spanledger_audit.tlog.errors import (
    InvalidProofError,
    InvalidSignatureError,
    MalformedDataError,
    MalformedNoteError,
    QuorumNotMetError,
    UnknownKeyError,
    WitnessConflictError,
)
from spanledger_audit.tlog.frontier import Frontier, TileHash
from spanledger_audit.tlog.keys import Signer, Verifier
from spanledger_audit.tlog.merkle import (
    EMPTY_ROOT,
    HASH_BYTES,
    HashReader,
    check_consistency,
    check_inclusion,
    compute_root_hash,
    hash_leaf,
    hash_node,
    prove_consistency,
    prove_inclusion,
)
from spanledger_audit.tlog.note import Note, add_signatures, open_note, sign_note, split_note
from spanledger_audit.tlog.policy import Witness, WitnessPolicy
from spanledger_audit.tlog.tiles import (
    ENTRY_BUNDLE_LEVEL,
    MAX_ENTRY_BYTES,
    TILE_WIDTH,
    Tile,
    TileReader,
    decode_bundle,
    encode_bundle,
    iter_tiles,
)

__all__ = [
    "EMPTY_ROOT",
    "ENTRY_BUNDLE_LEVEL",
    "HASH_BYTES",
    "MAX_ENTRY_BYTES",
    "TILE_WIDTH",
    "Checkpoint",
    "Frontier",
    "HashReader",
    "InvalidProofError",
    "InvalidSignatureError",
    "MalformedDataError",
    "MalformedNoteError",
    "Note",
    "QuorumNotMetError",
    "Signer",
    "Tile",
    "TileHash",
    "TileReader",
    "UnknownKeyError",
    "Verifier",
    "Witness",
    "WitnessConflictError",
    "WitnessPolicy",
    "add_signatures",
    "check_consistency",
    "check_inclusion",
    "compute_root_hash",
    "decode_bundle",
    "encode_bundle",
    "hash_leaf",
    "hash_node",
    "iter_tiles",
    "open_checkpoint",
    "open_note",
    "peek_checkpoint",
    "prove_consistency",
    "prove_inclusion",
    "sign_note",
    "split_note",
]
