"""Numbers and bytes in the C2SP text formats. Parsing a non-canonical form raises ValueError."""

import base64
import re

from spanledger_audit.tlog.merkle import HASH_BYTES

_DECIMAL = re.compile(r"0|[1-9][0-9]{0,19}")


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    data = base64.b64decode(text, validate=True)
    if to_base64(data) != text:
        raise ValueError("base64 is not in its canonical form")
    return data


def parse_hash(text: str) -> bytes:
    digest = from_base64(text)
    if len(digest) != HASH_BYTES:
        raise ValueError(f"a hash is not {HASH_BYTES} bytes long")
    return digest


def parse_decimal(text: str) -> int:
    if not _DECIMAL.fullmatch(text) or int(text) >= 1 << 64:
        raise ValueError(f"{text[:30]!r} is not a plain decimal number below 2**64")
    return int(text)
