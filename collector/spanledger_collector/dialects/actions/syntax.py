"""Splits shell text into simple commands, parsing just enough to tell programs from their arguments."""

import re

from msgspec import Struct

# The limit on the words, quoted parts and operators scanned for one tool call, including nested scripts.
MAX_STEPS = 4096
MAX_DEPTH = 16  # the nesting limit for substitutions and for scripts passed to a shell
_STEPS_PER_HEREDOC = 32  # each here-document requires compiling a regular expression

EXPANSION_PLACEHOLDER = "\0"  # replaces a part of a word whose value is known only at run time
KEYWORDS = frozenset(
    {"if", "then", "else", "elif", "while", "until", "do", "!", "{", "}", "fi", "done", "esac"}
)
_COMMAND_PREFIX_WORDS = KEYWORDS | {"time"}

_PLAIN = r"""[^\s;&|()<>'"\\`$]++"""  # literal characters
_WORD_END = r"(?=[\s;&|)<>]|\Z)"
# The most frequent tokens come first. `word` is an empty match: the word is then scanned part by part.
_TOKEN_PATTERN = rf"""[ \t\r]*+(?:
        (?P<end>\Z)
      | (?P<skip>\\\r?\n | \#[^\n]*+)
      | (?P<operator>;;&? | ;& | && | \|\| | \|& | &(?!>) | [;|\n()])
      | '(?P<single>[^']*+)'{_WORD_END} | "(?P<double>[^"\\`$]*+)"{_WORD_END}
      | (?P<substitution>[<>]\()
      | (?P<redirect>\d*+(?:<<<|<<-?|>>|>\||[<>]&|<>|[<>]) | &>>?)
      | (?P<plain>{_PLAIN}){_WORD_END}
      | (?P<word>)
    )"""
_LITERALS = ("plain", "single", "double")
_TOKEN = re.compile(_TOKEN_PATTERN, re.VERBOSE | re.DOTALL)
# Most words are plain, so one match consumes a run of them. It stops at any word that may be syntax.
_WORDS_AND_TOKEN = re.compile(
    rf"(?P<words>(?:[ \t]*+(?![\#\[]|in\b){_PLAIN}(?=[\s;&|)]|\Z)){{0,64}}+){_TOKEN_PATTERN}",
    re.VERBOSE | re.DOTALL,
)
_EXPANSION = r"""
    (?P<arithmetic>\$\((?=\()) | (?P<substitution>\$\()
  | `(?P<backticks>(?:[^`\\]++|\\.)*+)` | (?P<variable>\$\{\w++\})
  | (?P<computed>\$\{(?:[^{}'"\\]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*+"|\{[^{}'"\\]*+\})*+\}
      | \$\[[^]'"]{0,256}+\])
"""
_WORD_PART = re.compile(
    rf"""{_EXPANSION} | \$'(?P<ansi>(?:[^'\\]++|\\.)*+)' | '(?P<single>[^']*+)' | (?P<quote>")
      | \\\r?\n | \\(?P<escaped>.) | (?P<array_or_pattern>(?<=[=@!+*?])\()
      | (?P<text>{_PLAIN}|\$(?!\{{)) | (?P<end>)""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED_PART = re.compile(
    rf"""{_EXPANSION} | (?P<quote>") | \\\n | \\(?P<escaped>["\\`$]) | (?P<text>[^"\\`$]++|\\|\$(?!\{{))""",
    re.VERBOSE | re.DOTALL,
)
_SINGLE_EXPANSION = re.compile(rf"\$(?:\w+|[@*]|\{{\w+\}})|{EXPANSION_PLACEHOLDER}")
# Keyed by whether the backticks are inside double quotes.
_ESCAPED_IN_BACKTICKS = {False: re.compile(r"\\([\\`$])"), True: re.compile(r'\\([\\`$"])')}
_NOT_CONTINUED = r"(?<!\\\n)"
_EMPTY_PARENTHESES = re.compile(r"[ \t]*+\)")
_ONLY_WORDS = re.compile(r"[\w ./:=,@%+~*-]{1,1024}", re.ASCII)  # fast path: most commands need no scanner
_CASE_PATTERN = re.compile(
    r"""(?:\s++|\#[^\n]*+)*+(?:(?P<end>esac\b)|\(?(?:[^()'"\\]++|\\.|'[^']*+'|"[^"]*+")*+\))"""
)


class WordSplitExpansion(str):
    """An expansion, such as `$FLAGS` or `"$@"`, that yields any number of words, including options."""

    __slots__ = ()


class SimpleCommand(Struct):
    words: list[str] = []
    redirect_paths: list[str] = []  # redirected from or to
    stdin_text: str = ""  # a here-document or here-string
    operator: str = ""  # the one that ends it, such as `&&`; empty at the end of the text
    subshells: tuple[int, ...] = ()  # the offsets of the subshells and substitutions that enclose it


class ShellParseError(Exception):
    """The text exceeds MAX_STEPS or MAX_DEPTH, or is not supported shell syntax."""


class ParseBudget(Struct, gc=False):
    """The scanning steps that remain for one tool call, shared by its nested scripts."""

    remaining_steps: int = MAX_STEPS
    has_skipped_substitution: bool = False  # a command in a here-document or in `${...}` was not scanned


def split_commands(text: str, budget: ParseBudget, depth: int = 0) -> tuple[list[SimpleCommand], bool]:
    """Return the commands in the script `text`, and whether the whole script was parsed."""
    if depth <= MAX_DEPTH and budget.remaining_steps >= len(text) and _ONLY_WORDS.fullmatch(text):
        words = text.split()
        budget.remaining_steps -= len(words)
        return [SimpleCommand(words)], True
    scanner = _Scanner(text, budget)
    try:
        scanner.scan_commands(depth, nested=False)
    except ShellParseError:
        return scanner.parsed_commands, False
    return scanner.parsed_commands, True


class _Scanner:
    def __init__(self, text: str, budget: ParseBudget) -> None:
        self.parsed_commands: list[SimpleCommand] = []
        self._text = text
        self._offset = 0
        self._budget = budget
        self._subshells: tuple[int, ...] = ()
        # Each with a regular expression for its delimiter line.
        self._heredocs: list[tuple[SimpleCommand, str]] = []

    def scan_commands(self, depth: int, nested: bool) -> None:
        """Scan to the end of the text or, if `nested`, to the parenthesis that closes the substitution."""
        if depth > MAX_DEPTH:
            raise ShellParseError
        open_parentheses = 0
        if nested:
            self._subshells += (self._offset,)
        while (operator := self._scan_command(depth)) is not None:
            open_parentheses += (operator == "(") - (operator == ")")
            if operator in ("(", ")"):
                self._subshells = (
                    (*self._subshells, self._offset) if operator == "(" else self._subshells[:-1]
                )
            if open_parentheses < 0:
                if nested:
                    return
                raise ShellParseError
            if operator == "\n":
                self._read_heredocs()
            elif operator in (";;", ";;&", ";&"):
                self._consume_match(_CASE_PATTERN)

    def _scan_command(self, depth: int) -> str | None:
        """Scan one simple command. Return the operator that ends it, or None at the end of the text."""
        command = SimpleCommand(subshells=self._subshells)
        words = command.words
        try:
            while True:
                token = self._consume_match(_WORDS_AND_TOKEN)
                if plain_words := token["words"].split():
                    words += plain_words
                    self._budget.remaining_steps -= len(plain_words)
                kind = token.lastgroup
                if kind == "end":
                    return None
                if kind == "operator":
                    command.operator = token[kind]
                    return self._scan_parenthesis(words, depth) if token[kind] == "(" else token[kind]
                if kind in _LITERALS:
                    words.append(token[kind])
                    if token["plain"] in ("in", "[[") and self._scan_clause(words, depth):
                        return ";"
                elif kind == "word":
                    words.append(self._scan_word(depth))
                elif kind == "redirect":
                    self._scan_redirect(command, token[kind], depth)
                elif kind == "substitution":
                    self.scan_commands(depth + 1, nested=True)
                    words.append(EXPANSION_PLACEHOLDER)
        finally:
            if words or command.redirect_paths or command.operator == "&":  # `&` may follow a subshell
                self.parsed_commands.append(command)

    def _scan_clause(self, words: list[str], depth: int) -> bool:
        """Scan the test after `[[` or the pattern after `in`. Return False for an ordinary argument."""
        if words[-1] == "[[":
            if not _COMMAND_PREFIX_WORDS.issuperset(words[:-1]):
                return False
            words.clear()
            self._skip_until(depth + 1, "]]")
        elif words[-3:-2] == ["case"] and _COMMAND_PREFIX_WORDS.issuperset(words[:-3]):
            self._consume_match(_CASE_PATTERN)
        elif len(words) == 1:  # `in` on the line after its `case` or `for`
            words.clear()
            raise ShellParseError
        else:
            return False
        return True

    def _scan_parenthesis(self, words: list[str], depth: int) -> str:
        """Return "(" if the parenthesis opens a subshell. Otherwise skip its contents and return ";"."""
        if self._text.startswith("(", self._offset):  # arithmetic
            self._skip_until(depth + 1, ")")
        elif _COMMAND_PREFIX_WORDS.issuperset(words):
            return "("
        else:
            # A function definition; anything else is another language.
            self._consume_match(_EMPTY_PARENTHESES)
            words.clear()
        return ";"

    def _skip_until(self, depth: int, closing: str) -> None:
        """Skip to `closing` in an array, pattern, test or arithmetic.

        Only substitutions there are commands.
        """
        if depth > MAX_DEPTH:
            raise ShellParseError
        while (token := self._consume_match(_TOKEN)).lastgroup != "end":
            if closing in (token["operator"], token["plain"]):
                return
            if token["operator"] == "(" or token["substitution"]:
                self._skip_until(depth + 1, ")")
            elif token.lastgroup == "word":
                self._scan_word(depth)
        raise ShellParseError

    def _scan_redirect(self, command: SimpleCommand, operator: str, depth: int) -> None:
        token = self._consume_match(_TOKEN)
        kind = token.lastgroup
        if kind == "substitution":
            self.scan_commands(depth + 1, nested=True)
            return
        if kind not in (*_LITERALS, "word"):
            raise ShellParseError
        operand = token[kind] if kind in _LITERALS else self._scan_word(depth)
        if operator.endswith("<<<"):
            command.stdin_text = operand
        elif "<<" in operator:
            tabs = r"\t*+" if operator.endswith("-") else ""
            not_continued = _NOT_CONTINUED if kind == "plain" else ""
            self._heredocs.append((command, not_continued + tabs + re.escape(operand[:256])))
        elif not operator.endswith("&"):
            command.redirect_paths.append(operand)

    def _read_heredocs(self) -> None:
        line_end = r"\r?$" if self._text.endswith("\r\n", 0, self._offset) else "$"
        for command, delimiter in self._heredocs:
            self._budget.remaining_steps -= _STEPS_PER_HEREDOC
            if self._budget.remaining_steps < 0:
                raise ShellParseError
            end = re.compile(f"^{delimiter}{line_end}", re.MULTILINE).search(self._text, self._offset)
            command.stdin_text = self._text[self._offset : end.start() if end else None]
            if delimiter.startswith(_NOT_CONTINUED):  # an unquoted delimiter enables substitutions
                self._check_for_substitution(command.stdin_text)
            self._offset = min(end.end() + 1, len(self._text)) if end else len(self._text)
        self._heredocs.clear()

    def _scan_word(self, depth: int) -> str:
        parts, quoted, start = [], False, self._offset
        while (part := self._consume_match(_QUOTED_PART if quoted else _WORD_PART)).lastgroup != "end":
            kind = part.lastgroup
            if kind == "quote":
                quoted = not quoted
            elif kind in ("text", "single", "escaped", "variable", "ansi"):
                parts.append(part[kind])
            elif kind is not None:
                parts.append(EXPANSION_PLACEHOLDER)
                if kind == "substitution":
                    self.scan_commands(depth + 1, nested=True)
                elif kind == "backticks":
                    self._scan_backticks(_ESCAPED_IN_BACKTICKS[quoted].sub(r"\1", part[kind]), depth)
                elif kind == "computed":
                    self._check_for_substitution(part[kind])
                else:
                    self._skip_until(depth + 1, ")")
        if self._offset == start or self._text.startswith(("'", "`", "$"), self._offset):
            raise ShellParseError
        word = "".join(parts)
        is_split = self._text[start] != '"' or self._text.endswith(('@"', '@}"', '@]}"'), 0, self._offset)
        return WordSplitExpansion(word) if is_split and _SINGLE_EXPANSION.fullmatch(word) else word

    def _check_for_substitution(self, skipped_text: str) -> None:
        self._budget.has_skipped_substitution |= "$(" in skipped_text or "`" in skipped_text

    def _scan_backticks(self, script: str, depth: int) -> None:
        commands, is_complete = split_commands(script, self._budget, depth + 1)
        for command in commands:
            command.subshells = (*self._subshells, self._offset, *command.subshells)
        self.parsed_commands += commands
        if not is_complete:
            raise ShellParseError

    def _consume_match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """Match `pattern` at the current offset and advance past it, which costs one step."""
        match = pattern.match(self._text, self._offset)
        self._budget.remaining_steps -= 1
        if match is None or self._budget.remaining_steps < 0:
            raise ShellParseError
        self._offset = match.end()
        return match
