import random

import pytest

from tests.support.clickhouse import START_NS, make_model_call_row, make_request_rows, make_trace_run_row

SECOND = 10**9


def make_nested_calls(trace, parent, *children):
    yield make_model_call_row(trace_id=trace, record_id="p", duration=3600 * SECOND, **parent)
    for number, child in enumerate(children):
        start = START_NS + (number + 1) * 1000 * SECOND
        yield make_model_call_row(
            trace_id=trace, record_id=f"c{number}", parent_span_id="p", timestamp=start, **child
        )


USAGE = {"input_tokens": 10}
ROWS = [
    *make_nested_calls("twice", {**USAGE, "agent": "support", "cost_usd": 0.5}, USAGE),
    *make_nested_calls("retried", {**USAGE, "cost_usd": 0.5}, {"failed": True}, USAGE),
    *make_nested_calls("only parent has usage", USAGE, {}),
    *make_nested_calls("both failed", {"failed": True}, {"failed": True}),
    make_model_call_row(trace_id="siblings", record_id="a", parent_span_id="p", **USAGE),
    make_model_call_row(trace_id="siblings", record_id="b", parent_span_id="p", **USAGE),
    make_model_call_row(trace_id="own parent", record_id="a", parent_span_id="a", **USAGE),
]
EXPECTED = {
    "twice": (1, 10, 0.5, "support"),
    "retried": (2, 10, 0.5, ""),
    "only parent has usage": (1, 10, None, ""),
    "both failed": (1, 0, None, ""),
    "siblings": (2, 20, None, ""),
    "own parent": (1, 10, None, ""),
}


@pytest.mark.parametrize("seed", range(2))
def test_totals_are_exact_for_any_order_batching_and_resends(store, clickhouse, seed):
    generator = random.Random(seed)
    tenants = [f"tenant-{number}" for number in range(12)]
    batches = [[] for _ in range(4)]
    for tenant in tenants:
        for row in ROWS + generator.sample(ROWS, 5):
            received = START_NS + generator.randrange(70 * 86400 * SECOND)  # resends cross partitions too
            generator.choice(batches).append(make_request_rows(row, tenant=tenant, received=received))
    for batch in batches:
        store(*batch)
    query = "SELECT Tenant, TraceId, count(), sum(InputTokens), sum(CostUsd), max(Agent) "
    query += "FROM model_calls GROUP BY 1, 2"
    for _ in range(2):
        actual = {
            (row[0], row[1]): row[2:]
            for row in (tuple(row.values()) for row in clickhouse.select_rows(query))
        }
        assert actual == {(tenant, trace): totals for tenant in tenants for trace, totals in EXPECTED.items()}
        clickhouse.execute_statement("OPTIMIZE TABLE model_call_reports FINAL")


def test_resent_call_without_timestamp_counts_once(store, clickhouse):
    for received in (START_NS, START_NS + SECOND):
        store(make_request_rows(make_model_call_row(record_id="log", timestamp=received), received=received))
    assert clickhouse.select_rows("SELECT RecordId FROM model_calls") == [{"RecordId": "log"}]


def test_model_call_gets_run_from_its_trace_or_else_trace_id(store, clickhouse):
    calls = {
        "late": make_model_call_row(trace_id="a"),
        "declared": make_model_call_row(trace_id="b", run="session"),
        "one": make_model_call_row(trace_id="c", run="one"),
        "two": make_model_call_row(trace_id="c", run="two"),
        "d": make_model_call_row(trace_id="d"),
        "no trace": make_model_call_row(trace_id="", run="no trace"),
    }
    store(
        make_request_rows(*calls.values()),
        make_request_rows(make_trace_run_row(trace_id="d", run="foreign"), tenant="other"),
    )
    trace_runs = [("a", "late", False), ("b", "session", False), ("b", "declared", True)]
    trace_runs += [("c", "one", True), ("c", "two", True)]
    store(
        make_request_rows(
            *(
                make_trace_run_row(trace_id=trace, run=run, declared=declared)
                for trace, run, declared in trace_runs
            )
        )
    )
    actual = {
        row["Run"]: row["RecordId"] for row in clickhouse.select_rows("SELECT Run, RecordId FROM model_calls")
    }
    assert actual == {run: row.record_id for run, row in calls.items()}
