"""Measures the model's SID retrieval accuracy after each training stage."""

from collections.abc import Sequence
from typing import TypedDict

from jaxmem.agents.prompts import ALIGNMENT_INSTRUCTIONS, encode_text_prompts
from jaxmem.generate.beam_search import generate_ranked_sids
from jaxmem.genmem.retriever import GenMemRetriever
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.memory.bank import Bank
from jaxmem.memory.overlay import Overlay
from jaxmem.sid.trie import Trie
from jaxmem.tokenization.queries import truncate_queries
from jaxmem.utils.selection import subsample_rows
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.genmem.roles import RoleLoader, create_prompt_format
from jaxmem.workflows.genmem.search_baselines import compute_sid_hit_rates, get_target_sids
from jaxmem.workflows.shared.weights import load_weights


class SidRetrievalResults(TypedDict, total=False):
    """Each stage maps a prompt to hit rates: "search" is the alignment prompt, "retriever" the lookup call."""

    queries: int
    held_out: bool
    align: dict[str, dict[str, float]]
    midtrain: dict[str, dict[str, float]]
    retriever_rl: dict[str, dict[str, float]]


def evaluate_sid_retrieval(
    context: GenMemContext, roles: RoleLoader, held_out: Sequence[TaskInstance]
) -> SidRetrievalResults:
    """Return hit rates on the bank as built, before evolution.

    A held-out task has a target SID only if its family was in training. If none has, training tasks are used.
    """
    recipe, is_held_out = context.recipe, bool(get_target_sids(context, held_out))
    instances = held_out if is_held_out else context.train_instances
    instances = subsample_rows(list(instances), recipe.evaluate.max_dev_queries, recipe.seed)
    if not (target_sids := get_target_sids(context, instances)):
        return {}
    queries, beam_width = [instance.query for instance in instances], recipe.evaluate.beams
    truncated_queries = truncate_queries(context.model_tokenizer, queries, recipe.model.max_query_tokens)
    prompts = encode_text_prompts(context.model_tokenizer, ALIGNMENT_INSTRUCTIONS["query_to_sid"], truncated_queries)
    results: SidRetrievalResults = {"queries": len(target_sids), "held_out": is_held_out}
    with Bank.open(context.run_directory.built_bank_path) as bank:
        trie = Trie.from_flat_indices(bank.space.levels, bank.addresses())
        banks = [Overlay.of(bank)] * len(instances)
        for stage in ("align", "midtrain", "retriever_rl"):
            if stage not in recipe.stages:
                continue
            model = load_weights(context, stage) if stage == "align" else roles.load_frozen_model("retriever", [stage])
            rankings = [[sid for sid, _ in beam] for beam in generate_ranked_sids(model, trie, prompts, beam_width)]
            results[stage] = {"search": compute_sid_hit_rates(rankings, target_sids)}
            if stage != "align":
                prompt_format = create_prompt_format(recipe, context.model_tokenizer, "retriever")
                retriever = GenMemRetriever(model, prompt_format, recipe.retriever)
                rankings = retriever.generate_sids(queries, banks, beam_width)
                results[stage]["retriever"] = compute_sid_hit_rates(rankings, target_sids)
    return results
