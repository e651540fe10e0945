"""Each tenant's writable audit log, and the tenant information that ingest needs."""

import threading
import time
from collections import defaultdict
from typing import NamedTuple

from spanledger_common.errors import RefusedError, SpanledgerError, UnavailableError
from spanledger_common.retry import Backoff
from spanledger_server.auth.authenticator import Authenticator
from spanledger_server.auth.registry import AccessRegistry, Tenant
from spanledger_server.auth.roles import DEFAULT_TENANT, Role, check_tenant_name
from spanledger_server.log_readers import LogReaders
from spanledger_server.settings import Settings
lazy from spanledger_audit.crypto.secrets import ensure_secrets
lazy from spanledger_audit.log import AuditLog
lazy from spanledger_collector.tenants import Sender, TenantProfile

REOPEN_BACKOFF = Backoff(initial_seconds=0.25, max_seconds=1.0)


class _OpenFailure(NamedTuple):
    message: str
    failure_count: int
    retry_time: float


class TenantManager:
    """Opens each log on first use, so that a corrupt log affects only its own tenant.

    With `is_loopback_only`, ingest needs no token until the first ingest token is created.
    """

    def __init__(
        self,
        logs: LogReaders,
        registry: AccessRegistry,
        authenticator: Authenticator,
        settings: Settings,
        *,
        is_loopback_only: bool,
    ) -> None:
        self._readers = logs
        self._registry = registry
        self._authenticator = authenticator
        self._settings = settings
        self._is_loopback_only = is_loopback_only
        self._profiles: dict[str, TenantProfile] = {}
        self._open_logs: dict[str, AuditLog] = {}
        self._open_failures: dict[str, _OpenFailure] = {}
        self._open_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def close(self) -> None:
        for log in self._open_logs.values():
            log.close()

    def allows_anonymous_ingest(self) -> bool:
        return self._is_loopback_only and not self._registry.has_issued_ingest_token()

    def authenticate_sender(self, authorization: str | None) -> Sender:
        if not authorization and self.allows_anonymous_ingest():
            return Sender(DEFAULT_TENANT)
        caller = self._authenticator.authenticate_header(authorization)
        self._authenticator.authorize_caller(caller, Role.INGEST)
        assert caller.tenant
        return Sender(caller.tenant, caller.subject, caller.team, caller.token_id)

    def get_profile(self, tenant: str) -> TenantProfile:
        if tenant not in self._profiles:
            settings = self._settings.get_tenant_settings(tenant)
            secrets = self._readers.load_secrets(tenant)
            self._profiles[tenant] = TenantProfile(
                tenant, secrets, settings.privacy, settings.dialects, settings.sampling, settings.quota
            )
        return self._profiles[tenant]

    def create_tenant(self, name: str) -> Tenant:
        check_tenant_name(name)
        if self._registry.has_tenant(name):
            raise RefusedError(f"the tenant {name} already exists")
        self.create_log(name)  # first, so that every tenant in the registry has a log
        return self._registry.add_tenant(name)

    def create_log(self, tenant: str, seed: bytes | None = None) -> None:
        """Create and open the log of `tenant`, with secrets derived from `seed`.

        In a group of collectors the default seed comes from their shared secret, so that collectors that
        create a tenant concurrently derive the same secrets.
        """
        if seed is None and self._settings.collectors.urls:
            seed = self._settings.collectors.derive_key(f"tenant {tenant}")
        with self._open_locks[tenant]:
            if tenant not in self._open_logs:
                if seed:
                    ensure_secrets(self._readers.get_keys_directory(tenant), seed)
                self._open_log(tenant)

    def get_log(self, tenant: str) -> AuditLog:
        """Return the writable log of `tenant`. Raises UnavailableError while it cannot be opened."""
        with self._open_locks[tenant]:
            if tenant in self._open_logs:
                return self._open_logs[tenant]
            failure = self._open_failures.get(tenant)
            if failure and time.monotonic() < failure.retry_time:
                raise UnavailableError(failure.message)
            try:
                # Opening would create a new log, which would hide the loss of the old one.
                if not self._readers.get_log_directory(tenant).exists():
                    raise UnavailableError("the log directory is missing")
                return self._open_log(tenant)
            except (SpanledgerError, OSError) as error:
                message = f"cannot open the audit log of {tenant}: {error}"
                failure_count = failure.failure_count + 1 if failure else 1
                retry_time = time.monotonic() + REOPEN_BACKOFF.get_delay(failure_count)
                self._open_failures[tenant] = _OpenFailure(message, failure_count, retry_time)
                raise UnavailableError(message) from error

    def get_log_size(self, tenant: str) -> int:
        """Return the entry count without opening the log for writing. Periodic jobs poll this."""
        log = self._open_logs.get(tenant)
        return log.size if log else self._readers.create_reader(tenant).get_size()

    def get_log_error(self, tenant: str) -> str | None:
        """Return why the log of `tenant` cannot be written, or None if it can."""
        try:
            write_error = self.get_log(tenant).get_write_error()
        except UnavailableError as error:
            return str(error)
        return str(write_error) if write_error else None

    def _open_log(self, tenant: str) -> AuditLog:
        self._open_logs[tenant] = AuditLog.open_or_create(
            self._readers.get_log_directory(tenant), self._readers.get_keys_directory(tenant)
        )
        return self._open_logs[tenant]
