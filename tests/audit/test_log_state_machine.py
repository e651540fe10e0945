"""Compares the log with a simple in-memory model, over random sequences of operations."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import override

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from spanledger_audit.store import schema
from tests.support.ledger import ADMIN_KWARGS, AuditLogFixture

AUDIT_DAYS, EXTENDED_DAYS = 2, 5
runs, people = st.sampled_from("abc"), st.sampled_from(["ann", "bob"])


@dataclass
class Event:
    keyed_event: tuple
    run: str
    person: str
    day: int
    denied: bool
    facts: bool = True
    identities: bool = True
    run_vault: bool = True  # false once the erasure of a person has reached its run


class LogMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = AuditLogFixture(Path(tempfile.mkdtemp()))
        self.ledger.set_policy(audit=AUDIT_DAYS, extended=EXTENDED_DAYS)
        self.day, self.events, self.holds = 0, [], {}
        self.erased_runs, self.erased_people = set(), {}
        self.saved_checkpoint = self.ledger.reader.get_checkpoint().encode()

    def is_held(self, run):
        return run in self.holds.values() or None in self.holds.values()

    @rule(
        batch=st.lists(st.tuples(runs, people, st.sampled_from([False, False, True])), min_size=1, max_size=4)
    )
    def append_events(self, batch):
        keyed_events = []
        for run, person, denied in batch:
            # A run's first event links its trace to it. Later events have only the trace id.
            run_id = "" if any(event.run == run for event in self.events) else run
            fields = {"run_id": run_id, "trace_id": f"trace-{run}", "decision": "deny" * denied}
            keyed_events.append(self.ledger.make_keyed_event(actor=person, content=b"prompt", **fields))
            event = Event(keyed_events[-1], run, person, self.day, denied)
            if not self.is_held(run):
                event.facts = run not in self.erased_runs
                event.identities = event.facts and self.erased_people.get(person) != self.day
            self.events.append(event)
        assert self.ledger.log.append_events(keyed_events).stored_count == len(batch)

    @precondition(lambda self: self.events)
    @rule(data=st.data())
    def resend_event(self, data):
        assert (
            self.ledger.log.append_events([data.draw(st.sampled_from(self.events)).keyed_event]).stored_count
            == 0
        )

    @rule(run=st.one_of(runs, runs, st.none()))
    def add_hold(self, run):
        self.holds[self.ledger.log.add_hold(run=run, **ADMIN_KWARGS)] = run

    @precondition(lambda self: self.holds)
    @rule(data=st.data())
    def release_hold(self, data):
        hold = data.draw(st.sampled_from(sorted(self.holds)))
        self.ledger.log.release_hold(hold, **ADMIN_KWARGS)
        del self.holds[hold]

    @rule(days=st.integers(0, 3))
    def wait_and_retire(self, days):
        self.day += days
        self.ledger.advance_clock(days)
        expired_count = 0
        for event in self.events:
            denied = any(other.denied and other.run == event.run for other in self.events)
            if self.day - event.day >= (EXTENDED_DAYS if denied else AUDIT_DAYS) and not self.is_held(
                event.run
            ):
                expired_count += event.facts
                event.facts = event.identities = False
        assert (
            self.ledger.log.retire_entries(**ADMIN_KWARGS, dry_run=True).records
            == self.ledger.log.retire_entries(**ADMIN_KWARGS).records
            == expired_count
        )

    @rule(run=runs)
    def erase_run(self, run):
        self.ledger.log.erase_run(run, **ADMIN_KWARGS)
        if not self.is_held(run):
            self.erased_runs.add(run)
            for event in self.events:
                if event.run == run:
                    event.facts = event.identities = False

    @rule(person=people)
    def erase_person(self, person):
        self.ledger.log.erase_person(person, **ADMIN_KWARGS)
        named_events = [event for event in self.events if event.person == person and event.identities]
        unheld_events = [event for event in named_events if not self.is_held(event.run)]
        if unheld_events or not named_events:
            self.erased_people[person] = self.day
        for event in self.events:
            event.run_vault &= all(event.run != own_event.run for own_event in unheld_events)
        for event in unheld_events:
            event.identities = False

    @rule()
    def rotate_key(self):
        self.ledger.log.rotate_key(**ADMIN_KWARGS)

    @rule()
    def reopen_log(self):
        self.ledger.reopen_log()

    @invariant()
    def check_log_matches_model(self):
        stored_events = list(self.ledger.reader.iter_events())
        vault_indexes = self.ledger.reader.find_in_vault(event.index for event in stored_events)
        assert [
            (bool(event.facts), bool(event.identities), event.index in vault_indexes)
            for event in stored_events
        ] == [(event.facts, event.identities, event.identities and event.run_vault) for event in self.events]
        assert self.ledger.verify_log(checkpoint=self.saved_checkpoint).problem == ""
        self.saved_checkpoint = self.ledger.reader.get_checkpoint().encode()

    @override
    def teardown(self):
        try:
            self.ledger.assert_verifies()
        finally:
            self.ledger.log.close()
            shutil.rmtree(self.ledger.base_directory)


@pytest.fixture(autouse=True)
def small_index_blocks(monkeypatch):
    """Make a few steps reach the index tables as well as the unindexed tail."""
    monkeypatch.setattr(schema, "INDEX_BLOCK_ENTRIES", 8)


TestLog = LogMachine.TestCase
TestLog.settings = settings(
    max_examples=25, stateful_step_count=30, derandomize=True, deadline=None, phases=[Phase.generate]
)
