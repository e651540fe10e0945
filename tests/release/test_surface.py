"""Every name that the release (commit 002ad8f) exposes must still exist. New names are allowed.

The files in surface/ were derived from that commit and are never regenerated. If a test fails, restore the
name: for a renamed msgspec field, use `field(name=...)`. If only an internal module or attribute was
renamed, update current_surface.py.
"""

from pathlib import Path

import msgspec
import pytest

from tests.release import surface_live, surface_static
from tests.release.surface_keys import list_type_paths

SURFACE_DIRECTORY = Path(__file__).with_name("surface")
STATIC_COLLECTORS = {
    "api_operations": surface_static.list_api_operations,
    "api_request_keys": surface_static.list_api_request_keys,
    "api_response_keys": surface_static.list_api_response_keys,
    "case_file_keys": surface_static.list_case_file_keys,
    "commands": surface_static.list_commands,
    "conventions": surface_static.list_conventions,
    "environment_variables": surface_static.list_environment_variables,
    "eval_result_keys": surface_static.list_eval_result_keys,
    "event_keys": surface_static.list_event_keys,
    "python_names": surface_static.list_python_names,
    "python_reachable_names": surface_static.list_python_names,
    "settings": surface_static.list_settings,
}
# These take a temporary directory.
SUBPROCESS_COLLECTORS = {
    "entry_points": surface_static.list_entry_points,
    "metrics": surface_live.list_metrics,
}
# These take the populated server.
SERVER_COLLECTORS = {
    "alerts": surface_live.list_alert_names,
    "api_untyped_response_keys": surface_live.list_untyped_response_keys,
    "eval_protocol_keys": surface_live.list_eval_protocol_keys,
    "feed_keys": surface_live.list_feed_keys,
    "reports": lambda live: surface_live.list_reports(live, read_released_names("reports")),
    "routes": lambda live: surface_live.list_routes(live, read_released_names("routes")),
    "sql": surface_live.list_sql_names,
}


def read_released_names(kind):
    lines = (SURFACE_DIRECTORY / f"{kind}.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def assert_names_exist(kind, released_names, current_names):
    if missing_names := sorted(set(released_names) - set(current_names)):
        heading = f"{len(missing_names)} released name(s) in surface/{kind}.txt no longer exist:"
        pytest.fail("\n  ".join([heading, *missing_names]), pytrace=False)


@pytest.fixture(scope="module")
def populated_server(tmp_path_factory):
    with surface_live.start_populated_server(tmp_path_factory.mktemp("surface")) as live:
        yield live


@pytest.mark.parametrize("kind", STATIC_COLLECTORS)
def test_code_defines_released_names(kind):
    assert_names_exist(kind, read_released_names(kind), STATIC_COLLECTORS[kind]())


@pytest.mark.parametrize("kind", SUBPROCESS_COLLECTORS)
def test_subprocess_exposes_released_names(kind, tmp_path):
    assert_names_exist(kind, read_released_names(kind), SUBPROCESS_COLLECTORS[kind](tmp_path))


@pytest.mark.parametrize("kind", SERVER_COLLECTORS)
def test_server_exposes_released_names(kind, populated_server):
    assert_names_exist(kind, read_released_names(kind), SERVER_COLLECTORS[kind](populated_server))


def test_route_collector_omits_unknown_routes(populated_server):
    unknown_routes = [
        "console GET /api/v1/unknown",
        "console GET /api/v1/set.create",  # POST only
        "console GET /t/TENANT/unknown",
        "console GET /unknown",
        "console POST /t/TENANT/alerts",
        "otlp POST /v1/unknown",
    ]
    assert list(surface_live.list_routes(populated_server, unknown_routes)) == []


def test_surface_files_are_sorted_and_have_collectors():
    kinds = sorted(path.stem for path in SURFACE_DIRECTORY.iterdir())
    assert kinds == sorted(STATIC_COLLECTORS | SUBPROCESS_COLLECTORS | SERVER_COLLECTORS)
    for kind in kinds:
        names = read_released_names(kind)
        assert names, kind
        assert names == sorted(set(names)), kind


def test_comparison_lists_missing_encoded_names_only():
    class Status(msgspec.Struct):
        last_error: str = msgspec.field(name="trouble")
        row_count: int = 0  # Released as `rows`.
        added: int = 0

    assert_names_exist("example", ["trouble"], list_type_paths(Status))
    with pytest.raises(pytest.fail.Exception) as failure:
        assert_names_exist("example", ["rows", "trouble"], list_type_paths(Status))
    assert str(failure.value) == "1 released name(s) in surface/example.txt no longer exist:\n  rows"
