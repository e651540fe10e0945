import errno
import os
import sqlite3
import time

import pytest

from spanledger_collector.spool import Spool, SpoolFullError, SpoolSettings
from spanledger_collector.spool.frames import read_segment
from spanledger_common.errors import InconclusiveError, UnavailableError
from tests.support.clickhouse import make_log_row, make_model_call_row, make_request_rows, make_span_row


def read_frames(spool):
    spool.rotate_segment()
    return [frame for path in spool.list_closed_segments() for frame in read_segment(path).frames]


def read_request_digests(spool):
    return [frame.request_digest for frame in read_frames(spool)]


def test_append_skips_resend_in_same_call_later_call_and_after_crash(tmp_path):
    first, second = make_request_rows(make_span_row()), make_request_rows(make_span_row())
    unclosed_spool = Spool(tmp_path, SpoolSettings())
    unclosed_spool.append_rows([first, first])
    unclosed_spool.append_rows([first])
    assert unclosed_spool.get_status().resent_requests == 2
    with Spool(tmp_path, SpoolSettings()) as spool:
        spool.append_rows([first, second])
        assert read_request_digests(spool) == [first.request_digest, second.request_digest]


def test_exported_request_is_deduplicated_after_restart_for_hold_seconds(tmp_path, monkeypatch):
    rows = make_request_rows(make_span_row())
    with Spool(tmp_path, SpoolSettings()) as spool:
        spool.append_rows([rows])
        spool.rotate_segment()
        spool.remove_segment(*spool.list_closed_segments())
    now = time.time()
    with Spool(tmp_path, SpoolSettings()) as spool:
        for elapsed_seconds, expected in ((890, []), (910, [rows.request_digest])):
            monkeypatch.setattr(time, "time", lambda elapsed_seconds=elapsed_seconds: now + elapsed_seconds)
            spool.append_rows([rows])
            assert read_request_digests(spool) == expected


def test_truncation_at_any_offset_loses_only_last_request(spool):
    complete, truncated = make_request_rows(make_span_row()), make_request_rows(make_span_row())
    spool.append_rows([complete])
    intact_bytes = spool.get_status().bytes
    spool.append_rows([truncated])
    spool.rotate_segment()
    (path,) = spool.list_closed_segments()
    for size in reversed(range(intact_bytes, path.stat().st_size)):
        os.truncate(path, size)
        contents = read_segment(path)
        assert [frame.request_digest for frame in contents.frames] == [complete.request_digest]
        assert contents.damaged_bytes == size - intact_bytes


def test_corrupt_byte_loses_only_its_frame(spool):
    first, second = make_request_rows(make_span_row()), make_request_rows(make_span_row())
    spool.append_rows([first])
    size = spool.get_status().bytes
    spool.append_rows([second])
    spool.rotate_segment()
    (path,) = spool.list_closed_segments()
    data = path.read_bytes()
    for offset in range(size):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 0x40]) + data[offset + 1 :])
        assert [frame.request_digest for frame in read_segment(path).frames] == [second.request_digest]


def test_full_spool_sheds_detail_before_rejecting_summaries(tmp_path):
    settings = SpoolSettings(max_bytes=2000, summary_bytes=2000)
    with Spool(tmp_path, settings) as spool:
        accepted_count = 0
        with pytest.raises(UnavailableError, match="spool is full"):
            for _ in range(100):
                spool.append_rows(
                    [
                        make_request_rows(
                            make_span_row(), make_span_row(), make_log_row(), make_model_call_row()
                        )
                    ]
                )
                accepted_count += 1
        spool.append_rows([make_request_rows(make_span_row(), make_span_row(), make_log_row())])
        frames = read_frames(spool)
    with Spool(tmp_path, settings) as spool:
        status = spool.get_status()
    shed_count = accepted_count + 1 - sum("spans" in frame.blocks for frame in frames)
    assert sum("model_calls" in frame.blocks for frame in frames) == accepted_count
    assert (status.shed_spans, status.shed_logs) == (2 * shed_count, shed_count)
    assert 1 < shed_count < accepted_count
    assert 2000 < status.bytes <= 4000


def test_tenant_at_its_share_leaves_capacity_for_another_after_restart(tmp_path):
    settings = SpoolSettings(max_bytes=5_000, summary_bytes=10_000)
    with Spool(tmp_path, settings) as spool, pytest.raises(SpoolFullError):
        for _ in range(1000):
            spool.append_rows(
                [
                    make_request_rows(
                        *(make_span_row() for _ in range(50)), make_model_call_row(), tenant="large"
                    )
                ]
            )
    with Spool(tmp_path, settings) as spool:
        shed_count = spool.get_status().shed_spans
        with pytest.raises(SpoolFullError) as raised:
            spool.append_rows(
                [
                    make_request_rows(make_model_call_row(), tenant="small"),
                    make_request_rows(make_model_call_row(), tenant="large"),
                ]
            )
        spool.append_rows([make_request_rows(make_span_row(), make_model_call_row(), tenant="small")])
        assert raised.value.tenant == "large"
        assert set(read_frames(spool)[-1].blocks) == {"spans", "model_calls"}
        assert spool.get_status().shed_spans == shed_count > 0
        assert spool.get_status().last_error == ""


def test_last_error_is_set_when_no_tenant_has_capacity(tmp_path):
    with Spool(tmp_path, SpoolSettings(summary_bytes=2000)) as spool:
        with pytest.raises(SpoolFullError):
            for number in range(100):
                spool.append_rows([make_request_rows(make_model_call_row(), tenant=f"tenant-{number}")])
        assert "full" in spool.get_status().last_error


def test_quota_sheds_detail_of_one_tenant_until_export(spool):
    def append_span(tenant):
        spool.append_rows([make_request_rows(make_span_row(), tenant=tenant)], {"capped": 300})
        return spool.get_status().shed_spans

    assert [append_span("capped"), append_span("capped"), append_span("free"), append_span("free")] == [
        0,
        1,
        1,
        1,
    ]
    spool.rotate_segment()
    spool.remove_segment(*spool.list_closed_segments())
    assert append_span("capped") == 1


@pytest.mark.parametrize("operation", ["write", "fsync"])
@pytest.mark.parametrize("earlier_count", [0, 1])
def test_append_is_atomic_on_full_disk_and_succeeds_afterwards(spool, monkeypatch, operation, earlier_count):
    earlier_requests, rejected = (
        [make_request_rows(make_span_row()) for _ in range(earlier_count)],
        make_request_rows(make_span_row()),
    )
    spool.append_rows(earlier_requests)
    write = os.write

    def fail_with_enospc(descriptor, data=b""):
        write(descriptor, data[:20])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="No space"):
        patch.setattr(os, operation, fail_with_enospc)
        spool.append_rows([rejected])
    assert "No space" in spool.get_status().last_error
    spool.append_rows([rejected])
    assert read_request_digests(spool) == [rows.request_digest for rows in (*earlier_requests, rejected)]
    assert spool.get_status().last_error == ""
    assert spool.get_status().bytes == sum(path.stat().st_size for path in spool.list_closed_segments())


def test_open_rejects_newer_format_version(tmp_path):
    sqlite3.connect(tmp_path / "index.sqlite").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(InconclusiveError, match="format version 99"):
        Spool(tmp_path, SpoolSettings())
