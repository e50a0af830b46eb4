"""k-means for one codebook level: k-means++ initialization, then Lloyd's algorithm.

All work that scales with the number of points runs on the devices. The host keeps each cluster's running totals in 64
bits, so an iteration sums only the points that changed cluster, and counts are exact at any size.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxmem.distributed.hosts import gather_array
from jaxmem.distributed.sharding import LOGICAL_AXIS_RULES, get_named_sharding, shard_host_array
from jaxmem.sid.blocks import TILE_ROWS, BlockLoader, VectorBlock, pad_rows
from jaxmem.sid.distance import (
    CodebookLevel,
    compute_centroids,
    compute_distances,
    compute_inverse_norms,
    compute_min_distances,
    find_nearest_centroids,
    make_device_level,
    subtract_centroids,
)

NUM_INIT_TRIALS = 6  # Candidates sampled for each new centroid.
NO_CLUSTER = -1

# Each cluster's count and sums. The "kind" axis has the sum of its vectors and, if weight > 0, of their unit vectors.
ClusterStats = tuple[Int[Array, " slot"], Float[Array, "kind slot dim"]]


class ResidualBlocks:
    """The residuals after the fitted levels, kept in device memory if `resident` or else recomputed on each pass."""

    def __init__(
        self, blocks: BlockLoader, weight: float, resident: bool, fitted_levels: Sequence[CodebookLevel] = ()
    ) -> None:
        self.blocks, self.cosine_weight, self.fitted_levels = blocks, weight, list(fitted_levels)
        residuals = (self._subtract_levels(block, fitted_levels) for _, block in blocks)
        self._resident_blocks = list(residuals) if resident else None

    def __iter__(self) -> Iterator[VectorBlock]:
        if self._resident_blocks is not None:
            return iter(self._resident_blocks)
        return (self._subtract_levels(block, self.fitted_levels) for _, block in self.blocks)

    def subtract_level(self, level: CodebookLevel) -> None:
        self.fitted_levels.append(level)
        if self._resident_blocks is not None:
            self._resident_blocks = [self._subtract_levels(block, [level]) for block in self._resident_blocks]

    def _subtract_levels(self, block: VectorBlock, levels: Sequence[CodebookLevel]) -> VectorBlock:
        for level in levels:
            block = subtract_centroids(block, level, find_nearest_centroids(block, level, self.cosine_weight))
        return block


@dataclass(frozen=True)
class KMeans:
    """Clusters `points`. Centroids are initialized from the rows of `init_sample`, which must be a single block."""

    points: ResidualBlocks
    init_sample: ResidualBlocks
    num_clusters: int
    padded_num_clusters: int
    rng: np.random.Generator

    @property
    def device_mesh(self) -> Mesh:
        return self.points.blocks.mesh

    def fit_centroids(
        self, iterations: int, report_progress: Callable[[int], None], centroids: np.ndarray | None = None
    ) -> Float[np.ndarray, "centroid dim"]:
        """Run Lloyd's algorithm from `centroids`, or from a k-means++ initialization."""
        weight, dim = self.points.cosine_weight, self.points.blocks.vectors.shape[1]
        counts = np.zeros(self.num_clusters, np.int64)
        sums = np.zeros((2 if weight else 1, self.num_clusters, dim))
        if centroids is None:
            centroids = self.init_centroids(np.zeros((self.num_clusters, dim)), counts == 0)
        labels: dict[int, jax.Array] = {}
        for iteration in range(1, iterations + 1):
            changed = False
            for count_change, sum_change in self._run_assignment_pass(centroids, labels):
                counts += count_change[: self.num_clusters]
                sums += sum_change[:, : self.num_clusters]
                changed = changed or bool(count_change.any() or sum_change.any())
            if not changed:
                report_progress(iterations - iteration + 1)
                break
            sums[:, counts == 0] = 0  # Clear the rounding error left in empty clusters.
            centroids = self.init_centroids(compute_centroids(counts, sums, weight), counts == 0)
            report_progress(1)
        return centroids.astype(np.float32)

    def init_centroids(self, centroids: np.ndarray, is_empty: Bool[np.ndarray, " centroid"]) -> np.ndarray:
        """Initialize the centroids where `is_empty` is True by greedy k-means++, given the other centroids."""
        if not is_empty.any():
            return centroids
        (block,), weight = self.init_sample, self.init_sample.cosine_weight
        level = make_device_level(centroids, self.padded_num_clusters, self.device_mesh, ~is_empty)
        cost = compute_min_distances(block, level, weight)
        centroids = centroids.copy()
        for index in np.flatnonzero(is_empty):
            # Sample for valid rows only: the padding depends on the mesh and must not affect the random stream.
            noise = self.rng.gumbel(size=(self.init_sample.blocks.row_count, NUM_INIT_TRIALS)).astype(np.float32)
            gumbel = shard_host_array(pad_rows(noise, len(cost)), self.device_mesh, "points")
            centroid, cost = _sample_centroid(block, cost, gumbel, weight)
            centroids[index] = gather_array(centroid)
        return centroids

    def compute_inertia(self, centroids: np.ndarray) -> float:
        """Return the sum of every point's distance to its nearest centroid."""
        level = make_device_level(centroids, self.padded_num_clusters, self.device_mesh)
        costs = (compute_min_distances(block, level, self.points.cosine_weight) for block in self.points)
        return sum(float(gather_array(cost).sum(dtype=np.float64)) for cost in costs)

    def _run_assignment_pass(self, centroids: np.ndarray, labels: dict[int, jax.Array]) -> Iterator[list[np.ndarray]]:
        """Update each block's `labels` and yield the change in the clusters' counts and sums."""
        level = make_device_level(centroids, self.padded_num_clusters, self.device_mesh)
        weight, mesh, pending = self.points.cosine_weight, self.device_mesh, deque[ClusterStats]()
        for index, block in enumerate(self.points):
            if index not in labels:
                labels[index] = shard_host_array(np.full(len(block.x), NO_CLUSTER, np.int32), mesh, "points")
            labels[index], change = _reassign_labels(block, labels[index], level, weight, mesh)
            pending.append(change)
            # Dispatching one block ahead keeps the devices busy; more would accumulate streamed blocks in memory.
            if len(pending) > 1:
                yield [np.asarray(part) for part in pending.popleft()]
        yield [np.asarray(part) for part in pending.popleft()]


@partial(jax.jit, static_argnames="weight")
def _sample_centroid(
    block: VectorBlock, cost: Float[Array, " row"], gumbel: Float[Array, "row trial"], weight: float
) -> tuple[Float[Array, " dim"], Float[Array, " row"]]:
    """Sample rows in proportion to `cost`, and return the one that reduces the total most, with the new costs."""
    # Before the first centroid every cost is infinite, and sampling is uniform.
    logits = jnp.where(jnp.isinf(cost), 0.0, jnp.log(cost))
    candidates = block.x[(logits[:, None] + gumbel).argmax(axis=0)]
    level = CodebookLevel(candidates, jnp.ones(len(candidates), bool))
    candidate_costs = jnp.minimum(cost[:, None], compute_distances(block, level, weight))
    best = candidate_costs.sum(axis=0).argmin()
    return candidates[best], candidate_costs[:, best]


@partial(jax.jit, static_argnames=("weight", "mesh"))
def _reassign_labels(
    block: VectorBlock, old_labels: Int[Array, " row"], level: CodebookLevel, weight: float, mesh: Mesh
) -> tuple[Int[Array, " row"], ClusterStats]:
    """Return the new labels, and the resulting change in the clusters' counts and sums."""
    row_spec, replicated_spec = get_named_sharding(mesh, "points").spec, get_named_sharding(mesh).spec
    in_specs, out_specs = (row_spec, row_spec, replicated_spec), (row_spec, replicated_spec)

    @partial(jax.shard_map, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    def reassign_shard(block: VectorBlock, old_labels: Array, level: CodebookLevel) -> tuple[Array, ClusterStats]:
        new_labels = jnp.where(block.is_valid, find_nearest_centroids(block, level, weight), NO_CLUSTER)
        update = _compute_stats_update(block, old_labels, new_labels, len(level.is_valid), weight)
        return new_labels, jax.lax.psum(update, LOGICAL_AXIS_RULES["points"])

    return reassign_shard(block, old_labels, level)


def _compute_stats_update(
    block: VectorBlock, old_labels: Int[Array, " row"], new_labels: Int[Array, " row"], num_slots: int, weight: float
) -> ClusterStats:
    """Return the change in the clusters' counts and sums, visiting only the relabeled rows, one tile at a time."""
    is_changed = old_labels != new_labels
    num_changed = is_changed.sum()
    (changed_rows,) = jnp.nonzero(is_changed, size=len(is_changed))

    def add_tile(tile: Array, totals: ClusterStats) -> ClusterStats:
        rows = jax.lax.dynamic_slice_in_dim(changed_rows, tile * TILE_ROWS, TILE_ROWS)
        slot = jnp.arange(num_slots)[:, None]
        sign = (new_labels[rows] == slot).astype(jnp.int32) - (old_labels[rows] == slot)
        sign *= tile * TILE_ROWS + jnp.arange(TILE_ROWS) < num_changed
        coefficients = [sign, sign * compute_inverse_norms(block.norm[rows])] if weight else [sign]
        counts, sums = totals
        counts += sign.sum(axis=1, dtype=jnp.int32)
        return counts, sums + jnp.dot(jnp.stack(coefficients, dtype=jnp.float32), block.x[rows], precision="highest")

    sums = jnp.zeros((2 if weight else 1, num_slots, block.x.shape[1]), jnp.float32)
    return jax.lax.fori_loop(0, -(-num_changed // TILE_ROWS), add_tile, (jnp.zeros(num_slots, jnp.int32), sums))
