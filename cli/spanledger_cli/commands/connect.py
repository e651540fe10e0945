"""The `connect` command."""

import sys

import click

from spanledger_cli.options import json_option
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import print_document, print_notice
from spanledger_collector.dialects import connect as agents


@click.command(epilog=f"AGENT is one of: {', '.join(agents.AGENTS)}.")
@click.argument("agent")
@click.option(
    "--endpoint",
    metavar="URL",
    default=agents.DEFAULT_ENDPOINT,
    show_default=True,
    help="The collector's OTLP/HTTP address.",
)
@click.option("--token", metavar="TOKEN", default="", help="A token from `token create --role ingest`.")
@click.option("--queue", is_flag=True, help="Add an on-disk queue, for a machine that goes offline.")
@click.option(
    "--file",
    "file_name",
    metavar="NAME",
    default="",
    help="Print only this file. For claude-code: managed-settings or hook.",
)
@click.option("--data-dir", "--tenant", expose_value=False, hidden=True)  # accepted and ignored
@json_option
def print_agent_settings(
    agent: str, endpoint: str, token: str, queue: bool, file_name: str, as_json: bool
) -> None:
    """The settings go to standard output, and the instructions to standard error. No file is changed."""
    instructions = agents.build_connection_instructions(agent, endpoint, token, queue, file_name)
    if as_json:
        print_json(instructions)
        return
    print_notice(instructions.title)
    for snippet in instructions.snippets:
        print_notice("")
        print_notice(f"{snippet.location}:")
        print_document([snippet.text.rstrip("\n").encode(), b"\n"])
        sys.stdout.flush()
    for line in instructions.notes:
        print_notice("")
        print_notice(line)
