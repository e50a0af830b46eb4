"""The evaluate stage of a retrieval run. Fusion and reranking weights are fitted on dev, never on test."""

from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np
from jaxtyping import Bool

from jaxmem.distributed.preemption import raise_if_preempted
from jaxmem.evaluate.metrics import compute_abstention_metrics, compute_hit_rates
from jaxmem.ops.vector_tables import INVALID_INDEX, find_indices
from jaxmem.retrieval.bank_snapshot import BankSnapshot
from jaxmem.retrieval.fusion import Candidates, ScoreFusion, concatenate_candidates
from jaxmem.retrieval.memory import Memory
from jaxmem.runs.bank_state import BankIdentity, get_bank_identity
from jaxmem.text.datasets import Query
from jaxmem.tokenization.queries import MAX_QUERY_CHARACTERS, normalize_query
from jaxmem.utils.progress import track_progress
from jaxmem.workflows.retrieval.baselines import RetrievalBaselines
from jaxmem.workflows.retrieval.context import RetrievalContext
from jaxmem.workflows.shared.alignment import select_distinct_items


class HitRateResults(TypedDict):
    queries: int
    methods: dict[str, dict[str, float]]  # Hit rates by method and metric name.


class SplitResults(HitRateResults):
    cut: dict[str, int]  # The number of truncated queries and reranker inputs.
    abstention: dict[str, float]
    added: NotRequired[HitRateResults]  # On the queries for entries that were added after the build.
    built: NotRequired[HitRateResults]  # On the other queries, if there are both kinds.


class EvaluateResults(BankIdentity, total=False):
    dev: SplitResults
    test: SplitResults
    fusion: Mapping[str, Mapping[str, float]]


def run_evaluate_stage(context: RetrievalContext) -> EvaluateResults:
    """Evaluate the export through `Memory`, so that the metrics are those of the search that users run."""
    recipe, corpus, run_directory = context.recipe, context.bank_corpus, context.run_directory
    dev_indices = select_distinct_items(range(len(corpus.dev)), recipe.evaluate.max_dev_queries, recipe.seed)
    dev_queries = [corpus.dev[index] for index in sorted(dev_indices)]
    run_directory.fetch_export(run_directory.hf_directory)
    with Memory(run_directory, mesh=context.device_mesh) as memory:
        results: EvaluateResults = {**get_bank_identity(memory.bank)}
        memory.fusion = ScoreFusion()
        if (dev_queries or corpus.test) and len(memory.bank):
            if memory.reranking_model:  # The baseline reranks many of the same pairs.
                memory.reranking_model = memory.reranking_model.copy_with_cache()
            snapshot = BankSnapshot.from_bank(memory.bank)
            baselines = RetrievalBaselines(context, snapshot, memory.reranking_model)
            if dev_queries:
                results["dev"] = _evaluate_split(context, memory, snapshot, baselines, dev_queries, "dev")
            if corpus.test:
                results["test"] = _evaluate_split(context, memory, snapshot, baselines, corpus.test, "test")
        with run_directory.replace_file(run_directory.fusion_path) as temporary_path:
            memory.fusion.save_to_file(temporary_path)
        if "dev" in results:
            results["fusion"] = memory.fusion.weights
        return results


def _evaluate_split(
    context: RetrievalContext,
    memory: Memory,
    snapshot: BankSnapshot,
    baselines: RetrievalBaselines,
    queries: Sequence[Query],
    split: str,
) -> SplitResults:
    raw_texts, target_ids = [query.query for query in queries], [query.experience_id for query in queries]
    texts = [normalize_query(text[:MAX_QUERY_CHARACTERS]) for text in raw_texts]
    unanswerable_fraction = context.recipe.search.unanswerable
    score_cache = memory.reranking_model.score_cache if memory.reranking_model else None
    cached_pair_count = len(score_cache or ())
    beams, candidates = _search_queries(memory, texts, context.recipe.evaluate.beams, f"search {split}")
    truncated_counts = {"queries": memory.count_truncated(raw_texts)}
    if memory.reranking_model:
        new_pairs = list(score_cache or ())[cached_pair_count:]
        truncated_counts["reranked_pairs"] = memory.reranking_model.count_truncated(new_pairs)

    rows = find_indices(snapshot.flat_indices, candidates.flat_indices)
    target_rows = np.array([snapshot.row_by_id.get(target, INVALID_INDEX) for target in target_ids])
    is_correct = (rows != INVALID_INDEX) & (rows == target_rows[:, None])
    if split == "dev":
        memory.fusion = memory.fusion.fit_weights(candidates, is_correct, unanswerable_fraction)
    order = np.argsort(-memory.fusion(candidates), axis=1, kind="stable")
    generated_rows = [find_indices(snapshot.flat_indices, np.fromiter(beam, np.int64)) for beam in beams]
    rankings = baselines.rank_entries(texts, target_ids if split == "dev" else ())
    rankings["generated"] = list(map(snapshot.build_ranking, generated_rows))
    rankings["default"] = list(map(snapshot.build_ranking, np.take_along_axis(rows, order, 1)))

    def compute_subset_results(indices: Sequence[int]) -> HitRateResults:
        expected_ids = [target_ids[index] for index in indices]
        methods = {name: compute_hit_rates((rankings[name][i] for i in indices), expected_ids) for name in rankings}
        return {"queries": len(indices), "methods": methods}

    results: SplitResults = {
        **compute_subset_results(range(len(queries))),
        "cut": truncated_counts,
        "abstention": _evaluate_abstention(memory.fusion, candidates, is_correct, unanswerable_fraction),
    }
    added_ids = {experience.id for experience in context.bank_corpus.added}
    if added_indices := [index for index, target in enumerate(target_ids) if target in added_ids]:
        results["added"] = compute_subset_results(added_indices)
        if built_indices := [index for index, target in enumerate(target_ids) if target not in added_ids]:
            results["built"] = compute_subset_results(built_indices)
    return results


def _search_queries(
    memory: Memory, texts: list[str], beam_width: int, progress_label: str
) -> tuple[list[dict[int, float]], Candidates]:
    """Return the generated mode's beams, as scores by flat index, and the default mode's candidates."""
    beams, candidate_batches = list[dict[int, float]](), []
    with track_progress(progress_label, len(texts)) as update_progress:
        for windows in memory.batch_windows(texts):
            raise_if_preempted()
            batch_beams = memory.generate_sids(windows, beam_width)
            candidate_batches.append(memory.gather_candidates(windows, batch_beams, beam_width))
            if any(len(query_windows) > 1 for query_windows in windows):  # Generated mode reads only the first window.
                batch_beams = memory.generate_sids([query_windows[:1] for query_windows in windows], beam_width)
            beams += batch_beams
            update_progress(len(beams))
    return beams, concatenate_candidates(candidate_batches)


def _evaluate_abstention(
    fusion: ScoreFusion,
    candidates: Candidates,
    is_correct: Bool[np.ndarray, "query candidate"],
    unanswerable_fraction: float,
) -> dict[str, float]:
    """Score each query twice: with all its candidates, and with the correct entry removed."""
    logprobs, unanswerable_logprobs = fusion(candidates), fusion(candidates.mask_candidates(is_correct))
    is_top_correct = is_correct[np.arange(len(is_correct)), logprobs.argmax(1)]
    top_probs, unanswerable_top_probs = np.exp(logprobs.max(1)), np.exp(unanswerable_logprobs.max(1))
    return compute_abstention_metrics(top_probs, is_top_correct, unanswerable_top_probs, unanswerable_fraction)
