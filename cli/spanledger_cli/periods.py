"""Parsing and formatting retention periods. `parse_period(format_period(seconds))` is always `seconds`."""

import re

from spanledger_audit.model.controls import SECONDS_PER_DAY

# The units that `format_period` prints, largest first.
_SECONDS_PER_NAMED_UNIT = {"day": SECONDS_PER_DAY, "hour": 3600, "second": 1}
# A month and a year have their maximum lengths, so that "6mo" is never shorter than six calendar months.
_SECONDS_PER_UNIT = {
    "s": 1,
    "h": 3600,
    "d": SECONDS_PER_DAY,
    "w": 7 * SECONDS_PER_DAY,
    "mo": 31 * SECONDS_PER_DAY,
    "y": 366 * SECONDS_PER_DAY,
    **{name + suffix: seconds for name, seconds in _SECONDS_PER_NAMED_UNIT.items() for suffix in ("", "s")},
}


def parse_period(text: str) -> int | None:
    """Return the seconds in `text`, such as "6mo" or "397 days", or None if it is not a period."""
    match = re.fullmatch(r"([0-9]{1,12}) ?([a-z]+)", text.strip().lower())
    if not match or match[2] not in _SECONDS_PER_UNIT:
        return None
    return int(match[1]) * _SECONDS_PER_UNIT[match[2]]


def format_period(seconds: int) -> str:
    """Format `seconds` as a whole number of days, hours or seconds, whichever is the largest exact unit."""
    unit = next(name for name, length in _SECONDS_PER_NAMED_UNIT.items() if seconds % length == 0)
    count = seconds // _SECONDS_PER_NAMED_UNIT[unit]
    return f"{count} {unit}{'' if count == 1 else 's'}"
