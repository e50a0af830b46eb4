"""Candidate generation: the union of a query's beam and each index table's top results, with their scores.

A signal is one named score of a (query, candidate) pair, such as embedding similarity or BM25.
"""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
from jaxtyping import Float, Int

from jaxmem.ops.vector_tables import INVALID_INDEX
from jaxmem.retrieval.fusion import SIGNAL_NAMES, Candidates, compute_text_score
from jaxmem.retrieval.index import TEXT_SIGNALS, TRAINED_SIGNALS, EmbedFn, SearchIndex

CANDIDATES_PER_TABLE = 20

# Maps (query, flat SID index) pairs to relevance logits.
RerankFn = Callable[[Sequence[tuple[str, int]]], Float[np.ndarray, " pair"]]


def collect_candidates(
    index: SearchIndex,
    windows: Sequence[Sequence[str]],
    embed_fn: EmbedFn,
    beam_scores: Sequence[dict[int, float]],
    num_beams: int,
) -> tuple[Candidates, Int[np.ndarray, "query candidate"]]:
    """Return the candidates, and for each the index of the query window that best matches its text.

    A signal is its maximum over a query's `windows`. `beam_scores` has the log-probabilities of at most
    `num_beams` SIDs for each query.
    """
    texts, window_counts = list(chain.from_iterable(windows)), list(map(len, windows))
    window_starts = np.cumsum([0, *window_counts[:-1]])
    encoded_queries, table_names = index.encode(texts, embed_fn(texts)), TEXT_SIGNALS + TRAINED_SIGNALS
    top_indices = np.hstack(
        [index.search_top_k(name, encoded_queries, CANDIDATES_PER_TABLE, window_starts) for name in table_names]
    )
    flat_indices = np.full((len(windows), num_beams + CANDIDATES_PER_TABLE * len(table_names)), INVALID_INDEX)
    signals = {name: np.zeros(flat_indices.shape) for name in ("generated", "reranker")}
    for row, (beam, table_results) in enumerate(zip(beam_scores, top_indices.tolist(), strict=True)):
        unique_indices = [sid for sid in dict.fromkeys([*beam, *table_results]) if sid != INVALID_INDEX]
        flat_indices[row, : len(unique_indices)] = unique_indices
        # The lowest score in the beam is an upper bound for the SIDs outside it.
        signals["generated"][row] = min(beam.values(), default=0)
        signals["generated"][row, : len(beam)] = list(beam.values())
    window_candidates = np.repeat(flat_indices, window_counts, axis=0)
    scores = {name: index.score_candidates(name, encoded_queries, window_candidates) for name in table_names}
    signals |= {name: np.maximum.reduceat(scores[name], window_starts) for name in table_names}
    stacked_signals = np.stack([signals[name] for name in SIGNAL_NAMES], -1)
    word_counts = np.maximum.reduceat(encoded_queries["words"].sum(axis=1), window_starts)
    text_scores = np.split(compute_text_score(scores["dense"], scores["words"]), window_starts[1:])
    best_windows = np.stack([query_scores.argmax(0) for query_scores in text_scores])
    candidates = Candidates(flat_indices, stacked_signals, index.has_training_queries(flat_indices), word_counts)
    return candidates, best_windows


def add_reranker_scores(
    candidates: Candidates,
    windows: Sequence[Sequence[str]],
    best_windows: Int[np.ndarray, "query candidate"],
    rerank_fn: RerankFn,
    depth: int,
) -> Candidates:
    """Rerank each query's top `depth` candidates. The signal is a logit minus the query's minimum logit."""
    text_scores = compute_text_score(candidates.get_signal("dense"), candidates.get_signal("words"))
    text_scores = np.where(candidates.is_valid, text_scores, -np.inf)
    ranks = np.argsort(np.argsort(-text_scores, axis=1, kind="stable"), axis=1)
    rows, columns = np.nonzero(candidates.is_valid & (ranks < depth))
    queries = [windows[row][best_windows[row, column]] for row, column in zip(rows.tolist(), columns, strict=True)]
    logits = np.full(text_scores.shape, np.inf)
    logits[rows, columns] = rerank_fn(list(zip(queries, candidates.flat_indices[rows, columns].tolist(), strict=True)))
    signals = candidates.signals.copy()
    signals[rows, columns, SIGNAL_NAMES.index("reranker")] = logits[rows, columns] - logits.min(1)[rows]
    return candidates._replace(signals=signals)
