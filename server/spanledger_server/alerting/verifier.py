"""Verifies logs in a low-priority worker process, so that verification does not delay ingest."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from spanledger_audit.verify import Verdict, verify_store
from spanledger_common.errors import NotFoundError, UnavailableError
from spanledger_common.workers import WorkerProcess, collect_garbage_rarely

WORKER_NICENESS = 10  # on a busy core the worker still gets a tenth of the time, so it finishes


class CachedVerdict(Struct, frozen=True):
    verdict: Verdict
    files_digest: bytes | None = None  # set if the log passed and its files did not change meanwhile


class BackgroundVerifier:
    """Verifies any number of logs in one process, which starts with the first log and exits on `close`."""

    def __init__(self) -> None:
        self._worker = WorkerProcess("log verifier", _create_handler, niceness=WORKER_NICENESS)

    def close(self) -> None:
        self._worker.close()

    def verify_log(self, directory: Path, previous: CachedVerdict | None) -> CachedVerdict:
        """Verify the log in `directory`, or return `previous` if the log's files have the same digest."""
        try:
            return self._worker.send_request((directory, previous))
        except UnavailableError as error:
            return CachedVerdict(Verdict("inconclusive", str(error)))


def _create_handler() -> Callable[[tuple[Path, CachedVerdict | None]], CachedVerdict]:
    collect_garbage_rarely()
    return lambda request: _verify_log(*request)


def _verify_log(directory: Path, previous: CachedVerdict | None) -> CachedVerdict:
    digest = _hash_files(directory)
    if previous and digest and digest == previous.files_digest:
        return previous
    try:
        verdict = verify_store(directory)
    except NotFoundError as error:
        verdict = Verdict("failed", str(error))
    is_reusable = verdict.status == "ok" and digest == _hash_files(directory)
    return CachedVerdict(verdict, digest if is_reusable else None)


def _hash_files(directory: Path) -> bytes | None:
    """Return a digest of the files in `directory`, or None if one cannot be read.

    Never call this in the server process: closing a database file releases the process's SQLite locks on it.
    """
    digest = hashlib.sha256()
    try:
        for path in sorted(directory.iterdir()):
            with path.open("rb") as file:
                digest.update(bytes(path) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return None  # verify_store reports the cause
    return digest.digest()
