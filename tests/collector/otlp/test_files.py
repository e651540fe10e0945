import codecs
import gzip
import json
import lzma
from compression import zstd

import pytest

from spanledger_collector.otlp.decode import count_records
from spanledger_collector.otlp.files import read_requests
from spanledger_common.errors import InvalidInputError, TooLargeError
from tests.support import otlp
from tests.support.shared import require_shared_path

TRACES, LOGS = otlp.make_traces(otlp.make_span(), otlp.make_span()), otlp.make_logs(otlp.make_log(body="x"))
JSON_LINES = [json.dumps(otlp.to_otlp_json(message)).encode() for message in (TRACES, LOGS)]
INDENTED_JSON = json.dumps(otlp.to_otlp_json(TRACES), indent=2).encode()
EXPECTED_COUNTS = [("traces", 2), ("logs", 1)]


def encode_framed(*messages):
    return otlp.prefix_lengths(*(message.SerializeToString() for message in messages))


def compress_in_frames(content):
    """A skippable frame, as pzstd writes first, then a frame for each 100 bytes."""
    frames = (zstd.compress(content[offset : offset + 100]) for offset in range(0, len(content), 100))
    return b"\x50\x2a\x4d\x18\x01\0\0\0x" + b"".join(frames)


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "export").write_bytes(content)
        return read_requests(tmp_path / "export", **options)

    return write_and_read


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress, compress_in_frames])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (TRACES.SerializeToString(), EXPECTED_COUNTS[:1]),
        (LOGS.SerializeToString(), EXPECTED_COUNTS[1:]),
        (encode_framed(TRACES, LOGS), EXPECTED_COUNTS),
        (INDENTED_JSON, EXPECTED_COUNTS[:1]),
        (codecs.BOM_UTF8 + b"\r\n" + INDENTED_JSON.replace(b"\n", b"\r\n"), EXPECTED_COUNTS[:1]),
        (b"\n".join(JSON_LINES), EXPECTED_COUNTS),
        (codecs.BOM_UTF8 + b"\r\n\r\n".join([*JSON_LINES, b"{}", b""]), EXPECTED_COUNTS),
        (b"", []),
        (INDENTED_JSON + b"\r\n" + json.dumps(otlp.to_otlp_json(LOGS), indent=0).encode(), EXPECTED_COUNTS),
        (b"[" + b",\n".join(JSON_LINES) + b"]", EXPECTED_COUNTS),
        (otlp.prefix_lengths(*map(zstd.compress, JSON_LINES)), EXPECTED_COUNTS),
        (
            otlp.prefix_lengths(*(zstd.compress(message.SerializeToString()) for message in (TRACES, LOGS))),
            EXPECTED_COUNTS,
        ),
    ],
    ids=range(12),
)
def test_read_requests_detects_format_and_compression(read_content, compress, content, expected):
    assert [
        (request.signal, count_records(request)) for request in read_content(compress(content))
    ] == expected


@pytest.mark.parametrize("start", [b"\n{", b"\n["])
def test_read_requests_detects_protobuf_that_begins_like_json(read_content, start):
    encoded = (otlp.make_traces(otlp.make_span("x" * size)).SerializeToString() for size in range(100))
    (request,) = read_content(next(payload for payload in encoded if payload.startswith(start)))
    assert count_records(request) == 1


@pytest.mark.parametrize("index", [0, 1])
def test_truncated_line_does_not_hide_other_lines(read_content, index):
    lines = [*JSON_LINES]
    lines.insert(index, JSON_LINES[0][:40])
    assert [request.payload.strip() for request in read_content(b"\n".join(lines))] == lines


def test_non_otlp_json_raises_after_other_requests(read_content):
    requests = read_content(b'{"level": "info"}\n' + JSON_LINES[0])
    assert count_records(next(requests)) == 2
    with pytest.raises(InvalidInputError, match="no resourceSpans"):
        next(requests)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (INDENTED_JSON.decode().encode("utf-16"), "UTF-16"),
        (b"name,value\n1,2\n", "not OTLP"),
        (encode_framed(TRACES)[:-1], "middle of a request"),
        (gzip.compress(INDENTED_JSON)[:-20], "cannot read"),
        (b"[" + JSON_LINES[0], "not a JSON array"),
        (zstd.compress(INDENTED_JSON)[:-20], "zstd data is truncated"),
        (zstd.compress(INDENTED_JSON) + b"trailing text", "not valid zstd"),
        (otlp.compress_with_window(INDENTED_JSON, 28), "window of over 134,217,728 bytes"),
        (lzma.compress(INDENTED_JSON), "xz compression is not supported"),
    ],
    ids=range(9),
)
def test_read_requests_names_cause_of_unreadable_file(read_content, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        list(read_content(content))


def test_size_limit_applies_to_each_request(read_content):
    assert len(list(read_content(b"\n".join(JSON_LINES * 50), limit=1024))) == 100
    with pytest.raises(TooLargeError):
        list(read_content(INDENTED_JSON + b" " * 1024, limit=1024))


def test_read_requests_detects_signal_of_every_capture():
    for path in require_shared_path("captures").glob("*/0*"):
        assert [request.signal for request in read_requests(path)] == [path.name.split(".")[1]], path


def test_text_before_json_is_not_detected_as_protobuf(read_content):
    with pytest.raises(InvalidInputError, match="does not begin with"):
        list(read_content(b"// exported on Monday\n" + JSON_LINES[0]))


@pytest.mark.parametrize("indent", [None, 2])
def test_read_requests_splits_json_files_joined_without_newline(read_content, indent):
    documents = [{"resourceSpans": [{"schemaUrl": f'}}{{"resourceSpans":{index}}}{{'}]} for index in range(3)]
    joined = "".join(json.dumps(document, indent=indent) for document in documents).encode()
    assert [json.loads(request.payload) for request in read_content(joined)] == documents


def test_zstd_limit_applies_to_each_inflated_request(read_content):
    assert len(list(read_content(zstd.compress(b"\n".join(JSON_LINES * 5000)), limit=1024))) == 10_000
    oversized = zstd.compress(INDENTED_JSON + b" " * 1024)
    for content in (oversized, otlp.prefix_lengths(oversized)):
        with pytest.raises(InvalidInputError, match="over 1,024 bytes"):
            list(read_content(content, limit=1024))


def test_truncated_zstd_file_yields_complete_requests_before_error(read_content):
    requests = read_content(zstd.compress(JSON_LINES[0] + b"\n") + zstd.compress(JSON_LINES[1])[:-5])
    assert count_records(next(requests)) == 2
    with pytest.raises(InvalidInputError, match="truncated"):
        next(requests)


def test_corrupt_framed_message_does_not_hide_later_messages(read_content):
    first, second = map(zstd.compress, JSON_LINES)
    requests = read_content(otlp.prefix_lengths(first[:-5], second))
    assert next(requests).payload == JSON_LINES[1]
    with pytest.raises(
        InvalidInputError, match=r"1 of its messages could not be read; message 1: .* truncated"
    ):
        next(requests)
