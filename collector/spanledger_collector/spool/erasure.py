"""Applies an erasure to the rows in a frame."""

from spanledger_collector.privacy.row_edits import find_pseudonyms, redact_pseudonyms, remove_erased_links
from spanledger_collector.spool.frames import Frame, edit_blocks
from spanledger_storage.delete.erasure import RowErasure
from spanledger_storage.schema.blocks import edit_rows
from spanledger_storage.schema.rows import RowBlock
from spanledger_storage.schema.tables import RowHeader


def erase_from_frame(erasure: RowErasure, frame: Frame) -> Frame:
    """Return `frame` without the rows, span links and pseudonyms that `erasure` names."""

    def erase_from_block(block_name: str, block: RowBlock) -> RowBlock:
        pseudonyms = erasure.pseudonyms and erasure.pseudonyms & find_pseudonyms(block)

        def erase_from_row(row: RowHeader) -> RowHeader | None:
            if row.tenant != erasure.tenant:  # a dead-letter frame can mix tenants
                return row
            if row.trace_id in erasure.traces or row.run in erasure.runs:
                return None
            row = remove_erased_links(row, erasure.traces.__contains__)
            return redact_pseudonyms(row, pseudonyms) if pseudonyms else row

        return edit_rows(block_name, block, erase_from_row)

    return edit_blocks(frame, erase_from_block)
