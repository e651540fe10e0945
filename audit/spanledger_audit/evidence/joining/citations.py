"""Finds the decisions that a run cites but does not contain, such as those of an approval service.

A retained decision is found by its decision id, and a retired one by the tag of that id. This module returns
every candidate; `decisions._find_external_decisions` determines whether they apply to the run.
"""

from collections.abc import Callable, Iterable
from functools import cache

from spanledger_audit.events import RecordedEvent, is_citable
from spanledger_audit.evidence.joining.decisions import CitedDecisions, DecisionLookup
from spanledger_audit.evidence.joining.duplicates import deduplicate_events
from spanledger_audit.evidence.model import RunEvent

type DecisionFinder = Callable[[str, bytes], CitedDecisions]  # called with a decision id and its tag
type CitableDecisions = dict[str | bytes, list[RecordedEvent]]  # by decision id or, if retired, by its tag


def index_citable_decisions(records: Iterable[RecordedEvent]) -> CitableDecisions:
    """Index the decisions among `records` that another run may cite: declared ones with a decision id."""
    decisions: CitableDecisions = {}
    for record in records:
        if (facts := record.facts) is None:
            if record.decision_tag:
                decisions.setdefault(record.decision_tag, []).append(record)
        elif is_citable(facts):
            decisions.setdefault(facts.decision_id, []).append(record)
    return decisions


def collect_cited_decisions(records: Iterable[RecordedEvent]) -> CitedDecisions:
    """Deduplicate `records`, which are all the citable decisions with one id, and detect retired ones."""
    retained_events, retired_run_tags = [], set()
    for record in records:
        if record.facts:
            retained_events.append(
                RunEvent(record.facts, record.identities, record.origin, record.index, record.received)
            )
        else:
            retired_run_tags.add(record.run_tag)
    has_retired = bool(retired_run_tags) and len(retired_run_tags - {b""}) <= 1
    return CitedDecisions(deduplicate_events(retained_events).events, has_retired)


def make_decision_finder(decisions: CitableDecisions) -> DecisionFinder:
    """Return a caching finder over the in-memory index `decisions`."""
    return cache(
        lambda decision_id, tag: collect_cited_decisions(
            (*decisions.get(decision_id, ()), *decisions.get(tag, ()))
        )
    )


def make_decision_lookup(records: list[RecordedEvent], find_decisions: DecisionFinder) -> DecisionLookup:
    """Adapt `find_decisions` to take only a decision id.

    The tag comes from the `records` that have that id, because an export has no secret to compute it with.
    """
    tags_by_id: dict[str, bytes] | None = None  # built on first use; most partitions need no lookup

    def look_up_decisions(decision_id: str) -> CitedDecisions:
        nonlocal tags_by_id
        if tags_by_id is None:
            tags_by_id = {
                record.facts.decision_id: record.decision_tag
                for record in records
                if record.facts and record.decision_tag
            }
        return find_decisions(decision_id, tags_by_id.get(decision_id, b""))

    return look_up_decisions
