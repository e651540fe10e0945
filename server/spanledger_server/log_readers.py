"""Read access to the audit logs of a data directory. It needs no lock."""

from pathlib import Path

from spanledger_server.data_directory import DataDir
lazy from spanledger_audit.crypto.secrets import TenantSecrets, load_secrets
lazy from spanledger_audit.store.reader import LogReader


class LogReaders:
    """Locates each tenant's log and secrets, and creates readers of the log."""

    def __init__(self, data_dir: DataDir) -> None:
        self._data_dir = data_dir

    def get_log_directory(self, tenant: str) -> Path:
        return self._data_dir.logs_directory / tenant

    def get_keys_directory(self, tenant: str) -> Path:
        return self._data_dir.keys_directory / tenant

    def load_secrets(self, tenant: str) -> TenantSecrets:
        return load_secrets(self.get_keys_directory(tenant))

    def create_reader(self, tenant: str, *, by_run: bool = False) -> LogReader:
        """Return a reader of this collector's log. Only lookups `by_run` need the tenant's secrets."""
        return LogReader(self.get_log_directory(tenant), self.load_secrets(tenant) if by_run else None)
