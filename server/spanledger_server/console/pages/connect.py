"""The settings that make an agent export its telemetry to this server."""

from starlette.responses import Response

from spanledger_collector.dialects.connect import AGENTS, build_connection_instructions
from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.operations.console import get_ingest_address
from spanledger_server.operations.status import get_status

TOKEN_PLACEHOLDER = "YOUR_INGEST_TOKEN"


@define_page("connect", menu_item=MenuItem("Connect", "Setup", order=90, shortcut_key="n"))
def render_connection_settings(page: PageContext) -> Response:
    address = page.call_for_single_row(get_ingest_address)
    agent_name = page.query.get("agent", "opentelemetry")
    token = TOKEN_PLACEHOLDER if address.needs_token else ""
    return page.render_response(
        "connect.html",
        agent_setups=AGENTS,
        selected_agent=agent_name,
        needs_token=address.needs_token,
        instructions=build_connection_instructions(agent_name, address.url, token),
        counters=page.call_for_single_row(get_status).tenants[0].received,
    )
