"""Reads OTLP requests from files: protobuf, JSON or JSON Lines, uncompressed or as gzip or zstd."""

import codecs
import gzip
import re
import zlib
from collections.abc import Buffer, Iterable, Iterator
from io import DEFAULT_BUFFER_SIZE, BufferedIOBase, BufferedReader, RawIOBase
from itertools import chain
from pathlib import Path
from typing import override

import msgspec

from spanledger_collector.limits.settings import MAX_FILE_WINDOW_BYTES, MAX_REQUEST_BYTES
from spanledger_collector.otlp import protobuf
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.otlp.inflate import ZstdInflater
from spanledger_collector.records import Encoding, Signal
from spanledger_common.errors import InvalidInputError, TooLargeError

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable frame
_UNSUPPORTED_MAGICS = {
    b"BZh": "bzip2",
    b"\x04\x22\x4d\x18": "lz4",
    b"\xff\x06\x00\x00sNaPpY": "snappy",
    b"\xfd7zXZ\x00": "xz",
    b"PK\x03\x04": "zip",
}
_HEAD_BYTES = 4096
_JSON_START = re.compile(rb'\s*(?:\{\s*(?:"[A-Za-z_]|\})|(?P<array>\[\s*[{\]])|\Z)')
_JSON_SIGNAL = re.compile(rb'"resource_?(spans|logs|metrics)"\s*:', re.IGNORECASE)
# Where `cat` joined files that had no final newline. Neither alternative can match within a JSON string.
_DOCUMENT_BOUNDARY = re.compile(rb'(?<=\})(?=\{(?:"resource|\s*\Z))')
_SIGNALS_BY_KEY = {b"spans": Signal.TRACES, b"logs": Signal.LOGS, b"metrics": Signal.METRICS}


def read_requests(path: Path, limit: int = MAX_REQUEST_BYTES) -> Iterator[OtlpRequest]:
    """Yield the requests in `path` in order, each of at most `limit` bytes.

    Raises InvalidInputError only when no more of the file can be read. A corrupt line of JSON Lines is
    yielded like any other, so that ingest rejects only that line.
    """
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(_GZIP_MAGIC):
                with gzip.GzipFile(fileobj=file) as inflated:
                    yield from _split_requests(inflated, inflated.peek(_HEAD_BYTES), limit)
            elif _ZSTD_MAGIC.match(file.peek(4)):
                with BufferedReader(_ZstdReader(file)) as reader:
                    yield from _split_requests(reader, reader.peek(_HEAD_BYTES), limit)
            else:
                yield from _split_requests(file, file.peek(_HEAD_BYTES), limit)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInputError(
            f"cannot read the file: {getattr(error, 'strerror', None) or error}"
        ) from None


class _ZstdReader(RawIOBase):
    """The inflated content of a zstd file, with the same errors as a request body."""

    def __init__(self, file: BufferedIOBase) -> None:
        self._pieces = filter(None, _inflate_zstd(iter(lambda: file.read(DEFAULT_BUFFER_SIZE), b"")))
        self._unread = memoryview(b"")

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer)
        unread = self._unread or memoryview(next(self._pieces, b""))
        size = min(len(target), len(unread))
        target[:size], self._unread = unread[:size], unread[size:]
        return size


def _inflate_zstd(chunks: Iterable[bytes]) -> Iterator[bytes]:
    inflater = ZstdInflater(MAX_FILE_WINDOW_BYTES)
    for chunk in chunks:
        yield from inflater.inflate_chunk(chunk)
    inflater.check_complete()


def _split_requests(file: BufferedIOBase, head: bytes, limit: int) -> Iterator[OtlpRequest]:
    """Detect the format from `head`, the first bytes of `file` after decompression."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidInputError("the file is UTF-16; save it as UTF-8")
    for magic, name in _UNSUPPORTED_MAGICS.items():
        if head.startswith(magic):
            raise InvalidInputError(
                f"{name} compression is not supported: decompress it, or use gzip or zstd"
            )
    if start := _JSON_START.match(head.removeprefix(codecs.BOM_UTF8)):
        return _iter_json_requests(
            _split_json_array(file, limit) if start["array"] else _split_json_documents(file, limit)
        )
    # A request begins with 0x0A. The OpenTelemetry Collector's file exporter puts a length before each.
    if head[0] < 0x08:
        return _read_framed_requests(file, limit)
    if head[0] != 0x0A:
        raise InvalidInputError(
            "the file is not OTLP protobuf, and does not begin with `{` as OTLP JSON does"
        )
    return iter([_make_protobuf_request(_check_size(file.read(limit + 1), limit))])


def _split_json_documents(file: BufferedIOBase, limit: int) -> Iterator[bytes]:
    """Split `file` as JSON Lines or as indented documents, according to its first two lines."""
    lines = (
        _check_size(line, limit).removeprefix(codecs.BOM_UTF8)
        for line in iter(lambda: file.readline(limit + 1), b"")
    )
    parts = chain.from_iterable(
        _DOCUMENT_BOUNDARY.split(line) if b"}{" in line else (line,) for line in lines
    )
    nonblank_lines = (part for part in parts if part.strip())
    first_line = next(nonblank_lines, b"")
    is_complete = first_line.rstrip().endswith(b"}")
    second_line = (
        b"" if is_complete else next(nonblank_lines, b"")
    )  # a read error must not lose a complete first line
    if is_complete or (second_line.startswith(b'{"') and _JSON_SIGNAL.match(second_line, 1)):
        yield from filter(None, (first_line, second_line))
        yield from nonblank_lines
    elif first_line:
        yield from _join_indented_documents(chain((first_line, second_line), nonblank_lines), limit)


def _join_indented_documents(lines: Iterable[bytes], limit: int) -> Iterator[bytes]:
    """Join `lines` into documents, as jq prints them. Within a document, `{` never follows `}`."""
    document = bytearray()
    for line in lines:
        if line.startswith(b"{") and document[-16:].rstrip().endswith(b"}"):
            yield bytes(document)
            document.clear()
        document += line
        _check_size(document, limit)
    yield bytes(document)


def _split_json_array(file: BufferedIOBase, limit: int) -> Iterator[bytes]:
    text = _check_size(file.read(limit + 1), limit).removeprefix(codecs.BOM_UTF8)
    try:
        return map(bytes, msgspec.json.decode(text, type=list[msgspec.Raw]))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInputError(f"the file is not a JSON array of requests: {error}") from None


def _iter_json_requests(documents: Iterable[bytes]) -> Iterator[OtlpRequest]:
    skipped_count = 0
    for document in documents:
        if match := _JSON_SIGNAL.search(document):
            yield OtlpRequest(_SIGNALS_BY_KEY[match[1].lower()], Encoding.JSON, document)
        elif b"".join(document.split()) != b"{}":
            skipped_count += 1
    if skipped_count:
        raise InvalidInputError(
            f"{skipped_count} of its JSON documents had no resourceSpans, resourceLogs or resourceMetrics"
        )


def _read_framed_requests(file: BufferedIOBase, limit: int) -> Iterator[OtlpRequest]:
    """Read length-prefixed messages. With `compression: zstd`, the exporter compresses each separately.

    An unreadable message is skipped, and reported after the last message.
    """
    first_error: str | None = None
    error_count = 0
    for number, message in enumerate(_iter_frames(file, limit), start=1):
        try:
            payload = _inflate_message(message, limit) if _ZSTD_MAGIC.match(message) else message
            yield from (
                _iter_json_requests([payload])
                if payload.startswith(b"{")
                else [_make_protobuf_request(payload)]
            )
        except InvalidInputError as error:
            first_error = first_error or f"message {number}: {error}"
            error_count += 1
    if error_count:
        raise InvalidInputError(f"{error_count} of its messages could not be read; {first_error}")


def _inflate_message(message: bytes, limit: int) -> bytes:
    payload = bytearray()
    for piece in _inflate_zstd([message]):
        payload += piece
        _check_size(payload, limit)
    return bytes(payload)


def _iter_frames(file: BufferedIOBase, limit: int) -> Iterator[bytes]:
    while prefix := file.read(4):
        size = int.from_bytes(prefix)
        frame = _check_size(file.read(min(size, limit + 1)), limit)
        if len(prefix) < 4 or len(frame) < size:
            raise InvalidInputError("the file is not OTLP, or ends in the middle of a request")
        yield frame


def _make_protobuf_request(payload: bytes) -> OtlpRequest:
    return OtlpRequest(protobuf.detect_signal(payload), Encoding.PROTOBUF, payload)


def _check_size[Data: (bytes, bytearray)](data: Data, limit: int) -> Data:
    if len(data) > limit:
        raise TooLargeError(
            f"the file has a request of over {limit:,} bytes; split it, for example into JSON Lines"
        )
    return data
