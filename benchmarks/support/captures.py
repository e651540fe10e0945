"""Replays the captured requests of real agents under new ids. The captures are outside the repository."""

import re
from collections.abc import Iterator
from hashlib import shake_128
from pathlib import Path

from spanledger_collector.otlp.decode import OtlpRequest, decode_request
from spanledger_collector.records import Encoding, Signal

CAPTURES_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "captures"

_ENCODINGS_BY_SUFFIX = {".pb": Encoding.PROTOBUF, ".json": Encoding.JSON}
# The formats of the session, call and process ids in the captures' attributes.
_ATTRIBUTE_ID_PATTERN = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|session-\d+|call_\d+")


class Capture:
    """The requests of one agent session, from the files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._name = directory.name
        self.requests = [
            OtlpRequest(Signal(path.suffixes[0][1:]), _ENCODINGS_BY_SUFFIX[path.suffix], path.read_bytes())
            for path in sorted(directory.glob("[0-9]*"))
        ]
        groups = [group for request in self.requests for group in decode_request(*request).groups]
        records = [record for group in groups for record in group.records]
        self.record_count = len(records)  # spans and log records
        self._trace_context_ids = {
            hex_id
            for record in records
            for hex_id in (record.trace_id, record.span_id, record.parent_span_id)
            if hex_id
        }
        self._attribute_ids = set(_ATTRIBUTE_ID_PATTERN.findall(repr(groups)))
        ids_longest_first = sorted(self._build_replacements(0), key=len, reverse=True)
        id_pattern = re.compile(b"(%s)" % b"|".join(map(re.escape, ids_longest_first)))
        # In each split payload, the parts at odd indexes are ids.
        self._split_payloads = [id_pattern.split(request.payload) for request in self.requests]

    def copy_requests(self, copy_index: int) -> Iterator[OtlpRequest]:
        """Yield the requests with ids that are unique to `copy_index`.

        Each new id is as long as the one it replaces, so every other byte stays as it was sent.
        """
        replacements = self._build_replacements(copy_index)
        for request, parts in zip(self.requests, self._split_payloads, strict=True):
            new_parts = parts.copy()
            new_parts[1::2] = [replacements[old_id] for old_id in parts[1::2]]
            yield request._replace(payload=b"".join(new_parts))

    def _build_replacements(self, copy_index: int) -> dict[bytes, bytes]:
        """Map each id to its replacement: as text, and for trace and span ids also in binary."""

        def derive_id(old_id: str) -> str:
            digest = shake_128(f"{self._name} {copy_index} {old_id}".encode())
            return digest.hexdigest(len(old_id))[: len(old_id)]

        text_ids = self._trace_context_ids | self._attribute_ids
        return {old_id.encode(): derive_id(old_id).encode() for old_id in text_ids} | {
            bytes.fromhex(old_id): bytes.fromhex(derive_id(old_id)) for old_id in self._trace_context_ids
        }


def load_captures() -> list[Capture]:
    """Load every capture in CAPTURES_DIRECTORY. The list is empty if that directory is missing."""
    return [Capture(path.parent) for path in sorted(CAPTURES_DIRECTORY.glob("*/expected.json"))]
