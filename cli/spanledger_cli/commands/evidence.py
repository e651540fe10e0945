"""The commands that join events into runs: `audit effects`, `audit check`, `run list` and `run show`."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from spanledger_audit.evidence.checks.checker import NO_RULES
from spanledger_audit.evidence.scan.verified import check_verified, join_verified, load_verified_run_tree
from spanledger_audit.evidence.selection import is_named
from spanledger_audit.verify import UnionVerifier
from spanledger_cli.options import create_filter_options, define_command, export_options, get_single_key
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.run_timeline import (
    format_action,
    format_decision,
    format_duration,
    format_run_timeline,
)
from spanledger_cli.output.terminal import (
    ProgressReporter,
    format_count,
    print_line,
    print_notice,
    truncate_to_seconds,
)
from spanledger_cli.session import Session
from spanledger_common.errors import InconclusiveError, RefusedError
from spanledger_server.operations import evidence
from spanledger_server.operations.audit import EventFilterArguments
from spanledger_server.results.evidence import (
    CheckResult,
    EffectRow,
    RunDetail,
    RunRow,
    build_check_result,
    build_run_detail,
)

EFFECT_COLUMNS = ("time", "agent", "tool", "status", "decision", "run_id", "what")
RUN_COLUMNS = ("start", "took", "service", "agent", "state", "outcome", "effects", "denials", "run_id")
FINDING_COLUMNS = ("kind", "run_id", "tool", "records", "message")

type Paths = tuple[Path, ...]
type Keys = tuple[str, ...]


@define_command()
@export_options
@create_filter_options()
def list_effects(session: Session, paths: Paths, keys: Keys, partial: bool, **filters: Any) -> None:
    """Events that report the same call are joined. Paused and denied calls are omitted.

    Each PATH is a collector's export. Exports are verified first, and need no data directory.
    """
    with ProgressReporter("Reading") as progress:
        if paths or keys:
            event_filter = _validate_filters(filters).to_filter()
            runs = join_verified(
                _open_exports(paths, keys, partial).iter_verified_rows(progress), event_filter
            )
            rows = evidence.build_effect_rows(
                (run for run in runs if not event_filter.run or is_named(run, event_filter.run)), event_filter
            )
        else:
            rows = session.call_operation(evidence.list_effects, progress, **filters)
        session.print_rows(
            rows if session.as_json else map(_build_effect_table_row, rows),
            EFFECT_COLUMNS,
            empty_message="No effects match.",
        )


def _build_effect_table_row(row: EffectRow) -> dict[str, object]:
    values = (
        truncate_to_seconds(row.time),
        row.actor or row.agent or row.service,
        row.tool,
        row.status,
        format_decision(row),
        row.run_id,
        format_action(row),
    )
    return dict(zip(EFFECT_COLUMNS, values, strict=True))


@define_command()
@export_options
@create_filter_options()
def check_effects(session: Session, paths: Paths, keys: Keys, partial: bool, **filters: Any) -> None:
    """Each PATH is a collector's export. Exports need no data directory, and are checked with the rules
    recorded in them.

    The log is verified first. The exit code is 1 if verification fails or there is a finding,
    and 3 if an effect is unjudged, or another collector's log is missing.
    """
    with ProgressReporter("Verifying") as progress:
        if paths:
            logs = _open_exports(paths, keys, partial).iter_verified_rows(progress)
            event_filter = _validate_filters(filters).to_filter()
            result = build_check_result(*check_verified(logs, None, event_filter), rules_logged=True)
        else:
            result = session.call_one(evidence.check_evidence, progress, key=get_single_key(keys), **filters)
    if not result.rules_logged:
        session.call_one(evidence.record_rules)
    session.print_rows(result.findings, FINDING_COLUMNS)
    _print_check_summary(result)
    if any(not finding.reason for finding in result.findings):
        raise click.exceptions.Exit(RefusedError.exit_code)
    if result.findings or (result.missing_logs and not partial):
        raise click.exceptions.Exit(InconclusiveError.exit_code)


def _open_exports(paths: Paths, keys: Keys, partial: bool) -> UnionVerifier:
    if not paths or not all(path.is_dir() for path in paths):
        raise click.UsageError("PATH must be a directory, created by `audit export`")
    return UnionVerifier(paths, keys, partial=partial)


def _validate_filters(options: dict[str, Any]) -> EventFilterArguments:
    try:
        return EventFilterArguments(**{name: value for name, value in options.items() if value is not None})
    except ValueError as error:
        raise click.UsageError(str(error)) from error


def _print_check_summary(result: CheckResult) -> None:
    unjudged_count = sum(bool(finding.reason) for finding in result.findings)
    finding_count = len(result.findings) - unjudged_count
    totals = f"{format_count(finding_count, 'finding')} in {format_count(result.runs, 'run')}"
    print_notice(f"{totals}. Effects and declared commits checked: {result.effects:,}.")
    if result.unjudged:
        reasons = ", ".join(
            f"{count:,} {reason.replace('_', ' ')}" for reason, count in result.unjudged.items()
        )
        print_notice(
            f"{format_count(sum(result.unjudged.values()), 'effect')} could not be judged: {reasons}."
        )
    unlinked_count = sum(finding.reason == "decision_not_linked" for finding in result.findings)
    if rule_count := unjudged_count - unlinked_count:
        print_notice(
            f"A rule could apply to {format_count(rule_count, 'unjudged effect')}, so the check cannot"
            " pass. Send the missing telemetry, or list trusted commands in rules.trusted_commands."
        )
    if unlinked_count:
        print_notice(
            f"A policy engine may have denied {format_count(unlinked_count, 'call')}, so the check cannot"
            " pass. Send each decision with the trace and the call id of its call."
        )
    if result.unknown_runs:
        print_notice(f"Unknown, because records were retired: {format_count(result.unknown_runs, 'run')}.")
    if result.missing_logs:
        print_notice(
            f"Not checked, since no collector has it: the tenant's log {' and '.join(result.missing_logs)}. "
            "Pass the export of every log, or --partial to continue without it."
        )
    print_notice(
        f"Rules: {'none' if result.rules_digest == NO_RULES.compute_digest() else result.rules_digest}"
    )


@define_command()
@create_filter_options()
def list_runs(session: Session, **filters: Any) -> None:
    """A run is listed if one of its events matches every filter."""
    with ProgressReporter("Reading") as progress:
        rows = session.call_operation(evidence.list_runs, progress, **filters)
        session.print_rows(
            rows if session.as_json else map(_build_run_table_row, rows),
            RUN_COLUMNS,
            empty_message="No runs match.",
        )


def _build_run_table_row(row: RunRow) -> dict[str, object]:
    values = (
        truncate_to_seconds(row.start),
        format_duration(row.duration),
        row.service,
        row.agent,
        row.state,
        row.outcome,
        row.effects,
        row.denials,
        row.run_id,
    )
    return dict(zip(RUN_COLUMNS, values, strict=True))


@define_command()
@click.argument("run", metavar="ID")
@export_options
def show_run(session: Session, run: str, paths: Paths, keys: Keys, partial: bool) -> None:
    """ID is a run id, or the id of one of its traces or sessions. Delegated runs are shown after it.

    Each PATH is a collector's export. Exports are verified first, and need no data directory.
    """
    if paths or keys:
        with ProgressReporter("Verifying") as progress:
            run_tree, rules = load_verified_run_tree(
                _open_exports(paths, keys, partial).iter_verified_rows(progress), run
            )
        details: Iterable[RunDetail] = (
            build_run_detail(joined_run, rules, time.time_ns()) for joined_run in run_tree
        )
    else:
        details = session.call_operation(evidence.show_run, run=run)
    for run_index, detail in enumerate(details):
        if session.as_json:
            print_json(detail)
        else:
            for line in ([""] if run_index else []) + list(format_run_timeline(detail)):
                print_line(line)
