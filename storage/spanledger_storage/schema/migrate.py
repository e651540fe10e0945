"""Applies the files in migrations/ to a database.

Every statement is idempotent, so a migration is safe after a crash and beside another collector's.
"""

import re
from collections.abc import Iterator
from pathlib import Path

lazy from clickhouse_connect.driver import Client

from spanledger_common.errors import UnavailableError
from spanledger_common.versions import check_format_version
from spanledger_storage.schema.cluster import DatabaseLayout, TableDefinition, parse_definition

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
SCHEMA_VERSION = len(MIGRATIONS)


def _read_statements(migration: Path) -> list[str]:
    text = re.sub(r"^ *--.*\n", "", migration.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return [statement.strip() for statement in text.split(";\n")[:-1]]


def load_table_definitions() -> list[TableDefinition]:
    """Return the latest definition of every table and view."""
    definitions = (
        parse_definition(statement) for migration in MIGRATIONS for statement in _read_statements(migration)
    )
    return list({definition.name: definition for definition in definitions}.values())


def build_migration_statements(layout: DatabaseLayout, stored_version: int = 0) -> Iterator[str]:
    """Yield the statements that upgrade a database from `stored_version` to SCHEMA_VERSION."""
    definitions: dict[str, TableDefinition] = {}
    for version, migration in enumerate(MIGRATIONS, 1):
        for statement in _read_statements(migration):
            definition = parse_definition(statement)
            if version > stored_version:
                yield from (
                    layout.build_cluster_statements(definition, definitions)
                    if layout.cluster
                    else [statement]
                )
            definitions[definition.name] = definition
        if version > stored_version:
            yield f"INSERT INTO schema_versions (Version) SELECT {version}"


def migrate_schema(client: Client, layout: DatabaseLayout) -> None:
    """Create or upgrade the database, and select it on `client`.

    It checks before it creates anything, so an account without CREATE privileges can use a current database.
    """
    _check_layout(client, layout)
    for database in layout.databases:
        if not client.command(f"EXISTS DATABASE `{database}`"):
            client.command(f"CREATE DATABASE IF NOT EXISTS `{database}`{layout.on_cluster_clause}")
    client.database = layout.database
    stored_version = 0
    if client.command("EXISTS TABLE schema_versions"):
        stored_version = int(client.raw_query("SELECT max(Version) FROM schema_versions"))
    check_format_version(f"the ClickHouse database {layout.database}", stored_version, SCHEMA_VERSION)
    for statement in build_migration_statements(layout, stored_version):
        client.command(statement)


def _check_layout(client: Client, layout: DatabaseLayout) -> None:
    """Raise if the database was created with another layout. Erasure would then reach one node or none."""
    engine = client.raw_query(
        f"SELECT engine FROM system.tables WHERE database = '{layout.database}' AND name = 'otel_traces'"
    ).strip()
    if engine and (engine == b"Distributed") != bool(layout.cluster):
        stored_layout, remedy = ("one server", "unset") if layout.cluster else ("a cluster", "set")
        raise UnavailableError(
            f"the ClickHouse database {layout.database} was created for {stored_layout}: "
            f"{remedy} clickhouse.cluster"
        )
