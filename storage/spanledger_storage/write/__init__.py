"""Writes rows to ClickHouse: `table_writer` for batches from the spool, `summaries` for run summaries."""
