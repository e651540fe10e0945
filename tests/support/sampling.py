"""Seeded traces for the sampling tests, and `prepare_request` at a fixed sampling rate."""

import json
import random
import time

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_collector.dialects import DialectSettings
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.privacy import PrivacySettings
from spanledger_collector.processing.pipeline import PrepareJob
from spanledger_collector.processing.request import prepare_request
from spanledger_collector.records import Encoding, Signal
from spanledger_collector.sampling import SamplingSettings
from spanledger_collector.sampling.budget import OVERFLOW_FAMILY
from spanledger_collector.tenants import Sender, TenantProfile
from spanledger_storage.schema.rows import SpanRow
from tests.support.otlp import make_span

ERROR_STATUS = {"code": 2}
PARENT_SPAN_ID = b"\x01" * 8
DENIAL_ATTRIBUTES = {"spanledger.event.type": "policy", "spanledger.decision.outcome": "deny"}
_SECRETS = TenantSecrets.generate_secrets()
_random = random.Random(7)


def make_trace_id():
    return _random.randbytes(16)


def make_unsampled_trace_id():
    """Return a trace id that no rate above 1 samples."""
    return _random.randbytes(9) + bytes(7)


def make_child_span(trace_id, attributes=None, **fields):
    return make_span("step", attributes, trace_id=trace_id, parent_span_id=PARENT_SPAN_ID, **fields)


def make_root_span(trace_id, session, **fields):
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": session}
    return make_span("invoke_agent", attributes, trace_id=trace_id, **fields)


def prepare_message(message, rate=10, rates=None, tenant="default", received=None, **settings):
    signal = Signal.TRACES if hasattr(message, "resource_spans") else Signal.LOGS
    profile = TenantProfile(
        tenant, _SECRETS, PrivacySettings(), DialectSettings(), SamplingSettings(**settings)
    )
    request = OtlpRequest(signal, Encoding.PROTOBUF, message.SerializeToString())
    rates = {OVERFLOW_FAMILY: rate} if rates is None else rates
    return prepare_request(PrepareJob(request, Sender(tenant), profile, received or time.time_ns(), rates))


def decode_span_rows(block):
    return [SpanRow(*json.loads(line)) for line in block.lines.splitlines()]
