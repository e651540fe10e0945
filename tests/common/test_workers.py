import functools
import operator
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from spanledger_audit.model.leaves import CorruptEntryError
from spanledger_common.errors import InconclusiveError, UnavailableError
from spanledger_common.versions import check_format_version
from spanledger_common.workers import WorkerExitedError, WorkerPool, WorkerProcess
from tests.support.server import wait_until


def create_worker(function=operator.call, *arguments, **options):
    """Return a worker whose handler is `function`. By default each request is a function to call."""
    return WorkerProcess("test", functools.partial, function, *arguments, **options)


@pytest.fixture
def worker():
    with closing(create_worker()) as worker:
        yield worker


def test_worker_starts_on_first_call_and_is_reused(worker):
    assert worker.pid is None
    assert worker.send_request(os.getpid) == worker.send_request(os.getpid) == worker.pid != os.getpid()


def test_request_passes_payloads(worker):
    assert worker.send_request(operator.add, b"ab", b"cd") == b"abcd"


def test_request_raises_handler_error_and_keeps_process(worker):
    pid = worker.send_request(os.getpid)
    with pytest.raises(InconclusiveError, match="version 2"):
        worker.send_request(functools.partial(check_format_version, "the file", 2, 1))
    assert worker.send_request(os.getpid) == pid


def test_request_reports_exit_status_and_restarts(worker):
    pid = worker.send_request(os.getpid)
    with pytest.raises(WorkerExitedError, match="the test process exited with status 7"):
        worker.send_request(functools.partial(os._exit, 7))
    assert worker.send_request(os.getpid) != pid


def test_send_request_raises_error_whose_constructor_has_several_parameters(worker):
    pid = worker.send_request(os.getpid)
    source = "from spanledger_audit.model import leaves; raise leaves.CorruptEntryError(7, 'is missing')"
    with pytest.raises(CorruptEntryError, match=r"^entry 7 is missing$") as raised:
        worker.send_request(functools.partial(exec, source, {}))
    assert raised.value.index == 7
    assert worker.send_request(os.getpid) == pid


def test_close_during_request_reports_that_process_was_stopped(worker, tmp_path):
    marker_path = tmp_path / "started"
    source = f"import time; open({str(marker_path)!r}, 'w').close(); time.sleep(60)"
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(worker.send_request, functools.partial(exec, source, {}))
        wait_until(marker_path.exists)
        worker.close()
        assert str(reply.exception(30)) == "the test process has been stopped"


def test_timeout_kills_process(worker):
    pid = worker.send_request(os.getpid)
    with pytest.raises(WorkerExitedError, match=r"timed out after 0\.1 seconds"):
        worker.send_request(functools.partial(time.sleep, 60), timeout=0.1)
    assert not psutil.pid_exists(pid)


def test_close_interrupts_call_and_rejects_later_calls(worker):
    worker.send_request(os.getpid)
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(worker.send_request, functools.partial(time.sleep, 60))
        worker.close()
        assert isinstance(reply.exception(30), UnavailableError)
    with pytest.raises(UnavailableError, match="has been stopped"):
        worker.send_request(os.getpid)


def test_worker_ignores_sigint_and_sigterm(worker):
    pid = worker.send_request(os.getpid)
    os.kill(pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)
    assert worker.send_request(os.getpid) == pid


def test_unexpected_exception_is_written_to_output_path(tmp_path):
    with (
        closing(create_worker(int, output_path=tmp_path / "log")) as worker,
        pytest.raises(WorkerExitedError),
    ):
        worker.send_request("not a number")
    assert "ValueError" in (tmp_path / "log").read_text()


def test_busy_worker_exits_when_parent_is_killed():
    script = (
        "import functools, operator, os, time; from spanledger_common.workers import WorkerProcess;"
        "worker = WorkerProcess('test', functools.partial, operator.call);"
        "print(worker.send_request(os.getpid), flush=True);"
        "worker.send_request(functools.partial(time.sleep, 60))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        status_path = Path(f"/proc/{int(parent.stdout.readline())}/status")
        assert status_path.exists()
        parent.kill()

    def has_exited():
        try:
            return "zombie" in status_path.read_text()
        except OSError:
            return True

    wait_until(has_exited)


def test_map_requests_keeps_order():
    with closing(WorkerPool(2, lambda: create_worker(operator.neg))) as pool:
        assert list(pool.map_requests(range(50))) == [-number for number in range(50)]
