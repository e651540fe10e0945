"""The `[witnesses]` table."""

from typing import Annotated

from msgspec import Meta, Struct, field

from spanledger_audit.tlog import WitnessPolicy


class WitnessServer(Struct, frozen=True, forbid_unknown_fields=True):
    url: Annotated[str, Meta(pattern="^https?://")]
    key: str  # the witness's cosigning key, in vkey format


class WitnessSettings(Struct, frozen=True, forbid_unknown_fields=True):
    servers: tuple[WitnessServer, ...] = ()
    interval_seconds: Annotated[float, Meta(ge=1)] = field(default=60.0, name="every_seconds")

    def __post_init__(self) -> None:
        if self.servers:
            # Raises if a key is invalid or duplicated.
            WitnessPolicy.from_keys(server.key for server in self.servers)
