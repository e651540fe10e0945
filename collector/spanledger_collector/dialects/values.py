"""Parsers for attribute values, which emitters send in many types and spellings.

No parser raises. Each returns None for a value that it cannot parse, unless its docstring says otherwise.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from spanledger_audit.events import Status

MAX_INTEGER = 2**63 - 1
MAX_TOKENS = 2**32 - 1  # larger than any real call, and small enough that no sum overflows
MAX_COST_USD = 1e9  # per call or event, for the same reasons
MAX_DURATION_NANOSECONDS = 3650 * 24 * 3600 * 10**9  # ten years

_LABEL = re.compile(r"[\w .:/-]{1,64}")
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def parse_text(value: Any) -> str | None:
    if type(value) is str:
        return value
    return str(value) if type(value) in (int, float) else None


def parse_name(value: Any) -> str:
    """Return `value` if it has the form of a name or id, else "". Use it for values taken from content."""
    return value if type(value) is str and _NAME.fullmatch(value) else ""


def parse_label(value: Any) -> str:
    """Like `parse_name`, for the name of an agent or a policy, which may contain spaces."""
    return value if type(value) is str and _LABEL.fullmatch(value) else ""


def parse_number(value: Any) -> float | None:
    if type(value) not in (int, float, str):
        return None
    try:
        number = float(value)
    except ValueError, OverflowError:
        return None
    return number if math.isfinite(number) else None


def parse_non_negative_number(value: Any) -> float | None:
    number = parse_number(value)
    return number if number is not None and number >= 0 else None


def parse_cost(value: Any) -> float | None:
    cost = parse_non_negative_number(value)
    return cost if cost is not None and cost <= MAX_COST_USD else None


def parse_integer(value: Any) -> int | None:
    if type(value) is not int:
        number = parse_number(value)
        if number is None or not number.is_integer():
            return None
        # Parse a decimal string directly: a nanosecond timestamp has more digits than a float preserves.
        is_decimal_string = type(value) is str and len(value) < 20 and value.isdecimal()
        value = int(value if is_decimal_string else number)
    return value if abs(value) <= MAX_INTEGER else None


def parse_duration(value: Any) -> int | None:
    duration = parse_integer(value)
    return duration if duration is not None and 0 <= duration <= MAX_DURATION_NANOSECONDS else None


def parse_token_count(value: Any) -> int:
    """Return `value` as an integer from 0 to MAX_TOKENS, or 0 if it is not one."""
    token_count = parse_integer(value) or 0
    return token_count if 0 <= token_count <= MAX_TOKENS else 0


def parse_boolean(value: Any) -> bool | None:
    if type(value) is bool:
        return value
    return _BOOLEANS.get((parse_text(value) or "").strip().lower())


def parse_text_list(value: Any) -> tuple[str, ...] | None:
    """Parse a list of strings. An SDK without array attributes sends JSON text or a single item instead."""
    if type(value) is str and value.startswith("["):
        value = parse_json(value)
    items = [parse_text(item) for item in (value if type(value) is list else [value])]
    return None if None in items else tuple(filter(None, items))


def parse_json(content: Any) -> Any:
    """Decode `content` as JSON if it is a string, and otherwise return it unchanged."""
    if type(content) is not str:
        return content
    try:
        return msgspec.json.decode(content)
    except ValueError, RecursionError:  # truncated by the emitter, or not JSON
        return None


def parse_object(content: Any) -> dict[str, Any]:
    """Return `parse_json(content)` if it is a dict, else an empty dict."""
    parsed = parse_json(content)
    return parsed if type(parsed) is dict else {}


def filter_objects(value: Any) -> list[dict[str, Any]]:
    """Return the dicts in the list `value`, or an empty list if it is not a list."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def make_enum_parser[EnumValue: str](
    spellings: Mapping[EnumValue, Iterable[str]],
) -> Callable[[Any], EnumValue | None]:
    """Return a case-insensitive parser for an enum. `spellings` maps each value to its other spellings."""
    values_by_spelling = {word: value for value, words in spellings.items() for word in (value, *words)}

    def parse_enum(value: Any) -> EnumValue | None:
        if type(value) is str:
            return values_by_spelling.get(value) or values_by_spelling.get(value.strip().lower())
        return values_by_spelling.get(str(value).lower()) if type(value) is bool else None

    return parse_enum


_STATUSES: dict[Status, tuple[str, ...]] = {
    "ok": ("true", "success", "succeeded", "pass", "passed", "correct"),
    "error": ("false", "failure", "fail", "failed", "incorrect"),
    "unknown": (),
}
parse_status = make_enum_parser(_STATUSES)
parse_decision = make_enum_parser(
    {
        "allow": ("true", "allowed", "approve", "approved", "accept", "accepted", "permit"),
        "deny": ("false", "denied", "reject", "rejected", "block", "blocked"),
        "require_approval": ("require-approval", "requires_approval", "ask"),
    }
)
