"""Parses a command-line option enough to determine whether the next word is its value, if that is known."""

from msgspec import Struct

MAX_CLUSTER_LENGTH = 32  # in characters, of a cluster of short options such as `-rf`


def parse_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def parse_option_set(text: str) -> frozenset[str]:
    """Return the option names in `text`. `-rf --force` gives `-r`, `-f` and `--force`."""
    return frozenset(
        name
        for word in text.split()
        for name in ([word] if word.startswith("--") else [f"-{letter}" for letter in word[1:]])
    )


class ParsedOption(Struct, gc=False):
    """A parsed word that starts with a dash."""

    names: list[str]  # several for a cluster such as `-am`, of which only the last can have a value
    is_known: bool
    value: str | None = None  # a value given in the same word
    consumes_next_word: bool = False


class OptionSpec(Struct, frozen=True):
    """A program's known options. They may be incomplete: callers keep less of what follows an unknown one."""

    flags: frozenset[str] = frozenset()  # take no value, unless after `=`
    value_options: frozenset[str] = frozenset()  # take the rest of their word, or else the next word
    suffix_options: frozenset[str] = frozenset()  # take only the rest of their word, as in `sed -i.bak`

    def parse_option(self, word: str) -> ParsedOption:
        if word.startswith("--") or word == "-":
            name, equals, value = word.partition("=")
            takes_value = name in self.value_options
            return ParsedOption(
                [name],
                takes_value or name in self.flags,
                value if equals else None,
                takes_value and not equals,
            )
        names = []
        for end, letter in enumerate(word[1:MAX_CLUSTER_LENGTH], 2):
            names.append(name := f"-{letter}")
            if name in self.value_options or name in self.suffix_options:
                return ParsedOption(
                    names, True, word[end:] or None, end == len(word) and name in self.value_options
                )
            if name not in self.flags:
                return ParsedOption(names, False)
        return ParsedOption(names, len(word) <= MAX_CLUSTER_LENGTH)


def make_option_spec(flags: str = "", value_options: str = "", suffix_options: str = "") -> OptionSpec:
    return OptionSpec(
        parse_option_set(flags), parse_option_set(value_options), parse_option_set(suffix_options)
    )
