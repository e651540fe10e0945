"""The composition root: builds the components in dependency order, and closes them in reverse.

`open_reader`, `open_writer` and `open_server` each yield one of the contexts in `contexts.py`. Imports are
lazy, and most components are built on first use, so that a command loads and starts only what it needs.
"""

import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from msgspec.structs import asdict, replace

from spanledger_common.errors import InvalidInputError, RefusedError, SpanledgerError
from spanledger_server.auth.authenticator import Authenticator
from spanledger_server.auth.registry import REGISTRY_FILE, AccessRegistry
from spanledger_server.auth.roles import DEFAULT_TENANT
from spanledger_server.contexts import ReaderContext, ServerContext, WriterContext
from spanledger_server.data_directory import DataDir
from spanledger_server.log_readers import LogReaders
lazy from spanledger_audit.log import AuditLog
lazy from spanledger_collector.counters import IngestCounters
lazy from spanledger_collector.ingest.service import IngestService
lazy from spanledger_server.alerting.monitor import AlertMonitor
lazy from spanledger_server.alerting.verifier import BackgroundVerifier
lazy from spanledger_server.app.scheduler import PeriodicJob
lazy from spanledger_server.auth.sessions import SIGN_IN_LINK_TTL_SECONDS, SessionStore
lazy from spanledger_server.consumers.findings import FindingsRecorder
lazy from spanledger_server.consumers.log_consumer import LogConsumer
lazy from spanledger_server.consumers.steps import StepExecutor, StepRunner
lazy from spanledger_server.consumers.summaries import SummaryProjector
lazy from spanledger_server.consumers.worker import ConsumerWorker
lazy from spanledger_server.endpoints import Endpoints
lazy from spanledger_server.erasure_journal import ErasureJournal
lazy from spanledger_server.lifecycle.clock import ClockGuard
lazy from spanledger_server.lifecycle.erasure import ErasureService
lazy from spanledger_server.lifecycle.group_erasure import GroupErasureService
lazy from spanledger_server.lifecycle.retention import RetentionService
lazy from spanledger_server.lifecycle.witnessing import CosigningService
lazy from spanledger_server.peers.group import PeerGroup
lazy from spanledger_server.peers.replication import ReplicationService
lazy from spanledger_server.settings import Settings, load_settings
lazy from spanledger_server.telemetry_store import TelemetryStore
lazy from spanledger_server.tenants import TenantManager

SUMMARY_TIMEOUT_SECONDS = 60.0  # how long a query to a server waits for the summaries
SHUTDOWN_DRAIN_SECONDS = 15.0
SHUTDOWN_SUMMARY_SECONDS = 5.0  # after this, a stopping server starts no summary step
SHUTDOWN_STEP_SECONDS = 10.0  # after this, it kills the worker in the middle of a step


@contextmanager
def open_reader(data_dir: DataDir, config: Path | None = None) -> Iterator[ReaderContext]:
    """Open `data_dir` without a lock. `config` replaces its settings file."""
    settings_file = data_dir.find_settings_file(config)
    with ExitStack() as stack:
        yield _build_reader(stack, data_dir, settings_file, cache(lambda: load_settings(settings_file, {})))


@contextmanager
def open_writer(
    data_dir: DataDir, config: Path | None = None, flags: Mapping[str, object] | None = None
) -> Iterator[WriterContext]:
    """Open `data_dir` for a command that holds its write lock. `flags` override settings."""
    settings_file = data_dir.find_settings_file(config)
    settings = load_settings(settings_file, flags or {})
    with ExitStack() as stack:
        reader = _build_reader(stack, data_dir, settings_file, lambda: settings)
        telemetry = stack.enter_context(
            closing(TelemetryStore(data_dir, settings.spool, settings.clickhouse))
        )

        @cache
        def get_step_runner() -> StepRunner:
            clients, is_embedded = reader.get_peers().clients, not settings.clickhouse.url
            return StepRunner(telemetry.start_clickhouse, settings, clients, is_embedded=is_embedded)

        yield _build_writer(
            stack,
            reader,
            telemetry,
            console_url=_get_console_url(settings, f"http://{settings.listen.console}"),
            is_loopback_only=False,
            max_join_attempts=1,
            get_step_executor=get_step_runner,
            summary_timeout_seconds=math.inf,
            finish_summaries=lambda summaries: summaries.summarize_backlog(None, math.inf),
            wait_until_idle=lambda: None,
        )


@contextmanager
def open_server(
    data_dir: DataDir, settings_file: Path | None, settings: Settings, endpoints: Endpoints
) -> Iterator[ServerContext]:
    """Open `data_dir` for a server that holds its server lock and listens on `endpoints`."""
    with ExitStack() as stack:
        reader = _build_reader(stack, data_dir, settings_file, lambda: settings)
        telemetry = stack.enter_context(
            closing(TelemetryStore(data_dir, settings.spool, settings.clickhouse))
        )
        worker = stack.enter_context(closing(ConsumerWorker(telemetry.start_clickhouse(), settings)))

        def finish_summaries(summaries: SummaryProjector) -> None:
            kill_timer = threading.Timer(SHUTDOWN_STEP_SECONDS, worker.close)
            kill_timer.start()
            try:
                summaries.summarize_backlog(None, SHUTDOWN_SUMMARY_SECONDS)
            finally:
                kill_timer.cancel()

        console_url = _get_console_url(settings, endpoints.console)
        writer: WriterContext = _build_writer(
            stack,
            reader,
            telemetry,
            console_url=console_url,
            is_loopback_only=endpoints.is_ingest_loopback_only,
            max_join_attempts=sys.maxsize,
            get_step_executor=lambda: worker,
            summary_timeout_seconds=SUMMARY_TIMEOUT_SECONDS,
            finish_summaries=finish_summaries,
            wait_until_idle=lambda: writer.start_ingest().wait_until_idle(),
        )
        # `cache` can build a component twice under concurrent calls, so build all before serving.
        writer.get_group_erasure()
        writer.get_retention()
        writer.get_cosigning()
        writer.start_ingest()
        stack.callback(writer.authenticator.flush_token_usage)
        yield ServerContext(
            **asdict(writer),
            endpoints=endpoints,
            console_url=console_url,
            sign_in_links=SessionStore(SIGN_IN_LINK_TTL_SECONDS),
        )


def list_periodic_jobs(server: ServerContext) -> list[PeriodicJob]:
    """Bind the server's periodic jobs to its components. Add a new job here."""
    log_consumer = LogConsumer(
        server.registry,
        server.replication,
        server.get_summaries(),
        server.get_findings(),
        server.start_ingest().wait_until_idle,
        is_primary=server.get_peers().is_primary,
    )

    def flush_counters() -> None:
        server.authenticator.flush_token_usage()
        server.get_counters().save_counters()

    def for_each_monitor(function: Callable[[AlertMonitor], None]) -> None:
        server.registry.for_each_tenant(lambda tenant: function(server.get_alert_monitor(tenant)))

    def verify_logs() -> None:
        with closing(BackgroundVerifier()) as verifier:
            for_each_monitor(lambda monitor: monitor.verify_log_if_due(verifier))

    fetch_keep_decisions = partial(server.replication.fetch_keep_decisions, server.telemetry.open_spool())
    # The numbers are the interval and the initial delay, in seconds. Alert, verification and witness jobs
    # poll every second, and each tenant's settings decide when its work is due.
    return [
        PeriodicJob("consume_logs", log_consumer.consume_logs, 3, 3),
        PeriodicJob("replicate_from_peers", server.replication.replicate_from_peers, 1, 1),
        PeriodicJob("fetch_keep_decisions", fetch_keep_decisions, 1, 1),
        PeriodicJob("flush_counters", flush_counters, 1, 1),
        PeriodicJob("evaluate_alerts", partial(for_each_monitor, AlertMonitor.evaluate_rules_if_due), 1, 1),
        PeriodicJob("verify_logs", verify_logs, 1, 1),
        PeriodicJob("deliver_alerts", partial(for_each_monitor, AlertMonitor.deliver_notifications), 1, 1),
        PeriodicJob("run_scheduled_retirement", server.get_retention().run_scheduled_retirement, 3600, 60),
        PeriodicJob("finish_erasures", server.get_erasure().finish_interrupted_work, 2, 0),
        PeriodicJob("cosign_checkpoints", server.get_cosigning().cosign_due_checkpoints, 1, 1),
    ]


def _build_reader(
    stack: ExitStack, data_dir: DataDir, settings_file: Path | None, get_settings: Callable[[], Settings]
) -> ReaderContext:
    registry = stack.enter_context(closing(AccessRegistry(data_dir.state_directory / REGISTRY_FILE)))
    logs = LogReaders(data_dir)
    return ReaderContext(
        data_dir=data_dir,
        settings_file=settings_file,
        registry=registry,
        authenticator=Authenticator(registry),
        logs=logs,
        get_settings=get_settings,
        get_counters=cache(lambda: IngestCounters(data_dir.state_directory / "tally.json")),
        get_peers=cache(lambda: stack.enter_context(closing(PeerGroup(get_settings(), logs)))),
        get_access_log=_refuse_access_log,
    )


def _build_writer(
    stack: ExitStack,
    reader: ReaderContext,
    telemetry: TelemetryStore,
    *,
    console_url: str,
    is_loopback_only: bool,
    max_join_attempts: int,
    get_step_executor: Callable[[], StepExecutor],
    summary_timeout_seconds: float,
    finish_summaries: Callable[[SummaryProjector], object],
    wait_until_idle: Callable[[], None],
) -> WriterContext:
    """The keyword arguments are all that differs between the components of a command and of a server."""
    data_dir, registry, logs = reader.data_dir, reader.registry, reader.logs
    settings, peers = reader.get_settings(), reader.get_peers()
    if peers.clients and not settings.clickhouse.url:
        raise InvalidInputError("several collectors need one ClickHouse server: set clickhouse.url")
    registry.enable_query_cache()
    data_dir.clear_temporary_directory()
    tenants = TenantManager(logs, registry, reader.authenticator, settings, is_loopback_only=is_loopback_only)
    stack.callback(tenants.close)
    replication = ReplicationService(peers, registry, tenants, data_dir)
    replication.join_group(max_join_attempts)
    if not registry.has_tenant(DEFAULT_TENANT):
        tenants.create_tenant(DEFAULT_TENANT)

    @cache
    def get_summaries() -> SummaryProjector:
        executor = get_step_executor()
        return SummaryProjector(
            registry, logs, tenants, telemetry, peers, replication, executor, summary_timeout_seconds
        )

    @cache
    def get_findings() -> FindingsRecorder:
        return FindingsRecorder(data_dir, tenants, get_step_executor(), wait_until_idle)

    @cache
    def get_erasure() -> ErasureService:
        journal, counters = ErasureJournal(data_dir), reader.get_counters()
        return ErasureService(journal, registry, tenants, telemetry, counters, get_summaries())

    @cache
    def get_retention() -> RetentionService:
        clock = ClockGuard(data_dir.state_directory, registry, tenants)
        return RetentionService(clock, registry, tenants, peers, replication, get_findings(), telemetry)

    @cache
    def create_alert_monitor(tenant: str) -> AlertMonitor:
        alerts = settings.get_tenant_settings(tenant).alerts
        return AlertMonitor(
            tenant,
            alerts,
            data_dir,
            tenants,
            telemetry,
            get_summaries(),
            lambda: reader.list_service_problems(tenant),
            console_url=console_url,
            is_primary=peers.is_primary,
        )

    monitor_lock = threading.Lock()

    def get_alert_monitor(tenant: str) -> AlertMonitor:
        with monitor_lock:  # a tenant can be created while other threads run
            return create_alert_monitor(tenant)

    def finish_ingest() -> None:
        reader.get_counters().save_counters()
        is_drained = telemetry.start_exporter().drain_spool(SHUTDOWN_DRAIN_SECONDS)
        # Other clients read a ClickHouse server. A query of the embedded engine updates the summaries first.
        if is_drained and settings.clickhouse.url and peers.is_primary:
            with suppress(SpanledgerError):  # the next start summarizes the rest
                finish_summaries(get_summaries())

    @cache
    def start_ingest() -> IngestService:
        telemetry.start_exporter()
        spool, counters = telemetry.open_spool(), reader.get_counters()
        erasure_filter = get_erasure().ingest_filter
        stack.callback(finish_ingest)  # runs after IngestService has finished the requests in flight
        trace_context_directory = reader.data_dir.state_directory / "trace_context"
        return stack.enter_context(
            IngestService(tenants, spool, counters, settings.intake, erasure_filter, trace_context_directory)
        )

    return WriterContext(
        **asdict(replace(reader, get_access_log=tenants.get_log)),
        tenants=tenants,
        telemetry=telemetry,
        replication=replication,
        get_summaries=get_summaries,
        get_findings=get_findings,
        get_erasure=get_erasure,
        get_group_erasure=cache(lambda: GroupErasureService(get_erasure(), peers, replication, tenants)),
        get_retention=get_retention,
        get_cosigning=cache(lambda: CosigningService(settings, registry, logs, tenants)),
        get_alert_monitor=get_alert_monitor,
        start_ingest=start_ingest,
    )


def _refuse_access_log(tenant: str) -> AuditLog:
    raise RefusedError(f"cannot record an access to the tenant {tenant} without the write lock")


def _get_console_url(settings: Settings, listen_url: str) -> str:
    """Return the console's public URL. It never comes from a request, whose Host header can be forged."""
    return settings.listen.console_url.rstrip("/") or re.sub(
        r"//(0\.0\.0\.0|\[::\]):", "//localhost:", listen_url
    )
