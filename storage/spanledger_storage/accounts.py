"""Creates least-privilege accounts on a ClickHouse server, using an administrator's account."""

import hashlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from msgspec import structs

from spanledger_common.errors import InvalidInputError
from spanledger_storage.client import ClickHouse
from spanledger_storage.connection import Account, Connector
from spanledger_storage.schema.cluster import DatabaseLayout
from spanledger_storage.schema.migrate import load_table_definitions
from spanledger_storage.settings import ClickHouseSettings

# Needed for inserts, erasure, retention and migrations.
_WRITER_PRIVILEGES = (
    "SELECT, INSERT, ALTER DELETE, ALTER UPDATE, CREATE TABLE, CREATE VIEW, DROP TABLE, DROP VIEW"
)
_SYSTEM_TABLES = ("parts", "detached_parts", "mutations")
_READER_MEMORY_BYTES = 4 << 30


def create_schema_and_accounts(settings: ClickHouseSettings, administrator: Account) -> list[str]:
    """Create the schema, and the writer and SQL accounts in `settings`. Return the accounts' user names."""
    connector = _create_connector(settings)
    accounts = list(filter(None, (connector.writer_account, connector.sql_account)))
    for account in accounts:
        if account.user == administrator.user:
            raise InvalidInputError(
                f"the settings name the administrator, {account.user}: give Spanledger its own user"
            )
        if not account.password:
            raise InvalidInputError(f"the settings give the account {account.user} no password")
    with _connect_as(settings, administrator) as server:
        statements = [*build_writer_account_statements(server.layout, connector.writer_account)]
        if connector.sql_account:
            statements += build_sql_account_statements(server.layout, connector.sql_account)
        for statement in statements:
            server.execute_maintenance(statement)
    return [account.user for account in accounts]


def create_tenant_account(settings: ClickHouseSettings, administrator: Account, tenant: str) -> Account:
    """Create the account that reads only the rows of `tenant`, or give it a new password.

    `tenant` is interpolated into SQL, so the caller must have validated it.
    """
    with _connect_as(settings, administrator) as server:
        account = Account(_format_tenant_user(server.layout, tenant), secrets.token_urlsafe(32))
        for statement in build_tenant_account_statements(server.layout, tenant, account.password):
            server.execute_maintenance(statement)
    return account


def _create_connector(settings: ClickHouseSettings) -> Connector:
    if not settings.url:
        raise InvalidInputError("the embedded engine has no accounts: set clickhouse.url")
    return Connector(settings, embedded=False)


def _connect_as(settings: ClickHouseSettings, account: Account) -> ClickHouse:
    url = _create_connector(settings).public_url.replace("://", f"://{quote(account.user, safe='')}@")
    return ClickHouse(Path(), structs.replace(settings, url=url, password=account.password))


def build_writer_account_statements(layout: DatabaseLayout, account: Account) -> Iterator[str]:
    grants = [f"{_WRITER_PRIVILEGES} ON `{database}`.*" for database in layout.databases]
    grants += [f"SELECT ON system.{table}" for table in _SYSTEM_TABLES]
    grants.append(f"TRUNCATE ON `{layout.database}`.model_prices")
    if layout.cluster:  # to delete on every replica, and to confirm the deletion on each
        grants += ["CLUSTER, CREATE TEMPORARY TABLE ON *.*", "READ, WRITE ON REMOTE"]
    return _build_account_statements(layout, account, grants)


def build_sql_account_statements(layout: DatabaseLayout, account: Account) -> Iterator[str]:
    return _build_account_statements(
        layout, account, [f"SELECT ON `{database}`.*" for database in layout.databases], read_only=True
    )


def _format_tenant_user(layout: DatabaseLayout, tenant: str) -> str:
    return f"{layout.database}_tenant_{tenant}"


def build_tenant_account_statements(layout: DatabaseLayout, tenant: str, password: str) -> Iterator[str]:
    """Yield the statements that create the account and row policies of `tenant`.

    Tables are granted individually and after their policy, so that none is ever readable without a filter.
    """
    prefix, user = _format_tenant_user(layout, ""), _format_tenant_user(layout, tenant)
    readable_tables = [
        table for table in load_table_definitions() if table.stores_rows or table.kind == "VIEW"
    ]
    filtered_tables = ", ".join(
        layout.get_qualified_name(table)
        for table in readable_tables
        if table.stores_rows and table.has_column("Tenant")
    )
    # This policy filters by the user who started the query, so it also applies on a shard that is reached
    # through another account. It does not restrict accounts other than tenants'.
    yield (
        f"CREATE ROW POLICY OR REPLACE tenants{layout.on_cluster_clause} ON {filtered_tables} "
        f"USING NOT startsWith(currentUser(), '{prefix}') "
        f"OR concat('{prefix}', Tenant) = currentUser() TO ALL"
    )
    grants = [
        f"SELECT ON `{database}`.{table.name}" for database in layout.databases for table in readable_tables
    ]
    yield from _build_account_statements(layout, Account(user, password), grants, read_only=True)
    yield (
        f"CREATE ROW POLICY OR REPLACE {_quote_identifier(user)}{layout.on_cluster_clause} "
        f"ON {filtered_tables} USING Tenant = '{tenant}' AS RESTRICTIVE TO {_quote_identifier(user)}"
    )


def _build_account_statements(
    layout: DatabaseLayout, account: Account, grants: list[str], *, read_only: bool = False
) -> Iterator[str]:
    """Yield statements that create `account` if needed, and set its password and exactly these `grants`."""
    user, salt = _quote_identifier(account.user), secrets.token_hex(16)
    digest = hashlib.sha256((account.password + salt).encode()).hexdigest()
    identity = f"IDENTIFIED WITH sha256_hash BY '{digest}' SALT '{salt}'"
    limits = (
        f" SETTINGS max_memory_usage_for_user = {_READER_MEMORY_BYTES} CONST, "
        "distributed_product_mode = 'global'"
    )
    yield f"CREATE USER IF NOT EXISTS {user}{layout.on_cluster_clause} {identity}"
    yield f"ALTER USER {user}{layout.on_cluster_clause} {identity}{limits if read_only else ''}"
    yield f"GRANT{layout.on_cluster_clause} {', '.join(grants)} TO {user} WITH REPLACE OPTION"


def _quote_identifier(user: str) -> str:
    return "`" + user.replace("\\", "\\\\").replace("`", "\\`") + "`"
