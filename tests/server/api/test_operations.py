import pytest

from tests.support.otlp import make_tool_span, make_traces
from tests.support.server import parse_rows


def test_api_accepts_get_for_reads_and_requires_json_post_for_mutations(server, tenant):
    tenant.send_requests(make_traces(make_tool_span("rm"), make_tool_span("ls")))
    auditor_headers = {"authorization": f"Bearer {tenant.create_token('auditor')}"}
    operator_headers = {"authorization": f"Bearer {server.create_token('operator')}"}
    response = server.client.get(
        "/api/v1/audit.list?tool=ls&all=false&start=2020-01-01T00:00:00Z", headers=auditor_headers
    )
    assert [row["tool"] for row in parse_rows(response)] == ["ls"]
    assert response.headers["content-type"] == "application/x-ndjson"
    assert server.client.get("/api/v1/tenant.create?name=x", headers=operator_headers).status_code == 400
    assert (
        server.client.post(
            "/api/v1/tenant.create", content='{"name":"x"}', headers=operator_headers
        ).status_code
        == 400
    )
    assert (
        server.client.post("/api/v1/audit.list?tool=ls", json={}, headers=auditor_headers).status_code == 400
    )


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 400), (b"[]", 400), (b'{"tool": "\xff"}', 400), (b"[" * 100_000, 400), (b" " * (2 << 20), 413)],
    ids=["truncated", "array", "not-utf8", "deep", "large"],
)
def test_api_rejects_invalid_body(server, tenant, body, status):
    headers = {
        "authorization": f"Bearer {tenant.create_token('auditor')}",
        "content-type": "application/json",
    }
    assert server.client.post("/api/v1/audit.list", content=body, headers=headers).status_code == status


def test_api_rejects_server_paths_as_arguments(server, tenant, tmp_path):
    admin_token, export_directory = tenant.create_token("admin"), str(tmp_path / "export")
    assert server.post_api("audit.export_to", admin_token, directory=export_directory).status_code == 404
    assert server.post_api("audit.export", admin_token, directory=export_directory).status_code == 400
    assert not (tmp_path / "export").exists()
