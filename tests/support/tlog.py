"""An in-memory log, and two witnesses on loopback: a mock and an independent implementation."""

import base64
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from spanledger_audit import tlog

START_TIMEOUT_SECONDS = 60


class MemoryLog:
    """Uses the recursive definition in RFC 6962, so it shares no tree code with the product."""

    def __init__(self, size, signer=None, label="entry"):
        self.entries = [f"{label} {index}".encode() for index in range(size)]
        self.leaves = [sha256(b"\0" + entry).digest() for entry in self.entries]
        self.signer = signer or tlog.Signer.generate_key("example.com/log")
        self.hash_subtree = cache(self._compute_subtree_hash)

    def _compute_subtree_hash(self, start, end):
        if end - start < 2:
            return self.leaves[start] if end > start else sha256().digest()
        half = 1
        while half * 2 < end - start:
            half *= 2
        return sha256(
            b"\1" + self.hash_subtree(start, start + half) + self.hash_subtree(start + half, end)
        ).digest()

    def read_hash(self, level, index):
        return self.hash_subtree(index << level, (index + 1) << level)

    def compute_root(self, size):
        return self.hash_subtree(0, size)

    def sign_checkpoint(self, size):
        return tlog.Checkpoint(self.signer.name, size, self.compute_root(size)).to_signed_note(self.signer)


class Cosigner:
    def __init__(self, name="example.com/witness"):
        self._key = Ed25519PrivateKey.generate()
        self.verifier = tlog.Verifier(name, 4, self._key.public_key().public_bytes_raw())

    def make_signature_line(self, note, seconds=None):
        seconds = int(time.time()) if seconds is None else seconds
        text = note[: note.rindex(b"\n\n") + 1]
        signature = self._key.sign(b"cosignature/v1\ntime %d\n" % seconds + text)
        encoded = base64.b64encode(self.verifier.key_id + seconds.to_bytes(8) + signature).decode()
        return f"\u2014 {self.verifier.name} {encoded}\n".encode()


class MockWitness(Cosigner):
    """Implements version 1.0 of tlog-witness. Replace `handle_request` to inject a bad reply."""

    def __init__(self, *logs):
        super().__init__()
        self.logs = list(logs)
        self.latest = {}
        self.request_count = 0

    def handle_request(self, body):
        header, note = body.split(b"\n\n", 1)
        old_size_line, *proof = header.split(b"\n")
        if tlog.peek_checkpoint(note).origin not in {log.name for log in self.logs}:
            return 404, b""
        try:
            checkpoint = tlog.open_checkpoint(note, self.logs)
            size, root = self.latest.get(checkpoint.origin, (0, tlog.EMPTY_ROOT))
            if old_size_line != b"old %d" % size or (size == checkpoint.size and root != checkpoint.root):
                return 409, b"%d\n" % size
            tlog.check_consistency(
                [base64.b64decode(line) for line in proof], size, root, checkpoint.size, checkpoint.root
            )
        except tlog.UnknownKeyError:
            return 403, b""
        except tlog.InvalidProofError:
            return 422, b""
        self.latest[checkpoint.origin] = checkpoint.size, checkpoint.root
        return 200, self.make_signature_line(note)


@contextmanager
def run_mock_witness(*logs):
    """Serve a MockWitness that trusts the verifiers `logs`, and yield it with its `url` set."""
    witness = MockWitness(*logs)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            witness.request_count += 1
            body = self.rfile.read(int(self.headers["content-length"]))
            status, reply = witness.handle_request(body) if self.path == "/add-checkpoint" else (404, b"")
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that timed out has closed its socket
        witness.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield witness
        finally:
            server.shutdown()


@contextmanager
def run_external_witness(directory, *logs):
    """Run aics-witness for the verifiers `logs`, and yield a tlog.Witness. Skips if it is not installed."""
    executable = os.environ.get("SPANLEDGER_TEST_WITNESS")
    if not executable:
        pytest.skip("SPANLEDGER_TEST_WITNESS does not name an aics-witness executable")
    env = {**os.environ, "AICS_WITNESS_CONFIG": str(directory / "witness.json")}

    def run_command(*arguments):
        return subprocess.run([executable, *arguments], env=env, check=True, capture_output=True, text=True)

    vkey = run_command("init", "--name", "example.com/foreign").stdout.split()[-1]
    for log in logs:
        run_command("add-log", "--origin", log.name, "--vkey", str(log))
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    with subprocess.Popen([executable, "serve", "--listen", f"127.0.0.1:{port}"], env=env) as process:
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _is_listening(port):
                assert time.monotonic() < deadline, f"the witness is not listening on port {port}"
                assert process.poll() is None, "the witness exited"
                time.sleep(0.02)
            yield tlog.Witness("foreign", tlog.Verifier.from_text(vkey), f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
