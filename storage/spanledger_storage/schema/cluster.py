"""The database layout, and the schema for a cluster, which is derived from the one in migrations/.

On a cluster `<database>_local` holds each shard's replicated tables, and the views over them. The database
itself holds a Distributed table of the same name for each, so queries and inserts are the same everywhere.
"""

import re
from collections.abc import Iterator

from msgspec import Struct

CLUSTER_SETTINGS = {
    # An insert returns once a majority of each shard's replicas has it. A shard skips a repeated token.
    "distributed_foreground_insert": 1,
    "insert_quorum": "auto",
    # Reads go to the replica that took the writes, for as long as it is up.
    "load_balancing": "in_order",
    # A subquery sees every shard.
    "distributed_product_mode": "global",
    "parallel_distributed_insert_select": 0,
}

_CREATE = re.compile(
    r"(?P<create_clause>CREATE (?:OR REPLACE )?(?P<kind>TABLE|VIEW|MATERIALIZED VIEW)(?: IF NOT EXISTS)?) "
    r"(?P<name>\w+)(?P<body>\s.*)",
    re.DOTALL,
)
_ENGINE = re.compile(r"ENGINE = (\w*MergeTree)(?:\((.*)\))?")
_TABLE_REFERENCE = re.compile(r"\b(FROM|JOIN|TO) (\w+)")


class TableDefinition(Struct, frozen=True):
    """One CREATE statement of a migration."""

    create_clause: str
    kind: str
    name: str
    body: str

    @property
    def stores_rows(self) -> bool:
        return bool(_ENGINE.search(self.body))

    def has_column(self, column: str) -> bool:
        """Return whether the table declares `column`, and not as MATERIALIZED."""
        return bool(re.search(rf"^ +{column} (?!.*MATERIALIZED)", self.body, re.MULTILINE))

    @property
    def sharding_key(self) -> str:
        """The sharding expression, or empty for a table that every node has in full.

        Rows that replace one another must be on one shard, and so must the rows of one trace.
        """
        if self.has_column("Key"):  # a summary, whose first trace can change between revisions
            return "cityHash64(Key)"
        if self.has_column("TraceId") and self.has_column("RecordId"):  # many log records have no trace
            return "cityHash64(if(TraceId = '', RecordId, TraceId))"
        return "cityHash64(TraceId)" if self.has_column("TraceId") else ""


def parse_definition(statement: str) -> TableDefinition:
    match = _CREATE.fullmatch(statement)
    if not match:
        raise NotImplementedError(f"unsupported statement in a migration: {statement[:60]}")
    return TableDefinition(**match.groupdict())


class DatabaseLayout(Struct, frozen=True):
    database: str
    cluster: str = ""

    @property
    def storage_database(self) -> str:
        """The database that holds the parts."""
        return f"{self.database}_local" if self.cluster else self.database

    @property
    def on_cluster_clause(self) -> str:
        return f" ON CLUSTER '{self.cluster}'" if self.cluster else ""

    @property
    def databases(self) -> list[str]:
        return sorted({self.database, self.storage_database})

    def build_alter_clause(self, table: str) -> str:
        return f"ALTER TABLE `{self.storage_database}`.{table}{self.on_cluster_clause}"

    def build_all_replicas_query(self, query: str) -> str:
        """Wrap `query`, which reads system tables, so that it returns the rows of every replica."""
        return f"SELECT * FROM clusterAllReplicas('{self.cluster}', view({query}))" if self.cluster else query

    def get_qualified_name(self, table: TableDefinition) -> str:
        return f"`{self.storage_database if table.sharding_key else self.database}`.{table.name}"

    def build_cluster_statements(
        self, definition: TableDefinition, earlier_definitions: dict[str, TableDefinition]
    ) -> Iterator[str]:
        """Yield the statements that create `definition` on a cluster, after `earlier_definitions`."""
        local_name, public_name = (
            f"`{self.storage_database}`.{definition.name}",
            f"`{self.database}`.{definition.name}",
        )

        def qualify_reference(reference: re.Match[str]) -> str:
            if reference[2] not in earlier_definitions:
                return reference[0]
            table = earlier_definitions[reference[2]]
            if table.stores_rows:
                return f"{reference[1]} {self.get_qualified_name(table)}"
            return f"{reference[1]} `{self.storage_database}`.{table.name}"

        body = _TABLE_REFERENCE.sub(qualify_reference, definition.body)
        if definition.stores_rows:
            body = _ENGINE.sub(
                lambda engine: self._build_replicated_engine(definition, *engine.groups()), body
            )
            body += ", finished_mutations_to_keep = 1"  # see mutations.py
            if not definition.sharding_key:
                yield f"{definition.create_clause} {public_name}{self.on_cluster_clause}{body}"
                return
        yield f"{definition.create_clause} {local_name}{self.on_cluster_clause}{body}"

        engine = f"Distributed('{self.cluster}', '{self.storage_database}', '{definition.name}'"
        if definition.kind == "VIEW":
            yield (
                f"CREATE OR REPLACE TABLE {public_name}{self.on_cluster_clause} "
                f"ENGINE = {engine}) EMPTY AS SELECT * FROM {local_name}"
            )
        elif definition.kind == "TABLE":
            key = (
                definition
                if definition.stores_rows
                else earlier_definitions[definition.name.removesuffix("_inlet")]
            ).sharding_key
            yield (
                f"CREATE TABLE IF NOT EXISTS {public_name}{self.on_cluster_clause} AS {local_name} "
                f"ENGINE = {engine}, {key})"
            )

    def _build_replicated_engine(self, table: TableDefinition, engine: str, arguments: str | None) -> str:
        shard, replica = ("{shard}", "{replica}") if table.sharding_key else ("all", "{shard}-{replica}")
        replication_arguments = f"'/clickhouse/tables/{shard}/{self.database}/{table.name}', '{replica}'"
        return f"ENGINE = Replicated{engine}({', '.join(filter(None, (replication_arguments, arguments)))})"
