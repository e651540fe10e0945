"""Applies erasures to events that arrive after their run or person was erased.

Such an event still gets a leaf, so that a resend is deduplicated, and a retirement follows it in the same
commit. Its erased parts are never written to disk, unless a hold covers them.
"""

from collections import defaultdict
from collections.abc import Sequence

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.events import Identities
from spanledger_audit.model.leaves import (
    ALL_PARTS,
    DEDUP_KEY_SLICE,
    NS_PER_SECOND,
    RUN_TAG_SLICE,
    TRACE_TAG_SLICE,
    EntryParts,
    decode_part,
    parse_leaf,
)
from spanledger_audit.model.log_state import LogState
from spanledger_audit.model.run_tags import TaggedRun
from spanledger_audit.retention.erasure import (
    PERSONAL_PARTS,
    ErasureSelection,
    LogErasureResult,
    add_run_erasure,
    get_erasable_parts,
)
from spanledger_audit.retention.person_search import iter_identity_names
from spanledger_audit.retention.retirement import add_retirements
from spanledger_audit.retention.run_scope import find_erasable_run, find_other_run_traces, is_run_link
from spanledger_audit.store.appender import LogAppender, StoredParts
from spanledger_audit.store.schema import get_segment_table

LATE_EVENT_REASON = "arrived after the erasure"

# position in the batch -> the index of the erasure, and the parts that it erases
type _LateEvents = dict[int, tuple[int, EntryParts]]


def add_filtered_entries(
    store: LogAppender,
    secrets: TenantSecrets,
    leaves: Sequence[bytes],
    parts: Sequence[StoredParts],
    now: int,
) -> None:
    """Append the entries like `store.add_entries`, but without the parts that an erasure covers."""
    log_state, start = store.log_state, store.size
    updated_runs = _find_updated_runs(store, leaves)
    late_events = _find_events_of_erased_people(log_state, secrets, leaves, parts)
    late_events |= _find_events_of_erased_runs(log_state, updated_runs, leaves)
    if not late_events:
        store.add_entries(leaves, parts)
        return
    filtered_parts = list(parts)
    for position, (_, erased_parts) in late_events.items():
        facts = None if EntryParts.FACTS in erased_parts else parts[position][0]
        filtered_parts[position] = (facts, None, None)
    store.add_entries(leaves, filtered_parts)
    selection = ErasureSelection(store, LogErasureResult(), secrets.compute_tag)
    parts_by_erasure: dict[int, dict[int, int]] = defaultdict(dict)
    dropped_count = 0
    for position, (erasure_index, erased_parts) in late_events.items():
        index = start + position
        if selection.is_held(parse_leaf(leaves[position])):
            query = (
                f"UPDATE {get_segment_table(index)} SET facts = ?, identities = ?, vault = ? WHERE idx = ?"
            )
            store.connection.execute(query, (*parts[position], index))
        else:
            parts_by_erasure[erasure_index][index] = erased_parts
            dropped_count += erased_parts == ALL_PARTS
    if dropped_count:
        store.set_state_value("dropped", (store.get_state_value("dropped") or 0) + dropped_count)
    for run in updated_runs.values():
        # Erase the earlier events of its new traces.
        erase_by_tags(store, secrets, run, False, now, LATE_EVENT_REASON)
    for erasure_index, parts_by_index in parts_by_erasure.items():
        add_retirements(store, parts_by_index, erasure_index, now, "", LATE_EVENT_REASON)


def _find_updated_runs(store: LogAppender, leaves: Sequence[bytes]) -> dict[bytes, TaggedRun]:
    """Return the erased runs to which `leaves` link new traces, by run tag."""
    log_state = store.log_state
    updated_runs: dict[bytes, TaggedRun] = {}
    for leaf_bytes in leaves:
        run_tag = leaf_bytes[RUN_TAG_SLICE]
        if run_tag in log_state.erased_runs and (erased_run := log_state.find_erased_run(run_tag)):
            leaf = parse_leaf(leaf_bytes)
            if is_run_link(leaf):
                trace_leaves = (
                    parse_leaf(data) for data in leaves if data[TRACE_TAG_SLICE] == leaf.trace_tag
                )
                if find_other_run_traces(store, run_tag, {leaf.trace_tag}, trace_leaves):
                    continue
            run = updated_runs.get(run_tag) or TaggedRun(
                run_tag, erased_run.run.declared, set(erased_run.run.traces)
            )
            run.update_from_leaf(leaf)
            if run != erased_run.run:
                updated_runs[run.tag] = run
    return updated_runs


def _find_events_of_erased_runs(
    log_state: LogState, updated_runs: dict[bytes, TaggedRun], leaves: Sequence[bytes]
) -> _LateEvents:
    erased_runs = log_state.erased_runs
    new_traces = {
        trace_tag: erased_runs[run.tag] for run in updated_runs.values() for trace_tag in run.traces
    }
    late_events = {}
    for position, leaf_bytes in enumerate(leaves):
        trace_tag, run_tag = leaf_bytes[TRACE_TAG_SLICE], leaf_bytes[RUN_TAG_SLICE]
        if run_tag in erased_runs or trace_tag in erased_runs or trace_tag in new_traces:
            for erased_run in (
                *erased_runs.get(run_tag, ()),
                *erased_runs.get(trace_tag, ()),
                *new_traces.get(trace_tag, ()),
            ):
                if updated_runs.get(erased_run.run.tag, erased_run.run).includes_leaf(parse_leaf(leaf_bytes)):
                    late_events[position] = (erased_run.erasure_index, ALL_PARTS)
    return late_events


def _find_events_of_erased_people(
    log_state: LogState, secrets: TenantSecrets, leaves: Sequence[bytes], parts: Sequence[StoredParts]
) -> _LateEvents:
    """Match only events dated before the erasure: what a person does after it is new evidence."""
    if not log_state.erased_people:
        return {}
    latest_erasure_seconds = (
        max(erasure.received for erasure in log_state.erased_people.values()) // NS_PER_SECOND
    )
    late_events = {}
    for position, leaf_bytes in enumerate(leaves):
        if int.from_bytes(leaf_bytes[DEDUP_KEY_SLICE][:4]) <= latest_erasure_seconds:
            for name in iter_identity_names(decode_part(parts[position][1], Identities) or Identities()):
                erasure = log_state.erased_people.get(secrets.compute_person_tag(name))
                if erasure and parse_leaf(leaf_bytes).event_time <= erasure.received:
                    late_events[position] = (erasure.index, PERSONAL_PARTS)
    return late_events


def erase_by_tags(
    store: LogAppender, secrets: TenantSecrets, run: TaggedRun, partial: bool, now: int, reason: str
) -> None:
    """Erase the events of `run` without knowing its id, or add traces to its existing erasure."""
    erased_run = store.log_state.find_erased_run(run.tag)
    known_traces = erased_run.run.traces if erased_run else set()
    run, run_leaves = find_erasable_run(
        store, run.tag, set(), run.traces | known_traces, declared=run.declared
    )
    result = LogErasureResult()
    selection = ErasureSelection(store, result, secrets.compute_tag)
    selection.select_parts(
        {index: get_erasable_parts(leaf) for index, leaf in run_leaves.items() if leaf.is_event}
    )
    partial = erased_run.partial if erased_run else partial or bool(result.held)
    erasure_index = add_run_erasure(store, run, run.traces - known_traces, partial, now, "", reason)
    add_retirements(store, selection.selected_parts, erasure_index, now, "", reason)
