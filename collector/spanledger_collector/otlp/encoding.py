"""What the protobuf and JSON decoders share: their interface, errors and repair descriptions."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, Protocol

from spanledger_collector.limits.settings import MAX_NESTING_DEPTH, MIB
from spanledger_collector.records import Emitter, Signal, TelemetryRecord

INVALID_TEXT = "invalid Unicode was replaced"
REJECTED_VALUE = f"a value that is malformed or nested more than {MAX_NESTING_DEPTH} deep was refused"
DUPLICATE_KEY = "an attribute key was repeated; the last value was kept"

REMOTE_PARENT_FLAG = 0x200


class RecordDecodeError(Exception):
    """One record, or one resource or scope, cannot be decoded. The message never quotes the telemetry."""


class NestingDepthError(Exception):
    """A value is nested deeper than MAX_NESTING_DEPTH."""


class ScopeBatch(NamedTuple):
    """Undecoded records of one scope of one resource: about 1 MiB of them at most."""

    decode_emitter: Callable[[], Emitter]  # may raise RecordDecodeError
    records: Sequence[Any]


def memoize_call[Result](function: Callable[..., Result], *arguments: object) -> Callable[[], Result]:
    """Like `cache(partial(...))`, which takes as long to construct as a span takes to decode."""
    cache: list[Result] = []

    def get_result() -> Result:
        if not cache:
            cache.append(function(*arguments))
        return cache[0]

    return get_result


def split_scope_batches(
    decode_emitter: Callable[[], Emitter], encoded_records: Iterable[Sized]
) -> Iterator[ScopeBatch]:
    """Split `encoded_records` into batches of about 1 MiB that share one call of `decode_emitter`."""
    decode_emitter = memoize_call(decode_emitter)
    records: list[Sized] = []
    size = 0
    for record in encoded_records:
        records.append(record)
        size += len(record) + 2
        if size >= MIB:
            yield ScopeBatch(decode_emitter, records)
            records, size = [], 0
    yield ScopeBatch(decode_emitter, records)


class OtlpDecoder(Protocol):
    """The module for one encoding. It returns records as sent, and `decode` validates them."""

    def iter_scope_batches(self, signal: Signal, payload: bytes) -> Iterator[ScopeBatch]:
        """Raises InvalidInputError if the outer structure of `payload` is invalid."""

    def decode_span(self, raw_record: Any, /) -> TelemetryRecord: ...

    def decode_log_record(self, raw_record: Any, /) -> TelemetryRecord: ...
