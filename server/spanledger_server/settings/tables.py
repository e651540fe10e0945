"""The tables of the settings file."""

from msgspec import Struct

from spanledger_analysis.alerts.rules import AlertSettings
from spanledger_analysis.prices import Price
from spanledger_audit.evidence import Rules
from spanledger_collector.dialects import DialectSettings
from spanledger_collector.limits.quota import QuotaSettings
from spanledger_collector.limits.settings import IngestSettings
from spanledger_collector.privacy import PrivacySettings
from spanledger_collector.sampling import SamplingSettings
from spanledger_collector.spool import SpoolSettings
from spanledger_server.settings.collectors import ORIGIN_PATTERN, CollectorSettings
from spanledger_server.settings.witnesses import WitnessSettings
from spanledger_storage.settings import ClickHouseSettings

MAX_PORT = 65535


def split_address(address: str) -> tuple[str, int]:
    """Split `HOST:PORT` into host and port. An IPv6 host must be in brackets, which are removed."""
    host, _, port = address.rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    if not host or (":" in host and not is_bracketed) or not port.isdecimal() or int(port) > MAX_PORT:
        raise ValueError(f"{address!r} is not HOST:PORT, such as localhost:4317 or [::1]:4317")
    return host.strip("[]"), int(port)


class ListenSettings(Struct, frozen=True, forbid_unknown_fields=True):
    grpc: str = "localhost:4317"
    http: str = "localhost:4318"
    console: str = "localhost:4319"
    console_url: str = ""  # the console's public URL, if it differs from the listen address

    def __post_init__(self) -> None:
        for address in (self.grpc, self.http, self.console):
            split_address(address)
        if self.console_url and not ORIGIN_PATTERN.fullmatch(self.console_url):
            raise ValueError(
                "console_url must be an origin with no path, such as https://spanledger.example.com"
            )


class TlsSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Paths of PEM files, for all three listeners."""

    certificate: str = ""
    key: str = ""
    client_ca: str = ""


class TenantSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The tables that `[tenants.NAME]` can override."""

    privacy: PrivacySettings = PrivacySettings()
    dialects: DialectSettings = DialectSettings()
    rules: Rules = Rules()
    alerts: AlertSettings = AlertSettings()
    witnesses: WitnessSettings = WitnessSettings()
    sampling: SamplingSettings = SamplingSettings()
    quota: QuotaSettings = QuotaSettings()


class Settings(TenantSettings, frozen=True):
    """All settings. The inherited tables apply to every tenant that is not in `tenants`."""

    listen: ListenSettings = ListenSettings()
    tls: TlsSettings = TlsSettings()
    clickhouse: ClickHouseSettings = ClickHouseSettings()
    collectors: CollectorSettings = CollectorSettings()
    intake: IngestSettings = IngestSettings()
    spool: SpoolSettings = SpoolSettings()
    prices: dict[str, Price] = {}
    tenants: dict[str, TenantSettings] = {}

    def get_tenant_settings(self, tenant: str) -> TenantSettings:
        return self.tenants.get(tenant, self)
