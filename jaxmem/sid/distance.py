"""The distance d(x, c) = (1 - w)·|x - c|² + w·(1 - cos(x, c)), and the centroid that minimizes it."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxmem.distributed.sharding import shard_host_array
from jaxmem.sid.blocks import BlockLoader, VectorBlock, compute_row_norms, pad_rows

MIN_RADIUS = 1e-6  # The minimum norm of a centroid, if the cosine weight is positive.
DIRECTION_ITERATIONS = 6  # Alternating updates of a centroid's direction and radius.

# A residual with a smaller norm is rounding error from subtracting a point's own centroid. Its cosines are 0.
MIN_NORM = 1e-5

# Below this many bytes per device, compiling for each level size is slower than padding all levels to one size.
MAX_PADDED_DATASET_BYTES = 2**25

MAX_UNROLLED_CENTROIDS = 64


class CodebookLevel(struct.PyTreeNode):
    """One level's centroids in device memory. Slots where `is_valid` is False are never selected."""

    centroids: Float[Array, "slot dim"]
    is_valid: Bool[Array, " slot"]


def get_padded_level_sizes(sizes: Sequence[int], blocks: BlockLoader) -> list[int]:
    """Return each level's padded size. Levels with the same padded size share compiled programs."""
    return [max(sizes) if blocks.bytes_per_device < MAX_PADDED_DATASET_BYTES else size for size in sizes]


def make_device_level(
    centroids: np.ndarray, padded_size: int, mesh: Mesh, is_valid: np.ndarray | None = None
) -> CodebookLevel:
    is_valid = np.ones(len(centroids), bool) if is_valid is None else is_valid
    arrays = pad_rows(centroids.astype(np.float32), padded_size), pad_rows(is_valid, padded_size)
    return CodebookLevel(*shard_host_array(arrays, mesh))


def compute_inverse_norms(norm: Float[Array, " n"]) -> Float[Array, " n"]:
    return jnp.where(norm > MIN_NORM, 1 / norm, 0.0)


def _find_pivot(level: CodebookLevel) -> Int[Array, ""]:
    return jnp.where(level.is_valid, compute_row_norms(level.centroids), jnp.inf).argmin()


@partial(jax.jit, static_argnames="weight")
def compute_relative_distances(block: VectorBlock, level: CodebookLevel, weight: float) -> Float[Array, "row slot"]:
    """Return the distances up to a per-row constant, which suffices for ranking and takes one matmul."""
    # |x|² - 2x·c + |c|² cancels catastrophically far from the origin, so the origin is moved to the pivot, the centroid
    # with the smallest norm.
    pivot = _find_pivot(level)
    origin = level.centroids[pivot]
    shifted = level.centroids - origin
    # The pivot's column would be zero, so it computes x·origin, which the cosines need.
    is_pivot = jnp.arange(len(shifted)) == pivot
    products = jnp.dot(block.x, jnp.where(is_pivot[:, None], origin, shifted).T, precision="highest")
    shifted_products = jnp.where(is_pivot, 0.0, products)
    distances = (1 - weight) * ((shifted * (shifted + 2 * origin)).sum(axis=1) - 2 * shifted_products)
    if weight:
        dots = shifted_products + products[:, pivot, None]
        inverse_row_norms = compute_inverse_norms(block.norm)[:, None]
        cosines = dots * inverse_row_norms * compute_inverse_norms(compute_row_norms(level.centroids))
        distances += weight * (1 - cosines)
    return jnp.where(level.is_valid, distances, jnp.inf)


def compute_distances(block: VectorBlock, level: CodebookLevel, weight: float) -> Float[Array, "row slot"]:
    pivot_distances = jnp.square(block.x - level.centroids[_find_pivot(level)]).sum(axis=1, keepdims=True)
    return jnp.maximum(compute_relative_distances(block, level, weight) + (1 - weight) * pivot_distances, 0.0)


@partial(jax.jit, static_argnames="weight")
def find_nearest_centroids(block: VectorBlock, level: CodebookLevel, weight: float) -> Int[Array, " row"]:
    distances = compute_relative_distances(block, level, weight)
    cpu_argmin = _compute_argmin_unrolled if len(level.is_valid) <= MAX_UNROLLED_CENTROIDS else _compute_argmin
    return jax.lax.platform_dependent(distances, cpu=cpu_argmin, default=_compute_argmin)


def _compute_argmin(distances: Float[Array, "row slot"]) -> Int[Array, " row"]:
    return jax.lax.argmin(distances, 1, jnp.int32)


def _compute_argmin_unrolled(distances: Float[Array, "row slot"]) -> Int[Array, " row"]:
    """Compute the argmin column by column, which the CPU backend vectorizes across rows."""
    min_distances, index = distances[:, 0], jnp.zeros(len(distances), jnp.int32)
    for slot in range(1, distances.shape[1]):
        index = jnp.where(distances[:, slot] < min_distances, slot, index)
        min_distances = jnp.minimum(min_distances, distances[:, slot])
    return index


@partial(jax.jit, static_argnames="weight")
def compute_min_distances(block: VectorBlock, level: CodebookLevel, weight: float) -> Float[Array, " row"]:
    """Return each row's distance to its nearest centroid, or 0 for padding rows."""
    return jnp.where(block.is_valid, compute_distances(block, level, weight).min(axis=1), 0.0)


@partial(jax.jit, donate_argnames="block")
def subtract_centroids(block: VectorBlock, level: CodebookLevel, codes: Int[Array, " row"]) -> VectorBlock:
    """Return the residuals. The buffers of `block` are donated."""
    x = block.x - level.centroids[codes]
    return VectorBlock(x, compute_row_norms(x), block.is_valid)


def compute_centroids(
    counts: Int[np.ndarray, " centroid"], sums: Float[np.ndarray, "kind centroid dim"], weight: float
) -> Float[np.ndarray, "centroid dim"]:
    """Compute each centroid from the sum of its cluster's vectors and, if `weight` > 0, of their unit vectors.

    Direction and radius depend on each other, so they are updated alternately. At weight 1 the distance does not depend
    on the radius, and the same update gives the radius that minimizes the residuals.
    """
    cluster_sizes = np.maximum(counts, 1)[:, None]
    if weight == 0:
        return sums[0] / cluster_sizes
    vector_sums, direction_sums = sums

    def compute_radius(direction: np.ndarray) -> np.ndarray:
        return np.maximum((direction * vector_sums).sum(axis=1, keepdims=True) / cluster_sizes, MIN_RADIUS)

    direction = _normalize_rows(vector_sums)
    for _ in range(DIRECTION_ITERATIONS):
        radius = compute_radius(direction)
        direction = _normalize_rows(2 * (1 - weight) * radius * vector_sums + weight * direction_sums)
    return compute_radius(direction) * direction


def _normalize_rows(x: np.ndarray) -> np.ndarray:
    norm = np.linalg.norm(x, axis=1, keepdims=True)
    return x / np.where(norm > 0, norm, 1.0)
