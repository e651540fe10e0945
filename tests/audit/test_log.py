import pickle
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import Raw

from spanledger_audit.crypto.secrets import TenantSecrets, ensure_secrets
from spanledger_audit.events import Identities, RecordedEvent
from spanledger_audit.log import AppendResult, AuditLog
from spanledger_audit.store.database import MAX_PROBED_TAGS
from spanledger_audit.store.reader import EntryFilter, LogReader
from spanledger_audit.store.schema import INDEX_BLOCK_ENTRIES
from spanledger_audit.verify import verified_events, verify_store
from spanledger_common.errors import (
    CorruptDataError,
    InconclusiveError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from tests.support.ledger import ADMIN, ADMIN_KWARGS, START_NS


def test_new_log_verifies_and_lists_unchecked_properties(ledger):
    verdict = verify_store(ledger.directory)
    assert (verdict.status, verdict.size, verdict.intact, verdict.exit_code) == ("ok", 1, 1, 0)
    assert [line.partition(":")[0] for line in verdict.unchecked] == ["the key", "rollback"]
    assert ledger.verify_log(checkpoint=ledger.reader.get_checkpoint().encode()).unchecked == []


def test_reader_returns_appended_event(ledger):
    ledger.add_event(
        "one", actor="agent-7", tool="rm", trace_id="t1", session_id="s1", attributes={"note": "é\n"}
    )
    (event,) = ledger.reader.iter_events()
    assert (event.index, event.received, event.facts.attributes) == (1, START_NS, {"note": "é\n"})
    assert event.identities == Identities(subject="collector", actor="agent-7")
    assert (event.trace_tag, event.run_tag) == (
        ledger.reader.compute_tag("t1"),
        ledger.reader.compute_tag("s1"),
    )
    assert ledger.first_key.startswith(f"{event.origin}+")


def test_append_skips_duplicates_in_any_batching_and_after_restart(ledger):
    first, second = ledger.make_keyed_event(), ledger.make_keyed_event()
    pair = (ledger.make_keyed_event()[0], ledger.make_keyed_event()[1] + ledger.make_keyed_event()[1])
    assert ledger.log.append_events([first, pair, first]) == AppendResult(3, 1, [2])
    ledger.add_events(INDEX_BLOCK_ENTRIES)  # moves those dedup keys from memory to the table
    assert ledger.log.append_events([pair, second]) == AppendResult(1, 2, [0])
    checkpoint = ledger.reader.get_checkpoint()
    ledger.reopen_log()
    assert ledger.log.append_events([first, second]) == AppendResult(0, 2, [0, 1])
    assert (ledger.reader.get_checkpoint(), ledger.reader.get_duplicate_count()) == (checkpoint, 5)
    assert ledger.log.size == ledger.reader.get_size() == INDEX_BLOCK_ENTRIES + 5
    ledger.assert_verifies()


def test_append_deduplicates_record_across_index_blocks(ledger):
    ledger.add_events(INDEX_BLOCK_ENTRIES - 2)
    keyed_events = (ledger.make_keyed_event()[0], ledger.make_keyed_event()[1] + ledger.make_keyed_event()[1])
    ledger.log.append_events([keyed_events])
    ledger.add_events(INDEX_BLOCK_ENTRIES)
    assert ledger.log.append_events([keyed_events]).stored_count == 0
    assert ledger.verify_log().status == "ok"


def test_received_time_never_decreases(ledger):
    ledger.add_event()
    ledger.advance_clock(-1)
    ledger.add_event()
    assert [event.received for event in ledger.reader.iter_events()] == [START_NS, START_NS]


@pytest.mark.parametrize("padding", [0, INDEX_BLOCK_ENTRIES])
def test_run_filter_includes_its_traces_and_excludes_other_runs(ledger, padding):
    ledger.add_event("early", trace_id="t1")
    ledger.add_event("named", trace_id="t1", run_id="run")
    ledger.add_event("session only", trace_id="t1", session_id="chat")
    ledger.add_event("other run", trace_id="t1", run_id="other")
    ledger.add_event("other trace", trace_id="t2")
    ledger.add_events(padding, trace_id="t3")
    ledger.add_event("traceless", run_id="run")
    assert ledger.get_event_ids(run="run") == ["early", "named", "session only", "traceless"]
    assert ledger.get_event_ids(run="chat") == ["early", "session only"]
    assert ledger.get_event_ids(run="t2") == ["other trace"]
    assert ledger.get_event_ids(run="unknown") == []
    assert [
        event.index for event in ledger.reader.find_events_by_tag([ledger.reader.compute_tag("run")])
    ] == [2, 6 + padding]


@pytest.mark.parametrize("absent_tag_count", [10_000, MAX_PROBED_TAGS])
def test_find_events_by_tag_returns_each_event_once_in_order(ledger, absent_tag_count):
    for number in range(20):
        ledger.add_event(str(number), trace_id=f"trace {number}", run_id=f"run {number}")
    ledger.add_events(INDEX_BLOCK_ENTRIES, trace_id="unrelated")
    tags = [
        ledger.reader.compute_tag(f"{kind} {number}") for kind in ("trace", "run") for number in range(20)
    ]
    tags += (ledger.reader.compute_tag(f"absent {number}") for number in range(absent_tag_count))
    first = next(ledger.reader.iter_events())
    events = ledger.reader.find_events_by_tag(tags, exclude=[(first.origin, first.index), ("another log", 2)])
    assert [event.facts.event_id for event in events] == [str(number) for number in range(1, 20)]


@pytest.mark.parametrize("padding", [0, INDEX_BLOCK_ENTRIES])
def test_find_decisions_by_id_before_and_after_erasure(ledger, padding):
    ledger.add_event("asked", type="policy", decision_id="d", run_id="run")
    approval_index = ledger.add_event(
        "answered", type="approval", decision_id="d", trace_id="desk", content=b"{}"
    )
    ledger.add_event("another", type="approval", decision_id="e", run_id="d")
    ledger.add_event("only cites it", decision_id="d", run_id="run")
    ledger.add_events(padding, trace_id="t")
    assert [event.facts.event_id for event in ledger.reader.find_decisions(["d"])] == ["asked", "answered"]
    assert ledger.get_event_ids(run="d") == ["another"]
    assert len(ledger.log.reveal_content([approval_index], by=ADMIN, purpose="a case")) == 1
    ledger.assert_verifies()

    ledger.log.erase_run("run", **ADMIN_KWARGS)
    assert [bool(event.facts) for event in ledger.reader.find_decisions(["d"])] == [False, True]
    assert verify_store(ledger.directory).status == "ok"


def test_iter_events_applies_filters_and_ranges(ledger):
    ledger.add_event("a", actor="ann", service="ops", tool="rm", targets=("s3://logs/1",), time=10**18)
    ledger.add_event("b", agent="planner", service="web", tool="ls", time=10**18 + 5)
    for where, expected in [
        ({"actor": "ann"}, ["a"]),
        ({"actor": "planner"}, ["b"]),
        ({"service": "web"}, ["b"]),
        ({"tool": "rm", "target": "logs"}, ["a"]),
        ({"tool": "ls", "target": "logs"}, []),
        ({"since": 10**18 + 5}, ["b"]),
        ({"until": 10**18 + 5}, ["a"]),
        ({"event_id": "b"}, ["b"]),
    ]:
        assert ledger.get_event_ids(**where) == expected, where
    assert [event.index for event in ledger.reader.iter_events(start=2, stop=99)] == [2]


def test_records_are_signed_and_listed_separately_from_events(ledger):
    ledger.add_event(run_id="run")
    index = ledger.log.append_record("eval.result", {"raw": Raw(b'{\n"passed": 3}')}, by=ADMIN, run="run")
    ledger.log.record_access("read", {"count": 1}, by="auditor@example.com")
    (record,) = ledger.reader.iter_records("eval.result")
    assert (record.index, record.category, record.body, record.by) == (
        index,
        "record",
        {"raw": {"passed": 3}},
        ADMIN,
    )
    assert [entry.kind for entry in ledger.reader.iter_records()] == ["genesis", "eval.result", "read"]
    assert [
        isinstance(entry, RecordedEvent) for entry in ledger.reader.iter_entries(EntryFilter(run="run"))
    ] == [True, False]
    with pytest.raises(InvalidInputError, match="not a valid record kind"):
        ledger.log.append_record("Free text", {}, by=ADMIN)
    ledger.assert_verifies()


def test_verdict_lists_peer_keys(ledger, tmp_path):
    with AuditLog.open_or_create(tmp_path / "other", tmp_path / "other-keys") as other:
        ledger.log.peer_sync.add_peer_keys([other.reader.get_verifier_key()])
        assert ledger.verify_log().peer_keys == (other.reader.get_verifier_key(),)


def test_append_is_safe_with_concurrent_appends_and_verification(ledger):
    batches = [[ledger.make_keyed_event() for _ in range(20)] for _ in range(30)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(ledger.log.append_events, batches + batches)
        assert {ledger.verify_log().status for _ in range(5)} == {"ok"}
        assert sum(result.stored_count for result in results) == 600
    assert len(list(verified_events(ledger.directory))) == 600


def test_other_process_reads_without_keys_or_heavy_imports(ledger):
    program = (
        "import sys, pathlib; from spanledger_audit import verify; from spanledger_audit.store import reader;"
        "path = pathlib.Path(sys.argv[1]);"
        "print(reader.LogReader(path).get_verifier_key(), verify.verify_store(path).status);"
        "assert not {'grpc', 'chdb', 'httpx', 'opentelemetry'} & set(sys.modules)"
    )
    shutil.rmtree(ledger.keys_directory)
    output = subprocess.check_output([sys.executable, "-c", program, ledger.directory], text=True)
    assert output.split() == [ledger.first_key, "ok"]


def test_files_are_private_and_log_has_no_signing_key(ledger):
    files = [*ledger.keys_directory.iterdir(), *ledger.directory.iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert not ledger.contains_text("PRIVATE+KEY")


def test_secrets_are_picklable_and_hidden_from_repr():
    secrets = TenantSecrets.generate_secrets()
    assert {pickle.loads(pickle.dumps(secrets))} == {secrets}
    assert repr(secrets) == f"TenantSecrets({secrets.fingerprint})"
    assert secrets.compute_tag("run") != TenantSecrets.generate_secrets().compute_tag("run")


def test_second_writer_and_closed_writer_are_rejected(ledger):
    with pytest.raises(UnavailableError, match="already open"):
        AuditLog.open_or_create(ledger.directory, ledger.keys_directory)
    ledger.log.close()
    with pytest.raises(UnavailableError, match="closed"):
        ledger.add_event()


@pytest.mark.parametrize("pattern", ["secrets", "signing-*"])
def test_open_does_not_recreate_missing_key(ledger, pattern):
    (path,) = ledger.keys_directory.glob(pattern)
    moved_path = path.rename(ledger.base_directory / "moved")
    with pytest.raises(UnavailableError, match=path.name):
        ledger.reopen_log()
    moved_path.rename(path)
    ledger.reopen_log()
    assert ledger.add_event() == 1


@pytest.mark.parametrize("pattern", ["keys/secrets", "keys/signing-*", "log"])
def test_append_fails_while_required_file_is_missing(ledger, pattern):
    (path,) = ledger.base_directory.glob(pattern)
    moved_path = path.rename(ledger.base_directory / "moved")
    with pytest.raises(UnavailableError, match=path.name):
        ledger.log.append_events([ledger.make_keyed_event()])
    assert path.name in str(ledger.log.get_write_error())
    moved_path.rename(path)
    assert (ledger.log.get_write_error(), ledger.add_event()) == (None, 1)
    ledger.assert_verifies()


def test_open_rejects_different_secrets(ledger):
    (ledger.keys_directory / "secrets").unlink()
    ensure_secrets(ledger.keys_directory)
    with pytest.raises(UnavailableError, match="not those"):
        ledger.reopen_log()


def test_open_does_not_recreate_deleted_log(ledger):
    ledger.log.close()
    shutil.rmtree(ledger.directory)
    with pytest.raises(CorruptDataError, match="is missing"):
        ledger.reopen_log()
    with pytest.raises(NotFoundError):
        LogReader(ledger.directory)


def test_open_rejects_newer_store_version(ledger):
    ledger.execute_sql("PRAGMA user_version = 2")
    with pytest.raises(InconclusiveError, match="newer"):
        ledger.reopen_log()
    assert ledger.verify_log().exit_code == 3


def test_reveal_content_requires_purpose_and_logs_access(ledger):
    vault_index, plain_index = ledger.add_event(content=b"the whole prompt"), ledger.add_event()
    assert not ledger.contains_text("the whole prompt")
    assert ledger.reader.find_in_vault([vault_index, plain_index]) == {vault_index}
    with pytest.raises(InvalidInputError, match="purpose"):
        ledger.log.reveal_content([vault_index], by=ADMIN, purpose=" ")
    with pytest.raises(NotFoundError):
        ledger.log.reveal_content([plain_index], by=ADMIN, purpose="incident")
    (revealed,) = ledger.log.reveal_content([vault_index, plain_index], by=ADMIN, purpose="incident")
    assert (revealed.index, revealed.content, revealed.classification) == (
        vault_index,
        b"the whole prompt",
        "secret",
    )
    (access,) = ledger.reader.iter_records("reveal")
    assert (access.by, access.body) == (ADMIN, {"purpose": "incident", "indexes": [vault_index]})
    ledger.assert_verifies()


def test_hold_methods_reject_invalid_arguments(ledger):
    for hold in ({"run": ""}, {"run": "run", "since": 1}, {"since": 2, "until": 1}):
        with pytest.raises(InvalidInputError):
            ledger.log.add_hold(**hold, **ADMIN_KWARGS)
    with pytest.raises(InvalidInputError, match="Unicode"):
        ledger.log.add_hold(by=ADMIN, reason="\udcff")
    with pytest.raises(NotFoundError):
        ledger.log.release_hold(0, **ADMIN_KWARGS)
    assert ledger.reader.get_size() == 1
