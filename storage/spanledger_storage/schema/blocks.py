"""Decodes, edits and re-encodes the rows of a RowBlock."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from msgspec import Raw, Struct, defstruct, json, structs

from spanledger_storage.schema.rows import (
    BufferedTraceRow,
    KeepDecisionRow,
    LogRow,
    ModelCallRow,
    RowBlock,
    SpanRow,
    TraceLabelRow,
    TraceRunRow,
)
from spanledger_storage.schema.tables import RowHeader

# By field of RequestRows.
ROW_TYPES_BY_BLOCK: dict[str, type[Struct]] = {
    "spans": SpanRow,
    "logs": LogRow,
    "model_calls": ModelCallRow,
    "trace_runs": TraceRunRow,
    "trace_labels": TraceLabelRow,
    "held": SpanRow,
    "held_traces": BufferedTraceRow,
    "alarms": KeepDecisionRow,
}
LINK_FIELDS = tuple(name for name in SpanRow.__struct_fields__ if name.startswith("links_"))
_DECODED_FIELDS = {"timestamp", *LINK_FIELDS}

# Returns the row itself, a changed copy, or None to delete it.
type RowEdit = Callable[[RowHeader], RowHeader | None]

_encode_lines = json.Encoder().encode_lines


def decode_rows(block_name: str, lines: bytes) -> list[RowHeader]:
    """Decode `lines` as structs that have the fields of the row type of `block_name`.

    The header, `timestamp` and LINK_FIELDS are decoded to their types, and every other field is a `Raw`. That
    is faster than a full decode, and also works on a row that ClickHouse rejected for an invalid value.
    """
    return _create_decoder(ROW_TYPES_BY_BLOCK[block_name]).decode_lines(lines)


def encode_rows(rows: Sequence[Struct]) -> RowBlock:
    return RowBlock(_encode_lines(rows), len(rows))


def edit_rows(block_name: str, block: RowBlock, edit: RowEdit) -> RowBlock:
    """Apply `edit` to each row, decoded as by `decode_rows`. Returns `block` itself if no row changes."""
    rows = decode_rows(block_name, block.lines)
    edited_rows = [row for row in map(edit, rows) if row is not None]
    return block if edited_rows == rows else encode_rows(edited_rows)


@cache
def _create_decoder(row_type: type[Struct]) -> json.Decoder[RowHeader]:
    fields: list[Any] = []
    for field in structs.fields(row_type)[len(RowHeader.__struct_fields__) :]:
        is_decoded = field.name in _DECODED_FIELDS
        default = field.default if is_decoded or field.required else Raw(json.encode(field.default))
        fields.append((field.name, field.type if is_decoded else Raw, default))
    return json.Decoder(defstruct(f"Editable{row_type.__name__}", fields, bases=(RowHeader,)))
