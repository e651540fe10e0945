"""Inserts one table's rows of a batch exactly once, and isolates the rows that ClickHouse rejects."""

import secrets
from collections.abc import Callable, Iterable, Sequence

from spanledger_common.errors import InvalidInputError, SpanledgerError, UnavailableError
from spanledger_storage.client import ClickHouse, QueryParameters
from spanledger_storage.schema.tables import RECEIVED_IN_PERIOD, TABLES_BY_BLOCK, Table
from spanledger_storage.write.nested_calls import deduplicate_nested_calls

# Enough to find a few invalid rows among 100,000 by bisection, and to stop early if all are invalid.
MAX_REJECTED_INSERTS = 64

# For each request in a batch: the time it was received, and a function that loads its encoded rows.
type RequestLineLoaders = Sequence[tuple[int, Callable[[], bytes]]]


class TableWriter:
    """Writes one batch. `rejected_lines` then has the invalid rows, and `rejection_reason` the error."""

    def __init__(self, clickhouse: ClickHouse, table: Table) -> None:
        self._clickhouse = clickhouse
        self._table = table
        self._rejected_insert_count = 0
        self.rejected_lines: list[bytes] = []
        self.rejection_reason: str | None = None

    def write_batch(self, requests: RequestLineLoaders, token: str, *, in_doubt: bool) -> None:
        """Insert the rows of `requests`. After UnavailableError, retry with the same `token`.

        Set `in_doubt` if an earlier attempt may have been interrupted.
        """
        token = f"{token}/{self._table.name}"
        if not self._try_insert((load_lines() for _, load_lines in requests), token):
            self._insert_by_bisection(
                [line for _, load_lines in requests for line in load_lines().splitlines(keepends=True)], token
            )
        received_times = {received for received, _ in requests}
        period = {"first": min(received_times), "last": max(received_times)}
        try:
            if (
                in_doubt
                and not self.rejected_lines
                and (missing_times := received_times - self._select_received_times(period))
            ):
                # ClickHouse records a token before it commits the part, so a crash can leave it without rows.
                lines = (load_lines() for received, load_lines in requests if received in missing_times)
                self._clickhouse.insert_lines(
                    self._table.staging_table, self._table.columns, lines, secrets.token_hex(16)
                )
            if self._table is TABLES_BY_BLOCK["model_calls"]:
                deduplicate_nested_calls(self._clickhouse, period)
        except SpanledgerError as error:
            raise UnavailableError(str(error)) from error

    def _try_insert(self, lines: Iterable[bytes], token: str) -> bool:
        """Return False if ClickHouse rejects the rows."""
        try:
            self._clickhouse.insert_lines(self._table.staging_table, self._table.columns, lines, token)
        except InvalidInputError as error:
            self._rejected_insert_count += 1
            self.rejection_reason = f"{self._table.name}: {error}"
            return False
        return True

    def _insert_by_bisection(self, lines: list[bytes], token: str) -> None:
        """Insert each half of the rejected `lines`, and recurse into a half that is rejected again."""
        if len(lines) < 2 or self._rejected_insert_count >= MAX_REJECTED_INSERTS:
            self.rejected_lines += lines
            return
        middle = len(lines) // 2
        for half_index, half in enumerate((lines[:middle], lines[middle:])):
            if not self._try_insert([b"".join(half)], f"{token}/{half_index}"):
                self._insert_by_bisection(half, f"{token}/{half_index}")

    def _select_received_times(self, period: QueryParameters) -> set[int]:
        query = f"SELECT DISTINCT toUnixTimestamp64Nano(Received) AS time FROM {self._table.name}"
        return {
            row["time"]
            for row in self._clickhouse.execute_statement(f"{query} WHERE {RECEIVED_IN_PERIOD}", period)
        }
