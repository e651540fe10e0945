"""Printing rows as a table or as JSON Lines."""

import functools
import itertools
import json
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec

from spanledger_cli.output.terminal import escape_unprintable, print_notice

# Column widths are computed from a sample of the first rows, so that a long table starts printing at once.
WIDTH_SAMPLE_ROWS = 200
WIDTH_SAMPLE_SECONDS = 0.2
MAX_COLUMN_WIDTH = 48  # a longer value is printed in full, but does not widen its column further

_encode_json = msgspec.json.Encoder().encode


def print_json(row: object) -> None:
    """Print `row` as one line of ASCII-only JSON."""
    line = _encode_json(row).decode()
    # msgspec does not escape non-ASCII control characters, on which a terminal could act.
    sys.stdout.write((line if line.isascii() else json.dumps(json.loads(line), separators=(",", ":"))) + "\n")


def print_rows(
    rows: Iterable[Any], columns: Sequence[str], *, as_json: bool, empty_message: str = ""
) -> None:
    """Print `rows`, which are structs or dictionaries, as a table of `columns` or as JSON with every field.

    A column is named by its JSON key, even if the struct's attribute has another name. Instead of an empty
    table, `empty_message` is printed to standard error.
    """
    if as_json:
        for row in rows:
            print_json(row)
    elif not print_table(columns, (_get_column_values(row, columns) for row in rows)) and empty_message:
        print_notice(empty_message)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bool:
    """Print `rows` under the headers `columns`, and return whether there were any. Numbers align right."""
    remaining_rows = iter(rows)
    sample = list(_sample_rows(remaining_rows))
    if not sample:
        return False
    headers = [escape_unprintable(name.replace("_", " ").upper()) for name in columns]
    sample_cells = [headers, *([_format_cell(value) for value in row] for row in sample)]
    widths = [
        min(MAX_COLUMN_WIDTH, max(map(_measure_width, column))) for column in zip(*sample_cells, strict=True)
    ]
    is_numeric = [
        any(type(value) in (int, float) for value in column) for column in zip(*sample, strict=True)
    ]
    line_format = "  ".join(
        f"%{width if align_right else -width}s" for width, align_right in zip(widths, is_numeric, strict=True)
    )
    for cells in itertools.chain(
        map(tuple, sample_cells), (tuple(map(_format_cell, row)) for row in remaining_rows)
    ):
        if not (
            line := line_format % cells
        ).isascii():  # a non-ASCII character may be zero or two columns wide
            line = "  ".join(map(_pad_cell, cells, widths, is_numeric, strict=True))
        sys.stdout.write(line.rstrip() + "\n")
    return True


def _sample_rows(rows: Iterator[Sequence[object]]) -> Iterator[Sequence[object]]:
    """Yield up to WIDTH_SAMPLE_ROWS of `rows`, stopping WIDTH_SAMPLE_SECONDS after the first."""
    deadline = None
    for row in itertools.islice(rows, WIDTH_SAMPLE_ROWS):
        yield row
        deadline = deadline or time.monotonic() + WIDTH_SAMPLE_SECONDS
        if time.monotonic() > deadline:
            return


def _get_column_values(row: object, columns: Sequence[str]) -> list[object]:
    if isinstance(row, dict):
        return list(map(row.get, columns))
    row_type: type = type(row)
    attribute_names = _map_keys_to_attributes(row_type)
    return [getattr(row, attribute_names.get(column, column)) for column in columns]


@functools.cache
def _map_keys_to_attributes(row_type: type) -> dict[str, str]:
    """Map the JSON key of each field of `row_type` to its attribute name. Only a struct can rename fields."""
    if not issubclass(row_type, msgspec.Struct):
        return {}
    return {field.encode_name: field.name for field in msgspec.structs.fields(row_type)}


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return escape_unprintable(value) or "-"
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds").replace("+00:00", "Z")
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_cell, value)) or "-"
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return escape_unprintable(str(value))


def _measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char) for char in text
    )


def _pad_cell(text: str, width: int, align_right: bool) -> str:
    padding = " " * (width - _measure_width(text))
    return padding + text if align_right else text + padding
