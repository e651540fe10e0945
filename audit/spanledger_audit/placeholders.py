"""The syntax of the placeholders that the collector's privacy filters store instead of the original text."""

import re

PLACEHOLDER_PATTERN = re.compile(r"\[(?:secret|email|text|shortened from \d+ characters):\w+\]")
