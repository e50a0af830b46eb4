"""Measurements of the first local device's matmul throughput and memory bandwidth."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmem.ops.layers import apply_linear


def measure_matmul_flops(dtype: str) -> float:
    """Measure the FLOPs per second of the matmul that the models use."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    x, weights = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    matmul = jax.jit(apply_linear, static_argnums=2)
    return 2 * size**3 / _measure_min_seconds(lambda: matmul(x, weights, dtype))


def measure_memory_bandwidth() -> float:
    """Measure the bytes per second of a matrix-vector product whose matrix is larger than any cache."""
    weights = jnp.ones((2**16 if jax.default_backend() == "cpu" else 2**18, 2**11))
    matmul, x = jax.jit(jnp.matmul), weights[0]
    return weights.nbytes / _measure_min_seconds(lambda: matmul(weights, x))


def _measure_min_seconds(function: Callable[[], jax.Array]) -> float:
    return min(timeit.repeat(lambda: function().block_until_ready(), repeat=5, number=1))
