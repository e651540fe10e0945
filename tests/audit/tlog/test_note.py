import json

import pytest

from spanledger_audit import tlog
from spanledger_audit.tlog.text import to_base64
from spanledger_common.errors import InvalidInputError
from tests.support.shared import require_shared_path
from tests.support.tlog import Cosigner, MemoryLog

LOG = MemoryLog(11)
SIGNER, KEY = LOG.signer, LOG.signer.verifier
NOTE = tlog.sign_note("first\n\nsecond\n", SIGNER)
LINE = NOTE.rpartition(b"\n\n")[2]
ROOT = to_base64(LOG.compute_root(5))


def test_open_note_accepts_specification_example():
    [case] = json.loads(require_shared_path("vectors", "signed-note.json").read_text())
    key = tlog.Verifier.from_text(case["vkey"])
    assert str(key) == case["vkey"]
    assert tlog.open_note(case["note"].encode(), [key]).text == "This is an example message.\n"


def test_keys_round_trip_through_text():
    assert tlog.Verifier.from_text(f"\ufeff{KEY}\r\n") == KEY
    assert tlog.Signer.from_text(SIGNER.to_private_text() + "\n").verifier == KEY
    with_plus = tlog.Verifier("a", 1, b"\xef\xbe" + b"\xfb\xef\xbe" * 10)
    assert str(with_plus).count("+") > 2
    assert tlog.Verifier.from_text(str(with_plus)) == with_plus


@pytest.mark.parametrize(
    ("vkey", "cause"),
    [
        ("", "NAME"),
        ("a+00000000+", "NAME"),
        (str(KEY)[:-4], "29 bytes"),
        ("other" + str(KEY), "does not match"),
        ("a b" + str(KEY), "not a valid key name"),
        ("a+00000000+" + to_base64(b"\2" + bytes(91)), "type 2"),
        (SIGNER.to_private_text(), "private key"),
    ],
    ids=range(7),
)
def test_invalid_key_error_gives_cause_without_key(vkey, cause):
    with pytest.raises(InvalidInputError, match=cause) as caught:
        tlog.Verifier.from_text(vkey)
    assert SIGNER.to_private_text()[-20:] not in str(caught.value)


def test_open_note_distinguishes_unknown_key_from_invalid_signature():
    assert tlog.open_note(NOTE, [KEY]).text == "first\n\nsecond\n"
    with pytest.raises(tlog.UnknownKeyError, match=KEY.key_id.hex()):
        tlog.open_note(NOTE, [tlog.Signer.generate_key(KEY.name).verifier])
    with pytest.raises(tlog.InvalidSignatureError):
        tlog.open_note(b"F" + NOTE[1:], [KEY])


def test_open_note_ignores_unknown_keys_but_rejects_invalid_signature():
    others = [tlog.Signer.generate_key(f"other{number}") for number in range(20)]
    opened = tlog.open_note(tlog.sign_note("text\n", *others, SIGNER, SIGNER), [KEY])
    assert [signature.verifier for signature in opened.verified] == [KEY]
    with pytest.raises(tlog.InvalidSignatureError):
        tlog.open_note(tlog.sign_note("text\n", SIGNER) + LINE, [KEY])


@pytest.mark.parametrize(
    "note",
    [
        b"",
        b"text\n\n",
        NOTE[:-1],
        NOTE + b"\n",
        NOTE + b"x\n",
        b"\xff" + NOTE,
        b"\t" + NOTE,
        NOTE + LINE * 100,
        NOTE.replace(b"=\n", b"\n"),
        NOTE + "\u2014 a AAAA\n".encode(),
        b"x" * 2**20 + NOTE,
    ],
    ids=range(11),
)
def test_open_note_rejects_malformed_note(note):
    with pytest.raises(tlog.MalformedNoteError):
        tlog.open_note(note, [KEY])


@pytest.mark.parametrize("text", ["", "no newline", "a\rb\n"])
def test_sign_note_rejects_invalid_text(text):
    with pytest.raises(InvalidInputError):
        tlog.sign_note(text, SIGNER)


@pytest.mark.parametrize(
    "text",
    [
        *(f"log\n{size}\n{ROOT}\n" for size in ("05", "+5", "-5", "1_0", "\u0665", " 5", "", 2**64, 0)),
        *(f"log\n5\n{root}\n" for root in (ROOT[:-1], ROOT[4:], ROOT[:-2] + "B=", ROOT + "\nextension")),
        f"\n5\n{ROOT}\n",
        f"log\n5\n{ROOT}",
    ],
)
def test_checkpoint_rejects_non_canonical_text(text):
    with pytest.raises(tlog.MalformedNoteError):
        tlog.Checkpoint.from_text(text)


def test_open_checkpoint_requires_log_key_of_origin():
    assert tlog.open_checkpoint(LOG.sign_checkpoint(5), [KEY]) == tlog.Checkpoint(
        KEY.name, 5, LOG.compute_root(5)
    )
    with pytest.raises(tlog.UnknownKeyError, match="another"):
        tlog.open_checkpoint(tlog.Checkpoint("another", 5, LOG.compute_root(5)).to_signed_note(SIGNER), [KEY])
    witness = Cosigner(KEY.name)
    with pytest.raises(tlog.UnknownKeyError):
        tlog.open_checkpoint(
            LOG.sign_checkpoint(5) + witness.make_signature_line(LOG.sign_checkpoint(5)), [witness.verifier]
        )
