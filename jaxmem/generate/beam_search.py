"""Trie-constrained beam search over SID tokens. All beams of a prompt share one copy of its KV cache.

The score of a SID is the sum of its tokens' log-probabilities, each renormalized over the tokens that the trie
allows at that level. With `whole_vocabulary` they are not renormalized, as in GenMem's PyTorch release.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxmem.distributed.hosts import gather_array
from jaxmem.distributed.sharding import get_axis_size, shard_host_array
from jaxmem.models.decoder import Decoder, KVCache, compute_sid_logits, extend_cache, prefill_cache
from jaxmem.ops.attention import AttentionLayout, make_causal_layout
from jaxmem.ops.batching import batch_by_length, get_batch_token_budget, get_warmup_lengths, pad_sequences
from jaxmem.ops.layers import apply_linear
from jaxmem.sid.space import Sid
from jaxmem.sid.trie import MULTIPLE_LEAVES, Trie, get_token_levels_and_codes

PROMPT_SEGMENT_ID = 1  # Beams take the segment ids that follow.
FULL_VOCAB_TOKEN_COST = 8  # Tokens of the batch budget charged for one beam's full-vocabulary logits.


class BeamSearchOutput(struct.PyTreeNode):
    codes: Int[Array, "batch beam level"]
    logprobs: Float[Array, "batch beam level"]  # Contains -inf for beams beyond the number of SIDs in the trie.

    @property
    def total_logprobs(self) -> Float[Array, "batch beam"]:
        return self.logprobs.sum(-1)


class _SearchState(struct.PyTreeNode):
    beams: BeamSearchOutput
    trie_node: Int[Array, "batch beam"]
    logits: Float[Array, "batch beam sid"]
    cache: KVCache


def generate_ranked_sids(
    model: Decoder, trie: Trie, prompts: Sequence[list[int]], num_beams: int, *, whole_vocabulary: bool = False
) -> list[list[tuple[Sid, float]]]:
    """Return up to `num_beams` (SID, score) pairs per prompt, best first. `trie` may be in host memory."""
    trie, num_devices = shard_host_array(trie, model.mesh), get_axis_size(model.mesh, "batch")
    beam_cost = _get_beam_token_cost(num_beams, whole_vocabulary)
    batches = batch_by_length(list(map(len, prompts)), get_batch_token_budget(), num_devices, beam_cost)
    rankings: list[list[tuple[Sid, float]]] = [[] for _ in prompts]
    for indices, batch_size, seq_len in batches:
        padded = pad_sequences([prompts[index] for index in indices], batch_size, seq_len)
        tokens, lengths = shard_host_array(padded, model.mesh, "batch")
        beams = jax.tree.map(gather_array, run_beam_search(model, trie, tokens, lengths, num_beams, whole_vocabulary))
        for index, codes, scores in zip(indices, beams.codes.tolist(), beams.total_logprobs.tolist(), strict=False):
            scored_sids = zip(map(tuple, codes), scores, strict=True)
            rankings[index] = [(sid, score) for sid, score in scored_sids if score > -jnp.inf]
    return rankings


def warmup_beam_search(
    model: Decoder, trie: Trie, max_prompt_length: int, num_beams: int, *, whole_vocabulary: bool = False
) -> None:
    """Compile the search for every batch shape that prompts of up to `max_prompt_length` tokens can produce."""
    num_devices, beam_cost = get_axis_size(model.mesh, "batch"), _get_beam_token_cost(num_beams, whole_vocabulary)
    lengths = get_warmup_lengths(max_prompt_length, get_batch_token_budget(), num_devices, beam_cost)
    prompts = [[0] * length for length in lengths]
    generate_ranked_sids(model, trie, prompts, num_beams, whole_vocabulary=whole_vocabulary)


def _get_beam_token_cost(num_beams: int, whole_vocabulary: bool) -> int:
    return num_beams * FULL_VOCAB_TOKEN_COST if whole_vocabulary else num_beams


@partial(jax.jit, static_argnames=("num_beams", "whole_vocabulary"))
def run_beam_search(
    model: Decoder,
    trie: Trie,
    prompts: Int[Array, "batch seq_len"],
    lengths: Int[Array, " batch"],
    num_beams: int,
    whole_vocabulary: bool = False,
) -> BeamSearchOutput:
    """Find the highest-scoring SIDs in `trie` for each right-padded prompt, best first.

    A trie over only the first levels of the model's SID space yields the best SID prefixes of that depth.
    """
    batch_size, seq_len = prompts.shape
    depth = len(trie.levels)
    token_codes = jnp.asarray(get_token_levels_and_codes(trie.levels)[1])
    # A beam whose trie node has one leaf needs no forward pass: its remaining tokens are forced. The other beams are
    # sorted to the front, and the model runs on the smallest of these beam counts that covers them. With
    # `whole_vocabulary`, forced tokens also affect the score, so every beam needs the forward pass.
    forward_beam_counts = sorted({0, num_beams // 4, num_beams}) if depth > 1 else [0]

    def compute_next_logits(hidden: Array) -> Array:
        logits = _compute_full_vocab_logprobs(model, hidden) if whole_vocabulary else compute_sid_logits(model, hidden)
        return logits[..., : len(token_codes)]

    def forward_beams(beam_count: int, level: Array, token: Array, cache: KVCache) -> tuple[Array, KVCache]:
        logits = jnp.zeros((batch_size, num_beams, len(token_codes)))
        if not beam_count:
            return logits, cache
        cache = cache.replace(length=seq_len + level * num_beams)
        layout = _make_beam_layout(lengths, level, beam_count)
        hidden, cache = extend_cache(model, cache, model.config.first_sid_token_id + token[:, :beam_count], layout)
        return logits.at[:, :beam_count].set(compute_next_logits(hidden)), cache

    def expand_beams(level: Array, state: _SearchState) -> _SearchState:
        leaf_counts = trie.get_child_leaf_counts(level, state.trie_node)
        if whole_vocabulary:
            logprobs = jnp.where(leaf_counts > 0, state.logits, -jnp.inf)
        else:
            logprobs = jax.nn.log_softmax(state.logits, where=leaf_counts > 0)
        parent, token = _select_top_candidates(level, state.beams.total_logprobs, logprobs)
        if whole_vocabulary:
            needs_forward = level < depth - 1
        else:
            needs_forward = _gather_candidates(leaf_counts, parent, token) == MULTIPLE_LEAVES
        needs_forward = (token >= 0) & needs_forward
        parent, token = _gather_rows((parent, token), jnp.argsort(~needs_forward, axis=1))

        is_valid, token = token >= 0, jnp.maximum(token, 0)
        beams, node = _gather_rows((state.beams, state.trie_node), parent)
        codes = beams.codes.at[..., level].set(token_codes[token])
        token_logprobs = jnp.where(is_valid, _gather_candidates(logprobs, parent, token), -jnp.inf)
        beams = BeamSearchOutput(codes, beams.logprobs.at[..., level].set(token_logprobs))
        node = jnp.where(is_valid, node * jnp.array(trie.levels)[level] + token_codes[token], 0)
        branch_index = (needs_forward.sum(1).max() > jnp.array(forward_beam_counts)).sum()
        branches = [partial(forward_beams, beam_count) for beam_count in forward_beam_counts]
        cache = _reorder_cache(state.cache, parent, seq_len)
        return _SearchState(beams, node, *jax.lax.switch(branch_index, branches, level, token, cache))

    # After the prompt, the cache has one position per beam for every level except the last.
    layouts = [make_causal_layout(lengths, seq_len)]
    layouts += [_make_beam_layout(lengths, level, num_beams) for level in range(depth - 1)]
    hidden, cache = prefill_cache(model, prompts, layouts[0], seq_len + (depth - 1) * num_beams)
    cache = cache.replace(layout=jax.tree.map(lambda *parts: jnp.hstack(parts), *layouts))
    logits = jnp.repeat(compute_next_logits(_gather_rows(hidden, lengths[:, None] - 1)), num_beams, axis=1)
    shape = (batch_size, num_beams, depth)
    empty_beams = BeamSearchOutput(jnp.zeros(shape, jnp.int32), jnp.zeros(shape))
    initial_state = _SearchState(empty_beams, jnp.zeros((batch_size, num_beams), jnp.int32), logits, cache)
    return jax.lax.fori_loop(0, depth, expand_beams, initial_state).beams


def _compute_full_vocab_logprobs(model: Decoder, hidden: Float[Array, "*batch hidden"]) -> Float[Array, "*batch sid"]:
    """Normalize the SID logits over all rows of the Hugging Face head, padding included, as transformers does."""
    config, token_ids = model.config, jnp.arange(len(model.text_head))
    is_sid = (token_ids >= config.first_sid_token_id) & (token_ids < config.first_sid_token_id + config.sid_vocab_size)
    text_logits = apply_linear(hidden, model.text_head, model.dtype)
    is_text = (token_ids < config.vocab_size) & ~is_sid
    text_logsumexp = jax.nn.logsumexp(text_logits, axis=-1, keepdims=True, where=is_text)
    return jax.nn.log_softmax(jnp.concatenate([compute_sid_logits(model, hidden), text_logsumexp], axis=-1))[..., :-1]


def _select_top_candidates(level: Array, scores: Array, logprobs: Array) -> tuple[Array, Array]:
    """Return the parent beam and the token of each new beam. The token is -1 if no candidate remains."""
    batch_size, num_beams, num_tokens = logprobs.shape
    # At level 0 all beams are identical, so only the first is expanded.
    scores = jnp.where((level == 0) & (jnp.arange(num_beams) > 0), -jnp.inf, scores)
    top_scores, flat_indices = jax.lax.top_k((scores[..., None] + logprobs).reshape(batch_size, -1), num_beams)
    parent, token = jnp.divmod(flat_indices, num_tokens)
    return parent, jnp.where(top_scores > -jnp.inf, token, -1)


def _make_beam_layout(lengths: Int[Array, " batch"], level: Array | int, beam_count: int) -> AttentionLayout:
    position_ids, segment_ids = lengths[:, None] + level, PROMPT_SEGMENT_ID + 1 + jnp.arange(beam_count)
    return AttentionLayout(*jnp.broadcast_arrays(position_ids, segment_ids, PROMPT_SEGMENT_ID))


def _reorder_cache(cache: KVCache, parent: Int[Array, "batch beam"], seq_len: int) -> KVCache:
    """Copy each parent beam's keys and values to its children. The prompt's `seq_len` positions are not moved."""
    num_beams = parent.shape[1]
    num_levels = (cache.keys.shape[3] - seq_len) // num_beams
    positions = seq_len + num_beams * jnp.arange(num_levels)[:, None] + parent[:, None]
    positions = positions.reshape(len(parent), num_levels * num_beams)

    def copy_from_parents(x: Array) -> Array:
        return x.at[:, :, :, seq_len:].set(jnp.take_along_axis(x, positions[None, :, None, :, None], axis=3))

    return cache.replace(keys=copy_from_parents(cache.keys), values=copy_from_parents(cache.values))


def _gather_rows(tree: Any, indices: Int[Array, "batch index"]) -> Any:
    """Index axis 1 of every leaf, with separate `indices` for each batch element."""
    return jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], indices], tree)


def _gather_candidates(x: Float[Array, "batch beam sid"], parent: Array, token: Array) -> Float[Array, "batch beam"]:
    return x[jnp.arange(len(x))[:, None], parent, token]
