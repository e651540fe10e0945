"""The `eval candidate` commands, which take a production run through review to an approved case."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import click

from spanledger_cli.commands.evals import options as eval_options
from spanledger_cli.commands.evals import reporting, setup
from spanledger_cli.commands.evals.options import POSITIVE_INT, create_eval_option
from spanledger_cli.options import (
    EXISTING_FILE,
    create_filter_options,
    define_command,
    family_option,
    version_option,
)
from spanledger_cli.output.terminal import ProgressReporter, print_notice
from spanledger_cli.session import Session
from spanledger_evals.cases.suite import Suite
from spanledger_evals.curation.drafts import INPUT_PLACEHOLDER, get_single_case
from spanledger_evals.curation.state import Candidate, Stage
from spanledger_evals.results import rendering
from spanledger_server.operations import candidates, ignore_progress

COLUMNS = ("candidate", "stage", "source", "run", "content", "revision", "title")

candidate_argument = click.argument("candidate", metavar="ID")


def _print_candidates(session: Session, rows: Iterable[Candidate], empty_message: str = "") -> None:
    session.print_rows(rows if session.as_json else map(_build_table_row, rows), COLUMNS, empty_message)


def _build_table_row(candidate: Candidate) -> dict[str, object]:
    return {
        "candidate": candidate.id,
        "stage": candidate.stage,
        "source": candidate.origin.source,
        "run": candidate.origin.run,
        "content": _describe_content(candidate),
        "revision": candidate.revision,
        "title": candidate.origin.title,
    }


def _describe_content(candidate: Candidate) -> str:
    if candidate.case_entry_index:
        return "stored"
    return "in the vault" if candidate.origin.has_content else "needs input"


@define_command()
@create_filter_options("from", "to", "run", "service")
@version_option
@family_option
@click.option("--cluster", metavar="ID", help="Filter by a cluster from `failure clusters`.")
@click.option("--limit", type=POSITIVE_INT, help="The number of runs to select. Defaults to 30.")
@click.option(
    "--failures",
    type=click.IntRange(min=0),
    help="How many of them are failures or have findings. Defaults to a third.",
)
def collect_candidates(session: Session, **options: Any) -> None:
    """Failures and findings are sampled across their clusters. The other runs are the cleanest successes."""
    _print_candidates(
        session, session.call_operation(candidates.collect_candidates, **options), "There are no new runs."
    )


@define_command()
@click.option("--stage", type=click.Choice(get_args(Stage)), help="Filter by stage.")
def list_candidates(session: Session, stage: str | None) -> None:
    _print_candidates(
        session, session.call_operation(candidates.list_candidates, stage=stage), "There are no candidates."
    )


@define_command()
@candidate_argument
@eval_options.out_option
@click.option(
    "--purpose", metavar="TEXT", help="The reason for reading the vault, if the case is not cleaned yet."
)
def show_candidate(session: Session, candidate: str, out: Path | None, purpose: str | None) -> None:
    """Every read is recorded in the audit log."""
    case_file = session.call_one(candidates.read_case, candidate=candidate, purpose=purpose)
    reporting.output_case_file(session, case_file, out)
    if case_file.cases[0].input_conversation[0].content == INPUT_PLACEHOLDER:
        print_notice("the vault does not have this run's input: write it under inputConversation")


@define_command()
@candidate_argument
@click.argument("file", type=EXISTING_FILE)
@eval_options.agent_options
@create_eval_option("--repeats", "The number of trials.", type=POSITIVE_INT, default=3, show_default=True)
@eval_options.timeout_option
@create_eval_option(
    "--pin",
    "Record a part of the environment, such as a container image.",
    "pins",
    metavar="NAME=VALUE",
    multiple=True,
)
@eval_options.scoring_options
def reproduce_run(session: Session, candidate: str, file: Path, **options: Any) -> None:
    """Runs FILE on the version that was in production. At least one trial must match the run's outcome."""
    name, agent = setup.build_single_agent(options)
    suite, pins = Suite.load(file), setup.parse_key_values(options["pins"])
    get_single_case(candidate, suite.to_case_file())
    with ProgressReporter("trials") as progress:
        harness_options = {key: options[key] for key in ("repeats", "timeout")}
        harness = setup.build_harness(
            suite, options | {"include_pending": True}, progress=progress, **harness_options
        )
        report = harness.run(agent, name=name)
    for line in rendering.get_failure_reasons(report.cases[0]):
        print_notice(line)
    trials = report.cases[0].trials
    # A crash or timeout without telemetry does not count: the agent may never have started, for
    # example because its command was mistyped.
    failure_count = sum(
        trial.status == "fail" or (trial.status in ("crash", "timeout") and bool(trial.run_id))
        for trial in trials
    )
    counts = {"passed": report.cases[0].pass_count.passes, "failed": failure_count, "trials": len(trials)}
    _print_candidates(
        session,
        session.call_operation(
            candidates.record_reproduction,
            ignore_progress,
            candidate=candidate,
            agent=name,
            pins=pins,
            **counts,
        ),
    )


@define_command()
@candidate_argument
@click.argument("file", type=EXISTING_FILE)
def clean_candidate(session: Session, candidate: str, file: Path) -> None:
    """First remove private data that the filters cannot detect from FILE. It is filtered again and stored."""
    _print_candidates(
        session,
        session.call_operation(
            candidates.clean_candidate, candidate=candidate, file=Suite.load(file).to_case_file()
        ),
    )


@define_command()
@candidate_argument
@click.argument("file", type=EXISTING_FILE)
def label_candidate(session: Session, candidate: str, file: Path) -> None:
    """FILE is the cleaned case, with your checks and any referenceSolution."""
    _print_candidates(
        session,
        session.call_operation(
            candidates.label_candidate, candidate=candidate, file=Suite.load(file).to_case_file()
        ),
    )


@define_command()
@candidate_argument
@click.option(
    "--held-out",
    is_flag=True,
    help="Reserve the case for a validation or sealed set. Only approvers can then read it.",
)
@click.option("--revision", type=int, help="Fail if the candidate has changed since this revision.")
def approve_candidate(session: Session, **options: Any) -> None:
    """The person who labelled a case cannot approve it."""
    _print_candidates(session, session.call_operation(candidates.approve_candidate, **options))


@define_command()
@candidate_argument
@eval_options.reason_option
def reject_candidate(session: Session, **options: Any) -> None:
    _print_candidates(session, session.call_operation(candidates.reject_candidate, **options))
