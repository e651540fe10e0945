"""Selects the log entries that a proof includes."""

from spanledger_audit.evidence.joining.runs import join_with_decisions
from spanledger_audit.export.proofs import prove_entries
from spanledger_audit.store.reader import EntryFilter, LogReader


def build_proof(reader: LogReader, where: EntryFilter) -> bytes:
    """Return a proof of the events that match `where`.

    If `where` names a run, the proof also includes the external decisions that are attached to the run's
    effects and commits. It contains no part of any other entry.
    """
    events = list(reader.iter_events(where))
    indexes = [event.index for event in events]
    if where.run:
        for run in join_with_decisions(events, reader.find_decisions):
            indexes += (
                decision.index for effect in (*run.effects, *run.commits) for decision in effect.decisions
            )
    return prove_entries(reader, indexes)
