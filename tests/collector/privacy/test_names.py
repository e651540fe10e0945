"""Content in names and URLs: what is digested, what stays readable, and that no store has the rest."""

import random
import string
from collections import Counter

import pytest

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_collector.otlp.decode import OtlpRequest, iter_record_groups
from spanledger_collector.privacy import PrivacySettings
from spanledger_collector.privacy.attribute_filter import AttributeFilter
from spanledger_collector.privacy.names import NameFilter, NameKind, get_name_kind, is_key_name
from spanledger_collector.records import Encoding, Signal
from tests.support.ledger import directory_contains_text
from tests.support.otlp import (
    make_chat_span,
    make_log,
    make_logs,
    make_span,
    make_span_event,
    make_tool_span,
    make_traces,
)
from tests.support.shared import require_shared_path

SECRETS = TenantSecrets.generate_secrets()
FILTERS = NameFilter(SECRETS).filters_by_kind
TOKEN = "fc-0a1b2c3d4e5f60718293a4b5c6d7e8f9"


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (NameKind.URL, f"https://example.com/{TOKEN}/v2/mcp", "https://example.com/[secret:*]/v2/mcp"),
        (NameKind.URL, "/ping/3f2504e0-4f89-41d3-9a0c-0305e82c3301", "/ping/[secret:*]"),
        (NameKind.URL, "/share/QwXzKLmnPRtvBcDfGhJk", "/share/[secret:*]"),
        (NameKind.URL, "/search?divorce", "/search"),
        (NameKind.URL, "callback#access", "callback"),
        (NameKind.URL, "//alice:password@host/items", "//host/items"),
        (NameKind.URL, "/cart;jsessionid=AB12/items", "/cart/items"),
        (NameKind.URL, "/ask/where%20is%20my%20order", "/ask/[text:*]"),
        (NameKind.ADDRESS, f"http://example.com/{TOKEN}", "http://example.com/[secret:*]"),
        (NameKind.ERROR_TYPE, "ValueError: no card 4111", "ValueError [text:*]"),
        (NameKind.ERROR_TYPE, "KeyError('alice')", "KeyError [text:*]"),
        (NameKind.ERROR_TYPE, "unknown alice", "[text:*]"),
        (NameKind.ERROR_TYPE, "ENOENT:/home/alice", "ENOENT [text:*]"),
        (NameKind.SPAN_NAME, "SELECT a, b FROM t WHERE c = 'alice'", "SELECT a, b FROM t WHERE c = [text:*]"),
        (NameKind.SPAN_NAME, "select * from t1 where pin=1234", "select * from t1 where pin=[text:*]"),
        (NameKind.SPAN_NAME, "INSERT INTO t VALUES ($$alice$$)", "INSERT INTO t VALUES ([text:*]"),
        (NameKind.SPAN_NAME, "ALTER USER bob PASSWORD 'x", "ALTER USER bob PASSWORD [text:*]"),
        (NameKind.SPAN_NAME, f"POST /{TOKEN}/mcp?alice", "POST /[secret:*]/mcp"),
        (NameKind.SPAN_NAME, f"GET example.com/{TOKEN}/mcp", "GET example.com/[secret:*]/mcp"),
        (NameKind.SPAN_NAME, "GET search?divorce", "GET search"),
        (NameKind.SPAN_NAME, "SELECT ARRAY[4111]", "SELECT ARRAY[[text:*]"),
        (NameKind.URL, "/ask/where+is+my+order", "/ask/[text:*]"),
        (NameKind.URL, "/users/{id?}?alice", "/users/{id?}"),
        (NameKind.SPAN_NAME, "invoke_agent where is my order", "invoke_agent [text:*]"),
        (NameKind.TOOL_SPAN_NAME, "execute_tool send alice the file 'a'", "execute_tool [text:*]"),
        (NameKind.TOOL_NAME, "send the results of the test to alice", "[text:*]"),
        (NameKind.TOOL_NAME, '{"to":"alice"}', "[text:*]"),
        (NameKind.ERROR_TYPE, "card_4111111111111111_declined", "[text:*]"),
        (NameKind.ERROR_TYPE, "card-4111-1111-1111-1111", "[text:*]"),
        (NameKind.ERROR_TYPE, "Card4111111111111111Error: declined", "[text:*]"),
        (NameKind.ERROR_TYPE, f"invalid_{TOKEN}", "[text:*]"),
        (NameKind.URL, "/license/A1B2-C3D4-E5F6-G7H8", "/license/[secret:*]"),
        (NameKind.URL, "/reset/token-a1b2c3d4-e5f6a7b8", "/reset/[secret:*]"),
        (NameKind.TOOL_NAME, "Get my test results from the clinic", "[text:*]"),
        (NameKind.TOOL_NAME, "Send the test results to Alice", "[text:*]"),
        (NameKind.TOOL_NAME, "Tell my wife", "[text:*]"),
        *(
            (NameKind.SPAN_NAME, prefix + literal, f"{prefix}[text:*]")
            for prefix, literal in (
                ('SELECT "u"."id" FROM "u" WHERE "u"."name" = ', '"alice"'),
                ('SELECT "id" FROM "u" WHERE "name" = ', "'alice'"),
                ("SELECT a FROM t WHERE b IS DISTINCT FROM ", '"alice"'),
                ("SELECT a FROM t WHERE b IN (", '"alice", "bob")'),
                ('INSERT INTO "t" ("a", "b") VALUES (', '"alice", "bob")'),
                ("SET app.tenant = ", "'alice'"),
                ("Chat Completion with ", "'alice'"),
                ("Chat Completion with ", f"'{TOKEN}'"),
                ("Login with ", "'hunter-2'"),
                ("SET ", "session alice"),
                ("GET ", "user:alice"),
                ("AUTH ", "hunter2"),
                ("HSET ", "user:1 name alice"),
                ("redis lpush ", "queue alice"),
                ("set ", "user:1 alice"),
                ("MATCH (u:User {pin:", "1234}) RETURN u"),
                ("CREATE (u:User {id: $id, pin:", "1234})"),
                ("MATCH (u) WHERE u.pin > ", "1234"),
                ("match (u:User) where u.name contains ", "'alice'"),
                ("db.users.find({ssn: ", "123456789})"),
                ("find users {name: ", "alice}"),
                ("users.findById(", "1234)"),
            )
        ),
        (NameKind.EVENT_NAME, "my pin is 1234", "[text:*]"),
        (NameKind.EVENT_NAME, "注文を取り消して、返金して", "[text:*]"),
    ],
)
def test_filter_digests_content(kind, text, expected):
    prefix, wildcard, suffix = expected.partition(":*]")
    filtered = FILTERS[kind](text)
    assert filtered.startswith(prefix) and filtered.endswith(suffix)
    assert len(filtered) == len(expected) + (15 if wildcard else 0)  # a digest has 16 characters


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (NameKind.URL, "https://a1b2c3d4e5f6.example.com/v1/orders/1234567/line-items"),
        (NameKind.URL, "/v1beta/models/gemini-2.5-flash-preview-05-20:streamGenerateContent"),
        (NameKind.URL, "/openai/deployments/gpt-4o-mini-2024-07-18/chat/completions"),
        (NameKind.URL, f"s3://backups/{TOKEN}.tar"),
        (NameKind.ADDRESS, "a1b2c3d4e5f6.example.com"),
        *((NameKind.ERROR_TYPE, text) for text in ("429", "-32601", "*url.Error", "io::Error", "Not Found")),
        (NameKind.SPAN_NAME, "GET /users/{id}/orders/:order"),
        (NameKind.SPAN_NAME, "SELECT id, total FROM orders2 WHERE id = $1 AND state = ?"),
        (NameKind.SPAN_NAME, "Fetch customer orders from the database"),
        (NameKind.TOOL_SPAN_NAME, "execute_tool Search the internet with Serper"),
        (NameKind.SPAN_NAME, "DELETE /v1/2fa/devices/123"),
        (NameKind.SPAN_NAME, "GET /users/{id?}/orders"),
        (NameKind.SPAN_NAME, "invoke_agent My Agent"),
        (NameKind.SPAN_NAME, "invoke_agent Senior Data Researcher\n"),
        (NameKind.URL, "/users/:id?/orders"),
        (NameKind.URL, "^api/(?P<pk>[0-9]+)/$"),
        (NameKind.URL, "/api/GetUserByIDAndName/listHTTPSConnections/getOAuth2AccessToken"),
        (NameKind.TOOL_NAME, "Read a file's content"),
        (NameKind.TOOL_NAME, "注文を検索"),
        (NameKind.TOOL_NAME, "Get my calendar"),
        (NameKind.TOOL_NAME, "Search the web using Tavily API"),
        (NameKind.TOOL_SPAN_NAME, "execute_tool Get my calendar"),
        (NameKind.TOOL_SPAN_NAME, "execute_tool Search the web using Tavily API"),
        (NameKind.URL, "/models/Qwen3-235B-A22B-Instruct"),
        (NameKind.URL, "/models/Mixtral-8x7B-Instruct-v0.1"),
        (NameKind.URL, "/k8s-ec2-s3-sync"),
        (NameKind.URL, "/wiki/internationalization"),
        *(
            (NameKind.ERROR_TYPE, text)
            for text in ("0x80070005", "-2147024891", "ORA-00942", "SSLCertVerificationError", "Http2Error")
        ),
        *(
            (NameKind.SPAN_NAME, text)
            for text in (
                'SELECT "users"."id" FROM "users"',
                'SELECT "id", "name" FROM "users" WHERE "id" = $1 ORDER BY "name"',
                'UPDATE "users" SET "name" = $1, "age" = $2',
                "Chat Completion with 'gpt-4o'",
                "Message with 'claude-sonnet-4-5-20250929'",
                "SET search_path TO public",
                "SET ? ?",
                "HSET EXPIRE GET",
                "set user preferences",
                "GET localhost:8080",
                "GET /users/{id:int}",
                "MATCH (u:User {id: $id})-->(o:Order) RETURN u, o",
            )
        ),
    ],
)
def test_filter_keeps_name(kind, text):
    assert FILTERS[kind](text) == text


@pytest.mark.parametrize(
    "alphabet", ["0123456789abcdef", string.ascii_lowercase, f"{string.ascii_letters}{string.digits}-_"]
)
def test_url_filter_digests_random_tokens(alphabet):
    generator = random.Random(1)
    tokens = ["".join(generator.choices(alphabet, k=32)) for _ in range(1000)]
    assert [token for token in tokens if token in FILTERS[NameKind.URL](f"/hook/{token}")] == []


def test_key_with_spaces_is_kept_only_if_listed_in_full():
    attribute_filter = AttributeFilter(SECRETS, PrivacySettings(allow_keys=("Plan name", "acme.*")), {})
    assert attribute_filter.plans["Plan name", "acme.ask alice"].kept_keys == ("Plan name",)


def test_names_in_captures_stay_readable():
    paths = [
        path
        for directory in (require_shared_path("captures"), require_shared_path("cases", "captures"))
        for signal in ("traces", "logs")
        for path in directory.glob(f"*/*.{signal}.*")
    ]
    names, keys = set(), set()
    for path in paths:
        encoding = Encoding.JSON if path.suffix == ".json" else Encoding.PROTOBUF
        request = OtlpRequest(Signal(path.suffixes[0][1:]), encoding, path.read_bytes())
        for group in iter_record_groups(request, Counter()):
            for record in (item for parent in group.records for item in (parent, *parent.events)):
                kinds = [NameKind.SPAN_NAME, NameKind.TOOL_SPAN_NAME]
                names.update((kind, record.name) for kind in kinds if record.kind == "span")
                names.update([(NameKind.EVENT_NAME, record.name)] if record.kind != "span" else [])
                keys.update(record.attributes)
                names.update(
                    (kind, str(value).partition("?")[0])
                    for key, value in record.attributes.items()
                    if (kind := get_name_kind(key))
                )
    assert len(names) > 200
    assert [(kind, name) for kind, name in names if FILTERS[kind](name) != name] == []
    assert [key for key in keys if not is_key_name(key)] == []


def _read_stored_text(ledger):
    """Return the text of every ClickHouse table, the audit log and the status."""
    tables = ledger.query_sql("SHOW TABLES")
    query = " UNION ALL ".join(
        f"SELECT toString(tuple(*)) FROM {table['name']}" for table in tables if "." not in table["name"]
    )
    return repr([ledger.query_sql(query), ledger.run_json("audit", "list"), ledger.run_json("status")])


def test_content_in_names_reaches_no_store(ledger, tmp_path):
    prose = "tell CANARY that the order was refunded"
    attributes = {
        "url.full": f"https://example.com/{TOKEN}/readable-route",
        "url.path": f"/{TOKEN}",
        "http.target": "/find?CANARY",
        "http.url": "/find#CANARY",
        "error.type": "ValueError: CANARY",
        prose: 1,
        f"llm.token_count.{prose}": 1,
    }
    events = [make_span_event(prose, {prose: 1}), make_span_event("exception", {"exception.type": prose})]
    requests = [
        make_traces(
            make_tool_span(prose, attributes, events=events),
            make_chat_span(attributes=attributes),
            make_span("SELECT * FROM users WHERE name = 'CANARY'", {"spanledger.event.type": "effect"}),
            make_span(prose, {"openinference.span.kind": "TOOL", "tool.name": prose}),
            resource={prose: 1},
        ),
        make_logs(
            make_log({"event.name": prose, "spanledger.event.type": "effect", **attributes}),
            make_log(event_name=prose),
        ),
    ]
    paths = [tmp_path / "1.traces.pb", tmp_path / "2.logs.pb"]
    for path, request in zip(paths, requests, strict=True):
        path.write_bytes(request.SerializeToString())
    ledger.run_command("ingest", *paths)
    stored_text = _read_stored_text(ledger)
    assert "readable-route" in stored_text and "SELECT * FROM users WHERE name" in stored_text
    for secret in ("CANARY", TOKEN):
        assert secret not in stored_text and not directory_contains_text(ledger.path, secret)


def test_key_in_url_path_reaches_no_store(ledger):
    ledger.run_command("ingest", *require_shared_path("cases", "inputs", "key-in-url-path").glob("*.json"))
    stored_text = _read_stored_text(ledger)
    assert "/v2/mcp" in stored_text and TOKEN[3:] not in stored_text
