"""Removes credentials, e-mail addresses and URL queries from stored text, and truncates long text.

A credential or address is replaced by a keyed digest, so two run ids that differ only there still differ.
"""

import re

from spanledger_audit.crypto.keyed_hash import compute_pseudonym, make_keyed_hasher
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_collector.limits.settings import MAX_TEXT_LENGTH

TRUNCATION_PREFIX = "[shortened from "

# Scrubbing reads this many characters past MAX_TEXT_LENGTH, to recognize a secret that spans the limit.
_LOOKAHEAD_LENGTH = 1024

# Credentials with a recognizable prefix. Each must start at a word boundary.
_TOKENS = "|".join(
    (
        r"(?i:bearer) [\w.~+/-]{8,}=*",
        r"Basic (?=\w*[\d+/=]|\w*[a-z][A-Z]\w*[a-z][A-Z])[A-Za-z0-9+/]{8,}=*",
        r"eyJ[\w-]{6,}+\.[\w-]++\.[\w-]*+",  # JSON Web Token
        r"(?:sk|xai|xox[a-z]|xapp|glpat|pypi|nvapi|pplx)-[\w-]{16,}",
        r"(?:[sr]k_(?:live|test)|gh[pousr]|github_pat|hf|gsk|npm|whsec|lsv2|slt)_(?=[\w-]*[A-Z\d])[\w-]{16,}",
        r"(?:AKIA|ASIA)[A-Z0-9]{16}",
        r"AIza[\w-]{30,}|ya29\.[\w-]{20,}",
        r"bot\d{6,}:[\w-]{30,}",  # Telegram, in a URL's path
        r"hooks\.slack\.com/\w+/[\w/]+|discord(?:app)?\.com/api/webhooks/[\w/-]+",
    )
)
_CREDENTIAL = re.compile(
    rf"(?<![A-Za-z0-9])(?:{_TOKENS})|-----BEGIN [A-Z ]*PRIVATE KEY(?s:.*)|PRIVATE\+KEY\+\S+",
)
# `password=x` and `"api_key": "x"`; but not `:secret:name`, which is part of an ARN.
_SECRET_ASSIGNMENT = re.compile(
    r"""(?i)((?:passw(?:or)?d|pwd|secret|token|credentials?|authorization|(?:api|access|account|private|secret)[_-]?key)
        (?:["']?\ ?=\ ?|["']:\ ?|:\ ))
        (?!\[secret:)("[^"]*"|'[^']*'|[^\s&,;"']+)""",
    re.VERBOSE,
)
_URL_USER = re.compile(r"(?<=://)[^\s/?#]*@")
_URL_QUERY = re.compile(r"(://[^\s?#]*+)[?#]\S*|\?[^\s=?]++=\S*")
_EMAIL = re.compile(r"(?<![\w.+%-])(?!git@)[\w.+%-]{1,64}(?:@|%40)(?:[\w-]++\.)+[^\W\d_]{2,}")

# The fast path for names and ids: alphanumeric words, none of which starts a credential.
is_plain = re.compile(rf"(?:(?!{_TOKENS}|BEGIN)[A-Za-z0-9]++[ _./-]*+)*+").fullmatch


def is_secret_key(key: str) -> bool:
    """Return whether a value assigned to `key`, as in `password=x`, counts as a credential."""
    return bool(_SECRET_ASSIGNMENT.search(f"{key}=-"))


class Scrubber:
    """Scrubs text, with placeholders that are keyed by one tenant's `secrets`."""

    def __init__(self, secrets: TenantSecrets) -> None:
        self._secrets = secrets
        self._digest = make_keyed_hasher(secrets.digest_key, 8)

    def scrub_text(self, text: str) -> str:
        """Return `text` scrubbed, and truncated to MAX_TEXT_LENGTH."""
        if len(text) <= MAX_TEXT_LENGTH and is_plain(text):
            return text
        text = text.encode(errors="replace").decode()  # text decoded from JSON may have a lone surrogate
        return self._truncate_text(self.scrub_full_text(text[: MAX_TEXT_LENGTH + _LOOKAHEAD_LENGTH]), text)

    def scrub_full_text(self, text: str) -> str:
        """Like `scrub_text`, without truncation."""
        scrubbed = self._remove_secrets(text)
        return (
            _EMAIL.sub(self._make_email_placeholder, scrubbed)
            if "@" in scrubbed or "%40" in scrubbed
            else scrubbed
        )

    def scrub_identity(self, text: str) -> str:
        """Like `scrub_text`, but keeps e-mail addresses."""
        return self._truncate_text(self._remove_secrets(text[: MAX_TEXT_LENGTH + _LOOKAHEAD_LENGTH]), text)

    def _remove_secrets(self, text: str) -> str:
        text = _URL_QUERY.sub(r"\1", _URL_USER.sub("", text))
        text = _CREDENTIAL.sub(lambda match: self.make_secret_placeholder(match[0]), text)
        return _SECRET_ASSIGNMENT.sub(lambda match: match[1] + self.make_secret_placeholder(match[2]), text)

    def make_secret_placeholder(self, secret: str) -> str:
        return f"[secret:{self._digest(secret.encode()).hex()}]"

    def _make_email_placeholder(self, match: re.Match[str]) -> str:
        return f"[email:{compute_pseudonym(self._secrets, match[0].replace('%40', '@'))}]"

    def _truncate_text(self, scrubbed: str, original: str) -> str:
        if len(scrubbed) <= MAX_TEXT_LENGTH and len(original) <= MAX_TEXT_LENGTH + _LOOKAHEAD_LENGTH:
            return scrubbed
        suffix = f"{TRUNCATION_PREFIX}{len(original)} characters:{self._digest(original.encode()).hex()}]"
        return scrubbed[: MAX_TEXT_LENGTH - len(suffix)] + suffix
