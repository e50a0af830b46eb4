import numpy as np
import pytest

from jaxmem.evaluate.metrics import compute_abstention_metrics, compute_hit_rates
from jaxmem.retrieval import baselines
from jaxmem.retrieval.index import TrainingQueries
from jaxmem.retrieval.reranking import fit_rerank_weight


def test_merged_entry_takes_one_rank_per_source():
    ranking = [["a", "b", "c"], [], ["d"], ["e"]]
    assert compute_hit_rates([ranking] * 5, ["a", "b", "d", "e", "z"]) == {"hit@1": 0.2, "hit@5": 0.6, "hit@50": 0.8}


def test_abstention_metrics():
    metrics = compute_abstention_metrics(
        np.array([0.95, 0.95, 0.35, 0.35]), np.array([1, 0, 0, 0], bool), np.full(4, 0.05), 0.2
    )
    expected_error = 0.8 * (0.5 * 0.45 + 0.5 * 0.35) + 0.2 * 0.05
    assert list(metrics.values()) == pytest.approx([0.5, 0.5, 1, expected_error])


def test_trained_baselines_use_training_queries():
    texts, unit_vectors = ["rotate logs", "promote replica"], np.eye(4, dtype=np.float32)
    training_queries = TrainingQueries(["primary down", "disk full"], unit_vectors[2:], np.array([1, 0]))
    assert baselines.build_bm25_search(texts, 1)(training_queries.texts).tolist() == [[0], [0]]
    assert baselines.build_bm25_search(texts, 1, training_queries)(training_queries.texts).tolist() == [[1], [0]]
    assert baselines.build_dense_head_search(unit_vectors[:2], training_queries, 1)(unit_vectors).tolist() == [
        [0],
        [1],
        [1],
        [0],
    ]


def test_tfidf_prefers_rare_words():
    texts = ["the the the cat", "the dog", "the R language", "!!!", "磁盘已满时先清理日志"]
    top_rows = baselines.build_tfidf_search(texts, 50)(["the dog", "r", "CAT", "清理日志"])[:, 0]
    assert top_rows.tolist() == [1, 2, 0, 4]


@pytest.mark.parametrize("true_weight", [0, 0.5, 3])
def test_rerank_weight_fit_is_scale_invariant(true_weight):
    rng = np.random.default_rng(0)
    scores, rerank_logits = rng.normal(0, 3, (2, 1500, 8))
    labels = (0.4 * (scores + true_weight * rerank_logits) + rng.gumbel(size=scores.shape)).argmax(1)
    fitted_weight = fit_rerank_weight(list(zip(scores, rerank_logits, labels, strict=True)))
    assert fitted_weight == pytest.approx(true_weight, rel=0.2, abs=0.04)
