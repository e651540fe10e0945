import errno
import json
import time

import pytest

from spanledger_collector.spool import SamplingCounts, Spool, SpoolExporter, SpoolSettings
from spanledger_collector.spool.frames import Frame, compress_blocks, decode_frames
from spanledger_collector.spool.tail_sampling import TailSamplingBuffer
from spanledger_collector.spool.tail_sampling.buffer import KEEP_DECISION_TTL_SECONDS
from spanledger_collector.spool.tail_sampling.index import compute_index_key
from spanledger_common.errors import UnavailableError
from spanledger_storage.delete.erasure import RowErasure
from spanledger_storage.schema.rows import BLOCK_NAMES
from tests.support.otlp import make_log, make_logs, make_traces
from tests.support.sampling import (
    DENIAL_ATTRIBUTES,
    ERROR_STATUS,
    make_child_span,
    make_root_span,
    make_trace_id,
    make_unsampled_trace_id,
    prepare_message,
)

EPOCH = 1_800_000_000


def make_denial(session):
    return make_logs(make_log(DENIAL_ATTRIBUTES | {"session.id": session}))


class BufferDriver:
    """Drives a TailSamplingBuffer, and reopens it at every step to check that its state is on disk."""

    def __init__(self, path, max_bytes=1 << 30):
        self.path, self._max_bytes, self._segment_count = path, max_bytes, 0
        self.buffer = TailSamplingBuffer(path, 900, max_bytes)

    def ingest_message(self, message, at=0, tenant="default"):
        """Ingest `message` at `at` seconds after EPOCH, and return the ids of the spans that it rescues."""
        self.buffer.close()
        buffer = self.buffer = TailSamplingBuffer(self.path, 900, self._max_bytes)
        buffer.evict_expired(EPOCH + at)
        rows = prepare_message(message, tenant=tenant, received=(EPOCH + at) * 10**9).rows
        blocks = {name: block for name in BLOCK_NAMES if (block := getattr(rows, name)).row_count}
        self._segment_count += 1
        buffer.ingest_segment(
            str(self._segment_count),
            [Frame(b"request", (EPOCH + at) * 10**9, compress_blocks(blocks), tenant)],
        )
        lines = b""
        while batch := buffer.get_rescued_batch():
            lines += b"".join(frame.blocks["spans"].decompress_lines() for frame in batch.frames)
            buffer.confirm_batch(batch)
        buffer.evict_expired(EPOCH + at)
        return sorted(bytes.fromhex(json.loads(line)[5]) for line in lines.splitlines())


@pytest.fixture
def driver(tmp_path):
    return BufferDriver(tmp_path / "window")


def sort_span_ids(*spans):
    return sorted(span.span_id for span in spans)


def test_keep_decision_just_before_expiry_rescues_only_traces_of_its_session(driver):
    first, second, other = make_unsampled_trace_id(), make_unsampled_trace_id(), make_unsampled_trace_id()
    spans = (
        make_child_span(first),
        make_root_span(first, "s"),
        make_child_span(second),
        make_root_span(second, "s"),
    )
    driver.ingest_message(make_traces(spans[0], spans[2], make_child_span(other)))
    driver.ingest_message(make_traces(spans[1], make_root_span(other, "other")), at=100)
    driver.ingest_message(make_traces(spans[3]), at=500)
    assert driver.ingest_message(make_denial("s"), at=899, tenant="other") == []
    assert driver.ingest_message(make_denial("s"), at=899) == sort_span_ids(*spans)
    assert driver.ingest_message(make_denial("s"), at=899) == []
    assert driver.ingest_message(make_denial("other"), at=1100) == []
    assert driver.buffer.counts["default"] == SamplingCounts(rescued=4, dropped=2)


def test_keep_decision_reaches_session_through_late_root_and_expires_after_ttl(driver):
    failed, earlier, later = make_unsampled_trace_id(), make_unsampled_trace_id(), make_unsampled_trace_id()
    before, linking_root, after = (
        make_root_span(earlier, "s"),
        make_root_span(failed, "s"),
        (make_child_span(later), make_root_span(later, "s")),
    )
    driver.ingest_message(make_traces(before))
    assert driver.ingest_message(make_traces(make_child_span(failed, status=ERROR_STATUS)), at=1) == []
    assert driver.ingest_message(make_traces(linking_root), at=2) == sort_span_ids(before, linking_root)
    assert driver.ingest_message(make_traces(after[0]), at=7200) == []
    assert driver.ingest_message(make_traces(after[1]), at=7201) == sort_span_ids(*after)
    assert (
        driver.ingest_message(
            make_traces(make_root_span(make_unsampled_trace_id(), "s")), at=KEEP_DECISION_TTL_SECONDS + 100
        )
        == []
    )
    driver.buffer.evict_expired(EPOCH + 3 * KEEP_DECISION_TTL_SECONDS)
    assert (driver.buffer.size_bytes, list(driver.path.glob("*.held"))) == (0, [])


def test_size_limit_evicts_spans_of_largest_tenant(tmp_path):
    driver, small_tenant_span = (
        BufferDriver(tmp_path, max_bytes=20_000),
        make_root_span(make_unsampled_trace_id(), "s"),
    )
    driver.ingest_message(make_traces(small_tenant_span), tenant="small")
    driver.ingest_message(make_denial("early"))
    for second in range(10):
        newest = make_root_span(make_unsampled_trace_id(), f"s{second}")
        driver.ingest_message(
            make_traces(newest, *(make_child_span(make_unsampled_trace_id()) for _ in range(50))), at=second
        )
        assert (
            sum(path.stat().st_size for path in tmp_path.glob("*.held")) < driver.buffer.size_bytes <= 20_000
        )
    counts = driver.buffer.counts["default"]
    assert counts.decided_early == counts.dropped == 510 - counts.held > 0
    assert driver.ingest_message(make_denial("s9"), at=10) == sort_span_ids(newest)
    assert driver.ingest_message(make_denial("s"), at=10, tenant="small") == sort_span_ids(small_tenant_span)
    late = make_root_span(make_unsampled_trace_id(), "early")
    assert driver.ingest_message(make_traces(late), at=10) == sort_span_ids(late)


def test_erasure_removes_spans_and_keys_and_preserves_other_runs(driver):
    erased, retained = make_unsampled_trace_id(), make_unsampled_trace_id()
    retained_spans = make_child_span(retained), make_root_span(retained, "retained-run")
    driver.ingest_message(
        make_traces(make_child_span(erased), make_root_span(erased, "erased-run"), retained_spans[0])
    )
    driver.ingest_message(make_traces(retained_spans[1]))

    def search_files():
        files = [path.read_bytes() for path in driver.path.iterdir()]
        frames = [frame for data in files for frame in decode_frames(data).frames]
        files += [block.decompress_lines() for frame in frames for block in frame.blocks.values()]
        patterns = (
            erased.hex().encode(),
            b"erased-run",
            compute_index_key("default", "erased-run").to_bytes(8),
        )
        return [any(pattern in data for data in files) for pattern in patterns]

    assert search_files() == [True] * 3
    driver.buffer.apply_erasure(RowErasure("default", frozenset({erased.hex()}), frozenset({"erased-run"})))
    assert search_files() == [False] * 3
    assert driver.ingest_message(make_denial("erased-run")) == []
    assert driver.ingest_message(make_denial("retained-run")) == sort_span_ids(*retained_spans)
    assert driver.buffer.counts["default"] == SamplingCounts(rescued=2, dropped=2)


def test_weights_are_unbiased_for_rescued_runs(store, clickhouse):
    runs = [make_trace_id() for _ in range(2000)]
    steps, failures = (
        [make_child_span(run) for run in runs],
        [make_child_span(run, status=ERROR_STATUS) for run in runs],
    )
    store(
        prepare_message(make_traces(*steps), rate=3).rows,
        prepare_message(make_traces(*failures), rate=3).rows,
    )
    query = "SELECT count() AS spans, sum(SampleRate) AS weight FROM otel_traces GROUP BY StatusCode"
    assert clickhouse.select_rows(f"{query} ORDER BY StatusCode") == [
        {"spans": 2000, "weight": 2000},
        {"spans": 2000, "weight": pytest.approx(2000, rel=0.12)},
    ]


def select_span_ids(clickhouse):
    return sorted(
        bytes.fromhex(row["SpanId"]) for row in clickhouse.select_rows("SELECT SpanId FROM otel_traces")
    )


def test_crash_at_any_rescue_step_stores_each_span_once(tmp_path, clickhouse, monkeypatch):
    clickhouse.execute_statement("SYSTEM STOP MERGES otel_traces")  # a merge would hide a duplicate
    expected = []
    for target_class, step in (
        (TailSamplingBuffer, "get_rescued_batch"),
        (TailSamplingBuffer, "confirm_batch"),
        (Spool, "remove_segment"),
    ):
        buffered, failed = (
            make_child_span(trace := make_unsampled_trace_id()),
            make_child_span(trace, status=ERROR_STATUS),
        )
        expected += buffered, failed
        original_method = getattr(target_class, step)

        def raise_crash(self, *arguments, original_method=original_method, step=step):
            if step == "get_rescued_batch" and not original_method(self):
                return
            raise UnavailableError("killed")

        with monkeypatch.context() as patch, Spool(tmp_path / "spool", SpoolSettings()) as spool:
            patch.setattr(target_class, step, raise_crash)
            spool.append_rows(
                [prepare_message(make_traces(buffered)).rows, prepare_message(make_traces(failed)).rows]
            )
            spool.rotate_segment()
            crashed_exporter = SpoolExporter(spool, clickhouse)
            assert not crashed_exporter._try_export()
        with (
            Spool(tmp_path / "spool", SpoolSettings()) as spool,
            SpoolExporter(spool, clickhouse) as spool_exporter,
        ):
            assert spool_exporter.drain_spool(30)
            assert select_span_ids(clickhouse) == sort_span_ids(*expected)
            assert spool.get_status().sampling["default"] == SamplingCounts(
                len(expected) // 2, 0, len(expected) // 2
            )


def test_exporter_erasure_removes_buffered_spans_of_run(store, spool_exporter, spool, clickhouse):
    trace = make_unsampled_trace_id()
    store(
        prepare_message(make_traces(make_child_span(trace))).rows,
        prepare_message(make_traces(make_root_span(trace, "erased-run"))).rows,
    )
    spool_exporter.apply_erasure(RowErasure("default", runs=frozenset({"erased-run"})))
    store(prepare_message(make_traces(failed := make_child_span(trace, status=ERROR_STATUS))).rows)
    assert select_span_ids(clickhouse) == sort_span_ids(failed)
    assert spool.get_status().sampling["default"] == SamplingCounts(kept=1, dropped=2)


def test_full_disk_exports_unsampled_spans_and_defers_keep_decisions(spool, store, clickhouse, monkeypatch):
    def raise_enospc(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    trace = make_unsampled_trace_id()
    buffered, unbuffered, failed = (
        make_child_span(trace),
        make_child_span(make_unsampled_trace_id()),
        make_child_span(trace, status=ERROR_STATUS),
    )
    store(prepare_message(make_traces(buffered)).rows)
    with monkeypatch.context() as patch:
        patch.setattr(TailSamplingBuffer, "_append_chunks", raise_enospc)
        store(prepare_message(make_traces(unbuffered, failed)).rows)
    assert select_span_ids(clickhouse) == sort_span_ids(unbuffered, failed)
    store(prepare_message(make_logs(make_log(time_unix_nano=time.time_ns()))).rows)
    assert select_span_ids(clickhouse) == sort_span_ids(buffered, unbuffered, failed)
