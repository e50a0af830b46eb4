"""Fitting the SID head by softmax regression on hidden states: a convex problem that needs one forward pass.

As a warm start, it matches most of an epoch of gradient descent and leaves the layers unchanged.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmem.config import TrainConfig
from jaxmem.distributed.hosts import gather_array, run_on_primary
from jaxmem.distributed.sharding import get_axis_size, shard_host_array
from jaxmem.models.decoder import Decoder, compute_sid_logits
from jaxmem.ops.attention import MASK_VALUE
from jaxmem.ops.layers import apply_linear
from jaxmem.ops.linear_classifier import fit_softmax_regression
from jaxmem.sid.trie import get_token_levels_and_codes
from jaxmem.train.logprobs import compute_target_states
from jaxmem.train.packing import WeightedSample, collate_batch, pack_samples
from jaxmem.train.sft import get_row_length
from jaxmem.utils.progress import track_progress

# Penalties on the squared norm of the whitened weights. Levels are easier to separate than the codes within one.
CODE_L2_PENALTY = 5.0
LEVEL_L2_PENALTY = 0.05

_compute_target_states_jit = jax.jit(compute_target_states)


class TargetStates(NamedTuple):
    states: Float[np.ndarray, "target hidden"]
    tokens: Int[np.ndarray, " target"]  # Relative to the first SID token, so negative for text.
    allowed_mask: Bool[np.ndarray, "target sid"]


def fit_sid_head(model: Decoder, samples: Sequence[WeightedSample], config: TrainConfig) -> Decoder:
    """Return `model` with its SID head fitted to `samples`, whose SID targets must all be constrained."""
    states, tokens, allowed_mask = collect_target_states(model, samples, config, "fit head")
    token_levels = get_sid_token_levels(model)
    head = np.zeros(model.sid_head.shape, np.float32)
    for level in np.unique(token_levels):
        level_rows = token_levels == level
        level_examples = np.isin(tokens, np.flatnonzero(level_rows))
        offsets = np.where(allowed_mask[level_examples], 0, MASK_VALUE)
        weights = fit_softmax_regression(states[level_examples], tokens[level_examples], offsets, CODE_L2_PENALTY)
        head[level_rows] = np.asarray(weights)[level_rows]
    return replace_sid_head(model, head)


def fit_level_shifts(model: Decoder, samples: Sequence[WeightedSample], config: TrainConfig) -> Decoder:
    """Fit the choice between text and each SID level, which constrained training leaves untrained.

    One vector is added to all head rows of a level, so no constrained score changes. Without it, unconstrained
    generation would emit SID tokens within text, and text where a SID belongs.
    """
    states, tokens, _ = collect_target_states(model, samples, config, "shift levels")
    token_levels = get_sid_token_levels(model)
    token_types = np.where(tokens < 0, 0, 1 + token_levels[np.maximum(tokens, 0)])
    offsets = gather_array(_compute_token_type_logits(model, states))
    shifts = np.asarray(fit_softmax_regression(states, token_types, offsets, LEVEL_L2_PENALTY))
    return replace_sid_head(model, gather_array(model.sid_head) + shifts[1 + token_levels] - shifts[0])


def get_sid_token_levels(model: Decoder) -> Int[np.ndarray, " sid"]:
    assert model.config.sid_space is not None and not model.config.tie_sid_embeddings
    return get_token_levels_and_codes(model.config.sid_space.levels)[0]


def replace_sid_head(model: Decoder, head: np.ndarray) -> Decoder:
    # Every host fits its own head, and rounding may differ between them, so all use that of host 0.
    sharded_head = shard_host_array(run_on_primary(lambda: head), model.mesh, None, "embed")
    return replace(model, params=model.params | {"sid_head": sharded_head})


def collect_target_states(
    model: Decoder, samples: Sequence[WeightedSample], config: TrainConfig, progress_label: str
) -> TargetStates:
    """Run `model` on `samples` and gather the hidden state of every target to the host."""
    row_length = get_row_length(samples, config)
    batch_size = config.microbatch_rows * get_axis_size(model.mesh, "batch")
    rows = pack_samples(samples, row_length)
    results = []
    with track_progress(progress_label, len(rows)) as update_progress:
        for start in range(0, len(rows), batch_size):
            batch = collate_batch(rows[start : start + batch_size], batch_size, row_length, model.config.sid_vocab_size)
            states = gather_array(_compute_target_states_jit(model, shard_host_array(batch, model.mesh, "batch")))
            is_target = batch.targets.weight > 0
            tokens = batch.targets.token[is_target] - model.config.first_sid_token_id
            results.append((states[is_target], tokens, batch.targets.allowed_mask[is_target]))
            update_progress(min(start + batch_size, len(rows)))
    return TargetStates(*map(np.concatenate, zip(*results, strict=True)))


@jax.jit
def _compute_token_type_logits(model: Decoder, states: Float[Array, "example hidden"]) -> Float[Array, "example type"]:
    """Return the logsumexp over the text tokens (type 0) and over each level's SID tokens (type 1 + level)."""
    token_levels = get_sid_token_levels(model)
    level_masks = token_levels == np.unique(token_levels)[:, None]

    def compute_example_logits(state: Array) -> Array:
        text_logits = apply_linear(state, model.text_head, "float32")[: model.config.text_vocab_size]
        level_logits = jax.nn.logsumexp(jnp.where(level_masks, compute_sid_logits(model, state), MASK_VALUE), axis=1)
        return jnp.append(jax.nn.logsumexp(text_logits), level_logits)

    return jax.lax.map(compute_example_logits, states, batch_size=256)
