"""Search baselines that replace the retriever's beam search, and SID hit rates to compare them by."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean

import numpy as np

from jaxmem.evaluate.metrics import compute_hit_rates
from jaxmem.genmem.retriever import GenMemRetriever, SearchFn
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.memory.bank import Bank
from jaxmem.memory.overlay import Overlay
from jaxmem.retrieval import baselines
from jaxmem.sid.space import Sid
from jaxmem.workflows.genmem.context import GenMemContext


@dataclass
class SearchBaselines:
    """Creates search functions. "tfidf" and "dense" index only the first query's bank, so all must share it."""

    context: GenMemContext
    top_k: int
    _vectors: dict[str, np.ndarray] = field(default_factory=dict)  # Embeddings by text, reused across checkpoints.

    def create_search_fn(self, name: str, retriever: GenMemRetriever) -> SearchFn:
        if name == "greedy":
            return lambda queries, banks: retriever.generate_sids(queries, banks, 1)

        @cache
        def build_index(bank: Overlay) -> tuple[list[Sid], Callable[[Sequence[str]], np.ndarray]]:
            sids = bank.sids()
            texts = list(map(bank.text, sids))
            if name == "tfidf":
                return sids, baselines.build_tfidf_search(texts, self.top_k)
            return sids, self._build_dense_search(texts)

        def search_by_content(queries: Sequence[str], banks: Sequence[Overlay]) -> list[list[Sid]]:
            if not len(banks[0]):
                return [[] for _ in queries]
            sids, search = build_index(banks[0])
            return [[sids[i] for i in row] for row in search(queries)]

        return search_by_content

    def _build_dense_search(self, texts: Sequence[str]) -> Callable[[Sequence[str]], np.ndarray]:
        embedder, prompt = self.context.text_embedder, self.context.text_embedder.query_prompt
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._vectors]
        self._vectors |= zip(new_texts, embedder(new_texts, embedder.document_prompt), strict=True)
        vectors = np.stack([self._vectors[text] for text in texts])
        return lambda queries: baselines.find_nearest_rows(vectors, embedder(queries, prompt), self.top_k)


def get_target_sids(context: GenMemContext, instances: Sequence[TaskInstance]) -> dict[int, Sid]:
    """Return the target SID, by task index, of each task whose family has an experience from the cold start."""
    with Bank.open(context.run_directory.built_bank_path) as bank:
        source_sids = bank.get_source_sids()
    return {i: source_sids[task.experience_id] for i, task in enumerate(instances) if task.experience_id in source_sids}


def compute_sid_hit_rates(rankings: Sequence[Sequence[Sid]], target_sids: Mapping[int, Sid]) -> dict[str, float]:
    """Return Hit@k over SIDs and, per depth, how often a top-5 SID shares that many levels with the target."""
    string_rankings = ([[str(sid)] for sid in rankings[i]] for i in target_sids)
    hit_rates = compute_hit_rates(string_rankings, list(map(str, target_sids.values())))
    for depth in range(1, len(next(iter(target_sids.values()))) + 1):
        hits = (any(sid[:depth] == target[:depth] for sid in rankings[i][:5]) for i, target in target_sids.items())
        hit_rates[f"depth{depth}@5"] = fmean(hits)
    return hit_rates
