"""Runs statements on chdb. Each has its own connection, so no session state carries over to the next."""

import os
import re
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from chdb import _chdb
from msgspec import Struct

MAX_READERS = 4
READER_WAIT_TIMEOUT_SECONDS = 10
READER_MEMORY_BYTES = 256 << 20  # shared by all readers, so that they cannot starve inserts
# max_result_bytes measures columns in memory, where a constant column is one value, so output is limited too.
MAX_OUTPUT_BYTES = 64 << 20
READER_SETTINGS = {
    "max_memory_usage": READER_MEMORY_BYTES,
    "max_memory_usage_for_user": READER_MEMORY_BYTES,
    "max_bytes_before_external_group_by": READER_MEMORY_BYTES // 4,
    "max_bytes_before_external_sort": READER_MEMORY_BYTES // 4,
    "max_bytes_before_external_join": READER_MEMORY_BYTES // 2,
    "max_temporary_data_on_disk_size_for_user": 4 << 30,
    "max_threads": min(os.cpu_count() or 1, 4),
    "max_threads_min_free_memory_per_thread": 0,
    "readonly": 1,
}
WRITER_SETTINGS = {"async_insert": 0}  # reply to an insert only once it is stored

# chdb ignores a failed write, so on a full disk a merge would replace intact parts with a truncated one.
# Writes and merges stop while less than this is free.
RESERVED_DISK_BYTES = 256 << 20
DISK_POLL_SECONDS = 0.05
_WRITES_TO_DISK = re.compile(r"\s*(INSERT|CREATE|OPTIMIZE|ALTER TABLE \S+ (DELETE|UPDATE))\b", re.IGNORECASE)


class StatementContext(Struct, frozen=True):
    """The session in which one statement runs. `parameters` are the values for its `{name:Type}`."""

    database: str
    settings: Mapping[str, str]
    parameters: Mapping[str, str]
    read_only: bool


class EngineError(RuntimeError):
    """An error that we raise in ClickHouse's format, so that clients classify it like one from chdb."""

    def __init__(self, code: int, name: str, message: str) -> None:
        super().__init__(f"Code: {code}. DB::Exception: {message}. ({name})")


class EmbeddedEngine:
    """chdb on the working directory. chdb parses a path as a URL, so it is given only relative paths."""

    def __init__(self) -> None:
        shutil.copyfile(Path(__file__).with_name("config.xml"), "config.xml")
        # chdb shuts down when its last connection closes, so this one stays open.
        self._primary_connection = _chdb.connect("data?config-file=config.xml")
        self._reader_slots = threading.BoundedSemaphore(MAX_READERS)
        threading.Thread(target=self._pause_merges_on_low_disk, daemon=True).start()

    def execute_query(self, context: StatementContext, statement: str, output_format: str) -> Any:
        """Run `statement`, and return chdb's result object, which owns the memory of the output."""
        if not context.read_only:
            _check_disk_space(statement)
            with self._open_connection(context) as connection:
                return connection.query(statement, output_format, params=context.parameters)
        if not self._reader_slots.acquire(timeout=READER_WAIT_TIMEOUT_SECONDS):
            raise EngineError(
                202, "TOO_MANY_SIMULTANEOUS_QUERIES", f"Too many queries are running (limit {MAX_READERS})"
            )
        try:
            with self._open_connection(context) as connection:
                _check_single_read_statement(connection, statement)
                result = connection.query(statement, output_format, params=context.parameters)
        finally:
            self._reader_slots.release()
        if result.size() > MAX_OUTPUT_BYTES:
            raise EngineError(
                396,
                "TOO_MANY_ROWS_OR_BYTES",
                f"The output has {result.size()} bytes, and the limit is {MAX_OUTPUT_BYTES}",
            )
        return result

    def insert_stream(
        self, context: StatementContext, statement: str, input_format: str, chunks: Iterable[bytes]
    ) -> None:
        """Run the INSERT `statement` on `chunks`. If iterating over them raises, the insert is cancelled."""
        _check_disk_space(statement)
        with self._open_connection(context) as connection:
            stream = connection.send_insert(statement, input_format)
            try:
                for chunk in chunks:
                    connection.insert_append(stream, chunk)
            except BaseException:
                connection.insert_cancel(stream)
                raise
            connection.insert_done(stream)

    def _pause_merges_on_low_disk(self) -> None:
        merges_enabled = True
        while True:
            if merges_enabled != _has_disk_space():
                merges_enabled = not merges_enabled
                self._primary_connection.query(f"SYSTEM {'START' if merges_enabled else 'STOP'} MERGES")
            time.sleep(DISK_POLL_SECONDS)

    @contextmanager
    def _open_connection(self, context: StatementContext) -> Iterator[Any]:
        # readonly=1 blocks network access, but only this option blocks file access.
        options = "?restrict_local_filesystem_access=1" if context.read_only else ""
        settings = {**context.settings, **(READER_SETTINGS if context.read_only else WRITER_SETTINGS)}
        with closing(_chdb.connect("data" + options)) as connection:
            if context.database:
                connection.query("USE " + _quote_sql(context.database, "`"))
            assignments = (
                _quote_sql(name, "`") + " = " + _quote_sql(value, "'") for name, value in settings.items()
            )
            connection.query("SET " + ", ".join(assignments))
            yield connection


def _quote_sql(value: object, quote: str) -> str:
    return quote + re.sub(rf"[\\{quote}]", r"\\\g<0>", str(value)) + quote


def _has_disk_space() -> bool:
    return shutil.disk_usage(".").free >= RESERVED_DISK_BYTES


def _check_disk_space(statement: str) -> None:
    if _WRITES_TO_DISK.match(statement) and not _has_disk_space():
        raise EngineError(
            243, "NOT_ENOUGH_SPACE", f"Less than {RESERVED_DISK_BYTES >> 20} MiB of disk is free"
        )


def _check_single_read_statement(connection: Any, statement: str) -> None:
    """Reject what chdb allows under readonly=1: multiple statements, and ones such as KILL and SYSTEM."""
    classification = connection.classify_query(statement)
    if classification["statement_count"] > 1:
        raise EngineError(62, "SYNTAX_ERROR", "Send one statement at a time")
    if classification["statement_count"] == 1 and classification["query_class"].name != "READ_ONLY":
        raise EngineError(164, "READONLY", "Cannot execute query in readonly mode")
