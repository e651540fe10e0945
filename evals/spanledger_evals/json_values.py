"""Comparing, abbreviating and hashing JSON values."""

from hashlib import sha256
from typing import Any

import msgspec

_MAX_PREVIEW_LENGTH = 80


def find_first_difference(expected: Any, actual: Any, *, exact: bool = True, path: str = "") -> str | None:
    """Describe the first difference between `expected` and `actual`, or return None if they match.

    Unless `exact` is set, objects in `actual` may have extra keys, at any depth. `path` is the name of the
    root value in the description.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        prefix = f"{path}." if path else ""
        for key, value in expected.items():
            if key not in actual:
                return f"{prefix}{key} is missing"
            if difference := find_first_difference(value, actual[key], exact=exact, path=prefix + key):
                return difference
        extra_keys = (key for key in actual if exact and key not in expected)
        return next((f"{prefix}{key} was not expected" for key in extra_keys), None)
    if isinstance(expected, list) and isinstance(actual, list):
        for index, item_pair in enumerate(zip(expected, actual, strict=False)):
            if difference := find_first_difference(*item_pair, exact=exact, path=f"{path}[{index}]"):
                return difference
        if len(expected) == len(actual):
            return None
        return f"{path or 'the list'} has {len(actual)} items, not {len(expected)}"
    if expected == actual and isinstance(expected, bool) == isinstance(actual, bool):
        return None
    return f"{path or 'the value'} is {format_preview(actual)}, not {format_preview(expected)}"


def format_preview(value: Any) -> str:
    """Return `value` as JSON, truncated for use in a message."""
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= _MAX_PREVIEW_LENGTH else text[:_MAX_PREVIEW_LENGTH] + "..."


def compute_digest(value: Any) -> str:
    """Return a short hash of `value` that ignores key order. Recordings and generated case ids store it."""
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
