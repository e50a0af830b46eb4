"""Shared-prefix attention with cuDNN's fused kernel, using only features available on A100.

On A100, cuDNN accepts a dense mask but no segment ids. Each chunk of queries therefore attends to the keys up to its
end, with a mask that all heads share and that the backward pass recomputes.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmem.distributed.sharding import round_up
from jaxmem.ops.attention import AttentionLayout, make_attention_mask, pad_layout
from jaxmem.ops.layers import is_fused_attention

SEQ_LEN_MULTIPLE = 64
MIN_QUERY_CHUNK_SIZE = 1024
MAX_QUERY_CHUNKS = 16  # Each chunk compiles its own kernel.


def compute_cudnn_attention(
    q: Float[Array, "batch seq_len head dim"],
    k: Float[Array, "batch kv_head seq_len dim"],
    v: Float[Array, "batch kv_head seq_len dim"],
    layout: AttentionLayout,
    emulated: bool,
) -> Float[Array, "batch seq_len head dim"]:
    seq_len, dtype = q.shape[1], k.dtype
    padding = round_up(seq_len, SEQ_LEN_MULTIPLE) - seq_len
    layout = pad_layout(layout, padding)
    # Stay in float32 until after slicing, so that the chunks' gradients accumulate in float32.
    pad_widths = [(0, 0), (0, padding), (0, 0), (0, 0)]
    q, k, v = (jnp.pad(x.astype(jnp.float32), pad_widths) for x in (q, k.swapaxes(1, 2), v.swapaxes(1, 2)))

    @partial(jax.checkpoint, static_argnums=(0, 1), policy=is_fused_attention)
    def attend_chunk(start: int, end: int, q: Array, k: Array, v: Array, layout: AttentionLayout) -> Array:
        query_layout = jax.tree.map(lambda x: x[:, start:end], layout)
        key_layout = jax.tree.map(lambda x: x[:, :end], layout)
        return jax.nn.dot_product_attention(
            q[:, start:end].astype(dtype),
            k[:, :end].astype(dtype),
            v[:, :end].astype(dtype),
            mask=make_attention_mask(query_layout, key_layout)[:, None],
            is_causal=not start,  # The causal mask is top-left aligned; it halves the first chunk's work.
            implementation="xla" if emulated else "cudnn",
        )

    chunk_size = max(MIN_QUERY_CHUNK_SIZE, round_up(-(-seq_len // MAX_QUERY_CHUNKS), SEQ_LEN_MULTIPLE))
    outputs = [attend_chunk(start, start + chunk_size, q, k, v, layout) for start in range(0, seq_len, chunk_size)]
    return jnp.hstack(outputs)[:, :seq_len]
