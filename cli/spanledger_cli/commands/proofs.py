"""The `audit export` and `audit prove` commands."""

import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click

from spanledger_audit.exporter import update_export
from spanledger_cli.options import define_command
from spanledger_cli.output.terminal import (
    ProgressReporter,
    format_count,
    format_size,
    print_document,
    print_notice,
)
from spanledger_cli.session import Session
from spanledger_common.errors import SpanledgerError
from spanledger_server.operations import proofs, signing_keys


@define_command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def export_log(session: Session, directory: Path) -> None:
    """Writes C2SP tiles and the record bodies to DIR. An existing export in DIR is updated."""
    destination = str(directory.resolve())
    with ProgressReporter("Exporting") as progress:
        if session.remote:
            entry_count = update_export(directory, partial(_download_files, session, progress), progress).size
            destination = f"//{socket.gethostname()}{destination}"
        else:
            entry_count = session.call_one(
                proofs.export_to_directory, progress, directory=str(directory)
            ).size
    try:
        session.call_one(signing_keys.record_copy, kind="export", destination=destination, size=entry_count)
    except SpanledgerError as error:  # an export must succeed even if the log cannot be written
        print_notice(f"warning: erasure receipts will not list this export: {error}")
    session.print_result(
        {"directory": str(directory), "size": entry_count},
        [f"Exported {format_count(entry_count, 'entry', 'entries')} to {directory}."],
    )


def _download_files(
    session: Session, progress: ProgressReporter, previous_checkpoint: bytes | None
) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each file that an export at `previous_checkpoint` needs."""
    received_bytes = 0
    for file in session.call_operation(proofs.stream_export, earlier=previous_checkpoint):
        received_bytes += len(file.data)
        progress.show_status(format_size(received_bytes))
        yield file.path, file.data


@define_command()
@click.option("--run", default="", metavar="ID", help="Prove every event of this run.")
@click.option("--event", "event_id", default="", metavar="ID", help="Prove the event with this id.")
@click.option("--index", type=click.IntRange(min=0), help="Prove the entry at this index.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the proof to this file."
)
def write_proof(session: Session, run: str, event_id: str, index: int | None, output: Path | None) -> None:
    """The proof is one JSON document, which `audit verify FILE --key VKEY` verifies offline."""
    proof = session.call_one(proofs.create_proof, run=run, event_id=event_id, index=index).proof
    if output:
        output.write_bytes(proof)
    else:
        print_document([proof])
