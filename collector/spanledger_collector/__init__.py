"""The path from an OTLP request to the audit log and the spool.

`receivers` reads a request from a socket and passes it to `ingest`, where `service.py` shows its whole path.
`processing` decodes it with `otlp` and runs it through `dialects`, `privacy` and `sampling`. `spool` buffers
the resulting rows on disk and exports them to ClickHouse. `limits` bounds every stage.
"""
