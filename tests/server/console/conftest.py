import pytest

from spanledger_cli.demo.fleet import send_fleet


@pytest.fixture(scope="session")
def fleet(server):
    """A tenant with the demo's telemetry, after its summaries and alerts have been computed."""
    tenant = server.create_tenant()
    send_fleet(server.http, token=tenant.ingest_token)
    tenant.call_operation("alert.check")
    return tenant
