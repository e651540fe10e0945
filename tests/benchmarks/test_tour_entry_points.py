"""benchmarks.tour fails if it does not time every command, API route and page."""

import httpx
import pytest

from benchmarks.tour import entry_points


@pytest.fixture(scope="module")
def routes():
    return entry_points.list_routes()


@pytest.mark.parametrize(
    "untimed_name", ["audit erase", "API run.show", "POST /t/{tenant}/audit", "GET /metrics"]
)
def test_check_coverage_rejects_untimed_entry_point(routes, untimed_name):
    names = entry_points.list_entry_points(routes)
    entry_points.check_coverage(names, names - entry_points.EXCLUSIONS.keys())
    with pytest.raises(RuntimeError) as raised:
        entry_points.check_coverage(names, names - {untimed_name})
    assert str(raised.value).endswith(f": {untimed_name}")


def test_check_coverage_rejects_exclusion_of_unknown_entry_point(routes):
    names = entry_points.list_entry_points(routes) - {"demo"}
    with pytest.raises(RuntimeError, match="do not exist: demo"):
        entry_points.check_coverage(names, names)


@pytest.mark.parametrize(
    ("path", "expected_name"),
    [
        ("/t/default/reports/completeness", "GET /t/{tenant}/reports/completeness"),
        ("/t/default/reports/usage", "GET /t/{tenant}/reports/{name}"),
        ("/api/v1/status", "API status"),
    ],
)
def test_get_entry_point_name_returns_matching_route(routes, path, expected_name):
    request = httpx.Request("GET", f"http://localhost{path}")
    assert entry_points.get_entry_point_name(request, routes) == expected_name
