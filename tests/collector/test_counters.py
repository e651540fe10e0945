import pytest

from spanledger_collector.counters import IngestCounters
from spanledger_common.errors import InconclusiveError, UnavailableError


def test_counters_survive_restart(tmp_path):
    counters = IngestCounters(tmp_path / "counters.json")
    for _ in range(2):
        counters.record_audit_events("default", 3, 1)
        counters.save_counters()
    reloaded = IngestCounters(tmp_path / "counters.json").get_snapshot().tenants["default"]
    assert (reloaded.audit_events, reloaded.audit_duplicates) == (6, 2)


def test_counters_restart_from_zero_if_file_is_empty(tmp_path):
    (tmp_path / "counters.json").touch()
    assert IngestCounters(tmp_path / "counters.json").get_snapshot().tenants == {}


def test_write_error_is_logged_once_by_save_and_raised_by_erase(tmp_path, caplog):
    counters = IngestCounters(tmp_path / "counters.json")
    counters.record_audit_events("default", 1, 0)
    (tmp_path / "counters.json").mkdir()
    counters.save_counters()
    counters.save_counters()
    assert caplog.text.count("cannot save the ingest counters") == 1
    with pytest.raises(UnavailableError):
        counters.erase_matching_keys("default", ["run-1"])


def test_migration_from_version_1_keeps_counts_and_removes_prose_keys(tmp_path):
    path = tmp_path / "counters.json"
    path.write_text('{"version": 1, "tenants": {"a": {"spans": 7, "withheld": {"a.b": 1, "ask alice": 2}}}}')
    IngestCounters(path).save_counters()
    assert "alice" not in path.read_text() and '"version":2' in path.read_text()
    counters = IngestCounters(path).get_snapshot().tenants["a"]
    assert (counters.spans, counters.withheld) == (7, {"a.b": 1, "(others)": 2})


def test_counters_reject_newer_format(tmp_path):
    (tmp_path / "counters.json").write_text('{"version": 3, "tenants": []}')
    with pytest.raises(InconclusiveError, match="format version 3"):
        IngestCounters(tmp_path / "counters.json")
