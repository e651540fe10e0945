"""Converts chdb's Native output to a recent protocol revision, which chdb cannot write.

clickhouse-go, and so Grafana, parses a response at the revision it requested, without checking. That revision
has a header before each block and a flag before each column's data, so conversion must find where each column
ends.
"""

import re

from spanledger_storage.embedded.engine import EngineError

# Clients that request an older revision, as clickhouse-connect does, detect which one they receive.
MIN_CONVERTED_REVISION = 54454
_BLOCK_INFO = b"\x01\x00\x02\xff\xff\xff\xff\x00"  # not an overflow block; no bucket
_PLAIN_SERIALIZATION = b"\x00"
_WIDTH_BY_TYPE = {
    "Bool": 1,
    "Nothing": 1,
    "Date": 2,
    "DateTime": 4,
    "IPv4": 4,
    "Time": 4,
    "IPv6": 16,
    "UUID": 16,
}
_TYPE_WITH_BIT_WIDTH = re.compile(r"(?:U?Int|B?Float|Enum|Date|DateTime|Time)(\d+)")
_TOKEN = re.compile(r"'(?:\\.|[^'\\])*'|`(?:\\.|[^`\\])*`|[(),]", re.DOTALL)
_ELEMENT_NAME = re.compile(r"\A(?:`(?:\\.|[^`\\])*`|\w+) ")


def convert_to_recent_revision(native: bytes) -> bytearray:
    """Return the blocks in `native` with a block header and per-column serialization flags added."""
    reader, output = _NativeReader(native), bytearray()
    while (start := reader.offset) < len(native):
        column_count, row_count = reader.read_varint(), reader.read_varint()
        output += _BLOCK_INFO + native[start : reader.offset]
        for _ in range(column_count):
            start = reader.offset
            reader.read_string()
            column_type = reader.read_string().decode(errors="replace")
            output += native[start : reader.offset] + _PLAIN_SERIALIZATION
            start = reader.offset
            if row_count:
                reader.offset += 8 * _count_dictionaries(column_type)  # skip each dictionary's version
                reader.skip_column(column_type, row_count)
            output += native[start : reader.offset]
    return output


def _parse_type(column_type: str) -> tuple[str, list[str]]:
    """Split `Name(a, b)` into its name and arguments, without the names of a tuple's elements."""
    arguments, depth, start = [], 0, column_type.find("(") + 1
    for token in _TOKEN.finditer(column_type):
        if depth == 1 and token[0] in ",)":
            arguments.append(_ELEMENT_NAME.sub("", column_type[start : token.start()].strip()))
            start = token.end()
        depth += (token[0] == "(") - (token[0] == ")")
    return column_type.partition("(")[0], arguments


def _count_dictionaries(column_type: str) -> int:
    """Count the LowCardinality types in `column_type`, at any depth."""
    name, arguments = _parse_type(column_type)
    return (name == "LowCardinality") + sum(
        _count_dictionaries(argument) for argument in arguments if not argument.startswith("'")
    )


def _get_value_width(name: str, arguments: list[str]) -> int:
    if match := _TYPE_WITH_BIT_WIDTH.fullmatch(name):
        return int(match[1]) // 8
    if name == "FixedString":
        return int(arguments[0])
    if name == "Decimal":
        return 4 << sum(int(arguments[0]) > digits for digits in (9, 18, 38))
    if name.startswith("Interval"):
        return 8
    if name not in _WIDTH_BY_TYPE:
        raise EngineError(
            48, "NOT_IMPLEMENTED", f"The type {name} is not supported for this client: use toString"
        )
    return _WIDTH_BY_TYPE[name]


class _NativeReader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def read_varint(self) -> int:
        value = shift = 0
        while True:
            byte = self._data[self.offset]
            self.offset += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
            shift += 7

    def read_string(self) -> bytes:
        return self._read_bytes(self.read_varint())

    def skip_column(self, column_type: str, row_count: int) -> None:
        """Advance `offset` past the data of a column of `column_type` with `row_count` rows."""
        if not row_count:
            return
        name, arguments = _parse_type(column_type)
        if name == "String":
            for _ in range(row_count):
                self.read_string()
        elif name == "LowCardinality":
            index_width = 1 << (self._read_uint64() & 0xFF)
            inner_name, inner_arguments = _parse_type(arguments[0])
            self.skip_column(
                inner_arguments[0] if inner_name == "Nullable" else arguments[0], self._read_uint64()
            )
            self._read_bytes(self._read_uint64() * index_width)
        elif name in ("Nullable", "Tuple", "Array", "Map", "Nested"):
            if name == "Nullable":
                self.offset += row_count
            elif name != "Tuple":
                self.offset += 8 * (row_count - 1)
                row_count = self._read_uint64()  # the last offset is the number of elements
            for argument in arguments:
                self.skip_column(argument, row_count)
        else:
            self.offset += row_count * _get_value_width(name, arguments)

    def _read_uint64(self) -> int:
        return int.from_bytes(self._read_bytes(8), "little")

    def _read_bytes(self, size: int) -> bytes:
        self.offset += size
        return self._data[self.offset - size : self.offset]
