"""Query preprocessing: NFC normalization, truncation, and splitting into overlapping windows."""

import unicodedata
from collections.abc import Iterator, Sequence

from jaxmem.tokenization.tokenizer import Tokenizer

MAX_QUERY_CHARACTERS = 100_000
# Short enough that one sentence dominates a window's embedding, and that a reranker pair keeps all of it.
WINDOW_TOKENS = 48
_MAX_WINDOW_CHARACTERS = 16 * WINDOW_TOKENS


def normalize_query(query: str) -> str:
    return unicodedata.normalize("NFC", query)


def truncate_queries(tokenizer: Tokenizer, queries: Sequence[str], max_tokens: int) -> list[str]:
    """Return the first `max_tokens` tokens of each normalized query, as text."""
    return tokenizer.truncate_texts(list(map(normalize_query, queries)), max_tokens)


def split_windows(tokenizer: Tokenizer, query: str, max_tokens: int) -> Iterator[str]:
    """Yield substrings of at most `max_tokens` tokens that cover `query` and overlap by about one third."""
    start = 0
    while True:
        (window,) = tokenizer.truncate_texts([query[start : start + _MAX_WINDOW_CHARACTERS]], max_tokens)
        if window.strip():
            yield window.strip()
        if start + len(window) >= len(query):
            return
        stride = max(2 * len(window) // 3, 1)
        # Start at a word boundary, unless that would more than halve the stride.
        start += window.rfind(" ", stride // 2, stride) + 1 or stride
