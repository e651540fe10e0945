"""The spool, ClickHouse, and the exporter that moves rows from one to the other."""

from contextlib import ExitStack

from spanledger_common.errors import UnavailableError
from spanledger_server.data_directory import DataDir
lazy from spanledger_collector.spool import Spool, SpoolExporter, SpoolSettings
lazy from spanledger_storage import ClickHouse
lazy from spanledger_storage.settings import ClickHouseSettings

DRAIN_TIMEOUT_SECONDS = 60.0


class BacklogTimeoutError(UnavailableError):
    """Nothing failed, but a backlog was not processed within the timeout."""


class TelemetryStore:
    """Opens or starts each of its parts on the first call for it, since most commands need none of them.

    The first calls are not thread-safe: a server makes them before it starts any other thread.
    """

    def __init__(
        self, data_dir: DataDir, spool_settings: SpoolSettings, clickhouse_settings: ClickHouseSettings
    ) -> None:
        self._data_dir = data_dir
        self._spool_settings = spool_settings
        self._clickhouse_settings = clickhouse_settings
        self._spool: Spool | None = None
        self._clickhouse: ClickHouse | None = None
        self._exporter: SpoolExporter | None = None
        self._exit_stack = ExitStack()

    def close(self) -> None:
        self._exit_stack.close()

    def open_spool(self) -> Spool:
        if self._spool is None:
            spool = Spool(self._data_dir.spool_directory, self._spool_settings)
            self._spool = self._exit_stack.enter_context(spool)
        return self._spool

    def start_clickhouse(self) -> ClickHouse:
        """Return the ClickHouse client. The embedded engine, if it is used, starts in the background."""
        if self._clickhouse is None:
            clickhouse = ClickHouse(self._data_dir.clickhouse_directory, self._clickhouse_settings)
            self._clickhouse = self._exit_stack.enter_context(clickhouse)
            clickhouse.start_engine()
        return self._clickhouse

    def start_exporter(self) -> SpoolExporter:
        if self._exporter is None:
            exporter = SpoolExporter(self.open_spool(), self.start_clickhouse())
            self._exporter = self._exit_stack.enter_context(exporter)
        return self._exporter

    def wait_for_spool_drain(self) -> ClickHouse:
        """Return ClickHouse once it has every row that was acknowledged before this call."""
        exporter = self.start_exporter()
        if not exporter.drain_spool(DRAIN_TIMEOUT_SECONDS):
            if export_error := exporter.get_status().last_error:
                raise UnavailableError(str(export_error))
            raise BacklogTimeoutError(
                f"the spool was not exported to ClickHouse within {DRAIN_TIMEOUT_SECONDS:g} s: retry later"
            )
        return self.start_clickhouse()
