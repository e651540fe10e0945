"""The `eval canary`, `eval health` and `eval dismiss` commands."""

from collections.abc import Iterator
from typing import Any

import click

from spanledger_cli.commands.evals import options as eval_options
from spanledger_cli.options import compose_decorators, create_filter_options, define_command, family_option
from spanledger_cli.output.rows import print_json, print_rows
from spanledger_cli.output.terminal import format_count, print_line, print_notice
from spanledger_cli.session import Session
from spanledger_evals.curation.health import HealthReport
from spanledger_evals.results.model import EXIT_CODES
from spanledger_server.operations import releases

production_options = compose_decorators(create_filter_options("from", "to", "service"), family_option)


@define_command()
@click.argument("baseline")
@click.argument("candidate")
@production_options
@eval_options.verdict_options
def check_canary(session: Session, on_inconclusive: Any, **options: Any) -> None:
    """BASELINE and CANDIDATE are versions as shown in reports. The verdict is recorded in the audit log."""
    report = session.call_one(releases.check_canary, **options)
    if session.as_json:
        print_json(report)
    else:
        for version, runs in (
            (report.baseline, report.baseline_runs),
            (report.candidate, report.candidate_runs),
        ):
            print_line(f"{version}: {runs.passes:,} of {format_count(runs.trials, 'run')} passed")
        if change := report.difference:
            bounds = f"{change.low * 100:+.1f} to {change.high * 100:+.1f}"
            print_line(
                f"like for like: {change.estimate * 100:+.1f} points ({bounds}), p = {report.p_value:.2g}"
            )
        for line in ("", report.verdict, *(f"  {reason}" for reason in report.reasons)):
            print_line(line)
    raise click.exceptions.Exit(
        EXIT_CODES[(report.verdict == "INCONCLUSIVE" and on_inconclusive) or report.verdict]
    )


@define_command()
@click.argument("result", type=int)
@eval_options.reason_option
def dismiss_result(session: Session, **options: Any) -> None:
    """RESULT is an index from `eval results`.

    The verdict is unchanged, and `eval health` counts it as a false alarm.
    """
    index = session.call_one(releases.dismiss_result, **options)
    print_notice(f"recorded in the audit log as entry {index}")


@define_command()
@production_options
def show_health(session: Session, **options: Any) -> None:
    report = session.call_one(releases.get_harness_health, **options)
    if session.as_json:
        print_json(report)
        return
    for name, value in _format_metrics(report):
        print_line(f"{name:<18} {value}")
    for title, rows, columns in (
        ("Incidents with no case in a set", report.missed, ("cluster", "runs", "title")),
        ("Flaky cases", report.flaky, ("suite", "case_id", "mixed", "repeated")),
        ("Unstable verifiers", report.unstable_verifiers, ("verifier", "rechecks", "flips")),
        ("Proposed", report.proposals, ("set", "case_id", "action", "reason")),
    ):
        if rows:
            print_line()
            print_line(title)
            print_rows(rows, columns, as_json=False)


def _format_metrics(report: HealthReport) -> Iterator[tuple[str, str]]:
    """Yield the label and the formatted value of each metric in `report`."""
    runs = f"{report.caught_runs:,} of {format_count(report.incident_runs, 'run')}"
    yield "incidents caught", f"{report.caught:,} of {format_count(report.incidents, 'cluster')}, with {runs}"
    yield (
        "false alarms",
        f"{report.false_alarms:,} of {report.alarms:,} FAIL, in {format_count(report.results, 'result')}",
    )
    if report.results:
        yield (
            "time to a result",
            f"P50 {report.result_seconds_p50:,.1f} s, P95 {report.result_seconds_p95:,.1f} s",
        )
    if report.approval_seconds_p50 is not None:
        yield "time to approval", f"P50 {report.approval_seconds_p50 / 3600:,.1f} h"
    yield "awaiting review", format_count(report.waiting, "candidate")
    yield "sets", ", ".join(f"{count} {purpose}" for purpose, count in report.sets.items()) or "none"
