"""OpenTelemetry's consistent probability sampling: the `ot` member of a tracestate, and what it implies."""

import re
import zlib

from msgspec import Struct

_DIGITS = 14
_SCALE = 1 << 4 * _DIGITS
_THRESHOLD = re.compile("th:[0-9a-f]{1,14}")
_RANDOMNESS = re.compile("rv:[0-9a-f]{14}")


class TraceState(Struct, frozen=True):
    threshold: int | None
    randomness: int | None
    ot_pairs: tuple[str, ...]  # the pairs of the `ot` member, except `th`
    vendor_members: tuple[str, ...]

    def format_with_threshold(self, threshold: int | None) -> str:
        """Return the tracestate with `threshold` as its `th`, or with none. The `ot` member comes first."""
        pairs = self.ot_pairs
        if threshold is not None:
            pairs = ("th:" + (f"{threshold:0{_DIGITS}x}".rstrip("0") or "0"), *pairs)
        return ",".join(("ot=" + ";".join(pairs), *self.vendor_members) if pairs else self.vendor_members)


def parse_trace_state(text: str) -> TraceState:
    """Parse a W3C tracestate. A malformed `th` or `rv` is treated as absent."""
    members = [member for item in text.split(",") if (member := item.strip())]
    pairs = next((member[3:] for member in members if member.startswith("ot=")), "").split(";")
    return TraceState(
        next((int(pair[3:].ljust(_DIGITS, "0"), 16) for pair in pairs if _THRESHOLD.fullmatch(pair)), None),
        next((int(pair[3:], 16) for pair in pairs if _RANDOMNESS.fullmatch(pair)), None),
        tuple(pair for pair in pairs if pair and not pair.startswith("th:")),
        tuple(member for member in members if not member.startswith("ot=")),
    )


def get_randomness(trace_id: str, state: TraceState) -> int:
    return int(trace_id[-_DIGITS:], 16) if state.randomness is None else state.randomness


def scale_threshold(threshold: int, rate: int) -> int:
    """Return the threshold that keeps one in `rate` of the spans that `threshold` keeps."""
    return _SCALE - max((_SCALE - threshold) // rate, 1)


def compute_adjusted_count(threshold: int) -> tuple[int, float]:
    """Return how many spans one sampled span represents, as an integer part and a fractional part."""
    quotient, remainder = divmod(_SCALE, _SCALE - threshold)
    return quotient, remainder / (_SCALE - threshold)


def should_round_up(fraction: float, span_id: str) -> bool:
    """Return True for `fraction` of span ids, so integer weights are unbiased and stable on a resend."""
    return zlib.crc32(span_id.encode()) + 0.5 < fraction * 2**32
