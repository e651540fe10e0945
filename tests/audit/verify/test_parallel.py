"""Verification with workers must give the same result as one process, also while the log changes."""

import os
import signal
import struct
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection

import pytest

from spanledger_audit.evidence.scan.verified import join_verified
from spanledger_audit.model.leaves import CLASS_OFFSET, EntryClass
from spanledger_audit.tlog import decode_bundle, encode_bundle, hash_leaf
from spanledger_audit.verify import Verdict, log_verifier, open_verified_rows
from spanledger_audit.verify.parallel import open_worker_pool
from spanledger_common.errors import CorruptDataError
from spanledger_common.spill_file import SpillFile
from spanledger_common.workers import WorkerExitedError
from tests.support.ledger import ADMIN_KWARGS, NS_PER_SECOND


@pytest.fixture(scope="module")
def get_pool():
    with closing(SpillFile()) as spill_file, open_worker_pool(spill_file) as get_pool:
        yield get_pool


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(log_verifier, "CHUNK_ENTRIES", 256)
    monkeypatch.setattr(log_verifier, "PARALLEL_MIN_ENTRIES", 0)


def read_verified_rows(directory, key, get_pool, after_open=lambda: None):
    verdict = Verdict()
    with open_verified_rows(directory, key, verdict) as (_, read_chunks):
        after_open()
        rows = [row for tiles in read_chunks(list, get_pool) for tile in tiles for row in tile]
    return rows, verdict


def test_workers_return_same_rows_and_verdict(ledger, get_pool):
    ledger.add_event(run_id="erased-run")
    ledger.add_events(300, content=b"prompt")
    ledger.log.erase_run("erased-run", **ADMIN_KWARGS)
    ledger.add_events(500)
    for directory in (ledger.directory, ledger.export_log()):
        rows, verdict = read_verified_rows(directory, ledger.first_key, get_pool)
        assert (rows, verdict) == read_verified_rows(directory, ledger.first_key, None)
        assert (len(rows), verdict.retired) == (ledger.reader.get_size(), 1)


@pytest.mark.parametrize(
    "change", ["facts = replace(facts, 'effect', 'policy')", "facts = NULL", "vault = x'00'", "leaf = x'01'"]
)
def test_corrupt_entry_in_worker_chunk_is_reported(ledger, get_pool, change):
    ledger.add_events(600)
    ledger.execute_sql(f"UPDATE entries_0 SET {change} WHERE idx = 300")
    with pytest.raises(CorruptDataError, match="entry 300 "):
        read_verified_rows(ledger.directory, None, get_pool)


@pytest.mark.parametrize(("offset", "value"), [(0, 2), (CLASS_OFFSET, 9), (CLASS_OFFSET, EntryClass.CONTROL)])
def test_modified_leaf_fails_instead_of_being_inconclusive(ledger, offset, value):
    ledger.add_events(2)
    export = ledger.export_log()
    bundle = export / "tile/entries/000.p/3"
    leaves = decode_bundle(bundle.read_bytes())
    leaves[1] = leaves[1][:offset] + bytes([value]) + leaves[1][offset + 1 :]
    bundle.write_bytes(encode_bundle(leaves))
    (export / "tile/0/000.p/3").write_bytes(b"".join(map(hash_leaf, leaves)))
    with pytest.raises(CorruptDataError, match="the tree was rewritten"):
        next(join_verified([open_verified_rows(export, ledger.first_key)]))


def test_received_time_is_checked_across_chunks(ledger, get_pool, monkeypatch):
    ledger.add_events(255)
    monkeypatch.setattr(
        "spanledger_audit.store.appender.encode_leaf_prefix", lambda _: b"\x01" + NS_PER_SECOND.to_bytes(8)
    )
    ledger.add_events(10)
    with pytest.raises(CorruptDataError, match="entry 256 was received before"):
        read_verified_rows(ledger.directory, None, get_pool)


def test_changes_after_open_are_not_read(ledger, get_pool):
    ledger.add_events(600)
    expected_result = read_verified_rows(ledger.directory, None, None)

    def modify_log():
        ledger.add_events(300)
        ledger.execute_sql("UPDATE entries_0 SET facts = NULL WHERE idx = 300")

    assert read_verified_rows(ledger.directory, None, get_pool, modify_log) == expected_result


def test_pool_reports_worker_exit(get_pool):
    with pytest.raises(WorkerExitedError, match="audit worker process exited with status 7"):
        list(get_pool().map_requests([partial(os._exit, 7)]))


def exit_during_reply():
    def send_half_and_exit(connection, data):
        os.write(connection.fileno(), struct.pack("!i", len(data)) + data[: len(data) // 2])
        os._exit(7)

    Connection._send_bytes = send_half_and_exit
    return bytes(1000)


def test_pool_reports_worker_exit_during_reply(get_pool):
    with pytest.raises(WorkerExitedError, match="exited with status 7"):
        list(get_pool().map_requests([exit_during_reply]))
    assert list(get_pool().map_requests([partial(bytes, 1 << 20)])) == [bytes(1 << 20)]


def test_only_workers_ignore_sigint(get_pool):
    assert list(get_pool().map_requests([partial(signal.raise_signal, signal.SIGINT)])) == [None]
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_parent_and_workers_append_to_one_spill_file():
    chunks = [bytes([number]) * (number * 1000) for number in range(1, 200)]
    with closing(SpillFile()) as spill_file, open_worker_pool(spill_file) as get_pool:
        appended = [(spill_file.append_bytes(b"from memory"), b"from memory")]
        offsets = get_pool().map_requests(partial(spill_file.append_bytes, chunk) for chunk in chunks)
        for chunk, offset in zip(chunks, offsets, strict=True):
            appended += [(offset, chunk), (spill_file.append_bytes(b"parent"), b"parent")]
        assert all(spill_file.read(offset, len(chunk)) == chunk for offset, chunk in appended)


def test_unused_pool_needs_no_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with closing(SpillFile()) as spill_file, open_worker_pool(spill_file):
        assert spill_file.read(spill_file.append_bytes(b"small"), 5) == b"small"
