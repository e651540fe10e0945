"""The collector's view of senders and tenants. The server implements TenantProvider."""

from typing import Protocol

from msgspec import Struct

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.log import AuditLog
from spanledger_collector.dialects import DialectSettings
from spanledger_collector.limits.quota import QuotaSettings
from spanledger_collector.privacy import PrivacySettings
from spanledger_collector.sampling import SamplingSettings


class Sender(Struct, frozen=True):
    """The identity that a request's credential establishes."""

    tenant: str
    subject: str = ""
    team: str = ""
    token_id: str = ""


class TenantProfile(Struct, frozen=True):
    """The secrets and settings that processing a tenant's requests needs. It is pickled for workers."""

    tenant: str
    secrets: TenantSecrets
    privacy: PrivacySettings
    dialects: DialectSettings
    sampling: SamplingSettings = SamplingSettings()
    quota: QuotaSettings = QuotaSettings()


class TenantProvider(Protocol):
    def authenticate_sender(self, authorization: str | None) -> Sender:
        """Return the sender for the header's value, or raise UnauthenticatedError or ForbiddenError."""

    def get_profile(self, tenant: str) -> TenantProfile:
        """Raises UnavailableError while the secrets of `tenant` cannot be read."""

    def get_log(self, tenant: str) -> AuditLog:
        """Raises UnavailableError while the log of `tenant` cannot be opened for writing."""
