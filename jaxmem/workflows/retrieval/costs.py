"""The compute estimate of a retrieval run."""

import math
from statistics import fmean

import jax

from jaxmem.capacity.roofline import count_layer_flops
from jaxmem.hf.load import load_reranker
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.models.text_encoders import Embedder, Reranker
from jaxmem.retrieval import fine_tuning
from jaxmem.runs.workflow import StageCost
from jaxmem.utils.selection import subsample_rows
from jaxmem.workflows.retrieval.context import RetrievalContext
from jaxmem.workflows.shared.costs import TURN_OVERHEAD_TOKENS, count_training_passes, estimate_grpo_cost

LENGTH_SAMPLE_SIZE = 500


def estimate_retrieval_costs(context: RetrievalContext, config: DecoderConfig) -> dict[str, StageCost]:
    recipe, corpus, align, embedder = context.recipe, context.bank_corpus, context.recipe.align, context.text_embedder
    texts, queries = [experience.text for experience in corpus.experiences], [query.query for query in corpus.train]
    text_length, query_length = _estimate_length(embedder, texts), _estimate_length(embedder, queries or texts)
    embedder_flops = _count_encoder_flops(embedder)
    costs = {
        "embed": StageCost(len(texts) * text_length, len(texts) * text_length * embedder_flops),
        "index": StageCost(len(queries) * query_length, len(queries) * query_length * embedder_flops),
        "export": StageCost(0, 0),
    }
    if "align" not in recipe.stages:
        return costs

    sid_length, max_examples = len(context.level_sizes), align.max_examples or math.inf
    decoder_flops, training_passes = count_layer_flops(config), count_training_passes(recipe, config)
    query_example_length = min(query_length, recipe.model.max_query_tokens) + TURN_OVERHEAD_TOKENS + sid_length
    text_example_length = min(text_length, recipe.model.max_text_tokens) + TURN_OVERHEAD_TOKENS + sid_length
    query_example_count = min(max(len(queries), align.synthetic * len(texts)), max_examples)
    text_task_count = bool(align.tasks.experience_to_sid) + bool(align.tasks.sid_to_experience)
    text_example_count = min(len(texts), max_examples) * text_task_count
    epoch_tokens = query_example_count * query_example_length + text_example_count * text_example_length
    step_tokens = align.rows * recipe.train.row_length
    steps = min(math.ceil(align.epochs * epoch_tokens / step_tokens), align.max_steps or 2**62)
    head_fit_tokens = epoch_tokens * min(align.fit_head / (query_example_count + text_example_count), 1)
    align_flops = (head_fit_tokens + training_passes * steps * step_tokens) * decoder_flops
    costs["align"] = StageCost(head_fit_tokens + steps * step_tokens, align_flops, steps)
    costs["grpo"] = estimate_grpo_cost(recipe.grpo, query_example_length, sid_length, decoder_flops, training_passes)

    held_out_count = min(len(corpus.dev), recipe.evaluate.max_dev_queries) + len(corpus.test)
    search_tokens = held_out_count * (query_example_length + 3 * TURN_OVERHEAD_TOKENS)
    tuning_steps = recipe.evaluate.tuning_steps if queries and held_out_count else 0
    tuning_tokens = tuning_steps * fine_tuning.ROWS_PER_BATCH * fine_tuning.ROW_LENGTH
    tokens, flops = search_tokens + tuning_tokens, search_tokens * decoder_flops + 3 * tuning_tokens * embedder_flops
    if recipe.search.reranker and "evaluate" in recipe.stages:
        pair_length = min(query_length + text_length, recipe.search.rerank_max_tokens)
        rerank_tokens = held_out_count * recipe.search.rerank_depth * pair_length
        tokens += rerank_tokens
        flops += rerank_tokens * _count_encoder_flops(load_reranker(recipe.search.reranker))
    return costs | {"evaluate": StageCost(tokens, flops)}


def _estimate_length(embedder: Embedder, texts: list[str]) -> float:
    """Return the mean length in the embedder's tokens, which also approximates the length in the decoder's."""
    sample = subsample_rows(texts, LENGTH_SAMPLE_SIZE, 0)
    return fmean(map(len, embedder.tokenizer.encode_inputs(sample, embedder.max_tokens)))


def _count_encoder_flops(encoder: Embedder | Reranker) -> float:
    """Return the forward FLOPs per token. An encoder need not have a `DecoderConfig`, so this counts its params."""
    return 2 * sum(param.size for param in jax.tree.leaves(encoder.model.params["layers"]))
