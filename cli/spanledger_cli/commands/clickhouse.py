"""The `clickhouse setup`, `clickhouse account` and `clickhouse move` commands."""

import os
import sys
from pathlib import Path

import click

from spanledger_cli.options import define_command, json_option, local_options
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import print_line
from spanledger_cli.session import Session
from spanledger_server.auth.roles import check_tenant_name
from spanledger_server.data_directory import DataDir
from spanledger_server.operations import clickhouse as operations
from spanledger_storage import accounts
from spanledger_storage.connection import Account
lazy from spanledger_server.settings import load_settings

PASSWORD_VARIABLE = "SPANLEDGER_CLICKHOUSE_ADMIN_PASSWORD"

admin_option = click.option(
    "--admin",
    metavar="USER",
    default="default",
    show_default=True,
    help=f"The ClickHouse administrator. The password is read from {PASSWORD_VARIABLE}, or prompted for.",
)


@click.command()
@admin_option
@json_option
@local_options
def set_up_server(admin: str, as_json: bool, data_dir: Path, config: Path | None) -> None:
    """The account names and passwords come from the settings. The command is idempotent."""
    settings = load_settings(DataDir(data_dir).find_settings_file(config), {}).clickhouse
    users = accounts.create_schema_and_accounts(settings, _read_admin_credentials(admin))
    if as_json:
        print_json({"accounts": users})
    else:
        print_line(f"The schema is ready. Accounts: {', '.join(users)}.")


@click.command()
@click.argument("tenant")
@admin_option
@json_option
@local_options
def create_account(tenant: str, admin: str, as_json: bool, data_dir: Path, config: Path | None) -> None:
    """Prints USER:PASSWORD, which cannot be shown again. Running it again replaces the password."""
    check_tenant_name(tenant)
    settings = load_settings(DataDir(data_dir).find_settings_file(config), {}).clickhouse
    account = accounts.create_tenant_account(settings, _read_admin_credentials(admin), tenant)
    if as_json:
        print_json(account._asdict())
    else:
        print_line(":".join(account))


@define_command(tenant=False)
def move_tables(session: Session) -> None:
    """Set clickhouse.url first. The embedded engine's files are removed once the server has every row."""
    session.print_rows(
        session.call_operation(operations.move_tables),
        ("table", "rows"),
        empty_message="There is nothing to move.",
    )


def _read_admin_credentials(user: str) -> Account:
    password = os.environ.get(PASSWORD_VARIABLE)
    if password is None:
        if not sys.stdin.isatty():
            raise click.UsageError(f"set {PASSWORD_VARIABLE} to the password of {user}")
        password = click.prompt(f"Password of {user}", hide_input=True, err=True)
    return Account(user, password)
