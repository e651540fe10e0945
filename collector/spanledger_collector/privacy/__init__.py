"""Decides what may be stored of telemetry: allowed keys, pseudonyms for identities, digests for content.

Start at `attribute_filter`, which applies `keys`, `scrub` and `names` to attributes. `audit_filter` does the
same for audit events, and `erasure_filter` keeps erased data from returning in a resend.
"""

from spanledger_audit.crypto.keyed_hash import compute_pseudonym
from spanledger_collector.privacy.settings import PrivacySettings

__all__ = ["PrivacySettings", "compute_pseudonym"]
