"""The alert rules and their states."""

from starlette.responses import Response

from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.operations.alerts import list_alerts

STATES_BY_SEVERITY = ("firing", "error", "behind", "pending", "ok", "no_data")


@define_page("alerts", menu_item=MenuItem("Alerts", "Operations", order=50, shortcut_key="a"))
def render_alerts(page: PageContext) -> Response:
    alerts = sorted(page.call_operation(list_alerts), key=lambda alert: STATES_BY_SEVERITY.index(alert.state))
    return page.render_response("alerts.html", alerts=alerts)
