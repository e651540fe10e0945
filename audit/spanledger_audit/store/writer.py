"""The single writer of a log: its lock, its transactions, and its recovery after a failed write."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path

from spanledger_audit.crypto.secrets import SECRETS_FILE, ensure_secrets, load_secrets
from spanledger_audit.model.controls import Genesis, encode_control
from spanledger_audit.model.key_chain import (
    KEY_FILE_GLOB,
    KeyChain,
    generate_signer,
    get_key_path,
    load_signer,
    save_signer,
)
from spanledger_audit.model.leaves import EncodedEntry
from spanledger_audit.model.log_state import LogState
from spanledger_audit.store.appender import LogAppender
from spanledger_audit.store.schema import LOG_DESCRIPTION, LOG_FILE, connect_log_database, initialize_database
from spanledger_audit.tlog import EMPTY_ROOT, Checkpoint, Signer
from spanledger_common.errors import CorruptDataError, SpanledgerError, UnavailableError
from spanledger_common.files import fsync_path, lock_directory, open_private
from spanledger_common.sqlite import translate_sqlite_errors

type Clock = Callable[[], int]  # returns nanoseconds since the epoch


def get_temporary_log_path(directory: Path) -> Path:
    return directory / f"{LOG_FILE}.new"


def create_temporary_log(directory: Path) -> Path:
    """Create an empty private file in which to build a log, and delete stale SQLite journals."""
    temporary_path = get_temporary_log_path(directory)
    open(temporary_path, "wb", opener=open_private).close()
    for stale_path in (*directory.glob(f"{temporary_path.name}-*"), *directory.glob(f"{LOG_FILE}-*")):
        stale_path.unlink()
    return temporary_path


def publish_temporary_log(directory: Path, keys_directory: Path, signer: Signer) -> None:
    """Save the signing key, then rename the temporary log into place."""
    fsync_path(directory)
    save_signer(keys_directory, signer)
    get_temporary_log_path(directory).replace(directory / LOG_FILE)
    fsync_path(directory)


def _create_log(directory: Path, keys_directory: Path, now: int) -> None:
    if any(keys_directory.glob(KEY_FILE_GLOB)) and not get_temporary_log_path(directory).exists():
        # A new log would verify, and so hide the loss.
        raise CorruptDataError(
            f"the audit log at {directory} is missing, but its key is in {keys_directory}; restore a backup"
        )
    secrets, signer = ensure_secrets(keys_directory), generate_signer()
    with closing(connect_log_database(create_temporary_log(directory), write=True)) as connection:
        initialize_database(connection)
        empty_checkpoint = Checkpoint(signer.name, 0, EMPTY_ROOT).to_signed_note(signer)
        connection.execute("INSERT INTO state VALUES ('checkpoint', ?)", (empty_checkpoint,))
        store = LogAppender(connection)
        store.add_entry(encode_control(Genesis(str(signer.verifier), secrets.fingerprint)), now)
        store.sign_checkpoint(signer)
        connection.execute("COMMIT")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    publish_temporary_log(directory, keys_directory, signer)


def check_secrets(store: LogAppender, keys_directory: Path) -> None:
    """Raise UnavailableError unless `keys_directory` has the secrets that the log was created with."""
    genesis = store.log_state.key_entries[0].control
    if not isinstance(genesis, Genesis) or genesis.secrets != load_secrets(keys_directory).fingerprint:
        raise UnavailableError(
            f"the secrets in {keys_directory} are not those that the audit log was created with"
        )


class LogWriter:
    """Opens or creates the log in `directory`, and locks it against other processes until `close`."""

    def __init__(self, directory: Path, keys_directory: Path, clock: Clock) -> None:
        self.directory, self.keys_directory, self.clock = directory, keys_directory, clock
        self.lock = threading.RLock()
        self._last_commit_failed = False
        self.signer: Signer
        # As last loaded or committed, for callers that cannot wait for the lock.
        self.log_state: LogState
        self.size: int
        self._store: LogAppender | None = None
        # Cached for each signer, because building paths is slow.
        self._required_paths: tuple[Path, ...] = ()
        self._required_paths_signer: Signer | None = None
        self._directory_lock: ExitStack | None = ExitStack()
        try:
            with translate_sqlite_errors(directory, LOG_DESCRIPTION):
                self._directory_lock.enter_context(lock_directory(directory))
                if not (directory / LOG_FILE).exists():
                    _create_log(directory, keys_directory, clock())
                self.secrets = load_secrets(keys_directory)
                self._load_store()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def lock_store(self) -> Iterator[LogAppender]:
        """Yield the store, and block other threads' writes meanwhile."""
        with self.lock, translate_sqlite_errors(self.directory, LOG_DESCRIPTION):
            yield self._store or self._load_store()

    @contextmanager
    def begin_transaction(self) -> Iterator[LogAppender]:
        """Yield the store in a transaction. On exit, it is committed and fsynced under a new checkpoint.

        A commit that reports failure may have been stored. After any failure the writer therefore discards
        its state and reloads the file, so it never signs a tree that does not extend the stored one.
        """
        with self.lock:
            try:
                if self._store and not self._has_required_files():
                    self._discard_store()  # reloading raises an error that names the missing file
                with self.lock_store() as store:
                    initial_size = store.size
                    store.connection.execute("BEGIN IMMEDIATE")
                    yield store
                    if store.size != initial_size:
                        store.sign_checkpoint(self.signer)
                    store.connection.execute("COMMIT")
                    self.size = store.size
            except BaseException as error:
                self._discard_store()
                if isinstance(error, UnavailableError | CorruptDataError):
                    self._last_commit_failed = True
                raise
            self._last_commit_failed = False

    def commit_entry(self, entry: EncodedEntry) -> int:
        with self.begin_transaction() as store:
            return store.add_entry(entry, self.clock())

    def get_write_error(self) -> SpanledgerError | None:
        """Return why the log cannot be written, or None if it can. After a failure, try a small write."""
        if self._last_commit_failed:
            try:
                with self.begin_transaction() as store:
                    store.set_state_value("probed", self.clock())
            except SpanledgerError as error:
                return error
        return None

    def close(self) -> None:
        with self.lock:
            self._discard_store()
            directory_lock, self._directory_lock = self._directory_lock, None
            if directory_lock:
                directory_lock.close()

    def _has_required_files(self) -> bool:
        """Detect a deleted file now: an open file or a loaded key would keep working until the next start."""
        if self._required_paths_signer is not self.signer:
            key_path = get_key_path(self.keys_directory, self.signer.verifier)
            self._required_paths = (self.directory / LOG_FILE, self.keys_directory / SECRETS_FILE, key_path)
            self._required_paths_signer = self.signer
        return all(map(os.path.exists, self._required_paths))

    def _discard_store(self) -> None:
        store, self._store = self._store, None
        if store:
            store.connection.close()

    def _load_store(self) -> LogAppender:
        if self._directory_lock is None:
            raise UnavailableError(f"the audit log at {self.directory} is closed")
        connection = connect_log_database(self.directory / LOG_FILE, write=True)
        try:
            if self._last_commit_failed:
                # After a failed fsync, pages that the kernel marks clean may not be on disk. Rewrite them.
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
            store = LogAppender(connection)
            chain = KeyChain(store.log_state.key_entries)
            chain.verify_checkpoint(store.checkpoint, store.size)
            check_secrets(store, self.keys_directory)
            self.signer = load_signer(self.keys_directory, chain.keys[-1])
            for old_key, new_key in pairwise(chain.keys):
                if old_key.name == new_key.name:  # a crash during rotation may have left the old key
                    get_key_path(self.keys_directory, old_key).unlink(missing_ok=True)
        except BaseException:
            connection.close()
            raise
        self._store, self.log_state, self.size = store, store.log_state, store.size
        return store
