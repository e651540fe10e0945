from urllib.parse import urlsplit

import clickhouse_connect

from tests.support.otlp import make_span, make_traces
from tests.support.server import wait_until


def test_sql_route_serves_read_only_clickhouse_interface_to_sql_role(server, tenant):
    tenant.send_requests(make_traces(make_span("lookup")))
    token = server.create_token("sql")
    query = f"SELECT SpanName FROM otel_traces WHERE Tenant = '{tenant.name}'"
    wait_until(lambda: server.client.post("/", content=query, auth=("grafana", token)).text == "lookup\n")
    assert (
        server.client.get("/", params={"query": query, "password": token, "max_execution_time": 10}).text
        == "lookup\n"
    )
    assert (
        server.client.get("/", params={"query": query}, headers={"x-clickhouse-key": token}).text
        == "lookup\n"
    )
    assert server.client.get("/ping").text == "Ok.\n"
    client = clickhouse_connect.get_client(
        host="localhost", port=urlsplit(server.console).port, username="default", password=token
    )
    assert client.query(query).result_rows == [("lookup",)]

    assert server.client.post("/", content="DROP TABLE otel_logs", auth=("", token)).status_code >= 400
    assert server.client.post("/", content=query).status_code == 401
    assert server.client.post("/", content=query, auth=("", tenant.create_token("admin"))).status_code == 403
