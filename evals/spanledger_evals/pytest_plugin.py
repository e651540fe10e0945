"""The `run_evals` fixture. pytest loads this module in every project, so the harness is imported lazily."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

lazy from spanledger_evals.cases.suite import Suite
lazy from spanledger_evals.harness import Harness
lazy from spanledger_evals.output_files import write_file
lazy from spanledger_evals.results import rendering
lazy from spanledger_evals.results.model import Report

type EvalRunner = Callable[..., Report]


def __dir__() -> list[str]:
    """List only hooks and fixtures: pytest reads every listed name, which would resolve the lazy imports."""
    return ["pytest_addoption", "run_evals"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("spanledger").addoption(
        "--eval-reports", metavar="DIR", help="Write each eval's JSON, Markdown and JUnit reports to DIR."
    )


@pytest.fixture
def run_evals(request: pytest.FixtureRequest) -> EvalRunner:
    """`run_evals(suite, agent, baseline=None, **harness_options)` fails the test unless the gate passes."""

    def run_suite(
        suite: Suite | str | Path, agent: Any, baseline: str | Path | None = None, **options: Any
    ) -> Report:
        __tracebackhide__ = True
        if not isinstance(suite, Suite):
            suite = Suite.load(suite)
        report = Harness(suite, baseline=Report.load(baseline) if baseline else None, **options).run(agent)
        if output_directory := request.config.getoption("--eval-reports"):
            file_stem = re.sub(r"[^\w-]+", "-", f"{request.node.nodeid}-{report.suite}")
            for suffix, render_report in rendering.RENDERERS_BY_SUFFIX.items():
                write_file(Path(output_directory, file_stem + suffix), render_report(report))
        if report.exit_code:
            pytest.fail("\n".join(rendering.render_terminal(report)), pytrace=False)
        return report

    return run_suite
