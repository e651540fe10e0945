"""The `alert list` and `alert check` commands."""

from collections.abc import Sequence

import click

from spanledger_analysis.alerts.model import AlertStatus
from spanledger_cli.options import define_command
from spanledger_cli.output.terminal import print_line, print_notice
from spanledger_cli.session import Session
from spanledger_common.errors import InconclusiveError, RefusedError
from spanledger_server.operations import alerts

COLUMNS = ("rule", "state", "group", "since", "owner", "summary")
_UNHEALTHY_STATES = frozenset({"firing", "behind", "error"})


@define_command()
def list_alerts(session: Session) -> None:
    """A server evaluates the rules every minute. If no server is running, this command evaluates them."""
    _print_statuses(session, list(session.call_operation(alerts.list_alerts)))


@define_command()
@click.option("--verify", is_flag=True, help="Also verify the whole audit log.")
def check_alerts(session: Session, verify: bool) -> None:
    """State changes are sent to the webhook.

    The exit code is 1 if a rule is firing, and otherwise 3 if a rule cannot be evaluated.
    """
    statuses = list(session.call_operation(alerts.check_alerts, verify=verify))
    _print_statuses(session, statuses)
    states = {status.state for status in statuses}
    if states & _UNHEALTHY_STATES:
        raise click.exceptions.Exit(
            RefusedError.exit_code if "firing" in states else InconclusiveError.exit_code
        )


def _print_statuses(session: Session, statuses: Sequence[AlertStatus]) -> None:
    session.print_rows(statuses, COLUMNS, empty_message="Every rule is disabled.")
    if session.as_json:
        return
    for status in statuses:
        if status.state in _UNHEALTHY_STATES:
            print_line()
            print_line(f"{status.rule}{status.group and f' ({status.group})'}: {status.detail}")
        if status.state == "firing":
            details = {
                "Version": status.version,
                "Runs": ", ".join(status.examples),
                "Runbook": status.runbook,
            }
            for name, value in details.items():
                if value:
                    print_line(f"  {name}: {value}")
    delivery_errors = {status.rule: status.delivery_error for status in statuses if status.undelivered}
    for rule, error in delivery_errors.items():
        print_notice(f"{rule} is waiting to be delivered{error and f': {error}'}")
    if statuses and not any(status.has_webhook for status in statuses):
        print_notice("No notifications are sent: set `alerts.webhook` in the settings.")
