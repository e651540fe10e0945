"""The limits on a request, and the ingest settings. docs/otlp.md lists the same limits."""

import os
from typing import Annotated

from msgspec import Meta, Struct, field

MIB = 1 << 20

MAX_REQUEST_BYTES = 64 * MIB  # after decompression; the default of intake.max_request_bytes
MAX_HTTP_WINDOW_BYTES = 32 * MIB  # of a zstd frame in a request; a power of two
MAX_FILE_WINDOW_BYTES = 128 * MIB  # of a zstd frame in a file, as in the zstd command; a power of two
BODY_TIMEOUT_SECONDS = 60  # to send a request: a slower client holds memory that others need
MAX_RECORDS = 500_000  # spans or log records in a request
MAX_RECORD_FIELDS = 500_000  # protobuf fields in one record, at every depth
MAX_JSON_VALUES = 4_000_000  # in a request
MAX_NESTING_DEPTH = 32  # arrays and maps in an attribute value
MAX_ROW_BYTES = 256 * MIB  # a request's rows, each of which repeats its resource
MAX_TEXT_LENGTH = 4096  # characters of a kept value
MAX_KEY_LENGTH = 256  # characters of an attribute key
MAX_ITEMS = 1024  # entries of a list or map in an audit record


def _get_default_worker_count() -> int:
    return min(os.cpu_count() or 1, 4)


class IngestSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[intake]` table of the settings file."""

    max_request_bytes: Annotated[int, Meta(ge=1024, le=1024 * MIB)] = MAX_REQUEST_BYTES
    max_inflight_bytes: Annotated[int, Meta(ge=1024)] = 128 * MIB
    workers: Annotated[int, Meta(ge=0, le=64)] = field(default_factory=_get_default_worker_count)
