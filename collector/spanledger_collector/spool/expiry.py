"""Applies retention to dead-letter rows, which would otherwise stay in the spool indefinitely."""

from collections.abc import Mapping
from datetime import datetime

from spanledger_collector.spool.frames import Frame, edit_blocks
from spanledger_storage.delete.retention import RowRetentionPolicy
from spanledger_storage.schema.blocks import edit_rows
from spanledger_storage.schema.rows import RowBlock
from spanledger_storage.schema.tables import TABLES_BY_BLOCK, RowHeader


def expire_from_frame(policies: Mapping[str, RowRetentionPolicy], now: datetime, frame: Frame) -> Frame:
    """Return `frame` without the rows that have expired at `now`. `policies` is by tenant."""

    def expire_from_block(block_name: str, block: RowBlock) -> RowBlock:
        def expire_row(row: RowHeader) -> RowHeader | None:
            policy = policies.get(row.tenant, RowRetentionPolicy())
            return row if policy.retains_row(TABLES_BY_BLOCK[block_name], row, now) else None

        return edit_rows(block_name, block, expire_row)

    return edit_blocks(frame, expire_from_block)
