"""IngestService with real audit logs and a real spool, but no transport."""

import asyncio
import gc
import sys
from contextlib import ExitStack

import pytest

from spanledger_audit.log import AuditLog
from spanledger_collector.counters import IngestCounters
from spanledger_collector.dialects import DialectSettings
from spanledger_collector.ingest import tasks
from spanledger_collector.ingest.service import IngestService
from spanledger_collector.limits.settings import MIB, IngestSettings
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.privacy import PrivacySettings
from spanledger_collector.privacy.erasure_filter import ErasureFilter
from spanledger_collector.records import Encoding, Signal
from spanledger_collector.spool import Spool, SpoolSettings
from spanledger_collector.spool.frames import read_segment
from spanledger_collector.tenants import Sender, TenantProfile
from spanledger_common.errors import InvalidInputError, UnavailableError
from tests.support.otlp import make_tool_span, make_traces
from tests.support.server import wait_until

SENDER = Sender("default")


class Collector:
    """An IngestService for the tenants "default" and "other", and its TenantProvider."""

    def __init__(self, directory, stack):
        self.logs = {
            tenant: stack.enter_context(
                AuditLog.open_or_create(directory / "logs" / tenant, directory / "keys" / tenant)
            )
            for tenant in ("default", "other")
        }
        self.spool = stack.enter_context(Spool(directory / "spool", SpoolSettings()))
        counters = IngestCounters(directory / "counters.json")
        erasure_filter = ErasureFilter(self.get_log, lambda *_: None)
        self.service = stack.enter_context(
            IngestService(
                self, self.spool, counters, IngestSettings(workers=1), erasure_filter, directory / "context"
            )
        )

    def get_log(self, tenant):
        if tenant not in self.logs:
            raise UnavailableError("the log cannot be opened")
        return self.logs[tenant]

    def get_profile(self, tenant):
        return TenantProfile(tenant, self.get_log(tenant).secrets, PrivacySettings(), DialectSettings())

    def list_logged_tools(self):
        return [event.facts.tool for event in self.logs["default"].reader.iter_events()]

    def count_spooled_requests(self):
        self.spool.rotate_segment()
        return sum(len(read_segment(path).frames) for path in self.spool.list_closed_segments())


@pytest.fixture
def collector(tmp_path):
    with ExitStack() as stack:
        yield Collector(tmp_path, stack)


def make_request(tool, padding_bytes=0):
    message = make_traces(make_tool_span(tool, {"padding": "x" * padding_bytes}))
    return OtlpRequest(Signal.TRACES, Encoding.PROTOBUF, message.SerializeToString())


def test_submit_request_counts_duplicates_for_each_request_of_a_batch(collector):
    first, second = make_request("first"), make_request("second")

    async def submit_requests():
        requests = first, second, first
        return await asyncio.gather(*(collector.service.submit_request(SENDER, item) for item in requests))

    results = asyncio.run(submit_requests())
    assert [(result.audit_events, result.audit_duplicates) for result in results] == [(1, 0), (1, 0), (0, 1)]
    assert (collector.list_logged_tools(), collector.count_spooled_requests()) == (["first", "second"], 2)


@pytest.mark.parametrize("padding_bytes", [0, MIB], ids=["inline", "worker"])
def test_commit_survives_cancelled_caller_and_event_loop_shutdown(collector, padding_bytes):
    async def submit_and_cancel():
        with collector.logs["default"].lock_writes():
            submission = collector.service.submit_request(SENDER, make_request("rm", padding_bytes))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(submission, 0.05)
            assert collector.count_spooled_requests() == 0

    asyncio.run(submit_and_cancel())
    assert (collector.list_logged_tools(), collector.count_spooled_requests()) == (["rm"], 1)


def test_event_loop_shutdown_abandons_blocked_commit_at_timeout(collector, monkeypatch):
    monkeypatch.setattr(tasks, "SHUTDOWN_TIMEOUT_SECONDS", 0.05)
    with collector.logs["default"].lock_writes(), pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(collector.service.submit_request(SENDER, make_request("rm")), 0.05))
    assert wait_until(collector.list_logged_tools) == ["rm"]
    assert collector.count_spooled_requests() == 0


def test_submit_requests_in_order_keeps_order_past_slow_and_invalid_requests(collector):
    invalid = OtlpRequest(Signal.TRACES, Encoding.PROTOBUF, b"\xff\xff")
    requests = [make_request("large", 2 * MIB), invalid, *map(make_request, "abcde")]
    outcomes = collector.service.submit_requests_in_order(SENDER, requests)
    assert isinstance(outcomes.pop(1), InvalidInputError)
    assert [outcome.audit_events for outcome in outcomes] == [1] * 6
    assert collector.list_logged_tools() == ["large", *"abcde"]


def test_unavailable_log_fails_only_its_tenant_until_it_recovers(collector):
    def submit_as(tenant):
        return asyncio.run(collector.service.submit_request(Sender(tenant), make_request("rm")))

    submit_as("other")
    other_log = collector.logs.pop("other")
    with pytest.raises(UnavailableError, match="the audit log of other cannot be written"):
        submit_as("other")
    assert submit_as("default").accepted == 1
    assert collector.service.get_commit_errors() == {"audit log of other": "the log cannot be opened"}
    collector.logs["other"] = other_log
    assert submit_as("other").accepted == 1
    assert collector.service.get_commit_errors() == {}


@pytest.mark.parametrize("size", [100, MIB], ids=["inline", "worker"])
def test_rejection_frees_payload_without_cyclic_garbage_collection(collector, size):
    payload = b"\xff" * size

    async def submit_invalid_request():
        await collector.service.submit_request(SENDER, OtlpRequest(Signal.TRACES, Encoding.PROTOBUF, payload))

    def count_references():
        return sys.getrefcount(payload)

    expected_count = count_references()
    gc.disable()
    try:
        with pytest.raises(InvalidInputError, match="not OTLP protobuf"):
            asyncio.run(submit_invalid_request())
        wait_until(lambda: count_references() == expected_count)
    finally:
        gc.enable()
