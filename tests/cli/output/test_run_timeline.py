from tests.support.otlp import START_NS, make_span, make_tool_span, make_traces

NS_PER_DAY = 86400 * 10**9


def test_timeline_prints_each_new_date(tenant):
    spans = [
        make_tool_span(
            name,
            {"spanledger.run.id": "long"},
            start_time_unix_nano=start_ns,
            end_time_unix_nano=start_ns + 1,
        )
        for name, start_ns in (
            ("first", START_NS),
            ("second", START_NS + 2),
            ("third", START_NS + 3 * NS_PER_DAY),
        )
    ]
    tenant.send_requests(make_traces(*spans))
    last_date = tenant.call_operation("audit.list")[-1]["time"].partition("T")[0]
    header, timeline = tenant.get_output("run", "show", "long").split("\n\n")
    assert ", 3 days, " in header
    steps = [line for line in timeline.splitlines() if not line.startswith(" " * 3)]
    assert [line.split()[:2][-1] for line in steps] == ["first", "second", last_date, "third"]


def test_timeline_header_omits_agent_name_equal_to_service_name(tenant):
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "ops", "spanledger.run.id": "r"}
    tenant.send_requests(make_traces(make_span("invoke_agent ops", agent), resource={"service.name": "ops"}))
    assert tenant.get_output("run", "show", "r").splitlines()[1].startswith("  ops, terminated")
