import json
import shutil
from pathlib import Path

import pytest
from tlog_scales.backend import LocalBackend
from tlog_scales.reader import TilesReader
from tlog_scales.signing import Vkey
from tlog_scales.tiles import leaf_hash

from spanledger_audit.exporter import iter_export_files, update_export, write_export
from spanledger_audit.store.reader import EntryFilter
from spanledger_audit.verify import verified_events, verify_path
from spanledger_common.errors import CorruptDataError, InvalidInputError, RefusedError, UnavailableError
from tests.support.ledger import ADMIN_KWARGS, AuditLogFixture, directory_contains_text


def test_independent_verifier_accepts_growing_export(ledger):
    previous_checkpoint = None
    for size in (1, 255, 256, 257, 70_000):
        ledger.add_events(size - ledger.reader.get_size(), run_id=f"run-{size}")
        export = ledger.export_log()
        tiles = TilesReader(LocalBackend(export))
        checkpoint = tiles.get_checkpoint()
        checkpoint.verify(Vkey.from_string(ledger.first_key))
        tiles.set_size(size)
        assert (checkpoint.size, checkpoint.root_hash) == (size, tiles.calculate_root_hash())
        for index in {0, size // 2, size - 1}:
            tiles.get_inclusion_proof(index, size).check(
                leaf_hash(tiles.get_entry(index)), checkpoint.root_hash
            )
        if previous_checkpoint:
            tiles.get_consistency_proof(previous_checkpoint.size, size).check(
                previous_checkpoint.root_hash, checkpoint.root_hash
            )
        previous_checkpoint = checkpoint
        assert verify_path(export, ledger.first_key).intact == size

    # Reuse this log of several segments to test lookup and erasure across them.
    ledger.add_event(run_id="run-257")
    assert [event.index for event in ledger.reader.iter_events(EntryFilter(run="run-257"))] == [256, 70_000]
    assert ledger.log.erase_run("run-257", **ADMIN_KWARGS).records == 2
    assert (ledger.contains_text("run-257"), ledger.verify_log().retired) == (False, 2)


def test_export_stores_bodies_as_json_lines(ledger):
    ledger.add_event("one", tool="rm")
    _, (salt, facts) = map(json.loads, (ledger.export_log() / "facts/000.p/2.jsonl").read_text().splitlines())
    assert (len(salt), facts["tool"]) == (32, "rm")


def test_update_writes_only_changed_files(ledger):
    ledger.add_event(run_id="erased-run")
    ledger.add_events(1100)
    export = ledger.export_log()
    assert write_export(ledger.reader, export).written == 1
    ledger.log.erase_run("erased-run", **ADMIN_KWARGS)
    assert write_export(ledger.reader, export).written == 3 + 4 + 1
    assert not directory_contains_text(export, "erased-run")
    assert len(list(verified_events(export, ledger.first_key))) == 1101
    with pytest.raises(InvalidInputError, match="--key"):
        next(verified_events(export))


def test_export_omits_retired_parts_before_purge(ledger, monkeypatch):
    monkeypatch.setattr("spanledger_audit.retention.erasure.purge_retired_parts", lambda _: None)
    ledger.add_event(run_id="erased-run")
    ledger.log.erase_run("erased-run", **ADMIN_KWARGS)
    assert not directory_contains_text(ledger.export_log(), "erased-run")
    assert any("still stored" in line for line in ledger.verify_log().unchecked)


@pytest.mark.parametrize("is_first_export", [True, False])
def test_export_completes_after_interruption(ledger, is_first_export):
    ledger.add_event(run_id="erased-run")
    if not is_first_export:
        ledger.export_log()
    ledger.add_events(600)
    with pytest.raises(ZeroDivisionError):
        write_export(ledger.reader, ledger.base_directory / "export", lambda *_: 1 / 0)
    ledger.log.erase_run("erased-run", **ADMIN_KWARGS)
    assert verify_path(ledger.export_log(), ledger.first_key).retired == 1
    assert not directory_contains_text(ledger.base_directory / "export", "erased-run")


def test_export_refuses_to_overwrite_other_files(ledger, tmp_path):
    other = AuditLogFixture(tmp_path / "other")
    other.log.close()
    shutil.copytree(other.export_log(), tmp_path / "theirs")
    with pytest.raises(RefusedError, match="another log"):
        ledger.export_log("theirs")
    with pytest.raises(RefusedError, match="not part of an export"):
        ledger.export_log("other")
    with pytest.raises(RefusedError, match="is a file"):
        ledger.export_log("theirs/checkpoint")
    assert verify_path(tmp_path / "theirs", other.first_key).status == "ok"


def test_update_rejects_path_traversal_and_missing_checkpoint(tmp_path):
    with pytest.raises(CorruptDataError, match="not part"):
        update_export(tmp_path / "export", lambda _: [("tile/../../escaped", b"")])
    with pytest.raises(UnavailableError, match="interrupted"):
        update_export(tmp_path / "export", lambda _: [])


def test_first_export_rejects_tree_that_differs_from_checkpoint(ledger, tmp_path):
    ledger.add_event()
    files = dict(iter_export_files(ledger.reader, None)) | {"tile/0/000.p/2": bytes(64)}
    with pytest.raises(CorruptDataError, match="does not match its checkpoint"):
        update_export(tmp_path / "first", lambda _: files.items())
    assert not read_export_files(tmp_path / "first")


def test_update_rejects_corrupt_store(ledger):
    ledger.add_event(tool="delete")
    export = ledger.export_log()
    ledger.add_event()
    ledger.execute_sql("UPDATE entries_0 SET facts = replace(facts, 'delete', 'list')")
    with pytest.raises(CorruptDataError, match="entry 1"):
        ledger.export_log()
    assert verify_path(export, ledger.first_key).status == "ok"


@pytest.mark.parametrize("forged_events", [1, 2, 3], ids=["shorter", "as long", "longer"])
def test_update_rejects_different_history(ledger, tmp_path, forged_events):
    ledger.add_events(2, tool="delete")
    export, forged = ledger.export_log(), AuditLogFixture(tmp_path / "forged")
    original_files = read_export_files(export)
    with forged.log:
        forged.add_events(forged_events)
        with pytest.raises(CorruptDataError, match="keep the export"):
            update_export(export, lambda _: iter_export_files(forged.reader, None))
    assert read_export_files(export) == original_files


def read_export_files(export):
    return {path: path.read_bytes() for path in export.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "corrupt_content"),
    [
        ("facts/000.jsonl", lambda content: content.replace(b"delete", b"list")),
        ("identities/000.jsonl", lambda content: b"null\n" * 256),
        ("facts/001.p/46.jsonl", lambda content: b"null\n" * 46),
        ("checkpoint", lambda content: content[:-20] + content[-20:-8].swapcase() + content[-8:]),
    ],
)
def test_update_rejects_corrupt_bodies_and_signature(ledger, name, corrupt_content):
    ledger.add_events(300, tool="delete")
    export = ledger.export_log()
    original_files = read_export_files(export)
    ledger.add_event()
    files = dict(iter_export_files(ledger.reader, None))
    files[name] = corrupt_content(files[name])
    with pytest.raises(CorruptDataError, match="keep the export"):
        update_export(export, lambda _: files.items())
    assert read_export_files(export) == original_files


def test_update_keeps_body_that_store_lost(ledger):
    ledger.add_event(tool="delete")
    export = ledger.export_log()
    ledger.add_event()
    ledger.execute_sql("UPDATE entries_0 SET facts = NULL WHERE idx = 1")
    with pytest.raises(CorruptDataError, match="entry 1 lacks its facts"):
        ledger.export_log()
    assert directory_contains_text(export, "delete")


@pytest.mark.parametrize("failing_rename", [1, 4, 8])
def test_update_completes_after_failed_rename(ledger, monkeypatch, failing_rename):
    ledger.add_event(run_id="erased-run")
    ledger.add_events(300)
    ledger.export_log()
    ledger.log.erase_run("erased-run", **ADMIN_KWARGS)
    allowed_renames, replace = iter(range(1, failing_rename)), Path.replace
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda *paths: replace(*paths) if next(allowed_renames, 0) else 1 / 0)
        ledger.export_log()
    assert verify_path(ledger.export_log(), ledger.first_key).retired == 1
