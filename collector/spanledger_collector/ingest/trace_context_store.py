"""Keeps candidate events until their trace shows agent activity, so that arrival order does not matter.

Each tenant has one SQLite file. The file has no readable id: a trace is indexed by a keyed
hash, and a candidate is encrypted under a key that is derived from its trace id. Only a later record of that
trace can decrypt it, and the log then applies its erasures as it does to any late event.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Mapping, Set
from hashlib import blake2b
from itertools import batched
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import json, msgpack

from spanledger_audit.crypto.keyed_hash import make_keyed_hasher
from spanledger_audit.log import AuditLog
from spanledger_audit.model.leaves import NO_TAG, NS_PER_SECOND, parse_leaf
from spanledger_audit.store.database import MAX_PROBED_TAGS
from spanledger_collector.trace_context import (
    HAS_ACTIVITY,
    HAS_EVENT,
    HAS_NAMED_EVENT,
    CandidateEvent,
    Condition,
    TraceContext,
)
from spanledger_common.files import make_directory, open_private
from spanledger_common.sqlite import open_database, translate_sqlite_errors

STORE_VERSION = 1
TTL_SECONDS = 24 * 3600
MAX_ROWS_BY_TABLE = {"traces": 1_000_000, "candidates": 100_000}  # above these, the oldest rows are deleted

_DESCRIPTION = "the trace context store"
_NONCE_BYTES = 12
_SCHEMA = """
CREATE TABLE state (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE traces (trace INTEGER UNIQUE, flags INTEGER, received INTEGER);
CREATE TABLE candidates (trace INTEGER, key BLOB, received INTEGER, body BLOB, UNIQUE (trace, key))
"""

_decode_candidate = msgpack.Decoder(CandidateEvent).decode

type CandidatesByTrace = dict[str, list[CandidateEvent]]  # by trace id


class TraceContextStore:
    """The store of the tenant of `log`. Create it before appending to `log`. It is not thread-safe."""

    def __init__(self, log: AuditLog, path: Path) -> None:
        self.log = log
        self._path = path
        self._hash_trace_id = make_keyed_hasher(log.secrets.dedup_key, 8)
        with translate_sqlite_errors(self._path, _DESCRIPTION):
            make_directory(path.parent)
            open(self._path, "ab", opener=open_private).close()
            self._connection = open_database(self._path, _DESCRIPTION, _SCHEMA, STORE_VERSION)
            # Commits survive a crash of the process without an fsync of their own.
            self._connection.execute("PRAGMA synchronous = NORMAL")
            self._start_time = self._load_start_time()

    def close(self) -> None:
        self._connection.close()

    def merge_contexts(
        self,
        contexts: Collection[Mapping[str, TraceContext]],
        duplicate_keys: Set[bytes],
        append_events: Callable[[CandidatesByTrace], None],
    ) -> None:
        """Store `contexts`, one for each request, and call `append_events` if any candidate is now due.

        `duplicate_keys` are the deduplication keys that the log already had. The store commits after
        `append_events` returns, so after a failure the retry of the request finds the same candidates.
        """
        trace_ids: dict[int, str] = {}  # this and the next two are by trace key
        flags: dict[int, int] = {}
        new_candidates: dict[int, list[CandidateEvent]] = {}
        recent_trace_ids = set()  # too recent for their flags to have expired
        now = time.time_ns() // NS_PER_SECOND
        for request_contexts in contexts:
            for trace_id, context in request_contexts.items():
                key = int.from_bytes(self._hash_trace_id(trace_id.encode()), signed=True)
                trace_ids[key] = trace_id
                is_resend = self._may_predate_store(context, duplicate_keys)
                flags[key] = flags.get(key, 0) | (
                    context.flags & HAS_NAMED_EVENT if is_resend else context.flags
                )
                if context.candidates:
                    new_candidates.setdefault(key, []).extend(context.candidates)
                if context.activity_time > (now - TTL_SECONDS) * NS_PER_SECOND:
                    recent_trace_ids.add(trace_id)

        with translate_sqlite_errors(self._path, _DESCRIPTION), self._connection:
            self._delete_expired_rows(now)
            stored_flags = dict(self._select_rows("trace, flags FROM traces", flags))
            for key, value in stored_flags.items():
                flags[key] |= value
            stored_candidates = self._take_candidates({key: trace_ids[key] for key in flags if flags[key]})
            due_candidates: CandidatesByTrace = {}
            for key in new_candidates.keys() | stored_candidates.keys():
                candidates = stored_candidates.get(key, []) + new_candidates.get(key, [])
                flags[key], due, pending = _evaluate_conditions(flags[key], candidates)
                if due:
                    due_candidates[trace_ids[key]] = due
                if pending:
                    self._insert_candidates(key, trace_ids[key], pending, now)
            self._connection.executemany(
                "INSERT OR REPLACE INTO traces VALUES (?, ?, ?)",
                [(key, value, now) for key, value in flags.items() if value != stored_flags.get(key, 0)],
            )
            self._remove_redundant_links(due_candidates, recent_trace_ids)
            if due_candidates:
                append_events(due_candidates)

    def _remove_redundant_links(self, candidates: CandidatesByTrace, recent_trace_ids: Set[str]) -> None:
        """Remove from `candidates` the links of each older trace in which a logged event names a run.

        The store forgets HAS_NAMED_EVENT after TTL_SECONDS, so a partial resend would otherwise add a link.
        """
        trace_ids_by_tag = {
            self.log.secrets.compute_tag(trace_id): trace_id
            for trace_id in candidates.keys() - recent_trace_ids
            if any(item.condition is not Condition.PLAIN_ROOT for item in candidates[trace_id])
        }
        named_tags: set[bytes] = set()
        for tags in batched(trace_ids_by_tag, MAX_PROBED_TAGS, strict=False):
            with self.log.reader.open_entries() as entries:
                leaves = [parse_leaf(leaf) for _, leaf in entries.find_leaves_by_tag(set(tags))]
            # The deduplication key of a link has no timestamp.
            named_tags.update(
                leaf.trace_tag for leaf in leaves if leaf.run_tag != NO_TAG and any(leaf.dedup_key[:4])
            )
        for tag in named_tags & trace_ids_by_tag.keys():
            trace_id = trace_ids_by_tag[tag]
            if roots := [item for item in candidates.pop(trace_id) if item.condition is Condition.PLAIN_ROOT]:
                candidates[trace_id] = roots

    def _may_predate_store(self, context: TraceContext, duplicate_keys: Set[bytes]) -> bool:
        """Return whether `context` may be a resend from before an upgrade or a restore."""
        return context.activity_time < self._start_time and (
            not context.event_key or context.event_key in duplicate_keys
        )

    def _load_start_time(self) -> int:
        """Return when the store was created, in nanoseconds, or 0 if the log had no event before that."""
        if row := self._connection.execute("SELECT value FROM state WHERE name = 'start_time'").fetchone():
            return int(row[0])
        start_time = time.time_ns() if any(True for _ in self.log.reader.iter_events()) else 0
        with self._connection:
            self._connection.execute("INSERT INTO state VALUES ('start_time', ?)", (start_time,))
        return start_time

    def _select_rows(self, selection: str, keys: Collection[int]) -> sqlite3.Cursor:
        return self._connection.execute(
            f"SELECT {selection} WHERE trace IN (SELECT value FROM json_each(?))",
            (json.encode(list(keys)).decode(),),
        )

    def _take_candidates(self, trace_ids: Mapping[int, str]) -> dict[int, list[CandidateEvent]]:
        """Delete and return the stored candidates of `trace_ids`. Both mappings are by trace key."""
        candidates: dict[int, list[CandidateEvent]] = {}
        for row_id, key, body in self._select_rows(
            "rowid, trace, body FROM candidates", trace_ids
        ).fetchall():
            try:
                plaintext = self._create_cipher(trace_ids[key]).decrypt(
                    body[:_NONCE_BYTES], body[_NONCE_BYTES:], None
                )
            except InvalidTag:  # another trace has the same key
                continue
            candidates.setdefault(key, []).append(_decode_candidate(plaintext))
            self._connection.execute("DELETE FROM candidates WHERE rowid = ?", (row_id,))
        return candidates

    def _insert_candidates(self, key: int, trace_id: str, candidates: list[CandidateEvent], now: int) -> None:
        cipher = self._create_cipher(trace_id)
        for candidate in candidates:
            nonce = os.urandom(_NONCE_BYTES)
            body = nonce + cipher.encrypt(nonce, msgpack.encode(candidate), None)
            self._connection.execute(
                "INSERT OR IGNORE INTO candidates VALUES (?, ?, ?, ?)", (key, candidate.dedup_key, now, body)
            )

    def _create_cipher(self, trace_id: str) -> AESGCM:
        vault_key = self.log.secrets.vault_key
        return AESGCM(blake2b(trace_id.encode(), key=vault_key, person=b"trace", digest_size=32).digest())

    def _delete_expired_rows(self, now: int) -> None:
        """Apply TTL_SECONDS and MAX_ROWS_BY_TABLE. Row ids are in order of insertion."""
        for table, max_rows in MAX_ROWS_BY_TABLE.items():
            end_row_id = f"(SELECT max(rowid) + 1 FROM {table})"
            first_unexpired = f"(SELECT rowid FROM {table} WHERE received > ? ORDER BY rowid LIMIT 1)"
            first_kept = f"max({end_row_id} - ?, coalesce({first_unexpired}, {end_row_id}))"
            self._connection.execute(
                f"DELETE FROM {table} WHERE rowid < {first_kept}", (max_rows, now - TTL_SECONDS)
            )


def _evaluate_conditions(
    flags: int, candidates: list[CandidateEvent]
) -> tuple[int, list[CandidateEvent], list[CandidateEvent]]:
    """Return a trace's new `flags`, its `candidates` that are due, and those that may become due."""
    if not flags & HAS_ACTIVITY:
        return flags, [], candidates
    if flags & HAS_NAMED_EVENT:
        candidates = [candidate for candidate in candidates if candidate.condition is Condition.PLAIN_ROOT]
    if any(candidate.condition is Condition.PLAIN_ROOT for candidate in candidates):
        flags |= HAS_EVENT
    due = [candidate for candidate in candidates if candidate.condition is not Condition.INNER_LINK]
    inner_links = [candidate for candidate in candidates if candidate.condition is Condition.INNER_LINK]
    return (flags, due + inner_links, []) if flags & HAS_EVENT else (flags, due, inner_links)
