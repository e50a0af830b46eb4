"""Synthetic training queries, sampled as spans of an experience's text."""

import random
import re
from collections import Counter
from collections.abc import Sequence

from jaxmem.text.datasets import UNSPACED_SCRIPT_RANGES, Experience, Query

QUERY_LENGTH_RANGE = (5, 14)  # The minimum and maximum number of words in a span.
# A word, or a few characters of a script that has no spaces.
_WORD = re.compile(rf"[{UNSPACED_SCRIPT_RANGES}]{{1,2}}\s*|\S{{1,64}}\s*")


def generate_synthetic_queries(
    experiences: Sequence[Experience], queries: Sequence[Query], min_queries: int, seed: int
) -> list[Query]:
    """Generate queries until each experience has `min_queries`. A short text may give fewer distinct spans."""
    query_counts, synthetic_queries = Counter(query.experience_id for query in queries), []
    for experience in experiences:
        if (missing_count := min_queries - query_counts[experience.id]) <= 0:
            continue
        rng, words = random.Random(f"{seed}:{experience.id}"), _WORD.findall(experience.text)
        spans = [experience.description] if experience.description else []
        for span_index in range(missing_count):
            length = rng.randint(*QUERY_LENGTH_RANGE)
            # The first span starts at the beginning, which usually states the text's purpose.
            start = rng.randint(0, max(len(words) - length, 0)) if span_index else 0
            spans.append("".join(words[start : start + length]).strip())
        synthetic_queries += [Query(text, experience.id) for text in dict.fromkeys(spans[:missing_count])]
    return synthetic_queries
