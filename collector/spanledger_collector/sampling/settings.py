from typing import Annotated

from msgspec import Meta, Struct


class SamplingSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A tenant's `[sampling]` table."""

    keep_all: bool = False
    spans_per_second: Annotated[float, Meta(gt=0, le=1e9)] = 2000
    burst_seconds: Annotated[float, Meta(gt=0, le=86400)] = 10
    known_errors: tuple[str, ...] = ()  # error types for which only the span is kept, and not its whole run
