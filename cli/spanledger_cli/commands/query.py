"""The `sql` command."""

import sys

import click

from spanledger_cli.options import define_command
from spanledger_cli.output.terminal import print_document
from spanledger_cli.session import Session
from spanledger_server.operations import query as operations

TABLE_FORMAT = "PrettyCompact"


@define_command(tenant=False)
@click.argument("query")
@click.option("--format", "format_name", metavar="NAME", help="A ClickHouse output format, such as CSV.")
def run_query(session: Session, query: str, format_name: str | None) -> None:
    """QUERY is read-only and can read every tenant's rows. Pass - to read it from standard input."""
    if format_name and session.as_json:
        raise click.UsageError("pass --format or --json, not both")
    requested_format = "JSONEachRow" if session.as_json else format_name
    query_text = sys.stdin.read().removeprefix("\ufeff") if query == "-" else query
    chunks = (
        chunk.data
        for chunk in session.call_operation(
            operations.execute_sql, query=query_text, format=requested_format or TABLE_FORMAT
        )
    )
    print_document(chunks, force_escape=not requested_format)
