"""Reads the protobuf wire format directly, for what the protobuf library cannot do.

The library parses a message entirely or not at all, so one invalid UTF-8 byte or one deeply nested value
would reject every record of a request. It also has no memory limit, and allocates up to 30 times its input.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from spanledger_collector.otlp.encoding import INVALID_TEXT

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_PARSER_DEPTH = 100


def iter_fields(data: memoryview) -> Iterator[tuple[int, memoryview | None, memoryview]]:
    """Yield each field's number, content (None unless length-delimited) and encoding, without copying."""
    offset, size = 0, len(data)
    try:
        while offset < size:
            start = offset
            tag, offset = _read_varint(data, offset)
            wire_type, content = tag & 7, None
            if wire_type == _DELIMITED:
                length, offset = _read_varint(data, offset)
                content = data[offset : offset + length]
                offset += length
            elif wire_type == _VARINT:
                offset = _read_varint(data, offset)[1]
            elif wire_type in (_FIXED64, _FIXED32):
                offset += 8 if wire_type == _FIXED64 else 4
            else:
                raise DecodeError("a field has an unknown wire type")
            if offset > size or tag < 8:
                raise DecodeError("a field has the number 0 or runs past the end")
            yield tag >> 3, content, data[start:offset]
    except IndexError:
        raise DecodeError("it ends in the middle of a field") from None


def exceeds_field_limit(data: memoryview, descriptor: Any, limit: int) -> bool:
    """Return whether `data` has more than `limit` fields at all depths, without building the message."""
    pending = [(data, descriptor)]
    while pending:
        data, descriptor = pending.pop()
        for number, content, _ in iter_fields(data):
            limit -= 1
            if limit < 0:
                return True
            field = descriptor.fields_by_number.get(number)
            if content and field is not None and field.message_type is not None:
                pending.append((content, field.message_type))
    return False


def repair_message(data: memoryview, descriptor: Any, repairs: list[str], depth: int = 0) -> bytes:
    """Re-encode `data` with invalid UTF-8 replaced (noted in `repairs`), truncated at _MAX_PARSER_DEPTH."""
    if depth == _MAX_PARSER_DEPTH:
        return b""
    pieces: list[bytes | memoryview] = []
    for number, content, encoded_field in iter_fields(data):
        field = descriptor.fields_by_number.get(number)
        if content is None or field is None or field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
            pieces.append(encoded_field)
            continue
        if field.type == field.TYPE_MESSAGE:
            repaired = repair_message(content, field.message_type, repairs, depth + 1)
        elif (repaired := str(content, "utf-8", "replace").encode()) != content:
            repairs.append(INVALID_TEXT)
        pieces += _encode_varint(number << 3 | _DELIMITED), _encode_varint(len(repaired)), repaired
    return b"".join(pieces)


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[offset]) > 127:
        value |= (byte & 127) << shift
        shift += 7
        offset += 1
        if shift > 63:
            raise DecodeError("a number is longer than ten bytes")
    return value | byte << shift, offset + 1


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
