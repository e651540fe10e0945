"""A webhook receiver on loopback that records the bodies it receives."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import override

SECRET_PATH = "/hooks/very-secret"


class WebhookServer(HTTPServer):
    """Responds with `status`. A body is recorded in `accepted` if that is 200, and otherwise in `refused`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_port}{SECRET_PATH}"
        self.status, self.accepted, self.refused = 200, [], []

    def get_accepted_by_rule(self, rule):
        return [body for body in self.accepted if body["rule"] == rule]


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server.status
        assert self.headers["idempotency-key"] == body["id"]
        (self.server.accepted if status == 200 else self.server.refused).append(body)
        self.send_response(status)
        self.end_headers()

    @override
    def log_message(self, *_):
        pass


@contextmanager
def run_webhook_server():
    with WebhookServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
