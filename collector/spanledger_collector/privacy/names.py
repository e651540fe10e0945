"""Keeps the part of a name or URL that has the shape of a name, and replaces the rest with a keyed digest.

Emitters put content in fields that are meant for names: a message in `error.type`, a statement in a span
name, an API key in a URL's path. Every function here takes text that `Scrubber.scrub_text` has returned.
"""

import re
from collections.abc import Callable
from enum import Enum, auto
from http import HTTPStatus
from urllib.parse import unquote_plus

from spanledger_audit.crypto.keyed_hash import make_keyed_hasher
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.placeholders import PLACEHOLDER_PATTERN

MAX_EVENT_NAME_WORDS = 4
MAX_TOOL_NAME_WORDS = 5  # CrewAI has tools such as "Search the internet with Serper"
MAX_SPAN_NAME_WORDS = 8
_MAX_NON_ASCII_CHARACTERS = 24  # for scripts that have no spaces between words
_MIN_SENTENCE_WORDS = 3  # "My Agent" is a name
_MIN_TOKEN_LENGTH = 12
_MIN_TOKEN_TRANSITIONS = 4
_MAX_TYPE_NAME_TRANSITIONS = 4  # as in "Http2ToHttp3Error"


class NameKind(Enum):
    URL = auto()
    ADDRESS = auto()  # a host name, or a URL
    ERROR_TYPE = auto()
    EVENT_NAME = auto()
    TOOL_NAME = auto()
    SPAN_NAME = auto()
    TOOL_SPAN_NAME = auto()  # the name of a span that has a tool name, and may repeat it


# Matched against the end of a key, so that they also cover dialects' keys and a tenant's allowed keys.
_KEY_PATTERNS = {
    kind: re.compile(rf"(?:^|[._])(?:{pattern})\Z")
    for kind, pattern in {
        NameKind.URL: r"url|uri|route|url\.(?:full|path|template|original)|http\.target",
        NameKind.ADDRESS: r"endpoint|server\.address",
        NameKind.ERROR_TYPE: r"(?:error|exception)[._](?:type|class)",
        NameKind.EVENT_NAME: r"event\.name",
        NameKind.TOOL_NAME: r"tool[._]name|function_name|entity\.name",
        NameKind.SPAN_NAME: r"db\.query\.summary|db\.operation(?:\.name)?",
    }.items()
}

_KEY = re.compile(r"[\w.:/@$*#+\[\]()<>{}|~-]*")
_SENTENCE_SYNTAX = re.compile(r"[^\S ]|[,.;!?] |\w[!?]\Z|[\u3001\u3002\uff0c\uff01\uff1f]")
_SENTENCE_WORD = re.compile(
    r"(?<!\S)(?i:i|my|you|your|we|our|he|she|his|her|is|are|was|were|please|said|says)(?!\S)"
)
_LITERAL_START = re.compile(r"""["`]|(?<!\w)'|'(?!s\b)|(?<==)""")
# The parts of a tool name that `_is_label` would reject or count: "Get my ...", "... using Tavily API".
_TOOL_NAME_QUALIFIER = re.compile(
    r"(?P<verb>^(?:Check|Fetch|Get|List|Read|Search|Show|Update)) my(?=(?: [A-Za-z]+){1,2}\Z)"
    r"| (?:using|via)(?: (?!(?:I|My|Your|Our|His|Her)\b)[A-Z][A-Za-z]*){1,2}\Z"
)
# Logfire names a span after the operation and the repr of the model, as in "Chat Completion with 'gpt-4o'".
_QUOTED_MODEL = re.compile(
    r"(?:(?:Chat )?Completion|Message|Responses API|Embedding Creation|Image Generation) with "
    r"'(?=[^']*[\d-])(?P<model>[A-Za-z][\w.:/-]{1,63}?)(?:-20\d\d-?\d\d-?\d\d)?'",
    re.ASCII,
)

_SQL_STATEMENT = re.compile(
    r"(?is)\b(?:select\b.{0,300}\bfrom|insert\s+into|replace\s+into|merge\s+into"
    r"|update\b.{0,100}\bset|delete\s+from)\b"
    r"|^(?-i:SELECT|INSERT|UPDATE|DELETE|WITH|CALL|EXEC|EXECUTE|CREATE|ALTER|DROP|GRANT|SET|COPY)\s"
    r"(?!/(?!\*)|https?://)"  # DELETE and COPY are also HTTP methods
)
_SQL_LITERAL_START = re.compile(r"""["']|\$\w*\$|--|/\*|#|(?<![\w$:@?])\d""")
# MySQL and SQLite also take "text" as a string, so it is an identifier only where the syntax implies one.
_SQL_NAME = r'(?:"[A-Za-z_]\w{0,62}"|[A-Za-z_]\w*+)'
_SQL_COLUMN = rf"{_SQL_NAME}(?:\.{_SQL_NAME})*+(?: AS {_SQL_NAME})?+"
_SQL_COLUMNS = rf"{_SQL_COLUMN}(?:, ?{_SQL_COLUMN})*+"
_SQL_IDENTIFIERS = re.compile(
    rf"^SELECT (?:DISTINCT )?{_SQL_COLUMNS}(?= FROM\b)"
    rf"|\bINTO {_SQL_COLUMN} ?\({_SQL_COLUMNS}\)"
    rf"|\b(?:(?:ORDER|GROUP) BY|RETURNING) {_SQL_COLUMNS}"
    rf"|\b(?:(?<!DISTINCT )FROM|JOIN|INTO|UPDATE|TABLE) {_SQL_COLUMN}"
    rf"|(?:\b(?:WHERE|AND|OR|ON|SET)|,) \(?{_SQL_NAME}(?= ?[=<>!]+ ?[$?:%@\d']| IS\b)"
    rf"|(?<!\w){_SQL_NAME}(?:\.{_SQL_NAME})++",
    re.IGNORECASE,
)
_CYPHER_STATEMENT = re.compile(
    r"(?:(?:OPTIONAL )?MATCH|MERGE|CREATE)\s*(?:\w+ ?= ?\w*)?\(|UNWIND\s"
    r"|(?i:(?:optional )?match|merge|create)\s*\(\w*:\w"
)
_CYPHER_LITERAL_START = re.compile(r"""["']|/[/*]|(?<![\w$])\d""")
# Ends at the first value that is no parameter in a Cypher map or a MongoDB document, or at a method's
# numeric argument. The lookbehinds exclude route templates such as `/{id:int}`.
_DOCUMENT_LITERAL_PREFIX = re.compile(
    r"(?<![/.-])\{(?:\s*+[\w$.]++\s*+:\s*+(?:\?|\$\w++)\s*+,)*+\s*+[\w$.]++\s*+:\s*+(?!(?:\?|\$\w++)\s*+\})"
    r"|\.\w++\(\[?(?=-?\d)"
)
_REDIS_COMMANDS = (
    r"[hm]?setnx|p?setex|[hm]set|[hm]get|get(?:set|del|ex)|h(?:mset|mget|getall|del|exists|incrby)"
    r"|[lr]pushx?|b?[lr]pop|l(?:rem|set|range|insert)|s(?:add|rem|ismember|members)|(?:incr|decr)(?:by)?"
    r"|z(?:add|rem|score|rank|incrby|(?:rev)?range(?:byscore)?)|(?:x|pf|geo)add|evalsha|json\.[gs]et"
)
_REDIS_WORD_COMMANDS = r"set|del|append|auth|eval|exists|expire|publish|unlink"  # also verbs in labels
# Matches a command that has arguments, up to the first one. Redis has no quotes to mark a literal.
_REDIS_COMMAND = re.compile(
    rf"(?i:redis[ .:-] ?)?(?:(?i:{_REDIS_COMMANDS})"
    r"|(?!SET (?:(?:LOCAL |SESSION )?[\w.@]+ ?(?:=| TO )|(?:TRANSACTION|NAMES|TIME ZONE) ))"  # SQL
    rf"(?:{_REDIS_WORD_COMMANDS.upper()})"
    rf"|(?i:get|{_REDIS_WORD_COMMANDS})(?= (?!(?:localhost|[\w-]+\.[\w.-]+):\d+\Z)[\w.-]+:[^\s/]+(?!\S))"
    r") (?=\S)"
)
_REDIS_SANITIZED_ARGUMENTS = re.compile(  # placeholders, or the other commands of a pipeline
    rf"(?:(?:\?|GET|{_REDIS_WORD_COMMANDS.upper()}|{_REDIS_COMMANDS.upper()})(?: |\Z))++"
)
_OPERATION_PREFIX = re.compile(r"(?:MCP send )?(?:[a-z]+(?:[_./][a-z]+)+|[A-Z]{3,7}) ")

_TYPE_NAME = r"[*\w][\w$+`<>\[\]*-]*+(?:(?:::|[./\\])[\w$+`<>\[\]*-]++)*+"
_ERROR_TYPE = re.compile(rf"{_TYPE_NAME}|-\d+|<class '{_TYPE_NAME}'>", re.ASCII)
_ERROR_TYPE_PREFIX = re.compile(r"(?:[\w.]*(?:Error|Exception)|E[A-Z]{3,15})(?=[:( ])", re.ASCII)
_NUMERIC_ERROR_CODE = re.compile(r"-?\d{1,10}|0[xX][0-9A-Fa-f]{1,8}")  # 32 bits
_LONG_NUMBER = re.compile(r"\d(?:[-_.]?\d){8}")  # longer than a date
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_DIGIT_TRANSITION = re.compile(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])")
_STANDARD_ERROR_MESSAGES = frozenset(
    message.lower()
    for message in (
        *(status.phrase for status in HTTPStatus),
        *(f"{status.value} {status.phrase}" for status in HTTPStatus),
        *(f"HTTP {status.value}" for status in HTTPStatus),
        *("connection refused", "connection reset", "context canceled", "context deadline exceeded"),
        *("deadline exceeded", "permission denied", "rate limit", "rate limit exceeded", "timed out"),
    )
)

# In a route template, the `?` of `{id?}`, `(?P<id>...)` and `/:id?/` starts no query.
_URL_PARTS = re.compile(
    r"(?:([A-Za-z][\w+.-]*)://[^/?#]*)?((?:/:\w+\?(?=/|\Z)|\(\?(?=P?<|:)|\?(?=\})|[^?#])*+)"
)
_URL_IN_NAME = re.compile(
    r"(?<!\S)/\S*|\b(?:https?|wss?)://\S*"
    r"|(?:(?<=^GET )|(?<=^PUT )|(?<=^POST )|(?<=^HEAD )|(?<=^PATCH )|(?<=^DELETE ))\S*[/?]\S*"
)
_RELATIVE_URL_USER = re.compile(r"(?<=^//)[^/?#]*@")  # the scrubber removes it only after a scheme
_PATH_PARAMETER = re.compile(r";[\w.-]+=")  # such as `;jsessionid=`
_WEB_SCHEMES = (None, "http", "https", "ws", "wss")  # the path of any other URI names a file or an object
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_WORDS_OR_NUMBER = re.compile(r"[a-z]{0,19}+(?:[A-Z][a-z]{1,15}+)*+(?:V?\d{1,4})?|\d{1,19}")
# A word that is too long for _WORDS_OR_NUMBER, recognized by its suffix and its short consonant clusters.
_LONG_WORD = re.compile(
    r"(?![a-z]*[^aeiouy]{5})[A-Za-z][a-z]{10,20}(?:ations?|ability|ilities|ically|ization|ized|ness|ology|graphy)"
)
_NAME_SEPARATOR = re.compile(r"[-_.:]")
_WORD = re.compile(r"(?=[a-z]*[aeiouy])(?=[a-z]*[g-z])[a-z]{4,15}\d?", re.IGNORECASE)
# A part of a product or model name: "Qwen3", "AWQ", "235B", "8x7b", "A22B", "k8s".
_NAME_PART = re.compile(
    r"(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,4})\d{0,2}|(?:\dx)?\d{1,4}[A-Za-z]?|[a-z]\d{1,2}[a-z]|[A-Z]\d{1,2}[A-Z]"
)
# Acronyms in camel case, which would otherwise look random.
_ACRONYM = re.compile(
    r"(?:HTTPS?|API|URL|URI|UUID|ID|IP|IAM|DB|SQL|JSON|XML|HTML|PDF|CSV|MCP|LLM|AI|SSO|DNS|[Oo][Aa]uth2?)"
    r"(?=[A-Z][a-z]|v\d|\b)"
)
# Frequent in random text, and rare in words and version numbers.
_TRANSITION = re.compile(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])|[a-z](?=[A-Z](?![a-z]))")


def get_name_kind(key: str) -> NameKind | None:
    """Return the kind of name that the attribute `key` holds, or None if its value has no required shape."""
    return next((kind for kind, pattern in _KEY_PATTERNS.items() if pattern.search(key)), None)


def is_key_name(key: str) -> bool:
    """Return whether `key` has the shape of an attribute key."""
    key = PLACEHOLDER_PATTERN.sub("", key)
    return bool(_KEY.fullmatch(key)) and not _has_long_non_ascii_text(key)


def _has_long_non_ascii_text(text: str) -> bool:
    return not text.isascii() and sum(character > "\u2e7f" for character in text) > _MAX_NON_ASCII_CHARACTERS


def _is_token(segment: str) -> bool:
    """Return whether `segment` looks randomly generated."""
    if len(segment) < _MIN_TOKEN_LENGTH:
        return False
    if _is_compound_name(segment):
        return False
    words = _ACRONYM.sub("Word", segment)
    return bool(
        _UUID.search(segment)
        or len(_TRANSITION.findall(words)) >= _MIN_TOKEN_TRANSITIONS
        or not all(
            _WORDS_OR_NUMBER.fullmatch(run) or _LONG_WORD.fullmatch(run) for run in _LONG_RUN.findall(words)
        )
    )


def _is_compound_name(segment: str) -> bool:
    """Return whether `segment` consists of words, abbreviations and sizes, with at least one word."""
    parts = _NAME_SEPARATOR.split(segment)
    return all(map(_NAME_PART.fullmatch, parts)) and any(
        _WORD.fullmatch(part) and not part.isupper() for part in parts
    )


def _has_embedded_value(type_name: str) -> bool:
    """Return whether `type_name` contains a long number, a UUID or a token."""
    return not _NUMERIC_ERROR_CODE.fullmatch(type_name) and bool(
        _LONG_NUMBER.search(type_name)
        or _UUID.search(type_name)
        or any(
            len(_DIGIT_TRANSITION.findall(run)) > _MAX_TYPE_NAME_TRANSITIONS
            for run in _ALPHANUMERIC_RUN.findall(type_name)
        )
    )


def _find_literal_index(text: str, literal_start: re.Pattern[str]) -> int:
    """Return the index of the first match of `literal_start` or value in a document, or else `len(text)`."""
    index = match.start() if (match := literal_start.search(text)) else len(text)
    if ("{" in text or "(" in text) and (prefix := _DOCUMENT_LITERAL_PREFIX.search(text)):
        return min(index, prefix.end())
    return index


def _mask_quoted_identifiers(statement: str) -> str:
    """Return the SQL `statement` with `_` for each double quote that delimits an identifier."""
    if '"' not in statement:
        return statement
    return _SQL_IDENTIFIERS.sub(lambda match: match[0].replace('"', "_"), statement)


def _is_label(text: str, max_words: int) -> bool:
    """Return whether `text` has at most `max_words` words, and no literal or syntax of a sentence."""
    text = PLACEHOLDER_PATTERN.sub("x", text).strip()  # a name from a YAML block scalar ends with a newline
    word_count = len(text.split())
    return not (
        word_count > max_words
        or (word_count >= _MIN_SENTENCE_WORDS and _SENTENCE_WORD.search(text))
        or _SENTENCE_SYNTAX.search(text)
        or _LITERAL_START.search(text)
        or _has_long_non_ascii_text(text)
    )


def _is_tool_name(text: str) -> bool:
    return _is_label(_TOOL_NAME_QUALIFIER.sub(r"\g<verb>", text), MAX_TOOL_NAME_WORDS)


def _is_span_label(text: str) -> bool:
    return _is_label(text, MAX_SPAN_NAME_WORDS)


class NameFilter:
    """Filters names, with digests that are keyed by one tenant's `secrets`."""

    def __init__(self, secrets: TenantSecrets) -> None:
        self._digest = make_keyed_hasher(secrets.digest_key, 8)
        self.filters_by_kind: dict[NameKind, Callable[[str], str]] = {
            NameKind.URL: self._filter_url,
            NameKind.ADDRESS: lambda text: self._filter_url(text) if "/" in text else text,
            NameKind.ERROR_TYPE: self._filter_error_type,
            NameKind.EVENT_NAME: lambda text: self._filter_label(text, MAX_EVENT_NAME_WORDS),
            NameKind.TOOL_NAME: lambda text: text if _is_tool_name(text) else self._make_placeholder(text),
            NameKind.SPAN_NAME: lambda text: self._filter_span_name(text, _is_span_label),
            NameKind.TOOL_SPAN_NAME: self._filter_tool_span_name,
        }

    def filter_key(self, key: str) -> str:
        return key if is_key_name(key) else self._make_placeholder(key)

    def _filter_label(self, text: str, max_words: int) -> str:
        return text if _is_label(text, max_words) else self._make_placeholder(text)

    def _filter_error_type(self, text: str) -> str:
        """Keep a type name, an error code or a standard message. Of `Type: message`, keep the type."""
        if not text or text.lower() in _STANDARD_ERROR_MESSAGES:
            return text
        if _ERROR_TYPE.fullmatch(text) and not _has_embedded_value(text):
            return text
        if (prefix := _ERROR_TYPE_PREFIX.match(text)) and not _has_embedded_value(prefix[0]):
            return f"{prefix[0]} {self._make_placeholder(text)}"
        return self._make_placeholder(text)

    def _filter_url(self, text: str) -> str:
        """Remove the query and fragment of an absolute or relative URL, and digest its path's tokens."""
        if text.startswith("//"):
            text = _RELATIVE_URL_USER.sub("", text)
        parts = _URL_PARTS.match(text)
        assert parts  # every part is optional
        if (parts[1] and parts[1].lower()) not in _WEB_SCHEMES:
            return parts[0]
        return text[: parts.start(2)] + "/".join(map(self._filter_path_segment, parts[2].split("/")))

    def _filter_path_segment(self, segment: str) -> str:
        if ";" in segment and (parameter := _PATH_PARAMETER.search(segment)):
            segment = segment[: parameter.start()]
        if len(segment) < _MIN_TOKEN_LENGTH:
            return segment
        decoded = unquote_plus(PLACEHOLDER_PATTERN.sub("", segment))
        if _is_token(decoded):
            return self._make_placeholder(segment, "secret")
        is_prose = " " in decoded and not _is_label(decoded, MAX_EVENT_NAME_WORDS)
        return self._make_placeholder(segment) if is_prose else segment

    def _filter_span_name(self, text: str, is_label: Callable[[str], bool]) -> str:
        """Keep a database statement or a label up to its first literal. Of prose, keep only the operation."""
        if "/" in text or "?" in text:
            text = _URL_IN_NAME.sub(lambda match: self._filter_url(match[0]), text)
        if command := _REDIS_COMMAND.match(text):
            arguments = text[command.end() :]
            is_sanitized = _REDIS_SANITIZED_ARGUMENTS.fullmatch(arguments)
            return text if is_sanitized else command[0] + self._make_placeholder(arguments)
        if (quoted := _QUOTED_MODEL.fullmatch(text)) and not _has_embedded_value(quoted["model"]):
            return text
        is_cypher = bool(_CYPHER_STATEMENT.match(text))
        is_sql = not is_cypher and bool(_SQL_STATEMENT.search(text))
        if is_sql:
            index = _find_literal_index(_mask_quoted_identifiers(text), _SQL_LITERAL_START)
        else:
            index = _find_literal_index(text, _CYPHER_LITERAL_START if is_cypher else _LITERAL_START)
        head, tail = text[:index], text[index:]
        # A sentence can contain "select ... from" too, but does not start with it or have a `*` or `=`.
        if is_cypher or (is_sql and (head[:4].isupper() or "*" in head or "=" in head or "(" in head)):
            return head + (tail and self._make_placeholder(tail))
        operation = match[0] if (match := _OPERATION_PREFIX.match(head)) else ""
        if is_label(head.removeprefix(operation).removesuffix("=")):
            return head + (tail and self._make_placeholder(tail))
        return operation + self._make_placeholder(text.removeprefix(operation))

    def _filter_tool_span_name(self, text: str) -> str:
        """Like `_filter_span_name`, but keeps no part of a tool name that has to be digested."""
        operation = match[0] if (match := _OPERATION_PREFIX.match(text)) else ""
        if _is_tool_name(tool := text.removeprefix(operation)):
            return self._filter_span_name(text, _is_tool_name)
        return operation + self._make_placeholder(tool)

    def _make_placeholder(self, text: str, label: str = "text") -> str:
        return f"[{label}:{self._digest(text.encode()).hex()}]"
