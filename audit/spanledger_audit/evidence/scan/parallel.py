"""Joins and checks partitions in worker processes, if there is enough data to justify starting them.

A worker sees only its own partitions, so it cannot find a decision that was made outside a run. It defers a
partition that needs one, and the parent process joins that partition after all workers have finished.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple, NoReturn

from spanledger_audit.events import RecordedEvent
from spanledger_audit.evidence.checks.checker import CheckReport, RunChecker, RunFilter, check
from spanledger_audit.evidence.checks.rules import Rules
from spanledger_audit.evidence.joining.runs import join_partition
from spanledger_audit.evidence.scan.partition_index import (
    BatchDecoder,
    DecisionIndex,
    Partition,
    PartitionIndex,
)
from spanledger_audit.verify.parallel import WorkerPoolGetter
from spanledger_common.spill_file import SpillFile

PARALLEL_MIN_BYTES = 24 << 20  # with less in the spill file, the calling process does all the work
TASK_BYTES = 4 << 20  # the target size of the partitions in one worker task


class _TaskResult(NamedTuple):
    checker: RunChecker
    decision_index: DecisionIndex  # of all the task's partitions, including the deferred ones
    deferred_partitions: list[Partition]


class _ExternalLookupError(Exception):
    """Aborts a worker's join of a partition that needs a decision from outside a run."""


def check_partitions(
    partition_index: PartitionIndex, get_pool: WorkerPoolGetter, rules: Rules, run_filter: RunFilter
) -> CheckReport:
    """Return the result of `check` for all runs in `partition_index`. `run_filter` must be picklable."""
    if partition_index.size_bytes < PARALLEL_MIN_BYTES:
        return check(partition_index.iter_runs(), rules, run_filter)
    checker, decision_index = RunChecker(rules, run_filter), DecisionIndex()
    deferred_partitions: list[Partition] = []
    run_task = partial(_run_task, partition_index.spill_file, partition_index.decode_batch, rules, run_filter)
    for result in get_pool().map_requests(partial(run_task, task) for task in _iter_tasks(partition_index)):
        checker.merge_results(result.checker)
        decision_index.merge_index(result.decision_index)
        deferred_partitions += result.deferred_partitions
    partition_index.decision_index = decision_index
    for run in chain.from_iterable(map(partition_index.load_runs, deferred_partitions)):
        checker.add_run(run)
    return checker.build_report()


def _iter_tasks(partition_index: PartitionIndex) -> Iterator[list[Partition]]:
    """Yield lists of partitions, each with at least TASK_BYTES except the last."""
    partitions: list[Partition] = []
    size_bytes = 0
    for partition in partition_index.iter_partitions():
        partitions.append(partition)
        size_bytes += sum(length for _, length in partition)
        if size_bytes >= TASK_BYTES:
            yield partitions
            partitions, size_bytes = [], 0
    yield partitions


def _run_task(
    spill_file: SpillFile,
    decode_batch: BatchDecoder,
    rules: Rules,
    run_filter: RunFilter,
    partitions: list[Partition],
) -> _TaskResult:
    """In a worker, join and check `partitions`, and index their citable decisions."""
    result = _TaskResult(RunChecker(rules, run_filter), DecisionIndex(), [])
    for partition in partitions:
        records: list[RecordedEvent] = []
        for offset, length in partition:
            batch = decode_batch(spill_file.read(offset, length))
            result.decision_index.add_batch((offset, length), batch)
            records += batch
        try:
            runs = join_partition(records, _reject_lookup)
        except _ExternalLookupError:
            result.deferred_partitions.append(partition)
        else:
            for run in runs:
                result.checker.add_run(run)
    return result


def _reject_lookup(decision_id: str, tag: bytes) -> NoReturn:
    raise _ExternalLookupError
