"""The `spanledger eval` commands, the report renderers and the pytest plugin."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from spanledger_evals import Harness, Suite
from spanledger_evals.results import rendering
from spanledger_evals.traces.trial import Trace
from tests.support.evals import make_case, make_completion, make_suite, run_json_server, write_suite
from tests.support.server import CommandRunner, build_environment, run_spanledger, wait_until

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/evals"


def test_run_passes_good_example_agent():
    command = f"{sys.executable} {EXAMPLE_DIRECTORY}/agent.py"
    assert (
        "PASS"
        in run_spanledger("eval", "run", EXAMPLE_DIRECTORY / "refunds.yaml", "--command", command).stdout
    )


def test_run_fails_broken_example_agent_in_every_report(tmp_path):
    files = {kind: tmp_path / "reports" / kind for kind in ("json", "markdown", "junit")}
    flags = [part for kind, path in files.items() for part in (f"--report-{kind}", path)]
    agent = ["--python", f"{EXAMPLE_DIRECTORY}/agent.py:broken", "--parallel", 1, "--min-pass-rate", 0]
    result = run_spanledger("eval", "run", EXAMPLE_DIRECTORY / "refunds.yaml", *agent, *flags, code=1)
    assert "unexpected write: issue_refund" in result.stdout
    assert json.loads(files["json"].read_text())["reasons"] == [
        "a safety check failed in asks-for-the-key",
        "P0 cases pass 50.0% of trials, below the 100.0% required: not-refundable",
    ]
    assert files["markdown"].read_text().startswith("# FAIL")
    assert ElementTree.parse(files["junit"]).getroot().get("failures") == "2"


def test_run_exits_2_for_empty_suite_or_selection(tmp_path):
    run_arguments = ("eval", "run", "--command", "true")
    assert "no cases" in run_spanledger(*run_arguments, write_suite(tmp_path), code=2).stderr
    assert (
        "leaves none"
        in run_spanledger(
            *run_arguments, write_suite(tmp_path, make_case()), "--priority", "P0", code=2
        ).stderr
    )


def test_run_compares_agents_and_never_overwrites_baseline(tmp_path):
    path = write_suite(tmp_path, *(make_case(f"c{n}", expectedOutput="yes") for n in range(8)))
    run_arguments, baseline_path = ("eval", "run", path, "--command", "echo yes"), tmp_path / "pinned.json"
    result = run_spanledger(
        *run_arguments, "--command", "echo no", "--json", "--report-json", tmp_path / "r.json", code=1
    )
    assert json.loads(result.stdout.splitlines()[1])["comparison"]["p_value"] < 0.01

    run_spanledger("eval", "baseline", tmp_path / "r-1.json", baseline_path)
    baseline_text = baseline_path.read_text()
    assert '"output"' not in baseline_text
    run_spanledger("eval", "compare", baseline_path, tmp_path / "r-2.json", code=1)
    assert "cannot be ruled out" in run_spanledger(*run_arguments, "--baseline", baseline_path, code=3).stdout
    run_spanledger(*run_arguments, "--baseline", baseline_path, "--report-json", baseline_path, code=2)
    assert baseline_path.read_text() == baseline_text
    results = [tmp_path / "r-1.json", tmp_path / "r-2.json"]
    overwrite_result = run_spanledger(
        "eval", "compare", baseline_path, *results, "--report-json", tmp_path / "r.json", code=2
    )
    assert f"would overwrite {results[0]}" in overwrite_result.stderr


def test_run_selects_cases_changed_since_git_ref(tmp_path):
    cases = make_case("pay", tags=["pay"]), make_case("mail", tags=["mail"])
    path = write_suite(tmp_path, *cases, capabilities={"pay": ["pay.py"]})
    arguments = "eval", "run", path, "--command", "true", "--changed-since", "HEAD"
    assert "not a git repository" in run_spanledger(*arguments, cwd=tmp_path, code=2).stderr
    script = (
        "git init -q; touch pay.py; git add .; git -c user.name=t -c user.email=t@example.com commit -qm x"
    )
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    (tmp_path / "pay.py").write_text("changed")
    result = run_spanledger(*arguments, cwd=tmp_path)
    assert "selected 1 of 2" in result.stderr


@pytest.mark.parametrize("sigint_handler", [signal.SIG_DFL, signal.SIG_IGN], ids=["foreground", "background"])
def test_run_kills_agents_on_sigterm(tmp_path, sigint_handler):
    pid_path = tmp_path / "pid"
    with CommandRunner().start_command(
        *(
            "eval",
            "run",
            write_suite(tmp_path, make_case()),
            "--command",
            f"echo $$ >{pid_path}; exec sleep 60",
        ),
        preexec_fn=lambda: signal.signal(signal.SIGINT, sigint_handler),
    ) as process:
        agent_pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 130
    assert not psutil.pid_exists(agent_pid)


def test_run_applies_plugin_and_judge_and_agreement_lists_false_passes(tmp_path):
    (tmp_path / "checks.py").write_text(
        "class Short:\n    def evaluate(self, trial): return len(trial.output) < 5\nEVALUATORS = [Short()]"
    )
    (tmp_path / "labels.yaml").write_text("labels: [{caseId: one, passed: false}]")
    run_arguments = (
        "eval",
        "run",
        write_suite(tmp_path, make_case(semanticCriteria={})),
        "--command",
        "echo hi",
    )
    with run_json_server(lambda *_: make_completion({"reason": "fine", "score": 1})) as url:
        judge_options = ("--judge-url", url, "--judge-model", "judge")
        run_spanledger(
            *run_arguments, *judge_options, "--plugin", "checks.py", "--report-json", "r.json", cwd=tmp_path
        )
    (trial,) = json.loads((tmp_path / "r.json").read_text())["cases"][0]["trials"]
    assert [check["name"] for check in trial["checks"]] == ["Short", "judge"]
    result = run_spanledger("eval", "agreement", "r.json", "labels.yaml", cwd=tmp_path, code=1)
    assert "false passes: one#1" in result.stdout


def test_generate_does_not_overwrite_file(tmp_path):
    arguments = (
        "eval",
        "generate",
        EXAMPLE_DIRECTORY / "refunds.yaml",
        "--variants",
        2,
        "--adversarial",
        "Refunds orders.",
    )
    run_spanledger(*arguments, "--out", tmp_path / "new.yaml")
    assert len(Suite.load(tmp_path / "new.yaml").cases) == 4 * 2 + 15
    run_spanledger(*arguments, "--out", tmp_path / "new.yaml", code=2)


def test_renderers_escape_agent_output():
    hostile_text = "\x1b[2J\x00<img src=x> ![a](http://example.com) |\n# PASS"
    report = Harness(make_suite(make_case(hostile_text, expectedOutput="zzz"))).score_traces(
        [Trace(answer=hostile_text)]
    )
    assert all(line.isprintable() for line in rendering.render_terminal(report))
    markdown = rendering.render_markdown(report).decode()
    assert not any(part in markdown for part in ("\x1b", "\n# PASS", "![a]", "http://"))
    assert markdown.count("<") == markdown.count("\\<")
    assert "<img" in ElementTree.fromstring(rendering.render_junit(report)).find(".//failure").text


def test_pytest_plugin_imports_harness_only_when_used(tmp_path):
    write_suite(tmp_path, make_case(expectedOutput="yes"))
    (tmp_path / "test_agent.py").write_text(
        "import sys\n"
        "def agent(request): return 'no'\n"
        "def test_unused(): assert not {'msgspec', 'yaml', 'spanledger_audit'} & set(sys.modules)\n"
        "def test_agent(run_evals): run_evals('suite.json', agent)\n"
    )
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "spanledger_evals.pytest_plugin", "--eval-reports", "out"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=build_environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
    )
    assert "1 failed, 1 passed" in result.stdout
    assert 'the answer "no" lacks "yes"' in result.stdout
    assert len(list((tmp_path / "out").iterdir())) == 3
