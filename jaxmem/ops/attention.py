"""Shared-prefix attention in plain XLA, for any device.

A token attends to all of its prefix segment and, causally, to its own segment. Three integers per token describe every
mask that the library needs: packed sequences are segments without a prefix, the completions of a GRPO group or the
beams of a search are segments with one prefix, and a bidirectional encoder input is a segment that is its own prefix.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxmem.distributed.sharding import round_up
from jaxmem.ops.layers import REMAT_ATTENTION_OUTPUT, einsum_f32

PADDING_SEGMENT_ID = 0
NO_PREFIX_SEGMENT_ID = -1
MASK_VALUE = -1e30  # Finite, so that a fully masked query does not produce NaN.

# Queries are processed in blocks of at most this size, so that memory is linear in the sequence length.
QUERY_BLOCK_SIZE = 512


class AttentionLayout(struct.PyTreeNode):
    """The per-token position and segment ids that define the attention mask."""

    position_ids: Int[Array | np.ndarray, "batch seq_len"]  # Counted from the start of the token's prefix.
    segment_ids: Int[Array | np.ndarray, "batch seq_len"]
    prefix_segment_ids: Int[Array | np.ndarray, "batch seq_len"]  # The segment that the token attends to in full.

    @property
    def token_mask(self) -> Bool[Array, "batch seq_len"]:
        return jnp.not_equal(self.segment_ids, PADDING_SEGMENT_ID)


def make_causal_layout(lengths: Int[Array, " batch"], seq_len: int) -> AttentionLayout:
    """Return the layout of one right-padded sequence per row, with segment id 1."""
    position_ids = jnp.broadcast_to(jnp.arange(seq_len), (len(lengths), seq_len))
    segment_ids = jnp.where(position_ids < lengths[:, None], 1, PADDING_SEGMENT_ID)
    return AttentionLayout(position_ids, segment_ids, jnp.full_like(position_ids, NO_PREFIX_SEGMENT_ID))


def pad_layout(layout: AttentionLayout, padding: int) -> AttentionLayout:
    fill_values = AttentionLayout(*np.array([0, PADDING_SEGMENT_ID, NO_PREFIX_SEGMENT_ID], np.int32))
    return jax.tree.map(lambda x, fill: jnp.pad(x, [(0, 0), (0, padding)], constant_values=fill), layout, fill_values)


def make_attention_mask(query_layout: AttentionLayout, key_layout: AttentionLayout) -> Bool[Array, "batch query key"]:
    same_segment = query_layout.segment_ids[:, :, None] == key_layout.segment_ids[:, None]
    is_causal = query_layout.position_ids[:, :, None] >= key_layout.position_ids[:, None]
    return (same_segment & is_causal) | (query_layout.prefix_segment_ids[:, :, None] == key_layout.segment_ids[:, None])


def get_attention_dtype(dtype: str, platform: str) -> str:
    """Return the dtype of keys and values. XLA on CPU upcasts bfloat16 in batched matmuls and cache updates."""
    return "float32" if platform == "cpu" else dtype


def compute_attention(
    q: Float[Array, "batch query head dim"],
    k: Float[Array, "batch kv_head key dim"],
    v: Float[Array, "batch kv_head key dim"],
    query_layout: AttentionLayout,
    key_layout: AttentionLayout,
) -> Float[Array, "batch query head dim"]:
    """Compute grouped-query attention, with matmuls in the dtype of `k`."""
    batch, seq_len, num_heads, head_dim = q.shape
    num_blocks = -(-seq_len // QUERY_BLOCK_SIZE)
    block_size = -(-seq_len // num_blocks)

    def attend_queries(block: tuple[Array, AttentionLayout]) -> Array:
        # Heads that share a KV head are stacked along the query axis, so that each matmul is a plain batched one.
        q = (block[0] * head_dim**-0.5).swapaxes(1, 2).reshape(batch, k.shape[1], -1, head_dim)
        return _attend_block(q, k, v, block[1], key_layout).reshape(batch, num_heads, -1, head_dim).swapaxes(1, 2)

    def split_blocks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, round_up(seq_len, block_size) - seq_len)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, -1, block_size, *x.shape[2:]).swapaxes(0, 1)

    if seq_len <= QUERY_BLOCK_SIZE:
        return attend_queries((q, query_layout))
    output = jax.lax.map(attend_queries, jax.tree.map(split_blocks, (q, query_layout)))
    return output.swapaxes(0, 1).reshape(batch, -1, num_heads, head_dim)[:, :seq_len]


def _compute_masked_logits(q: Array, k: Array, query_layout: AttentionLayout, key_layout: AttentionLayout) -> Array:
    mask = jnp.where(make_attention_mask(query_layout, key_layout), 0.0, MASK_VALUE)
    logits = einsum_f32("bhqd,bhkd->bhqk", q.astype(k.dtype), k)
    return logits + jnp.tile(mask, (1, q.shape[2] // mask.shape[1], 1))[:, None]


@jax.custom_vjp
def _attend_block(q: Array, k: Array, v: Array, query_layout: AttentionLayout, key_layout: AttentionLayout) -> Array:
    """Compute attention. As in fused kernels, the backward pass recomputes the weights from the log-sum-exp."""
    return _attend_block_forward(q, k, v, query_layout, key_layout)[0]


def _attend_block_forward(q: Array, k: Array, v: Array, *layouts: AttentionLayout) -> tuple[Array, tuple]:
    logits = _compute_masked_logits(q, k, *layouts)
    max_logit = logits.max(-1, keepdims=True)
    exp_logits = jnp.exp(logits - max_logit)
    denominator = exp_logits.sum(-1, keepdims=True)
    output = einsum_f32("bhqk,bhkd->bhqd", exp_logits.astype(v.dtype), v) / denominator
    output = checkpoint_name(output, REMAT_ATTENTION_OUTPUT)
    logsumexp = checkpoint_name(max_logit + jnp.log(denominator), REMAT_ATTENTION_OUTPUT)
    return output, (q, k, v, *layouts, output, logsumexp)


def _attend_block_backward(residuals: tuple, grad: Array) -> tuple:
    q, k, v, query_layout, key_layout, output, logsumexp = residuals
    weights = jnp.exp(_compute_masked_logits(q, k, query_layout, key_layout) - logsumexp)
    grad_weights = einsum_f32("bhqd,bhkd->bhqk", grad.astype(v.dtype), v)
    grad_logits = (weights * (grad_weights - (grad * output).sum(-1, keepdims=True))).astype(k.dtype)
    grad_k = einsum_f32("bhqd,bhqk->bhdk", q.astype(k.dtype), grad_logits)
    grad_v = einsum_f32("bhqd,bhqk->bhdk", grad.astype(v.dtype), weights.astype(v.dtype))
    grad_k, grad_v = (x.swapaxes(2, 3).astype(k.dtype) for x in (grad_k, grad_v))
    return einsum_f32("bhqk,bhkd->bhqd", grad_logits, k), grad_k, grad_v, None, None


_attend_block.defvjp(_attend_block_forward, _attend_block_backward)
