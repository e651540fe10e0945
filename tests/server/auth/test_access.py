"""Authentication and authorization, through a running server."""

import base64
import time
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from spanledger_server.auth.roles import Role
from spanledger_server.operations import discover_operations
from tests.support.otlp import export_grpc, make_chat_span, make_tool_span, make_traces, post_otlp
from tests.support.server import parse_rows

AUDITOR_ROLES, REVIEWER_ROLES = {"auditor", "admin"}, {"curator", "labeller", "approver"}
VIEWER_ROLES = {"viewer", "tester"} | AUDITOR_ROLES | REVIEWER_ROLES
# Listed explicitly, so that a change of permissions must also be made here.
ROLES_BY_OPERATION = {
    "ingest": {"ingest"},
    "ingest.limits": {"ingest"},
    "status": VIEWER_ROLES | {"operator"},
    "report": VIEWER_ROLES,
    "audit.key": VIEWER_ROLES,
    "audit.checkpoint": VIEWER_ROLES,
    "audit.list": AUDITOR_ROLES,
    "audit.export": AUDITOR_ROLES,
    "audit.prove": AUDITOR_ROLES,
    "audit.verify": AUDITOR_ROLES,
    "audit.reveal": AUDITOR_ROLES,
    **dict.fromkeys(("candidate.collect", "candidate.reproduce", "candidate.clean"), frozenset({"curator"})),
    **dict.fromkeys(("candidate.case", "candidate.reject"), REVIEWER_ROLES),
    "candidate.label": {"labeller"},
    **dict.fromkeys(("candidate.approve", "set.add", "set.seal", "set.expose"), frozenset({"approver"})),
    "set.pin": REVIEWER_ROLES | {"tester"},
    **dict.fromkeys(("sealed.start", "sealed.finish", "canary.check"), frozenset({"tester"})),
    "sql": {"sql"},
    "spool.retry": {"operator"},
    "tenant.create": {"operator"},
    "tenant.list": {"operator"},
    "token.create": {"operator"},
    "token.list": {"operator"},
    "token.revoke": {"operator"},
}


def create_role_token(tenant, role):
    return tenant.server.create_token(role) if Role(role).is_cross_tenant else tenant.create_token(role)


def get_ingest_status(server, token):
    return post_otlp(server.http, make_traces(make_tool_span()), token=token).status_code


@pytest.mark.parametrize("role", [role.value for role in Role])
def test_role_is_authorized_for_only_its_operations(server, tenant, role):
    token = create_role_token(tenant, role)
    # An unknown argument is rejected after the role check, so no operation runs.
    statuses = {name: server.post_api(name, token, unknown=1).status_code for name in ROLES_BY_OPERATION}
    assert statuses == {name: 400 if role in roles else 403 for name, roles in ROLES_BY_OPERATION.items()}
    assert get_ingest_status(server, token) == (200 if role == "ingest" else 403)


def test_every_operation_requires_token(server):
    for name in discover_operations():
        assert server.client.post(f"/api/v1/{name}", json={}).status_code == 401
        assert server.post_api(name, "slt_made_up").status_code == 401
    header_only_response = server.client.get("/api/v1/token.list", headers={"x-spanledger-user": "root"})
    assert header_only_response.status_code == 401


def test_token_reads_only_its_tenant(server, tenant):
    other_tenant = server.create_tenant()
    tenant.send_requests(make_traces(make_tool_span("mine"), make_chat_span(input_tokens=1)))
    other_tenant.send_requests(
        make_traces(
            make_tool_span("theirs", {"spanledger.tenant": tenant.name}), make_chat_span(input_tokens=500)
        )
    )
    admin = tenant.create_token("admin")
    assert [row["tool"] for row in parse_rows(server.post_api("audit.list", admin))] == ["mine"]
    assert parse_rows(server.post_api("report", admin, name="usage"))[0]["input_tokens"] == 1
    (status,) = parse_rows(server.post_api("status", admin))
    assert (
        {row["name"] for row in status["tenants"]}
        == {row["tenant"] for row in status["tokens"]}
        == {tenant.name}
    )
    assert status["system"] is None
    assert parse_rows(server.post_api("status", tenant.create_token("viewer")))[0]["tokens"] == []
    for name in ("audit.list", "audit.key", "audit.export", "audit.verify", "status"):
        for requested_tenant in (other_tenant.name, "no-such-tenant", f"../logs/{other_tenant.name}"):
            assert server.post_api(name, admin, tenant=requested_tenant).status_code == 403
    assert (
        server.post_api("ingest", tenant.ingest_token, tenant=other_tenant.name, requests=[]).status_code
        == 403
    )


def test_token_create_prints_only_secret_and_stores_hash(server, tenant):
    result = tenant.run_command(
        "token", "create", "--role", "ingest", "--subject", "ci", "--team", "shop", "--expires", "2d"
    )
    (token,) = result.stdout.splitlines()
    assert result.stderr == ""
    assert get_ingest_status(server, token) == 200
    (event,) = tenant.call_operation("audit.list")
    assert (event["subject"], event["team"]) == ("ci", "shop")
    registry_bytes = b"".join(path.read_bytes() for path in (server.path / "state").glob("access*"))
    assert b"shop" in registry_bytes and token.rpartition("_")[2].encode() not in registry_bytes
    token_row = tenant.run_json("token", "list")[-1]
    assert token_row["last_seen"] and token not in str(token_row)
    assert (
        timedelta(days=1)
        < datetime.fromisoformat(token_row["expires"]) - datetime.now(UTC)
        <= timedelta(days=2)
    )


def test_revoked_token_is_rejected_immediately_and_refusals_are_counted(server, tenant):
    assert get_ingest_status(server, tenant.ingest_token) == 200
    assert post_otlp(server.http, b"\xff\xff", token=tenant.ingest_token).status_code == 400
    token_id = tenant.call_operation("token.list")[0]["id"]
    assert server.run_json("token", "revoke", token_id)[0]["state"] == "revoked"
    assert get_ingest_status(server, tenant.ingest_token) == 401
    with pytest.raises(grpc.RpcError) as raised:
        export_grpc(server.grpc, make_traces(make_tool_span()), token=tenant.ingest_token)
    assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
    (token_status,) = tenant.call_operation("status")[0]["tokens"]
    assert token_status["refusals"] == {"token revoked": 2} and token_status["last_seen"]
    lines = [line.split() for line in tenant.get_output("status").splitlines() if token_id in line]
    assert lines[0][-1] == "3" and lines[1][2:] == ["2", "requests", "token", "revoked"]


def test_expired_token_is_rejected(server, tenant):
    expires = datetime.now(UTC) + timedelta(seconds=1)
    token = tenant.create_token("viewer", expires=expires.isoformat())
    assert server.post_api("audit.key", token).status_code == 200
    time.sleep(max(0, (expires - datetime.now(UTC)).total_seconds()) + 0.01)
    assert parse_rows(server.post_api("audit.key", token))[0]["error"]["message"] == "the token is expired"


def test_token_is_accepted_as_basic_password(server, tenant):
    def get_status(authorization):
        return server.client.get("/api/v1/audit.key", headers={"authorization": authorization}).status_code

    token = tenant.create_token("viewer")
    assert get_status("Basic " + base64.b64encode(f"anyone:{token}".encode()).decode()) == 200
    assert get_status(f"bearer  {token}") == 200
    assert {
        get_status(invalid_header)
        for invalid_header in (token, "Basic !!", "Basic /w==", b"Basic \xff", "Bearer")
    } == {401}


def test_loopback_ingest_is_anonymous_until_first_ingest_token(ledger):
    with ledger.start_server() as server:
        server.create_token("viewer")
        assert (get_ingest_status(server, None), get_ingest_status(server, "slt_made_up")) == (200, 401)
        assert len(server.call_operation("audit.list", tenant="default")) == 1
        result = server.run_command("token", "create", "--role", "ingest")
        assert "without a token is refused" in result.stderr
        assert get_ingest_status(server, None) == 401
        server.call_operation("token.revoke", token=result.stdout.strip())
        assert get_ingest_status(server, None) == 401
        assert server.call_operation("status")[0]["system"]["unidentified"] == {
            "no token": 2,
            "unknown token": 1,
        }


def test_non_loopback_ingest_requires_token(ledger):
    with ledger.start_server("--http", "0.0.0.0:0") as server:
        server.http = server.http.replace("0.0.0.0", "127.0.0.1")
        assert get_ingest_status(server, None) == 401
        assert get_ingest_status(server, server.create_token("ingest")) == 200
        assert "unencrypted" in server.log_text


def test_operator_manages_tenants_and_tokens_remotely(server):
    operator = server.make_remote_runner(server.create_token("operator"))
    assert operator.run_json("tenant", "create", "remote-tenant")[0]["name"] == "remote-tenant"
    assert "remote-tenant" in operator.get_output("tenant", "list")
    assert (
        get_ingest_status(
            server, operator.get_output("token", "create", "--role", "ingest", "--tenant", "remote-tenant")
        )
        == 200
    )
    assert "already exists" in operator.run_command("tenant", "create", "remote-tenant", code=1).stderr


@pytest.mark.parametrize(
    ("operation", "arguments", "status", "expected_message"),
    [
        ("tenant.create", {"name": "../up"}, 400, "not a valid tenant name"),
        ("tenant.create", {"name": "a" * 64}, 400, "not a valid tenant name"),
        ("tenant.create", {"name": "shop\n"}, 400, "not a valid tenant name"),
        ("token.create", {"role": "viewer", "tenant": "missing"}, 404, "no tenant 'missing'"),
        ("token.create", {"role": "viewer", "tenant": ""}, 404, "no tenant ''"),
        ("token.create", {"role": "sql", "tenant": "default"}, 400, "has access to every tenant"),
        ("token.create", {"role": "viewer", "expires": "2020-01-01T00:00:00Z"}, 400, "in the past"),
        ("token.create", {"role": "root"}, 400, "role"),
        ("token.revoke", {"token": "missing"}, 404, "no such token"),
    ],
)
def test_invalid_tenant_or_token_request_reports_cause(
    server, operation, arguments, status, expected_message
):
    response = server.post_api(operation, server.create_token("operator"), **arguments)
    assert (response.status_code, expected_message in response.json()["error"]["message"]) == (status, True)


def test_audit_reads_with_token_are_recorded(server, tenant):
    tenant.send_requests(make_traces(make_tool_span("rm")))
    auditor = tenant.create_token("auditor", subject="auditor@example.com")
    server.post_api("audit.list", auditor, tool="rm", actor="person@example.com").raise_for_status()
    server.post_api("audit.prove", auditor, index=1).raise_for_status()
    server.post_api("audit.export", auditor).raise_for_status()
    server.post_api("audit.key", auditor).raise_for_status()
    assert len(tenant.call_operation("audit.list")) == 1
    access_rows = [
        row for row in tenant.run_json("audit", "list", "--all") if row["type"].startswith("access.")
    ]
    assert [row["type"] for row in access_rows] == ["access.list", "access.prove", "access.export"]
    assert {row["actor"] for row in access_rows} == {"auditor@example.com"}
    assert access_rows[0]["body"]["arguments"]["tool"] == "rm" and "person@" not in str(access_rows)
