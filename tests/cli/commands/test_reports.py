from tests.support.otlp import make_chat_span, make_traces


def test_usage_report_filters_and_groups(tenant):
    tenant.send_requests(
        make_traces(make_chat_span(100, 10, {"spanledger.actor.id": "planner"}), make_chat_span(20, 2)),
        make_traces(make_chat_span(3, 1), resource={"service.name": "finder"}),
    )
    (total,) = tenant.run_json("report", "usage")
    assert (total["model_calls"], total["input_tokens"], total["output_tokens"]) == (3, 123, 13)
    assert tenant.run_json("report", "usage", "--actor", "planner", "--to", "1h")[0]["input_tokens"] == 100
    table = tenant.make_remote_runner("viewer").get_output("report", "usage", "--by", "service").splitlines()
    assert sorted(line.split()[:3] for line in table[1:]) == [
        ["finder", "1", "3"],
        ["test-agent", "2", "120"],
    ]
    assert "runs, usage" in tenant.run_command("report", "costs", code=2).stderr
