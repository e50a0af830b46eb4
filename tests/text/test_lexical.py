import math

import bm25s
import numpy as np
import pytest
import Stemmer

from jaxmem.ops.linear_classifier import make_membership_matrix
from jaxmem.text import lexical

WORDS = ["disk", "disks", "replica", "rotating", "rotate", "log", "logs", "lag", "retry", "retries"]


def test_bm25_matches_bm25s():
    rng = np.random.default_rng(0)
    texts, queries = ([" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(count)] for count in (40, 6))
    stems = [Stemmer.Stemmer("english").stemWords(text.split()) for text in texts + queries]
    reference = bm25s.BM25(k1=1.5, b=0.75, method="lucene")
    reference.index(stems[:40], show_progress=False)
    scores = lexical.count_words(queries) @ lexical.compute_bm25_weights(lexical.count_words(texts)).T
    np.testing.assert_allclose(scores.toarray(), [reference.get_scores(query) for query in stems[40:]], rtol=1e-5)


def test_added_document_matches_identical_indexed_document():
    counts = lexical.count_keywords(["rotate the logs", "the replica lags", "logs fill the disk"])
    rows = lexical.compute_bm25_weights(counts)
    added_row = lexical.compute_bm25_weights(
        lexical.count_keywords(["Rotating LOG"]), rows, lexical.compute_mean_length(counts)
    )
    assert abs(added_row - rows[:1]).max() < 1e-6


def test_words_match_across_scripts_and_identifiers():
    texts = ["磁盘已满时先清理日志", "max_open_files", "Überlauf der Platte", "!!!", ""]
    scores = lexical.count_words(["清理日志", "open file", "ÜBERLAUF"]) @ lexical.count_words(texts).T
    assert scores.toarray().tolist() == [[7, 0, 0, 0, 0], [0, 2, 0, 0, 0], [0, 0, 1, 0, 0]]


def test_bigrams_depend_on_order():
    scores = lexical.count_bigrams(["disk full"]) @ lexical.count_bigrams(["a disk full", "full disk"]).T
    assert scores.toarray().tolist() == [[1, 0]]


def test_rsj_weights_reward_terms_recurring_in_entry():
    texts, queries = ["disk", "lag", "cache", "queue"], ["please disk", "disk", "please lag"]
    labels, word_counts = np.array([0, 0, 1]), lexical.count_words(texts + queries)
    counts = make_membership_matrix(np.r_[:4, labels], 4) @ word_counts
    scores = (
        lexical.count_words(["disk", "please"]) @ lexical.compute_rsj_weights(counts, word_counts[4:], labels).T
    ).toarray()
    assert scores[0] == pytest.approx([math.log(3 / 1 * 3.5 / 1.5), 0, 0, 0])
    assert not scores[1].any()  # "please" is in two queries, but in no other text of their entries.
