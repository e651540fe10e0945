"""The addresses of a running server."""

from msgspec import Struct, field


class Endpoints(Struct, frozen=True):
    """The URLs on which a server listens."""

    grpc: str
    http: str
    console: str
    is_ingest_loopback_only: bool = field(name="loopback_intake")
