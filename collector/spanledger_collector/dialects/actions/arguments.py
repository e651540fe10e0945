"""Splits a program's arguments into operands, which may be locators, and option values."""

import re

from spanledger_collector.dialects.actions.programs import ProgramSpec

# Matches option names, of any program, whose value is free text even if it looks like a bucket URI.
_TEXT_OPTION = re.compile(
    "data|header|message|body|pass|secret|token|value|string|text|title|description|comment|cookie|user|auth"
    "|command|payload|content|literal|env"
)


class AmbiguousOperand(str):
    """A word after an unknown option, which is either an operand or that option's value."""

    __slots__ = ()


class ParsedArguments:
    """The operands, option names and option values in `words`, the arguments of `program`."""

    __slots__ = ("operands", "options", "values")

    def __init__(self, program: ProgramSpec, words: list[str]) -> None:
        self.operands: list[str] = []
        self.options: set[str] = set()
        # (name, value) of each unknown option that is not a text option.
        self.values: list[tuple[str, str]] = []
        index, unknown_option = 0, ""
        while index < len(words):
            word, preceding_option, unknown_option = words[index], unknown_option, ""
            index += 1
            if word == "--" and program.operand_kind == "paths":
                self.operands += words[index:]
                return
            if not word.startswith("-") or word == "-":
                if preceding_option:
                    self.values.append((preceding_option, word))
                if word:
                    self.operands.append(AmbiguousOperand(word) if preceding_option else word)
            elif word != "--":
                option = program.options.parse_option(word)
                self.options.update(option.names)
                name, value = option.names[-1], option.value
                is_text = not option.is_known and is_text_option(name)
                if option.consumes_next_word or (is_text and value is None):
                    value = words[index] if index < len(words) else ""
                    index += 1
                if name in program.operand_options and value:
                    self.operands.append(value)
                elif option.is_known or is_text:
                    pass
                elif value is None:
                    unknown_option = name
                else:
                    self.values.append((name, value))


def is_text_option(option: str) -> bool:
    match = _TEXT_OPTION.search(option, 0, 64)
    return bool(match) and not option.endswith(("-arn", "secret-id")) and not option.startswith("--no-")
