"""k-means compared with float64 NumPy, and on degenerate inputs."""

import jax
import numpy as np
import pytest

from jaxmem.sid import distance, kmeans
from jaxmem.sid.blocks import BlockLoader
from jaxmem.sid.codebook import fit_codebook
from jaxmem.sid.kmeans import KMeans, ResidualBlocks

# Most tests share one shape, and so their compiled programs.
NUM_ROWS, DIM, NUM_CLUSTERS = 700, 12, 6


def make_points(seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(0.3, 1.0, (NUM_ROWS, DIM)) * rng.uniform(0.3, 2.0, (NUM_ROWS, 1))).astype(np.float32)


def normalize_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def compute_distances(x, centroids, weight):
    x, centroids = x.astype(np.float64), centroids.astype(np.float64)
    squared = ((x[:, None] - centroids) ** 2).sum(axis=-1)
    return (1 - weight) * squared + weight * (1 - normalize_rows(x) @ normalize_rows(centroids).T)


def compute_centroid(members, weight):
    members = members.astype(np.float64)
    if weight == 0:
        return members.mean(axis=0)
    total, directions = members.sum(axis=0), normalize_rows(members).sum(axis=0)
    direction = normalize_rows(total)
    radius = max(direction @ total / len(members), 1e-6)
    for _ in range(6):
        direction = normalize_rows(2 * (1 - weight) * radius * total + weight * directions)
        radius = max(direction @ total / len(members), 1e-6)
    return radius * direction


def run_kmeans(initial_centroids, x, weight, iterations, mesh, monkeypatch):
    """Run k-means from the given centroids over three blocks, the last of which is padded."""
    init_centroids = KMeans.init_centroids
    monkeypatch.setattr(
        KMeans,
        "init_centroids",
        lambda self, centroids, is_empty: (
            initial_centroids if is_empty.all() else init_centroids(self, centroids, is_empty)
        ),
    )
    blocks = ResidualBlocks(BlockLoader(x, mesh, block_bytes=256 * DIM * 4), weight, resident=True)
    sample = ResidualBlocks(BlockLoader(x, mesh), weight, resident=True)
    return KMeans(blocks, sample, NUM_CLUSTERS, NUM_CLUSTERS, np.random.default_rng(0)).fit_centroids(
        iterations, lambda _: None
    )


@pytest.mark.parametrize("weight", [0.0, 0.3, 1.0])
def test_iterations_equal_float64_lloyd(weight, one_device, monkeypatch):
    x = make_points()
    expected = x[:NUM_CLUSTERS]
    for _ in range(8):
        labels = compute_distances(x, expected, weight).argmin(axis=1)
        expected = np.stack([compute_centroid(x[labels == code], weight) for code in range(NUM_CLUSTERS)])
    np.testing.assert_allclose(run_kmeans(x[:NUM_CLUSTERS], x, weight, 8, one_device, monkeypatch), expected, atol=1e-5)


def test_empty_clusters_are_reseeded(one_device, monkeypatch):
    x = make_points()
    initial_centroids = x[:NUM_CLUSTERS].copy()
    initial_centroids[2:4] = 1e3
    centroids = run_kmeans(initial_centroids, x, 0.0, 5, one_device, monkeypatch)
    assert len(set(compute_distances(x, centroids, 0.0).argmin(axis=1))) == NUM_CLUSTERS


def test_initialization_finds_small_distant_clusters(one_device):
    """Uniform initialization would miss them, and one iteration could not recover."""
    x = 0.01 * make_points()
    x[: NUM_CLUSTERS - 1] += 10 * np.eye(NUM_CLUSTERS - 1, DIM, dtype=np.float32)
    centroids = fit_codebook(x, (NUM_CLUSTERS,), 0.0, iterations=1, mesh=one_device).centres[0]
    assert compute_distances(x, centroids, 0.0).min(axis=1).max() < 0.1


def test_restarts_keep_lowest_inertia(one_device, monkeypatch):
    x, runs, fit_centroids = make_points(), [], KMeans.fit_centroids

    def record_run(*args):
        runs.append(fit_centroids(*args))
        return runs[-1]

    monkeypatch.setattr(KMeans, "fit_centroids", record_run)
    selected = fit_codebook(x, (NUM_CLUSTERS,), 0.3, iterations=2, restarts=7, mesh=one_device).centres[0]
    best = np.argmin([compute_distances(x, centroids, 0.3).min(axis=1).sum() for centroids in runs])
    assert 0 < best < 6
    np.testing.assert_array_equal(selected, runs[best])


@pytest.mark.parametrize("weight", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("kind", ["identical", "zero", "some zero", "three values"])
def test_fewer_distinct_rows_than_centroids(kind, weight, one_device):
    x = make_points()
    x = {
        "identical": np.tile(x[0], (NUM_ROWS, 1)),
        "zero": 0 * x,
        "some zero": np.tile(x[0], (NUM_ROWS, 1)) * (np.arange(NUM_ROWS) % 2)[:, None],
        "three values": x[np.arange(NUM_ROWS) % 3],
    }[kind]
    codebook = fit_codebook(x, (NUM_CLUSTERS, NUM_CLUSTERS), weight, mesh=one_device)
    assert all(np.isfinite(level).all() for level in codebook.centres)
    if (kind, weight) != ("some zero", 1.0):  # A zero vector has the same cosine distance to every centroid.
        np.testing.assert_allclose(codebook.decode(codebook.encode(x, mesh=one_device)), x, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 4])
def test_fewer_rows_than_centroids(rows, one_device):
    x = make_points()[:rows]
    codebook = fit_codebook(x, (NUM_CLUSTERS, 3), 0.3, mesh=one_device)
    assert codebook.space.levels == (NUM_CLUSTERS, 3)
    np.testing.assert_allclose(codebook.decode(codebook.encode(x, mesh=one_device)), x, atol=1e-4)


@pytest.mark.parametrize("weight", [0.0, 0.3])
def test_large_common_offset(weight, one_device):
    """At this offset float32 rounds |x|² to a multiple of 128, and the clusters are 3 apart."""
    labels = np.arange(NUM_ROWS) % NUM_CLUSTERS
    x = (1e4 + 2 * np.eye(NUM_CLUSTERS, DIM)[labels] + 0.05 * make_points()).astype(np.float32)
    codebook = fit_codebook(x, (NUM_CLUSTERS,), weight, mesh=one_device)
    codes = codebook.encode(x, mesh=one_device)
    means = np.stack([compute_centroid(x[labels == cluster], weight) for cluster in range(NUM_CLUSTERS)])
    np.testing.assert_allclose(codebook.decode(codes), means[labels], atol=0.03, rtol=0)


def test_counts_past_float32_integers(one_device):
    """A float32 running sum of ones saturates at 2^24, which would move this centroid by a tenth."""
    x = np.broadcast_to(np.float32(1), (2**24 + 2**21 + 1, 1))
    blocks = ResidualBlocks(BlockLoader(x, one_device), 0.0, resident=False)
    sample = ResidualBlocks(BlockLoader(x[:1], one_device), 0.0, resident=True)
    assert KMeans(blocks, sample, 1, 1, np.random.default_rng(0)).fit_centroids(1, lambda _: None) == 1.0


def test_more_centroids_than_unroll_limit(one_device):
    x, size = make_points(), distance.MAX_UNROLLED_CENTROIDS + 1
    codebook = fit_codebook(x, (size,), 0.0, iterations=2, mesh=one_device)
    expected = compute_distances(x, codebook.centres[0], 0.0).argmin(axis=1)
    np.testing.assert_array_equal(codebook.encode(x, mesh=one_device)[:, 0], expected)


def test_step_lowers_for_tpu_at_full_precision(eight_devices):
    ((_, block),) = BlockLoader(make_points(), eight_devices)
    level = distance.make_device_level(make_points()[:NUM_CLUSTERS], NUM_CLUSTERS, eight_devices)
    labels = jax.ShapeDtypeStruct(block.norm.shape, np.int32, sharding=block.norm.sharding)
    with jax.default_matmul_precision("default"):
        exported = jax.export.export(kmeans._reassign_labels, platforms=["tpu"])(
            block, labels, level, 0.5, eight_devices
        )
    matmuls = [line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line]
    assert matmuls
    assert all("HIGHEST" in line for line in matmuls)
