from msgspec import Raw, json, structs

from spanledger_storage.schema.blocks import ROW_TYPES_BY_BLOCK, decode_rows, edit_rows, encode_rows
from spanledger_storage.schema.rows import BLOCK_NAMES
from tests.support.clickhouse import make_log_row, make_model_call_row, make_span_row


def test_every_block_has_row_type():
    assert ROW_TYPES_BY_BLOCK.keys() == set(BLOCK_NAMES)


def test_decode_rows_round_trips_exactly():
    text = 'a "quote", \\ \0 \n \N{ROCKET}'
    rows_by_block = {
        "spans": make_span_row(
            span_attributes={text: text},
            resource_attributes=Raw(json.encode({"key": text})),
            links_trace_id=("trace",),
            links_attributes=({text: text},),
        ),
        "logs": make_log_row(body=text, timestamp=2**63 - 1),
        "model_calls": make_model_call_row(cost_usd=1e-7, input_tokens=2**64 - 1),
    }
    for name, row in rows_by_block.items():
        block = encode_rows([row, row])
        assert encode_rows(decode_rows(name, block.lines)) == block


def test_edit_rows_changes_and_deletes_rows():
    kept, deleted = make_span_row(run="kept"), make_span_row(run="deleted")
    block = encode_rows([kept, deleted])
    edited = edit_rows(
        "spans", block, lambda row: structs.replace(row, run="") if row.run == "kept" else None
    )
    assert edited == encode_rows([structs.replace(kept, run="")])
    assert edit_rows("spans", block, lambda row: row) is block
