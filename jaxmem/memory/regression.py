"""Detection of edits that lowered an entry's success rate, with a one-sided Fisher exact test."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

# Only a text's most recent outcomes count, because the environment may have changed while it was in use.
RECENT_OUTCOME_WINDOW = 20


@dataclass(frozen=True, slots=True)
class Regression:
    """The evidence for restoring an earlier text, whose most recent outcome is at `last_read_index`."""

    last_read_index: int
    successes: int
    failures: int
    successes_since: int
    failures_since: int
    p_value: float


def detect_regression(
    outcomes: Sequence[tuple[str, bool]], current_text: str, significance: float
) -> Regression | None:
    """Find an earlier text to restore, given a SID's (text read, success) pairs, oldest first.

    The latest outcome must be a failure. A candidate is any text except `current_text` whose own last outcome was a
    success, so a text that became obsolete is never restored. Its last RECENT_OUTCOME_WINDOW outcomes are compared
    with all later outcomes. The smallest p-value at or below `significance` is selected, and ties go to the most
    recently read text.
    """
    if significance <= 0 or not outcomes or outcomes[-1][1]:
        return None
    recent_outcomes: defaultdict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=RECENT_OUTCOME_WINDOW))
    last_reads = {}
    total_successes = 0
    for index, (text, success) in enumerate(outcomes):
        total_successes += success
        recent_outcomes[text].append(success)
        last_reads[text] = index, total_successes

    candidates = []
    for text, (index, successes_at_last_read) in last_reads.items():
        if text != current_text and recent_outcomes[text][-1]:
            successes, successes_since = sum(recent_outcomes[text]), total_successes - successes_at_last_read
            failures = len(recent_outcomes[text]) - successes
            counts = successes, failures, successes_since, len(outcomes) - 1 - index - successes_since
            candidates.append(Regression(index, *counts, _compute_fisher_p_value(*counts)))
    significant = (candidate for candidate in candidates if candidate.p_value <= significance)
    return min(significant, key=lambda candidate: (candidate.p_value, -candidate.last_read_index), default=None)


def _compute_fisher_p_value(successes: int, failures: int, successes_since: int, failures_since: int) -> float:
    """Return the probability of at least `successes` if the text is no better than the later texts.

    Integer arithmetic until the final division lets a p-value of exactly 1/20 meet a significance of 0.05.
    """
    sample_size = successes + failures
    total_successes, total_failures = successes + successes_since, failures + failures_since
    tail_count = sum(
        math.comb(total_successes, k) * math.comb(total_failures, sample_size - k)
        for k in range(successes, sample_size + 1)
    )
    return tail_count / math.comb(total_successes + total_failures, sample_size)
