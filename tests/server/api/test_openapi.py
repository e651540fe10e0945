"""The OpenAPI document and the generated reference, checked against a real server."""

from pathlib import Path

import pytest
from jsonschema import Draft202012Validator, ValidationError
from openapi_spec_validator import OpenAPIV31SpecValidator

from spanledger_server.api.openapi import build_openapi_document
from spanledger_server.api.reference import render_reference
from spanledger_server.operations import discover_operations
from tests.support.otlp import make_tool_span, make_traces
from tests.support.server import parse_rows

REFERENCE_PATH = Path(__file__).parents[3] / "docs/api-reference.md"


@pytest.fixture(scope="module")
def document(server):
    return server.client.get("/api/v1/openapi.json").raise_for_status().json()


def validate_value(document, schema, value):
    Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def validate_response(document, response):
    """Check the status, media type and each line of `response` against `document`, and return its rows."""
    operation = document["paths"][response.url.path][response.request.method.lower()]
    declared = operation["responses"][str(response.status_code)]
    if "$ref" in declared:
        declared = document["components"]["responses"][declared["$ref"].rpartition("/")[2]]
    rows = parse_rows(response)
    for row in rows:
        validate_value(document, declared["content"][response.headers["content-type"]]["schema"], row)
    return rows


def list_query_parameters(document, name):
    return [parameter["name"] for parameter in document["paths"][f"/api/v1/{name}"]["get"]["parameters"]]


def test_document_is_valid_openapi_3_1(document):
    OpenAPIV31SpecValidator(document).validate()


def test_document_lists_operations_with_their_roles_and_omits_local_ones(document):
    roles_by_path = {
        path: tuple(role for requirement in methods["post"]["security"] for role in requirement["token"])
        for path, methods in document["paths"].items()
    }
    operations = discover_operations()
    assert roles_by_path == {
        f"/api/v1/{name}": operation.roles for name, operation in operations.items() if operation.roles
    }
    assert {"backup", "audit.export_to"} <= operations.keys()
    assert not {"/api/v1/backup", "/api/v1/audit.export_to"} & roles_by_path.keys()


def test_document_offers_get_only_where_query_string_suffices(document):
    assert document["paths"]["/api/v1/tenant.create"].keys() == {"post"}  # modifies data
    assert document["paths"]["/api/v1/span.list"].keys() == {"post"}  # requires an array
    assert {"tool", "start", "all"} <= set(list_query_parameters(document, "audit.list"))
    assert "witnesses" not in list_query_parameters(document, "audit.verify")  # an optional array


def test_every_operation_has_one_sentence_summary():
    operations = discover_operations()
    assert [name for name, operation in operations.items() if not operation.summary.endswith(".")] == []


def test_get_responses_match_document(document, server, tenant):
    tenant.send_requests(make_traces(make_tool_span("rm"), make_tool_span("ls")))
    tokens = {"operator": server.create_token("operator"), "ingest": tenant.create_token("ingest")}
    admin_token = tenant.create_token("admin")
    row_counts = {}
    for path, methods in document["paths"].items():
        operation = methods.get("get")
        if operation is None or any(parameter["required"] for parameter in operation["parameters"]):
            continue
        token = tokens.get(operation["security"][-1]["token"][0], admin_token)
        query = {"index": 0} if path.endswith("audit.prove") else {}
        response = server.client.get(path, params=query, headers={"authorization": f"Bearer {token}"})
        assert response.status_code == 200, (path, response.text)
        row_counts[path.removeprefix("/api/v1/")] = len(validate_response(document, response))
    for name in ("status", "audit.effects", "run.list", "audit.check", "audit.export", "eval.health"):
        assert row_counts[name] > 0, name


def test_post_requests_and_responses_match_document(document, server, tenant):
    tenant.send_requests(make_traces(make_tool_span("rm")))
    (event,) = tenant.call_operation("audit.list")
    token = tenant.create_token("admin")
    for name, arguments in {
        "run.show": {"run": event["run_id"]},
        "report": {"name": "tools"},
        "retention.set": {"periods": {"spans": 86400}, "dry_run": True},
        "audit.erase": {"run": event["run_id"], "reason": "request", "dry_run": True},
        "audit.hold": {"start": "2020-01-01T00:00:00Z", "end": "2020-02-01T00:00:00Z", "reason": "lawsuit"},
    }.items():
        request_body = document["paths"][f"/api/v1/{name}"]["post"]["requestBody"]
        validate_value(document, request_body["content"]["application/json"]["schema"], arguments)
        assert validate_response(document, server.post_api(name, token, **arguments).raise_for_status())


def test_error_responses_match_document(document, server, tenant):
    auditor_token = tenant.create_token("auditor")
    responses = {
        400: server.post_api("run.show", auditor_token),
        401: server.client.get("/api/v1/audit.list"),
        403: server.post_api("tenant.list", auditor_token),
        404: server.post_api("run.show", auditor_token, run="unknown"),
    }
    for expected_status, response in responses.items():
        assert response.status_code == expected_status
        assert len(validate_response(document, response)) == 1


def test_row_schema_rejects_wrong_type(document):
    content = document["paths"]["/api/v1/audit.key"]["get"]["responses"]["200"]["content"]
    with pytest.raises(ValidationError, match="1 is not of type 'string'"):
        validate_value(document, content["application/x-ndjson"]["schema"], {"key": 1})


def test_reference_page_is_up_to_date():
    assert REFERENCE_PATH.read_text() == render_reference(build_openapi_document()), "run `make docs`"
