"""What an operation can use, depending on where it runs. `app/root.py` builds these contexts.

Only operation handlers read a context. A component gets its dependencies from its constructor. A field named
with a verb is a function that builds its result on the first call, because not every command needs it.
"""

# msgspec evaluates unquoted annotations, which would resolve the lazy imports whenever a command starts.
# ruff: noqa: UP037

import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from spanledger_server.auth.authenticator import Authenticator
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.data_directory import DataDir
from spanledger_server.log_readers import LogReaders
lazy from spanledger_audit.log import AuditLog
lazy from spanledger_collector.counters import IngestCounters
lazy from spanledger_collector.ingest.service import IngestService
lazy from spanledger_collector.services import ServiceProblem, iter_service_problems
lazy from spanledger_server.alerting.monitor import AlertMonitor
lazy from spanledger_server.auth.sessions import SessionStore
lazy from spanledger_server.consumers.findings import FindingsRecorder
lazy from spanledger_server.consumers.summaries import SummaryProjector
lazy from spanledger_server.endpoints import Endpoints
lazy from spanledger_server.lifecycle.erasure import ErasureService
lazy from spanledger_server.lifecycle.group_erasure import GroupErasureService
lazy from spanledger_server.lifecycle.retention import RetentionService
lazy from spanledger_server.lifecycle.witnessing import CosigningService
lazy from spanledger_server.peers.group import PeerGroup
lazy from spanledger_server.peers.replication import ReplicationService
lazy from spanledger_server.settings import Settings
lazy from spanledger_server.telemetry_store import TelemetryStore
lazy from spanledger_server.tenants import TenantManager


class ReaderContext(Struct, frozen=True, kw_only=True):
    """Read access to a data directory. It holds no lock, so a server can be running there."""

    data_dir: DataDir
    settings_file: Path | None
    registry: AccessRegistry
    authenticator: Authenticator
    logs: LogReaders
    get_settings: "Callable[[], Settings]"
    get_counters: "Callable[[], IngestCounters]"
    get_peers: "Callable[[], PeerGroup]"
    # The log that records a tenant's reads with a token. Without the write lock it raises RefusedError.
    get_access_log: "Callable[[str], AuditLog]"

    def list_service_problems(self, tenant: str) -> list[ServiceProblem]:
        """Return the services of `tenant` that yield no audit events or have gone silent."""
        services, has_peers = (
            self.get_counters().get_services(tenant),
            len(self.get_settings().collectors.urls) > 1,
        )
        return list(iter_service_problems(services, time.time(), has_peers=has_peers))


class WriterContext(ReaderContext, frozen=True, kw_only=True):
    """For the holder of the write lock: a server, or a command while no server is running."""

    tenants: "TenantManager"
    telemetry: "TelemetryStore"
    replication: "ReplicationService"
    get_summaries: "Callable[[], SummaryProjector]"
    get_findings: "Callable[[], FindingsRecorder]"
    get_erasure: "Callable[[], ErasureService]"
    get_group_erasure: "Callable[[], GroupErasureService]"
    get_retention: "Callable[[], RetentionService]"
    get_cosigning: "Callable[[], CosigningService]"
    get_alert_monitor: "Callable[[str], AlertMonitor]"
    start_ingest: "Callable[[], IngestService]"


class ServerContext(WriterContext, frozen=True, kw_only=True):
    """A running server."""

    endpoints: "Endpoints"
    console_url: str
    sign_in_links: "SessionStore"
