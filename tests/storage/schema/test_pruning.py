import pytest

from tests.support.clickhouse import make_log_row, make_request_rows, make_span_row

DAY = 86_400 * 10**9
FIRST_DAY = 20_000 * DAY


@pytest.mark.parametrize(("table", "make_row"), [("otel_traces", make_span_row), ("otel_logs", make_log_row)])
def test_timestamp_range_prunes_parts_partitioned_by_received_day(store, clickhouse, table, make_row):
    days = [FIRST_DAY + number * DAY for number in range(5)]
    store(
        *(
            make_request_rows(make_row(timestamp=day, service_name=tenant), tenant=tenant, received=day)
            for day in days
            for tenant in ("one", "two", "three")
        )
    )
    one_day_condition = (
        f"Timestamp BETWEEN toDateTime({days[2] // 10**9}) AND toDateTime({days[2] // 10**9 + 60})"
    )
    (estimate,) = clickhouse.execute_statement(
        f"EXPLAIN ESTIMATE SELECT * FROM {table} WHERE {one_day_condition}"
    )
    assert (int(estimate["parts"]), int(estimate["rows"])) == (1, 3)
