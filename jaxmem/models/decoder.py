"""The decoder of Llama, Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxmem.config.sections import RematPolicy
from jaxmem.distributed.sharding import constrain_sharding, get_axis_size, round_up, shard_host_array
from jaxmem.errors import InputError
from jaxmem.models.decoder_config import DecoderConfig, get_kv_head_axis
from jaxmem.models.moe import moe_block
from jaxmem.models.param_specs import PROJECTION_NAMES, Params
from jaxmem.models.quantization import Quantizer
from jaxmem.models.rope import apply_rope, compute_rope_cos_sin
from jaxmem.ops.attention import (
    PADDING_SEGMENT_ID,
    AttentionLayout,
    compute_attention,
    get_attention_dtype,
    make_causal_layout,
)
from jaxmem.ops.attention_backends import KernelConfig, compute_self_attention
from jaxmem.ops.layers import REMAT_LAYER_INPUT, apply_linear, apply_projection, rms_norm, scan_layers


class Decoder(struct.PyTreeNode):
    """A decoder's parameters and static configuration. It is a pytree: pass it to jitted functions as an argument.

    Attributes:
        params: The parameter pytree, with the layers stacked along the first axis.
        config: The architecture.
        mesh: The device mesh over which `params` are sharded.
        dtype: The dtype of matmul inputs.
        remat: The rematerialization policy of the backward pass.
        quantizer: The weight quantization, if any.
        kernel_config: The attention kernel selection.
    """

    params: Params
    config: DecoderConfig = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False, default="float32")
    remat: RematPolicy = struct.field(pytree_node=False, default=False)
    quantizer: Quantizer | None = struct.field(pytree_node=False, default=None)
    kernel_config: KernelConfig = struct.field(pytree_node=False, default_factory=KernelConfig)

    @property
    def target_platform(self) -> str:
        return self.kernel_config.get_platform(self.mesh)

    @property
    def kv_dtype(self) -> str:
        return get_attention_dtype(self.dtype, self.target_platform)

    @property
    def text_head(self) -> Float[Array, "vocab hidden"]:
        return self.params["embed" if self.config.tie_word_embeddings else "head"]

    @property
    def sid_head(self) -> Float[Array, "sid hidden"]:
        return self.params["sid_embed" if self.config.tie_sid_embeddings else "sid_head"]

    def logits(self, token_ids: ArrayLike) -> Float[Array, "batch seq_len vocab"]:
        """Compute the next-token logits at every position, as transformers does.

        Args:
            token_ids: Integers of shape [batch, seq_len].

        Returns:
            Logits of shape [batch, seq_len, vocab_size].

        Raises:
            InputError: If `token_ids` is not a non-empty integer matrix, or has an id outside the vocabulary.
        """
        tokens = np.asarray(token_ids)
        vocab_size = self.config.vocab_size
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size:
            raise InputError(f"token_ids must be integers of shape [batch, seq_len], not {tokens.dtype}{tokens.shape}")
        if tokens.min() < 0 or tokens.max() >= vocab_size:
            raise InputError(f"token_ids must be from 0 to {vocab_size - 1}; received {tokens.min()} to {tokens.max()}")
        padding = round_up(len(tokens), get_axis_size(self.mesh, "batch")) - len(tokens)
        batch = shard_host_array(np.pad(tokens.astype(np.int32), [(0, padding), (0, 0)]), self.mesh, "batch")
        return _compute_all_logits(self, batch)[: len(tokens)]


class KVCache(struct.PyTreeNode):
    """Keys and values in insertion order. `layout` determines which queries attend to them."""

    keys: Float[Array, "layer batch kv_head slot dim"]
    values: Float[Array, "layer batch kv_head slot dim"]
    layout: AttentionLayout
    length: Int[Array, ""]


def forward(
    model: Decoder, tokens: Int[Array, "batch seq_len"], layout: AttentionLayout
) -> Float[Array, "batch seq_len hidden"]:
    """Compute the final hidden states. Logits are a separate step, because few positions need them.

    Args:
        model: The decoder.
        tokens: Token ids of shape [batch, seq_len].
        layout: The position and segment ids that define the attention mask.

    Returns:
        Normalized hidden states of shape [batch, seq_len, hidden_size].
    """

    def attend_to_self(state: None, layer_index: Array, q: Array, k: Array, v: Array) -> tuple[Array, None]:
        return compute_self_attention(q, k, v, layout, model.kernel_config, model.mesh), None

    return run_layers(model, tokens, layout.position_ids, layout.token_mask, attend_to_self, None)[0]


def prefill_cache(
    model: Decoder, tokens: Int[Array, "batch seq_len"], layout: AttentionLayout, num_slots: int
) -> tuple[Array, KVCache]:
    """Return the final hidden states, and a KV cache of `num_slots` slots that starts with `tokens`."""
    config = model.config
    zeros = jnp.zeros((config.num_layers, len(tokens), config.num_kv_heads, num_slots, config.head_dim), model.kv_dtype)
    zeros = constrain_sharding(zeros, model.mesh, None, "batch", get_kv_head_axis(config, model.mesh))
    padding_ids = jnp.full((len(tokens), num_slots), PADDING_SEGMENT_ID, jnp.int32)
    empty_cache = KVCache(zeros, zeros, AttentionLayout(padding_ids, padding_ids, padding_ids), jnp.int32(0))
    return extend_cache(model, empty_cache, tokens, layout, is_prefill=True)


def extend_cache(
    model: Decoder,
    cache: KVCache,
    tokens: Int[Array, "batch seq_len"],
    layout: AttentionLayout,
    *,
    is_prefill: bool = False,
) -> tuple[Array, KVCache]:
    """Append `tokens` to `cache` and return their final hidden states and the new cache."""

    def attend_with_cache(cache: KVCache, layer_index: Array, q: Array, k: Array, v: Array) -> tuple[Array, KVCache]:
        start_indices = (layer_index, 0, 0, cache.length, 0)
        keys = jax.lax.dynamic_update_slice(cache.keys, k[None], start_indices)
        values = jax.lax.dynamic_update_slice(cache.values, v[None], start_indices)
        if is_prefill:
            attention_output = compute_self_attention(q, k, v, layout, model.kernel_config, model.mesh)
        else:
            attention_output = compute_attention(q, keys[layer_index], values[layer_index], layout, cache.layout)
        return attention_output, cache.replace(keys=keys, values=values)

    append = partial(jax.lax.dynamic_update_slice_in_dim, start_index=cache.length, axis=1)
    cache = cache.replace(layout=jax.tree.map(append, cache.layout, layout))
    hidden, cache = run_layers(model, tokens, layout.position_ids, layout.token_mask, attend_with_cache, cache)
    return hidden, cache.replace(length=cache.length + tokens.shape[1])


def compute_sid_logits(model: Decoder, hidden: Float[Array, "*batch hidden"]) -> Float[Array, "*batch sid"]:
    # The SID head is small, so float32 is cheap, and its logits determine every ranking.
    return apply_linear(hidden, model.sid_head, "float32")


def run_layers[State](
    model: Decoder,
    tokens: Int[Array, "batch seq_len"],
    position_ids: Int[Array | np.ndarray, "batch seq_len"],
    token_mask: Bool[Array, "batch seq_len"],
    attention_fn: Callable[[State, Array, Array, Array, Array], tuple[Array, State]],
    state: State,
) -> tuple[Float[Array, "batch seq_len hidden"], State]:
    """Run the decoder with a custom attention function, and return the final hidden states and state.

    `attention_fn(state, layer_index, q, k, v)` returns the attention output and the updated state, such as a KV cache.
    Queries are [batch, seq_len, head, dim]; keys and values are [batch, kv_head, seq_len, dim].
    """
    config, params = model.config, model.params
    cos_sin = compute_rope_cos_sin(config.rope, config.head_dim, position_ids)

    def apply_layer(carry: tuple[Array, State, Array], weights: Params) -> tuple:
        x, state, layer_index = carry
        x = checkpoint_name(constrain_sharding(x, model.mesh, "batch"), REMAT_LAYER_INPUT)
        if model.quantizer:
            weights = model.quantizer.get_effective_params(weights, model.dtype)
        attention_output, state = attention_fn(state, layer_index, *_compute_qkv(model, weights, x, cos_sin))
        x += apply_projection(attention_output.reshape(*x.shape[:2], -1), weights, "out", model.dtype)
        return x + _apply_mlp(model, weights, x, token_mask), state, layer_index + 1

    carry = (_embed_tokens(model, tokens), state, jnp.int32(0))
    # A trainer stores frozen lower layers in a separate stack, so that the backward pass skips them.
    if "lower_layers" in params:
        carry = scan_layers(apply_layer, carry, params["lower_layers"], model.remat)
    lora_params = config.lora.scale_params(params["lora"]) if config.lora else {}
    x, state, _ = scan_layers(apply_layer, carry, params["layers"] | lora_params, model.remat)
    return rms_norm(x, params["norm"], config.norm_epsilon), state


def cast_params(params: Params, dtype: str) -> Params:
    """Cast the projection matrices and an untied head to the compute dtype. The model's outputs do not change."""

    def cast_leaf(path: tuple, x: Array) -> Array:
        is_matrix = path[-1].key in ("head", *PROJECTION_NAMES) and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(dtype) if is_matrix else x

    return jax.tree.map_with_path(cast_leaf, params)


def _embed_tokens(model: Decoder, tokens: Array) -> Array:
    x = model.params["embed"].at[tokens].get(mode="clip").astype(jnp.float32)
    if not model.config.sid_space:
        return x
    sid_index = tokens - model.config.first_sid_token_id
    is_sid = (sid_index >= 0) & (sid_index < model.config.sid_vocab_size)
    return jnp.where(is_sid[..., None], model.params["sid_embed"][jnp.where(is_sid, sid_index, 0)], x)


def _compute_qkv(model: Decoder, weights: Params, x: Array, cos_sin: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    config = model.config
    x = rms_norm(x, weights["attention_norm"], config.norm_epsilon)
    heads_shape = (*x.shape[:2], -1, config.head_dim)
    q, k, v = (apply_projection(x, weights, name, model.dtype).reshape(heads_shape) for name in "qkv")
    if config.qk_norm:
        q = rms_norm(q, weights["q_norm"], config.norm_epsilon)
        k = rms_norm(k, weights["k_norm"], config.norm_epsilon)
    q = constrain_sharding(apply_rope(q, *cos_sin), model.mesh, "batch", None, "heads")
    k, v = (x.swapaxes(1, 2).astype(model.kv_dtype) for x in (apply_rope(k, *cos_sin), v))
    return q, k, v


def _apply_mlp(model: Decoder, weights: Params, x: Array, token_mask: Array) -> Array:
    x = rms_norm(x, weights["mlp_norm"], model.config.norm_epsilon)
    if moe_config := model.config.moe:
        return moe_block(x, token_mask, weights, moe_config, model.mesh, model.dtype, model.target_platform)
    gate = jax.nn.silu(apply_projection(x, weights, "gate", model.dtype))
    activation = gate * apply_projection(x, weights, "up", model.dtype)
    activation = constrain_sharding(activation, model.mesh, "batch", None, "mlp")
    return apply_projection(activation, weights, "down", model.dtype)


@jax.jit
def _compute_all_logits(model: Decoder, tokens: Array) -> Array:
    config = model.config
    batch, seq_len = tokens.shape
    hidden = forward(model, tokens, make_causal_layout(jnp.full(batch, seq_len), seq_len))
    logits = apply_linear(hidden, model.text_head, model.dtype)[..., : config.vocab_size]
    if not config.sid_space:
        return logits
    return logits.at[..., config.sid_token_slice].set(compute_sid_logits(model, hidden))
