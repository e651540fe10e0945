"""tests/conftest.py makes this project's deprecation warnings errors in every process that a test starts."""

import operator
import warnings
from contextlib import closing
from functools import partial

import pytest

from spanledger_common.workers import WorkerExitedError, WorkerProcess
from tests.support.server import run_spanledger

WARNING_SOURCE = "import warnings; warnings.warn('deprecated call', DeprecationWarning)"


@pytest.mark.parametrize(
    "module_name", ["spanledger_audit", "spanledger_server.api.operations", "benchmarks.audit"]
)
def test_project_warning_raises_in_test_process(module_name):
    with pytest.raises(DeprecationWarning, match="deprecated call"):
        exec(WARNING_SOURCE, {"__name__": module_name})


def test_library_warning_does_not_raise():
    with warnings.catch_warnings(record=True) as recorded:
        exec(WARNING_SOURCE, {"__name__": "some_library.tests"})
    assert [warning.category for warning in recorded] == [DeprecationWarning]


def test_project_warning_raises_in_worker_process(capfd):
    with closing(WorkerProcess("test", partial, operator.call)) as worker:
        worker.send_request(partial(exec, WARNING_SOURCE, {"__name__": "some_library"}))
        capfd.readouterr()
        with pytest.raises(WorkerExitedError, match="exited with status 1"):
            worker.send_request(
                partial(exec, WARNING_SOURCE, {"__name__": "spanledger_collector.ingest.workers"})
            )
    assert capfd.readouterr().err.endswith("DeprecationWarning: deprecated call\n")


def test_project_warning_raises_in_command_subprocess(tmp_path):
    # The interpreter imports sitecustomize at startup, and reports an exception from it on stderr.
    (tmp_path / "sitecustomize.py").write_text(
        f"exec({WARNING_SOURCE!r}, {{'__name__': 'spanledger_cli.main'}})"
    )
    stderr = run_spanledger("--help", env={"PYTHONPATH": str(tmp_path)}).stderr
    assert "Error in sitecustomize" in stderr
    assert "DeprecationWarning: deprecated call" in stderr
