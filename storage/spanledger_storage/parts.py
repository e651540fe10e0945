"""Checks new parts of the embedded engine before the writer deletes its copy of the rows.

chdb 26.12 ignores a failed write: on a full disk it commits a truncated part and reports success.
"""

import time
from collections.abc import Collection

from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_storage.client import ClickHouse

_NEW_PARTS_QUERY = """
SELECT table, name FROM system.parts
WHERE database = currentDatabase() AND active AND level = 0 AND data_version = max_block_number
    AND modification_time >= {since:UInt32} AND has({tables:Array(String)}, table)
"""


class PartChecker:
    """Checks the parts of `tables`, and does nothing on a server.

    Pass only the tables of one writer: if this dropped another writer's part, that writer would not retry.
    """

    def __init__(self, clickhouse: ClickHouse, tables: Collection[str], *, embedded: bool = False) -> None:
        """Set `embedded` if `clickhouse` is connected by URL to an engine that another process started."""
        self._clickhouse = clickhouse
        self._tables = list(tables) if embedded or clickhouse.engine else []
        self._start_time = int(time.time())  # older parts were checked when the engine loaded them
        self._intact_parts: set[tuple[str, str]] = set()

    def check_new_parts(self) -> None:
        """Drop each new part that is corrupt, and raise UnavailableError if there was one."""
        if not self._tables:
            return
        rows = self._clickhouse.execute_statement(
            _NEW_PARTS_QUERY, {"since": self._start_time, "tables": self._tables}
        )
        parts = {(row["table"], row["name"]) for row in rows}
        corrupt_parts = {part for part in parts - self._intact_parts if not self._is_part_intact(*part)}
        self._intact_parts = parts - corrupt_parts
        for table, name in corrupt_parts:
            self._clickhouse.execute_statement(f"ALTER TABLE `{table}` DROP PART '{name}'")
        if corrupt_parts:
            raise UnavailableError("ClickHouse (embedded) could not write an insert whole: check its disk")

    def _is_part_intact(self, table: str, name: str) -> bool:
        statement = f"CHECK TABLE `{table}` PART '{name}' SETTINGS check_query_single_value_result = 0"
        try:
            return all(row["is_passed"] for row in self._clickhouse.execute_statement(statement))
        except InvalidInputError as error:
            if "NO_SUCH_DATA_PART" in str(error):
                return True  # it was just merged, which read all of it
            raise
