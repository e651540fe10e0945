"""The `audit tail` command."""

import signal
import sys
import time
from pathlib import Path

import click

from spanledger_cli.options import define_command
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import print_notice
from spanledger_cli.session import Session
from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_common.files import write_durably
from spanledger_server.operations import feed

POLL_SECONDS = 0.5


@define_command()
@click.option("--follow", "-f", is_flag=True, help="Keep printing new entries, across server restarts.")
@click.option(
    "--cursor",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Resume from the position in this file, and keep it updated.",
)
@click.option("--ocsf", is_flag=True, help="Print OCSF events.")
def tail_feed(session: Session, follow: bool, cursor: Path | None, ocsf: bool) -> None:
    """Prints one JSON object per line: events, findings, erasure notices, and control and access entries."""
    received_signals = _defer_stop_signals()
    position = saved_position = _read_cursor(cursor) if cursor else ""
    last_error: str | None = None
    while not received_signals:
        entry_count = 0
        try:
            for entry in session.call_operation(feed.read_feed, after=position, ocsf=ocsf):
                print_json(entry)
                position = entry["metadata"]["uid"] if ocsf else entry["cursor"]
                entry_count += 1
            last_error = None
        except UnavailableError as error:
            if not follow:
                raise
            if last_error != str(error):
                print_notice(f"waiting: {error}")
            last_error = str(error)
        finally:
            sys.stdout.flush()  # before saving, so that the cursor never passes an undelivered entry
            if cursor and position != saved_position:
                write_durably(cursor, f"{position}\n".encode())
                saved_position = position
        if entry_count < feed.MAX_PAGE_ENTRIES:
            if not follow:
                return
            time.sleep(POLL_SECONDS)
    raise click.exceptions.Exit(128 + received_signals[0])


def _defer_stop_signals() -> list[int]:
    """Handle SIGTERM and SIGINT, and return the list to which received signals are appended.

    The first signal lets the caller finish its page and save the cursor. Repeating it kills the process.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        signal.signal(signal_number, signal.SIG_DFL)

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, record_signal)
    return received_signals


def _read_cursor(cursor: Path) -> str:
    """Return the position in the file `cursor`, or "" (the start of the feed) if it does not exist."""
    try:
        return cursor.read_text("utf-8-sig").strip()
    except FileNotFoundError:
        return ""
    except UnicodeError:
        raise InvalidInputError(f"{cursor} is not a cursor file") from None
