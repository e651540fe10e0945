"""The Jinja environment and the static files. All template output is escaped."""

import hashlib
import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from spanledger_server.console.formatting import TEMPLATE_FILTERS
from spanledger_server.console.time_range import PERIODS

_PACKAGE_DIRECTORY = Path(__file__).parent
# Control, zero-width and bidirectional characters, which can make one name look like another.
_INVISIBLE_CHARACTER_PATTERN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]"
)

STATIC_FILES = {path.name: path.read_bytes() for path in (_PACKAGE_DIRECTORY / "static").iterdir()}
_STATIC_DIGEST = hashlib.sha256(b"".join(STATIC_FILES[name] for name in sorted(STATIC_FILES))).hexdigest()


def _escape_invisible_characters(value: object) -> object:
    """Replace invisible characters in a plain `str` with escape sequences. Markup is left unchanged."""
    if type(value) is str and not value.isprintable():
        return _INVISIBLE_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", value)
    return value


def _escape_form_value(value: str) -> Markup:
    """Escape `value` so that a form submits it unchanged, including its invisible characters."""
    return escape(value).replace("\r", Markup("&#13;"))


def _build_static_url(name: str) -> str:
    return f"/static/{name}?v={_STATIC_DIGEST[:12]}"


ENVIRONMENT = Environment(
    loader=FileSystemLoader(_PACKAGE_DIRECTORY / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_escape_invisible_characters,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
ENVIRONMENT.filters |= TEMPLATE_FILTERS | {"escape_form_value": _escape_form_value}
ENVIRONMENT.globals |= {"build_static_url": _build_static_url, "PERIODS": PERIODS}


def render_template(template: str, /, **variables: object) -> str:
    return ENVIRONMENT.get_template(template).render(variables)
