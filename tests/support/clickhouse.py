"""One embedded engine for the whole session, a fresh database on it for each test, and row factories."""

import itertools
import os
import time
import uuid
from urllib.parse import urlsplit

import msgspec
import pytest

from spanledger_collector.spool import Spool, SpoolExporter, SpoolSettings
from spanledger_storage import ClickHouse
from spanledger_storage.schema.rows import LogRow, ModelCallRow, RequestRows, RowBlock, SpanRow, TraceRunRow
from spanledger_storage.settings import ClickHouseSettings

START_NS = 1_790_000_000 * 10**9
TRACE_ID = "ab" * 16
_id_counter = itertools.count(1)


@pytest.fixture(scope="session")
def engine_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="session")
def engine(engine_directory):
    with ClickHouse(engine_directory) as embedded:
        embedded.start_engine()
        yield embedded


@pytest.fixture
def clickhouse(engine, tmp_path):
    """An empty database on the shared engine, which the client reaches by URL as it would a server."""
    url = f"{engine.url}_{uuid.uuid4().hex}"
    with ClickHouse(
        tmp_path, ClickHouseSettings(url, sql_user="sql", sql_password=urlsplit(url).password)
    ) as database:
        yield database
    engine.execute_statement(f"DROP DATABASE IF EXISTS {database.database}")


@pytest.fixture
def spool(tmp_path):
    with Spool(tmp_path / "spool", SpoolSettings()) as opened_spool:
        yield opened_spool


@pytest.fixture
def spool_exporter(spool, clickhouse):
    with SpoolExporter(spool, clickhouse) as exporter:
        yield exporter


@pytest.fixture
def store(spool, spool_exporter):
    """A function that appends requests to the spool as one batch, and waits until ClickHouse has them."""

    def store_requests(*requests):
        spool.append_rows(requests)
        assert spool_exporter.drain_spool(30), spool_exporter.get_status().last_error

    return store_requests


def _make_row(row_type, **fields):
    empty_values = {str: "", int: 0, bool: False, msgspec.Raw: msgspec.Raw(b"{}"), dict[str, str]: {}}
    defaults = {
        field.name: empty_values.get(field.type)
        for field in msgspec.structs.fields(row_type)
        if field.required
    }
    return row_type(**{**defaults, "trace_id": TRACE_ID, **fields})


def make_span_row(**fields):
    return _make_row(SpanRow, **{"timestamp": START_NS, "span_id": f"{next(_id_counter):016x}", **fields})


def make_log_row(**fields):
    return _make_row(LogRow, **{"timestamp": START_NS, "record_id": f"{next(_id_counter):016x}", **fields})


def make_model_call_row(**fields):
    return _make_row(
        ModelCallRow, **{"timestamp": START_NS, "record_id": f"{next(_id_counter):016x}", **fields}
    )


def make_trace_run_row(**fields):
    return _make_row(TraceRunRow, **fields)


def make_request_rows(*rows, tenant="default", received=None):
    """Return a request with `rows`. Its digest is random, so it never counts as a resend."""
    header = {"tenant": tenant, "received": received or time.time_ns()}

    def encode_block(row_type):
        matching_rows = [msgspec.structs.replace(row, **header) for row in rows if isinstance(row, row_type)]
        return RowBlock(msgspec.json.Encoder().encode_lines(matching_rows), len(matching_rows))

    return RequestRows(
        tenant, os.urandom(16), *map(encode_block, (SpanRow, LogRow, ModelCallRow, TraceRunRow))
    )


def count_rows(clickhouse, source):
    return clickhouse.select_rows(f"SELECT count() AS rows FROM {source}")[0]["rows"]
