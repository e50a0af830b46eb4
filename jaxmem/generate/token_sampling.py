"""Temperature, top-k and top-p sampling of one token, without a sort or per-token random numbers."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmem.config import Sampling

VOCAB_BLOCK_SIZE = 128  # The number of logits must be a multiple of this.


def sample_token(
    logits: Float[Array, " vocab"], key: PRNGKeyArray, sampling: Sampling
) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """Return a token and its log-probability as the trainer computes it: after temperature, before top-k and top-p."""
    logits = logits / (sampling.temperature or 1)
    max_logit = logits.max()
    exp_logits = jnp.exp(logits - max_logit)
    token = _sample_top_k_top_p(exp_logits, key, sampling) if sampling.temperature else _select_greedy_token(logits)
    return token, logits[token] - max_logit - jnp.log(exp_logits.sum())


def _select_greedy_token(logits: Array) -> Array:
    # `max` is vectorized on every platform; `argmax` is not.
    blocks = logits.reshape(-1, VOCAB_BLOCK_SIZE)
    block_index = blocks.max(1).argmax()
    return block_index * VOCAB_BLOCK_SIZE + blocks[block_index].argmax()


def _sample_top_k_top_p(weights: Array, key: PRNGKeyArray, sampling: Sampling) -> Array:
    if 0 < sampling.top_k < len(weights):
        weights = jnp.where(weights >= jax.lax.top_k(weights, sampling.top_k)[0][-1], weights, 0)
    token = _sample_categorical(weights, key)
    if sampling.top_p == 1:
        return token

    # Rejection sampling. A token is outside the nucleus if the more probable tokens already fill it. Then so is every
    # token that is not more probable, and resampling from the rest is exact. It rarely takes more than two iterations.
    def keep_more_probable(token: Array) -> Array:
        return jnp.where(weights > weights[token], weights, 0)

    def is_outside_nucleus(carry: tuple[Array, Array]) -> Array:
        return keep_more_probable(carry[0]).sum() >= nucleus_mass

    def resample_token(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        token, key_index = carry
        return _sample_categorical(keep_more_probable(token), jax.random.fold_in(key, key_index)), key_index + 1

    nucleus_mass = sampling.top_p * weights.sum()
    return jax.lax.while_loop(is_outside_nucleus, resample_token, (token, jnp.int32(2)))[0]


def _sample_categorical(weights: Array, key: PRNGKeyArray) -> Array:
    """Sample a block, then a token in it. Gumbel noise for every token would cost as much as computing the logits."""
    blocks = weights.reshape(-1, VOCAB_BLOCK_SIZE)
    block_index = jax.random.categorical(jax.random.fold_in(key, 0), jnp.log(blocks.sum(1)))
    block_start = block_index * VOCAB_BLOCK_SIZE
    return block_start + jax.random.categorical(jax.random.fold_in(key, 1), jnp.log(blocks[block_index]))
