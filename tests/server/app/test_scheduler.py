import threading

from spanledger_common.errors import UnavailableError
from spanledger_server.app import scheduler


def test_job_error_is_logged_once_and_not_during_shutdown(caplog):
    stop, calls = threading.Event(), []

    def raise_error():
        calls.append(1)
        if len(calls) < 3:
            raise UnavailableError("ClickHouse is down")
        stop.set()
        raise UnavailableError("the process has exited")

    scheduler._run_job(scheduler.PeriodicJob("export", raise_error, 0, 0), stop)
    assert caplog.messages == ["export failed: ClickHouse is down"]


def test_blocked_job_does_not_delay_another():
    has_run = threading.Event()
    jobs = [
        scheduler.PeriodicJob("blocked", lambda: has_run.wait(60), 60, 0),
        scheduler.PeriodicJob("other", has_run.set, 60, 0.05),
    ]
    with scheduler.run_periodic_jobs(jobs):
        assert has_run.wait(10)
