"""Verifies a whole log, from a store or an export, one chunk at a time."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat

from spanledger_audit.model.controls import SECONDS_PER_DAY
from spanledger_audit.model.entries import ProgressCallback, VerifiableStore, split_range
from spanledger_audit.model.key_chain import KeyChain
from spanledger_audit.model.leaves import NS_PER_SECOND, CorruptEntryError
from spanledger_audit.model.log_state import LogState
from spanledger_audit.tlog import (
    HASH_BYTES,
    TILE_WIDTH,
    Checkpoint,
    Frontier,
    QuorumNotMetError,
    Tile,
    compute_root_hash,
    iter_tiles,
    peek_checkpoint,
)
from spanledger_audit.tlog.policy import NO_QUORUM
from spanledger_audit.tlog.tiles import TILE_HEIGHT
from spanledger_audit.verify.deletions import DeletionVerifier
from spanledger_audit.verify.parallel import WorkerPoolGetter
from spanledger_audit.verify.scan import ChunkConsumer, ChunkScan, StoreOpener, scan_in_worker
from spanledger_audit.verify.verdict import TrustAnchors, Verdict
from spanledger_common.errors import CorruptDataError, InconclusiveError

WITNESS_CLOCK_SKEW_SECONDS = SECONDS_PER_DAY
CHUNK_ENTRIES = 32 * TILE_WIDTH
PARALLEL_MIN_ENTRIES = 40_000  # below this, starting worker processes costs more than it saves


class LogVerifier:
    """Verifies `entries` against `trust`, fills in `verdict`, and raises on the first error.

    Call `verify_log`, or exhaust `read_chunks` and then call `finish_verification`. `reopen` opens the same
    log in a worker process.
    """

    def __init__(
        self,
        entries: VerifiableStore,
        trust: TrustAnchors,
        verdict: Verdict,
        progress: ProgressCallback | None,
        reopen: StoreOpener | None = None,
    ) -> None:
        self._entries, self._reopen, self._trust = entries, reopen, trust
        self._verdict, self._progress = verdict, progress
        self._log_state = LogState()
        self._frontier = Frontier()
        self._upper_tile_hashes: dict[int, bytearray] = defaultdict(bytearray)  # by tile level
        self._merged_scan = ChunkScan(0, 0)  # the combined result of the chunks read so far

    def verify_log(self) -> None:
        deque(self.read_chunks(lambda _: None), 0)
        self.finish_verification()

    def read_chunks[T](
        self, consume: ChunkConsumer[T], get_pool: WorkerPoolGetter | None = None
    ) -> Iterator[T]:
        """Yield the result of `consume` for each chunk in order, using workers for a large log.

        The results are authentic only once `finish_verification` has returned.
        """
        checkpoint = peek_checkpoint(self._entries.checkpoint)
        self._verdict.origin, self._verdict.size = checkpoint.origin, checkpoint.size
        worker_results: Iterator[tuple[ChunkScan, T] | None] = repeat(None)
        if get_pool and self._reopen and checkpoint.size >= PARALLEL_MIN_ENTRIES:
            worker_results = get_pool().map_requests(
                partial(scan_in_worker, self._reopen, consume, chunk)
                for chunk in split_range(0, checkpoint.size, CHUNK_ENTRIES)
            )
        chunks = split_range(0, checkpoint.size, CHUNK_ENTRIES)
        for (start, stop), worker_result in zip(chunks, worker_results, strict=False):
            # A worker cannot compare its first received time with the previous chunk's last.
            if worker_result and worker_result[0].first_prefix >= self._merged_scan.last_prefix:
                scan, result = worker_result
            else:
                scan = ChunkScan(start, stop, self._merged_scan.last_prefix)
                result = scan.scan_entries(self._entries, consume)
            self._merge_scan(scan)
            yield result
            if self._progress:
                self._progress(stop, checkpoint.size)

    def finish_verification(self) -> None:
        """Check the root, keys, saved checkpoint, witnesses and deletions, after `read_chunks` has ended."""
        self._check_tree()
        unsupported_reason = self._merged_scan.unsupported_reason
        for index, leaf in self._merged_scan.controls:
            try:
                self._log_state.apply_control(index, leaf)
            except InconclusiveError as error:
                unsupported_reason = unsupported_reason or f"entry {index}: {error}"
            except CorruptEntryError:
                if not unsupported_reason:  # otherwise it may depend on the unsupported entry
                    raise
        if unsupported_reason and not self._log_state.key_entries:
            raise InconclusiveError(unsupported_reason)
        chain = KeyChain(self._log_state.key_entries)
        self._trust.check_signature(chain, self._entries.checkpoint, self._verdict)
        for rotation_checkpoint in chain.rotation_checkpoints:
            self._require_prefix(rotation_checkpoint, "the tree that was signed at a key change")
        if saved_checkpoint := self._trust.verify_saved_checkpoint(chain, self._entries.size, self._verdict):
            self._require_prefix(saved_checkpoint, "the saved checkpoint")
        self._check_witnesses(chain)
        if unsupported_reason:  # raised only now, so that a forged entry fails the checks above
            raise InconclusiveError(unsupported_reason)
        DeletionVerifier(self._entries, self._log_state, self._verdict).verify_deletions(
            self._merged_scan.incomplete_tiles
        )
        self._report_unchecked()

    def _merge_scan(self, scan: ChunkScan) -> None:
        for level, _, digest in self._frontier.append_hashes(scan.tile_roots, TILE_HEIGHT):
            self._upper_tile_hashes[level] += digest
        self._frontier.append_hashes(scan.last_hashes)
        merged = self._merged_scan
        merged.last_prefix = scan.last_prefix
        merged.controls += scan.controls
        merged.incomplete_tiles |= scan.incomplete_tiles
        merged.unsupported_reason = merged.unsupported_reason or scan.unsupported_reason
        merged.has_unchecked_vault |= scan.has_unchecked_vault

    def _check_tree(self) -> None:
        checkpoint = peek_checkpoint(self._entries.checkpoint)
        for tile in iter_tiles(checkpoint.size):
            if tile.level > 0:
                self._check_upper_tile(tile, self._upper_tile_hashes[tile.level])
        if self._frontier.compute_root() != checkpoint.root:
            raise CorruptDataError(
                "the entries do not lead to the root in the checkpoint: the tree was rewritten"
            )

    def _check_upper_tile(self, tile: Tile, computed_hashes: bytearray) -> None:
        stored_hashes = self._entries.read_tile(tile)
        for offset in range(tile.width):
            position, leaf_count = tile.start + offset, TILE_WIDTH**tile.level
            if (
                stored_hashes[offset * HASH_BYTES :][:HASH_BYTES]
                != computed_hashes[position * HASH_BYTES : (position + 1) * HASH_BYTES]
            ):
                raise CorruptEntryError(
                    position * leaf_count,
                    f"and the {leaf_count - 1} after it do not match their hash in {tile.path}",
                )
        if len(stored_hashes) != tile.width * HASH_BYTES:
            raise CorruptDataError(f"{tile.path} has more hashes than the checkpoint covers")

    def _require_prefix(self, checkpoint: Checkpoint, description: str) -> None:
        if (
            checkpoint.size > self._entries.size
            or compute_root_hash(checkpoint.size, self._entries.make_tile_reader()) != checkpoint.root
        ):
            raise CorruptDataError(f"the log does not extend {description}, of {checkpoint.size} entries")

    def _check_witnesses(self, chain: KeyChain) -> None:
        verdict, policy = self._verdict, self._trust.witnesses
        notes = self._entries.read_cosigned_checkpoints()
        quorum_error = QuorumNotMetError("no witness has cosigned a checkpoint of this log")
        for note in notes:
            checkpoint = chain.verify_checkpoint(note, peek_checkpoint(note).size)
            self._require_prefix(checkpoint, "a cosigned checkpoint")
            try:
                timestamps = policy.check_quorum(note) if policy else {}
            except QuorumNotMetError as error:
                quorum_error = error
                continue
            if timestamps:
                verdict.witnessed = max(verdict.witnessed, checkpoint.size)
                self._reject_postdated_retirements(checkpoint.size, max(timestamps.values()))
        if policy is None:
            verdict.unchecked += ["the witnesses' cosignatures: that needs their keys"] if notes else []
        elif not verdict.witnessed and policy.quorum != NO_QUORUM:
            raise quorum_error
        elif verdict.witnessed < verdict.size:
            verdict.unchecked.append(
                f"a fork from entry {verdict.witnessed} on: no quorum has cosigned those yet"
            )

    def _reject_postdated_retirements(self, size: int, witness_seconds: int) -> None:
        """Reject a scheduled retirement before index `size` that is dated after `witness_seconds`."""
        for retirement in self._log_state.retirements:
            is_scheduled = retirement.control.under not in self._log_state.erasures
            if (
                is_scheduled
                and retirement.index < size
                and retirement.control.as_of // NS_PER_SECOND > witness_seconds + WITNESS_CLOCK_SKEW_SECONDS
            ):
                raise CorruptEntryError(
                    retirement.index, "is a retirement dated after the witnesses had seen it"
                )

    def _report_unchecked(self) -> None:
        unchecked = self._verdict.unchecked
        self._verdict.peer_keys = self._log_state.peer_keys
        if self._merged_scan.has_unchecked_vault:
            unchecked.append("vault content: an export holds none")
        if self._log_state.retirements and not self._verdict.witnessed:
            unchecked.append("the clock by which records were retired: only a witness can bound it")
        unchecked += [
            f"what was logged between a backup and its restoration at entry {index}: the operator waived that"
            for index, restoration in self._log_state.get_restorations()
            if restoration.waived
        ]
