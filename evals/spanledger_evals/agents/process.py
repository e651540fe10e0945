"""A child process that is killed together with all its descendants."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import override

lazy import psutil

MAX_ANSWER_BYTES = 16 << 20
DRAIN_TIMEOUT_SECONDS = 1.0  # for reading the rest of the output after the process exits
_STDERR_TAIL_BYTES = 2000
_STDOUT_FD = 1


class AgentProcess(asyncio.SubprocessProtocol):
    """Buffers a process's output, and kills it if standard output exceeds MAX_ANSWER_BYTES.

    Unlike asyncio's Process, it reports the exit even while a grandchild still holds the pipes. The `changed`
    event is set on new standard output and on exit, and `drained` once the pipes have closed.
    """

    transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        self.stdout = bytearray()
        self.overflowed = False
        self.exited, self.drained, self.changed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._stderr_tail = b""

    @override
    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT_FD:
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]
        elif len(self.stdout) + len(data) <= MAX_ANSWER_BYTES:
            self.stdout += data
            self.changed.set()
        elif not self.overflowed:
            self.overflowed = True
            self.kill_process_tree()

    @override
    def process_exited(self) -> None:
        self.exited.set()
        self.changed.set()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    def write(self, data: bytes, *, close_stdin: bool = False) -> None:
        stdin = self.transport.get_pipe_transport(0)
        assert isinstance(stdin, asyncio.WriteTransport)
        stdin.write(data)
        if close_stdin:
            stdin.write_eof()

    def kill_process_tree(self) -> None:
        pid = self.transport.get_pid()
        if not self.exited.is_set():
            _kill_descendants(pid)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)

    def describe_exit(self) -> str:
        """Return the exit status and the last line of standard error, as the reason for a crash."""
        if self.overflowed:
            return f"standard output exceeded {MAX_ANSWER_BYTES >> 20} MiB"
        return_code = self.transport.get_returncode() or 0
        status = f"killed by signal {-return_code}" if return_code < 0 else f"exit code {return_code}"
        last_line = self._stderr_tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"{status}: {last_line}" if last_line else status


def _kill_descendants(pid: int) -> None:
    """Kill the descendants of `pid`. Agents often start tools in new sessions, which killpg misses."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


@asynccontextmanager
async def spawn_process(arguments: Sequence[str], environment: dict[str, str]) -> AsyncIterator[AgentProcess]:
    """Start `arguments` in a new session, and kill its process tree when the context exits."""
    loop = asyncio.get_running_loop()
    transport, process = await loop.subprocess_exec(
        AgentProcess, *arguments, env=environment, start_new_session=True
    )
    process.transport = transport
    try:
        yield process
    finally:
        process.kill_process_tree()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                    await process.drained.wait()
        finally:
            transport.close()
