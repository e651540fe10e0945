"""The arguments digest: SHA-256 of RFC 8785 canonical JSON, so every language computes the same value."""

import math
from collections.abc import Mapping
from decimal import Decimal
from hashlib import sha256
from json.encoder import encode_basestring

MAX_EXACT_INTEGER = 2**53 - 1
MAX_DEPTH = 200


def compute_arguments_digest(arguments: object) -> str:
    """Return `sha256:` followed by the hex digest of `encode_canonical_json(arguments)`."""
    return f"sha256:{sha256(encode_canonical_json(arguments)).hexdigest()}"


def encode_canonical_json(value: object) -> bytes:
    """Encode `value` per RFC 8785. Raise TypeError or ValueError if JSON cannot represent it exactly."""
    try:
        return _serialize_value(value, 0).encode()
    except UnicodeEncodeError:
        raise ValueError("arguments contain a string with a lone surrogate") from None


def _serialize_value(value: object, depth: int) -> str:
    if depth > MAX_DEPTH:
        raise ValueError(f"arguments contain a circular reference or more than {MAX_DEPTH} levels of nesting")
    match value:
        case str():
            return encode_basestring(value)
        case None:
            return "null"
        case bool():
            return "true" if value else "false"
        case int():
            if abs(value) > MAX_EXACT_INTEGER:
                raise ValueError(
                    "arguments contain an integer of magnitude 2**53 or more; pass it as a string"
                )
            return str(int(value))
        case float():
            return _serialize_number(float(value))
        case list() | tuple():
            return "[" + ",".join([_serialize_value(item, depth + 1) for item in value]) + "]"
        case Mapping():
            keys = sorted(value, key=_encode_sort_key)
            return (
                "{"
                + ",".join(
                    [f"{encode_basestring(key)}:{_serialize_value(value[key], depth + 1)}" for key in keys]
                )
                + "}"
            )
    raise TypeError(f"arguments contain a value of type {type(value).__name__}, which is not a JSON type")


def _encode_sort_key(key: object) -> bytes:
    if not isinstance(key, str):
        raise TypeError(f"arguments contain a key of type {type(key).__name__}; keys must be strings")
    return key.encode("utf-16-be")  # section 3.2.3 sorts by UTF-16 code unit, not by code point


def _serialize_number(value: float) -> str:
    """Format `value` as ECMAScript does (section 3.2.2.3): repr's digits, with other exponent rules."""
    if not math.isfinite(value):
        raise ValueError(f"arguments contain {value}, which is not a JSON number")
    if value == 0:
        return "0"
    # Formatting a Decimal without a precision is exact, whatever the caller's decimal context.
    return format(Decimal(repr(value).removesuffix(".0")), "f" if 1e-6 <= abs(value) < 1e21 else "e")
