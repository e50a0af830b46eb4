"""Softmax statistics over a large vocabulary, in chunks, so that [batch, target, vocab] is never materialized."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int

from jaxmem.distributed.sharding import constrain_sharding, get_axis_size, get_named_sharding, round_up
from jaxmem.ops.layers import compute_weight_gradient, einsum_f32, prevent_hoisting

# Targets per device whose logits are materialized at once.
CHUNK_SIZE_BY_PLATFORM = {"cpu": 128}
ACCELERATOR_LOGITS_CHUNK_SIZE = 1024


class SoftmaxStats(NamedTuple):
    """Per-target statistics. The target's log-probability is `target_logit - logsumexp`."""

    logsumexp: Array
    target_logit: Array
    entropy: Array  # Not differentiable.


def compute_softmax_stats(
    hidden: Float[Array, "batch target hidden"],
    head: Float[Array, "vocab hidden"],
    token_ids: Int[Array, "batch target"],
    mask: Bool[Array, "batch target"],
    *,
    vocab_size: int,
    mesh: Mesh,
    dtype: str,
    platform: str,
) -> SoftmaxStats:
    """Compute the statistics of `hidden @ head[:vocab_size].T`. Values are unspecified where `mask` is False.

    Each device sorts its unmasked targets to the front and processes only the chunks that they fill.
    """
    num_devices = get_axis_size(mesh, "batch")
    local_size = mask.size // num_devices
    chunk_size = min(CHUNK_SIZE_BY_PLATFORM.get(platform, ACCELERATOR_LOGITS_CHUNK_SIZE), local_size)
    order = jnp.argsort(~mask.reshape(num_devices, local_size), axis=1)

    def split_chunks(x: Array) -> Array:
        """Rearrange [batch, target, ...] to [chunk, device, chunk_size, ...]."""
        x = jax.vmap(lambda x, order: x[order])(x.reshape(num_devices, local_size, *x.shape[2:]), order)
        x = jnp.pad(x, [(0, 0), (0, round_up(local_size, chunk_size) - local_size)] + [(0, 0)] * (x.ndim - 2))
        x = x.reshape(num_devices, -1, chunk_size, *x.shape[2:]).swapaxes(0, 1)
        return constrain_sharding(x, mesh, None, "batch")

    def merge_chunks(x: Array) -> Array:
        x = jnp.take_along_axis(x.swapaxes(0, 1).reshape(num_devices, -1), jnp.argsort(order, axis=1), axis=1)
        return x.reshape(mask.shape)

    num_chunks = -(-mask.reshape(num_devices, local_size).sum(1).max() // chunk_size)
    # All-gather the head over the FSDP axis once, not once per chunk.
    compute_head = jax.lax.stop_gradient(constrain_sharding(head.astype(dtype), mesh, "vocab"))
    grad_sharding = get_named_sharding(mesh, "vocab", "embed")
    chunks = split_chunks(hidden), split_chunks(token_ids)
    stats = _compute_chunked_stats(vocab_size, grad_sharding, head, compute_head, *chunks, num_chunks)
    return jax.tree.map(merge_chunks, stats)


def _compute_chunk_logits(vocab_size: int, head: Array, hidden: Array, chunk_index: Array) -> Array:
    chunk_index, head = prevent_hoisting(chunk_index, head)
    logits = einsum_f32("dtw,vw->dtv", hidden[chunk_index].astype(head.dtype), head)
    return jnp.where(jnp.arange(len(head)) < vocab_size, logits, jnp.finfo(jnp.float32).min)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _compute_chunked_stats(
    vocab_size: int,
    grad_sharding: NamedSharding,
    master_head: Array,
    head: Array,
    hidden: Array,
    token_ids: Array,
    num_chunks: Array,
) -> SoftmaxStats:
    """Loop over the chunks. The VJP is custom because autodiff cannot reverse a loop with a dynamic trip count.

    `head` is `master_head` cast to the compute dtype. The gradient is accumulated in float32 for `master_head`.
    """

    def process_chunk(index: Array, stats: SoftmaxStats) -> SoftmaxStats:
        logits = _compute_chunk_logits(vocab_size, head, hidden, index)
        max_logit = logits.max(-1)
        exp_logits = jnp.exp(logits - max_logit[..., None])
        logsumexp = max_logit + jnp.log(exp_logits.sum(-1))
        is_target = jnp.arange(len(head)) == jnp.minimum(token_ids[index], vocab_size - 1)[..., None]
        target_logit = jnp.where(is_target, logits, 0).sum(-1)
        # The `where` changes no value, but without it XLA's CPU backend selects a much slower kernel.
        entropy = logsumexp - jnp.where(exp_logits > 0, exp_logits * logits, 0).sum(-1) / exp_logits.sum(-1)
        chunk_stats = SoftmaxStats(logsumexp, target_logit, entropy)
        return jax.tree.map(lambda buffer, value: buffer.at[index].set(value), stats, chunk_stats)

    return jax.lax.fori_loop(0, num_chunks, process_chunk, SoftmaxStats(*[jnp.zeros(token_ids.shape)] * 3))


def _chunked_stats_fwd(vocab_size: int, grad_sharding: NamedSharding, *inputs: Array) -> tuple[SoftmaxStats, tuple]:
    stats = _compute_chunked_stats(vocab_size, grad_sharding, *inputs)
    return stats, (*inputs, stats.logsumexp)


def _chunked_stats_bwd(vocab_size: int, grad_sharding: NamedSharding, residuals: tuple, grad: SoftmaxStats) -> tuple:
    master_head, head, hidden, token_ids, num_chunks, logsumexp = residuals

    def accumulate_chunk(index: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        grad_head, grad_hidden = grads
        probs = jnp.exp(_compute_chunk_logits(vocab_size, head, hidden, index) - logsumexp[index][..., None])
        is_target = jnp.arange(len(head)) == token_ids[index][..., None]
        grad_logits = grad.logsumexp[index][..., None] * probs + grad.target_logit[index][..., None] * is_target
        grad_logits = grad_logits.astype(head.dtype)
        chunk_grad_head = compute_weight_gradient(grad_logits, hidden[index].astype(head.dtype))
        grad_head += jax.lax.with_sharding_constraint(chunk_grad_head, grad_sharding)
        return grad_head, grad_hidden.at[index].set(einsum_f32("dtv,vw->dtw", grad_logits, head))

    zero_grads = jnp.zeros(head.shape), jnp.zeros_like(hidden)
    grad_head, grad_hidden = jax.lax.fori_loop(0, num_chunks, accumulate_chunk, zero_grads)
    return grad_head.astype(master_head.dtype), None, grad_hidden, None, None


_compute_chunked_stats.defvjp(_chunked_stats_fwd, _chunked_stats_bwd)
