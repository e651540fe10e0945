import asyncio
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from spanledger_collector.tenants import Sender
from spanledger_common.errors import RefusedError
from spanledger_server.app import root
from spanledger_server.auth.roles import Caller, Role
from spanledger_server.endpoints import Endpoints
from spanledger_server.erasure_journal import ErasureRequest
from spanledger_server.operations.audit import ListEventsArguments, list_events
from spanledger_server.settings import load_settings
from tests.support.lifecycle import make_traces_request, open_locked_writer
from tests.support.otlp import make_tool_span, make_traces


@pytest.fixture
def data_dir(tmp_path):
    with open_locked_writer(tmp_path / "data") as writer:
        return writer.data_dir


def test_reader_imports_no_settings_collector_or_clickhouse(data_dir):
    script = f"""
import sys
from pathlib import Path
from spanledger_server.app.root import open_reader
from spanledger_server.data_directory import DataDir
with open_reader(DataDir(Path({str(data_dir.path)!r}))) as reader:
    assert reader.logs.create_reader("default").get_verifier_key()
assert not {{"spanledger_server.settings", "spanledger_collector", "spanledger_storage"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_reader_refuses_token_read_that_it_cannot_record(data_dir):
    caller = Caller("someone", Role.AUDITOR, "default")
    with root.open_reader(data_dir) as reader, pytest.raises(RefusedError, match="without the write lock"):
        list(list_events.invoke_handler(reader, caller, ListEventsArguments()))


def test_writer_starts_no_thread_or_engine_until_clickhouse_is_needed(data_dir):
    threads_before = set(threading.enumerate())
    with open_locked_writer(data_dir.path) as writer:
        writer.get_retention().retire_entries("default", "me", "", True, lambda *_: None)
        request = ErasureRequest(tenant="default", kind="person", name="someone", by="me", reason="asked")
        writer.get_group_erasure().erase_on_all_collectors(request, dry_run=True)
        writer.get_alert_monitor("default").list_statuses(wait=False)
        assert set(threading.enumerate()) <= threads_before
    assert not any(data_dir.clickhouse_directory.iterdir())


def test_server_stops_while_summary_worker_hangs(data_dir, clickhouse, monkeypatch):
    def create_and_record_worker(*arguments):
        workers.append(create_worker(*arguments))
        return workers[-1]

    def send_span():
        request = make_traces_request(make_traces(make_tool_span()))
        assert not asyncio.run(server.start_ingest().submit_request(Sender("default"), request)).rejected

    workers, create_worker = [], root.ConsumerWorker
    monkeypatch.setattr(root, "ConsumerWorker", create_and_record_worker)
    monkeypatch.setattr(root, "SHUTDOWN_STEP_SECONDS", 0.2)
    settings = load_settings(None, {"clickhouse.url": clickhouse.url})
    endpoints = Endpoints("", "", "", is_ingest_loopback_only=True)
    with ExitStack() as stack:
        server = stack.enter_context(root.open_server(data_dir, None, settings, endpoints))
        send_span()
        server.get_summaries().wait_for_summaries("default")
        (worker,) = workers
        os.kill(worker.process.pid, signal.SIGSTOP)
        send_span()
        shutdown_thread = threading.Thread(target=stack.pop_all().close)
    shutdown_thread.start()
    shutdown_thread.join(20)
    is_hung = shutdown_thread.is_alive()
    worker.close()
    assert not is_hung
