"""Verifies stores or exports, then joins and checks the same bytes that were verified.

The rows are spilled as the verifier reads them, so a later change to a log cannot affect the result. Every
function here raises CorruptDataError if a log does not verify.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import msgspec

from spanledger_audit.evidence.checks.checker import NO_RULES, CheckReport
from spanledger_audit.evidence.checks.findings import Finding
from spanledger_audit.evidence.checks.rules import Rules
from spanledger_audit.evidence.lookup import select_run_by_name, select_runs_by_name
from spanledger_audit.evidence.model import Run
from spanledger_audit.evidence.scan.batches import pack_batches, unpack_batch
from spanledger_audit.evidence.scan.parallel import check_partitions
from spanledger_audit.evidence.scan.partition_index import PartitionIndex
from spanledger_audit.evidence.selection import collect_names, is_named, run_matches
from spanledger_audit.store.reader import MATCH_ALL, EntryDecoder, EntryFilter, NonEventEntry
from spanledger_audit.verify import VerifiedRows
from spanledger_audit.verify.parallel import WorkerPoolGetter, open_worker_pool
from spanledger_common.errors import InconclusiveError, UnavailableError
from spanledger_common.spill_file import SpillFile


class _RulesRecord(msgspec.Struct):
    rules: Rules


def check_verified(
    logs: Iterable[VerifiedRows], rules: Rules | None = None, where: EntryFilter = MATCH_ALL
) -> tuple[CheckReport, Rules]:
    """Check the runs in `logs` that match `where`, and return the report and the rules that were applied.

    If `rules` is None, the latest rules recorded in any of `logs` apply. The time range and tool of `where`
    also filter the findings, but not the counts. Raises InconclusiveError if the check cannot finish.
    """
    run_filter = None if where == MATCH_ALL else partial(_is_run_selected, where)
    try:
        with _verify_and_index(logs) as (partition_index, get_pool, rules_entry):
            if rules is None:
                rules = _parse_rules(rules_entry)
            report = check_partitions(partition_index, get_pool, rules, run_filter)
    except UnavailableError as error:  # its exit code is the same as that for findings
        raise InconclusiveError(str(error)) from error
    report.findings = [finding for finding in report.findings if _is_finding_selected(where, finding)]
    report.unjudged_effects = [
        finding for finding in report.unjudged_effects if _is_finding_selected(where, finding)
    ]
    return report, rules


def join_verified(logs: Iterable[VerifiedRows], where: EntryFilter = MATCH_ALL) -> Iterator[Run]:
    """Verify all `logs`, then yield the runs that may match `where`, as `PartitionIndex.iter_runs` does."""
    with _verify_and_index(logs) as (partition_index, _, _):
        yield from partition_index.iter_runs(where)


def load_verified_run_tree(logs: Iterable[VerifiedRows], name: str) -> tuple[list[Run], Rules]:
    """Return the run that `name` identifies followed by its descendants, and the latest recorded rules.

    `name` is a run, trace or session id. Each level of delegation joins all partitions again.
    """
    with _verify_and_index(logs) as (partition_index, _, rules_entry):
        root_run = select_run_by_name(
            [run for run in partition_index.iter_runs() if is_named(run, name)], name
        )
        runs_by_id, visited_names = {root_run.id: root_run}, {root_run.id}
        while (
            pending_names := {child for run in runs_by_id.values() for child in run.children} - visited_names
        ):
            visited_names |= pending_names
            candidates: dict[str, list[Run]] = {child_name: [] for child_name in sorted(pending_names)}
            for run in partition_index.iter_runs():
                for child_name in pending_names & collect_names(run):
                    candidates[child_name].append(run)
            for child_name, named_runs in candidates.items():
                for run in select_runs_by_name(named_runs, child_name):
                    runs_by_id.setdefault(run.id, run)
        return list(runs_by_id.values()), _parse_rules(rules_entry)


@contextmanager
def _verify_and_index(
    logs: Iterable[VerifiedRows],
) -> Iterator[tuple[PartitionIndex, WorkerPoolGetter, NonEventEntry | None]]:
    """Yield an index of the events in `logs`, workers sharing its spill file, and the latest rules entry."""
    decoders: list[EntryDecoder] = []
    rules_entries: list[NonEventEntry] = []
    with closing(SpillFile()) as spill_file, open_worker_pool(spill_file) as get_pool:
        partition_index = PartitionIndex(spill_file, partial(unpack_batch, decoders))
        for decoder_index, log in enumerate(logs):
            with log as (decoder, map_chunks):
                decoders.append(decoder)
                for chunk in map_chunks(partial(pack_batches, spill_file, decoder_index, decoder), get_pool):
                    chunk.add_to_index(partition_index)
                    rules_entries += chunk.rules_entries
        rules_entry = max(rules_entries, key=lambda entry: (entry.received, entry.index), default=None)
        yield partition_index, get_pool, rules_entry


def _is_run_selected(where: EntryFilter, run: Run) -> bool:
    return (not where.run or is_named(run, where.run)) and run_matches(run, where)


def _is_finding_selected(where: EntryFilter, finding: Finding) -> bool:
    return where.covers_time(finding.time) and where.tool in ("", finding.tool)


def _parse_rules(entry: NonEventEntry | None) -> Rules:
    if entry is None:
        return NO_RULES
    try:
        return msgspec.convert(entry.body, _RulesRecord).rules
    except msgspec.ValidationError as error:
        raise InconclusiveError(f"the rules in entry {entry.index} cannot be decoded: {error}") from error
