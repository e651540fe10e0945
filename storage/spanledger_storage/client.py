"""The ClickHouse client: clickhouse-connect over HTTP, to the embedded engine or to a server."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

import msgspec

# Loaded on first use, in parallel with the engine's start-up. The engine's process never loads them.
lazy from clickhouse_connect.driver.exceptions import ClickHouseError
lazy from clickhouse_connect.driver.httpclient import HttpClient
lazy from urllib3 import BaseHTTPResponse
lazy from urllib3.exceptions import HTTPError

from spanledger_common.errors import InvalidInputError, RefusedError, SpanledgerError
from spanledger_storage.connection import DEFAULT_DATABASE, Account, Connector
from spanledger_storage.embedded.supervisor import LOG_FILE, EngineSupervisor
from spanledger_storage.errors import classify_insert_error, classify_query_error, make_unavailable_error
from spanledger_storage.schema import cluster
from spanledger_storage.schema.migrate import migrate_schema
from spanledger_storage.settings import ClickHouseSettings

RESPONSE_TIMEOUT_SECONDS = 60
MAINTENANCE_TIMEOUT_SECONDS = 3600
MAX_QUERY_SECONDS = 30
MAX_RESULT_ROWS = 1_000_000
MAX_RESULT_BYTES = 32 << 20

# Queries contain run ids and pseudonyms, so they stay out of a server's query log, which erasure cannot edit.
_READ_SETTINGS = {
    "max_execution_time": MAX_QUERY_SECONDS,
    "max_result_rows": MAX_RESULT_ROWS,
    "max_result_bytes": MAX_RESULT_BYTES,
    "log_queries": 0,
    "readonly": 1,
}
_WRITER_SETTINGS = {"log_queries": 0, "max_query_size": 64 << 20}
_JSON_SETTINGS = {"output_format_json_quote_64bit_integers": 0, "date_time_output_format": "iso"}
_INSERT_SETTINGS = {
    "async_insert": 0,
    # Parse an insert as one block, however it is chunked, so that a token always identifies the same rows.
    "input_format_parallel_parsing": 0,
    "max_insert_block_size": 1 << 30,
    "min_insert_block_size_rows": 1 << 30,
    "min_insert_block_size_bytes": 1 << 40,
    "deduplicate_blocks_in_dependent_materialized_views": 1,
    "input_format_defaults_for_omitted_fields": 0,
    "input_format_null_as_default": 0,
    "optimize_on_insert": 0,
    "input_format_read_datetime_number_as_raw_value": 1,
    "log_queries": 0,
}
_ROW_DECODER = msgspec.json.Decoder(dict[str, Any])

type QueryParameters = Mapping[str, Any]


class ClickHouse:
    """The Spanledger database. It connects and migrates the schema on first use, and is thread-safe."""

    def __init__(self, directory: Path, url: str | ClickHouseSettings | None = None) -> None:
        """Use the server at `url`, or else the embedded engine in `directory`."""
        settings = url if isinstance(url, ClickHouseSettings) else ClickHouseSettings(url or "")
        if not settings.url and settings != ClickHouseSettings():
            raise InvalidInputError("the settings in [clickhouse] are for a server, and need clickhouse.url")
        self.directory = directory
        self.engine = None if settings.url else EngineSupervisor(directory)
        if self.engine:
            settings = ClickHouseSettings(f"{self.engine.url}/{DEFAULT_DATABASE}")
        self.settings = settings  # what another process needs to reach the same database
        self.url = settings.url
        self._connector = Connector(settings, embedded=bool(self.engine))
        self.database = self._connector.database
        self.layout = cluster.DatabaseLayout(self.database, settings.cluster)
        self.description = "embedded" if self.engine else self._connector.public_url
        self._cluster_settings: QueryParameters = cluster.CLUSTER_SETTINGS if settings.cluster else {}
        self._lock = threading.Lock()
        self._writer_client: HttpClient | None = None
        self._secondary_clients: dict[tuple[Account, int], HttpClient] = {}  # by account and timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.engine:
            self.engine.stop_engine()
        for client in filter(None, (self._writer_client, *self._secondary_clients.values())):
            client.close()

    @property
    def has_unmoved_rows(self) -> bool:
        """Whether a server is in use while the embedded engine's files still exist. See move.py."""
        return not self.engine and (self.directory / LOG_FILE).exists()

    def start_engine(self) -> None:
        """Start the embedded engine ahead of its first use, without waiting for it."""
        if self.engine:
            self.engine.start_engine()

    def select_rows(self, query: str, parameters: QueryParameters | None = None) -> list[dict[str, Any]]:
        """Run a read-only query within the limits. Values go in `parameters`, for `{name:Type}`."""
        return self._fetch_rows(self._get_writer_client(), query, parameters, _READ_SETTINGS)

    def execute_statement(
        self, statement: str, parameters: QueryParameters | None = None
    ) -> list[dict[str, Any]]:
        """Run a trusted `statement` with the writer account, and without the limits of `select_rows`."""
        return self._fetch_rows(self._get_writer_client(), statement, parameters, _WRITER_SETTINGS)

    def execute_maintenance(self, statement: str) -> list[dict[str, Any]]:
        """Like `execute_statement`, with a timeout long enough for a statement that scans a whole table."""
        maintenance_client = self._get_secondary_client(
            self._connector.writer_account, MAINTENANCE_TIMEOUT_SECONDS
        )
        ddl_settings = (
            {"distributed_ddl_task_timeout": MAINTENANCE_TIMEOUT_SECONDS} if self.layout.cluster else {}
        )
        return self._fetch_rows(maintenance_client, statement, None, {**_WRITER_SETTINGS, **ddl_settings})

    def dump_row_binary(self, query: str) -> bytes:
        """Return the result of a trusted `query` in the RowBinary format."""
        client = self._get_writer_client()
        with self._translate_errors(classify_query_error):
            return client.raw_query(query, settings={**_WRITER_SETTINGS, "max_threads": 1}, fmt="RowBinary")

    def insert_lines(
        self,
        table: str,
        columns: Sequence[str],
        lines: Iterable[bytes],
        token: str,
        format: str = "JSONCompactEachRow",
    ) -> None:
        """Insert `lines` durably. ClickHouse skips them if a recent insert had the same `token`.

        Raises InvalidInputError if ClickHouse rejects the rows, and UnavailableError for any other error.
        """
        client = self._get_writer_client()
        # Older servers lack some of these settings, and behave as if they were set.
        settings = {name: value for name, value in _INSERT_SETTINGS.items() if name in client.server_settings}
        with self._translate_errors(classify_insert_error):
            client.raw_insert(
                table,
                columns,
                (chunk for chunk in lines),
                {**settings, **self._cluster_settings, "insert_deduplication_token": token},
                format,
            )

    def proxy_query(
        self, query: bytes, arguments: Mapping[str, str], *, local: bool = False
    ) -> BaseHTTPResponse:
        """Send a user's `query` as read-only, and return ClickHouse's response unchanged.

        `arguments` are URL arguments. They can override the limits, so the caller must validate them. A
        `local` user can read the writer's password anyway, so may use that account if `sql_user` is unset.
        """
        if self._connector.sql_account:
            client = self._get_secondary_client(self._connector.sql_account, RESPONSE_TIMEOUT_SECONDS)
        elif self.engine or local:
            client = self._get_writer_client()
        else:
            raise RefusedError("SQL by token needs its own account on the server: set clickhouse.sql_user")
        defaults = {
            "database": self.database,
            "wait_end_of_query": 1,
            **self._cluster_settings,
            **_READ_SETTINGS,
        }
        url = f"{client.url}/?{urlencode({**defaults, **arguments, 'readonly': 1})}"
        with self._translate_errors(classify_query_error):
            return client.http.request(
                "POST",
                url,
                body=query,
                headers=client.headers,
                timeout=client.timeout,
                retries=False,
                redirect=False,
            )

    def _fetch_rows(
        self, client: HttpClient, query: str, parameters: QueryParameters | None, settings: QueryParameters
    ) -> list[dict[str, Any]]:
        settings = {**_JSON_SETTINGS, "default_format": "JSONEachRow", **self._cluster_settings, **settings}
        with self._translate_errors(classify_query_error):
            output = client.raw_query(query, dict(parameters or {}), settings)
        return _ROW_DECODER.decode_lines(output)

    def _get_writer_client(self) -> HttpClient:
        """Return the writer's client. The first call connects and migrates the schema."""
        if self._writer_client:
            return self._writer_client
        self.start_engine()
        # An error here is not caused by the caller's rows or query, so it is always reported as transient.
        with self._lock, self._translate_errors(make_unavailable_error):
            if not self._writer_client:
                client = self._connector.create_client(
                    self._connector.writer_account, RESPONSE_TIMEOUT_SECONDS
                )
                migrate_schema(client, self.layout)
                self._writer_client = client
            return self._writer_client

    def _get_secondary_client(self, account: Account, timeout_seconds: int) -> HttpClient:
        self._get_writer_client()
        with self._lock, self._translate_errors(make_unavailable_error):
            if (account, timeout_seconds) not in self._secondary_clients:
                client = self._connector.create_client(account, timeout_seconds)
                client.database = self.database
                self._secondary_clients[account, timeout_seconds] = client
            return self._secondary_clients[account, timeout_seconds]

    @contextmanager
    def _translate_errors(self, classify_error: Callable[[str, str], SpanledgerError]) -> Iterator[None]:
        """Replace a driver error with the exception from `classify_error(description, message)`."""
        try:
            yield
        except (ClickHouseError, HTTPError) as error:
            message = str(error)
            if self.engine and self.engine.last_error and "DB::" not in message:
                # A connection error, which the cause of the engine's exit explains.
                message = self.engine.last_error.replace("DB::", "")
            raise classify_error(self.description, message) from error
