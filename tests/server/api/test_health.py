from tests.support.otlp import make_span, make_traces


def test_metrics_count_spans_without_naming_tenants(server, tenant):
    def get_span_count():
        text = server.client.get("/metrics").text
        assert tenant.name not in text
        return next(
            float(line.split()[1]) for line in text.splitlines() if line.startswith("spanledger_spans_total")
        )

    initial_count = get_span_count()
    tenant.send_requests(make_traces(make_span(), make_span()))
    assert get_span_count() == initial_count + 2
