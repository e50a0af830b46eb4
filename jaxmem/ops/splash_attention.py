"""Shared-prefix attention as one call of splash attention, the TPU kernel.

Splash masks by equal segment ids and by a function of one integer per query and the key index. The keys are therefore
passed twice. In the first copy, a query attends to the range from the start of its segment to itself. In the second, it
attends to its prefix segment. One softmax covers both, so the kernel's own gradient is correct.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernel
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Float, Int

from jaxmem.distributed.sharding import round_up
from jaxmem.ops.attention import NO_PREFIX_SEGMENT_ID, PADDING_SEGMENT_ID, AttentionLayout, pad_layout
from jaxmem.ops.layers import REMAT_ATTENTION_OUTPUT

INDEX_BITS = 16  # The first and last key index of a query's range are packed into one int32.
MAX_SPLASH_SEQ_LEN = 2**INDEX_BITS
BLOCK_SIZE = 512  # Larger blocks might exceed the VMEM of some TPU generations in the backward pass.


def compute_splash_attention(
    q: Float[Array, "batch seq_len head dim"],
    k: Float[Array, "batch kv_head seq_len dim"],
    v: Float[Array, "batch kv_head seq_len dim"],
    layout: AttentionLayout,
    emulated: bool,
) -> Float[Array, "batch seq_len head dim"]:
    seq_len, head_dim = q.shape[1], q.shape[3]
    block_size = BLOCK_SIZE if seq_len > BLOCK_SIZE else 128
    padding = round_up(seq_len, block_size) - seq_len
    q = (q * head_dim**-0.5).astype(k.dtype).swapaxes(1, 2)
    q, k, v = (jnp.pad(x, [(0, 0), (0, 0), (0, padding), (0, 0)]) for x in (q, k, v))

    def attend_row(q: Array, k: Array, v: Array, layout: AttentionLayout) -> Any:
        query_ids = jnp.asarray(layout.prefix_segment_ids)
        ids = kernel.SegmentIds(query_ids, jnp.concatenate([query_ids, layout.segment_ids]))
        return _build_kernel(layout, block_size, emulated)(q, jnp.hstack([k, k]), jnp.hstack([v, v]), ids)

    return jax.vmap(attend_row)(q, k, v, pad_layout(layout, padding))[:, :, :seq_len].swapaxes(1, 2)


def _build_kernel(layout: AttentionLayout, block_size: int, emulated: bool) -> kernel.SplashAttentionKernel:
    seq_len = len(layout.segment_ids)
    index = jnp.arange(seq_len)
    segment_start = jax.lax.cummax(jnp.where(layout.segment_ids != jnp.roll(layout.segment_ids, 1), index, 0))
    block_mask = _compute_block_mask(layout, segment_start, block_size)

    def is_visible(packed_range: Array, key_index: Array) -> Array:
        first, last = jax.lax.shift_right_logical(packed_range, INDEX_BITS), packed_range & (MAX_SPLASH_SEQ_LEN - 1)
        return (key_index >= seq_len) | ((first <= key_index) & (key_index <= last))

    def make_mask_info(axis: int) -> MaskInfo:
        packed_range: Any = segment_start << INDEX_BITS | index
        prefetch_indices = _compute_prefetch_indices(block_mask, axis)
        return MaskInfo(prefetch_indices[None], None, block_mask[None].astype(jnp.int32), None, packed_range)

    block_sizes: Any = [block_size] * 8  # All block sizes of the forward and backward kernels.
    return kernel.SplashAttentionKernel(
        make_mask_info(1),
        make_mask_info(1),
        make_mask_info(0),
        block_sizes=kernel.BlockSizes(*block_sizes),
        is_mqa=False,
        save_residuals=False,
        mask_value=kernel.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=REMAT_ATTENTION_OUTPUT,
        mask_function=is_visible,
        interpret=emulated,
    )


def _compute_block_mask(
    layout: AttentionLayout, segment_start: Int[Array, " seq_len"], block_size: int
) -> Bool[Array, "query key"]:
    """Return the (query block, key block) pairs that may contain unmasked entries. The kernel skips the others."""

    def get_id_range(ids: Any, ignored_id: int) -> tuple[Array, Array]:
        ids = ids.reshape(-1, block_size)
        max_id = jnp.iinfo(ids.dtype).max
        return ids.min(1, where=ids != ignored_id, initial=max_id), ids.max(1, where=ids != ignored_id, initial=-1)

    block_index = jnp.arange(len(segment_start) // block_size)
    is_causal = block_index <= block_index[:, None]
    overlaps_segment = block_index >= segment_start[::block_size, None] // block_size
    min_prefix_id, max_prefix_id = get_id_range(layout.prefix_segment_ids, NO_PREFIX_SEGMENT_ID)
    min_segment_id, max_segment_id = get_id_range(layout.segment_ids, PADDING_SEGMENT_ID)
    overlaps_prefix = (min_prefix_id[:, None] <= max_segment_id) & (min_segment_id <= max_prefix_id[:, None])
    return jnp.hstack([is_causal & overlaps_segment, is_causal & overlaps_prefix])


def _compute_prefetch_indices(block_mask: Bool[Array, "query key"], axis: int) -> Int[Array, "query key"]:
    """Return the block that each step along `axis` loads: the next unmasked block, or else the last one."""
    index, size = jax.lax.broadcasted_iota(jnp.int32, block_mask.shape, axis), block_mask.shape[axis]
    next_active = jax.lax.cummin(jnp.where(block_mask, index, size), axis, reverse=True)
    return jnp.minimum(next_active, jnp.where(block_mask, index, 0).max(axis, keepdims=True))
