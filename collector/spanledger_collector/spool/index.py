"""The spool's SQLite index: digests of recent requests, each segment's usage by tenant, and counters."""

from collections import Counter
from pathlib import Path

from msgspec import msgpack

from spanledger_collector.spool.quota import TenantUsage
from spanledger_common.sqlite import open_database, translate_sqlite_errors

FORMAT_VERSION = 2  # of the whole spool. 2: frames may be compressed with zstd; the tables are those of 1
_DESCRIPTION = "the spool index"
_SCHEMA = """
CREATE TABLE requests (digest BLOB PRIMARY KEY, seen REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX requests_by_time ON requests (seen);
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
CREATE TABLE shares (segment TEXT PRIMARY KEY, shares BLOB NOT NULL);
"""


class SpoolIndex:
    """Remembers a request for `dedup_seconds`. Changes stay in memory until `save_changes`.

    The caller provides the locking.
    """

    def __init__(self, path: Path, dedup_seconds: float) -> None:
        self._dedup_seconds = dedup_seconds
        self._unsaved_requests: dict[bytes, float] = {}
        self._db = open_database(path, _DESCRIPTION, _SCHEMA, FORMAT_VERSION)
        with translate_sqlite_errors(path, _DESCRIPTION):
            # Raised before any frame is written, so that an older release refuses frames that it cannot read.
            if self._db.execute("PRAGMA user_version").fetchone()[0] < FORMAT_VERSION:
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._saved_counters = Counter(dict(self._db.execute("SELECT name, value FROM counters")))
        self.counters: Counter[str] = self._saved_counters.copy()
        self.saved_usage = {
            segment: msgpack.decode(usage, type=list[TenantUsage])
            for segment, usage in self._db.execute("SELECT * FROM shares")
        }

    def has_request(self, request_digest: bytes, now: float) -> bool:
        seen_time = self._unsaved_requests.get(request_digest)
        if seen_time is None:
            (seen_time,) = self._db.execute(
                "SELECT max(seen) FROM requests WHERE digest = ?", (request_digest,)
            ).fetchone()
        return seen_time is not None and seen_time > now - self._dedup_seconds

    def record_request(self, request_digest: bytes, now: float) -> None:
        self._unsaved_requests[request_digest] = now

    def save_changes(self, now: float, usage: dict[str, list[TenantUsage]]) -> None:
        """Commit the changes. `usage` has every closed segment, so that the next start need not read them."""
        new_usage_rows = [
            (name, msgpack.encode(usage[name])) for name in usage.keys() - self.saved_usage.keys()
        ]
        if not self._unsaved_requests and not new_usage_rows and self.counters == self._saved_counters:
            return
        with self._db:
            self._db.execute("DELETE FROM requests WHERE seen <= ?", (now - self._dedup_seconds,))
            self._db.executemany(
                "INSERT OR REPLACE INTO requests VALUES (?, ?)", self._unsaved_requests.items()
            )
            self._db.executemany("INSERT OR REPLACE INTO counters VALUES (?, ?)", self.counters.items())
            self._db.executemany("INSERT INTO shares VALUES (?, ?)", new_usage_rows)
            self._db.executemany("DELETE FROM shares WHERE segment = ?", zip(self.saved_usage.keys() - usage))
        self.saved_usage = usage
        self._unsaved_requests.clear()
        self._saved_counters = self.counters.copy()

    def close(self) -> None:
        self._db.close()
