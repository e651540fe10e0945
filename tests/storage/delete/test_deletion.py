import secrets
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec

from spanledger_collector.privacy import compute_pseudonym
from spanledger_collector.spool.erasure import erase_from_frame
from spanledger_collector.spool.frames import Frame, compress_blocks, decode_frames, read_segment
from spanledger_storage.delete.erasure import RowErasure
from spanledger_storage.delete.retention import RetentionExemption, RowRetentionPolicy, delete_expired_rows
from spanledger_storage.schema.tables import (
    DECISION_LINKS_TABLE,
    RUNS_TABLE,
    TABLES,
    TABLES_BY_BLOCK,
    TOOL_CALLS_TABLE,
    decode_row_header,
)
from tests.support.clickhouse import (
    count_rows,
    make_log_row,
    make_model_call_row,
    make_request_rows,
    make_span_row,
    make_trace_run_row,
)

NOW = datetime(2027, 1, 15, 12, tzinfo=UTC)


def make_pseudonym():
    return compute_pseudonym(SimpleNamespace(pseudonym_key=secrets.token_bytes(32)), "reviewer@example.com")


def make_trace_rows(trace, run):
    """Return the rows of a trace in which only one span has the run id."""
    rows = [make_row(trace_id=trace) for make_row in (make_span_row, make_log_row, make_model_call_row)]
    return [*rows, make_span_row(trace_id=trace, run=run), make_trace_run_row(trace_id=trace, run=run)]


def find_tables_containing(clickhouse, text):
    tables = clickhouse.select_rows("SELECT name FROM system.tables WHERE database = currentDatabase()")
    return {
        row["name"] for row in tables if text in str(clickhouse.select_rows(f"SELECT * FROM {row['name']}"))
    }


def find_files_containing(text, *directories):
    def contains_text(path):
        try:
            data = path.read_bytes()
        except FileNotFoundError, IsADirectoryError:
            return False
        # A byte search cannot see into zstd, so spool frames in any file are decompressed too.
        blocks = [
            block.decompress_lines()
            for frame in decode_frames(data).frames
            for block in frame.blocks.values()
        ]
        return any(text.encode() in content for content in (data, *blocks))

    return [path for directory in directories for path in directory.rglob("*") if contains_text(path)]


def test_erasure_removes_every_byte_and_preserves_other_rows(
    store, spool, spool_exporter, clickhouse, engine_directory, tmp_path
):
    run, trace, standalone_trace = (secrets.token_urlsafe(18) for _ in range(3))
    pseudonym = make_pseudonym()
    user_attributes = {"user.id": pseudonym, "kept": "yes"}
    clickhouse.execute_statement(
        "ALTER TABLE otel_traces ADD CONSTRAINT reject_marked_spans CHECK SpanName != 'refused'"
    )
    store(
        make_request_rows(
            *make_trace_rows(trace, run),
            *make_trace_rows(standalone_trace, "x"),
            *make_trace_rows("kept", "kept"),
        )
    )
    store(make_request_rows(*make_trace_rows("shared", run), *make_trace_rows("shared", "held")))
    store(
        make_request_rows(
            make_span_row(trace_id=trace, span_name="refused"),
            make_span_row(span_name="refused", span_attributes=user_attributes),
        )
    )
    events = {"events_timestamp": (1,), "events_name": ("e",), "events_attributes": (user_attributes,)}
    spool.append_rows(
        [
            make_request_rows(
                make_span_row(
                    span_attributes=user_attributes,
                    resource_attributes=msgspec.Raw(msgspec.json.encode(user_attributes)),
                    **events,
                ),
                make_log_row(log_attributes=user_attributes, service_name=pseudonym),
                make_span_row(
                    span_name=f"mail [email:{pseudonym}]", span_attributes={f"to_p_{pseudonym}0": ""}
                ),
                make_model_call_row(actor=pseudonym),
            ),
            make_request_rows(*make_trace_rows("kept", "kept"), tenant="other"),
        ]
    )
    store()
    for text in (run, trace, standalone_trace, pseudonym):
        assert find_files_containing(text, engine_directory)
        assert find_tables_containing(clickhouse, text)
    assert find_files_containing(trace, tmp_path) and find_files_containing(pseudonym, tmp_path)

    spool_exporter.apply_erasure(
        RowErasure("default", frozenset({standalone_trace}), frozenset({run}), frozenset({pseudonym}))
    )

    for text in (run, trace, standalone_trace, pseudonym):
        assert find_files_containing(text, engine_directory, tmp_path) == []
        assert find_tables_containing(clickhouse, text) == set()
    assert count_rows(clickhouse, "system.mutations WHERE database = currentDatabase()") == 0
    assert count_rows(clickhouse, "otel_traces WHERE TraceId = 'shared'") == 3
    assert count_rows(clickhouse, "otel_traces WHERE TraceId = 'kept'") == 4
    assert count_rows(clickhouse, "otel_traces WHERE SpanName = 'mail [email:]'") == 1
    assert count_rows(clickhouse, "model_calls") == 5
    clickhouse.execute_statement("ALTER TABLE otel_traces DROP CONSTRAINT reject_marked_spans")
    spool.retry_dead_letters()
    store()
    assert count_rows(clickhouse, "otel_traces WHERE SpanAttributes = map('user.id', '', 'kept', 'yes')") == 2


def test_erasure_does_not_affect_other_tenants(store, spool_exporter, clickhouse):
    pseudonym = make_pseudonym()
    store(
        *(
            make_request_rows(
                *make_trace_rows("trace", "run"), make_model_call_row(actor=pseudonym), tenant=name
            )
            for name in ("default", "other")
        )
    )
    spool_exporter.apply_erasure(
        RowErasure("default", runs=frozenset({"run", ""}), pseudonyms=frozenset({pseudonym}))
    )
    results = clickhouse.select_rows("SELECT Tenant, Actor FROM model_calls ORDER BY ALL")
    assert [tuple(row.values()) for row in results] == [("default", ""), ("other", ""), ("other", pseudonym)]


def test_retention_deletes_by_tenant_and_table_unless_exempt(store, clickhouse):
    def subtract_days(days):
        return NOW - timedelta(days=days)

    ages = {
        "new": 2,
        "old": 10,
        "held": 10,
        "failed": 10,
        "failed long ago": 100,
        "in range": 50,
        "ancient": 500,
    }
    store(
        *(
            make_request_rows(
                *make_trace_rows(name, f"run {name}"),
                tenant=tenant,
                received=int(subtract_days(age).timestamp()) * 10**9,
            )
            for name, age in ages.items()
            for tenant in ("unlisted", "strict")
        )
    )
    exemptions = (
        RetentionExemption(runs=frozenset({"run held"})),
        RetentionExemption(traces=frozenset({"failed", "failed long ago"}), days=90),
        RetentionExemption(start=subtract_days(51), end=subtract_days(49)),
    )

    def list_remaining_traces(tenant):
        query = (
            "SELECT groupUniqArray(TraceId) AS traces FROM {table:Identifier} WHERE Tenant = {tenant:String}"
        )
        populated_tables = set(TABLES) - {
            RUNS_TABLE,
            TOOL_CALLS_TABLE,
            DECISION_LINKS_TABLE,
            TABLES_BY_BLOCK["trace_labels"],
        }
        results = [
            (table.is_summary, clickhouse.select_rows(query, {"table": table.name, "tenant": tenant}))
            for table in populated_tables
        ]
        return {(summary, frozenset(rows[0]["traces"])) for summary, rows in results}

    delete_expired_rows(clickhouse, {"strict": RowRetentionPolicy(7, 20, exemptions)}, NOW)
    retained = frozenset({"new", "held", "failed", "in range"})
    assert list_remaining_traces("strict") == {(False, retained), (True, retained | {"old"})}
    recent = frozenset({"new", "old", "held", "failed"})
    assert list_remaining_traces("unlisted") == {(False, recent), (True, frozenset(ages) - {"ancient"})}

    delete_expired_rows(
        clickhouse, {"strict": RowRetentionPolicy(1, 1, (RetentionExemption(),))}, NOW + timedelta(days=1000)
    )
    assert list_remaining_traces("strict") == {(False, retained), (True, retained | {"old"})}
    assert list_remaining_traces("unlisted") == {(False, frozenset()), (True, frozenset())}


def test_retention_deletes_dead_letters_unless_held(store, spool, spool_exporter, clickhouse, tmp_path):
    clickhouse.execute_statement(
        "ALTER TABLE otel_traces ADD CONSTRAINT reject_marked_spans CHECK SpanName != 'refused'"
    )
    rejected_spans = [
        make_span_row(trace_id=trace, span_name="refused") for trace in ("plain-trace", "held-trace")
    ]
    store(
        make_request_rows(
            *rejected_spans,
            make_trace_run_row(trace_id="held-trace", run="held"),
            received=int(NOW.timestamp() * 1e9),
        )
    )
    hold_policies = {
        "default": RowRetentionPolicy(exemptions=(RetentionExemption(runs=frozenset({"held"})),))
    }

    def list_remaining_traces():
        frames = [frame for path in tmp_path.rglob("*.segment") for frame in read_segment(path).frames]
        return [
            decode_row_header(line).trace_id
            for frame in frames
            for line in frame.blocks["spans"].decompress_lines().splitlines()
        ]

    spool_exporter.apply_retention(hold_policies, NOW + timedelta(30))
    assert list_remaining_traces() == ["plain-trace", "held-trace"]
    spool_exporter.apply_retention(hold_policies, NOW + timedelta(31))
    assert list_remaining_traces() == ["held-trace"]
    spool_exporter.apply_retention({}, NOW + timedelta(31))
    assert (list_remaining_traces(), spool.get_status().dead_letter_batches, spool.get_status().bytes) == (
        [],
        [],
        0,
    )


def test_erase_from_frame_removes_link_to_erased_trace():
    def make_frame(*traces):
        ids, attributes = {"links_trace_id": traces, "links_span_id": traces}, ({},) * len(traces)
        row = make_span_row(span_id="linking", **ids, links_trace_state=traces, links_attributes=attributes)
        return Frame(b"", 0, compress_blocks({"held": make_request_rows(row, received=1).spans}))

    assert erase_from_frame(
        RowErasure("default", frozenset({"erased"})), make_frame("erased", "kept")
    ) == make_frame("kept")


def test_erase_from_frame_redacts_pseudonym_in_row_with_invalid_value():
    erased, other = make_pseudonym(), make_pseudonym()

    def make_frame(pseudonym):
        row = make_span_row(span_id="1", span_name=other, span_attributes=f"not a map: {pseudonym}")
        return Frame(b"", 0, compress_blocks({"spans": make_request_rows(row, received=1).spans}))

    erasure = RowErasure("default", pseudonyms=frozenset({erased}))
    assert erase_from_frame(erasure, make_frame(erased)) == make_frame("")
