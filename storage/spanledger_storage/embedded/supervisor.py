"""Starts the engine's worker process, and restarts it whenever it exits."""

import re
import secrets
import selectors
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from spanledger_common.errors import UnavailableError
from spanledger_common.files import PRIVATE_DIRECTORY_MODE
from spanledger_common.retry import Backoff
from spanledger_common.workers import WorkerProcess
from spanledger_storage.embedded.process import create_engine_handler

ENGINE_USER = "spanledger"
LOG_FILE = "engine.log"
RESTART_BACKOFF = Backoff(initial_seconds=0.2, max_seconds=5.0)
STABLE_UPTIME_SECONDS = 5.0  # a process that ran for longer resets the backoff
STOP_TIMEOUT_SECONDS = 5.0

_STOP_POLL_SECONDS = 0.05
_EXCEPTION_LINE = re.compile(r"^\w*Error: .*", re.MULTILINE)


class EngineSupervisor:
    """Runs the engine on the data in `directory`.

    The supervisor owns the listening socket, so `url` stays valid across restarts, and requests queue while
    the engine starts. `last_error` is the cause of the latest exit or failure to start.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._log_path = self._directory / LOG_FILE
        self._listener = socket.create_server(("127.0.0.1", 0))
        password = secrets.token_hex(32)  # reaches the child by its private socket, not its command line
        self._worker = WorkerProcess(
            "clickhouse",
            create_engine_handler,
            self._directory,
            self._listener.fileno(),
            password,
            pass_fds=[self._listener.fileno()],
            output_path=self._log_path,
        )
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._restart_loop, name="clickhouse-supervisor", daemon=True)
        self.url = f"http://{ENGINE_USER}:{password}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.last_error: str | None = None

    @property
    def pid(self) -> int | None:
        """The engine's process id, or None while no process is running."""
        return self._worker.pid

    def start_engine(self) -> None:
        """Start the engine without waiting for it. Does nothing if it was already started or stopped."""
        with self._lock:
            if self._thread.ident is None and not self._stopping.is_set():
                self._thread.start()

    def stop_engine(self) -> None:
        """Kill the engine. There is nothing to flush, since an insert is on disk before its reply."""
        with self._lock:
            self._stopping.set()
        self._worker.close()
        if self._thread.is_alive():
            self._thread.join(STOP_TIMEOUT_SECONDS)
        self._listener.close()

    def _restart_loop(self) -> None:
        failure_count = 0
        while not self._stopping.is_set():
            start_time = time.monotonic()
            self._run_engine()
            was_stable = time.monotonic() - start_time > STABLE_UPTIME_SECONDS
            failure_count = 1 if was_stable else failure_count + 1
            self._reject_connections(RESTART_BACKOFF.get_delay(failure_count))

    def _run_engine(self) -> None:
        """Run one engine process until it exits, and record the cause in `last_error`."""
        try:
            self._directory.mkdir(mode=PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
            self._worker.send_request(None)
        except OSError as error:
            self.last_error = str(error)
        except UnavailableError as error:
            self.last_error = f"{error}; its output is in {LOG_FILE}. {self._read_exit_cause()}".strip()

    def _read_exit_cause(self) -> str:
        """Return the log's last exception line, or else its last line. chdb's errors end in a stack trace."""
        try:
            output = self._log_path.read_text(errors="replace").strip()
        except OSError:
            return ""
        return (_EXCEPTION_LINE.findall(output) or output.rpartition("\n"))[-1]

    def _reject_connections(self, duration_seconds: float) -> None:
        """Close each incoming connection at once, so that clients do not hang while no engine is running."""
        deadline = time.monotonic() + duration_seconds
        with selectors.PollSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while time.monotonic() < deadline and not self._stopping.is_set():
                if selector.select(_STOP_POLL_SECONDS):
                    with suppress(OSError):
                        self._listener.accept()[0].close()
