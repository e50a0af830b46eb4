"""Search baselines that generate no SIDs.

Each builder indexes the texts once and returns a function from queries to the row indices of their top texts.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, HashingVectorizer, TfidfTransformer
from sklearn.pipeline import make_pipeline

from jaxmem.ops import linear_classifier
from jaxmem.ops.vector_tables import Matrix, VectorTable, search_tables
from jaxmem.retrieval.index import TrainingQueries
from jaxmem.text import lexical
from jaxmem.text.words import extract_terms

RankedIndices = Int[np.ndarray, "query top"]
Embeddings = Float[np.ndarray, "text width"]
TextSearchFn = Callable[[Sequence[str]], RankedIndices]


def build_tfidf_search(texts: Sequence[str], top_k: int) -> TextSearchFn:
    term_counter = HashingVectorizer(
        analyzer=lambda text: [term for term in extract_terms(text) if term not in ENGLISH_STOP_WORDS],
        n_features=lexical.NUM_HASH_BUCKETS,
        alternate_sign=False,
        norm=None,
    )
    vectorizer = make_pipeline(term_counter, TfidfTransformer(sublinear_tf=True))
    documents = vectorizer.fit_transform(texts)
    return lambda queries: find_nearest_rows(documents, vectorizer.transform(queries), top_k)


def build_bm25_search(
    texts: Sequence[str], top_k: int, training_queries: TrainingQueries | None = None
) -> TextSearchFn:
    """Build BM25 search, optionally with each text expanded by its `training_queries`.

    Stop words improve recall for expanded texts and reduce it otherwise, so only expanded texts keep them.
    """
    if training_queries is None:
        counts = lexical.count_keywords(texts)
    else:
        membership = linear_classifier.make_membership_matrix(training_queries.entry_indices, len(texts))
        counts = lexical.count_words(texts) + membership @ lexical.count_words(training_queries.texts)
    documents = lexical.compute_bm25_weights(counts)
    return lambda queries: find_nearest_rows(documents, lexical.count_words(queries), top_k)


def build_dense_head_search(
    vectors: Embeddings, training_queries: TrainingQueries, top_k: int
) -> Callable[[Embeddings], RankedIndices]:
    """Train a linear classifier on the frozen embeddings of the texts and their training queries."""
    labels = np.concatenate([np.arange(len(vectors)), training_queries.entry_indices])
    inputs = np.vstack([vectors, training_queries.vectors])
    class_vectors, projection = linear_classifier.fit_classifier(inputs, labels, len(vectors))
    return lambda queries: find_nearest_rows(class_vectors, queries @ projection, top_k)


def find_nearest_rows(rows: Matrix, queries: Matrix, top_k: int) -> RankedIndices:
    return search_tables([VectorTable(np.arange(rows.shape[0]), rows)], queries, top_k)
