"""Metrics of a bank's online evolution, computed from its journal."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TypedDict

from rapidfuzz.distance import Levenshtein

from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import OPERATIONS, Journal
from jaxmem.sid.space import Sid


class EvolutionMetrics(TypedDict):
    episodes: int
    mean_score: float | None
    operations: dict[str, float | None]
    reverts: int
    edit_distance: float | None
    written_addresses: int
    concentration: dict[str, float | None]
    lineage: dict[str, float | None]


def evolution_figures(bank: Bank, stream: str | None = None, upto: int | None = None) -> EvolutionMetrics:
    """Summarize the episodes in a bank's journal and their writes (inserts, revisions and deletions).

    Args:
        bank: The bank whose journal to read.
        stream: The stream to include, or None for all streams.
        upto: Include only episodes at positions below this, or None for all episodes.

    Returns:
        A JSON-serializable dict, in which a metric with no values to aggregate is None:

        - `episodes`, `mean_score`: the number of episodes and their mean score.
        - `operations`: the fraction of episodes with each operation.
        - `reverts`: the number of their writes that were reverted.
        - `edit_distance`: the mean word-level edit distance of a revision, divided by the longer text's length.
        - `written_addresses`: the number of SIDs that were written.
        - `concentration`: the Gini coefficient of writes per written SID (`gini`), and the fraction of writes that
          went to the most written tenth of them (`top_tenth_share`).
        - `lineage`: the `mean` and `max` of writes per written SID.
    """
    journal = Journal(bank)
    operations: dict[int, str] = {}
    scores = []
    versions_by_sid: defaultdict[Sid, list[int]] = defaultdict(list)
    for episode in journal.episodes(stream):
        if upto is not None and episode.played.position >= upto:
            continue
        operations[episode.id] = episode.operation
        if episode.played.score is not None:
            scores.append(episode.played.score)
        if episode.address is not None and episode.version is not None:
            versions_by_sid[episode.address].append(episode.version)

    operation_counts = Counter(operations.values())
    write_counts = sorted(len(versions) for versions in versions_by_sid.values())
    return {
        "episodes": len(operations),
        "mean_score": _mean_or_none(scores),
        "operations": {name: operation_counts[name] / len(operations) if operations else None for name in OPERATIONS},
        "reverts": sum(revert.episode in operations for revert in journal.reverts()),
        "edit_distance": _mean_or_none(list(_iter_edit_distances(bank, versions_by_sid))),
        "written_addresses": len(write_counts),
        "concentration": _compute_concentration(write_counts),
        "lineage": {"mean": _mean_or_none(write_counts), "max": max(write_counts, default=None)},
    }


def _iter_edit_distances(bank: Bank, versions_by_sid: Mapping[Sid, Sequence[int]]) -> Iterator[float]:
    """Yield the normalized word-level edit distance of each write that replaced one text with another."""
    for sid, versions in versions_by_sid.items():
        texts = ["", *(revision.text for revision in bank.history(sid))]
        for version in versions:
            old_text, new_text = texts[version - 1], texts[version]
            if old_text and new_text:
                yield Levenshtein.normalized_distance(old_text.split(), new_text.split())


def _compute_concentration(write_counts: Sequence[int]) -> dict[str, float | None]:
    """Measure the inequality of the write counts per SID, given in ascending order."""
    if not write_counts:
        return {"gini": None, "top_tenth_share": None}
    sid_count, total = len(write_counts), sum(write_counts)
    gini_numerator = sum((2 * rank - sid_count + 1) * value for rank, value in enumerate(write_counts))
    top_decile = write_counts[-math.ceil(sid_count / 10) :]
    return {"gini": gini_numerator / (sid_count * total), "top_tenth_share": sum(top_decile) / total}


def _mean_or_none(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
