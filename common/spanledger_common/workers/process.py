"""The parent's side of a worker process."""

import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from spanledger_common.errors import SpanledgerError, UnavailableError

_CHILD_SCRIPT = Path(__file__).with_name("child.py")


class WorkerExitedError(UnavailableError):
    """A worker process exited, or was killed at its timeout, before it replied."""


class WorkerProcess[Reply]:
    """A child process that handles one call at a time.

    The process starts with the first call, and again after it has exited. There
    `create_handler(*arguments)` returns the function that handles each call; both are pickled. The process
    is a new interpreter, since neither gRPC nor SQLite survives a fork, and it does not import the parent's
    `__main__`. It exits with its parent, and ignores SIGINT and SIGTERM so that the parent can drain first.

    `name` is in the process's command line and in errors. `niceness` lowers its priority. `pass_fds` are
    inherited under the same numbers. `output_path` receives its standard output and error, and is truncated
    at each start.
    """

    def __init__(
        self,
        name: str,
        create_handler: Callable[..., Callable[..., Reply]],
        *arguments: object,
        niceness: int = 0,
        pass_fds: Sequence[int] = (),
        output_path: Path | None = None,
    ) -> None:
        self._name = name
        self._initialization = (create_handler, arguments)
        self._niceness, self._pass_fds, self._output_path = niceness, pass_fds, output_path
        self._call_lock = threading.Lock()
        self._state_lock = threading.Lock()  # not held during a call, so that `close` can interrupt one
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection[Any, Any] | None = None
        self._closed = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def send_request(self, request: object, *payloads: bytes, timeout: float | None = None) -> Reply:
        """Return the result of `handler(request, *payloads)`, or raise the SpanledgerError that it raised.

        `payloads` bypass pickle, which would copy them. Raises WorkerExitedError if the process exits or
        takes more than `timeout` seconds.
        """
        with self._call_lock:
            try:
                connection = self._ensure_started()
                connection.send((request, len(payloads)))
                for payload in payloads:
                    connection.send_bytes(payload)
                if timeout is not None and not connection.poll(timeout):
                    raise WorkerExitedError(f"the {self._name} process timed out after {timeout:g} seconds")
                reply: Reply | SpanledgerError = connection.recv()
            except (EOFError, OSError) as error:
                status = self._kill_process()
                if self._closed:
                    cause = "has been stopped"
                elif status is None:
                    cause = f"could not start: {error}"
                else:
                    cause = f"exited with status {status}"
                raise WorkerExitedError(f"the {self._name} process {cause}") from error
            except BaseException:
                self._kill_process()  # its late reply must not answer the next call
                raise
        if isinstance(reply, SpanledgerError):
            try:
                raise reply
            finally:
                del reply  # a cycle through the traceback would keep `payloads` in memory
        return reply

    def close(self) -> None:
        """Kill the process. A call in progress, and any later one, raises UnavailableError."""
        self._closed = True
        self._kill_process()

    def _ensure_started(self) -> Connection[Any, Any]:
        with self._state_lock:
            if self._closed:
                raise UnavailableError(f"the {self._name} process has been stopped")
            if self._connection and self._process and self._process.poll() is None:
                return self._connection
            self._reap_process()
            connection = self._connection = self._start_process()
        connection.send(sys.path)
        connection.send(self._initialization)
        return connection

    def _start_process(self) -> Connection[Any, Any]:
        with ExitStack() as stack:
            parent_socket, child_socket = map(stack.enter_context, socket.socketpair())
            output = stack.enter_context(self._output_path.open("wb")) if self._output_path else None
            child_arguments = [self._name, str(child_socket.fileno()), str(self._niceness)]
            self._process = subprocess.Popen(
                [sys.executable, "-P", _CHILD_SCRIPT, *child_arguments],
                stdin=subprocess.PIPE,  # never written: the child exits when it closes
                stdout=output,
                stderr=output,
                pass_fds=[child_socket.fileno(), *self._pass_fds],
                process_group=0,  # Ctrl-C must not reach a child that has yet to ignore it
            )
            return Connection(parent_socket.detach())

    def _kill_process(self) -> int | None:
        with self._state_lock:
            return self._reap_process()

    def _reap_process(self) -> int | None:
        """Kill the process if there is one, and return its exit status."""
        process, self._process, self._connection = self._process, None, None
        if process is None:
            return None
        with process:
            process.kill()
        return process.returncode
