from datetime import UTC, datetime, timedelta

from spanledger_analysis.reports import Selection, run_report
from tests.support.clickhouse import START_NS, make_model_call_row, make_request_rows, make_trace_run_row

START_TIME = datetime.fromtimestamp(START_NS // 10**9, UTC)
SQL_METACHARACTERS = "it's \\N\t{tenant:String} %s' OR 1 --\n"


def test_usage_report_sums_filters_and_groups_model_calls(store, clickhouse):
    def query_usage(tenant="default", **selection):
        return run_report(clickhouse, "usage", Selection(tenant, **selection))

    def count_calls(**selection):
        return query_usage(**selection)[0]["model_calls"]

    priced_fields = {
        "service_name": SQL_METACHARACTERS,
        "team": "a",
        "actor": "p",
        "model": "m",
        "service_version": "1",
    }
    unpriced_fields = {
        "trace_id": "t",
        "timestamp": START_NS + 10**9,
        "service_version": "1",
        "harness_version": "2",
    }
    store(
        make_request_rows(
            make_model_call_row(
                input_tokens=100, cache_read_tokens=90, output_tokens=5, cost_usd=0.1, **priced_fields
            ),
            make_model_call_row(input_tokens=20, output_tokens=1, cost_usd=0.2, **priced_fields),
            make_trace_run_row(run=SQL_METACHARACTERS),
            make_model_call_row(input_tokens=3, **unpriced_fields),
        ),
        make_request_rows(make_model_call_row(input_tokens=7000), tenant="other"),
    )
    assert query_usage() == [
        {
            "model_calls": 3,
            "input_tokens": 123,
            "output_tokens": 6,
            "cache_read_tokens": 90,
            "cache_write_tokens": 0,
            "reasoning_tokens": 0,
            "cost_usd": 0.3,
            "unpriced_calls": 1,
        }
    ]
    values = {
        "service": SQL_METACHARACTERS,
        "team": "a",
        "actor": "p",
        "model": "m",
        "version": "1",
        "run": SQL_METACHARACTERS,
    }
    for name, value in values.items():
        priced, unpriced = query_usage(by=(name, "provider"))
        assert (priced[name], priced["cost_usd"], unpriced["cost_usd"]) == (value, 0.3, None)
        assert count_calls(where={name: value}) == 2
    assert count_calls(where={"run": "t"}) == 1
    assert (
        count_calls(end=START_TIME + timedelta(seconds=1)),
        count_calls(start=START_TIME + timedelta(seconds=1)),
    ) == (2, 1)
    assert count_calls(start=datetime.min.replace(tzinfo=UTC), end=datetime.max.replace(tzinfo=UTC)) == 3
    assert (
        count_calls(tenant="none"),
        query_usage("none")[0]["cost_usd"],
        query_usage("none", by=("model",)),
    ) == (0, None, [])
