"""Retires the parts that have expired under the retention policy."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched

from msgspec import Struct

from spanledger_audit.model.controls import (
    MAX_ITEMS_PER_ENTRY,
    SECONDS_PER_DAY,
    ClockConfirmation,
    Retirement,
    encode_control,
)
from spanledger_audit.model.entries import ProgressCallback, split_range, to_ranges
from spanledger_audit.model.leaves import BODY_PARTS, NS_PER_SECOND, RECEIVED_SLICE, EntryParts, parse_leaf
from spanledger_audit.model.log_state import LogState
from spanledger_audit.model.retention_rules import HoldIndex, RetentionSchedule
from spanledger_audit.retention.links import DelegationLinker
from spanledger_audit.retention.purge import purge_retired_parts
from spanledger_audit.store.appender import LogAppender
from spanledger_audit.store.database import SqliteStore, open_store
from spanledger_audit.store.schema import SEGMENT_ENTRIES
from spanledger_audit.store.writer import LogWriter
from spanledger_common.errors import RefusedError

MAX_CLOCK_JUMP_DAYS = 3


class LogRetirementResult(Struct):
    """What a retirement deleted, or in a dry run would delete."""

    records: int = 0
    vault: int = 0  # vault parts, deleted with their records or alone
    held: int = 0  # expired records that a hold kept
    entries: list[int] = []  # the retirement entries written


def split_into_batches[T](items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    """Split `items` into batches that each fit in one control entry."""
    return batched(items, MAX_ITEMS_PER_ENTRY, strict=False)


def add_retirements(
    store: LogAppender,
    parts_by_index: Mapping[int, int],
    authorizing_index: int,
    now: int,
    by: str,
    reason: str,
) -> list[int]:
    """Append retirement entries for `parts_by_index`, and return their indexes.

    `authorizing_index` is the index of the policy or erasure that allows them.
    """
    indexes_by_parts = defaultdict(list)
    for index in sorted(parts_by_index):
        indexes_by_parts[int(parts_by_index[index])].append(index)
    return [
        store.add_entry(encode_control(Retirement(authorizing_index, parts, ranges, now), by, reason), now)
        for parts in indexes_by_parts
        for ranges in split_into_batches(to_ranges(indexes_by_parts[parts]))
    ]


def get_suspension_reason(store: SqliteStore, now: int) -> str | None:
    """Return why automatic retirement is suspended, or None if it is not.

    `now` is compared with the time of the last retirement, which is stored even if nothing had expired.
    """
    days = (now - (store.get_state_value("clock") or now)) / (SECONDS_PER_DAY * NS_PER_SECOND)
    if abs(days) <= MAX_CLOCK_JUMP_DAYS:
        return None
    return (
        f"automatic retirement is suspended: the clock has moved by {days:+.0f} days since it last ran;"
        " if the clock is right, confirm it with `audit retire`"
    )


def _record_clock(writer: LogWriter, now: int, by: str, automatic: bool) -> None:
    """Store `now`. After a clock jump, refuse an `automatic` call, and log a manual one as confirmation."""
    with writer.lock:
        with writer.lock_store() as store:
            suspension_reason = get_suspension_reason(store, now)
        if suspension_reason and automatic:
            raise RefusedError(suspension_reason)
        with writer.begin_transaction() as store:
            if suspension_reason:
                store.add_entry(
                    encode_control(ClockConfirmation(store.get_state_value("clock"), now), by), now
                )
            store.set_state_value("clock", now)


class _ExpirySelector:
    """Selects the parts that have expired by `now` and are not held, and counts them in `result`."""

    def __init__(self, now: int, linker: DelegationLinker) -> None:
        self.now, self.linker = now, linker
        self.result = LogRetirementResult()
        self._holds, self._schedule = HoldIndex(linker.find_links), RetentionSchedule(linker.find_links)

    def scan_new_entries(self, store: SqliteStore, log_state: LogState) -> None:
        self._holds.scan_new_entries(store, log_state, store.size)
        self._schedule.scan_new_entries(store, log_state)

    def select_expired_entries(
        self, candidates: Sequence[tuple[int, bytes, int]], at_index: int
    ) -> dict[int, int]:
        expired_entries: dict[int, int] = {}
        for index, leaf_bytes, present_parts in candidates:
            leaf = parse_leaf(leaf_bytes)
            expired_parts = int(self._schedule.get_expired_parts(index, leaf, at_index, self.now))
            if not expired_parts & present_parts:
                continue
            if self._holds.find_covering_hold(leaf, at_index) is None:
                expired_entries[index] = expired_parts
                self.result.records += bool(expired_parts & present_parts & int(BODY_PARTS))
                self.result.vault += bool(present_parts & int(EntryParts.VAULT))
            else:
                self.result.held += 1
        return expired_entries


def retire_entries(
    writer: LogWriter, by: str, reason: str, dry_run: bool, automatic: bool, progress: ProgressCallback | None
) -> LogRetirementResult:
    """Implements AuditLog.retire_entries."""
    selector = _ExpirySelector(writer.clock(), DelegationLinker(writer.secrets.compute_tag))
    if not dry_run:
        purge_retired_parts(writer)
    if not writer.log_state.policies:
        return selector.result
    if not dry_run:
        _record_clock(writer, selector.now, by, automatic)
    # The slow scan runs without the writer's lock. Only entries appended meanwhile are scanned under it.
    with open_store(writer.directory, in_transaction=False) as snapshot:
        log_state = LogState.from_entries(snapshot)
        policy = log_state.policies[-1].control
        periods = [period for period in (policy.audit, policy.vault) if period is not None]
        cutoff_time = selector.now - min(periods) * NS_PER_SECOND if periods else -1
        for start, stop in split_range(0, snapshot.size, SEGMENT_ENTRIES):
            if int.from_bytes(snapshot.read_row(start)[1][RECEIVED_SLICE]) > cutoff_time:
                break
            if start == 0:
                selector.scan_new_entries(snapshot, log_state)
            rows = snapshot.read_present_parts(start, stop)
            candidates = [row for row in rows if int.from_bytes(row[1][RECEIVED_SLICE]) <= cutoff_time]
            if dry_run:
                selector.select_expired_entries(candidates, snapshot.size)
            elif candidates:
                _commit_retirements(writer, selector, candidates, by, reason)
            if progress:
                progress(stop, snapshot.size)
    if not dry_run:
        purge_retired_parts(writer)
    return selector.result


def _commit_retirements(
    writer: LogWriter, selector: _ExpirySelector, rows: Sequence[tuple[int, bytes, int]], by: str, reason: str
) -> None:
    with writer.begin_transaction() as store:
        selector.scan_new_entries(store, store.log_state)
        expired_entries, policy_index = (
            selector.select_expired_entries(rows, store.size),
            store.log_state.policies[-1].index,
        )
        if expired_entries:
            selector.linker.log_links(store, selector.now)
        selector.result.entries += add_retirements(
            store, expired_entries, policy_index, selector.now, by, reason
        )
