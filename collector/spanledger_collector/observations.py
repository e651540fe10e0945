"""The audit events and model calls that a dialect extracts from a record, before privacy filtering."""

from typing import Any

from msgspec import Struct

from spanledger_audit.events import Facts
from spanledger_collector.records import TelemetryRecord


class ObservedEvent(Struct, gc=False):
    """An event for the audit log."""

    facts: Facts
    actor: str = ""
    approver: str = ""
    # Content as the emitter sent it, often JSON text. The harness reads it; the collector never stores it.
    arguments: Any = None
    result: Any = None
    origin: TelemetryRecord | None = None  # the span event it was read from, if not the record itself


class ModelCall(Struct, gc=False):
    """One request to a model. Input tokens include those read from and written to a cache."""

    model: str = ""
    provider: str = ""
    operation: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None  # only where the emitter reported one
    duration: int = 0  # nanoseconds
    failed: bool = False
    error_type: str = ""
    agent: str = ""
    actor: str = ""
    run: str = ""  # the run or session id on the record itself


Observation = ObservedEvent | ModelCall
