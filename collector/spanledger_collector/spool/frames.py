"""The format of a segment file: a sequence of frames.

A frame is a marker, a length, a CRC-32, and one request's rows in MessagePack.

Each block of rows has a format version, so a segment or a buffer file can mix versions. The version of the
spool's index is at least that of every block, so an older release refuses the spool before it reads a frame.
"""

import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from compression import zstd
from pathlib import Path
from typing import cast

import msgspec
from msgspec import Struct, structs
lazy import pyarrow  # type: ignore[import-untyped]

from spanledger_common.versions import check_format_version
from spanledger_storage.schema.rows import RowBlock

UNCOMPRESSED_VERSION = 0  # in memory only, for rows that go straight to ClickHouse
LZ4_VERSION = 1  # read only: a 4-byte little-endian uncompressed size, then an LZ4 block
ZSTD_VERSION = 2  # a Zstandard frame
ZSTD_LEVEL = 1  # on span rows, it is faster than the default level 3 and compresses as well
FRAME_MARKER = b"\xffSL\xfe"
_HEADER = struct.Struct("<4sII")


class CompressedBlock(Struct, array_like=True, gc=False):
    """Compressed rows of one table."""

    row_count: int
    data: bytes
    version: int = LZ4_VERSION  # version 1 did not store this field

    def decompress_lines(self) -> bytes:
        check_format_version("a spool frame", self.version, ZSTD_VERSION)
        if self.version == UNCOMPRESSED_VERSION:
            return self.data
        if self.version == LZ4_VERSION:
            size = int.from_bytes(self.data[:4], "little")
            return cast(bytes, pyarrow.decompress(self.data[4:], size, "lz4_raw", asbytes=True))
        return zstd.decompress(self.data)


class Frame(Struct, array_like=True, gc=False):
    """The rows of one request."""

    request_digest: bytes  # empty in dead-letter and tail-sampling frames
    received: int  # nanoseconds, as in its rows
    blocks: dict[str, CompressedBlock]  # by field of RequestRows
    tenant: str = ""  # empty in a dead-letter frame


_encode_payload = msgspec.msgpack.Encoder().encode
_decode_payload = msgspec.msgpack.Decoder(Frame).decode


def compress_blocks(blocks: Mapping[str, RowBlock]) -> dict[str, CompressedBlock]:
    return {
        name: CompressedBlock(block.row_count, zstd.compress(block.lines, ZSTD_LEVEL), ZSTD_VERSION)
        for name, block in blocks.items()
    }


def edit_blocks(frame: Frame, edit: Callable[[str, RowBlock], RowBlock]) -> Frame:
    """Return `frame` with each block replaced by `edit(block_name, block)`, and without empty blocks."""
    blocks = {}
    for name, compressed in frame.blocks.items():
        if (block := edit(name, RowBlock(compressed.decompress_lines(), compressed.row_count))).row_count:
            blocks[name] = block
    return structs.replace(frame, blocks=compress_blocks(blocks))


def encode_frame(frame: Frame) -> bytes:
    payload = _encode_payload(frame)
    return _HEADER.pack(FRAME_MARKER, len(payload), zlib.crc32(payload)) + payload


class SegmentContents(Struct):
    frames: list[Frame]
    damaged_bytes: int  # from a write that a crash interrupted before its acknowledgement, or corrupted later


def read_segment(path: Path) -> SegmentContents:
    return decode_frames(path.read_bytes())


def decode_frames(data: bytes) -> SegmentContents:
    """Decode every intact frame in `data`, including those after a corrupt one."""
    payloads = list(_iter_payloads(data))
    intact_bytes = sum(_HEADER.size + len(payload) for payload in payloads)
    return SegmentContents([_decode_payload(payload) for payload in payloads], len(data) - intact_bytes)


def _iter_payloads(data: bytes) -> Iterator[memoryview]:
    offset = data.find(FRAME_MARKER)
    while 0 <= offset <= len(data) - _HEADER.size:
        _, length, checksum = _HEADER.unpack_from(data, offset)
        payload = memoryview(data)[offset + _HEADER.size :][:length]
        is_intact = len(payload) == length > 0 and zlib.crc32(payload) == checksum
        if is_intact:
            yield payload
        offset = data.find(FRAME_MARKER, offset + (_HEADER.size + length if is_intact else 1))
