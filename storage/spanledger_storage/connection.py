"""Creates clickhouse-connect clients for one server."""

import logging
import ssl
from typing import NamedTuple, cast
from urllib.parse import unquote

# Loaded on first use, in parallel with the engine's start-up. The engine's process never loads them.
lazy from clickhouse_connect import get_client
lazy from clickhouse_connect.common import set_setting
lazy from clickhouse_connect.driver.httpclient import HttpClient
lazy from clickhouse_connect.driver.httputil import get_pool_manager

from spanledger_common.errors import InvalidInputError
from spanledger_storage.settings import FILE_KEYS, ClickHouseSettings, parse_url

DEFAULT_DATABASE = "spanledger"
CONNECT_TIMEOUT_SECONDS = 3


class Account(NamedTuple):
    user: str
    password: str


class Connector:
    """The address and accounts in `settings`. The constructor validates them, and opens no connection."""

    def __init__(self, settings: ClickHouseSettings, *, embedded: bool) -> None:
        self._settings = settings
        self._embedded = embedded
        self._address = address = parse_url(settings.url)
        self.database = address.path.strip("/") or DEFAULT_DATABASE
        self.public_url = f"{address.scheme}://{address.netloc.rpartition('@')[2]}/{self.database}"
        self.writer_account = Account(
            unquote(address.username or "default"), settings.password or unquote(address.password or "")
        )
        self.sql_account = Account(settings.sql_user, settings.sql_password) if settings.sql_user else None
        if settings.sql_user == self.writer_account.user:
            raise InvalidInputError(
                "clickhouse.sql_user must not be the account in clickhouse.url, which can write"
            )
        if any(getattr(settings, key) for key in FILE_KEYS):
            self._check_tls_settings()

    def _check_tls_settings(self) -> None:
        settings = self._settings
        if self._address.scheme != "https":
            raise InvalidInputError(
                "clickhouse.ca and clickhouse.certificate need a URL that starts with https://"
            )
        if bool(settings.certificate) != bool(settings.key):
            raise InvalidInputError("clickhouse.certificate and clickhouse.key must be set together")
        setting_description = f"clickhouse.ca ({settings.ca})"
        try:
            context = ssl.create_default_context(cafile=settings.ca or None)
            if settings.certificate:
                setting_description = (
                    f"clickhouse.certificate and its key ({settings.certificate}, {settings.key})"
                )
                context.load_cert_chain(settings.certificate, settings.key, password="")  # never prompt
        except OSError as error:
            raise InvalidInputError(f"cannot load {setting_description}: {error.strerror}") from error

    def create_client(self, account: Account, timeout_seconds: int) -> HttpClient:
        """Connect as `account`. `timeout_seconds` limits each send and receive."""
        set_setting("max_error_size", 0)  # truncation would remove the error name, which comes last
        logging.getLogger("clickhouse_connect").setLevel(logging.ERROR)  # it logs the errors that it raises
        address, settings = self._address, self._settings
        client = get_client(
            interface=address.scheme,
            host=address.hostname,
            port=address.port or (8443 if address.scheme == "https" else 8123),
            username=account.user,
            password=account.password,
            ca_cert=settings.ca or None,
            client_cert=settings.certificate or None,
            client_cert_key=settings.key or None,
            # Without a password, the certificate also authenticates the account.
            tls_mode="strict" if account.password else None,
            compress=False,
            connect_timeout=CONNECT_TIMEOUT_SECONDS,
            send_receive_timeout=timeout_seconds,
            autogenerate_session_id=False,
            client_name="spanledger",
            # A private pool ignores HTTP_PROXY. A proxy must never see the engine's password.
            pool_mgr=get_pool_manager() if self._embedded else None,
        )
        http_client = cast("HttpClient", client)
        # A retry would send only the remainder of a streamed batch, under the whole batch's token.
        http_client.http_retries = 0
        return http_client
