"""The operation that serves the SIEM feed."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta

from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
from spanledger_server.siem import feed
from spanledger_server.siem.ocsf import convert_to_ocsf

MAX_PAGE_ENTRIES = 10_000


class ReadFeedArguments(OperationArguments, kw_only=True):
    after: Annotated[
        str, Meta(description="The cursor of the last row read. Empty to read from the start.")
    ] = ""
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE_ENTRIES)] = MAX_PAGE_ENTRIES
    ocsf: Annotated[bool, Meta(description="Return OCSF events.")] = False


@operation("audit.tail", Role.AUDITOR)
def read_feed(call: OperationCall[ReaderContext], arguments: ReadFeedArguments) -> Iterator[dict[str, Any]]:
    """Read a page of the SIEM feed: one row for each log entry, with its cursor."""
    reader = call.context.logs.create_reader(call.tenant)
    start = feed.resolve_cursor(reader, arguments.after) if arguments.after else 0
    entries = list(reader.iter_entries(start=start, stop=start + arguments.limit))
    if not all(map(feed.is_feed_access_entry, entries)):
        call.record_access(feed.ACCESS_KIND, arguments)
    for entry in entries:
        line = feed.build_feed_line(reader, entry)
        yield convert_to_ocsf(line, call.tenant) if arguments.ocsf else line
