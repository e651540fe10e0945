"""A running server loses and duplicates nothing when ClickHouse or the disk fails."""

import itertools
import os
import re
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from enum import Enum, auto
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override
from urllib.parse import urlsplit

import grpc
import httpx
import pytest
from msgspec.structs import asdict

from spanledger_storage import accounts
from spanledger_storage.embedded.http_server import iter_body
from tests.support import otlp
from tests.support.otlp import make_chat_span, make_span, make_tool_span, make_traces
from tests.support.server import LocalInstance, wait_until
from tests.support.stored import query_server

CLIENT_COUNT = 2


class Fault(Enum):
    NONE = auto()
    DISCONNECT = auto()  # applies to every request; the others apply only to inserts of spans
    ERROR_AFTER_INSERT = auto()
    STALL = auto()


class FaultProxy(ThreadingHTTPServer):
    """A proxy in front of ClickHouse that injects `fault`, and counts requests by the fault applied."""

    def __init__(self, origin):
        super().__init__(("127.0.0.1", 0), FaultProxyHandler)
        self.upstream = httpx.Client(base_url=origin, trust_env=False, timeout=60)
        self.fault = Fault.NONE
        self.received_counts = Counter()
        self.forwarded_counts = Counter()
        self.resume_event = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @override
    def __exit__(self, *_):
        self.resume_event.set()
        self.shutdown()
        self.upstream.close()
        self.server_close()


class FaultProxyHandler(BaseHTTPRequestHandler):
    @override
    def log_message(self, *_):
        pass

    def do_POST(self):
        proxy, fault = self.server, self.server.fault
        if fault is Fault.DISCONNECT:
            proxy.received_counts[fault] += 1
            return
        with suppress(OSError):
            body = b"".join(iter_body(self.headers, self.rfile))
            inserts_spans = "otel_traces_inlet" in self.path or b"otel_traces_inlet" in body[:100]
            fault = fault if inserts_spans else Fault.NONE
            proxy.received_counts[fault] += 1
            if fault is Fault.STALL:
                proxy.resume_event.wait()
            response = proxy.upstream.post(
                self.path, content=body, headers={"authorization": self.headers["authorization"]}
            )
            proxy.forwarded_counts[fault] += 1
            status, content = response.status_code, response.content
            if fault is Fault.ERROR_AFTER_INSERT:
                status, content = 500, b"Code: 319. DB::Exception: Unknown status. (UNKNOWN_STATUS_OF_INSERT)"
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)


class LoadGenerator:
    """Clients that retry each request until it is acknowledged."""

    def __init__(self):
        self.address = ""
        self.acknowledged_spans = []
        self._stop_event = threading.Event()

    @contextmanager
    def run_clients(self):
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            clients = [pool.submit(self._send_until_stopped) for _ in range(CLIENT_COUNT)]
            try:
                yield
            finally:
                self._stop_event.set()
        for client in clients:
            client.result()

    def _send_until_stopped(self):
        while not self._stop_event.wait(0.05):
            spans = [
                span_factory()
                for span_factory in (make_tool_span, make_chat_span, make_span)
                for _ in range(10)
            ]
            for attempt in itertools.count():
                try:
                    otlp.export_grpc(self.address, make_traces(*spans))
                    break
                except grpc.RpcError:
                    if attempt > 200:
                        raise
                    time.sleep(0.1)
            self.acknowledged_spans += spans

    def wait_for_progress(self):
        initial_count = len(self.acknowledged_spans)
        return wait_until(lambda: len(self.acknowledged_spans) >= initial_count + 120)


def assert_stored_once(server, spans):
    def count_span_ids(prefix=""):
        return Counter(span.span_id.hex() for span in spans if span.name.startswith(prefix))

    assert (
        Counter(row["SpanId"] for row in query_server(server, "SELECT SpanId FROM otel_traces"))
        == count_span_ids()
    )
    assert Counter(row["span_id"] for row in server.call_operation("audit.list")) == count_span_ids(
        "execute_tool"
    )
    assert query_server(server, "SELECT count() AS calls FROM model_calls") == [
        {"calls": len(count_span_ids("chat"))}
    ]
    server.run_command("audit", "verify")


def test_server_stores_each_span_once_despite_clickhouse_faults(remote, ledger):
    load = LoadGenerator()
    with remote.reserve_database() as settings, FaultProxy(remote.origin) as proxy:
        accounts.create_schema_and_accounts(settings, remote.administrator)
        address = urlsplit(settings.url)
        remote.run_query(f"SYSTEM STOP MERGES {address.path[1:]}.otel_traces")  # merges hide duplicates
        proxy_settings = asdict(settings) | {
            "url": f"http://{address.username}@127.0.0.1:{proxy.server_port}{address.path}"
        }
        env = {f"SPANLEDGER_CLICKHOUSE_{key.upper()}": value for key, value in proxy_settings.items()}

        with ledger.start_server("--keep-all", env=env) as first_server:
            load.address = first_server.grpc
            with load.run_clients():
                wait_until(lambda: proxy.forwarded_counts[Fault.NONE])
                for proxy.fault in (Fault.DISCONNECT, Fault.ERROR_AFTER_INSERT):
                    wait_until(lambda: proxy.received_counts[proxy.fault])
                    wait_until(
                        lambda: "spanledger_clickhouse_failing 1" in first_server.client.get("/metrics").text
                    )
                    assert load.wait_for_progress()
                    assert first_server.client.get("/readyz").status_code == 200
                proxy.fault = Fault.STALL
                wait_until(lambda: proxy.received_counts[Fault.STALL])
                assert load.wait_for_progress()
            first_server.kill_process()

        # The stalled insert reaches ClickHouse only after the next server has sent the same batch again.
        proxy.fault = Fault.NONE
        with ledger.start_server("--keep-all", env=env) as second_server:
            query_server(second_server, "SELECT 1")
            proxy.resume_event.set()
            wait_until(lambda: proxy.forwarded_counts[Fault.STALL])
            assert_stored_once(second_server, load.acknowledged_spans)


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs that is larger than the 256 MiB that the embedded engine keeps free."""
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=320m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount_command, capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_server_rejects_requests_on_full_disk_and_then_recovers(small_disk):
    sent_batches = []

    def send_new_request():
        sent_batches.append([make_tool_span(), make_chat_span(), make_span()])
        return otlp.post_otlp(server.http, make_traces(*sent_batches[-1]))

    def resend_last_request():
        """Resend the last request over gRPC to a full disk, and return the error code, if any."""
        fill_disk()
        try:
            otlp.export_grpc(server.grpc, make_traces(*sent_batches[-1]))
        except grpc.RpcError as error:
            return error.code()

    def fill_disk():
        with (small_disk / "filler").open("ab") as filler, suppress(OSError):
            os.posix_fallocate(
                filler.fileno(), os.fstat(filler.fileno()).st_size, shutil.disk_usage(small_disk).free
            )

    with LocalInstance(small_disk / "data").start_server("--keep-all") as server:
        send_new_request().raise_for_status()
        query_server(server, "SELECT 1")
        # The server sometimes frees space, so repeat until both a request and its resend are rejected.
        while True:
            fill_disk()
            response = send_new_request()
            if response.status_code != 200 and (grpc_code := resend_last_request()) is not None:
                break
            assert len(sent_batches) < 500
        fill_disk()
        assert (response.status_code, b"cannot be written" in response.content) == (503, True)
        assert grpc_code == grpc.StatusCode.UNAVAILABLE
        assert server.client.get("/healthz").status_code == 200
        assert "spanledger_stores_failing 0" not in server.client.get("/metrics").text
        assert re.search("disk (is|may be) full|No space left", server.get_output("status", code=1))

        (small_disk / "filler").unlink()
        wait_until(lambda: otlp.post_otlp(server.http, make_traces(*sent_batches[-1])).status_code == 200)
        send_new_request().raise_for_status()
        assert server.client.get("/readyz").status_code == 200
        assert_stored_once(server, list(itertools.chain(*sent_batches)))
        assert "Traceback" not in server.log_text

        fill_disk()
        send_new_request()
        fill_disk()
        assert server.stop_process() == 0
