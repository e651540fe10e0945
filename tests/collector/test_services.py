"""Detection of services that yield no audit events or have gone silent."""

import pytest

from spanledger_collector.services import ServiceCounters, ServiceStats, iter_service_problems
from tests.support.console import sign_in_client
from tests.support.otlp import make_chat_span, make_span, make_tool_span, make_traces

HOUR_SECONDS = 3600
START_TIME = 20_000 * 24 * HOUR_SECONDS
AUDITED, UNAUDITED = ServiceStats(1, audit_events=1), ServiceStats(25, agent_records=25)


def make_counters(hours, stats=AUDITED):
    counters = ServiceCounters(START_TIME, START_TIME)
    for hour in hours:
        counters.add_request(stats, START_TIME + hour * HOUR_SECONDS)
    return counters


def list_problems(counters, hour, has_peers=False):
    problems = iter_service_problems({"a": counters}, START_TIME + hour * HOUR_SECONDS, has_peers=has_peers)
    return [problem.problem for problem in problems]


@pytest.mark.parametrize("first_weekday", range(5))
def test_laptop_is_silent_only_after_more_than_nights_and_weekends(first_weekday):
    counters, last_hour = make_counters([]), 0
    for hour in range(6 * 7 * 24):
        assert list_problems(counters, hour) == []
        if (hour // 24 + first_weekday) % 7 < 5 and hour % 24 < 8:
            counters.add_request(AUDITED, START_TIME + hour * HOUR_SECONDS)
            last_hour = hour
    assert list_problems(counters, last_hour + 7 * 24) == []
    assert list_problems(counters, last_hour + 9 * 24) == ["silent"]


def test_continuous_service_is_silent_after_one_hour():
    counters = make_counters(step / 4 for step in range(4 * 400 + 1))
    assert [list_problems(counters, hour) for hour in (400.9, 401.1, 2000)] == [[], ["silent"], []]
    assert list_problems(counters, 402, has_peers=True) == []


def test_service_with_two_active_days_is_never_silent():
    assert list_problems(make_counters([0, 24]), 500) == []


def test_service_with_earlier_audit_events_is_reported_after_one_day_without():
    counters = make_counters([0])
    for hour, stats, expected in [
        (1, UNAUDITED, []),
        (25, UNAUDITED, ["no_audit_events"]),
        (26, AUDITED, []),
    ]:
        counters.add_request(stats, START_TIME + hour * HOUR_SECONDS)
        assert list_problems(counters, hour) == expected


def test_status_console_and_alert_name_unaudited_service(ledger):
    ledger.write_settings('[alerts.rules.audit-coverage]\nsettle_seconds = 0\nignore_services = ["gateway"]')
    tool_request = make_chat_span(attributes={"gen_ai.response.finish_reasons": ["tool_calls"]})
    spans_by_service = {
        "new-framework": make_span("step", {"acme.tool_name": "rm"}),
        "new-operation": make_span("step", {"gen_ai.operation.name": "teleport"}),
        "gateway": tool_request,
        "chat-app": make_chat_span(),
        "web-app": make_span("GET", {"user_agent.name": "curl", "agent.version": "7"}),
        "known-agent": make_tool_span(),
    }
    with ledger.start_server() as server:
        tenant = server.create_tenant()
        for service, span in spans_by_service.items():
            tenant.send_requests(make_traces(span, resource={"service.name": service}))

        def list_firing_groups():
            return [row["group"] for row in tenant.call_operation("alert.check") if row["state"] == "firing"]

        [status] = tenant.call_operation("status")[0]["tenants"]
        services = [problem["service"] for problem in status["service_problems"]]
        assert services == ["gateway", "new-framework", "new-operation"]
        assert status["received"]["unknown_records"] == 2
        output = tenant.get_output("status")
        assert "new-framework  no_audit_events" in output and "unknown shape" in output
        page = sign_in_client(tenant, "viewer").get_page(f"/t/{tenant.name}/")
        assert "new-framework yields no audit events" in page.text
        assert list_firing_groups() == ["new-framework: no_audit_events", "new-operation: no_audit_events"]
        tenant.send_requests(make_traces(make_tool_span(), resource={"service.name": "new-framework"}))
        assert list_firing_groups() == ["new-operation: no_audit_events"]
