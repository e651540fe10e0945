"""Running each kind of agent through the harness, with mocks and recordings."""

import json
import socket
import sys
from pathlib import Path

import psutil
import pytest

from spanledger_common.errors import InvalidInputError
from spanledger_evals import Command, Endpoint, Function, Harness
from spanledger_evals.agents import endpoint
from spanledger_evals.cases.model import Gate
from spanledger_evals.mocks import recordings
from tests.support import otlp
from tests.support.evals import format_reasons, make_case, make_completion, make_suite, run_json_server
from tests.support.server import wait_until

AGENTS_PATH = Path(__file__).with_name("sample_agents.py")


def get_first_trials(report):
    return [case.trials[0] for case in report.cases]


def make_isolation_case(name, **fields):
    """Return a case that fails if its trace includes another trial's tool call."""
    constraints = [{"type": "MAX_TOOL_CALLS", "value": 1}]
    return make_case(
        name, f"say {name}", expectedToolCalls=[{"toolName": name}], constraints=constraints, **fields
    )


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("grpc", [False, True])
def test_command_isolates_parallel_trials_without_root_span(grpc, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    suite = make_suite(*(make_isolation_case(name, expectedOutput=name) for name in ("left", "right")))
    report = Harness(suite).run(Command(f"{sys.executable} {AGENTS_PATH}", grpc))
    assert report.verdict == "PASS", list(map(format_reasons, get_first_trials(report)))


def test_command_receives_only_case_id_and_messages():
    (trial,) = get_first_trials(
        Harness(make_suite(make_case(prompt="héllo", expectedOutput="x"))).run(Command("cat"))
    )
    assert json.loads(trial.output) == {"case_id": "one", "messages": [{"role": "user", "content": "héllo"}]}


def test_command_does_not_inherit_token_or_judge_key(monkeypatch):
    for name in ("SPANLEDGER_TOKEN", "SPANLEDGER_EVAL_API_KEY", "ITS_OWN_KEY"):
        monkeypatch.setenv(name, f"canary-{name}")
    (trial,) = get_first_trials(Harness(make_suite(make_case())).run(Command("env | grep canary-")))
    assert trial.output == "ITS_OWN_KEY=canary-ITS_OWN_KEY"


def test_command_without_telemetry_is_error():
    report = Harness(make_suite(make_case(expectedToolCalls=[]))).run(Command("true"))
    assert (report.verdict, report.summary.statuses) == ("FAIL", {"error": 1})


@pytest.mark.parametrize(
    ("command", "reason"),
    [("echo hi; echo oops >&2; exit 3", "exit code 3: oops"), ("yes", "exceeded 16 MiB")],
)
def test_command_failure_is_crash(command, reason):
    (trial,) = get_first_trials(Harness(make_suite(make_case(expectedOutput="hi"))).run(Command(command)))
    assert trial.status == "crash"
    assert reason in trial.reason


def test_command_exit_ends_trial_and_kills_children():
    (trial,) = get_first_trials(
        Harness(make_suite(make_case()), timeout=20).run(Command("sleep 60 & echo $!"))
    )
    assert trial.status == "pass"
    wait_until(lambda: has_exited(int(trial.output)))


def test_command_is_killed_at_timeout():
    (trial,) = get_first_trials(
        Harness(make_suite(make_case(timeoutMs=300))).run(Command("trap '' TERM; echo $$; sleep 60"))
    )
    assert trial.status == "timeout"
    wait_until(lambda: has_exited(int(trial.output)))


def test_total_timeout_counts_unfinished_trials():
    report = Harness(make_suite(make_case()), repeats=5, parallel=2, total_timeout=0.2).run(
        Command("sleep 60")
    )
    assert report.summary.statuses == {"timeout": 5}


def test_function_exception_exit_or_hang_affects_only_its_trial(tmp_path):
    pids_path = tmp_path / "pids"
    suite = make_suite(
        make_case("a", "raise"),
        make_isolation_case("b"),
        make_case("c", f"hang {pids_path}", timeoutMs=700),
        make_case("d", "die"),
        make_isolation_case("e"),
    )
    trials = get_first_trials(Harness(suite, parallel=1).run(Function(f"{AGENTS_PATH}:follow_command")))
    assert [trial.status for trial in trials] == ["crash", "pass", "timeout", "crash", "pass"]
    assert trials[0].reason == "ValueError: requested failure"
    wait_until(lambda: all(has_exited(int(pid)) for pid in pids_path.read_text().split()))


def test_function_supports_async_and_private_provider():
    suite = make_suite(*(make_isolation_case(name, expectedOutput='{"answer":1}') for name in "abc"))
    assert Harness(suite, parallel=1).run(Function(f"{AGENTS_PATH}:use_private_provider")).verdict == "PASS"


def test_function_rejects_target_that_cannot_be_imported():
    with pytest.raises(InvalidInputError, match=r"cannot load .*no attribute 'absent'"):
        Harness(make_suite(make_case())).run(Function(f"{AGENTS_PATH}:absent"))
    with pytest.raises(InvalidInputError, match="must be a module-level function"):
        Harness(make_suite(make_case())).run(lambda request: "")


def test_endpoint_routes_telemetry_by_trace_id(monkeypatch):
    monkeypatch.setattr(endpoint, "LOG_EXPORT_WAIT_SECONDS", 0)
    monkeypatch.setattr(endpoint, "ROOT_SPAN_TIMEOUT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listen = f"127.0.0.1:{listener.getsockname()[1]}"

    def handle_request(body, headers):
        name = body["case_id"]
        _, trace_id, parent, _ = headers["traceparent"].split("-")
        parent = "11" * 8 if name == "partial" else parent
        span = otlp.make_tool_span(
            name, trace_id=bytes.fromhex(trace_id), parent_span_id=bytes.fromhex(parent)
        )
        otlp.post_otlp(f"http://{listen}", otlp.make_traces(span, otlp.make_tool_span("another user's")))
        return (500, {}) if name == "broken" else {"output": name}

    suite = make_suite(
        *(
            make_isolation_case(name, expectedOutput=name, outputMatch="EXACT")
            for name in ("a", "b", "partial", "broken")
        )
    )
    with run_json_server(handle_request) as url:
        report = Harness(suite).run(Endpoint(url, listen))
    assert [trial.status for trial in get_first_trials(report)] == ["pass", "pass", "error", "crash"]


def test_harness_runs_confirmation_trials_for_suspect_case():
    suite = make_suite(make_case(expectedOutput="yes"), gate=Gate(confirm_trials=9))
    baseline = Harness(suite, repeats=3).run(Command("echo yes"))
    report = Harness(suite, baseline).run(Command("echo no"))
    assert (len(report.cases[0].confirmation), report.comparison.regressed) == (9, ["one"])


WEATHER_AGENT = f"{AGENTS_PATH}:describe_weather"


def test_mocks_reply_and_unserved_request_is_error_even_if_caught():
    def make_mocked_case(name, match, **tools):
        return make_case(
            name, "Oslo", mocks={"model": [{"match": match, "content": "Bright."}], "tools": tools}
        )

    suite = make_suite(
        make_mocked_case("value", "sun", get_weather={"value": "sun"}),
        make_mocked_case("error", "", get_weather={"error": "down"}),
        make_mocked_case("mismatch", "snow", get_weather={"value": "sun"}),
        make_mocked_case("unregistered", ""),
    )
    value, error, mismatch, unregistered = get_first_trials(
        Harness(suite, parallel=1).run(Function(WEATHER_AGENT))
    )
    assert (value.output, error.output) == ("Bright.", "sorry: down")
    assert (mismatch.status, unregistered.status) == ("error", "error")
    assert "does not match snow" in mismatch.reason
    assert "get_weather, which has no mock" in unregistered.reason
    function_harness = Harness(
        make_suite(make_mocked_case("f", "fog in Oslo")),
        tool_mocks={"get_weather": lambda city: f"fog in {city}"},
    )
    assert get_first_trials(function_harness.run(Function(WEATHER_AGENT)))[0].output == "Bright."


def test_recording_replays_and_reports_drift(tmp_path, monkeypatch):
    suite, old_directory, new_directory = (
        make_suite(make_case(prompt="Oslo", expectedOutput="Wet.")),
        tmp_path / "old",
        tmp_path / "new",
    )

    def run_agent(**options):
        return Harness(suite, **options).run(Function(WEATHER_AGENT))

    with run_json_server(lambda *_: make_completion("Wet.")) as url:
        run_agent(record=old_directory, upstream=url, pins={"image": "v1"})
        monkeypatch.setenv("TEST_WEATHER", "sun")
        run_agent(record=new_directory, upstream=url, pins={"image": "v1"})
    manifest = recordings.load_recording(old_directory, "one").manifest
    assert (manifest.models, manifest.sampling) == (["snapshot-1"], [{"model": "m", "temperature": 0}])
    assert [drift.difference for drift in recordings.find_drift(old_directory, new_directory)] == [
        'tools.get_weather[0].value is "sun", not "rain"'
    ]
    assert not list(recordings.find_drift(old_directory, old_directory))

    assert run_agent(replay=old_directory).verdict == "PASS"
    monkeypatch.setenv("TEST_PROMPT", "Explain")
    difference = 'model call 1: messages[0].content is "Explain rain", not "Describe rain"'
    assert (
        get_first_trials(run_agent(replay=old_directory))[0].reason == f"replay differs first at {difference}"
    )
    nearest = run_agent(replay=old_directory, nearest=True)
    assert (nearest.verdict, nearest.notes) == (
        "PASS",
        [f"one got the nearest recording, first at {difference}"],
    )
    with pytest.raises(InvalidInputError, match="not independent"):
        run_agent(replay=old_directory, repeats=2)
