"""Loads what a join needs: the runs' records in every log, and the decisions that they cite."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence, Set

from spanledger_analysis.summaries.model_calls import ModelCallReader
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.events import RecordedEvent, is_citable
from spanledger_audit.evidence import Run
from spanledger_audit.evidence.joining.runs import join_with_decisions
from spanledger_audit.model.entries import EntryStore
from spanledger_audit.model.leaves import RUN_TAG_SLICE
from spanledger_audit.run_membership import RunName, get_named_run_id
from spanledger_audit.store.reader import EntryDecoder, NonEventEntry, OriginAndIndex
from spanledger_storage import ClickHouse
from spanledger_storage.mutations import encode_sql_literal
from spanledger_storage.schema.summary_rows import DecisionLinkRow
from spanledger_storage.schema.tables import DECISION_LINKS_TABLE
from spanledger_storage.write.summaries import insert_rows

MAX_LINKS_PER_DECISION = 1000  # per decision id; an id that is used more often identifies no single decision


def get_correlation_ids(entry: RecordedEvent | NonEventEntry) -> tuple[str, str]:
    """Return the trace id and the run or session id of `entry`. Like their tags, they share a namespace."""
    if isinstance(entry, RecordedEvent):
        facts = entry.facts
        return (facts.trace_id, get_named_run_id(facts)) if facts else ("", "")
    run = entry.body.get("run") if entry.category == "record" and isinstance(entry.body, dict) else None
    return "", run if isinstance(run, str) else ""


def is_indexed_decision(event: RecordedEvent) -> bool:
    """Return whether `event` is a decision that DecisionLinkIndex indexes."""
    return event.facts is not None and is_citable(event.facts)


class LogSnapshot:
    """One of the tenant's logs, at its size when the batch began."""

    def __init__(self, entries: EntryStore) -> None:
        self.entries, self.decoder = entries, EntryDecoder(entries)

    def read_entries(self, indexes: Iterable[int]) -> Iterator[RecordedEvent | NonEventEntry]:
        sorted_indexes = sorted(index for index in indexes if index < self.entries.size)
        return map(self.decoder.decode_row, self.entries.iter_rows_at(sorted_indexes))

    def read_tagged_entries(
        self, tags: Set[bytes], exclude: Iterable[OriginAndIndex]
    ) -> Iterator[tuple[RecordedEvent | NonEventEntry, bytes]]:
        """Yield each entry that has one of `tags` and is not in `exclude`, with its leaf."""
        leaves = dict(self.entries.find_leaves_by_tag(tags))
        unread_indexes = leaves.keys() - self.decoder.select_own_indexes(exclude)
        return ((entry, leaves[entry.index]) for entry in self.read_entries(unread_indexes))


class RunLoader:
    """Accumulates the entries that are transitively connected to some ids by a shared trace or run."""

    def __init__(
        self, logs: Sequence[LogSnapshot], secrets: TenantSecrets, call_reader: ModelCallReader
    ) -> None:
        self._logs, self._secrets, self._call_reader = logs, secrets, call_reader
        self.correlation_ids: set[str] = set()
        self.events: dict[OriginAndIndex, RecordedEvent] = {}
        # Entries about a run, such as failure labels: by the run's tag, then by received time and index.
        self._annotations: defaultdict[bytes, dict[tuple[int, int], NonEventEntry]] = defaultdict(dict)
        self.run_names: defaultdict[str, set[RunName]] = defaultdict(set)  # by trace id

    def load_runs(self, correlation_ids: Iterable[str], events: Iterable[RecordedEvent]) -> None:
        """Load the runs of `correlation_ids`, which must include the ids of the already decoded `events`."""
        self.events |= {(event.origin, event.index): event for event in events}
        pending_ids = set(correlation_ids)
        while pending_ids := pending_ids - self.correlation_ids - {""}:
            self.correlation_ids |= pending_ids
            tags = set(map(self._secrets.compute_tag, pending_ids))
            connected_ids = set[str]().union(*(self._load_tagged_entries(log, tags) for log in self._logs))
            for trace_id, run_id, is_declared in self._call_reader.query_trace_runs(pending_ids):
                self.run_names[trace_id].add((run_id, is_declared))
                connected_ids |= {trace_id, run_id}
            pending_ids = connected_ids

    def get_annotations(self, run_id: str) -> list[NonEventEntry]:
        """Return the entries about `run_id` that are not events, oldest first."""
        if not self._annotations:
            return []
        annotations = self._annotations.get(self._secrets.compute_tag(run_id), {})
        return [annotations[key] for key in sorted(annotations)]

    def _load_tagged_entries(self, log: LogSnapshot, tags: Set[bytes]) -> set[str]:
        """Load the entries of `log` that have one of `tags`, and return the ids that its events name."""
        connected_ids: set[str] = set()
        for entry, leaf in log.read_tagged_entries(tags, self.events):
            if isinstance(entry, RecordedEvent):
                self.events[entry.origin, entry.index] = entry
                connected_ids.update(get_correlation_ids(entry))
            else:
                self._annotations[leaf[RUN_TAG_SLICE]][entry.received, entry.index] = entry
        return connected_ids


class DecisionLinkIndex:
    """Links runs to the decisions that they cite in other runs, whichever is summarized first.

    The log's own index cannot find the runs that cite a decision, nor bound the work for a much-reused id.
    """

    def __init__(self, clickhouse: ClickHouse, tenant: str, secrets: TenantSecrets) -> None:
        self._clickhouse, self._tenant, self._secrets = clickhouse, tenant, secrets

    def index_decisions(
        self, logs: Sequence[LogSnapshot], events: Iterable[RecordedEvent]
    ) -> list[RecordedEvent]:
        """Index the decisions among `events`, and return the earlier events that cite them."""
        decision_ids = self._insert_links(filter(is_indexed_decision, events), is_citation=False)
        return self._find_linked_events(logs, decision_ids, is_citation=True)

    def join_runs(self, logs: Sequence[LogSnapshot], events: Collection[RecordedEvent]) -> list[Run]:
        """Join `events`, and index their citations of outside decisions in case those arrive later."""

        def find_decisions(cited_ids: set[str]) -> list[RecordedEvent]:
            self._insert_links(
                (event for event in events if event.facts and event.facts.decision_id in cited_ids),
                is_citation=True,
            )
            return self._find_linked_events(logs, cited_ids, is_citation=False)

        return join_with_decisions(events, find_decisions)

    def _insert_links(self, events: Iterable[RecordedEvent], *, is_citation: bool) -> set[str]:
        rows, decision_ids = [], set()
        for event in events:
            if facts := event.facts:
                decision_ids.add(facts.decision_id)
                owner_columns = (self._tenant, event.received, facts.trace_id, get_named_run_id(facts))
                rows.append(
                    DecisionLinkRow(
                        *owner_columns,
                        event.origin,
                        self._compute_key(facts.decision_id),
                        is_citation,
                        event.index,
                    )
                )
        insert_rows(self._clickhouse, DECISION_LINKS_TABLE, rows)
        return decision_ids

    def _find_linked_events(
        self, logs: Sequence[LogSnapshot], decision_ids: Collection[str], *, is_citation: bool
    ) -> list[RecordedEvent]:
        if not decision_ids:
            return []
        rows = self._clickhouse.execute_statement(
            f"SELECT DISTINCT Origin, Key, Position FROM {DECISION_LINKS_TABLE.name} "
            f"WHERE Tenant = {encode_sql_literal(self._tenant)} AND Wanted = {is_citation} "
            f"AND Key IN {[self._compute_key(decision_id) for decision_id in decision_ids]} "
            f"ORDER BY Position DESC LIMIT {MAX_LINKS_PER_DECISION} BY Origin, Key"
        )
        entries = (
            entry
            for log in logs
            for entry in log.read_entries(
                {row["Position"] for row in rows if row["Origin"] in log.decoder.origins}
            )
        )
        return [entry for entry in entries if isinstance(entry, RecordedEvent)]

    def _compute_key(self, decision_id: str) -> int:
        return int.from_bytes(self._secrets.compute_tag(decision_id)[:8])
