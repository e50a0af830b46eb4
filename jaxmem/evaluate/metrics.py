"""Retrieval metrics: Hit@k over experiences, abstention and calibration."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np

HIT_RATE_CUTOFFS = (1, 5, 50)
ABSTENTION_THRESHOLD = 0.5


def compute_hit_rates(rankings: Iterable[Iterable[Sequence[str]]], expected_ids: Sequence[str]) -> dict[str, float]:
    """Compute Hit@k from one ranking of bank entries per query, each entry given by its source experience ids.

    A merged entry occupies one rank per source. An entry without sources, written after the build, occupies one.
    """
    hits = dict.fromkeys(HIT_RATE_CUTOFFS, 0)
    for ranking, expected_id in zip(rankings, expected_ids, strict=True):
        ranked_ids = list(islice(chain.from_iterable(sources or [""] for sources in ranking), max(HIT_RATE_CUTOFFS)))
        for k in HIT_RATE_CUTOFFS:
            hits[k] += expected_id in ranked_ids[:k]
    return {f"hit@{k}": count / len(expected_ids) for k, count in hits.items()}


def compute_abstention_metrics(
    probability: np.ndarray, is_correct: np.ndarray, probability_without_entry: np.ndarray, unanswerable_fraction: float
) -> dict[str, float]:
    """Measure how well the top hit's probability predicts that it is correct, abstaining below ABSTENTION_THRESHOLD.

    `probability_without_entry` is that probability after removing the query's correct entry. The expected calibration
    error uses ten bins, and assumes that `unanswerable_fraction` of the queries have no correct entry.
    """
    probabilities = np.concatenate([probability, probability_without_entry])
    weights = np.repeat([1 - unanswerable_fraction, unanswerable_fraction], len(probability)) / len(probability)
    errors = weights * (probabilities - np.concatenate([is_correct, np.zeros_like(is_correct)]))
    bin_indices = np.minimum(probabilities * 10, 9).astype(int)
    is_answered = probability >= ABSTENTION_THRESHOLD
    return {
        "answered": float(is_answered.mean()),
        "right_when_answered": float((is_correct & is_answered).sum() / max(is_answered.sum(), 1)),
        "silent_without_entry": float((probability_without_entry < ABSTENTION_THRESHOLD).mean()),
        "calibration_error": float(np.abs(np.bincount(bin_indices, errors)).sum()),
    }
