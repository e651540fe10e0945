"""Decides which records are failures, and which failures keep every span of their run."""

from collections.abc import Collection, Sequence

from spanledger_audit.model.encoding import is_key_event
from spanledger_audit.run_outcomes import FAILED_OUTCOMES
from spanledger_collector.dialects.builder import get_exception_type
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import StatusCode, TelemetryRecord
from spanledger_semconv.attributes import RUN_OUTCOME, RUN_TAKEOVER

_ERROR = int(StatusCode.ERROR)
_ERROR_SEVERITY = 17  # OpenTelemetry's SEVERITY_NUMBER_ERROR


def find_failure_indexes(
    records: Sequence[TelemetryRecord], observations: Sequence[Sequence[Observation]]
) -> list[int]:
    """Return the indexes of the `records` that report an error, a key event or an unsuccessful run.

    `observations` has those of each record. Their events must already have been encoded.
    """
    indexes = []
    for index, record in enumerate(records):
        attributes = record.attributes
        if (
            record.status == _ERROR
            or record.severity >= _ERROR_SEVERITY
            or (
                (RUN_TAKEOVER in attributes or RUN_OUTCOME in attributes)
                and _reports_unsuccessful_run(record)
            )
        ):
            indexes.append(index)
            continue
        for observation in observations[index]:
            if (
                (observation.facts.status == "error" or is_key_event(observation.facts))
                if isinstance(observation, ObservedEvent)
                else observation.failed
            ):
                indexes.append(index)
                break
    return indexes


def should_keep_run(
    record: TelemetryRecord, observations: Sequence[Observation], known_errors: Collection[str]
) -> bool:
    """Return whether the failure in `record` keeps its whole run.

    Every failure does, except one of `known_errors` or a command's exit code below the root span of a trace.
    """
    events = [observation for observation in observations if isinstance(observation, ObservedEvent)]
    if any(is_key_event(event.facts) for event in events) or _reports_unsuccessful_run(record):
        return True
    if record.kind == "span" and record.status == _ERROR and not record.parent_span_id:
        return True
    if any(event.facts.type == "verification" and event.facts.basis == "declared" for event in events):
        return True  # a run that then claims success is a false completion
    if any(event.facts.exit_code for event in events):
        return False
    error_types = [
        (observation.facts if isinstance(observation, ObservedEvent) else observation).error_type
        for observation in observations
    ]
    error_types += record.attributes.get("error.type", ""), get_exception_type(record)
    return not any(error_type in known_errors for error_type in error_types if error_type)


def _reports_unsuccessful_run(record: TelemetryRecord) -> bool:
    attributes = record.attributes
    return attributes.get(RUN_TAKEOVER) in (True, "true") or attributes.get(RUN_OUTCOME) in FAILED_OUTCOMES
