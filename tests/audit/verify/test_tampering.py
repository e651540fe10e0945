import random
import shutil

import pytest

from spanledger_audit.model.encoding import encode_entry
from spanledger_audit.model.leaves import EncodedEntry, EntryClass
from spanledger_audit.store.schema import INDEX_BLOCK_ENTRIES
from spanledger_audit.tlog import decode_bundle, encode_bundle, hash_leaf
from spanledger_audit.verify import verified_events, verify_path, verify_store
from spanledger_common.errors import CorruptDataError, InvalidInputError
from tests.support.ledger import ADMIN, ADMIN_KWARGS, AuditLogFixture

SIZE = INDEX_BLOCK_ENTRIES + 10


@pytest.fixture(scope="module")
def original_ledger(tmp_path_factory):
    ledger = AuditLogFixture(tmp_path_factory.mktemp("original"))
    ledger.add_event(content=b"prompt")
    ledger.log.add_hold(run="run", **ADMIN_KWARGS)
    ledger.add_events(SIZE - ledger.reader.get_size(), tool="delete", run_id="run", actor="ann")
    ledger.export_log()
    ledger.log.close()
    return ledger


@pytest.fixture
def ledger_copy(original_ledger, tmp_path):
    shutil.copytree(original_ledger.base_directory, tmp_path, dirs_exist_ok=True)
    ledger = AuditLogFixture(tmp_path)
    yield ledger
    ledger.log.close()


SWAP_ENTRIES_SQL = (
    "UPDATE entries_0 SET idx = -idx WHERE idx IN (7, 8); UPDATE entries_0 SET idx = 15 + idx WHERE idx < 0"
)
STORE_MODIFICATIONS = {
    "facts": ("UPDATE entries_0 SET facts = replace(facts, 'delete', 'list') WHERE idx >= 300", 300),
    "identities": ("UPDATE entries_0 SET identities = replace(identities, 'ann', 'bob') WHERE idx = 9", 9),
    "note": ("UPDATE entries_0 SET facts = replace(facts, 'ticket', 'whim') WHERE idx = 2", 2),
    "leaf": (
        "UPDATE entries_0 SET leaf = substr(leaf, 1, 47) || zeroblob(16) || substr(leaf, 64) WHERE idx = 5",
        5,
    ),
    "version": ("UPDATE entries_0 SET leaf = x'02' || substr(leaf, 2) WHERE idx = 5", 5),
    "no leaf": ("UPDATE entries_0 SET leaf = NULL WHERE idx = 5", 5),
    "a number": ("UPDATE entries_0 SET facts = 7 WHERE idx = 5", 5),
    "no facts": ("UPDATE entries_0 SET facts = NULL WHERE idx = 6", 6),
    "empty facts": ("UPDATE entries_0 SET facts = x'' WHERE idx = 6", 6),
    "no identities": ("UPDATE entries_0 SET identities = NULL WHERE idx = 6", 6),
    "vault": ("UPDATE entries_0 SET vault = vault || 'x' WHERE idx = 1", 1),
    "no vault": ("UPDATE entries_0 SET vault = NULL", 1),
    "added vault": ("UPDATE entries_0 SET vault = x'00' WHERE idx = 4", 4),
    "removed": ("DELETE FROM entries_0 WHERE idx = 700", 700),
    "removed last": (f"DELETE FROM entries_0 WHERE idx = {SIZE - 1}", SIZE - 1),
    "reordered": (SWAP_ENTRIES_SQL, 7),
    "added": (
        f"INSERT INTO entries_0 SELECT {SIZE}, leaf, facts, identities, NULL FROM entries_0 WHERE idx = 5",
        SIZE,
    ),
    "hidden hold": ("DELETE FROM classes WHERE idx = 2", 2),
    "false class": ("INSERT INTO classes VALUES (3, 5)", None),
    "hidden run": ("DELETE FROM tags WHERE tile = 3", None),
    "false tag": ("INSERT INTO tags VALUES (0, x'010203040506', 1)", None),
    "removed dedup key": ("DELETE FROM sources WHERE idx = 40", 40),
    "added dedup key": ("INSERT INTO sources VALUES (zeroblob(20), 40)", None),
    "upper tile": ("UPDATE tiles SET hashes = zeroblob(length(hashes)) WHERE level = 1", 0),
    "added tile": ("INSERT INTO tiles VALUES (0, 99, zeroblob(32))", None),
    "trigger": ("CREATE TRIGGER t AFTER INSERT ON entries_0 BEGIN SELECT 1; END", None),
    "no table": ("DROP TABLE entries_0", None),
    "checkpoint": (f"UPDATE state SET value = CAST(replace(value, '\n{SIZE}\n', '\n256\n') AS BLOB)", None),
    "huge checkpoint": (
        f"UPDATE state SET value = CAST(replace(value, '\n{SIZE}\n', '\n{2**64 - 1}\n') AS BLOB)",
        SIZE,
    ),
    "no checkpoint": ("DELETE FROM state", None),
}


def test_unmodified_store_and_export_verify(ledger_copy):
    assert (
        ledger_copy.verify_log().intact,
        verify_path(ledger_copy.base_directory / "export", ledger_copy.first_key).intact,
    ) == (
        SIZE,
        SIZE,
    )


@pytest.mark.parametrize(("script", "first_bad"), STORE_MODIFICATIONS.values(), ids=STORE_MODIFICATIONS)
def test_modified_store_fails(ledger_copy, script, first_bad):
    ledger_copy.execute_sql(script)
    verdict = ledger_copy.verify_log()
    assert (verdict.status, verdict.first_bad, verdict.exit_code) == ("failed", first_bad, 1), verdict.problem


def test_verified_events_raises_on_corruption(ledger_copy):
    ledger_copy.execute_sql(STORE_MODIFICATIONS["no facts"][0])
    with pytest.raises(CorruptDataError, match="entry 6 lacks its facts"):
        list(verified_events(ledger_copy.directory))


def test_reader_raises_on_unparseable_leaf(ledger_copy):
    ledger_copy.execute_sql(STORE_MODIFICATIONS["no leaf"][0])
    with pytest.raises(CorruptDataError):
        ledger_copy.get_event_ids()


def test_rewritten_tree_fails_and_writer_rejects_it(ledger):
    ledger.add_events(3)
    leaves = decode_bundle((ledger.export_log() / "tile/entries/000.p/4").read_bytes())
    hashes = b"".join(hash_leaf(leaves[index]) for index in (0, 1, 3, 2))
    ledger.execute_sql(
        SWAP_ENTRIES_SQL.replace("7, 8", "2, 3").replace("15", "5")
        + f"; UPDATE tiles SET hashes = x'{hashes.hex()}'"
    )
    assert "root" in ledger.verify_log().problem
    with pytest.raises(CorruptDataError, match="does not match its checkpoint"):
        ledger.reopen_log()


EDITS = {
    "changed": lambda items: [*items[:5], items[5][:-3] + b"x" + items[5][-2:], *items[6:]],
    "removed": lambda items: items[:5] + items[6:],
    "reordered": lambda items: [*items[:5], items[6], items[5], *items[7:]],
    "added": lambda items: [*items[:5], items[9], *items[5:]],
    "added last": lambda items: [*items, items[9]],
    "removed last": lambda items: items[:-1],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    "name", ["tile/entries/016.p/10", "facts/016.p/10.jsonl", "identities/016.p/10.jsonl"]
)
def test_modified_export_fails(ledger_copy, name, edit):
    path = ledger_copy.base_directory / "export" / name
    if name.startswith("tile"):
        path.write_bytes(encode_bundle(EDITS[edit](decode_bundle(path.read_bytes()))))
    else:
        path.write_bytes(b"".join(line + b"\n" for line in EDITS[edit](path.read_bytes().splitlines())))
    verdict = verify_path(ledger_copy.base_directory / "export", ledger_copy.first_key)
    first_bad = {"added last": SIZE, "removed last": SIZE - 1}.get(edit, INDEX_BLOCK_ENTRIES + 5)
    assert (verdict.status, verdict.first_bad) == ("failed", first_bad), verdict.problem


def test_verify_checks_every_export_file(ledger):
    ledger.add_events(260)
    export, rng = ledger.export_log(), random.Random(1)
    files = [path for path in export.rglob("*") if path.is_file()]
    assert len(files) == 10
    for path in files:
        content = path.read_bytes()
        flip_offsets = [rng.randrange(len(content)) for _ in range(8)]
        flipped = [
            content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :] for offset in flip_offsets
        ]
        for corrupt_content in (*flipped, b"", content[:-1], content + b"\n", content * 2, None):
            path.unlink() if corrupt_content is None else path.write_bytes(corrupt_content)
            assert verify_path(export, ledger.first_key).status == "failed", (path, corrupt_content)
        path.write_bytes(content)
    for unexpected_path in ("notes.txt", "log.db", "tile/0/002", "facts/001.p/4.jsonl", "tile/2/000.p/1"):
        (export / unexpected_path).parent.mkdir(parents=True, exist_ok=True)
        (export / unexpected_path).write_bytes(b"")
        assert unexpected_path in verify_path(export, ledger.first_key).problem
        (export / unexpected_path).unlink()
    assert verify_path(export, ledger.first_key).status == "ok"


def test_corrupt_database_file_returns_verdict(ledger):
    ledger.add_events(300)
    ledger.log.close()
    path, rng = ledger.directory / "log.db", random.Random(2)
    content = path.read_bytes()
    for corrupt_content in (b"", b"not a database" * 99, content[: len(content) // 2]):
        path.write_bytes(corrupt_content)
        assert verify_store(ledger.directory).status == "failed"
    for page in range(0, len(content), 8192):
        path.write_bytes(content[:page] + rng.randbytes(200) + content[page + 200 :])
        assert verify_store(ledger.directory).status != "ok", page


def test_saved_checkpoint_detects_rollback_and_fork(ledger):
    ledger.add_event()
    ledger.log.close()
    shutil.copytree(ledger.directory, ledger.base_directory / "old")
    ledger.reopen_log()
    ledger.add_event()
    saved_checkpoint = ledger.reader.get_checkpoint().encode()
    for checkpoint_text in (
        saved_checkpoint,
        saved_checkpoint.rstrip(),
        b"\xef\xbb\xbf" + saved_checkpoint.replace(b"\n", b"\r\n"),
    ):
        assert ledger.verify_log(checkpoint=checkpoint_text).status == "ok"
    ledger.log.close()
    shutil.rmtree(ledger.directory)
    (ledger.base_directory / "old").rename(ledger.directory)
    assert "has only 2" in ledger.verify_log(checkpoint=saved_checkpoint).problem
    ledger.reopen_log()
    ledger.add_events(2)
    assert "does not extend" in ledger.verify_log(checkpoint=saved_checkpoint).problem
    with pytest.raises(InvalidInputError, match="saved checkpoint"):
        ledger.verify_log(checkpoint=b"hello")


def test_log_signed_by_other_key_fails(ledger, original_ledger):
    assert verify_store(ledger.directory, original_ledger.first_key).status == "failed"
    assert verify_path(ledger.export_log(), original_ledger.first_key).status == "failed"
    assert ledger.verify_log(checkpoint=original_ledger.reader.get_checkpoint().encode()).status == "failed"
    with pytest.raises(InvalidInputError, match="--key"):
        verify_path(ledger.export_log(), None)


def test_signed_control_of_unknown_kind_is_inconclusive(ledger, original_ledger, monkeypatch):
    monkeypatch.setattr("spanledger_audit.model.log_state.LogState.apply_control", lambda *_: None)
    ledger.log._writer.commit_entry(encode_entry(EntryClass.CONTROL, b'{"kind":"amnesty"}', {}, ADMIN))
    monkeypatch.undo()
    assert (ledger.verify_log().exit_code, "amnesty" in ledger.verify_log().problem) == (3, True)
    assert verify_store(ledger.directory, original_ledger.first_key).exit_code == 1


def test_signed_leaf_of_unknown_class_is_inconclusive(ledger):
    key, (encoded_entry,) = ledger.make_keyed_event()
    ledger.log.append_events(
        [
            (
                key,
                [
                    EncodedEntry(
                        b"\x09" + encoded_entry.leaf_suffix[1:], encoded_entry.facts, encoded_entry.identities
                    )
                ],
            )
        ]
    )
    assert ledger.verify_log().exit_code == 3
