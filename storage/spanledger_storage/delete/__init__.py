"""Deletes rows from ClickHouse: `erasure` on request, and `retention` by age."""
