"""The retrieval baselines, built from the run's current bank and its training queries."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from jaxmem.evaluate.metrics import HIT_RATE_CUTOFFS
from jaxmem.models.text_encoders import Embedder, Reranker
from jaxmem.ops.vector_tables import INVALID_INDEX
from jaxmem.retrieval import baselines
from jaxmem.retrieval.bank_snapshot import BankSnapshot, Ranking
from jaxmem.retrieval.baselines import Embeddings, RankedIndices, TextSearchFn
from jaxmem.retrieval.fine_tuning import LOGIT_SCALE, NUM_HARD_NEGATIVES, fine_tune_embedder
from jaxmem.retrieval.index import TrainingQueries
from jaxmem.retrieval.reranking import DEFAULT_RERANK_WEIGHT, compute_rerank_logits, fit_rerank_weight
from jaxmem.workflows.retrieval.context import RetrievalContext
from jaxmem.workflows.retrieval.indexing import embed_documents, embed_training_queries

BASELINE_TOP_K = max(HIT_RATE_CUTOFFS)


class RetrievalBaselines:
    def __init__(self, context: RetrievalContext, snapshot: BankSnapshot, reranker: Reranker | None) -> None:
        self.context, self.snapshot, self.reranker = context, _split_merged_entries(context, snapshot), reranker
        self.document_embeddings = embed_documents(context, self.snapshot.texts)
        self.rerank_weight = DEFAULT_RERANK_WEIGHT

    def rank_entries(self, queries: Sequence[str], target_ids: Sequence[str] = ()) -> dict[str, list[Ranking]]:
        """Return each baseline's ranking for each query. With `target_ids`, first fit the reranker's weight to them."""
        embedder, config = self.context.text_embedder, self.context.recipe.evaluate
        query_embeddings = embedder(queries, embedder.query_prompt)
        ranked_rows = {name: search_fn(queries) for name, search_fn in self._lexical_searches.items()}
        ranked_rows["dense"] = baselines.find_nearest_rows(self.document_embeddings, query_embeddings, BASELINE_TOP_K)
        if self._training_queries.texts:
            ranked_rows["bm25_queries"] = self._query_expanded_bm25(queries)
            ranked_rows["dense_head"] = self._dense_head_search(query_embeddings)
            if config.tuning_steps and (config.tune_again or not self.snapshot.revision):
                ranked_rows |= self._rank_with_tuned_embedder(queries, target_ids)
        return {name: list(map(self.snapshot.build_ranking, rows)) for name, rows in ranked_rows.items()}

    def _rank_with_tuned_embedder(self, queries: Sequence[str], target_ids: Sequence[str]) -> dict[str, RankedIndices]:
        """Run the SkillRouter baseline: a fine-tuned embedder, without and with reranking."""
        embedder, document_embeddings = self._tuned_embedder_and_embeddings
        query_embeddings = embedder(queries, embedder.query_prompt)
        rows = baselines.find_nearest_rows(document_embeddings, query_embeddings, BASELINE_TOP_K)
        if not self.reranker:
            return {"tuned": rows}
        scores = LOGIT_SCALE * np.einsum("qh,qkh->qk", query_embeddings, document_embeddings[rows])
        texts = [[self.snapshot.texts[row] for row in query_rows] for query_rows in rows]
        logits = np.array(compute_rerank_logits(self.reranker, queries, texts, self.context.recipe.search.rerank_depth))
        if target_ids:
            target_rows = np.array([self.snapshot.row_by_id.get(target, INVALID_INDEX) for target in target_ids])
            matches = np.argwhere(rows == target_rows[:, None]).tolist()
            self.rerank_weight = fit_rerank_weight([(scores[query], logits[query], rank) for query, rank in matches])
        order = np.argsort(-(scores + self.rerank_weight * logits), axis=1, kind="stable")
        return {"tuned": rows, "tuned_reranked": np.take_along_axis(rows, order, 1)}

    @cached_property
    def _training_queries(self) -> TrainingQueries:
        return embed_training_queries(self.context, self.snapshot)

    @cached_property
    def _lexical_searches(self) -> dict[str, TextSearchFn]:
        return {
            "tfidf": baselines.build_tfidf_search(self.snapshot.texts, BASELINE_TOP_K),
            "bm25": baselines.build_bm25_search(self.snapshot.texts, BASELINE_TOP_K),
        }

    @cached_property
    def _query_expanded_bm25(self) -> TextSearchFn:
        return baselines.build_bm25_search(self.snapshot.texts, BASELINE_TOP_K, self._training_queries)

    @cached_property
    def _dense_head_search(self) -> Callable[[Embeddings], RankedIndices]:
        return baselines.build_dense_head_search(self.document_embeddings, self._training_queries, BASELINE_TOP_K)

    @cached_property
    def _tuned_embedder_and_embeddings(self) -> tuple[Embedder, Embeddings]:
        recipe, queries, texts = self.context.recipe, self._training_queries, self.snapshot.texts
        nearest_rows = baselines.find_nearest_rows(self.document_embeddings, queries.vectors, NUM_HARD_NEGATIVES + 1)
        steps = recipe.evaluate.tuning_steps
        embedder = fine_tune_embedder(
            self.context.text_embedder, texts, queries.texts, queries.entry_indices, nearest_rows, steps, recipe.seed
        )
        return embedder, embedder(texts, embedder.document_prompt)


def _split_merged_entries(context: RetrievalContext, snapshot: BankSnapshot) -> BankSnapshot:
    """Give each experience that only shares a SID its own document, unless its entry has been rewritten."""
    text_by_id = {experience.id: experience.text for experience in context.bank_corpus.experiences}
    documents: list[tuple[int, str, tuple[str, ...]]] = []
    for row, (text, ids) in enumerate(zip(snapshot.texts, snapshot.entry_ids, strict=True)):
        if snapshot.versions[row] == 1 and any(text_by_id.get(source_id, text) != text for source_id in ids):
            documents += [(row, text_by_id[source_id], (source_id,)) for source_id in ids]
        else:
            documents.append((row, text, ids))
    rows, texts, entry_ids = map(list, zip(*documents, strict=True))
    return BankSnapshot(snapshot.revision, snapshot.flat_indices[rows], snapshot.versions[rows], texts, entry_ids)
