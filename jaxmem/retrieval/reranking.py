"""Cross-encoder reranking of the top results, and the weight of its logits relative to retrieval scores."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxmem.models.text_encoders import Reranker

# With fewer examples than this, the weight is not fitted.
MIN_FIT_EXAMPLES = 20
DEFAULT_RERANK_WEIGHT = 1.0

_WEIGHT_GRID = np.append(0, np.geomspace(0.02, 20, 31))
_LOGIT_SCALE_GRID = np.geomspace(0.01, 4, 27)


def compute_rerank_logits(
    reranker: Reranker, queries: Sequence[str], texts: Sequence[Sequence[str]], depth: int
) -> list[Float[np.ndarray, " hit"]]:
    """Return a logit for each text of each query. Texts beyond `depth` get the query's minimum logit."""
    pairs = [(query, text) for query, hit_texts in zip(queries, texts, strict=True) for text in hit_texts[:depth]]
    ends = np.cumsum([min(len(hit_texts), depth) for hit_texts in texts], dtype=int)
    return [
        np.append(query_logits, [query_logits.min(initial=np.inf)] * (len(hit_texts) - len(query_logits)))
        for hit_texts, query_logits in zip(texts, np.split(reranker(pairs), ends)[:-1], strict=True)
    ]


def fit_rerank_weight(examples: Sequence[tuple[Float[np.ndarray, " hit"], Float[np.ndarray, " hit"], int]]) -> float:
    """Grid-search the maximum-likelihood weight in `softmax(scale * (scores + weight * rerank_logits))`.

    Each example is (scores, rerank_logits, index of the correct hit) for one query.
    """
    if len(examples) < MIN_FIT_EXAMPLES:
        return DEFAULT_RERANK_WEIGHT
    log_likelihood = np.zeros((len(_LOGIT_SCALE_GRID), len(_WEIGHT_GRID)))
    for scores, rerank_logits, label in examples:
        logits = _LOGIT_SCALE_GRID[:, None, None] * (scores + _WEIGHT_GRID[:, None] * rerank_logits)
        log_likelihood += logits[..., label] - np.logaddexp.reduce(logits, axis=-1)
    return float(_WEIGHT_GRID[log_likelihood.max(0).argmax()])
