"""Builds the ClickHouse rows of one request, passing every value through the privacy filter."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Encoder

from spanledger_collector.dialects.run_ids import declares_run_id
from spanledger_collector.limits.settings import MAX_ROW_BYTES, MIB
from spanledger_collector.observations import ModelCall
from spanledger_collector.privacy.attribute_filter import AttributeFilter, FilterPlan
from spanledger_collector.records import Attributes, Emitter, SpanKind, StatusCode, TelemetryRecord
from spanledger_common.errors import TooLargeError
from spanledger_semconv import attributes as semconv
from spanledger_storage.schema.rows import (
    EMPTY_BLOCK,
    BufferedTraceRow,
    KeepDecisionRow,
    LogRow,
    ModelCallRow,
    RequestRows,
    RowBlock,
    SpanRow,
    TextMap,
    TraceLabelRow,
    TraceRunRow,
)

_SPAN_KINDS = tuple(kind.name.capitalize() for kind in SpanKind)
_STATUS_CODES = tuple(code.name.capitalize() for code in StatusCode)
_ENCODER = Encoder()
LABEL_KEYS = (semconv.TASK_ID, semconv.TASK_FAMILY, semconv.TASK_RISK, semconv.HARNESS_VERSION)


def _encode_block(rows: Sequence[Struct]) -> RowBlock:
    return RowBlock(_ENCODER.encode_lines(rows), len(rows)) if rows else EMPTY_BLOCK


class _TableBuffer:
    """Encodes one table's rows a group at a time, so that they are never all in memory as objects."""

    def __init__(self) -> None:
        self.pending: list[Struct] = []
        self._encoded: list[bytes] = []
        self._row_count = 0

    def encode_pending(self) -> int:
        """Encode and clear `pending`, and return the encoded size in bytes."""
        lines = _ENCODER.encode_lines(self.pending)
        self._encoded.append(lines)
        self._row_count += len(self.pending)
        self.pending.clear()
        return len(lines)

    def build_block(self) -> RowBlock:
        return RowBlock(b"".join(self._encoded), self._row_count) if self._row_count else EMPTY_BLOCK


class RowBuilder:
    """Add each group's records between `begin_group` and `end_group`, then call `build_rows`."""

    def __init__(self, tenant: str, team: str, received: int) -> None:
        self._tenant, self._team, self._received = tenant, team, received
        self._spans, self._logs, self._model_calls = _TableBuffer(), _TableBuffer(), _TableBuffer()
        self._buffered_spans = _TableBuffer()
        self._buffered_traces: Counter[tuple[str, str]] = Counter()
        self._trace_runs: dict[tuple[str, str], bool] = {}  # whether the run id was declared explicitly
        self._trace_labels: set[tuple[str, ...]] = set()
        self._plans_used: list[FilterPlan] = []
        self._encoded_bytes = 0
        self.withheld_counts: dict[str, int] = {}  # by attribute key

    @property
    def trace_runs(self) -> dict[tuple[str, str], bool]:
        """Whether the id is a declared run id, by trace id and scrubbed run or session id."""
        return self._trace_runs

    def begin_group(self, emitter: Emitter, attribute_filter: AttributeFilter, record_count: int) -> None:
        """Raises TooLargeError if `record_count` copies of the resource would exceed MAX_ROW_BYTES."""
        self._emitter, self._filter = emitter, attribute_filter
        self._resource_declares_run = declares_run_id(emitter.resource)
        self._resource = Raw(_ENCODER.encode(self._filter_attributes(emitter.resource)))
        self._scope_attributes = Raw(_ENCODER.encode(self._filter_attributes(emitter.scope_attributes)))
        self._service = attribute_filter.scrubbed_texts[emitter.service]
        self._scope, self._scope_version = (
            attribute_filter.scrubbed_texts[emitter.scope],
            attribute_filter.scrubbed_texts[emitter.scope_version],
        )
        self._service_version = attribute_filter.scrub_to_text(emitter.resource.get("service.version"))
        if (
            self._encoded_bytes + record_count * (len(self._resource) + len(self._scope_attributes))
            > MAX_ROW_BYTES
        ):
            raise TooLargeError(f"the request's rows exceed {MAX_ROW_BYTES // MIB} MiB; send smaller batches")

    def build_span_row(self, span: TelemetryRecord, run_id: str) -> SpanRow:
        """Return the row for `span` without adding it. After sampling, pass it to `add_spans`."""
        scrubbed, plan = self._filter.scrubbed_texts, self._filter.plans[tuple(span.attributes)]
        self._plans_used.append(plan)
        row = SpanRow(
            self._tenant,
            self._received,
            span.trace_id,
            run_id and self._link_run(span, run_id),
            span.time or self._received,
            span.span_id,
            span.parent_span_id,
            span.trace_state and scrubbed[span.trace_state],
            plan.span_names[scrubbed[span.name]],
            _SPAN_KINDS[span.span_kind],
            self._service,
            self._resource,
            self._scope,
            self._scope_version,
            self._filter.filter_attributes(span.attributes, plan),
            span.duration,
            _STATUS_CODES[span.status],
            span.status_message
            and self._filter_content(span.status_message, self._filter.status_message_plan),
        )
        if events := span.events:
            row.events_timestamp = tuple(event.time or self._received for event in events)
            row.events_name = tuple(self._filter.event_names[scrubbed[event.name]] for event in events)
            row.events_attributes = tuple(self._filter_attributes(event.attributes) for event in events)
        if links := span.links:
            row.links_trace_id = tuple(link.trace_id for link in links)
            row.links_span_id = tuple(link.span_id for link in links)
            row.links_trace_state = tuple(scrubbed[link.trace_state] for link in links)
            row.links_attributes = tuple(self._filter_attributes(link.attributes) for link in links)
        if span.repairs:
            row.span_attributes[semconv.RECORD_REPAIRS] = "; ".join(span.repairs)
        return row

    def add_spans(self, kept: list[SpanRow], buffered: list[SpanRow]) -> None:
        """Add the `kept` rows for export, and the `buffered` rows for the tail-sampling buffer."""
        self._spans.pending += kept
        self._buffered_spans.pending += buffered
        self._buffered_traces.update([(row.trace_id, row.run) for row in buffered])

    def add_log_row(self, log: TelemetryRecord, run_id: str, record_id: str) -> LogRow:
        scrubbed = self._filter.scrubbed_texts
        row = LogRow(
            self._tenant,
            self._received,
            log.trace_id,
            run_id and self._link_run(log, run_id),
            log.time or self._received,
            record_id,
            log.span_id,
            log.trace_flags,
            scrubbed[log.severity_text],
            log.severity,
            self._service,
            "" if log.body is None else self._filter_content(log.body, self._filter.log_body_plan),
            scrubbed[self._emitter.resource_schema_url],
            self._resource,
            scrubbed[self._emitter.scope_schema_url],
            self._scope,
            self._scope_version,
            self._scope_attributes,
            self._filter_attributes(log.attributes),
            self._filter.event_names[scrubbed[log.name]],
        )
        if log.repairs:
            row.log_attributes[semconv.RECORD_REPAIRS] = "; ".join(log.repairs)
        self._logs.pending.append(row)
        return row

    def add_model_call_row(self, call: ModelCall, record: TelemetryRecord, record_id: str) -> None:
        attribute_filter, scrubbed = self._filter, self._filter.scrubbed_texts
        harness_version = record.attributes.get(semconv.HARNESS_VERSION) or self._emitter.resource.get(
            semconv.HARNESS_VERSION
        )
        self._model_calls.pending.append(
            ModelCallRow(
                self._tenant,
                self._received,
                record.trace_id,
                scrubbed[call.run],
                record.time or self._received,
                record_id,
                record.parent_span_id,
                self._service,
                self._service_version,
                attribute_filter.scrub_to_text(harness_version) if harness_version else "",
                self._team,
                attribute_filter.pseudonyms[call.actor],
                scrubbed[call.agent],
                scrubbed[call.provider],
                scrubbed[call.model],
                scrubbed[call.operation],
                call.input_tokens,
                call.output_tokens,
                call.cache_read_tokens,
                call.cache_write_tokens,
                call.reasoning_tokens,
                call.cost_usd,
                call.duration,
                call.failed,
                call.error_type and attribute_filter.error_types[scrubbed[call.error_type]],
            )
        )

    def add_trace_labels(self, record: TelemetryRecord, run_id: str) -> None:
        """Keep the labels of a `record` that has one of LABEL_KEYS and yields no audit event."""
        if record.trace_id or run_id:
            attribute_filter, attributes = self._filter, record.attributes
            labels = (
                attribute_filter.scrub_to_text(attributes[key]) if key in attributes else ""
                for key in LABEL_KEYS
            )
            self._trace_labels.add((record.trace_id, attribute_filter.scrubbed_texts[run_id], *labels))

    def end_group(self) -> None:
        for table in (self._spans, self._buffered_spans, self._logs, self._model_calls):
            if table.pending:
                self._encoded_bytes += table.encode_pending()
        for plan, use_count in Counter(self._plans_used).items():
            for key in plan.withheld_keys.values():
                self.withheld_counts[key] = self.withheld_counts.get(key, 0) + use_count
        self._plans_used.clear()

    def build_rows(self, request_digest: bytes, keep_decisions: Iterable[tuple[str, str]]) -> RequestRows:
        prefix = self._tenant, self._received
        return RequestRows(
            self._tenant,
            request_digest,
            self._spans.build_block(),
            self._logs.build_block(),
            self._model_calls.build_block(),
            _encode_block(
                [TraceRunRow(*prefix, *ids, declared) for ids, declared in self._trace_runs.items()]
            ),
            _encode_block([TraceLabelRow(*prefix, *labels) for labels in self._trace_labels]),
            self._buffered_spans.build_block(),
            _encode_block(
                [
                    BufferedTraceRow(*prefix, *ids, span_count)
                    for ids, span_count in self._buffered_traces.items()
                ]
            ),
            _encode_block([KeepDecisionRow(*prefix, *ids) for ids in keep_decisions if any(ids)]),
        )

    def _link_run(self, record: TelemetryRecord, run_id: str) -> str:
        """Link the trace of `record` to `run_id`, and return the scrubbed id."""
        run_id = self._filter.scrubbed_texts[run_id]
        if record.trace_id:
            if self._resource_declares_run or declares_run_id(record.attributes):
                self._trace_runs[record.trace_id, run_id] = True
            else:
                self._trace_runs.setdefault((record.trace_id, run_id), False)
        return run_id

    def _filter_attributes(self, attributes: Attributes) -> TextMap:
        plan = self._filter.plans[tuple(attributes)]
        self._plans_used.append(plan)
        return self._filter.filter_attributes(attributes, plan)

    def _filter_content(self, value: Any, plan: FilterPlan) -> str:
        """Return `value` scrubbed if `plan` allows it, and otherwise an empty string."""
        self._plans_used.append(plan)
        return self._filter.scrub_to_text(value) if plan.kept_keys else ""
