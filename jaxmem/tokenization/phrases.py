"""Detection of phrases that recur in a task's conversations, so that a task-specific vocabulary can merge them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

# A tag, a word with the space before it, or a run of punctuation. Only a phrase spans two of these.
PRETOKENIZE_PATTERN = r"</?\w+>| ?\w+| ?[^\w\s<]+|\s|<"
MIN_PAIR_FREQUENCY = 0.75  # Two adjacent pieces are merged if this fraction of the conversations contains the pair.
MIN_PHRASE_FREQUENCY = 0.1  # A merged run is a phrase if this fraction of the conversations contains it.


def find_common_phrases(conversations: Sequence[Sequence[str]]) -> list[str]:
    """Return the common phrases, longest first. They exclude text that varies, such as names and numbers."""
    pretokenized = [[re.findall(PRETOKENIZE_PATTERN, text) for text in set(texts)] for texts in conversations]
    pair_counts, run_counts = Counter[tuple[str, str]](), Counter[str]()
    for texts in pretokenized:
        pair_counts.update({pair for pieces in texts for pair in pairwise(pieces)})
    merged_pairs = {pair for pair, count in pair_counts.items() if count >= MIN_PAIR_FREQUENCY * len(conversations)}
    for texts in pretokenized:
        run_counts.update({run for pieces in texts for run in _merge_pieces(pieces, merged_pairs)})
    phrases = (run for run, count in run_counts.items() if count >= MIN_PHRASE_FREQUENCY * len(conversations))
    return sorted(phrases, key=lambda phrase: (-len(phrase), phrase))


def _merge_pieces(pieces: Sequence[str], merged_pairs: set[tuple[str, str]]) -> Iterator[str]:
    boundaries = [index for index, pair in enumerate(pairwise(pieces), 1) if pair not in merged_pairs]
    return ("".join(pieces[start:end]) for start, end in pairwise([0, *boundaries, len(pieces)]) if end - start > 1)
