"""Ingest limits and the primitives that share them among tenants. Start at `settings`."""
