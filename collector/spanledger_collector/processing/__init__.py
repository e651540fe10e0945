"""Turns a request into audit entries and ClickHouse rows, without I/O.

Start at `prepare_request` in `request`. `pipeline` has the stages, and `row_builder` builds the rows.
"""
