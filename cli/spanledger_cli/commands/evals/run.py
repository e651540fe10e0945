"""The commands that produce and compare results: `eval run`, `score`, `compare`, `baseline` and `results`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from spanledger_cli.commands.evals import options as eval_options
from spanledger_cli.commands.evals import reporting, setup
from spanledger_cli.commands.evals.options import (
    DIRECTORY,
    OUTPUT_FILE,
    POSITIVE_INT,
    POSITIVE_SECONDS,
    SUITE_PATH,
    create_eval_option,
)
from spanledger_cli.options import EXISTING_FILE, create_filter_options, define_command
from spanledger_cli.output.terminal import ProgressReporter, print_notice, truncate_to_seconds
from spanledger_cli.session import Session
from spanledger_evals.cases.suite import Suite
from spanledger_evals.output_files import write_file
from spanledger_evals.results import gate, rendering
from spanledger_evals.results.model import Report
from spanledger_evals.traces.trial import Trace
lazy from spanledger_analysis.reports.selection import MAX_LIMIT
lazy from spanledger_evals.traces.stored_runs import add_usage
lazy from spanledger_server.operations import evals
lazy from spanledger_server.operations.reports import query_report


@define_command()
@click.argument("suite", type=SUITE_PATH, required=False)
@click.option(
    "--set", "set_name", metavar="SET[@VERSION]", help="Run this set instead of SUITE. Implies --audit."
)
@eval_options.agent_options
@create_eval_option(
    "--repeats", "The number of trials per case.", type=POSITIVE_INT, default=1, show_default=True
)
@eval_options.timeout_option
@create_eval_option("--total-timeout", "The timeout of the whole run in seconds.", type=POSITIVE_SECONDS)
@create_eval_option(
    "--confirm-trials", "Retest each suspected regression with this many new trials.", type=POSITIVE_INT
)
@create_eval_option("--record", "Record model and tool calls into this directory.", type=DIRECTORY)
@create_eval_option("--upstream", "The real model's URL, for --record.", metavar="URL", default="")
@create_eval_option(
    "--pin", "Add this to each recording's manifest.", "pins", metavar="NAME=VALUE", multiple=True
)
@create_eval_option("--replay", "Replay model and tool calls from this directory.", type=DIRECTORY)
@create_eval_option("--nearest", "If a call matches no recording, replay the closest one.", is_flag=True)
@eval_options.selection_options
@eval_options.scoring_options
@eval_options.gate_options
@eval_options.report_options
def run_suite(session: Session, suite: Path | None, set_name: str | None, **options: Any) -> None:
    """SUITE is a case file or a directory.

    With several agents and no --baseline, the first agent is the baseline for the others.
    """
    if bool(suite) == bool(set_name):
        raise click.UsageError("pass either SUITE or --set")
    agents = setup.build_agents(options)
    reporting.check_output_paths(options, [suite, options["baseline"]], len(agents))
    if options["record"] and len(agents) > 1:
        raise click.UsageError(f"--record supports one agent at a time, got {len(agents)}")
    harness_keys = ("repeats", "timeout", "total_timeout", "record", "upstream", "replay", "nearest")
    if suite:
        cases = Suite.load(suite)
    else:
        options["audit"] = True
        names = [name for name, _ in agents]
        cases = setup.fetch_pinned_suite(
            session, str(set_name), agents=names, partial=setup.has_case_filter(options)
        )
    harness = setup.build_harness(
        cases,
        options,
        pins=setup.parse_key_values(options["pins"]),
        **{name: options[name] for name in harness_keys},
    )
    first_is_baseline = len(agents) > 1 and not harness.baseline
    reports: list[Report] = []
    for name, agent in agents:
        with ProgressReporter(f"trials of {name}") as progress:
            baseline = reports[0] if first_is_baseline and reports else harness.baseline
            agent_harness = dataclasses.replace(harness, baseline=baseline, progress=progress)
            reports.append(agent_harness.run(agent, name=name, comparisons=len(agents) - first_is_baseline))
    reporting.publish_reports(session, reports, options)
    reporting.exit_with_verdict(reports[first_is_baseline:])


@define_command()
@click.argument("suite", type=SUITE_PATH)
@click.argument("files", nargs=-1, type=EXISTING_FILE)
@create_filter_options("from", "to", "run", "service")
@create_eval_option(
    "--purpose", "Read stored runs' content from the vault, and log this as the reason.", metavar="TEXT"
)
@create_eval_option("--name", "The agent's name in reports.", default="recorded runs")
@eval_options.selection_options
@eval_options.scoring_options
@eval_options.gate_options
@eval_options.report_options
def score_runs(session: Session, suite: Path, files: tuple[Path, ...], **options: Any) -> None:
    """FILES are OTLP files. Without FILES, stored runs are scored.

    A run's spanledger.task.id attribute selects its case.
    """
    filters = {name: options[name] for name in ("start", "end", "run", "service", "purpose") if options[name]}
    if files and filters:
        raise click.UsageError("--from, --to, --run, --service and --purpose are for stored runs, not files")
    reporting.check_output_paths(options, [suite, options["baseline"], *files])
    with ProgressReporter("reading and scoring") as progress:
        harness = setup.build_harness(Suite.load(suite), options, progress=progress)
        if files:
            traces = harness.read_traces(files)
        else:
            operation = evals.reveal_traces if options["purpose"] else evals.list_traces
            traces = list(
                session.call_operation(operation, tasks=[case.id for case in harness.cases], **filters)
            )
            constraint_types = {constraint.type for case in harness.cases for constraint in case.constraints}
            if constraint_types & {"MAX_TOKENS", "MAX_COST_USD"}:  # only these need ClickHouse
                _fetch_usage(session, traces)
        reports = [harness.score_traces(traces, name=options["name"])]
    reporting.publish_reports(session, reports, options)
    reporting.exit_with_verdict(reports)


def _fetch_usage(session: Session, traces: list[Trace]) -> None:
    """Add token counts and costs to `traces`, from the usage report."""
    run_filter = traces[0].run_id if len(traces) == 1 else None
    rows: list[dict[str, Any]] = []
    while page := list(
        session.call_operation(
            query_report, name="usage", by="run", run=run_filter, limit=MAX_LIMIT, offset=len(rows)
        )
    ):
        rows += page
        if len(page) < MAX_LIMIT:
            break
    add_usage(traces, rows)


@define_command()
@click.argument("baseline", type=EXISTING_FILE)
@click.argument("candidates", nargs=-1, required=True, type=EXISTING_FILE)
@eval_options.gate_options
@eval_options.report_options
def compare_results(session: Session, baseline: Path, candidates: tuple[Path, ...], **options: Any) -> None:
    """BASELINE and CANDIDATES are files from --report-json or `eval baseline`.

    Each candidate's own gate settings apply, unless an option overrides them.
    """
    reporting.check_output_paths(options, [baseline, *candidates], len(candidates))
    baseline_report = Report.load(baseline)
    reports = [
        gate.apply_gate(report, setup.build_gate(report.gate, options), baseline_report, len(candidates))
        for report in map(Report.load, candidates)
    ]
    reporting.publish_reports(session, reports, options)
    reporting.exit_with_verdict(reports)


@click.command()
@click.argument("result", type=EXISTING_FILE)
@click.argument("destination", type=OUTPUT_FILE)
def pin_baseline(result: Path, destination: Path) -> None:
    """Copies RESULT to DESTINATION, without answers or reasons. No other command changes a baseline."""
    report = Report.load(result)
    if destination.exists():
        Report.load(destination)  # raises unless it is a result, so no other file is overwritten
    write_file(destination, rendering.render_json(report.strip_content()))
    print_notice(
        f"pinned {report.agent}: {report.summary.pass_rate.estimate:.1%} over {report.summary.cases} cases"
    )


@define_command()
def list_results(session: Session) -> None:
    entries = session.call_operation(evals.list_results)
    rows = (
        {
            "index": entry.index,
            "received": truncate_to_seconds(entry.received),
            "by": entry.by,
            "suite": entry.result.suite,
            "agent": entry.result.agent,
            "verdict": entry.result.verdict,
            "pass_rate": f"{entry.result.summary.pass_rate.estimate:.1%}",
        }
        for entry in entries
    )
    columns = ("index", "received", "by", "suite", "agent", "verdict", "pass_rate")
    session.print_rows(
        entries if session.as_json else rows, columns, empty_message="No result has been recorded."
    )
