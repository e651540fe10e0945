"""Runs decoded records through the dialect, privacy and sampling stages."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256

from msgspec import Struct

from spanledger_audit.crypto.keyed_hash import make_keyed_hasher
from spanledger_audit.events import Identities
from spanledger_audit.model.encoding import EncodedEntry, EntryEncoder
from spanledger_collector.counters import RequestStats
from spanledger_collector.dialects import EmitterReader, TelemetryReader
from spanledger_collector.dialects.conventions.mlflow import decode_identifiers
from spanledger_collector.dialects.root_spans import RootKind
from spanledger_collector.limits.settings import MAX_KEY_LENGTH
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.otlp.decode import OtlpRequest, compute_fingerprint
from spanledger_collector.privacy.attribute_filter import AttributeFilter
from spanledger_collector.privacy.audit_filter import AuditEventFilter
from spanledger_collector.processing.row_builder import LABEL_KEYS, RowBuilder
from spanledger_collector.processing.service_stats import add_service_stats
from spanledger_collector.processing.trace_context_builder import TraceContextBuilder
from spanledger_collector.records import Emitter, RecordGroup, Signal, TelemetryRecord
from spanledger_collector.sampling.budget import SamplingRates, SpanCounts
from spanledger_collector.sampling.sampler import Sampler
from spanledger_collector.services import ServiceStats
from spanledger_collector.tenants import Sender, TenantProfile
from spanledger_collector.trace_context import TraceContext
from spanledger_semconv.attributes import TASK_FAMILY
from spanledger_storage.schema.rows import RequestRows

_MAX_CACHED_TENANTS = 64
_KEY_PREFIX_BYTES = 4  # the timestamp prefix of a deduplication key

KeyedEntries = tuple[bytes, list[EncodedEntry]]  # a record's deduplication key and audit entries


class PrepareJob(Struct):
    """The input of `prepare_request`."""

    request: OtlpRequest
    sender: Sender
    profile: TenantProfile
    received: int  # nanoseconds since the epoch
    sampling_rates: SamplingRates = {}


class PreparedRequest(Struct):
    """The output of `prepare_request`. It has no content, except what the vault has encrypted."""

    audit_entries: list[KeyedEntries]
    rows: RequestRows
    stats: RequestStats
    span_counts: dict[str, SpanCounts]  # by task family
    trace_contexts: dict[str, TraceContext] = {}  # by trace id


class RequestPipeline:
    """Processes one request: call `process_group` for each group, then `build_prepared_request`."""

    def __init__(self, job: PrepareJob) -> None:
        self.stats = RequestStats()
        self._job = job
        self._tenant_state = _get_tenant_state(job.profile)
        self._row_builder = RowBuilder(job.profile.tenant, job.sender.team, job.received)
        self._sampler = Sampler(job.profile.sampling, job.sampling_rates)
        self._audit_entries: list[KeyedEntries] = []
        self._trace_contexts = TraceContextBuilder(
            self._tenant_state.entry_encoder, self._tenant_state.hash_data
        )

    def process_group(self, group: RecordGroup) -> None:
        """Run each stage over all records of `group` before the next stage, for CPU cache locality."""
        received_records, records = group.records, decode_identifiers(group.records)
        row_builder, emitter, group = self._row_builder, group.emitter, RecordGroup(group.emitter, records)
        emitter_reader = self._tenant_state.reader.get_emitter_reader(emitter)
        attribute_filter = self._tenant_state.get_attribute_filter(emitter_reader)
        row_builder.begin_group(emitter, attribute_filter, len(records))

        run_ids = list(map(emitter_reader.get_run_id, records))
        observation_lists = list(map(emitter_reader.read_observations, records))
        if self._job.request.signal is Signal.TRACES:
            spans = list(map(row_builder.build_span_row, records, run_ids, strict=True))
            dedup_keys = [b""] * len(records)
            if records is not received_records:  # a key must not depend on how a record is read
                dedup_keys = [
                    self._tenant_state.compute_dedup_key(span, emitter) for span in received_records
                ]
            self._add_observations(group, attribute_filter, run_ids, dedup_keys, observation_lists)
            # Sampling is last, so that neither audit events nor totals can depend on it.
            failures = self._sampler.detect_failures(records, spans, observation_lists)
            family = attribute_filter.scrub_to_text(emitter.resource.get(TASK_FAMILY) or emitter.service)
            row_builder.add_spans(*self._sampler.sample_spans(family, spans, failures))
        else:
            dedup_keys = [self._tenant_state.compute_dedup_key(log, emitter) for log in received_records]
            record_ids = map(_derive_record_id, dedup_keys)
            logs = list(map(row_builder.add_log_row, records, run_ids, record_ids, strict=True))
            self._add_observations(group, attribute_filter, run_ids, dedup_keys, observation_lists)
            self._sampler.detect_failures(records, logs, observation_lists)
        row_builder.end_group()
        self.stats.accepted += len(records)
        service = attribute_filter.scrubbed_texts[emitter.service][:MAX_KEY_LENGTH]
        service_stats = self.stats.services.setdefault(service, ServiceStats())
        add_service_stats(service_stats, group, observation_lists, emitter_reader)

    def build_prepared_request(self) -> PreparedRequest:
        stats, reader, sampler = self.stats, self._tenant_state.reader, self._sampler
        stats.withheld = self._row_builder.withheld_counts
        stats.dialect_failures = dict(reader.failure_counts)
        reader.failure_counts.clear()
        rows = self._row_builder.build_rows(
            self._tenant_state.compute_request_digest(self._job.request), sampler.keep_decisions
        )
        sender = self._job.sender
        trace_contexts = self._trace_contexts.build_contexts(
            self._row_builder.trace_runs, Identities(sender.subject, sender.team), self._job.received
        )
        return PreparedRequest(self._audit_entries, rows, stats, sampler.span_counts, trace_contexts)

    def _add_observations(
        self,
        group: RecordGroup,
        attribute_filter: AttributeFilter,
        run_ids: Sequence[str],
        dedup_keys: Sequence[bytes],
        observation_lists: Sequence[Sequence[Observation]],
    ) -> None:
        """Encode the audit events and add the model-call rows. An empty key is computed only if needed."""
        job, tenant_state, row_builder = self._job, self._tenant_state, self._row_builder
        repaired, trace_contexts = self.stats.repaired, self._trace_contexts
        emitter_reader = tenant_state.reader.get_emitter_reader(group.emitter)
        encode_event = AuditEventFilter(
            job.profile.secrets,
            job.profile.privacy,
            tenant_state.entry_encoder,
            attribute_filter,
            group.emitter,
            job.sender.subject,
            job.sender.team,
            job.received,
        ).encode_event
        for record, run_id, dedup_key, observations in zip(
            group.records, run_ids, dedup_keys, observation_lists, strict=True
        ):
            entries: list[EncodedEntry] = []
            is_named = False
            for observation in observations:
                if isinstance(observation, ObservedEvent):
                    dedup_key = dedup_key or tenant_state.compute_dedup_key(record, group.emitter)
                    is_named = is_named or bool(observation.facts.run_id or observation.facts.session_id)
                    entries.append(
                        encode_event(observation, record, f"{_derive_record_id(dedup_key)}.{len(entries)}")
                    )
                else:
                    record_id = record.span_id if record.kind == "span" else _derive_record_id(dedup_key)
                    row_builder.add_model_call_row(observation, record, record_id)
            if entries:
                self._audit_entries.append((dedup_key, entries))
            elif not record.attributes.keys().isdisjoint(LABEL_KEYS):
                row_builder.add_trace_labels(record, run_id)
            if observations:
                trace_contexts.add_activity(record, dedup_key if entries else b"", is_named)
            if not record.parent_span_id and (kind := emitter_reader.classify_root(record, observations)):
                if kind is RootKind.AGENT:
                    trace_contexts.add_agent_root(record)
                else:
                    root_key = tenant_state.compute_dedup_key(record, group.emitter, b"root")
                    root_end = emitter_reader.build_root_end(record)
                    entry = encode_event(root_end, record, f"{_derive_record_id(root_key)}.0")
                    trace_contexts.add_plain_root(record, root_key, entry)
            for repair in record.repairs:
                repaired[repair] = repaired.get(repair, 0) + 1


class _TenantState:
    """A tenant's readers, filters and hashers, which are cached across requests."""

    def __init__(self, profile: TenantProfile) -> None:
        self.reader = TelemetryReader(profile.dialects)
        self.entry_encoder = EntryEncoder(profile.secrets)
        self._profile = profile
        self.hash_data = make_keyed_hasher(profile.secrets.dedup_key)
        self._attribute_filters: dict[str, AttributeFilter] = {}

    def get_attribute_filter(self, emitter_reader: EmitterReader) -> AttributeFilter:
        if emitter_reader.dialect_name not in self._attribute_filters:
            profile = self._profile
            self._attribute_filters[emitter_reader.dialect_name] = AttributeFilter(
                profile.secrets, profile.privacy, emitter_reader.safe_keys
            )
        return self._attribute_filters[emitter_reader.dialect_name]

    def compute_dedup_key(self, record: TelemetryRecord, emitter: Emitter, prefix: bytes = b"") -> bytes:
        """`prefix` gives a record a second key, for an event that is appended separately from its others."""
        # The time comes first so that new keys are adjacent in the log's index.
        seconds = record.time // 1_000_000_000 & 0xFFFFFFFF
        return seconds.to_bytes(_KEY_PREFIX_BYTES) + self.hash_data(
            prefix + emitter.fingerprint + compute_fingerprint(record)
        )

    def compute_request_digest(self, request: OtlpRequest) -> bytes:
        prefix = f"{request.signal}/{self._profile.tenant}".encode()
        return self.hash_data(prefix + sha256(request.payload).digest())  # SHA-256 is faster on long input


def _derive_record_id(dedup_key: bytes) -> str:
    return dedup_key[_KEY_PREFIX_BYTES:].hex()


_get_tenant_state = lru_cache(_MAX_CACHED_TENANTS)(_TenantState)
