"""Sanitizes locators (paths, URIs and ARNs) so that they identify a resource and contain nothing else.

Each function returns "" for a `word` that it cannot make safe.
"""

import re
from collections.abc import Iterator

MAX_LOCATOR_LENGTH = 512

_URI = re.compile(r"([a-z][a-z0-9+.-]{0,30})://([^/?#]*)([^?#]*)", re.IGNORECASE)
_HOST = re.compile(r"(?:[\w.${}-]*|\[[0-9a-f:]+\])(?::\d{1,5})?", re.IGNORECASE | re.ASCII)
# Requires a user or `.git`. Otherwise it could be a refspec, or a certificate and its password.
_SCP_ADDRESS = re.compile(r"(?:[\w.-]+@|(?=.*\.git\Z))([\w-]+(?:\.[\w-]+)+:[\w.~/-]*)", re.ASCII)
_ARN = re.compile(r"arn:[a-z-]+:[a-z0-9-]+:[a-z0-9-]*:(?:\d{12}|aws)?:[\w+=,.:/*-]+", re.ASCII)
_PATH = re.compile(r"[\w .,+~*?/\\:@${}\[\]()-]+")
_PATCHED_FILE = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", re.MULTILINE)
_EMAIL_ADDRESS = re.compile(r"\w@[\w-]+\.")

_STORAGE_SEGMENT = re.compile(r"[\w.~*${}=+-]*")
_WEB_SEGMENT = re.compile(r"[\w.~*${}-]*", re.ASCII)
# Webhook and share URLs have a secret in the path: a long alphanumeric run, or a long mix of letters and
# digits.
_SECRET_SEGMENT = re.compile(r"[A-Za-z0-9]{20}|^(?=.{16})(?=.*\d[A-Za-z]+\d|.*[A-Za-z]\d+[A-Za-z])")
_STORAGE_SCHEMES = frozenset(
    {"s3", "s3a", "gs", "az", "abfs", "abfss", "wasb", "wasbs", "oss", "r2", "hdfs", "file"}
)


def sanitize_uri(word: str) -> str:
    """Remove a URI's credentials, query and fragment, and truncate its path at the first possible secret."""
    match = _URI.match(word, 0, 8 * MAX_LOCATOR_LENGTH)
    if not match:
        return ""
    scheme, host, path = match[1].lower(), match[2].rpartition("@")[2], match[3]
    # An unescaped / ? or # in a password makes its first part look like the host.
    may_have_split_credentials = word.find("@", match.end(2)) >= 0 and (
        "@" in match[2] or ":" in host or "." not in host
    )
    if (may_have_split_credentials and scheme not in _STORAGE_SCHEMES) or not _HOST.fullmatch(host):
        return ""
    safe_segments = []
    for segment in path[:MAX_LOCATOR_LENGTH].split("/"):
        if scheme in _STORAGE_SCHEMES:
            is_safe = bool(_STORAGE_SEGMENT.fullmatch(segment))
        else:
            is_safe = bool(_WEB_SEGMENT.fullmatch(segment)) and not _SECRET_SEGMENT.search(segment)
        if not is_safe:
            safe_segments.append("…")
            break
        safe_segments.append(segment)
    return f"{scheme}://{host}{'/'.join(safe_segments)}"[:MAX_LOCATOR_LENGTH]


def sanitize_cloud_resource(word: str) -> str:
    """Accept only an ARN or a storage URI. These are locators in the arguments of any program."""
    if word.startswith("arn:"):
        return word if len(word) <= MAX_LOCATOR_LENGTH and _ARN.fullmatch(word) else ""
    return sanitize_uri(word) if word.partition("://")[0] in _STORAGE_SCHEMES else ""


def sanitize_remote_address(word: str) -> str:
    """Accept a URI, an ARN or an scp-style `host:path` address."""
    if "://" in word:
        return sanitize_uri(word)
    if len(word) <= MAX_LOCATOR_LENGTH and (address := _SCP_ADDRESS.fullmatch(word)):
        return address[1]
    return sanitize_cloud_resource(word)


def sanitize_path(word: str) -> str:
    """Accept a file path or a remote address, for an argument position where a file is expected."""
    if "://" in word or word.startswith("arn:"):
        return sanitize_remote_address(word)
    if len(word) > MAX_LOCATOR_LENGTH or not _PATH.fullmatch(word):
        return ""
    return (
        sanitize_remote_address(word)
        if "@" in word and (":" in word or _EMAIL_ADDRESS.search(word))
        else word
    )


def iter_patched_paths(patch: str) -> Iterator[str]:
    """Yield the sanitized path of each file that `patch`, in the format of `apply_patch`, changes."""
    return (sanitize_path(match[1]) for match in _PATCHED_FILE.finditer(patch))


def sanitize_reference(word: str) -> str:
    """Sanitize a value that an agent or tenant declared to be a locator. Only a URI is modified."""
    if "://" not in word:
        return word
    address, _, query = word.partition("?")
    scheme, _, rest = address.partition("#")[0].partition("://")
    return sanitize_uri(word) if "@" in rest or "@" in query else f"{scheme}://{rest}"
