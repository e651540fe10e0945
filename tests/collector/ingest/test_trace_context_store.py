"""The store releases a candidate event once its trace has agent activity, and keeps no readable id."""

from contextlib import closing

import pytest

from spanledger_audit.events import Facts, Identities
from spanledger_audit.log import AuditLog
from spanledger_audit.model.encoding import EntryEncoder
from spanledger_collector.ingest import trace_context_store
from spanledger_collector.ingest.trace_context_store import TraceContextStore
from spanledger_collector.trace_context import (
    HAS_ACTIVITY,
    HAS_EVENT,
    HAS_NAMED_EVENT,
    CandidateEvent,
    Condition,
    TraceContext,
)

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
EVENT_KEY = b"e" * 20
TOOL_CALL = TraceContext(HAS_ACTIVITY | HAS_EVENT, 1, EVENT_KEY)
MODEL_CALL = TraceContext(HAS_ACTIVITY, 1)


@pytest.fixture
def log(tmp_path):
    for name in ("log", "keys"):
        (tmp_path / name).mkdir()
    with AuditLog.open_or_create(tmp_path / "log", tmp_path / "keys") as audit_log:
        yield audit_log


def make_entry(log):
    facts = Facts("run.end", "inferred", name="handle request", trace_id=TRACE_ID)
    return EntryEncoder(log.secrets).encode_event(facts, Identities(actor="alice"))


def make_context(log, condition=Condition.PLAIN_ROOT):
    return TraceContext(candidates=[CandidateEvent(condition, bytes([condition]) * 20, make_entry(log))])


def get_store_path(log):
    return log.reader.directory.parent / "trace_context" / "default.db"


def merge_context(log, context, trace_id=TRACE_ID, duplicate_keys=frozenset()):
    """Open the store, as after a restart, and return the conditions of the candidates that become due."""
    due = {}
    with closing(TraceContextStore(log, get_store_path(log))) as store:
        store.merge_contexts([{trace_id: context}], duplicate_keys, due.update)
    return sorted(candidate.condition for candidate in due.get(trace_id, ()))


def test_candidate_is_encrypted_until_its_trace_has_activity(log):
    assert merge_context(log, make_context(log)) == []
    stored_bytes = b"".join(path.read_bytes() for path in get_store_path(log).parent.iterdir())
    assert stored_bytes
    assert [text for text in (TRACE_ID, "handle request", "alice") if text.encode() in stored_bytes] == []

    assert merge_context(log, TOOL_CALL, "other trace") == []
    assert merge_context(log, TOOL_CALL) == [Condition.PLAIN_ROOT]
    assert merge_context(log, TOOL_CALL) == []


def test_inner_link_requires_event_without_run_id(log):
    link = make_context(log, Condition.INNER_LINK)
    assert merge_context(log, link) == merge_context(log, MODEL_CALL) == []
    assert merge_context(log, TOOL_CALL) == [Condition.INNER_LINK]

    merge_context(log, TraceContext(HAS_ACTIVITY | HAS_EVENT | HAS_NAMED_EVENT, 1, EVENT_KEY), "named")
    assert merge_context(log, link, "named") == []
    assert merge_context(log, make_context(log, Condition.ROOT_LINK), "named") == []


def test_failed_append_keeps_candidate_for_retry(log):
    def fail_append(_):
        raise RuntimeError("append failed")

    merge_context(log, make_context(log))
    with (
        closing(TraceContextStore(log, get_store_path(log))) as store,
        pytest.raises(RuntimeError, match="append failed"),
    ):
        store.merge_contexts([{TRACE_ID: TOOL_CALL}], set(), fail_append)

    assert merge_context(log, TOOL_CALL, duplicate_keys={EVENT_KEY}) == [Condition.PLAIN_ROOT]


def test_resend_from_before_store_existed_releases_nothing(log):
    log.append_events([(EVENT_KEY, [make_entry(log)])])
    merge_context(log, make_context(log))

    assert merge_context(log, TOOL_CALL, duplicate_keys={EVENT_KEY}) == merge_context(log, MODEL_CALL) == []
    assert merge_context(log, TOOL_CALL) == [Condition.PLAIN_ROOT]


@pytest.mark.parametrize("condition", [Condition.INNER_LINK, Condition.ROOT_LINK])
def test_resend_after_ttl_adds_no_link_to_trace_that_names_run(log, monkeypatch, condition):
    merge_context(log, TraceContext(HAS_ACTIVITY | HAS_EVENT | HAS_NAMED_EVENT, 1, EVENT_KEY))
    facts = Facts("run.end", "mapped", trace_id=TRACE_ID, session_id="session")
    log.append_events([(EVENT_KEY, [EntryEncoder(log.secrets).encode_event(facts, Identities())])])
    partial_resend = make_context(log, condition)
    partial_resend.flags, partial_resend.activity_time = TOOL_CALL.flags, TOOL_CALL.activity_time
    monkeypatch.setattr(trace_context_store, "TTL_SECONDS", -1)

    assert merge_context(log, partial_resend) == []
    assert merge_context(log, partial_resend, "other trace") == [condition]


def test_candidate_expires_after_ttl(log, monkeypatch):
    merge_context(log, make_context(log))
    monkeypatch.setattr(trace_context_store, "TTL_SECONDS", -1)
    assert merge_context(log, TOOL_CALL) == []


def test_row_limit_deletes_oldest_candidate(log, monkeypatch):
    for trace_id in ("old", "new"):
        merge_context(log, make_context(log), trace_id)
    monkeypatch.setitem(trace_context_store.MAX_ROWS_BY_TABLE, "candidates", 1)
    assert merge_context(log, TOOL_CALL, "old") == []
    assert merge_context(log, TOOL_CALL, "new") == [Condition.PLAIN_ROOT]
