"""Text similarity that ignores case and punctuation."""

import re

type WordPairs = frozenset[tuple[str, str]]


def extract_word_pairs(text: str) -> WordPairs:
    """Return the pairs of adjacent words in `text`. An empty string marks its start and its end."""
    words = re.findall(r"\w+", text.casefold())
    return frozenset(zip(["", *words], [*words, ""], strict=True))


def compute_jaccard_similarity(left: WordPairs, right: WordPairs) -> float:
    shared_count = len(left & right)
    return shared_count / (len(left) + len(right) - shared_count)
