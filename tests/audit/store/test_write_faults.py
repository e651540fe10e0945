"""Injects a fault at each write in turn. The write is either lost, or stored but reported as failed."""

import errno
import itertools
import os
import resource
import shutil
import sqlite3
from typing import override

import pytest

from spanledger_audit.log import AuditLog
from spanledger_common.errors import UnavailableError
from tests.support.ledger import ADMIN_KWARGS, AuditLogFixture

MAX_WRITES = 1000
READ_ONLY_SQL_PREFIXES = (
    "SELECT",
    "PRAGMA temp",
    "PRAGMA sync",
    "PRAGMA full",
    "PRAGMA secure",
    "PRAGMA user",
    "PRAGMA busy",
    "PRAGMA free",
)


class FaultInjector:
    """Fails one write after `countdown` successful ones. With `stored`, that write still takes effect."""

    def __init__(self, monkeypatch, stored):
        self.countdown, self.stored = None, stored
        faults, connect, fsync, replace, unlink = self, sqlite3.connect, os.fsync, os.replace, os.unlink
        disk_error = sqlite3.OperationalError("disk I/O error")
        disk_error.sqlite_errorcode = sqlite3.SQLITE_IOERR_FSYNC

        class Connection(sqlite3.Connection):
            @override
            def execute(self, sql, *parameters):
                execute = (
                    super().execute
                    if sql.startswith(READ_ONLY_SQL_PREFIXES)
                    else faults.inject_fault(super().execute, disk_error)
                )
                return execute(sql, *parameters)

        monkeypatch.setattr(
            sqlite3, "connect", lambda *args, **kwargs: connect(*args, factory=Connection, **kwargs)
        )
        for call in (fsync, replace, unlink):
            monkeypatch.setattr(os, call.__name__, self.inject_fault(call, OSError(errno.EIO, "I/O error")))

    def inject_fault(self, call, error):
        def call_or_fail(*arguments, **options):
            if self.countdown is None:
                return call(*arguments, **options)
            self.countdown -= 1
            if self.countdown >= 0:
                return call(*arguments, **options)
            self.countdown = None
            if self.stored:
                call(*arguments, **options)
            raise error

        return call_or_fail


OPERATIONS = {
    "append": (
        lambda ledger: ledger.log.append_events(ledger.pending_events),
        ["old-canary", "young", "new"],
    ),
    "retire": (lambda ledger: ledger.log.retire_entries(**ADMIN_KWARGS), ["young"]),
    "erase": (lambda ledger: ledger.log.erase_run("run", **ADMIN_KWARGS), ["young"]),
    "rotate": (lambda ledger: ledger.log.rotate_key(**ADMIN_KWARGS), ["old-canary", "young"]),
}


@pytest.mark.parametrize("stored", [False, True], ids=["lost", "stored"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_log_verifies_after_fault_at_each_write(ledger, tmp_path, monkeypatch, name, stored):
    operation, expected = OPERATIONS[name]
    ledger.set_policy(audit=2)
    ledger.add_event("old-canary", run_id="run")
    ledger.advance_clock(2)
    ledger.add_event("young")
    acknowledged_checkpoint = ledger.reader.get_checkpoint().encode()
    ledger.log.close()
    faults = FaultInjector(monkeypatch, stored)
    for write_index, restart in itertools.product(range(MAX_WRITES), (False, True)):
        trial_directory = tmp_path / f"{write_index}-{restart}"
        for directory in (ledger.directory, ledger.keys_directory):
            shutil.copytree(directory, trial_directory / directory.name)
        trial = AuditLogFixture(trial_directory)
        trial.now = ledger.now
        trial.pending_events = [trial.make_keyed_event("new")]
        faults.countdown = write_index
        try:
            operation(trial)
        except UnavailableError:
            pass
        else:
            assert faults.countdown is not None, "a fault went unreported"
            faults.countdown = None
            trial.log.close()
            break
        assert trial.verify_log(checkpoint=acknowledged_checkpoint).status == "ok"
        assert "young" in trial.get_event_ids()
        visible_checkpoint = trial.reader.get_checkpoint().encode()
        if restart:
            trial.reopen_log()
        operation(trial)
        assert (trial.get_event_ids(), trial.contains_text("old-canary")) == (
            expected,
            "old-canary" in expected,
        )
        assert (trial.verify_log(checkpoint=visible_checkpoint).status, trial.log.get_write_error()) == (
            "ok",
            None,
        )
        trial.log.close()
    assert 4 <= write_index < MAX_WRITES - 1


def test_log_creation_recovers_from_fault_at_each_write(tmp_path, monkeypatch):
    faults = FaultInjector(monkeypatch, stored=False)
    for write_index in range(MAX_WRITES):
        faults.countdown = write_index
        try:
            AuditLog.open_or_create(
                tmp_path / str(write_index) / "log", tmp_path / str(write_index) / "keys"
            ).close()
        except UnavailableError:
            ledger = AuditLogFixture(tmp_path / str(write_index))
            assert (ledger.add_event(), ledger.verify_log().status) == (1, "ok")
            ledger.log.close()
        else:
            faults.countdown = None
            break
    assert 10 < write_index < MAX_WRITES - 1


def test_append_fails_until_full_disk_has_space(ledger):
    ledger.add_event("before")
    batch = [ledger.make_keyed_event(name="x" * 1000) for _ in range(500)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UnavailableError):
            ledger.log.append_events(batch)
        write_error = ledger.log.get_write_error()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot use the audit log" in str(write_error)
    assert (ledger.log.get_write_error(), ledger.get_event_ids()) == (None, ["before"])
    assert ledger.log.append_events(batch).stored_count == 500
    ledger.assert_verifies()
