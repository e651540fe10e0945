"""After SIGKILL, every acknowledged request is stored, and a retry duplicates nothing."""

import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil

from tests.support import otlp
from tests.support.otlp import make_chat_span, make_span, make_tool_span, make_traces
from tests.support.server import wait_until
from tests.support.stored import query_server

KILL_COUNT = 6
CLIENT_COUNT = 3


class RetryingClients:
    """Each client sends new requests until one fails, and keeps that one to retry on the next server."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lock = threading.Lock()
        self.unacknowledged = deque()
        self.sent_spans = []

    def get_next_request(self):
        with self.lock:
            if self.unacknowledged:
                return self.unacknowledged.popleft()
            # Small requests are processed in the server process, and large ones in its workers.
            spans = [
                make_one_span()
                for make_one_span in (make_tool_span, make_chat_span, make_span)
                for _ in range(self.random.choice([1, 60]))
            ]
            self.sent_spans += spans
            return make_traces(*spans)

    def send_until_failure(self, address):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            request = self.get_next_request()
            try:
                otlp.export_grpc(address, request)
            except grpc.RpcError:
                self.unacknowledged.append(request)
                return
            time.sleep(0.02)
        raise AssertionError("the server was still accepting requests after 60 s")


def test_events_and_spans_are_stored_once_after_kills_under_load(ledger):
    clients, kill_delays = RetryingClients(seed=7), random.Random(11)
    for _ in range(KILL_COUNT):
        with ledger.start_server("--keep-all") as server, ThreadPoolExecutor(CLIENT_COUNT) as pool:
            client_futures = [
                pool.submit(clients.send_until_failure, server.grpc) for _ in range(CLIENT_COUNT)
            ]
            time.sleep(kill_delays.uniform(0.2, 3.0))
            children = psutil.Process(server.process.pid).children(recursive=True)
            server.kill_process()
            for future in client_futures:
                future.result()
        wait_until(lambda children=children: not any(map(is_alive, children)))
        ledger.run_command("audit", "verify")

    with ledger.start_server("--keep-all") as server:
        for request in clients.unacknowledged:
            otlp.export_grpc(server.grpc, request)
        span_counts = Counter(span.name.split()[0] for span in clients.sent_spans)
        tool_ids = [span.span_id.hex() for span in clients.sent_spans if span.name.startswith("execute_tool")]
        assert Counter(row["span_id"] for row in server.call_operation("audit.list")) == Counter(tool_ids)
        stored_rows = query_server(server, "SELECT SpanId FROM otel_traces")
        assert Counter(row["SpanId"] for row in stored_rows) == Counter(
            span.span_id.hex() for span in clients.sent_spans
        )
        assert (
            server.call_operation("report", name="usage")[0]["input_tokens"] == 100 * span_counts["chat"] > 0
        )
    ledger.run_command("audit", "verify")


def test_killed_worker_is_replaced(ledger):
    ledger.write_settings("[intake]\nworkers = 1\n")
    first, second = (make_traces(*(make_tool_span() for _ in range(300))) for _ in range(2))
    with ledger.start_server() as server:
        otlp.post_otlp(server.http, first).raise_for_status()
        (killed_worker,) = list_ingest_workers(server)
        killed_worker.kill()
        replies = [otlp.post_otlp(server.http, second).status_code for _ in range(2)]
        assert replies in ([503, 200], [200, 200])  # 503 if the request reached it before it exited
        (new_worker,) = list_ingest_workers(server)
        assert new_worker.pid != killed_worker.pid
        assert not is_alive(killed_worker)
        assert len(server.call_operation("audit.list")) == 600


def list_ingest_workers(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if is_alive(child) and "ingest-worker" in child.cmdline()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
