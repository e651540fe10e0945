"""Verifies a store, an export or a proof. Start with `api`, then `log_verifier`.

`verify_store` and `verify_path` report corruption in a Verdict, and raise only for an invalid argument.
`verified_events` and `open_verified_rows` read a log while verifying it, and raise on corruption.
"""

from spanledger_audit.verify.api import (
    ReadChunks,
    VerifiedRows,
    open_verified_rows,
    verified_events,
    verify_path,
    verify_store,
)
from spanledger_audit.verify.union import UnionVerifier
from spanledger_audit.verify.verdict import Verdict

__all__ = [
    "ReadChunks",
    "UnionVerifier",
    "Verdict",
    "VerifiedRows",
    "open_verified_rows",
    "verified_events",
    "verify_path",
    "verify_store",
]
