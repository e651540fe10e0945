"""Fills the table of rates with which the view `model_calls` prices the calls that report no cost."""

from hashlib import sha256
from importlib.metadata import version
from typing import Any

from msgspec import json

from spanledger_analysis.prices import Price, PriceOverrides, PriceQuery, PriceTier, look_up_prices
from spanledger_storage import ClickHouse
from spanledger_storage.schema.tables import Table
from spanledger_storage.write.summaries import insert_rows

_COLUMNS = "PriceKey HalfHour FromTokens Known Input Output CacheRead CacheWrite Request Source"
PRICES_TABLE = Table("model_prices", True, tuple(_COLUMNS.split()))
_UNPRICED_QUERY = """
SELECT PriceKey AS key, any(Provider) AS provider, any(Model) AS model,
    intDiv(toUnixTimestamp64Second(any(Timestamp)), 86400) AS day
FROM model_call_reports
WHERE Tenant = {tenant:String} AND Stored >= {since:Int64} AND CostUsd IS NULL
    AND PriceKey NOT IN (SELECT PriceKey FROM model_prices)
GROUP BY PriceKey
"""


class PriceTable:
    """Its constructor deletes rates that came from other `overrides` or another version of genai-prices."""

    def __init__(self, clickhouse: ClickHouse, overrides: PriceOverrides) -> None:
        self._clickhouse, self._overrides = clickhouse, overrides
        self.config_digest = sha256(json.encode([version("genai-prices"), overrides])).hexdigest()[:16]
        if clickhouse.execute_statement(
            f"SELECT 1 FROM {PRICES_TABLE.name} WHERE Source != '{self.config_digest}' LIMIT 1"
        ):
            clickhouse.execute_statement(f"TRUNCATE TABLE {PRICES_TABLE.name}")

    def insert_missing_prices(self, tenant: str, since: int) -> None:
        """Insert the missing rates for the calls of `tenant` whose column Stored is at least `since`."""
        unpriced_rows = self._clickhouse.execute_statement(
            _UNPRICED_QUERY, {"tenant": tenant, "since": since}
        )
        keys = {PriceQuery(row["provider"], row["model"], row["day"]): row["key"] for row in unpriced_rows}
        tiers_by_query = look_up_prices(list(keys), self._overrides)
        rows = [
            self._build_row(keys[query], tier) for query, tiers in tiers_by_query.items() for tier in tiers
        ]
        insert_rows(self._clickhouse, PRICES_TABLE, rows)

    def _build_row(self, key: int, tier: PriceTier) -> tuple[Any, ...]:
        rates = (*(tier.price or Price(0, 0)).rates, tier.request)
        return (key, tier.half_hour, tier.from_tokens, tier.price is not None, *rates, self.config_digest)
