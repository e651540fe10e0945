"""The `eval set` commands, which manage versioned sets of cases and run sealed sets."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import click
from msgspec import to_builtins

from spanledger_cli.commands.evals import options as eval_options
from spanledger_cli.commands.evals import reporting, setup
from spanledger_cli.commands.evals.options import FRACTION, POSITIVE_INT, SUITE_PATH
from spanledger_cli.options import define_command
from spanledger_cli.output.rows import print_json, print_table
from spanledger_cli.output.terminal import (
    ProgressReporter,
    format_count,
    print_line,
    print_notice,
    truncate_to_seconds,
)
from spanledger_cli.session import Session
from spanledger_evals.cases.suite import Suite
from spanledger_evals.curation.steps import Feedback, Purpose
from spanledger_evals.results.model import EXIT_CODES
from spanledger_server.operations import case_sets, ignore_progress
from spanledger_server.results.audit import format_rfc3339
lazy from spanledger_evals import Harness

COLUMNS = ("set", "purpose", "status", "version", "cases", "uses")

set_argument = click.argument("name", metavar="SET")


def _print_sets(session: Session, rows: Iterable[case_sets.CaseSetSummary], empty_message: str = "") -> None:
    session.print_rows(rows if session.as_json else map(_build_table_row, rows), COLUMNS, empty_message)


def _build_table_row(summary: case_sets.CaseSetSummary) -> dict[str, object]:
    case_set = summary.set
    budget = f" of {case_set.terms.uses}" if case_set.terms and not case_set.exposure else ""
    return {
        "set": case_set.name,
        "purpose": case_set.purpose,
        "status": summary.status,
        "version": case_set.version,
        "cases": summary.cases,
        "uses": f"{len(case_set.uses)}{budget}",
    }


@define_command()
@set_argument
@click.option(
    "--purpose", required=True, type=click.Choice(get_args(Purpose)), help="Determines who can read the set."
)
def create_set(session: Session, name: str, purpose: str) -> None:
    _print_sets(session, session.call_operation(case_sets.create_set, set=name, purpose=purpose))


@define_command()
def list_sets(session: Session) -> None:
    _print_sets(session, session.call_operation(case_sets.list_sets), "There are no sets.")


@define_command()
@set_argument
def show_set(session: Session, name: str) -> None:
    summary = session.call_one(case_sets.list_sets, set=name)
    _print_sets(session, [summary])
    if session.as_json:
        return
    case_set = summary.set
    if case_set.exposure:
        print_line(f"No longer sealed, since entry {case_set.exposure.index}: {case_set.exposure.reason}")
    elif case_set.terms:
        print_line(
            "Terms: " + ", ".join(f"{key} {value}" for key, value in to_builtins(case_set.terms).items())
        )
    print_line()
    print_table(
        ("case", "added_in", "retired_in", "reason"),
        (
            (
                member.case.case_id,
                member.added,
                member.retired,
                "its run was erased" if member.erased else member.reason,
            )
            for member in case_set.members
        ),
    )
    print_line()
    print_table(
        ("use", "time", "by", "version", "agents", "verdict"),
        (
            (
                use.record.index,
                truncate_to_seconds(format_rfc3339(use.record.time)),
                use.record.by,
                use.version,
                use.agents or "(export)",
                use.feedback and use.feedback.verdict,
            )
            for use in case_set.uses
        ),
    )


@define_command()
@set_argument
@click.argument("cases", metavar="[ID]...", nargs=-1)
@click.option(
    "--from-set", "source", metavar="SET", help="Treat each ID as a case of this set instead of a candidate."
)
@click.option("--file", type=SUITE_PATH, help="A file or directory of cases that are not from production.")
def add_cases(session: Session, name: str, file: Path | None, **options: Any) -> None:
    """Creates a new version of the set."""
    case_file = Suite.load(file).to_case_file() if file else None
    _print_sets(session, session.call_operation(case_sets.add_cases, set=name, file=case_file, **options))


@define_command()
@set_argument
@click.argument("cases", metavar="ID...", nargs=-1, required=True)
@eval_options.reason_option
def retire_cases(session: Session, name: str, **options: Any) -> None:
    """Creates a new version of the set. Earlier versions keep the cases."""
    _print_sets(session, session.call_operation(case_sets.retire_cases, set=name, **options))


@define_command()
@click.argument("name", metavar="SET[@VERSION]")
@eval_options.out_option
def export_set(session: Session, name: str, out: Path | None) -> None:
    """An export counts as a use of the set."""
    suite = setup.fetch_pinned_suite(session, name)
    case_file = suite.to_case_file()
    case_file.name = suite.name
    reporting.output_case_file(session, case_file, out)


@define_command()
@set_argument
@click.option("--uses", type=POSITIVE_INT, help="The maximum number of uses. Defaults to 1.")
@click.option(
    "--feedback",
    type=click.Choice(["verdict", "rate", "cases"]),
    help="How much of a result is revealed. Defaults to verdict.",
)
@click.option(
    "--stop",
    type=click.Choice(["first-pass", "first-fail", "budget"]),
    help="When the set stops accepting uses. Defaults to first-pass.",
)
@click.option(
    "--repeats", type=POSITIVE_INT, help="The number of trials per case in each use. Defaults to 1."
)
@click.option("--min-pass-rate", type=FRACTION, help="The minimum pass rate for a PASS. Defaults to 1.")
def seal_set(session: Session, name: str, **terms: Any) -> None:
    """Neither the terms nor the cases can change afterwards."""
    explicit_terms = {key: value for key, value in terms.items() if value is not None}
    _print_sets(session, session.call_operation(case_sets.seal_set, set=name, terms=explicit_terms))


@define_command()
@set_argument
@eval_options.reason_option
def expose_set(session: Session, name: str, reason: str) -> None:
    """The set permanently becomes a validation set."""
    _print_sets(session, session.call_operation(case_sets.expose_set, set=name, reason=reason))


@define_command()
@set_argument
@eval_options.agent_options
@eval_options.parallel_option
@eval_options.timeout_option
def run_sealed_set(session: Session, name: str, **options: Any) -> None:
    """A use is consumed as soon as it starts, so test the agent on another set first."""
    agent_name, agent = setup.build_single_agent(options)
    settings = setup.load_tenant_settings()
    inputs = session.call_one(case_sets.start_use, set=name, agent=agent_name)
    remaining_uses = format_count(inputs.uses_left, "use")
    print_notice(f"use {inputs.use} of {inputs.suite.name} has started, and leaves {remaining_uses}")
    with ProgressReporter("trials") as progress:
        harness_options = {key: options[key] for key in ("parallel", "timeout")}
        harness = Harness(
            inputs.suite, repeats=inputs.terms.repeats, progress=progress, **harness_options, **settings
        )
        trials = harness.run_unscored(agent)
    # These failures were observed locally, so printing them reveals nothing about the hidden checks.
    if failures := [trial.failure for trial in trials if trial.failure]:
        failed_trials = format_count(len(failures), "trial")
        print_notice(f"{failed_trials} gave no answer, the first with this {': '.join(failures[0])}")
    feedback = session.call_one(
        case_sets.finish_use, ignore_progress, set=name, use=inputs.use, trials=trials
    )
    if session.as_json:
        print_json(feedback)
    else:
        _print_feedback(feedback)
    raise click.exceptions.Exit(EXIT_CODES[feedback.verdict])


def _print_feedback(feedback: Feedback) -> None:
    print_table(
        ("case", "passes", "trials"),
        ((case_id, *counts) for case_id, counts in (feedback.cases or {}).items()),
    )
    if rate := feedback.pass_rate:
        print_line(f"pass rate {rate.estimate:.1%} (95% interval {rate.low:.1%} to {rate.high:.1%})")
    print_line(feedback.verdict)
