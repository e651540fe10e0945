"""/healthz, /readyz and /metrics. They require no token, so they expose only totals and no tenant names."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import override

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from spanledger_collector.counters import IngestCounters
from spanledger_collector.ingest.service import IngestService
from spanledger_collector.spool import Spool, SpoolExporter
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.peers.group import PeerGroup
from spanledger_server.peers.replication import ReplicationService
from spanledger_server.tenants import TenantManager

# Only a request can show that the spool has recovered, and a load balancer sends none to an unready server.
SPOOL_ERROR_TTL_SECONDS = 15


@dataclass(frozen=True)
class ReadinessProbe:
    """Decides the response of /readyz."""

    registry: AccessRegistry
    tenants: TenantManager
    spool: Spool
    counters: IngestCounters

    def get_readiness_error(self) -> str | None:
        """Return what blocks ingest for all tenants, if anything. ClickHouse never does."""
        if all(self.tenants.get_log_error(tenant.name) for tenant in self.registry.list_tenants()):
            return "no audit log can be written"
        if self.spool.get_status().last_error:
            tenants = self.counters.get_snapshot().tenants.values()
            refusals = (refusal for counts in tenants for refusal in counts.refusals)
            if any(time.time() - refusal.last < SPOOL_ERROR_TTL_SECONDS for refusal in refusals):
                return "the spool cannot be written"
        return None


@dataclass(frozen=True, eq=False)
class MetricsCollector(Collector):
    """Reads the `spanledger_*` metrics from the components at each scrape."""

    data_path: Path
    registry: AccessRegistry
    counters: IngestCounters
    ingest: IngestService
    exporter: SpoolExporter
    peers: PeerGroup
    replication: ReplicationService

    @override
    def collect(self) -> Iterator[Metric]:
        tenants = self.counters.get_snapshot().tenants.values()
        refusals = [refusal for counts in tenants for refusal in counts.refusals]
        exporter_status = self.exporter.get_status()
        spool = exporter_status.spool
        sampling = spool.sampling.values()
        counters = {
            "requests": ("OTLP requests acknowledged.", sum(counts.requests for counts in tenants)),
            "spans": ("Spans accepted.", sum(counts.spans for counts in tenants)),
            "logs": ("Log records accepted.", sum(counts.logs for counts in tenants)),
            "metrics_not_stored": (
                "Metrics accepted and dropped.",
                sum(counts.metrics_not_stored for counts in tenants),
            ),
            "audit_events": ("Events added to audit logs.", sum(counts.audit_events for counts in tenants)),
            "audit_duplicates": (
                "Events that were resent.",
                sum(counts.audit_duplicates for counts in tenants),
            ),
            "refused_records": (
                "Records rejected individually.",
                sum(refusal.count for refusal in refusals if refusal.unit == "records"),
            ),
            "refused_requests": (
                "Requests rejected as a whole.",
                sum(refusal.count for refusal in refusals if refusal.unit == "requests"),
            ),
            "refused_credentials": (
                "Calls rejected because of their token.",
                sum(count for *_, count in self.registry.list_refusals()),
            ),
            "shed_spans": ("Spans dropped at the spool's limit.", spool.shed_spans),
            "shed_logs": ("Log records dropped at the spool's limit.", spool.shed_logs),
            "sampling_kept_spans": ("Spans kept on arrival.", sum(counts.kept for counts in sampling)),
            "sampling_rescued_spans": (
                "Buffered spans kept by a later keep decision.",
                sum(counts.rescued for counts in sampling),
            ),
            "sampling_dropped_spans": (
                "Buffered spans that were dropped.",
                sum(counts.dropped for counts in sampling),
            ),
            "sampling_decided_early_spans": (
                "Buffered spans dropped early because the tail-sampling buffer was full.",
                sum(counts.decided_early for counts in sampling),
            ),
            "shipped_spans": ("Spans written to ClickHouse by this process.", exporter_status.exported_spans),
        }
        gauges = {
            "sampling_held_spans": (
                "Spans in the tail-sampling buffer.",
                sum(counts.held for counts in sampling),
            ),
            "hold_bytes": ("Bytes in the tail-sampling buffer.", spool.hold_bytes),
            "hold_limit_bytes": ("Size limit of the tail-sampling buffer.", spool.hold_limit_bytes),
            "disk_free_bytes": (
                "Free space under the data directory.",
                shutil.disk_usage(self.data_path).free,
            ),
            "spool_bytes": ("Bytes in the spool, not yet written to ClickHouse.", spool.bytes),
            "spool_limit_bytes": ("Spool size above which spans are dropped.", spool.limit_bytes),
            "spool_oldest_seconds": ("Age of the oldest batch in the spool.", spool.oldest_seconds),
            "spool_set_aside_batches": (
                "Dead-letter batches that ClickHouse rejected.",
                len(spool.dead_letter_batches),
            ),
            "clickhouse_failing": (
                "1 if the last write to ClickHouse failed.",
                bool(exporter_status.last_error),
            ),
            "stores_failing": (
                "Audit logs and spools whose last commit failed.",
                len(self.ingest.get_commit_errors()),
            ),
        }
        for name, (description, total) in counters.items():
            yield CounterMetricFamily(f"spanledger_{name}", description, total)
        for name, (description, value) in gauges.items():
            yield GaugeMetricFamily(f"spanledger_{name}", description, value)
        peer_up = GaugeMetricFamily(
            "spanledger_sibling_up", "1 if replication from the peer works.", labels=["url"]
        )
        for url in self.peers.clients:
            peer_up.add_metric([url], url not in self.replication.errors_by_url)
        yield peer_up


def build_health_routes(probe: ReadinessProbe, metrics: MetricsCollector) -> list[Route]:
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)

    async def get_liveness(request: Request) -> Response:
        return PlainTextResponse("ok\n")

    def get_readiness(request: Request) -> Response:
        error = probe.get_readiness_error()
        return PlainTextResponse(f"{error or 'ok'}\n", 503 if error else 200)

    def get_metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return [Route("/healthz", get_liveness), Route("/readyz", get_readiness), Route("/metrics", get_metrics)]
