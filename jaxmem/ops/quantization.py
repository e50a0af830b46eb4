"""Symmetric weight quantization, with one scale per group of input features."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Exact ties are common in bfloat16. The offset makes rounding independent of how the division is implemented.
ROUNDING_OFFSET = 0.5 + 2**-12


@partial(jax.jit, static_argnums=(1, 2, 3))
def quantize_weight(weight: Array, bits: int, group_size: int, dtype: str) -> tuple[Int[Array, "*stack in"], Array]:
    """Return `weight` as `bits`-bit integers, and their scales. `dtype` is the model's compute dtype."""
    levels, scale = _compute_levels(weight, bits, group_size, dtype)
    return levels.astype(f"int{bits}"), scale


def dequantize_weight(levels: Array, scale: Array) -> Array:
    return (levels.astype(jnp.float32).reshape(*scale.shape, -1) * scale[..., None]).reshape(levels.shape)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def fake_quantize(weight: Array, bits: int, group_size: int, dtype: str) -> Array:
    """Quantize and dequantize `weight`, with a straight-through gradient."""
    return dequantize_weight(*_compute_levels(weight, bits, group_size, dtype)).astype(weight.dtype)


fake_quantize.defvjp(lambda *inputs: (fake_quantize.fun(*inputs), None), lambda bits, size, dtype, _, grad: (grad,))


def _compute_levels(
    weight: Float[Array, "*stack in"], bits: int, group_size: int, dtype: str
) -> tuple[Float[Array, "*stack in"], Float[Array, "*stack group"]]:
    # Round to the compute dtype first, so that a copy cast to that dtype quantizes to the same integers.
    groups = _round_to_dtype(weight.astype(jnp.float32), dtype).reshape(*weight.shape[:-1], -1, group_size)
    max_level = 2 ** (bits - 1) - 1
    scale = _round_to_dtype(jnp.maximum(jnp.abs(groups).max(-1, keepdims=True) / max_level, 1e-30), "bfloat16")
    levels = jnp.sign(groups) * jnp.minimum(jnp.floor(jnp.abs(groups) / scale + ROUNDING_OFFSET), max_level)
    return levels.reshape(weight.shape), scale[..., 0]


def _round_to_dtype(x: Array, dtype: str) -> Array:
    """Round without a pair of casts, which XLA may remove when it allows excess precision."""
    return jax.lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)
