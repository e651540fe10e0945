"""Stores tenants and their tokens in SQLite. Every change takes effect immediately."""

import hashlib
import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from spanledger_common.errors import (
    NotFoundError,
    RefusedError,
    UnavailableError,
)
from spanledger_common.sqlite import open_database
from spanledger_server.auth.roles import Role

REGISTRY_FILE = "access.sqlite"
REGISTRY_DESCRIPTION = "the access registry"
SCHEMA_VERSION = 1
TOKEN_PREFIX = "slt_"  # lets secret scanners recognize a leaked token

_SCHEMA = """
CREATE TABLE IF NOT EXISTS tenants (name TEXT PRIMARY KEY, created TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS tokens (
    id TEXT PRIMARY KEY, hash BLOB NOT NULL UNIQUE, role TEXT NOT NULL, tenant TEXT REFERENCES tenants,
    subject TEXT NOT NULL, team TEXT NOT NULL,
    created TEXT NOT NULL, expires TEXT, revoked TEXT, last_seen TEXT
);
CREATE TABLE IF NOT EXISTS refusals (
    token_id TEXT, reason TEXT, count INTEGER NOT NULL, PRIMARY KEY (token_id, reason)
)
"""


def get_current_time() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


class Tenant(msgspec.Struct, frozen=True):
    name: str
    created: datetime


class Token(msgspec.Struct):
    """A token's metadata. The registry stores only a hash of its secret."""

    id: str
    role: Role
    tenant: str | None
    subject: str
    team: str
    created: datetime
    expires: datetime | None
    revoked: datetime | None
    last_seen: datetime | None
    state: Literal["active", "expired", "revoked"] = "active"

    def __post_init__(self) -> None:
        if self.revoked:
            self.state = "revoked"
        elif self.expires and self.expires <= datetime.now(UTC):
            self.state = "expired"


# Columns: id, hash, role, tenant, subject, team, created, expires, revoked.
ReplicatedToken = tuple[str, bytes, str, str | None, str, str, str, str | None, str | None]


class AccessRegistry:
    """The database of tenants and tokens. It is thread-safe, and readable while another process writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._is_cache_enabled = False
        self._query_cache: dict[tuple[object, ...], list[dict[str, Any]]] = {}  # by query and parameters
        self._db = open_database(path, REGISTRY_DESCRIPTION, _SCHEMA, SCHEMA_VERSION)
        self._db.row_factory = sqlite3.Row

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def enable_query_cache(self) -> None:
        """Cache the queries that every request makes. Only the holder of the write lock may call this."""
        self._is_cache_enabled = True

    @contextmanager
    def _open_transaction(self, *, durable: bool | None = None) -> Iterator[sqlite3.Connection]:
        """Yield the connection in a transaction. `durable` is None for a read, else whether to fsync."""
        try:
            with self._lock, self._db:
                if durable:  # tenants or tokens are about to change
                    self._query_cache.clear()
                if durable is not None:
                    self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                yield self._db
        except sqlite3.Error as error:
            # Even for corruption: any other error would make an OTLP exporter drop its batch.
            raise UnavailableError(f"cannot use {self._path.name}: {error}") from error

    def _select_rows(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        with self._open_transaction() as db:
            return [dict(row) for row in db.execute(query, parameters)]

    def _select_cached_rows(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        """Like `_select_rows`, with caching. Empty results are not cached, or unknown tokens could fill
        memory.
        """
        if rows := self._query_cache.get((query, *parameters)):
            return rows
        with self._open_transaction() as db:
            rows = [dict(row) for row in db.execute(query, parameters)]
            if rows and self._is_cache_enabled:
                self._query_cache[query, *parameters] = rows
        return rows

    def _execute_durably(self, statement: str, *parameters: object) -> int:
        """Execute `statement`, and return the number of changed rows once the change is fsynced."""
        with self._open_transaction(durable=True) as db:
            return db.execute(statement, parameters).rowcount

    def add_tenant(self, name: str) -> Tenant:
        tenant = Tenant(name, get_current_time())
        if not self._execute_durably(
            "INSERT OR IGNORE INTO tenants VALUES (?, ?)", name, tenant.created.isoformat()
        ):
            raise RefusedError(f"the tenant {name} already exists")
        return tenant

    def list_tenants(self) -> list[Tenant]:
        return msgspec.convert(self._select_rows("SELECT * FROM tenants ORDER BY name"), list[Tenant])

    def for_each_tenant(self, function: Callable[[str], None]) -> None:
        """Call `function` with every tenant's name, and only then raise the first error, if any."""
        errors = []
        for tenant in self.list_tenants():
            try:
                function(tenant.name)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def has_tenant(self, name: str) -> bool:
        return bool(self._select_rows("SELECT 1 FROM tenants WHERE name = ?", name))

    def add_token(
        self, role: Role, tenant: str | None, subject: str, team: str, expires: datetime | None
    ) -> tuple[Token, str]:
        """Create a token, and return it with its secret. The secret cannot be retrieved later."""
        token_id = secrets.token_hex(6)
        secret = f"{TOKEN_PREFIX}{token_id}_{secrets.token_hex(24)}"
        self._execute_durably(
            "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)",
            token_id,
            hash_secret(secret),
            role,
            tenant,
            subject or f"token:{token_id}",
            team,
            get_current_time().isoformat(),
            expires and expires.isoformat(),
        )
        return self._select_tokens("id = ?", token_id)[0], secret

    def list_tokens(self) -> list[Token]:
        return self._select_tokens("1")

    def find_token_by_secret(self, secret: str) -> Token | None:
        """Return the token that has `secret`, if any. Its `last_seen` may be stale."""
        rows = self._select_cached_rows("SELECT * FROM tokens WHERE hash = ?", hash_secret(secret))
        # Convert on every call, because `state` depends on the current time.
        return msgspec.convert(rows[0], Token) if rows else None

    def get_token(self, token_id: str) -> Token | None:
        return next(iter(self._select_tokens("id = ?", token_id)), None)

    def revoke_token(self, id_or_secret: str) -> Token:
        condition, parameters = "id = ? OR hash = ?", (id_or_secret, hash_secret(id_or_secret))
        if not self._execute_durably(
            f"UPDATE tokens SET revoked = coalesce(revoked, ?) WHERE {condition}",
            get_current_time().isoformat(),
            *parameters,
        ):
            raise NotFoundError("there is no such token: `spanledger token list` shows their ids")
        return self._select_tokens(condition, *parameters)[0]

    def anonymize_tokens(self, token_ids: Sequence[str]) -> None:
        """Replace the subjects of `token_ids`, and return once the old bytes are gone from the files.

        The tokens are also revoked, since their actions could no longer be attributed to anyone.
        """
        with self._open_transaction(durable=True) as db:
            db.execute("PRAGMA secure_delete = ON")
            db.executemany(
                "UPDATE tokens SET subject = 'token:' || id, revoked = coalesce(revoked, ?) WHERE id = ?",
                [(get_current_time().isoformat(), token_id) for token_id in token_ids],
            )
            db.commit()
            db.execute("VACUUM")
            (is_busy, *_) = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise UnavailableError(f"cannot truncate the WAL of {self._path.name}: a reader is still active")

    def list_replicated_tokens(self) -> list[ReplicatedToken]:
        columns = "id, hash, role, tenant, subject, team, created, expires, revoked"
        with self._open_transaction() as db:
            return [tuple(row) for row in db.execute(f"SELECT {columns} FROM tokens ORDER BY id")]

    def merge_tokens(self, tokens: Iterable[ReplicatedToken]) -> None:
        """Merge a peer's `tokens`, skipping those of unknown tenants. A revocation is never undone."""
        with self._open_transaction(durable=True) as db:
            db.executemany(
                "INSERT INTO tokens SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, NULL "
                "WHERE ?4 IS NULL OR ?4 IN (SELECT name FROM tenants) ON CONFLICT (id) "
                "DO UPDATE SET revoked = excluded.revoked WHERE revoked IS NULL AND excluded.revoked NOTNULL",
                tokens,
            )

    def _select_tokens(self, condition: str, *parameters: object) -> list[Token]:
        rows = self._select_rows(f"SELECT * FROM tokens WHERE {condition} ORDER BY rowid", *parameters)
        return msgspec.convert(rows, list[Token])

    def has_issued_ingest_token(self) -> bool:
        """Return whether an ingest token was ever created, even if it is now revoked or expired."""
        (row,) = self._select_cached_rows(
            "SELECT EXISTS (SELECT 1 FROM tokens WHERE role = ?) AS issued", Role.INGEST
        )
        return bool(row["issued"])

    def record_token_usage(
        self, last_seen_times: Mapping[str, datetime], refusal_counts: Mapping[tuple[str, str], int]
    ) -> None:
        """Store `last_seen_times` by token id, and add `refusal_counts` by token id and reason."""
        with self._open_transaction(durable=False) as db:  # an fsync would block requests on the lock
            db.executemany(
                "UPDATE tokens SET last_seen = ? WHERE id = ?",
                [(last_seen.isoformat(), token_id) for token_id, last_seen in last_seen_times.items()],
            )
            db.executemany(
                "INSERT INTO refusals VALUES (?, ?, ?) "
                "ON CONFLICT (token_id, reason) DO UPDATE SET count = count + excluded.count",
                [(token_id, reason, count) for (token_id, reason), count in refusal_counts.items()],
            )

    def list_refusals(self) -> Iterable[tuple[str, str, int]]:
        """Return (token id, reason, count) tuples. The id is empty for a missing or unknown token."""
        return [
            (row["token_id"], row["reason"], row["count"])
            for row in self._select_rows("SELECT * FROM refusals")
        ]


def hash_secret(secret: str) -> bytes:
    """Hash a token or session secret. It has 192 random bits, so a slow hash would add no security."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()
