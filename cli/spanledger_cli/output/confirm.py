"""The confirmation prompt for irreversible commands."""

import sys
from collections.abc import Iterable

import click

from spanledger_cli.output.terminal import print_notice
from spanledger_common.errors import RefusedError

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would be done, and change nothing.")


def require_confirmation(plan: Iterable[str]) -> None:
    """Print the lines of `plan` to standard error and prompt. Raise RefusedError unless the answer is yes."""
    for line in plan:
        print_notice(line)
    print("Continue? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (sys.stdin and sys.stdin.isatty()):
        print_notice("")  # no terminal echoed a newline
    if answer.strip().lower() not in ("y", "yes"):
        raise RefusedError(
            "nothing was changed" + ("" if answer else ": pass --yes to continue without confirmation")
        )
