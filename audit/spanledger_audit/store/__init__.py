"""A log's SQLite file. Start with `schema`, then `writer` and `reader`.

`database` has the queries that both use, and `appender` the inserts.
"""
