"""Residual k-means against scikit-learn and faiss: fit on all points, then encode all points.

All libraries start from the same NumPy array, and the baseline is the fastest library and algorithm in this
run. On large inputs jaxmem by default runs the first half of its iterations on a subsample, so there are two
cases: that default, and all iterations on all points, as in the baselines. A third result calls scikit-learn
twice to reproduce jaxmem's schedule. Reconstruction errors must agree in every case.

Both baselines depend on the OpenBLAS kernel, which `details` records. An OPENBLAS_CORETYPE older than the CPU
slows scikit-learn; if it is unset, the OpenBLAS inside faiss may not recognize a new processor.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_info

from benchmarks.common import Options, Phase, Result, Timing, compare_timings, measure_function
from jaxmem.sid.codebook import WARM_START_ROWS_PER_CENTROID, fit_codebook

ITERATIONS = 20
REPEATS = 2
ERROR_TOLERANCE = 0.005

Clustering = tuple[np.ndarray, np.ndarray]  # The centroids, and each row's label.


def run_benchmarks(options: Options) -> Iterator[Result]:
    yield from _run_cases(138_243, 1_024, (48, 16, 8, 8))
    yield from _run_cases(20_000, 384, (64, 32, 16))


def _run_cases(row_count: int, dim: int, levels: tuple[int, ...]) -> Iterator[Result]:
    x = _generate_unit_vectors(row_count, dim)

    def measure_fit(fit_fn: Callable[[], list[Clustering]]) -> Timing:
        timing = measure_function(lambda: fit_fn, REPEATS)
        return timing._replace(value=_compute_reconstruction_error(x, timing.value))

    baseline_timings = {
        name: measure_fit(partial(_fit_residual_levels, cluster_fn, x, levels))
        for name, cluster_fn in BASELINES.items()
    }
    baseline_error, sample_size = min(baseline_timings.values()).value, WARM_START_ROWS_PER_CENTROID * max(levels)
    blas_kernels = {
        Path(pool["filepath"]).parent.name: pool["architecture"] for pool in threadpool_info() if "architecture" in pool
    }

    for use_subsample in (True, False) if 4 * sample_size <= row_count else (False,):
        jaxmem_timing = measure_fit(partial(_fit_jaxmem, x, levels, 0.0, use_subsample))
        if jaxmem_timing.value > baseline_error * (1 + ERROR_TOLERANCE):
            raise AssertionError(
                f"jaxmem's error is {jaxmem_timing.value:.5f}; the fastest baseline's is {baseline_error:.5f}."
            )
        details: dict[str, Any] = {"errors": (jaxmem_timing.value, baseline_error), "blas_kernels": blas_kernels}
        baseline_groups = [baseline_timings]
        if use_subsample:
            # No baseline supports the weighted distance.
            details["weighted"] = measure_fit(partial(_fit_jaxmem, x, levels, 0.5, True))
            two_phase_fit = partial(
                _fit_residual_levels, partial(_fit_scikit_learn_two_phase, sample_size=sample_size), x, levels
            )
            baseline_groups.append({"scikit-learn, called twice to follow our schedule": measure_fit(two_phase_fit)})
        # Each iteration computes distances for its rows, and encoding takes one more pass.
        fit_rows = ITERATIONS // 2 * (row_count + sample_size) if use_subsample else ITERATIONS * row_count
        scored_rows = fit_rows + row_count
        phases = [Phase(2 * scored_rows * dim * num_clusters, 4 * scored_rows * dim) for num_clusters in levels]
        schedule = "our first half on a sample (the default)" if use_subsample else "all on all points"
        case = f"{row_count:,} x {dim:,}, levels {levels}, Euclidean, {ITERATIONS} iterations, {schedule}"
        for baseline_group in baseline_groups:
            yield compare_timings(
                "kmeans", case, {"float32": jaxmem_timing}, baseline_group, lambda _, phases=phases: phases, **details
            )


def _generate_unit_vectors(row_count: int, dim: int) -> np.ndarray:
    """Generate unit vectors whose variance decays as 1 / rank along random axes, as in text embeddings."""
    rng = np.random.default_rng(0)
    axes, _ = np.linalg.qr(rng.standard_normal((dim, dim)))
    scaled_axes = (axes / np.sqrt(np.arange(1, dim + 1))[:, None]).astype(np.float32)
    x = rng.standard_normal((row_count, dim), np.float32) @ scaled_axes
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def _fit_jaxmem(x: np.ndarray, levels: tuple[int, ...], weight: float, use_subsample: bool) -> list[Clustering]:
    codebook = fit_codebook(x, levels, weight, ITERATIONS, start_on_sample=use_subsample)
    return list(zip(codebook.centres, codebook.encode(x).T, strict=True))


def _fit_residual_levels(
    cluster_fn: Callable[[np.ndarray, int, int], Clustering], x: np.ndarray, levels: tuple[int, ...]
) -> list[Clustering]:
    residual, clusterings = x.copy(), []
    # With a single seed, each level would be initialized from the rows that the previous level fits best.
    for seed, num_clusters in enumerate(levels):
        centroids, labels = cluster_fn(residual, num_clusters, seed)
        clusterings.append((centroids, labels))
        if len(clusterings) < len(levels):
            for start in range(0, len(x), 256):  # Cache-sized chunks are faster than one subtraction.
                residual[start : start + 256] -= centroids[labels[start : start + 256]]
    return clusterings


def _fit_scikit_learn(
    x: np.ndarray,
    num_clusters: int,
    seed: int,
    algorithm: str = "lloyd",
    init: str | np.ndarray = "random",
    iterations: int = ITERATIONS,
) -> Clustering:
    # Random initialization without a copy is the fastest setting; k-means++ on all points takes seconds.
    model = KMeans(
        num_clusters,
        init=init,
        n_init=1,
        max_iter=iterations,
        tol=0,
        copy_x=False,
        algorithm=algorithm,
        random_state=seed,
    ).fit(x)
    return model.cluster_centers_, model.labels_


def _fit_scikit_learn_two_phase(x: np.ndarray, num_clusters: int, seed: int, sample_size: int) -> Clustering:
    # The rows of `x` are in random order, so a prefix is a random sample.
    initial_centroids, _ = _fit_scikit_learn(x[:sample_size], num_clusters, seed, iterations=ITERATIONS // 2)
    return _fit_scikit_learn(x, num_clusters, seed, init=initial_centroids, iterations=ITERATIONS // 2)


def _fit_faiss(x: np.ndarray, num_clusters: int, seed: int) -> Clustering:
    model = faiss.Kmeans(
        x.shape[1],
        num_clusters,
        niter=ITERATIONS,
        max_points_per_centroid=len(x),
        check_input_data_for_NaNs=False,
        seed=seed,
    )
    model.train(x)
    return np.asarray(model.centroids), model.assign(x)[1]


def _compute_reconstruction_error(x: np.ndarray, clusterings: list[Clustering]) -> float:
    """Return the mean squared reconstruction error."""
    residual = x.copy()
    for centroids, labels in clusterings:
        residual -= centroids[labels]
    return float(np.einsum("rd,rd->r", residual, residual).mean(dtype=np.float64))


BASELINES: dict[str, Callable[[np.ndarray, int, int], Clustering]] = {
    "scikit-learn (lloyd)": _fit_scikit_learn,
    "scikit-learn (elkan)": partial(_fit_scikit_learn, algorithm="elkan"),
    "faiss": _fit_faiss,
}
