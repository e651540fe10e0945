"""The `[collectors]` table."""

import re
from hashlib import blake2b
from pathlib import Path

from msgspec import Struct

from spanledger_common.errors import InvalidInputError

ORIGIN_PATTERN = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?/?", re.ASCII)
MIN_SECRET_BYTES = 32


class CollectorSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The group of collectors that this one belongs to. A single collector uses the defaults."""

    urls: tuple[str, ...] = ()  # each collector's console URL, in the same order on every collector
    own: str = ""
    secret_file: str = ""
    ca_file: str = ""

    def check_consistency(self) -> None:
        """Validate the table after all layers are merged, since `own` usually comes from the environment."""
        if self == CollectorSettings():
            return
        if not all(map(ORIGIN_PATTERN.fullmatch, self.urls)) or len(set(self.urls)) < len(self.urls):
            raise InvalidInputError(
                "collectors.urls must list each console URL once, such as https://host:4319"
            )
        if self.own not in self.urls:
            raise InvalidInputError(f"collectors.own is {self.own!r}, and must be one of collectors.urls")
        if not self.secret_file:
            raise InvalidInputError("collectors.urls requires collectors.secret_file")

    def derive_key(self, purpose: str) -> bytes:
        """Derive a key for `purpose` from `secret_file`. Every collector derives the same key."""
        try:
            secret = Path(self.secret_file).read_text("utf-8-sig", errors="replace").strip().encode()
        except OSError as error:
            raise InvalidInputError(
                f"cannot read collectors.secret_file {self.secret_file}: {error.strerror}"
            ) from error
        if len(secret) < MIN_SECRET_BYTES:
            raise InvalidInputError(
                f"collectors.secret_file {self.secret_file} must contain at least "
                f"{MIN_SECRET_BYTES} random characters"
            )
        return blake2b(purpose.encode(), key=blake2b(secret).digest(), digest_size=32).digest()

    def build_authorization_header(self) -> str:
        return f"Bearer {self.derive_key('authorization').hex()}"
