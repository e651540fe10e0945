"""The settings: `tables.py` defines them, and `loading.py` reads them."""

from spanledger_server.settings.loading import load_settings
from spanledger_server.settings.tables import (
    ListenSettings,
    Settings,
    TenantSettings,
    TlsSettings,
    split_address,
)

__all__ = ["ListenSettings", "Settings", "TenantSettings", "TlsSettings", "load_settings", "split_address"]
