from compression import zstd

import pytest

from spanledger_collector.limits.settings import MIB
from spanledger_collector.otlp.inflate import INFLATERS
from spanledger_common.errors import InvalidInputError
from tests.support.otlp import compress_with_window


def inflate_zstd(data, chunk_size=MIB):
    inflater = INFLATERS["zstd"]()
    chunks = (data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size))
    pieces = [piece for chunk in chunks for piece in inflater.inflate_chunk(chunk)]
    inflater.check_complete()
    return pieces


@pytest.mark.parametrize("chunk_size", [1, 7, MIB])
def test_zstd_output_is_complete_and_in_bounded_pieces(chunk_size):
    contents = bytes(3 * MIB), b"", b"tail" * (MIB // 4 + 1)
    pieces = inflate_zstd(b"".join(map(zstd.compress, contents)), chunk_size)
    assert b"".join(pieces) == b"".join(contents)
    assert max(map(len, pieces)) <= MIB


def test_zstd_rejects_every_truncation():
    frame = zstd.compress(b"content " * 100)
    for size in range(1, len(frame)):
        with pytest.raises(InvalidInputError, match="truncated"):
            inflate_zstd(frame + frame[:size])


def test_zstd_rejects_wrong_checksum():
    frame = zstd.compress(b"content", options={zstd.CompressionParameter.checksum_flag: 1})
    with pytest.raises(InvalidInputError, match=r"not valid zstd: .*checksum"):
        inflate_zstd(frame[:-4] + bytes(4))


def test_zstd_window_limit_is_inclusive():
    assert inflate_zstd(compress_with_window(b"content", 25)) == [b"content"]
    with pytest.raises(InvalidInputError, match="window of over 33,554,432 bytes"):
        inflate_zstd(compress_with_window(b"content", 26))
