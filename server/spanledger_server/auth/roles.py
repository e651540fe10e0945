"""Roles, callers and tenant names."""

import os
import pwd
import re
from enum import StrEnum

from msgspec import Struct

from spanledger_common.errors import InvalidInputError

DEFAULT_TENANT = "default"
TENANT_NAME_PATTERN = re.compile(r"[a-z0-9-]{1,63}")


class Role(StrEnum):
    INGEST = "ingest"
    VIEWER = "viewer"
    AUDITOR = "auditor"
    ADMIN = "admin"
    CURATOR = "curator"
    LABELLER = "labeller"
    APPROVER = "approver"
    TESTER = "tester"
    SQL = "sql"
    OPERATOR = "operator"

    @property
    def is_cross_tenant(self) -> bool:
        return self in (Role.SQL, Role.OPERATOR)

    def includes_role(self, other: Role) -> bool:
        return other is self or other in _IMPLIED_ROLES.get(self, ())


EVAL_ROLES = (Role.CURATOR, Role.LABELLER, Role.APPROVER, Role.TESTER)
_IMPLIED_ROLES: dict[Role, tuple[Role, ...]] = {
    **dict.fromkeys((Role.AUDITOR, *EVAL_ROLES), (Role.VIEWER,)),
    Role.ADMIN: (Role.AUDITOR, Role.VIEWER),
}


class Caller(Struct, frozen=True):
    """An authenticated token holder or, if `role` is None, a local user with access to the data directory."""

    subject: str
    role: Role | None = None
    tenant: str | None = None  # None if the caller is not limited to one tenant
    team: str = ""
    token_id: str = ""

    @property
    def is_local(self) -> bool:
        return self.role is None

    def has_any_role(self, *roles: Role) -> bool:
        """Return whether the caller's role includes one of `roles`. A local user has every role."""
        return self.role is None or any(self.role.includes_role(role) for role in roles)


def get_os_user() -> str:
    """Return the effective user's name from the password database, never from the environment."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # containers often run under a uid that has no name
        return f"uid {os.geteuid()}"


def check_tenant_name(name: str) -> None:
    if not TENANT_NAME_PATTERN.fullmatch(name):
        raise InvalidInputError(
            f"{name!r} is not a valid tenant name: use up to 63 lower-case letters, digits and hyphens"
        )
