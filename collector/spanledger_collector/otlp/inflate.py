"""Incremental decompression, so that a size limit can be enforced before the output is in memory."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from compression import zstd
from functools import partial
from typing import Protocol

from spanledger_collector.limits.settings import MAX_HTTP_WINDOW_BYTES, MIB
from spanledger_common.errors import InvalidInputError

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
# The input after each frame is copied, so unsliced input with many small frames would take quadratic time.
_ZSTD_INPUT_BYTES = 16 * 1024


class Inflater(Protocol):
    def inflate_chunk(self, data: bytes) -> Iterator[bytes]:
        """Yield pieces of at most 1 MiB, and at least one, possibly empty, unless `data` is empty."""

    def check_complete(self) -> None:
        """Raise InvalidInputError if the stream is truncated."""


class ZlibInflater:
    """Reads gzip or zlib streams, which it distinguishes by their header."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._started = False

    def inflate_chunk(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._stream.eof:  # gzip allows several members
                self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            self._started = True
            try:
                yield self._stream.decompress(data, MIB)
            except zlib.error:
                raise InvalidInputError("the body is not compressed as Content-Encoding says") from None
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail

    def check_complete(self) -> None:
        if self._started and not self._stream.eof:
            raise InvalidInputError("the compressed body is cut off")


class ZstdInflater:
    """Reads concatenated Zstandard frames, and rejects one whose window exceeds `max_window_bytes`."""

    def __init__(self, max_window_bytes: int) -> None:
        self._max_window_bytes = max_window_bytes
        self._frame: zstd.ZstdDecompressor | None = None  # None between frames

    def inflate_chunk(self, data: bytes) -> Iterator[bytes]:
        for offset in range(0, len(data), _ZSTD_INPUT_BYTES):
            yield from self._inflate_slice(data[offset : offset + _ZSTD_INPUT_BYTES])

    def check_complete(self) -> None:
        if self._frame:
            raise InvalidInputError("the zstd data is truncated")

    def _inflate_slice(self, data: bytes) -> Iterator[bytes]:
        while data or (self._frame and not self._frame.needs_input):
            frame = self._frame = self._frame or zstd.ZstdDecompressor(
                options={zstd.DecompressionParameter.window_log_max: self._max_window_bytes.bit_length() - 1}
            )
            try:
                piece = frame.decompress(data, MIB)
            except zstd.ZstdError as error:
                raise InvalidInputError(self._describe_error(error)) from None
            data = frame.unused_data
            if frame.eof:
                self._frame = None
            yield piece

    def _describe_error(self, error: zstd.ZstdError) -> str:
        cause = str(error).rpartition(": ")[2]  # libzstd's text: ZstdError has no error code
        if "too much memory" in cause:
            return (
                f"a zstd frame needs a window of over {self._max_window_bytes:,} bytes; "
                "compress with a smaller window or a lower level"
            )
        return f"the data is not valid zstd: {cause}"


INFLATERS: Mapping[str, Callable[[], Inflater]] = {  # by Content-Encoding
    "gzip": ZlibInflater,
    "x-gzip": ZlibInflater,
    "deflate": ZlibInflater,
    "zstd": partial(ZstdInflater, MAX_HTTP_WINDOW_BYTES),
}
