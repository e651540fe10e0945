"""Seeded property tests for the rules that a stored format forces us to state twice.

Each test compares the second statement, in SQL or over blinded tags, with the Python implementation.
"""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanledger_analysis.prices import Price, compute_call_cost
from spanledger_analysis.summaries.price_table import PriceTable
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.events import Facts, Identities
from spanledger_audit.evidence import join, unlogged
from spanledger_audit.evidence.joining.membership import RunResolver
from spanledger_audit.model.encoding import EntryEncoder
from spanledger_audit.model.leaves import CLASS_OFFSET, encode_leaf_prefix, parse_leaf
from spanledger_audit.model.run_tags import TaggedRun
from spanledger_audit.run_membership import select_trace_runs
from spanledger_collector.observations import ModelCall
from spanledger_storage.call_deduplication import select_counted_calls
from spanledger_storage.delete.erasure import RowErasure, add_run_traces
from tests.support.clickhouse import START_NS, make_model_call_row, make_request_rows, make_trace_run_row

NS_PER_DAY = 86_400 * 10**9
RUN_NAMES = [("run-a", True), ("run-b", True), ("session-a", False), ("session-b", False)]
MODELS = [
    ("openai", "gpt-4o"),
    ("", "claude-sonnet-4-5"),
    ("google", "gemini-2.5-pro"),  # has tiers
    ("deepseek", "deepseek-v4-flash"),  # depends on the time of day
    ("perplexity", "sonar"),  # has a price for each request
    ("vllm", "in-house-1"),
    ("vllm", "unlisted"),
    ("", ""),
]


def test_cost_view_equals_compute_call_cost(store, clickhouse):
    generator = random.Random(0)
    overrides = {"in-house-*": Price(1, 2, cache_read=0.5), "vllm/in-house-*": Price(3, 4, cache_write=5)}
    rows, expected = [], {}
    for index in range(600):
        provider, model = generator.choice(MODELS)
        fields = {
            "provider": provider,
            "model": model,
            "input_tokens": generator.choice([0, 0, 1000, 200_000, 200_001]),
            "output_tokens": generator.choice([0, 50]),
            "cache_read_tokens": generator.choice([0, 400, 5000]),
            "cache_write_tokens": generator.choice([0, 300]),
            "cost_usd": generator.choice([None, None, None, None, 0.0, 0.25]),
            "failed": generator.random() < 0.3,
        }
        time_ns = START_NS + generator.randrange(2 * NS_PER_DAY)
        rows.append(make_model_call_row(record_id=str(index), timestamp=time_ns, **fields))
        expected[str(index)] = compute_call_cost(ModelCall(**fields), time_ns, overrides)
    store(make_request_rows(*rows))
    PriceTable(clickhouse, overrides).insert_missing_prices("default", 0)

    results = clickhouse.select_rows("SELECT RecordId, CostUsd FROM model_calls")

    assert {row["RecordId"]: row["CostUsd"] for row in results} == pytest.approx(expected)
    assert None in expected.values()
    assert len(set(expected.values())) > 100


def test_stored_deduplication_in_any_batching_equals_select_counted_calls(store, clickhouse):
    generator = random.Random(0)
    rows = [
        make_model_call_row(
            trace_id=f"trace-{trace_index}",
            record_id=str(index),
            parent_span_id=str(generator.randrange(-1, index + 1)),
            input_tokens=generator.choice([0, 10, 20]),
            failed=generator.random() < 0.3,
        )
        for trace_index in range(150)
        for index in range(4)
    ]
    generator.shuffle(rows)
    for batch_index in range(3):
        store(make_request_rows(*rows[batch_index::3]))

    results = clickhouse.select_rows("SELECT TraceId, RecordId FROM model_calls")

    expected = sorted((row.trace_id, row.record_id) for row in select_counted_calls(rows))
    assert sorted((row["TraceId"], row["RecordId"]) for row in results) == expected
    assert 150 < len(expected) < len(rows)


def test_sql_over_trace_runs_equals_run_membership(store, clickhouse):
    """Covers every combination of RUN_NAMES, for traces without audit events."""
    run_names = {
        f"trace-{mask}": {name for index, name in enumerate(RUN_NAMES) if mask >> index & 1}
        for mask in range(2 ** len(RUN_NAMES))
    }
    calls = [
        make_model_call_row(trace_id=trace_id, run=run_id)
        for trace_id, names in run_names.items()
        for run_id in ("", *(run_id for run_id, _ in names))
    ]
    links = [
        make_trace_run_row(trace_id=trace_id, run=run_id, declared=is_declared)
        for trace_id, names in run_names.items()
        for run_id, is_declared in names
    ]
    store(make_request_rows(*calls, *links))
    resolver = RunResolver([], run_names)

    results = clickhouse.select_rows("SELECT RecordId, Run FROM model_calls")

    assert {row["RecordId"]: row["Run"] for row in results} == {
        call.record_id: resolver.resolve_run_id(call.trace_id, "", call.run) for call in calls
    }
    for run_id, _ in RUN_NAMES:
        erased_ids = add_run_traces(clickhouse, RowErasure("default", runs=frozenset([run_id]))).traces
        own_ids = {trace_id for trace_id, names in run_names.items() if select_trace_runs(names) == {run_id}}
        assert erased_ids == own_ids | {run_id}


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["trace-a", "trace-b", "trace-c"]),
            st.sampled_from(["", "", "run-a", "run-b"]),
            st.sampled_from(["", "session-a", "session-b"]),
        ),
        max_size=8,
    )
)
def test_tagged_run_includes_every_event_of_joined_run(event_ids):
    """Tags cannot show that a session belongs to a subagent, so no event here is an agent's span."""
    secrets = TenantSecrets.generate_secrets()
    encoder = EntryEncoder(secrets)
    events = [
        Facts(
            "effect", "declared", str(index), index, trace_id=trace_id, run_id=run_id, session_id=session_id
        )
        for index, (trace_id, run_id, session_id) in enumerate(event_ids)
    ]
    leaves = {facts.event_id: encode_leaf(encoder, facts) for facts in events}

    for run in join(map(unlogged, events)):
        tagged_run = TaggedRun(secrets.compute_tag(run.id))
        for leaf in leaves.values():
            tagged_run.update_from_leaf(leaf)
        assert all(tagged_run.includes_leaf(leaves[event.facts.event_id]) for event in run.events)


def encode_leaf(encoder, facts):
    leaf_suffix = encoder.encode_event(facts, Identities()).leaf_suffix
    return parse_leaf(encode_leaf_prefix(0).ljust(CLASS_OFFSET, b"\0") + leaf_suffix)
