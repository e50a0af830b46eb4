"""Lexical scoring as sparse matrix products, so that adding a document does not change the other rows.

Terms are hashed into a fixed number of buckets, so there is no vocabulary to update.
"""

import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import Stemmer
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxmem.text.words import extract_terms, split_words

NUM_HASH_BUCKETS = 2**22


def count_words(texts: Sequence[str]) -> csr_array:
    """Return the count of each stemmed term in each text."""
    return count_term_ids(map(_hash_stem, extract_terms(text)) for text in texts)


def count_keywords(texts: Sequence[str]) -> csr_array:
    """Count terms like `count_words`, excluding English stop words."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # Takes 1 s. Queries do not need it.

    keywords = ((word for word in extract_terms(text) if word not in ENGLISH_STOP_WORDS) for text in texts)
    return count_term_ids(map(_hash_stem, words) for words in keywords)


def count_bigrams(texts: Sequence[str]) -> csr_array:
    """Return the count of each pair of adjacent stems in each text."""
    bigrams = (pairwise(map(_hash_stem, split_words(text))) for text in texts)
    return count_term_ids(((left * 40_503 + right) % NUM_HASH_BUCKETS for left, right in pairs) for pairs in bigrams)


def count_term_ids(documents: Iterable[Iterable[int]], term_count: int | None = NUM_HASH_BUCKETS) -> csr_array:
    """Return counts of shape [document, term_count]. With None, the largest term id sets the width."""
    rows = [np.fromiter(term_ids, np.int32) for term_ids in documents]
    terms, row_starts = np.concatenate([np.zeros(0, np.int32), *rows]), np.cumsum([0, *map(len, rows)])
    shape = len(rows), term_count or terms.max(initial=0) + 1
    counts = csr_array((np.ones(len(terms), np.float32), terms, row_starts), shape=shape)
    counts.sum_duplicates()
    return counts


def compute_bm25_weights(
    counts: csr_array,
    collection_counts: csr_array | None = None,
    mean_length: float | None = None,
    *,
    k1: float = 1.5,
    b: float = 0.75,
) -> csr_array:
    """Return document rows whose dot product with a query's term counts is Lucene's BM25 score.

    To add documents to an existing collection, pass its rows as `collection_counts`, and its `mean_length`.
    """
    lengths = np.repeat(counts.sum(axis=1), np.diff(counts.indptr))
    length_norm = k1 * (1 - b + b * lengths / (mean_length or compute_mean_length(counts)))
    collection = counts if collection_counts is None else collection_counts
    document_frequencies = _compute_document_frequencies(collection)[counts.indices]
    idf = np.log1p((collection.shape[0] - document_frequencies + 0.5) / (document_frequencies + 0.5))
    return _replace_values(counts, idf * counts.data / (counts.data + length_norm))


def compute_mean_length(counts: csr_array) -> float:
    return max(float(counts.sum(dtype=np.float64)) / max(counts.shape[0], 1), 1)


def compute_rsj_weights(counts: csr_array, queries: csr_array, labels: Int[np.ndarray, " query"]) -> csr_array:
    """Return Robertson-Spärck Jones weights: the log odds ratio that a query term indicates an entry.

    `labels` gives the row of `counts` for each query. `counts` includes the `queries`, so a query's term counts as a
    match only if the entry's text or another of its queries also contains it.
    """
    query_terms = queries.tocoo()
    is_matched = counts[labels[query_terms.row], query_terms.col] > query_terms.data if query_terms.nnz else np.zeros(0)
    match_counts, query_counts = (
        np.bincount(query_terms.col, weights, NUM_HASH_BUCKETS)[counts.indices] for weights in (is_matched, None)
    )
    document_frequencies = _compute_document_frequencies(counts)[counts.indices]
    match_odds = (match_counts + 1) / (query_counts - match_counts + 1)
    odds_ratio = match_odds * (counts.shape[0] - document_frequencies + 0.5) / (document_frequencies + 0.5)
    return _replace_values(counts, np.maximum(np.log(odds_ratio), 0))


@lru_cache(2**18)
def _hash_stem(word: str) -> int:
    # Create a stemmer per call, because stemmers are not thread-safe.
    return zlib.crc32(Stemmer.Stemmer("english", 0).stemWord(word).encode()) % NUM_HASH_BUCKETS


def _compute_document_frequencies(counts: csr_array) -> Int[np.ndarray, " term"]:
    return np.bincount(counts.indices, minlength=counts.shape[1])


def _replace_values(counts: csr_array, values: Float[np.ndarray, " term"]) -> csr_array:
    return csr_array((values.astype(np.float32), counts.indices, counts.indptr), shape=counts.shape)
