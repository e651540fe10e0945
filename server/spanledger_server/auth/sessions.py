"""Sign-in links and sessions. They are kept only in memory, so a restart invalidates them."""

import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from spanledger_server.auth.registry import hash_secret
from spanledger_server.auth.roles import Caller

SIGN_IN_LINK_TTL_SECONDS = 10 * 60
SESSION_TTL_SECONDS = 12 * 60 * 60
MAX_SESSIONS_PER_TOKEN = 100  # per store; above it, the token's oldest session is evicted


class _Session(NamedTuple):
    caller: Caller
    expiry_time: float


class SessionStore:
    """Maps random secrets to callers. Each secret expires after `ttl_seconds`."""

    def __init__(self, ttl_seconds: int, clock: Callable[[], float] = time.time) -> None:
        self._ttl_seconds = ttl_seconds
        self._clock = clock
        self._lock = threading.Lock()
        self._sessions: dict[bytes, _Session] = {}  # by the secret's hash, oldest first

    def issue_secret(self, caller: Caller) -> str:
        secret, now = secrets.token_urlsafe(24), self._clock()
        with self._lock:
            self._sessions = {
                key: session for key, session in self._sessions.items() if session.expiry_time > now
            }
            token_keys = [
                key for key, session in self._sessions.items() if session.caller.token_id == caller.token_id
            ]
            if len(token_keys) >= MAX_SESSIONS_PER_TOKEN:
                del self._sessions[token_keys[0]]
            self._sessions[hash_secret(secret)] = _Session(caller, now + self._ttl_seconds)
        return secret

    def get_caller(self, secret: str, *, consume: bool = False) -> Caller | None:
        """Return the caller for `secret`, or None if it is unknown or expired. `consume` invalidates it."""
        key = hash_secret(secret)
        with self._lock:
            session = self._sessions.pop(key, None) if consume else self._sessions.get(key)
        return session.caller if session and session.expiry_time > self._clock() else None
