"""The durable queue between ingest and ClickHouse. Start at `spool`, and then `exporter`, which drains it.

`frames` is the file format, `index` and `quota` are the spool's bookkeeping, and `erasure` and `expiry` edit
queued rows. `tail_sampling` buffers the spans that were not sampled.
"""

from spanledger_collector.spool.exporter import SpoolExporter, SpoolExporterStatus
from spanledger_collector.spool.spool import (
    DeadLetterBatch,
    Spool,
    SpoolFullError,
    SpoolSettings,
    SpoolStatus,
)
from spanledger_collector.spool.tail_sampling import SamplingCounts

__all__ = [
    "DeadLetterBatch",
    "SamplingCounts",
    "Spool",
    "SpoolExporter",
    "SpoolExporterStatus",
    "SpoolFullError",
    "SpoolSettings",
    "SpoolStatus",
]
