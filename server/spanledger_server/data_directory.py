"""The data directory: its layout, format version, locks and Unix socket."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO
lazy import shutil

from spanledger_common.errors import CorruptDataError, NotFoundError, RefusedError
from spanledger_common.files import PRIVATE_DIRECTORY_MODE
from spanledger_common.versions import check_format_version

FORMAT_VERSION = 1
SETTINGS_FILE = "spanledger.toml"
SOCKET_FILE = "api.sock"
MAX_SOCKET_PATH_BYTES = 100  # the limit is 103 to 107, depending on the operating system
LOCK_POLL_SECONDS = 0.02
SERVER_LOCK_TIMEOUT_SECONDS = 0.2  # far longer than `is_server_running` holds the server lock


def get_default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "spanledger"


class DataDir:
    """The paths in a data directory. One server or command at a time writes to it; readers take no lock."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.settings_file = self.path / SETTINGS_FILE
        self.state_directory = self.path / "state"
        self.logs_directory = self.path / "logs"
        self.keys_directory = self.path / "keys"
        self.spool_directory = self.path / "spool"
        self.clickhouse_directory = self.path / "clickhouse"
        self.runtime_directory = self.path / "run"
        self.temporary_directory = self.runtime_directory / "tmp"
        self._version_file = self.path / "VERSION"

    def find_settings_file(self, config: Path | None) -> Path | None:
        """Return `config`, or else this directory's settings file if it exists."""
        return config or (self.settings_file if self.settings_file.exists() else None)

    def clear_temporary_directory(self) -> None:
        """Delete the temporary files of a killed process. The caller must hold the write lock."""
        shutil.rmtree(self.temporary_directory, ignore_errors=True)
        self.temporary_directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)

    def check_version(self) -> None:
        """Raise if `path` is not a data directory, or has a newer format version."""
        try:
            version = int(self._version_file.read_text())
        except FileNotFoundError, NotADirectoryError:
            raise NotFoundError(
                f"{self.path} is not a data directory: specify one with --data-dir, "
                "or create one with `spanledger serve` or `spanledger ingest`"
            ) from None
        except ValueError:
            raise CorruptDataError(f"{self._version_file} does not contain a version number") from None
        check_format_version(self.path, version, FORMAT_VERSION)

    def ensure_layout(self) -> None:
        """Create the directory and its subdirectories if it is new, then check its format version."""
        if not self._version_file.exists():
            self._create_layout()
        self.check_version()

    def _create_layout(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        # A directory with other files or another owner keeps its mode. The subdirectories are private.
        if self.path.stat().st_uid == os.geteuid() and set(self.path.iterdir()) <= {self.settings_file}:
            self.path.chmod(PRIVATE_DIRECTORY_MODE)
        for directory in (
            self.state_directory,
            self.logs_directory,
            self.keys_directory,
            self.spool_directory,
            self.clickhouse_directory,
            self.runtime_directory,
        ):
            directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        temporary_path = self.runtime_directory / f"version.{os.getpid()}"
        with temporary_path.open("w") as file:
            file.write(f"{FORMAT_VERSION}\n")
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self._version_file)

    def try_acquire_write_lock(self) -> BinaryIO | None:
        """Return a file that holds the write lock until it is closed, or None if another process holds it."""
        return self._try_acquire_lock("write.lock", fcntl.LOCK_EX)

    def is_server_running(self) -> bool:
        """Return whether a server holds the server lock. It also does while it starts and stops."""
        if not (self.runtime_directory / "server.lock").exists():
            return False
        probe = self._try_acquire_lock("server.lock", fcntl.LOCK_SH)
        if probe:
            probe.close()
        return probe is None

    @contextlib.contextmanager
    def acquire_server_lock(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold the server lock and the write lock. Raises RefusedError if another server is running.

        If a command holds the write lock, call `on_wait` once and wait until the command releases it.
        """
        deadline = time.monotonic() + SERVER_LOCK_TIMEOUT_SECONDS
        while not (server_lock := self._try_acquire_lock("server.lock", fcntl.LOCK_EX)):
            if time.monotonic() > deadline:
                raise RefusedError(f"another server is already using {self.path}")
            time.sleep(LOCK_POLL_SECONDS)
        with server_lock:
            if not (write_lock := self.try_acquire_write_lock()):
                on_wait()
            while not write_lock:
                time.sleep(LOCK_POLL_SECONDS)
                write_lock = self.try_acquire_write_lock()
            with write_lock:
                yield

    def _try_acquire_lock(self, filename: str, lock_mode: int) -> BinaryIO | None:
        # Lock files created by another user, such as root, would be inaccessible to the owner.
        if self._version_file.stat().st_uid != os.geteuid():
            raise RefusedError(
                f"{self.path} belongs to the user {self._version_file.owner()}: run the command as that user"
            )
        self.runtime_directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        file = (self.runtime_directory / filename).open("ab")
        try:
            fcntl.flock(file, lock_mode | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    @contextlib.contextmanager
    def _resolve_socket_address(self) -> Iterator[str]:
        """Yield the socket's path. Above MAX_SOCKET_PATH_BYTES, chdir and yield a relative path."""
        path = self.runtime_directory / SOCKET_FILE
        if len(bytes(path)) <= MAX_SOCKET_PATH_BYTES:
            yield str(path)
        else:
            with contextlib.chdir(self.runtime_directory):
                yield SOCKET_FILE

    def bind_socket(self) -> socket.socket:
        """Bind the Unix socket. Call this with the server lock held, before any thread starts."""
        listener = socket.socket(socket.AF_UNIX)
        (self.runtime_directory / SOCKET_FILE).unlink(missing_ok=True)
        with self._resolve_socket_address() as address:
            listener.bind(address)
        return listener

    def connect_to_server(self) -> socket.socket | None:
        """Return a connection to the server's Unix socket, or None if no server is listening."""
        if not (self.runtime_directory / SOCKET_FILE).exists():
            return None
        connection = socket.socket(socket.AF_UNIX)
        try:
            with self._resolve_socket_address() as address:
                connection.connect(address)
        except FileNotFoundError, ConnectionRefusedError:
            connection.close()
            return None
        return connection
