"""Reads what a running server has stored."""

import base64
import json

from spanledger_collector.spool.frames import decode_frames


def query_server(server, query):
    """Run the SQL `query` through the API of `server`, and return its rows as dicts."""
    result = b"".join(base64.b64decode(chunk["data"]) for chunk in server.call_operation("sql", query=query))
    return [json.loads(line) for line in result.splitlines()]


def select_tenant_rows(tenant, table, columns="*"):
    return query_server(
        tenant.server, f"SELECT {columns} FROM {table} WHERE Tenant = '{tenant.name}' ORDER BY ALL"
    )


def get_ingest_counters(tenant):
    return tenant.call_operation("status")[0]["tenants"][0]["received"]


def find_text_locations(server, *needles):
    """Return the ClickHouse tables and the files of `server` that contain any of `needles`.

    A byte search cannot see into compressed data, so tables are queried and spool frames are decompressed.
    """
    locations = set()
    tables_query = (
        "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
    )
    for table in (row["name"] for row in query_server(server, tables_query)):
        text = json.dumps(query_server(server, f"SELECT * FROM {table}"), ensure_ascii=False)
        locations.update(table for needle in needles if needle in text)
    for path in server.path.rglob("*"):
        try:
            content = path.read_bytes() if path.is_file() else b""
        except FileNotFoundError:  # ClickHouse deleted this part after a merge
            continue
        for frame in decode_frames(content).frames:
            content += b"".join(block.decompress_lines() for block in frame.blocks.values())
        locations.update(
            str(path.relative_to(server.path)) for needle in needles if needle.encode() in content
        )
    return locations
