import itertools
import socket
import subprocess
import sys
import time

import pytest

from spanledger_audit import tlog
from spanledger_audit.tlog.witness import request_cosignature
from spanledger_common.errors import InvalidInputError, RefusedError, UnavailableError
from tests.support.tlog import Cosigner, MemoryLog, run_external_witness, run_mock_witness

LOG = MemoryLog(300)


def cosign_checkpoint(witness, size, log=LOG, **options):
    return request_cosignature(witness.url, witness.verifier, log.sign_checkpoint(size), log, **options)


@pytest.fixture
def mock_witness():
    with run_mock_witness(LOG.signer.verifier) as witness:
        yield witness


@pytest.fixture
def external_witness(tmp_path):
    with run_external_witness(tmp_path, LOG.signer.verifier) as witness:
        yield witness


@pytest.mark.parametrize("fixture_name", ["mock_witness", "external_witness"])
def test_witness_cosigns_growing_log_and_rejects_other_history(fixture_name, request):
    witness = request.getfixturevalue(fixture_name)
    policy = tlog.WitnessPolicy.from_keys([str(witness.verifier)])
    for size, old_size in [(0, 0), (5, 0), (8, 5), (8, 8), (257, 0), (290, 999)]:
        note = tlog.add_signatures(
            LOG.sign_checkpoint(size), cosign_checkpoint(witness, size, old_size=old_size)
        )
        [seconds] = policy.check_quorum(note).values()
        assert seconds == pytest.approx(time.time(), abs=60)
        assert tlog.open_checkpoint(note, [LOG.signer.verifier]).size == size

    with pytest.raises(tlog.WitnessConflictError, match="seen 290 entries"):
        cosign_checkpoint(witness, 100)
    for size in (290, 300):
        with pytest.raises(tlog.WitnessConflictError, match="does not extend"):
            cosign_checkpoint(witness, size, MemoryLog(300, LOG.signer, "forged"))
    with pytest.raises(RefusedError, match="does not know this log"):
        cosign_checkpoint(witness, 1, MemoryLog(1, tlog.Signer.generate_key("example.com/other")))
    with pytest.raises(RefusedError, match="does not trust"):
        cosign_checkpoint(witness, 1, MemoryLog(1))


@pytest.mark.parametrize(
    ("status", "reply", "error", "cause"),
    [
        (503, b"", UnavailableError, "503"),
        (429, b"", UnavailableError, "429"),
        (400, b"", RefusedError, "400"),
        (409, b"many", UnavailableError, "without a size"),
        (200, b"<html>", RefusedError, "no valid cosignature"),
        (200, Cosigner().make_signature_line(LOG.sign_checkpoint(5)), RefusedError, "no given key"),
        (200, bytes(100_000), UnavailableError, "more than"),
    ],
    ids=range(7),
)
def test_invalid_reply_raises_matching_error(mock_witness, status, reply, error, cause):
    mock_witness.handle_request = lambda _: (status, reply)
    with pytest.raises(error, match=cause):
        cosign_checkpoint(mock_witness, 5)


def test_cosignature_of_other_text_is_rejected(mock_witness):
    extended_note = tlog.split_note(LOG.sign_checkpoint(5))[0].encode() + b"\nmore\n\n"
    for reply in (
        mock_witness.make_signature_line(LOG.sign_checkpoint(4)),
        b"more\n\n" + mock_witness.make_signature_line(extended_note),
    ):
        mock_witness.handle_request = lambda _, reply=reply: (200, reply)
        with pytest.raises(RefusedError):
            cosign_checkpoint(mock_witness, 5)


def test_repeated_conflicts_stop_at_max_attempts(mock_witness):
    sizes = itertools.count(1)
    mock_witness.handle_request = lambda _: (409, b"%d\n" % next(sizes))
    with pytest.raises(UnavailableError, match="3 attempts"):
        cosign_checkpoint(mock_witness, 100)
    assert mock_witness.request_count == 3


def test_unreachable_or_unresponsive_witness_is_unavailable():
    witness = Cosigner()
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        witness.url = f"http://127.0.0.1:{server_socket.getsockname()[1]}"
        with pytest.raises(UnavailableError, match="cannot be reached"):
            cosign_checkpoint(witness, 5)
        server_socket.listen()
        with pytest.raises(UnavailableError, match=r"within 0\.1 seconds"):
            cosign_checkpoint(witness, 5, timeout=0.1)


def test_witness_without_url_is_invalid_input():
    with pytest.raises(InvalidInputError, match="URL"):
        cosign_checkpoint(tlog.Witness("w", Cosigner().verifier), 5)


def test_importing_tlog_does_not_import_httpx():
    code = "import sys, spanledger_audit.tlog; sys.exit('httpx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
