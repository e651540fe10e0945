"""Authenticates and authorizes callers, and counts token use and refusals."""

import base64
import threading
from collections import Counter
from datetime import datetime

from spanledger_common.errors import ForbiddenError, UnauthenticatedError, UnavailableError
from spanledger_server.auth.registry import AccessRegistry, Token, get_current_time
from spanledger_server.auth.roles import Caller, Role


class Authenticator:
    """Checks tokens against the registry. Usage is buffered in memory until `flush_token_usage`."""

    def __init__(self, registry: AccessRegistry) -> None:
        self._registry = registry
        self._lock = threading.Lock()
        self._last_seen_times: dict[str, datetime] = {}
        self._refusal_counts: Counter[tuple[str, str]] = Counter()

    def authenticate_header(self, authorization: str | None) -> Caller:
        """Return the caller for an `authorization` header value, or raise UnauthenticatedError."""
        if not authorization:
            self._count_refusal("", "no token")
            raise UnauthenticatedError("a token is required: send `authorization: Bearer TOKEN`")
        return self._authenticate_token(self._registry.find_token_by_secret(_parse_secret(authorization)))

    def revalidate_caller(self, caller: Caller) -> Caller:
        """Return `caller`, or raise UnauthenticatedError if its token has since expired or been revoked."""
        if caller.token_id:
            self._authenticate_token(self._registry.get_token(caller.token_id))
        return caller

    def _authenticate_token(self, token: Token | None) -> Caller:
        if token is None:
            self._count_refusal("", "unknown token")
            raise UnauthenticatedError("the token is not known here")
        with self._lock:
            self._last_seen_times[token.id] = get_current_time()
        if token.state != "active":
            self._count_refusal(token.id, f"token {token.state}")
            raise UnauthenticatedError(f"the token is {token.state}")
        return Caller(token.subject, token.role, token.tenant, token.team, token.id)

    def authorize_caller(self, caller: Caller, *roles: Role, tenant: str | None = None) -> None:
        """Raise ForbiddenError if `caller` has none of `roles`, or is limited to a different `tenant`."""
        if not caller.has_any_role(*roles):
            self._count_refusal(caller.token_id, "wrong role")
            raise ForbiddenError(f"this needs the role {' or '.join(roles)}, and the token has {caller.role}")
        if tenant and caller.tenant and tenant != caller.tenant:
            self._count_refusal(caller.token_id, "wrong tenant")
            raise ForbiddenError(f"the token is valid only for the tenant {caller.tenant}")

    def flush_token_usage(self) -> None:
        """Write the buffered usage to the registry. Buffering keeps database writes off the request path."""
        with self._lock:
            last_seen_times, self._last_seen_times = self._last_seen_times, {}
            refusal_counts, self._refusal_counts = self._refusal_counts, Counter()
        try:
            if last_seen_times or refusal_counts:
                self._registry.record_token_usage(last_seen_times, refusal_counts)
        except UnavailableError:  # retry at the next flush: `status` is needed most on a full disk
            with self._lock:
                self._last_seen_times = last_seen_times | self._last_seen_times
                self._refusal_counts += refusal_counts

    def _count_refusal(self, token_id: str, reason: str) -> None:
        """Count one refusal. `reason` is a stored key, so existing values must not change."""
        with self._lock:
            self._refusal_counts[token_id, reason] += 1


def _parse_secret(authorization: str) -> str:
    """Return the bearer token or Basic password in `authorization`, or "" if it has neither."""
    scheme, _, credentials = authorization.strip().partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip()
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2].decode()
        except ValueError:
            return ""
    return ""
