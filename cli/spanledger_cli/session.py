"""Running a command's operations: on a remote server, on the local server, or in this process."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgspec

from spanledger_cli.output.rows import print_json, print_rows
from spanledger_cli.output.terminal import print_line, print_notice
from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_server.app.root import open_reader, open_writer
from spanledger_server.auth.roles import Caller, get_os_user
from spanledger_server.contexts import ReaderContext, ServerContext, WriterContext
from spanledger_server.data_directory import LOCK_POLL_SECONDS, DataDir
from spanledger_server.operations import Operation, ProgressCallback, ignore_progress
lazy from spanledger_cli.client import RemoteServer, call_local, call_remote

LOCK_NOTICE_DELAY_SECONDS = 2
LOCK_TIMEOUT_SECONDS = 600


class Session:
    """Runs operations for one command, and prints their results as text or as JSON.

    With `remote`, every operation goes to that server. Otherwise an operation that only reads files runs in
    this process, and any other goes to the server of `data_dir`. If no server is running, it runs in this
    process too, under the directory's write lock if it writes. Leaving the `with` block releases that lock.
    """

    def __init__(
        self,
        data_dir: DataDir,
        config: Path | None = None,
        *,
        remote: RemoteServer | None = None,
        tenant: str | None = None,
        as_json: bool = False,
    ) -> None:
        self.data_dir = data_dir
        self.remote = remote
        self.as_json = as_json
        self._config = config
        self.tenant = tenant
        self._write_resources = ExitStack()
        self._writer: WriterContext | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._close_writer()

    def print_rows(self, rows: Iterable[Any], columns: Sequence[str], empty_message: str = "") -> None:
        """Print `rows` as JSON with --json, and otherwise as a table of `columns`."""
        print_rows(rows, columns, as_json=self.as_json, empty_message=empty_message)

    def print_result(self, row: object, lines: Iterable[str]) -> None:
        """Print a single result: `row` with --json, and otherwise `lines`."""
        if self.as_json:
            print_json(row)
        else:
            for line in lines:
                print_line(line)

    def call_one[R](
        self, operation: Operation[Any, R], progress: ProgressCallback = ignore_progress, **arguments: object
    ) -> R:
        """Like `call_operation`, for an operation that yields exactly one row."""
        (row,) = self.call_operation(operation, progress, **arguments)
        return row

    def call_operation[R](
        self, operation: Operation[Any, R], progress: ProgressCallback = ignore_progress, **arguments: object
    ) -> Iterator[R]:
        """Run `operation` with those `arguments` that are not None, and return an iterator of its rows.

        The write lock is released before this returns, so slow output cannot block other processes.
        `progress` is called only if the operation runs in this process.
        """
        rows = self.call_keeping_lock(operation, progress, **arguments)
        self._close_writer()
        return rows

    def call_keeping_lock[R](
        self, operation: Operation[Any, R], progress: ProgressCallback = ignore_progress, **arguments: object
    ) -> Iterator[R]:
        """Like `call_operation`, but keep the write lock until a server needs it or the session ends."""
        explicit_arguments = {name: value for name, value in arguments.items() if value is not None}
        try:
            msgspec.json.encode([value for value in explicit_arguments.values() if isinstance(value, str)])
            validated_arguments = msgspec.convert(
                {"tenant": self.tenant} | explicit_arguments, operation.arguments_type
            )
        except UnicodeError:
            raise InvalidInputError("an argument is not valid UTF-8") from None
        except msgspec.ValidationError as error:
            raise InvalidInputError(str(error).replace("`$.", "`")) from error
        if self.remote:
            return call_remote(self.remote, operation, validated_arguments)
        if operation.creates_data_dir:
            self.data_dir.ensure_layout()
        self.data_dir.check_version()
        if operation.context_type is ReaderContext:
            return self._call_reader(operation, validated_arguments, progress)
        return self._call_server_or_writer(operation, validated_arguments, progress)

    def _call_reader[R](
        self, operation: Operation[Any, R], arguments: object, progress: ProgressCallback
    ) -> Iterator[R]:
        with open_reader(self.data_dir, self._config) as reader:
            yield from operation.invoke_handler(reader, Caller(get_os_user()), arguments, progress)

    def _call_server_or_writer[R](
        self, operation: Operation[Any, R], arguments: object, progress: ProgressCallback
    ) -> Iterator[R]:
        """Run `operation` on the local server if there is one, and otherwise in this process.

        Wait up to LOCK_TIMEOUT_SECONDS for a starting server or for another command's write lock.
        """
        start_time, notice_printed = time.monotonic(), False
        while (elapsed_seconds := time.monotonic() - start_time) < LOCK_TIMEOUT_SECONDS:
            if server_socket := self.data_dir.connect_to_server():
                return call_local(server_socket, operation, arguments)
            if operation.context_type is ServerContext:
                return self._call_reader(operation, arguments, progress)
            if self.data_dir.is_server_running():
                self._close_writer()  # the server is starting and needs the write lock
            elif writer := self._try_open_writer():
                # Consume every row now, because the caller may release the lock before it iterates.
                return iter(
                    list(operation.invoke_handler(writer, Caller(get_os_user()), arguments, progress))
                )
            if elapsed_seconds > LOCK_NOTICE_DELAY_SECONDS and not notice_printed:
                print_notice(f"waiting for another process to finish with {self.data_dir.path}")
                notice_printed = True
            time.sleep(LOCK_POLL_SECONDS)
        raise UnavailableError(
            f"timed out after {LOCK_TIMEOUT_SECONDS} seconds waiting for the lock on {self.data_dir.path}"
        )

    def _try_open_writer(self) -> WriterContext | None:
        """Return the writer context, or None if another process has the write lock."""
        if self._writer is None and (lock := self.data_dir.try_acquire_write_lock()):
            self._write_resources.enter_context(lock)
            self._writer = self._write_resources.enter_context(open_writer(self.data_dir, self._config))
        return self._writer

    def _close_writer(self) -> None:
        self._writer = None
        self._write_resources.close()
