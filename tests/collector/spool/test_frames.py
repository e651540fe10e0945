"""Format versions of the spool's frames."""

import sqlite3
import struct
import subprocess
import sys
import zlib
from contextlib import closing

import pytest
from msgspec import msgpack

from spanledger_collector.spool import Spool, SpoolSettings
from spanledger_collector.spool.frames import (
    FRAME_MARKER,
    ZSTD_VERSION,
    CompressedBlock,
    Frame,
    compress_blocks,
    decode_frames,
    edit_blocks,
    encode_frame,
)
from spanledger_common.errors import InconclusiveError
from spanledger_common.sqlite import open_database
from spanledger_storage.schema.rows import RowBlock
from tests.support.clickhouse import make_request_rows, make_span_row

LINES = b"first\n" * 10 + b"second\n"
LZ4_BLOCK = bytes.fromhex("430000006f66697273740a060023707365636f6e640a")  # lz4.block.compress(LINES)


def encode_version_1_frame():
    payload = msgpack.encode([b"request", 1, {"spans": [11, LZ4_BLOCK]}, "default"])
    return struct.pack("<4sII", FRAME_MARKER, len(payload), zlib.crc32(payload)) + payload


def test_decode_reads_both_versions_from_one_file():
    old_data = encode_version_1_frame()
    (old_frame,) = decode_frames(old_data).frames
    new_frame = Frame(b"request", 2, compress_blocks({"spans": RowBlock(LINES, 11)}), "default")
    # The tail-sampling buffer copies a block into a new frame without recompressing it.
    contents = decode_frames(old_data + encode_frame(new_frame) + encode_frame(old_frame))
    blocks = [frame.blocks["spans"] for frame in contents.frames]
    assert [(block.version, block.decompress_lines()) for block in blocks] == [
        (1, LINES),
        (2, LINES),
        (1, LINES),
    ]
    assert contents.damaged_bytes == 0


def test_edit_blocks_converts_version_1_block():
    (frame,) = decode_frames(encode_version_1_frame()).frames
    block = edit_blocks(frame, lambda _, block: RowBlock(block.lines.replace(b"first\n", b""), 1)).blocks[
        "spans"
    ]
    assert (block.version, block.row_count, block.decompress_lines()) == (ZSTD_VERSION, 1, b"second\n")


def test_decompress_lines_rejects_newer_block_version():
    with pytest.raises(InconclusiveError, match="format version 3"):
        CompressedBlock(1, b"", 3).decompress_lines()


def test_open_upgrades_index_so_that_version_1_readers_refuse_it(tmp_path):
    rows, index_path = make_request_rows(make_span_row()), tmp_path / "index.sqlite"
    with Spool(tmp_path, SpoolSettings()) as spool:
        spool.append_rows([rows])
        spool.rotate_segment()
        spool.remove_segment(*spool.list_closed_segments())
    with closing(sqlite3.connect(index_path)) as db:
        db.execute("PRAGMA user_version = 1")
    with Spool(tmp_path, SpoolSettings()) as spool:
        with pytest.raises(InconclusiveError, match="format version 2"):
            open_database(index_path, "the spool index", "", 1)
        spool.append_rows([rows])
        assert spool.get_status().resent_requests == 1


def test_zstd_frames_do_not_import_pyarrow():
    program = """
import sys
from spanledger_storage.schema.rows import RowBlock
from spanledger_collector.spool.frames import compress_blocks
assert compress_blocks({"spans": RowBlock(b"row", 1)})["spans"].decompress_lines() == b"row"
assert "pyarrow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
