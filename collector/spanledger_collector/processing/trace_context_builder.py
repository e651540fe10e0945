"""Collects the `TraceContext` of each trace in one request."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from spanledger_audit.events import Identities
from spanledger_audit.model.encoding import EncodedEntry, EntryEncoder
from spanledger_audit.model.leaves import DEDUP_KEY_BYTES
from spanledger_audit.run_membership import build_run_link
from spanledger_collector.records import TelemetryRecord
from spanledger_collector.trace_context import (
    HAS_ACTIVITY,
    HAS_EVENT,
    HAS_NAMED_EVENT,
    CandidateEvent,
    Condition,
    TraceContext,
)


class TraceContextBuilder:
    """`hash_data` is the tenant's keyed hash for deduplication keys."""

    def __init__(self, encoder: EntryEncoder, hash_data: Callable[[bytes], bytes]) -> None:
        self._encoder, self._hash_data = encoder, hash_data
        self._contexts: defaultdict[str, TraceContext] = defaultdict(TraceContext)
        self._agent_root_traces: set[str] = set()

    def add_activity(self, record: TelemetryRecord, event_key: bytes = b"", is_named: bool = False) -> None:
        """Note agent activity. `event_key` is set for an audit event, and `is_named` if that names a run."""
        if record.trace_id:
            context = self._contexts[record.trace_id]
            if event_key:
                context.event_key = event_key
                context.flags |= HAS_ACTIVITY | HAS_EVENT | (HAS_NAMED_EVENT if is_named else 0)
            else:
                context.flags |= HAS_ACTIVITY
            if record.time > context.activity_time:
                context.activity_time = record.time

    def add_agent_root(self, record: TelemetryRecord) -> None:
        """Note a root span that follows an agent convention, but is not an audit event."""
        self.add_activity(record)
        self._agent_root_traces.add(record.trace_id)

    def add_plain_root(self, record: TelemetryRecord, dedup_key: bytes, entry: EncodedEntry) -> None:
        candidate = CandidateEvent(Condition.PLAIN_ROOT, dedup_key, entry)
        self._contexts[record.trace_id].candidates.append(candidate)

    def build_contexts(
        self, trace_runs: Mapping[tuple[str, str], bool], identities: Identities, received: int
    ) -> dict[str, TraceContext]:
        """Return the contexts by trace id, with a link for each pair of `trace_runs` that may need one.

        `trace_runs` has whether the id is a declared run id, by trace id and scrubbed run or session id.
        """
        for (trace_id, run_id), is_declared in trace_runs.items():
            context, has_agent_root = self._contexts[trace_id], trace_id in self._agent_root_traces
            if not context.flags & HAS_NAMED_EVENT:
                # All records with this pair of ids give one link, so its key has no timestamp.
                digest = self._hash_data(f"link/{trace_id}/{is_declared}/{run_id}".encode())
                facts = build_run_link(trace_id, (run_id, is_declared), digest.hex(), received)
                context.candidates.append(
                    CandidateEvent(
                        Condition.ROOT_LINK if has_agent_root else Condition.INNER_LINK,
                        digest.rjust(DEDUP_KEY_BYTES, b"\0"),
                        self._encoder.encode_event(facts, identities),
                    )
                )
        return dict(self._contexts)
