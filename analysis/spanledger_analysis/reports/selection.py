"""The parameters of a report query."""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct

DEFAULT_LIMIT = 1000
MAX_LIMIT = 50_000


class Selection(Struct, frozen=True):
    """Which of a tenant's rows to report on, and how to group, order and paginate them."""

    tenant: str
    start: datetime | None = None
    end: datetime | None = None  # exclusive
    where: Mapping[str, str] = {}  # by dimension; an actor is a pseudonym
    by: tuple[str, ...] = ()
    order: str = ""  # a column name: descending, or ascending with the prefix +
    limit: int = DEFAULT_LIMIT
    offset: int = 0
    baseline: str = ""  # `baseline` and `candidate` are the versions to compare
    candidate: str = ""
    overlapping: bool = False  # include rows that overlap the period, not only those that start in it
    via: str = ""  # a report name: select runs with a row in its view that matches the period and filters
