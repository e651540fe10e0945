"""Makes OTLP requests durable, whichever transport received them.

Start at `IngestService._ingest_request` in `service`, which shows a request's whole path. Its stages are in
`admission` (reserve), `workers` (process) and `appenders` (the audit log and the spool).
"""
