"""A proof file proves selected entries to someone who has only the log's verifier key."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from spanledger_audit.model.integrity import check_parts
from spanledger_audit.model.leaves import EntryRow
from spanledger_audit.model.log_state import LogState, group_retirements_by_tile, strip_retired_parts
from spanledger_audit.store.database import open_store
from spanledger_audit.store.reader import LogReader
from spanledger_audit.tlog import TILE_WIDTH, prove_inclusion
from spanledger_common.errors import CorruptDataError, InconclusiveError, NotFoundError
from spanledger_common.versions import check_format_version

PROOF_FORMAT = "spanledger-proof"
PROOF_VERSION = 1
MAX_PROOF_BYTES = 1 << 30


class ProofEntry(Struct, omit_defaults=True, forbid_unknown_fields=True):
    index: int
    leaf: bytes
    hashes: list[bytes]
    # Text, not nested JSON, so that reformatting the file cannot change the signed bytes.
    facts: str | None = None
    identities: str | None = None

    def to_row(self) -> EntryRow:
        facts, identities = (
            None if part is None else part.encode() for part in (self.facts, self.identities)
        )
        return self.index, self.leaf, facts, identities


class _Header(Struct):
    format: str
    version: int


class Proof(_Header, forbid_unknown_fields=True):
    checkpoint: str
    entries: list[ProofEntry]
    context: list[ProofEntry]  # the leaves of the key entries, and of the retirements that cover absent parts


def prove_entries(reader: LogReader, indexes: Iterable[int]) -> bytes:
    """Return a proof file for the entries at `indexes`, under the log's current checkpoint."""
    with open_store(reader.directory) as store:
        log_state, tile_reader = LogState.from_entries(store), store.make_tile_reader()
        retired_by_tile = group_retirements_by_tile(log_state.retirements)

        def prove_row(row: EntryRow) -> ProofEntry:
            check_parts(row)
            index, leaf, *parts = row
            facts, identities = (part and part.decode() for part in parts)
            return ProofEntry(
                index,
                leaf,
                prove_inclusion(index, store.size, tile_reader),
                facts or None,
                identities or None,
            )

        entries: list[ProofEntry] = []
        context_indexes = {key.index for key in log_state.key_entries}
        for index in sorted(set(indexes)):
            retired_ranges = [
                (retirement, range(index, index + 1))
                for retirement, retired_range in retired_by_tile.get(index // TILE_WIDTH, ())
                if index in retired_range
            ]
            context_indexes.update(retirement.index for retirement, _ in retired_ranges)
            entries += map(prove_row, strip_retired_parts([store.read_row(index)], retired_ranges))
        if not entries:
            raise NotFoundError("no event matches, so there is nothing to prove")
        context = [
            prove_row((index, store.read_row(index)[1], None, None)) for index in sorted(context_indexes)
        ]
        return (
            msgspec.json.encode(
                Proof(PROOF_FORMAT, PROOF_VERSION, store.checkpoint.decode(), entries, context)
            )
            + b"\n"
        )


def read_proof(path: Path) -> Proof:
    """Parse the proof file at `path`, without verifying it."""
    with path.open("rb") as file:
        data = file.read(MAX_PROOF_BYTES).removeprefix(b"\xef\xbb\xbf")
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != PROOF_FORMAT:
            raise ValueError(f"its format is not {PROOF_FORMAT}")
        check_format_version(path, header.version, PROOF_VERSION)
        if header.version < 1:
            raise InconclusiveError(f"{path} has the unknown format version {header.version}")
        return msgspec.json.decode(data, type=Proof)
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(f"{path} is not a proof: {error}") from None
