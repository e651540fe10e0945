import pytest

from spanledger_common.errors import InvalidInputError
from spanledger_server.settings import load_settings
from tests.support.otlp import make_span, make_traces


@pytest.fixture
def load_toml(tmp_path):
    def load_toml(toml, **flags):
        path = tmp_path / "settings.toml"
        path.write_bytes(toml if isinstance(toml, bytes) else toml.encode())
        return load_settings(path, {f"listen.{name}": value for name, value in flags.items()})

    return load_toml


def test_listen_addresses_default_to_loopback():
    listen = load_settings(None, {}).listen
    assert (listen.grpc, listen.http, listen.console) == (
        "localhost:4317",
        "localhost:4318",
        "localhost:4319",
    )


def test_flags_override_environment_and_environment_overrides_file(load_toml, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_LISTEN_HTTP", "localhost:2")
    monkeypatch.setenv("SPANLEDGER_LISTEN_CONSOLE", "localhost:2")
    monkeypatch.setenv("SPANLEDGER_INTAKE_WORKERS", "1")
    monkeypatch.setenv("SPANLEDGER_PRIVACY_ALLOW_KEYS", "shop.region, shop.tier")
    monkeypatch.setenv("SPANLEDGER_PORT", "tcp://localhost:4317")  # as Kubernetes sets it
    toml = '[listen]\ngrpc = "localhost:1"\nhttp = "localhost:1"\nconsole = "localhost:1"'
    settings = load_toml(toml, console="[::1]:3", grpc=None)
    listen = settings.listen
    assert (listen.grpc, listen.http, listen.console) == ("localhost:1", "localhost:2", "[::1]:3")
    assert settings.intake.workers == 1
    assert settings.get_tenant_settings("any").privacy.allow_keys == ("shop.region", "shop.tier")


def test_toml_key_and_environment_variable_use_encoded_name(load_toml, monkeypatch):
    """The field `WitnessSettings.interval_seconds` is encoded as `every_seconds`."""
    monkeypatch.setenv("SPANLEDGER_WITNESSES_INTERVAL_SECONDS", "5")
    assert load_toml("witnesses.every_seconds = 3").witnesses.interval_seconds == 3
    with pytest.raises(InvalidInputError, match="unknown setting `interval_seconds`"):
        load_toml("witnesses.interval_seconds = 3")
    monkeypatch.setenv("SPANLEDGER_WITNESSES_EVERY_SECONDS", "7")
    assert load_toml("witnesses.every_seconds = 3").witnesses.interval_seconds == 7


def test_tenant_table_overrides_individual_keys(load_toml):
    settings = load_toml("""
        privacy = { allow_keys = ["a"], identity_keys = ["who"] }
        dialects.actions = false
        tenants.shop.privacy.allow_keys = ["b"]
    """)
    shop, other = settings.get_tenant_settings("shop"), settings.get_tenant_settings("other")
    assert (shop.privacy.allow_keys, shop.privacy.identity_keys, shop.dialects.actions) == (
        ("b",),
        ("who",),
        False,
    )
    assert other.privacy.allow_keys == ("a",)
    assert load_settings(None, {}).tenants == {}


def test_load_settings_accepts_bom_and_crlf(load_toml):
    assert load_toml(b'\xef\xbb\xbf[privacy]\r\nallow_keys = ["a"]\r\n') == load_toml(
        '[privacy]\nallow_keys = ["a"]\n'
    )


def test_tls_paths_are_relative_to_settings_file(load_toml, tmp_path):
    assert load_toml('tls = { certificate = "c.pem", key = "k.pem" }').tls.key == str(tmp_path / "k.pem")


@pytest.mark.parametrize(
    ("toml", "expected_message"),
    [
        ("[privcy]", "unknown setting `privcy`"),
        ("privacy.allowkeys = []", "unknown setting `allowkeys` in `privacy`; did you mean `allow_keys`?"),
        ('privacy.vault = "on"', "'on' in `privacy.vault`; use one of all, off, or a list"),
        ('dialects.events = [{ name = "a", type = "efect" }]', "use one of policy, approval, effect"),
        ('alerts.rules.cost.measure = "joy"', "in `measure`; use one of cost, denials"),
        ('alerts.rules.mine.kind = "fall"', "use one of rise, threshold, findings, verification"),
        ('privacy.allow_keys = "a"', "privacy.allow_keys"),
        ("intake.workers = -1", "intake.workers"),
        ('listen.grpc = "4317"', "'4317' is not HOST:PORT"),
        ('listen.grpc = "localhost:70000"', "is not HOST:PORT"),
        ('listen.grpc = "::1:4317"', "is not HOST:PORT"),
        ('clickhouse.url = "tcp://me:hunter2@localhost"', "a ClickHouse URL has the form"),
        ("tenants.shop.intake.workers = 1", "[tenants.shop]: unknown setting `intake`"),
        ("[tenants.Shop]", "settings.toml: [tenants]: 'Shop' is not a valid tenant name"),
        ("tenants = 3", "[tenants]"),
        ('tls.certificate = "c.pem"', "must be set together"),
        ('tls.client_ca = "ca.pem"', "requires tls.certificate"),
        ('collectors.urls = ["one:4319"]', "such as https://host:4319"),
        ('collectors = { urls = ["http://one"], own = "http://two" }', "must be one of collectors.urls"),
        ('collectors = { urls = ["http://one"], own = "http://one" }', "requires collectors.secret_file"),
        ("[privacy", "is not valid TOML"),
        ("[privacy]".encode("utf-16"), "save it as UTF-8"),
        ("[clickhouse]\npassword = hunter2", "(at line 2, column 12); text goes in quotes"),
        ("[spool]\nmax_bytes = 2GiB\n", "a number has no unit"),
        ('listen.grpc =\N{NO-BREAK SPACE}"localhost:1"', "no-break space"),
        ("listen.grpc = \u201clocalhost:1\u201d", "straight quotes"),
        ("```toml\n[spool]\n```", "Markdown fence"),
        ("[prices.gpt-4.1]\ninput = 1\noutput = 2", "unknown setting `1` in `prices.gpt-4`"),
        (
            "prices = { a = { input = 1, output = 2 }, b = { input = 1 }, c = { input = 1 } }",
            "missing setting `output` in `prices.b`",
        ),
    ],
)
def test_invalid_setting_is_reported_in_one_line(load_toml, toml, expected_message):
    with pytest.raises(InvalidInputError) as raised:
        load_toml(toml)
    assert expected_message in str(raised.value)
    assert "\n" not in str(raised.value) and "hunter2" not in str(raised.value)


def test_invalid_environment_variable_is_named_in_error(monkeypatch):
    monkeypatch.setenv("SPANLEDGER_INTAKE_WORKERS", "many")
    with pytest.raises(InvalidInputError, match="SPANLEDGER_INTAKE_WORKERS"):
        load_settings(None, {})


@pytest.mark.parametrize(
    ("text", "expected_vault"),
    [("all", "all"), ("high, critical", ("high", "critical")), ("high,", ("high",))],
)
def test_environment_variable_is_list_only_with_comma(monkeypatch, text, expected_vault):
    monkeypatch.setenv("SPANLEDGER_PRIVACY_VAULT", text)
    assert load_settings(None, {}).privacy.vault == expected_vault


def test_serve_rejects_invalid_setting_before_writing_files(ledger):
    ledger.write_settings("privacy.allowkeys = []")
    (line,) = ledger.run_command("serve", code=2).stderr.splitlines()
    assert "spanledger.toml: unknown setting `allowkeys`" in line
    assert [path.name for path in ledger.path.iterdir()] == ["spanledger.toml"]


def test_allow_keys_applies_per_tenant_and_status_lists_withheld_keys(ledger):
    ledger.write_settings('[tenants.shop.privacy]\nallow_keys = ["shop.region"]')
    with ledger.start_server() as server:
        assert "[tenants.shop], but that tenant does not exist" in server.log_text
        for name in ("shop", "bank"):
            server.create_tenant(name).send_requests(
                make_traces(make_span(attributes={"shop.region": "north"}))
            )
        rows = server.query_sql(
            "SELECT Tenant FROM otel_traces WHERE SpanAttributes['shop.region'] = 'north'"
        )
        assert rows == [{"Tenant": "shop"}]
        withheld_section = server.get_output("status").partition("Withheld attributes")[2]
        assert withheld_section.splitlines()[2].split() == ["bank", "1", "shop.region"]
        assert "allow_keys" in withheld_section
