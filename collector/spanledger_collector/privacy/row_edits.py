"""The edits that an erasure makes to rows that it does not delete: removing links and pseudonyms."""

import re
from collections.abc import Callable, Container
from typing import Any

from msgspec import Raw, json, structs

from spanledger_audit.crypto.keyed_hash import PSEUDONYM_PATTERN
from spanledger_storage.schema.blocks import LINK_FIELDS
from spanledger_storage.schema.rows import RowBlock
from spanledger_storage.schema.tables import RowHeader

_PSEUDONYM = re.compile(PSEUDONYM_PATTERN)
_ENCODED_PSEUDONYM = re.compile(PSEUDONYM_PATTERN.encode())


def find_pseudonyms(block: RowBlock) -> set[str]:
    """Return the pseudonyms in `block` without decoding it. JSON escapes none of their characters."""
    return {pseudonym.decode() for pseudonym in set(_ENCODED_PSEUDONYM.findall(block.lines))}


def remove_erased_links(row: RowHeader, is_trace_erased: Callable[[str], bool]) -> RowHeader:
    """Return `row` without its span links to erased traces. A row that has none is returned itself."""
    trace_ids = getattr(row, "links_trace_id", ())
    if not trace_ids or not any(map(is_trace_erased, trace_ids)):
        return row
    kept_indexes = [index for index, trace_id in enumerate(trace_ids) if not is_trace_erased(trace_id)]
    links = {name: tuple(getattr(row, name)[index] for index in kept_indexes) for name in LINK_FIELDS}
    return structs.replace(row, **links)


def redact_pseudonyms(row: RowHeader, pseudonyms: Container[str]) -> RowHeader:
    """Return `row` with `pseudonyms` removed from every string but its tenant, map keys included."""

    def redact_match(match: re.Match[str]) -> str:
        return "" if match[0] in pseudonyms else match[0]

    def redact_value(value: Any) -> Any:
        match value:
            case str():
                return _PSEUDONYM.sub(redact_match, value)
            case Raw() if _ENCODED_PSEUDONYM.search(value):
                decoded = json.decode(value)
                redacted = redact_value(decoded)
                return value if redacted == decoded else Raw(json.encode(redacted))
            case dict():
                return {redact_value(key): redact_value(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(redact_value, value))
        return value

    return type(row)(row.tenant, *map(redact_value, structs.astuple(row)[1:]))
