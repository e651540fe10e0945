"""The ClickHouse schema. Start at the DDL in migrations/, which `migrate` applies and `cluster` adapts.

`rows` and `summary_rows` are the row types, `tables` maps them to tables, and `blocks` decodes encoded rows.
"""
