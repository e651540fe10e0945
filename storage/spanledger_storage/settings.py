"""The `[clickhouse]` table: which server to use, and how to reach it."""

import re
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct

from spanledger_common.errors import InvalidInputError

FILE_KEYS = ("ca", "certificate", "key")  # the settings that are file paths


class ClickHouseSettings(Struct, frozen=True, forbid_unknown_fields=True):
    url: str = ""  # empty for the embedded engine
    password: str = ""  # overrides the one in `url`, and needs no percent-encoding
    sql_user: str = ""  # the read-only account that runs users' SQL
    sql_password: str = ""
    cluster: str = ""
    ca: str = ""
    certificate: str = ""
    key: str = ""

    def __post_init__(self) -> None:
        if self.url:
            parse_url(self.url)
        if not re.fullmatch(r"[\w-]*", self.cluster, re.ASCII):
            raise ValueError("clickhouse.cluster may contain only letters, digits, underscores and hyphens")


def parse_url(url: str) -> SplitResult:
    """Split and validate `url`. The error does not repeat it, since it may contain a password."""
    try:
        address = urlsplit(url)
        has_valid_path = re.fullmatch(r"/?\w*/?", address.path, re.ASCII) and not address.query
        if address.scheme in ("http", "https") and address.hostname and address.port != 0 and has_valid_path:
            return address
    except ValueError:
        pass
    raise InvalidInputError("a ClickHouse URL has the form http(s)://[user:password@]host[:port][/database]")
