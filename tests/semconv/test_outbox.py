import signal
import subprocess
import sys

import pytest

from spanledger_semconv import attributes as keys
from spanledger_semconv._outbox import queues
from spanledger_semconv.recorder import OutboxFull, Recorder
from tests.support.semconv import build_agent_environment

REJECTED_STATUS = 401  # the SDK's exporter does not retry this status, but the outbox must


def get_resource_versions(events):
    return [event.get(keys.RESOURCE_VERSION) for event in events]


def run_agent(sink, code, *arguments):
    header = "import os, sys\nfrom spanledger_semconv.recorder import Recorder\n"
    environment = build_agent_environment(sink.url, OTEL_SERVICE_NAME="child")
    return subprocess.run([sys.executable, "-c", header + code, *arguments], env=environment).returncode


@pytest.mark.parametrize("on_disk", [False, True])
def test_outbox_resends_identical_record_after_outage(sink, tmp_path, on_disk):
    sink.status = REJECTED_STATUS
    with Recorder(outbox=tmp_path if on_disk else None) as recorder:
        recorder.run().commit("v1")
        assert sink.request_received.wait(10)
        assert not recorder.flush(0.01)
        sink.status = 200
        assert recorder.flush()
    assert sink.events == sink.rejected_events[:1]
    assert not list(tmp_path.glob("*/*"))


def test_disk_outbox_recovers_events_and_started_effect_after_kill(sink, tmp_path):
    sink.status = REJECTED_STATUS
    code = """
with Recorder(outbox=sys.argv[1]).run() as run:
    run.commit("v1")
    with run.effect("delete_bucket"):
        os.kill(os.getpid(), 9)
"""
    assert run_agent(sink, code, tmp_path) == -signal.SIGKILL
    sink.status = 200
    assert Recorder(outbox=tmp_path).close()
    assert [event[keys.EVENT_TYPE] for event in sink.events] == ["run.start", "commit", "effect"]
    assert sink.events[2][keys.EVENT_STATUS] == "unknown"
    assert {event["resource"]["service.name"] for event in sink.events} == {"child"}


def test_disk_outbox_adopts_events_only_from_unlocked_directories(sink, tmp_path, caplog):
    sink.status = REJECTED_STATUS
    first, second = Recorder(outbox=tmp_path), Recorder(outbox=tmp_path)
    first.run().commit("v1")
    second.run().commit("v2")
    with Recorder(outbox=tmp_path) as live, live.run().effect("t", resource_version="v3"):
        assert not first.close(0)
        assert not second.close(0)
        assert "1 unacknowledged audit events remain in" in caplog.text
        sink.status = 200
        assert Recorder(outbox=tmp_path).close()
        assert set(get_resource_versions(sink.events)) == {"v1", "v2"}
    assert [event[keys.EVENT_STATUS] for event in sink.events if keys.EVENT_DURATION in event] == ["ok"]


def test_disk_outbox_skips_and_keeps_unreadable_events(sink, tmp_path, caplog):
    directory = tmp_path / "process-0"
    directory.mkdir()
    for name, data in {"0.event": "{", "1.event": '{"format": 2}', "2.partial": "{"}.items():
        (directory / name).write_text(data)
    with Recorder(outbox=tmp_path) as recorder:
        recorder.run().commit("v1")
    assert get_resource_versions(sink.events) == ["v1"]
    assert sorted(path.name for path in directory.iterdir()) == ["0.event", "1.event"]
    assert "unsupported event format 2 (expected 1)" in caplog.text


def test_full_memory_outbox_blocks_effect_and_loses_no_event(sink, monkeypatch):
    monkeypatch.setattr(queues, "MAX_MEMORY_BYTES", 5000)
    sink.status, executed_indexes = REJECTED_STATUS, []
    with Recorder() as recorder:
        run = recorder.run()
        with pytest.raises(OutboxFull):
            for index in range(100):
                with run.effect("t"):
                    executed_indexes.append(index)
        sink.status = 200
        assert recorder.flush()
        run.commit("v1")
    assert [event[keys.EVENT_SEQUENCE] for event in sink.events] == [*executed_indexes, len(executed_indexes)]


def test_close_reports_unfinished_effect_and_rejects_new_events(sink):
    with Recorder() as recorder:
        recorder.run().effect("t").__enter__()
    assert [event[keys.EVENT_STATUS] for event in sink.events] == ["unknown"]
    with pytest.raises(RuntimeError, match="closed"):
        recorder.run().commit("v1")


def test_forked_worker_has_own_sequence_and_flushes_at_exit(sink):
    code = """
import multiprocessing
run = Recorder().run()
run.commit("before")
worker = multiprocessing.get_context("fork").Process(target=run.commit, args=["worker"])
worker.start()
worker.join()
run.commit("after")
"""
    assert run_agent(sink, code) == 0
    assert sorted(get_resource_versions(sink.events)) == ["after", "before", "worker"]
    assert len({(event[keys.EVENT_PRODUCER], event[keys.EVENT_SEQUENCE]) for event in sink.events}) == 3
