"""Tests the join of a stored log through a spill file."""

import pytest

from spanledger_audit.evidence import join
from spanledger_audit.evidence.scan.stream import join_stored
from spanledger_audit.evidence.scan.verified import check_verified
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_audit.store.reader import EntryFilter
from spanledger_audit.verify import open_verified_rows
from spanledger_common.errors import InconclusiveError, UnavailableError


@pytest.mark.parametrize(
    "where",
    [
        EntryFilter(target='ü"\\'),
        EntryFilter(tool="rm", actor="ann"),
        EntryFilter(service="coder", since=20 * NS_PER_SECOND),
        EntryFilter(since=10 * NS_PER_SECOND, until=11 * NS_PER_SECOND),
    ],
)
def test_join_stored_prefilter_keeps_matching_runs(ledger, where):
    call_fields = {"trace_id": "matching", "call_id": "c"}
    ledger.add_event(time=10 * NS_PER_SECOND, tool="rm", source="span", actor="ann", **call_fields)
    ledger.add_event(
        time=20 * NS_PER_SECOND, source="log", service="coder", targets=('/a/ü"\\b',), **call_fields
    )
    ledger.add_event(time=5 * NS_PER_SECOND, tool="rm", trace_id="other")
    assert list(join_stored(ledger.reader, where)) == join(ledger.reader.iter_events())[1:]
    [event] = ledger.reader.iter_events(where)
    assert where.matches_entry(event)


def test_spill_file_error_is_not_reported_as_corruption(ledger, monkeypatch):
    ledger.add_event()
    monkeypatch.setattr("spanledger_common.spill_file.MAX_MEMORY_BYTES", 1)
    monkeypatch.setattr("tempfile.tempdir", str(ledger.base_directory / "absent"))
    with pytest.raises(UnavailableError, match="set TMPDIR"):
        list(join_stored(ledger.reader))
    with pytest.raises(InconclusiveError, match="set TMPDIR"):
        check_verified([open_verified_rows(ledger.directory, None)])
