"""Operations that list and evaluate alert rules."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from spanledger_analysis.alerts.model import AlertStatus
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, operation


class ListAlertsArguments(OperationArguments, kw_only=True):
    wait: Annotated[bool, Meta(description="Wait for the first evaluation since start-up.")] = True


class CheckAlertsArguments(OperationArguments, kw_only=True):
    verify: Annotated[bool, Meta(description="Also verify the whole log, which can be slow.")] = False


@operation("alert.list", Role.VIEWER)
def list_alerts(call: OperationCall[WriterContext], arguments: ListAlertsArguments) -> Iterator[AlertStatus]:
    """List the state of each alert rule as of the last evaluation.

    A rule that is firing has one row for each group that fires.
    """
    yield from call.context.get_alert_monitor(call.tenant).list_statuses(wait=arguments.wait)


@operation("alert.check", Role.ADMIN, is_mutating=True)
def check_alerts(
    call: OperationCall[WriterContext], arguments: CheckAlertsArguments
) -> Iterator[AlertStatus]:
    """Evaluate the alert rules now, and try to deliver notifications of changes."""
    monitor = call.context.get_alert_monitor(call.tenant)
    if arguments.verify:
        monitor.verify_log()
    monitor.evaluate_rules()
    monitor.deliver_notifications()
    yield from monitor.list_statuses()
