import itertools

import pytest

from spanledger_audit import tlog
from spanledger_common.errors import InvalidInputError
from tests.support.tlog import Cosigner, MemoryLog

LOG = MemoryLog(3)
NOTE = LOG.sign_checkpoint(3)
WITNESSES = {name: Cosigner(f"example.com/{name}") for name in "abcd"}
WITNESS_LINES = "".join(f"witness {name} {witness.verifier}\n" for name, witness in WITNESSES.items())
NESTED_POLICY = (
    f"# A comment\nlog {LOG.signer.verifier}\n\n{WITNESS_LINES}group x 2 a b c\n\tgroup y all x d\nquorum y\n"
)


def make_cosigned_note(names):
    return NOTE + b"".join(WITNESSES[name].make_signature_line(NOTE, 1000) for name in names)


@pytest.mark.parametrize(
    "text", [NESTED_POLICY, "\ufeff" + NESTED_POLICY.replace("\n", "\r\n")], ids=["plain", "windows"]
)
def test_check_quorum_evaluates_nested_groups(text):
    policy = tlog.WitnessPolicy.from_text(text)
    assert policy.logs == [LOG.signer.verifier]
    for count in range(5):
        for names in itertools.combinations("abcd", count):
            if "d" in names and count >= 3:
                assert policy.check_quorum(make_cosigned_note(names)) == dict.fromkeys(names, 1000)
            else:
                with pytest.raises(tlog.QuorumNotMetError):
                    policy.check_quorum(make_cosigned_note(names))


def test_check_quorum_counts_each_witness_once():
    policy = tlog.WitnessPolicy.from_keys([str(witness.verifier) for witness in WITNESSES.values()], 2)
    assert len(policy.check_quorum(make_cosigned_note("ab"))) == 2
    with pytest.raises(tlog.QuorumNotMetError, match=r"lacks example\.com/b"):
        policy.check_quorum(make_cosigned_note("aa"))


def test_quorum_none_rejects_cosignature_of_other_checkpoint():
    policy = tlog.WitnessPolicy.from_text(WITNESS_LINES + "quorum none")
    assert policy.check_quorum(NOTE) == {}
    with pytest.raises(tlog.InvalidSignatureError):
        policy.check_quorum(NOTE + WITNESSES["a"].make_signature_line(LOG.sign_checkpoint(2)))


def test_add_signatures_replaces_earlier_cosignature():
    later_signature = WITNESSES["a"].make_signature_line(NOTE, 2000)
    assert tlog.add_signatures(make_cosigned_note("a"), later_signature) == NOTE + later_signature


@pytest.mark.parametrize(
    ("last_lines", "cause"),
    [
        ("", "no quorum line"),
        ("quorum a\nquorum b", "line 6.*already"),
        ("quorum x\ngroup x any a", "line 5.*defined above"),
        ("group x 3 a b", "quorum of 3"),
        ("group x 0 a b", "quorum of 0"),
        ("group x two a b", "decimal"),
        ("group x 2 a a", "member of a group already"),
        ("group x any a\ngroup y any a", "member of a group already"),
        ("group x any none", "defined above"),
        ("group a any b", "already in use"),
        ("witnes e", "expected"),
        (f"witness e {LOG.signer.verifier}", "a log's key"),
        (f"witness e {tlog.Verifier('alias', 4, WITNESSES['a'].verifier.public_key)}", "listed twice"),
    ],
    ids=range(13),
)
def test_invalid_policy_error_gives_cause(last_lines, cause):
    with pytest.raises(InvalidInputError, match=cause):
        tlog.WitnessPolicy.from_text(WITNESS_LINES + last_lines)
