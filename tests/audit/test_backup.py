import shutil

import pytest

from spanledger_audit.backup import restore_log, write_backup
from spanledger_audit.verify import verify_path, verify_store
from spanledger_common.errors import CorruptDataError, InvalidInputError, RefusedError, UnavailableError
from tests.support.ledger import ADMIN, ADMIN_KWARGS


def delete_and_restore_log(ledger, **options):
    ledger.log.close()
    shutil.rmtree(ledger.directory, ignore_errors=True)
    restored = restore_log(
        ledger.base_directory / "backup",
        ledger.directory,
        ledger.keys_directory,
        by=ADMIN,
        clock=lambda: ledger.now,
        **options,
    )
    ledger.reopen_log()
    return restored


def test_restore_uses_new_origin_and_keeps_erasures_and_holds(ledger):
    vault_index = ledger.add_event("kept", run_id="held", content=b"prompt")
    ledger.add_event(run_id="erased-run")
    assert write_backup(ledger.reader, ledger.base_directory / "backup") == 3
    assert verify_path(ledger.base_directory / "backup", ledger.first_key).status == "ok"
    ledger.log.erase_run("erased-run", **ADMIN_KWARGS)
    ledger.log.add_hold(run="held", **ADMIN_KWARGS)
    ledger.log.rotate_key(**ADMIN_KWARGS)
    later_event = ledger.make_keyed_event("later", content=b"lost with the disk")
    ledger.log.append_events([later_event])
    saved_checkpoint = ledger.reader.get_checkpoint().encode()

    restored = delete_and_restore_log(ledger, export=ledger.export_log(), key=ledger.first_key)
    assert (restored.from_backup, restored.from_export) == (3, 6)
    assert not ledger.contains_text("erased-run")
    assert ledger.log.erase_run("held", **ADMIN_KWARGS).held
    assert ledger.log.append_events([later_event]).stored_count == 0
    assert ledger.log.reveal_content([vault_index], by=ADMIN, purpose="check")[0].content == b"prompt"
    ledger.add_event("new")
    assert ledger.get_event_ids() == ["kept", "later", "new"]
    old_origin, new_origin = (key.partition("+")[0] for key in (ledger.first_key, restored.key))
    assert (
        [event.origin for event in ledger.reader.iter_events()]
        == [old_origin, old_origin, old_origin, new_origin]
        != [old_origin] * 4
    )
    assert verify_store(ledger.directory, restored.key, saved_checkpoint).status == "ok"
    assert verify_path(ledger.export_log(), restored.key, saved_checkpoint).status == "ok"
    assert "restored at entry 9" in ledger.verify_log().problem


def test_restore_without_export_logs_waiver(ledger):
    write_backup(ledger.reader, ledger.base_directory / "backup")
    with pytest.raises(InvalidInputError, match="waiver"):
        delete_and_restore_log(ledger)
    restored = delete_and_restore_log(ledger, waiver="no export survived")
    (entry,) = ledger.reader.iter_records("restoration")
    assert (entry.control.waived, entry.body, entry.by) == (True, {"reason": "no export survived"}, ADMIN)
    assert any("waived" in line for line in verify_store(ledger.directory, restored.key).unchecked)


def test_restore_to_other_directory_keeps_live_signing_key(ledger):
    write_backup(ledger.reader, ledger.base_directory / "backup")
    restore_log(
        ledger.base_directory / "backup",
        ledger.base_directory / "drill",
        ledger.keys_directory,
        by=ADMIN,
        waiver="a drill",
    )
    ledger.reopen_log()
    assert ledger.add_event() == 1


def test_backup_and_restore_reject_invalid_inputs(ledger):
    stale_export = ledger.export_log()
    ledger.add_event()
    write_backup(ledger.reader, ledger.base_directory / "backup")
    with pytest.raises(RefusedError, match="already"):
        write_backup(ledger.reader, ledger.base_directory / "backup")
    ledger.log.close()
    with pytest.raises(RefusedError, match="already"):
        restore_log(
            ledger.base_directory / "backup", ledger.directory, ledger.keys_directory, by=ADMIN, waiver="why"
        )
    with pytest.raises(CorruptDataError, match="the export cannot be used"):
        delete_and_restore_log(ledger, export=stale_export)
    (ledger.keys_directory / "secrets").unlink()
    with pytest.raises(UnavailableError, match="secrets"):
        delete_and_restore_log(ledger, waiver="why")
    assert not (ledger.directory / "log.db").exists()
