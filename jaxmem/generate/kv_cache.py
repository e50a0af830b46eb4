"""The sampler's KV cache, with shared prefixes.

The cache is divided into prefix groups. A group stores one prefix and has one sequence slot for each conversation
that continues it; a slot stores that conversation's suffix. A token attends to the prefix and to its own suffix in
separate matmuls that share one softmax, so a prefix is stored once and read once for the whole group.

A group stays on one device, where it is identified by its local index. An out-of-range local index marks padding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt

from jaxmem.distributed.sharding import constrain_sharding, get_axis_size, get_partition_spec
from jaxmem.models.decoder import Decoder, prefill_cache, run_layers
from jaxmem.models.decoder_config import get_kv_head_axis
from jaxmem.ops.attention import MASK_VALUE, make_causal_layout
from jaxmem.ops.layers import einsum_f32

# Attention reads the cache in blocks of this many positions, which bounds the size of the attention logits.
# It stops after the longest sequence, so its cost does not depend on the cache's capacity.
KV_BLOCK_SIZE_BY_PLATFORM = {"cpu": 256}
ACCELERATOR_KV_BLOCK_SIZE = 512
DECODE_KV_BLOCK_SIZE = 4096  # On an accelerator, with one query token per sequence.
MIN_PREFIX_BLOCK_SIZE = 1024
MIN_CACHE_CAPACITY = 64


class SharedPrefixKVCache(struct.PyTreeNode):
    """(keys, values) pairs, bitcast to unsigned integers: XLA's CPU backend would upcast a whole bfloat16 cache."""

    prefix: tuple[UInt[Array, "group kv_head layer position head_dim"], ...]
    suffix: tuple[UInt[Array, "group kv_head layer slot position head_dim"], ...]


class CacheShape(NamedTuple):
    num_groups: int
    group_size: int  # Sequence slots per group.
    prefix_capacity: int
    suffix_capacity: int


class _PartialAttention(NamedTuple):
    """Online-softmax statistics for a subset of the keys."""

    max_logit: Array
    denominator: Array
    weighted_values: Array


@partial(jax.jit, static_argnames="shape")
def resize_cache(model: Decoder, cache: SharedPrefixKVCache | None, shape: CacheShape) -> SharedPrefixKVCache:
    """Return `cache` enlarged to `shape`, or an empty cache if `cache` is None."""
    config = model.config

    def allocate_pair(*inner_shape: int) -> tuple[Array, Array]:
        zeros = jnp.zeros((shape.num_groups, config.num_kv_heads, config.num_layers, *inner_shape, config.head_dim))
        return (_to_cache_bits(zeros, model),) * 2

    def copy_into(new: Array, old: Array) -> Array:
        return jax.lax.dynamic_update_slice(new, old, [0] * old.ndim)

    prefix, suffix = allocate_pair(shape.prefix_capacity), allocate_pair(shape.group_size, shape.suffix_capacity)
    empty_cache = constrain_cache_sharding(model, SharedPrefixKVCache(prefix, suffix))
    return empty_cache if cache is None else _map_shards(model, copy_into, empty_cache, cache)


def get_kv_bytes_per_token(model: Decoder) -> int:
    """Return the bytes per device of one token's keys and values."""
    config, mesh = model.config, model.mesh
    local_heads = config.num_kv_heads // (get_axis_size(mesh, "kv_heads") if get_kv_head_axis(config, mesh) else 1)
    return 2 * config.num_layers * local_heads * config.head_dim * jnp.dtype(model.dtype).itemsize


def constrain_cache_sharding(model: Decoder, cache: SharedPrefixKVCache) -> SharedPrefixKVCache:
    head_axis = get_kv_head_axis(model.config, model.mesh)
    return jax.tree.map(lambda x: constrain_sharding(x, model.mesh, "batch", head_axis), cache)


def _map_shards(model: Decoder, function: Callable[..., Array], *trees: Any, indices: Array | None = None) -> Any:
    """Map `function` over each device's cache shards, with no communication. Local `indices` are passed first."""
    cache_spec = get_partition_spec("batch", get_kv_head_axis(model.config, model.mesh))

    def map_local(indices: Array | None, trees: tuple) -> Any:
        return jax.tree.map(function if indices is None else partial(function, indices), *trees)

    in_specs = get_partition_spec("batch"), cache_spec
    sharded_map = jax.shard_map(map_local, mesh=model.mesh, in_specs=in_specs, out_specs=cache_spec, check_vma=False)
    return sharded_map(indices, trees)


@jax.jit
def prefill_prefixes(
    model: Decoder, tokens: Int[Array, "group seq_len"], lengths: Int[Array, " group"]
) -> tuple[Array, ...]:
    """Compute the prefixes' keys and values. Unlike `insert_prefix`, this compiles once for all cache shapes."""
    seq_len = tokens.shape[1]
    _, cache = prefill_cache(model, tokens, make_causal_layout(lengths, seq_len), seq_len)
    return tuple(_to_cache_bits(jnp.moveaxis(x, 0, 2), model) for x in (cache.keys, cache.values))


@partial(jax.jit, donate_argnames="cache")
def insert_prefix(
    model: Decoder, cache: SharedPrefixKVCache, local_indices: Int[Array, " group"], prefixes: tuple[Array, ...]
) -> SharedPrefixKVCache:
    """Write the output of `prefill_prefixes` to the groups at `local_indices`."""

    def write_prefixes(indices: Array, old: Array, new: Array) -> Array:
        return old.at[indices, :, :, : new.shape[3]].set(new, mode="drop")

    return cache.replace(prefix=_map_shards(model, write_prefixes, cache.prefix, prefixes, indices=local_indices))


@partial(jax.jit, donate_argnames="cache")
def prefill_chunk(
    model: Decoder,
    cache: SharedPrefixKVCache,
    local_indices: Int[Array, " group"],
    tokens: Array,
    prefix_length: Array,
    suffix_length: Array,
    token_mask: Array,
) -> SharedPrefixKVCache:
    """Run `forward_with_cache` on only the groups at `local_indices`, and return the updated cache."""

    def scatter_groups(indices: Array, old: Array, new: Array) -> Array:
        return old.at[indices].set(new, mode="drop")

    groups = _map_shards(model, lambda indices, x: x.at[indices].get(mode="clip"), cache, indices=local_indices)
    _, groups = forward_with_cache(model, groups, tokens, prefix_length, suffix_length, token_mask)
    return cache.replace(suffix=_map_shards(model, scatter_groups, cache.suffix, groups.suffix, indices=local_indices))


def forward_with_cache(
    model: Decoder,
    cache: SharedPrefixKVCache,
    tokens: Int[Array, "group slot seq_len"],
    prefix_length: Int[Array, "group slot"],
    suffix_length: Int[Array, "group slot"],
    token_mask: Bool[Array, "group slot seq_len"],
) -> tuple[Float[Array, "group slot seq_len hidden"], SharedPrefixKVCache]:
    """Run `tokens` after each slot's cached prefix and suffix, and append their keys and values to the suffix.

    Padding is written too, but beyond the suffix's length, where it is masked until it is overwritten.
    Einsum axes: g = group, h = KV head, s = slot, q = query, k = key, d = head_dim.
    """
    num_groups, group_size, seq_len = tokens.shape
    config = model.config
    suffix_positions = suffix_length[..., None] + jnp.arange(seq_len)
    queries_per_kv = config.num_heads // config.num_kv_heads  # These heads are folded into the query axis.
    accelerator_block_size = DECODE_KV_BLOCK_SIZE if seq_len == 1 else ACCELERATOR_KV_BLOCK_SIZE
    kv_block_size = KV_BLOCK_SIZE_BY_PLATFORM.get(model.target_platform, accelerator_block_size)

    def attend_layer(suffix: tuple[Array, ...], layer: Array, q: Array, k: Array, v: Array) -> tuple[Array, tuple]:
        @jax.vmap
        @partial(jax.vmap, in_axes=(0, 0, None))
        def append_tokens(old: Array, new: Array, positions: Array) -> Array:
            destination = old.at[layer, jnp.arange(group_size)[:, None], positions]
            return destination.set(new.reshape(group_size, seq_len, -1), mode="drop", unique_indices=True)

        new_bits = _to_cache_bits(k, model), _to_cache_bits(v, model)
        suffix = tuple(append_tokens(old, new, suffix_positions) for old, new in zip(suffix, new_bits, strict=True))
        q = (q * config.head_dim**-0.5).reshape(*tokens.shape, config.num_kv_heads, queries_per_kv, -1)
        q = jnp.moveaxis(q, 3, 1).reshape(num_groups, config.num_kv_heads, group_size, seq_len * queries_per_kv, -1)
        q = q.astype(model.kv_dtype)

        def attend_blockwise(
            kv: tuple[Array, ...], kv_axes: str, lengths: Array, block_size: int, initial: _PartialAttention | None
        ) -> _PartialAttention:
            """Attend from each token to as many positions of `kv` as its entry in `lengths`."""
            *leading_shape, capacity, head_dim = kv[0].shape
            leading_shape[2] = 1  # One layer.
            block_size = min(block_size, capacity)
            per_query = model.target_platform == "cpu" and seq_len == 1 and kv is suffix

            def add_block(index: Array | int, previous: _PartialAttention | None) -> _PartialAttention:
                start = (0, 0, layer, *[0] * (len(leading_shape) - 3), index * block_size, 0)
                sizes = (*leading_shape, block_size, head_dim)
                k, v = (_from_cache_bits(jax.lax.dynamic_slice(x, start, sizes)[:, :, 0], model) for x in kv)
                mask = index * block_size + jnp.arange(block_size) < lengths[..., None]
                bias = jnp.repeat(jnp.where(mask, 0.0, MASK_VALUE), queries_per_kv, axis=2)[:, None]
                current = _compute_partial_attention(_compute_logits(q, k, kv_axes, per_query) + bias, v, kv_axes)
                return current if previous is None else _merge_partial_attention(previous, current)

            if block_size == capacity:
                return add_block(0, initial)
            num_blocks = -(-jnp.minimum(lengths.max(), capacity) // block_size)
            return jax.lax.fori_loop(int(initial is None), num_blocks, add_block, initial or add_block(0, None))

        prefix_lengths = prefix_length[..., None] + 0 * suffix_positions  # Broadcast to one length per token.
        result = attend_blockwise(cache.prefix, "ghkd", prefix_lengths, max(kv_block_size, MIN_PREFIX_BLOCK_SIZE), None)
        result = attend_blockwise(suffix, "ghskd", suffix_positions + 1, kv_block_size, result)
        output = result.weighted_values / result.denominator
        output = output.reshape(num_groups, config.num_kv_heads, group_size * seq_len, queries_per_kv, -1)
        return jnp.moveaxis(output, 1, 2), suffix

    position_ids = (prefix_length[..., None] + suffix_positions).reshape(num_groups, -1)
    flat_tokens, flat_mask = tokens.reshape(num_groups, -1), token_mask.reshape(num_groups, -1)
    hidden, suffix = run_layers(model, flat_tokens, position_ids, flat_mask, attend_layer, cache.suffix)
    return hidden.reshape(*tokens.shape, -1), cache.replace(suffix=suffix)


def _compute_logits(q: Array, k: Array, kv_axes: str, per_query: bool) -> Array:
    if per_query:  # On CPU, a matmul transposes the keys; a few matrix-vector products avoid that copy.
        return jnp.stack([einsum_f32(f"{kv_axes},ghsd->ghsk", k, query) for query in jnp.unstack(q, axis=3)], axis=3)
    return einsum_f32(f"ghsqd,{kv_axes}->ghsqk", q, k)


def _compute_partial_attention(logits: Array, v: Array, kv_axes: str) -> _PartialAttention:
    max_logit = logits.max(-1, keepdims=True)
    exp_logits = jnp.exp(logits - max_logit)
    denominator = exp_logits.sum(-1, keepdims=True)
    weighted_values = einsum_f32(f"ghsqk,{kv_axes}->ghsqd", exp_logits.astype(v.dtype), v)
    return _PartialAttention(max_logit, denominator, weighted_values)


def _merge_partial_attention(first: _PartialAttention, second: _PartialAttention) -> _PartialAttention:
    max_logit = jnp.maximum(first.max_logit, second.max_logit)
    first_scale, second_scale = jnp.exp(first.max_logit - max_logit), jnp.exp(second.max_logit - max_logit)
    denominator = first_scale * first.denominator + second_scale * second.denominator
    weighted_values = first_scale * first.weighted_values + second_scale * second.weighted_values
    return _PartialAttention(max_logit, denominator, weighted_values)


def _to_cache_bits(x: Array, model: Decoder) -> Array:
    x = x.astype(model.dtype)
    return jax.lax.bitcast_convert_type(x, f"uint{8 * x.itemsize}")


def _from_cache_bits(bits: Array, model: Decoder) -> Array:
    return jax.lax.bitcast_convert_type(bits, model.dtype).astype(model.kv_dtype)
