"""The `failure` commands."""

from typing import Any

import click

from spanledger_analysis.attribution import (
    FAILURE_CLASS_DESCRIPTIONS,
    Attribution,
    Correction,
    FailureClass,
    FailureLabel,
)
from spanledger_cli.options import (
    compose_decorators,
    create_filter_options,
    define_command,
    family_option,
    version_option,
)
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import format_count, print_line, print_notice
from spanledger_cli.session import Session
from spanledger_server.operations import failures

CLUSTER_COLUMNS = ("cluster", "runs", "failure_class", "services", "versions", "title")
RUN_COLUMNS = ("run_id", "ended", "service", "version", "failure_class", "confidence", "cluster", "title")
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
FAILURE_CLASS_HELP = "\b\n" + "\n".join(
    f"{name:20} {description}" for name, description in FAILURE_CLASS_DESCRIPTIONS.items()
)

_filter_options = compose_decorators(
    create_filter_options("from", "to", "service"),
    version_option,
    family_option,
    click.option("--cluster", metavar="ID", help="Filter by cluster."),
    click.option(
        "--class",
        "failure_class",
        metavar="CLASS",
        help="Filter by failure class. '' matches unclassified runs.",
    ),
    click.option(
        "--limit",
        type=click.IntRange(1, failures.MAX_ROWS),
        default=100,
        show_default=True,
        help="The maximum number of rows.",
    ),
)


@define_command()
@_filter_options
def list_clusters(session: Session, **filters: Any) -> None:
    """The largest clusters are listed first."""
    _print_limited_rows(
        session,
        list(session.call_operation(failures.list_clusters, **filters)),
        CLUSTER_COLUMNS,
        filters["limit"],
    )


@define_command()
@_filter_options
@click.option(
    "--below-confidence",
    type=float,
    metavar="0..1",
    help="Only runs classified with a lower confidence than this.",
)
def list_failures(session: Session, **filters: Any) -> None:
    """The newest runs are listed first."""
    _print_limited_rows(
        session,
        list(session.call_operation(failures.list_failures, **filters)),
        RUN_COLUMNS,
        filters["limit"],
    )


def _print_limited_rows(session: Session, rows: list[Any], columns: tuple[str, ...], limit: int) -> None:
    session.print_rows(rows, columns, empty_message="No failures match.")
    if len(rows) == limit:
        print_notice(f"Limited to {format_count(limit, 'row')}. Raise --limit to see any others.")


@define_command()
@click.argument("run")
def show_failure(session: Session, run: str) -> None:
    """Confidences are heuristic scores that rank the candidates. They are not probabilities."""
    attribution = session.call_one(failures.show_failure, run=run)
    if session.as_json:
        print_json(attribution)
    elif attribution.failed:
        _print_attribution(attribution)
    else:
        print_line(f"No record shows that {attribution.run_id} failed.")


def _print_attribution(attribution: Attribution) -> None:
    label_origin = "as corrected" if attribution.corrections else "heuristic"
    print_line(f"Run      {attribution.run_id}")
    print_line(
        f"Classes  {_format_labels(attribution.labels)} ({label_origin})"
        if attribution.labels
        else "Classes  the evidence shows none"
    )
    print_line(f"Cluster  {attribution.cluster}: {attribution.title}")
    print_line(
        f"Compared with {format_count(len(attribution.compared_with), 'passing run')} of the same task."
    )
    if attribution.candidates:
        print_line()
        print_line("Where it could first have been corrected:")
    for rank, candidate in enumerate(attribution.candidates, 1):
        print_line(f"{rank}. {candidate.summary} ({candidate.failure_class} {candidate.confidence:.2f})")
        timestamp = candidate.time.strftime(TIME_FORMAT)
        print_line(f"   {candidate.type} {candidate.event_id} at {timestamp}, entry {candidate.index}")
        for evidence in candidate.evidence:
            print_line(f"   - {evidence}")
    if attribution.corrections:
        print_line()
        print_line("Corrections:")
    for correction in attribution.corrections:
        print_line(_format_correction(correction))


def _format_labels(labels: tuple[FailureLabel, ...]) -> str:
    return ", ".join(f"{label.failure_class} {label.confidence:.2f}" for label in labels)


def _format_correction(correction: Correction) -> str:
    author, event_id = correction.by or "(erased)", correction.event_id
    details = filter(
        None, (_format_labels(correction.labels), event_id and f"at {event_id}", correction.note)
    )
    return f"Entry {correction.index}, {correction.time:{TIME_FORMAT}}, by {author}: {'; '.join(details)}"


@define_command()
@click.argument("run")
@click.argument("labels", metavar="CLASS[=CONFIDENCE]...", nargs=-1, required=True)
@click.option("--event", "event_id", metavar="ID", help="The earliest correctable event.")
@click.option("--note", metavar="TEXT", help="An explanation, which is kept until the run is erased.")
def label_failure(session: Session, run: str, labels: tuple[str, ...], **details: Any) -> None:
    """The new labels replace the run's previous labels, which remain in the audit log."""
    correction = session.call_one(
        failures.label_failure, run=run, labels=[*map(_parse_label, labels)], **details
    )
    session.print_result(correction, [_format_correction(correction)])


label_failure.epilog = f"Failure classes:\n\n{FAILURE_CLASS_HELP}"


def _parse_label(text: str) -> dict[str, object]:
    """Parse `text` as CLASS[=CONFIDENCE]. The confidence defaults to 1."""
    name, _, confidence = text.partition("=")
    try:
        return {
            "failure_class": FailureClass(name.lower().replace("-", "_")),
            "confidence": float(confidence or 1),
        }
    except ValueError:
        raise click.UsageError(
            f"{text!r} is not a label such as permission=0.6. Failure classes: {', '.join(FailureClass)}"
        ) from None
