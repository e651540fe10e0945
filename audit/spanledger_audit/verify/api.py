"""The verifier's entry points."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from threading import Event
from typing import Protocol

from spanledger_audit.events import RecordedEvent
from spanledger_audit.export.directory import ExportStore
from spanledger_audit.export.proofs import read_proof
from spanledger_audit.model.entries import ProgressCallback, VerifiableStore
from spanledger_audit.store.database import open_store
from spanledger_audit.store.reader import EntryDecoder
from spanledger_audit.store.schema import LOG_FILE
from spanledger_audit.tlog import WitnessPolicy, peek_checkpoint
from spanledger_audit.verify.indexes import check_indexes
from spanledger_audit.verify.log_verifier import LogVerifier
from spanledger_audit.verify.parallel import WorkerPoolGetter
from spanledger_audit.verify.proof import check_proof
from spanledger_audit.verify.scan import ChunkConsumer
from spanledger_audit.verify.verdict import TrustAnchors, Verdict
from spanledger_common.errors import InconclusiveError, InvalidInputError, NotFoundError
from spanledger_common.files import translate_os_errors


class ReadChunks(Protocol):
    def __call__[T](
        self, consume: ChunkConsumer[T], get_pool: WorkerPoolGetter | None = None, /
    ) -> Iterator[T]:
        """Yield the result of `consume` for each chunk of a log. Workers may call it for discarded chunks."""


type VerifiedRows = AbstractContextManager[tuple[EntryDecoder, ReadChunks]]


def verify_store(
    directory: Path,
    key: str | None = None,
    checkpoint: bytes | None = None,
    witnesses: WitnessPolicy | None = None,
    progress: ProgressCallback | None = None,
) -> Verdict:
    """Verify the log in `directory`, which may be open for writing.

    `key` pins the verifier key, `checkpoint` is a saved one that the log must extend, and `witnesses` is the
    policy that its cosignatures must meet.
    """
    trust, verdict = TrustAnchors.from_inputs(key, checkpoint, witnesses), Verdict()
    with verdict.capture_errors(), _open_checked_store(directory) as store:
        LogVerifier(store, trust, verdict, progress).verify_log()
    if verdict.peer_keys:
        verdict.unchecked.append("the logs of the other collectors: verify each, or their exports together")
    return verdict


def verify_path(
    path: Path,
    key: str | None,
    checkpoint: bytes | None = None,
    witnesses: WitnessPolicy | None = None,
    progress: ProgressCallback | None = None,
    verdict: Verdict | None = None,
) -> Verdict:
    """Verify an export, a backup or a proof file. `key` is required, since anyone can create one."""
    if not path.exists():
        raise NotFoundError(f"{path} does not exist")
    trust, verdict = TrustAnchors.from_inputs(_require_key(key), checkpoint, witnesses), verdict or Verdict()
    with verdict.capture_errors(), translate_os_errors(path):
        if path.is_dir():
            with _open_checked_directory(path) as entries:
                LogVerifier(entries, trust, verdict, progress).verify_log()
        else:
            check_proof(read_proof(path), trust, verdict)
    return verdict


@contextmanager
def open_verified_rows(
    directory: Path, key: str | None, verdict: Verdict | None = None, progress: ProgressCallback | None = None
) -> Iterator[tuple[EntryDecoder, ReadChunks]]:
    """Read the rows of a store or an export in the same pass that verifies them.

    Read every chunk, and trust none until the block has exited without CorruptDataError or InconclusiveError.
    A store's indexes are neither used nor checked.
    """
    is_store = _is_store(directory)
    trust = TrustAnchors.from_inputs(key if is_store else _require_key(key), None, None)
    reopen = partial(open_store if is_store else _open_export, directory)
    with (
        translate_os_errors(directory),
        open_store(directory) if is_store else _open_checked_directory(directory) as entries,
    ):
        verifier = LogVerifier(entries, trust, verdict or Verdict(), progress, reopen)
        try:
            yield EntryDecoder(entries), verifier.read_chunks
        except InconclusiveError:
            # An entry that appears to have a newer format may have been tampered with.
            LogVerifier(entries, trust, Verdict(), progress).verify_log()
            raise
        verifier.finish_verification()


def verified_events(
    directory: Path,
    key: str | None = None,
    verdict: Verdict | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[RecordedEvent]:
    """Yield the events of a store or an export while verifying it. Trust none until the iterator ends."""
    with open_verified_rows(directory, key, verdict, progress) as (decoder, read_chunks):
        for tiles in read_chunks(list):
            for entry in map(decoder.decode_row, chain.from_iterable(tiles)):
                if isinstance(entry, RecordedEvent):
                    yield entry


def read_origin(directory: Path) -> str:
    """Return the origin of a store or an export, unverified."""
    if not directory.is_dir():
        raise InvalidInputError(f"{directory} is not an export: a proof is verified by itself, with one key")
    with translate_os_errors(directory):
        if not _is_store(directory):
            return peek_checkpoint(ExportStore(directory).checkpoint).origin
        with open_store(directory) as store:
            return peek_checkpoint(store.checkpoint).origin


def _require_key(key: str | None) -> str:
    if not key:
        raise InvalidInputError("verifying an export or a proof needs the log's key, given with --key")
    return key


def _is_store(directory: Path) -> bool:
    # A store that was added to an export must not be verified instead of the export.
    return {path.name.partition("-")[0] for path in directory.iterdir()} == {LOG_FILE}


@contextmanager
def _open_export(directory: Path) -> Iterator[VerifiableStore]:
    with translate_os_errors(directory):
        yield ExportStore(directory)


@contextmanager
def _open_checked_directory(directory: Path) -> Iterator[VerifiableStore]:
    """Open a store or an export. On exit, raise if it contains anything that its entries do not explain."""
    if _is_store(directory):
        with _open_checked_store(directory) as store:
            yield store
    else:
        export = ExportStore(directory)
        yield export
        export.reject_unexpected_files()


@contextmanager
def _open_checked_store(directory: Path) -> Iterator[VerifiableStore]:
    """Open a store, and check its indexes in another thread meanwhile."""
    cancelled = Event()
    with ThreadPoolExecutor(1) as pool, open_store(directory) as store:
        index_check = pool.submit(check_indexes, directory, cancelled)
        try:
            yield store
            index_check.result()
        finally:
            cancelled.set()
