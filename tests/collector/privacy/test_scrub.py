import pytest

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_collector.limits.settings import MAX_TEXT_LENGTH
from spanledger_collector.privacy import compute_pseudonym
from spanledger_collector.privacy.scrub import Scrubber
from spanledger_collector.privacy.text import format_attribute_value

SECRETS = TenantSecrets.generate_secrets()
scrub_text = Scrubber(SECRETS).scrub_text
SECRET = "Zq7" * 12


@pytest.mark.parametrize(
    "template",
    [
        "Bearer {}",
        "authorization: bearer {}",
        "Basic {}",
        "sk-{}",
        "key sk-ant-api03-{} was refused",
        "my_ghp_{}",
        "github_pat_{}",
        "xoxb-{}",
        "slt_{}",
        "AIza{}",
        "eyJhbGciOiJIUzI1NiJ9.{}.c2ln",
        "-----BEGIN RSA PRIVATE KEY-----\n{}",
        "password={}",
        "DB_PASSWORD = '{} and more'",
        '{{"api_key": "{}"}}',
        "x-api-key: {}",
        "Server=db;Pwd={};",
        "postgres://app:{}@db.internal/orders",
        "https://{}@example.com/repo.git",
        "https://user:p@{}@example.com/",
        "https://example.com/find?{}",
        "https://example.com/cb#access={}",
        "GET /find?q={}",
        "https://hooks.slack.com/services/T0/B0/{}",
        "https://api.telegram.org/bot1234567:{}/send",
        "{}@example.com",
        "/users/{}%40example.com/orders",
        "mail <{}@bücher.example>",
    ],
)
def test_scrub_removes_secret(template):
    assert "Zq7" not in scrub_text(template.format(SECRET))


@pytest.mark.parametrize(
    "text",
    [
        "execute_tool issue_refund",
        "call_Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7",
        "claude-sonnet@20260101",
        "@scope/package@1.2.3",
        "git@example.com:team/repo.git",
        "task-0123456789abcdef0123",
        "risk-assessment-for-refunds",
        "hf_download_model_weights",
        "Basic authentication",
        "arn:aws:secretsmanager:eu-west-1:123456789012:secret:prod/db",
        "s3://bucket/key.txt",
        "max_tokens=100",
        "ot=th:8;rv:0123456789abcd",
        "ready?",
        "注文を検索",
        "",
    ],
)
def test_scrub_preserves_ordinary_text(text):
    assert scrub_text(text) == text


def test_scrub_keeps_url_host_and_path():
    assert (
        scrub_text("GET https://u:p@example.com:8443/a/b?q=1 failed")
        == "GET https://example.com:8443/a/b failed"
    )


def test_scrub_replaces_email_with_tenant_pseudonym():
    assert scrub_text("Ops@Example.com:7") == f"[email:{compute_pseudonym(SECRETS, 'ops@example.com')}]:7"
    assert scrub_text("a@example.com") != scrub_text("b@example.com")
    assert scrub_text("a@example.com") != Scrubber(TenantSecrets.generate_secrets()).scrub_text(
        "a@example.com"
    )


def test_scrub_is_idempotent():
    scrubbed = scrub_text(f"token={SECRET} sk-{SECRET} a@example.com " + "x" * 9000)
    assert scrub_text(scrubbed) == scrubbed


@pytest.mark.parametrize("filler", ["x", "a.", "a@", "://", "?", "eyJ", "Basic ", "token", "hf_", "%40"])
def test_scrub_truncates_and_marks_long_text(filler):
    long_text = filler * 1_000_000
    scrubbed = scrub_text(long_text)
    assert len(scrubbed) <= MAX_TEXT_LENGTH
    assert f"[shortened from {len(long_text)} characters" in scrubbed
    assert scrubbed != scrub_text(long_text + filler)


def test_scrub_removes_secret_that_spans_length_limit():
    for padding in range(MAX_TEXT_LENGTH - 90, MAX_TEXT_LENGTH):
        assert "Zq7" not in scrub_text("x" * padding + f" {SECRET}@example.com " + "y" * 5000)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (True, "true"),
        (-7, "-7"),
        (1.0, "1"),
        (100.0, "100"),
        (0.1, "0.1"),
        (0.00001, "0.00001"),
        (1e21, "1e+21"),
        (1.5e-7, "1.5e-7"),
        (float("nan"), "NaN"),
        (float("-inf"), "-Infinity"),
        (b"\xfb\xff", "+/8="),
        (["stop", 1], '["stop",1]'),
        ({"a": [{"b": None}]}, '{"a":[{"b":null}]}'),
        (None, ""),
    ],
)
def test_format_attribute_value_matches_contrib_exporter(value, text):
    assert format_attribute_value(value) == text
