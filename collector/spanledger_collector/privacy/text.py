"""Formats attribute values as text, in the same way as the OpenTelemetry Collector's ClickHouse exporter."""

import math
from base64 import b64encode
from decimal import Decimal
from typing import Any

from msgspec import json

_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def format_attribute_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, float):
        return _format_float(value)
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return json.encode(value).decode()


def _format_float(value: float) -> str:
    if not math.isfinite(value):
        return _NON_FINITE[repr(value)]
    shortest = Decimal(repr(value)).normalize()
    return format(shortest, "f" if value == 0 or 1e-6 <= abs(value) < 1e21 else "e")
