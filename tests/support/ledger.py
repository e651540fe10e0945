"""An audit log in a temporary directory, with a clock that the test controls."""

import sqlite3
import subprocess
from contextlib import closing
from hashlib import sha256

from spanledger_audit.events import Facts, Identities
from spanledger_audit.exporter import write_export
from spanledger_audit.log import AuditLog
from spanledger_audit.model.controls import SECONDS_PER_DAY, RetentionPolicy
from spanledger_audit.model.encoding import EntryEncoder
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_audit.store.reader import EntryFilter
from spanledger_audit.verify import verify_path, verify_store

START_NS = 1_800_000_000 * NS_PER_SECOND
ADMIN = "admin@example.com"
ADMIN_KWARGS = {"by": ADMIN, "reason": "ticket 17"}


class AuditLogFixture:
    def __init__(self, base_directory, now=START_NS):
        self.base_directory = base_directory
        self.directory, self.keys_directory = base_directory / "log", base_directory / "keys"
        self.now = now
        self.log = AuditLog.open_or_create(self.directory, self.keys_directory, clock=lambda: self.now)
        self.encoder = EntryEncoder(self.log.secrets)
        self.first_key = self.reader.get_verifier_key()
        self._event_count = 0

    @property
    def reader(self):
        return self.log.reader

    def reopen_log(self):
        self.log.close()
        self.log = AuditLog.open_or_create(self.directory, self.keys_directory, clock=lambda: self.now)

    def advance_clock(self, days):
        self.now += int(days * SECONDS_PER_DAY * NS_PER_SECOND)

    def make_keyed_event(self, event_id=None, *, actor="", content=None, time=None, type="effect", **facts):
        """Return a dedup key and one encoded event, as `append_events` takes them."""
        self._event_count += 1
        event_id, time = event_id or f"event-{self._event_count}", time or self.now
        key = (time // NS_PER_SECOND).to_bytes(4) + sha256(event_id.encode()).digest()[:16]
        facts = Facts(type, "declared", event_id=event_id, time=time, **facts)
        return key, [
            self.encoder.encode_event(facts, Identities(subject="collector", actor=actor), content, "secret")
        ]

    def add_event(self, event_id=None, **fields):
        """Append one event and return its index."""
        index = self.reader.get_size()
        assert self.log.append_events([self.make_keyed_event(event_id, **fields)]).stored_count == 1
        return index

    def add_events(self, count, **fields):
        for start in range(0, count, 1000):
            self.log.append_events([self.make_keyed_event(**fields) for _ in range(min(1000, count - start))])

    def set_policy(self, **days):
        return self.log.set_policy(
            RetentionPolicy(**{name: day_count * SECONDS_PER_DAY for name, day_count in days.items()}),
            **ADMIN_KWARGS,
        )

    def get_event_ids(self, **where):
        """Return the ids of the matching events that still have their facts."""
        return [
            event.facts.event_id for event in self.reader.iter_events(EntryFilter(**where)) if event.facts
        ]

    def verify_log(self, **options):
        return verify_store(self.directory, self.first_key, **options)

    def export_log(self, name="export"):
        write_export(self.reader, self.base_directory / name)
        return self.base_directory / name

    def assert_verifies(self):
        for verdict in (self.verify_log(), verify_path(self.export_log("checked"), self.first_key)):
            assert (verdict.status, verdict.problem, verdict.missing) == ("ok", "", 0)

    def execute_sql(self, script):
        with closing(sqlite3.connect(self.directory / "log.db")) as connection:
            connection.executescript(script)

    def contains_text(self, text):
        return directory_contains_text(self.directory, text)


def directory_contains_text(directory, text):
    # Search in a child process: closing any descriptor of a database releases this process's locks on it.
    return subprocess.run(["grep", "-rqaF", "--", text, directory], check=False).returncode == 0
