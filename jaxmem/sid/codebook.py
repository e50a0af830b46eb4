"""The residual k-means codebook that maps vectors to SIDs."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxmem.distributed.hosts import gather_array
from jaxmem.distributed.sharding import make_mesh
from jaxmem.errors import InputError, validate_format_version
from jaxmem.sid.blocks import BlockLoader, VectorSource, validate_vectors
from jaxmem.sid.distance import (
    CodebookLevel,
    find_nearest_centroids,
    get_padded_level_sizes,
    make_device_level,
    subtract_centroids,
)
from jaxmem.sid.kmeans import KMeans, ResidualBlocks
from jaxmem.sid.space import SidSpace
from jaxmem.utils.atomic_io import atomic_write

FORMAT_NAME = "jaxmem-codebook"
FORMAT_VERSION = "1"

# Per device. A fit visits each block once per iteration, so larger blocks mean fewer calls.
FIT_BLOCK_BYTES = 2**26
DEFAULT_RESIDENT_BYTES = 2**32

# k-means++ draws from a sample of this many rows, or of this many per centroid if that is larger.
MIN_INIT_ROWS = 2048
INIT_ROWS_PER_CENTROID = 16

# Early iterations move the centroids by more than the sampling noise, so the first half of the iterations use this many
# rows per centroid, if that is at most a quarter of all rows.
WARM_START_ROWS_PER_CENTROID = 256


@dataclass(frozen=True, eq=False)
class Codebook:
    """A residual quantizer with the distance `(1 - weight) * |x - c|^2 + weight * (1 - cos(x, c))`.

    Args:
        centres: One matrix of centroids per level, of shape [level size, dim]. Stored as read-only float32.
        weight: The weight of the cosine term, from 0 (Euclidean) to 1 (spherical).

    Raises:
        InputError: If the centroids are not finite matrices of one dimension, or `weight` is out of range.

    >>> codebook = Codebook((np.array([[0.0], [10.0]]), np.array([[-1.0], [1.0]])), weight=0.0)
    >>> codebook.encode(np.array([[8.5]])).tolist()
    [[1, 0]]
    >>> codebook.decode([[1, 0]]).tolist()
    [[9.0]]
    """

    centres: tuple[Float[np.ndarray, "_centroid dim"], ...]
    weight: float

    def __post_init__(self) -> None:
        centroids = tuple(np.array(level, np.float32, order="C") for level in self.centres)
        shapes = [list(level.shape) for level in centroids]
        if not shapes or any(len(shape) != 2 or 0 in shape or shape[1] != shapes[0][1] for shape in shapes):
            raise InputError(f"centres must be one or more matrices of one dimension, not of shapes {shapes}")
        for level_number, level in enumerate(centroids, 1):
            if not np.isfinite(level).all():
                raise InputError(f"centres: level {level_number} contains NaN or infinity")
            level.flags.writeable = False  # The fingerprint is cached.
        object.__setattr__(self, "centres", centroids)
        object.__setattr__(self, "weight", _validate_weight(self.weight))

    @property
    def embedding_dim(self) -> int:
        return self.centres[0].shape[1]

    @cached_property
    def space(self) -> SidSpace:
        """The SID space, whose fingerprint is a hash of the centroids and the weight."""
        levels = tuple(len(level) for level in self.centres)
        digest = hashlib.sha256(repr((levels, self.embedding_dim, self.weight)).encode())
        for level in self.centres:
            digest.update(level.astype("<f4").tobytes())
        return SidSpace(levels, digest.hexdigest()[:16])

    def encode(self, x: VectorSource, *, mesh: Mesh | None = None) -> Int[np.ndarray, "row level"]:
        """Encode vectors by choosing, at each level, the centroid nearest to the residual.

        Args:
            x: Vectors of shape [rows, dim], as a NumPy array, a JAX array or a TensorStore.
            mesh: The mesh over which rows are sharded. Defaults to all devices.

        Returns:
            int32 codes of shape [rows, levels].

        Raises:
            InputError: If `x` has the wrong type or shape, or a row that is not finite.
        """
        return self.quantise(x, mesh=mesh)[0]

    def quantise(
        self, x: VectorSource, *, mesh: Mesh | None = None
    ) -> tuple[Int[np.ndarray, "row level"], Float[np.ndarray, "row level"]]:
        """Encode vectors and compute their reconstruction errors.

        Args:
            x: Vectors of shape [rows, dim], as a NumPy array, a JAX array or a TensorStore.
            mesh: The mesh over which rows are sharded. Defaults to all devices.

        Returns:
            The codes, and each row's squared reconstruction error after each level, both of shape [rows, levels].

        Raises:
            InputError: If `x` has the wrong type or shape, or a row that is not finite.
        """
        blocks = BlockLoader(validate_vectors(x, self.embedding_dim), mesh or make_mesh())
        levels = self.make_device_levels(blocks)
        codes = np.empty((blocks.row_count, len(levels)), np.int32)
        errors = np.empty(codes.shape, np.float32)
        for span, block in blocks:
            num_rows = span.stop - span.start
            for depth, level in enumerate(levels):
                level_codes = find_nearest_centroids(block, level, self.weight)
                block = subtract_centroids(block, level, level_codes)
                codes[span, depth] = gather_array(level_codes)[:num_rows]
                errors[span, depth] = gather_array(block.norm)[:num_rows] ** 2
        return codes, errors

    def decode(self, codes: Int[np.ndarray, "row level"]) -> Float[np.ndarray, "row dim"]:
        """Reconstruct vectors as the sum of their centroids.

        Args:
            codes: Integers of shape [rows, levels].

        Returns:
            float32 vectors of shape [rows, dim].

        Raises:
            InputError: If `codes` has the wrong shape or dtype, or a code outside its level.
        """
        codes = self.validate_codes(codes)
        x = np.zeros((len(codes), self.embedding_dim), np.float32)
        for level, level_codes in zip(self.centres, codes.T, strict=True):
            x += level[level_codes]
        return x

    def validate_codes(self, codes: Int[np.ndarray, "row level"]) -> Int[np.ndarray, "row level"]:
        """Check that each row of `codes` is a SID of this codebook, and return them as an array."""
        codes, levels = np.asarray(codes), list(self.space.levels)
        if codes.shape[1:] != (len(levels),) or not np.issubdtype(codes.dtype, np.integer):
            received = f"{codes.dtype} {list(codes.shape)}"
            raise InputError(f"codes must be integers of shape [rows, {len(levels)}], not {received}")
        invalid_rows = np.flatnonzero(((codes < 0) | (codes >= levels)).any(axis=1))
        if invalid_rows.size:
            row = invalid_rows[0]
            raise InputError(f"codes: row {row} is {codes[row].tolist()}, outside levels {levels}")
        return codes

    def make_device_levels(self, blocks: BlockLoader) -> list[CodebookLevel]:
        """Copy the centroids to the mesh of `blocks`."""
        sizes = get_padded_level_sizes(self.space.levels, blocks)
        return [make_device_level(level, size, blocks.mesh) for level, size in zip(self.centres, sizes, strict=True)]

    def save(self, path: str | Path) -> None:
        """Write the codebook atomically as a safetensors file.

        Args:
            path: The output file.

        Raises:
            InputError: If the file cannot be written.
        """
        tensors = {f"centres.{depth}": level for depth, level in enumerate(self.centres)}
        metadata = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "weight": repr(self.weight)}
        with atomic_write(Path(path)) as temporary_path:
            save_file(tensors, temporary_path, metadata | {"fingerprint": self.space.fingerprint})

    @classmethod
    def load(cls, path: str | Path) -> "Codebook":
        """Read a codebook written by `save`.

        Args:
            path: The safetensors file.

        Returns:
            The codebook.

        Raises:
            InputError: If the file is missing or damaged, or has another format or a newer version.
        """
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT_NAME:
                    raise InputError(f"its format is {metadata.get('format')!r}, expected {FORMAT_NAME!r}")
                validate_format_version("its header", metadata.get("version"), FORMAT_VERSION)
                centroids = tuple(file.get_tensor(f"centres.{depth}") for depth in range(len(file.keys())))
            codebook = cls(centroids, float(metadata["weight"]))
            if codebook.space.fingerprint != metadata["fingerprint"]:
                raise InputError("its centroids do not match its fingerprint")
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{path}: cannot read a codebook: {error}") from error
        return codebook


def fit_codebook(
    x: VectorSource,
    levels: Sequence[int] = (48, 16, 8, 8),
    weight: float = 0.5,
    iterations: int = 20,
    restarts: int = 1,
    *,
    seed: int = 0,
    mesh: Mesh | None = None,
    max_points_per_centre: int | None = None,
    start_on_sample: bool = True,
    resident_bytes: int = DEFAULT_RESIDENT_BYTES,
    on_progress: Callable[[int, int], None] | None = None,
) -> Codebook:
    """Fit a codebook by residual k-means: each level clusters the residuals of the previous levels.

    Args:
        x: Vectors of shape [rows, dim], as a NumPy array, a JAX array or a TensorStore.
        levels: The number of centroids at each level.
        weight: The weight of the cosine term in the distance, from 0 (Euclidean) to 1 (spherical).
        iterations: The maximum number of Lloyd iterations per run. A run stops when no row changes cluster.
        restarts: The number of runs per level. The run with the lowest total distance is kept.
        seed: The seed of the initialization and of all sampling.
        mesh: The mesh over which rows are sharded. Defaults to all devices.
        max_points_per_centre: If set, fit each level on a random sample of this many rows per centroid.
        start_on_sample: Whether to run the first half of the iterations on a sample if `x` is large.
        resident_bytes: The vectors stay in device memory if they take at most this many bytes per device. Otherwise
            each iteration streams them from `x`.
        on_progress: Called with (completed iterations, total iterations).

    Returns:
        The fitted codebook.

    Raises:
        InputError: If an argument is out of range, or `x` is empty, not a matrix, or has a row that is not finite.
    """
    x, weight, mesh = validate_vectors(x), _validate_weight(weight), mesh or make_mesh()
    if not isinstance(levels, Sequence | np.ndarray) or not all(isinstance(size, Integral) for size in levels):
        raise InputError(f"levels must be a list of integers, not {levels!r}")
    levels = SidSpace(tuple(levels)).levels
    _validate_integers(1, iterations=iterations, restarts=restarts)
    _validate_integers(0, seed=seed, resident_bytes=resident_bytes)
    if max_points_per_centre is not None:
        _validate_integers(1, max_points_per_centre=max_points_per_centre)
    if x.shape[0] == 0:
        raise InputError("vectors: there are no rows to fit a codebook on")

    completed, total = 0, len(levels) * restarts * iterations

    def report_progress(steps: int) -> None:
        nonlocal completed
        completed += steps
        if on_progress:
            on_progress(completed, total)

    rng = np.random.default_rng(seed)
    all_blocks = BlockLoader(x, mesh, block_bytes=FIT_BLOCK_BYTES)

    def sample_rows(num_rows: int) -> np.ndarray | None:
        return np.sort(rng.choice(x.shape[0], num_rows, replace=False)) if num_rows < x.shape[0] else None

    def make_residuals(blocks: BlockLoader, fitted_levels: Sequence[CodebookLevel] = ()) -> ResidualBlocks:
        return ResidualBlocks(blocks, weight, blocks.bytes_per_device <= resident_bytes, fitted_levels)

    if max_points_per_centre is None:
        points = make_residuals(all_blocks)
    else:
        for _ in all_blocks:  # Loading validates every row; a sample could miss an invalid one.
            pass
    init_rows = sample_rows(max(MIN_INIT_ROWS, INIT_ROWS_PER_CENTROID * max(levels)))
    init_sample = ResidualBlocks(BlockLoader(x, mesh, init_rows, block_bytes=math.inf), weight, resident=True)
    num_warm_start_rows, warm_start_points = WARM_START_ROWS_PER_CENTROID * max(levels), None
    if start_on_sample and max_points_per_centre is None and 4 * num_warm_start_rows <= all_blocks.row_count:
        warm_start_points = make_residuals(BlockLoader(x, mesh, sample_rows(num_warm_start_rows), FIT_BLOCK_BYTES))

    def run_kmeans(kmeans: KMeans) -> np.ndarray:
        if warm_start_points is None:
            return kmeans.fit_centroids(iterations, report_progress)
        initial_centroids = replace(kmeans, points=warm_start_points).fit_centroids(iterations // 2, report_progress)
        return kmeans.fit_centroids(iterations - iterations // 2, report_progress, initial_centroids)

    centroids, padded_sizes = [], get_padded_level_sizes(levels, all_blocks)
    for depth, (size, padded_size) in enumerate(zip(levels, padded_sizes, strict=True), 1):
        if max_points_per_centre is not None:
            rows = sample_rows(max_points_per_centre * size)
            points = make_residuals(BlockLoader(x, mesh, rows, FIT_BLOCK_BYTES), init_sample.fitted_levels)
        kmeans = KMeans(points, init_sample, size, padded_size, rng)
        candidates = [run_kmeans(kmeans) for _ in range(restarts)]
        centroids.append(min(candidates, key=kmeans.compute_inertia) if restarts > 1 else candidates[0])
        if depth < len(levels):
            level = make_device_level(centroids[-1], padded_size, mesh)
            for residuals in filter(None, (points, init_sample, warm_start_points)):
                residuals.subtract_level(level)
    return Codebook(tuple(centroids), weight)


def _validate_weight(weight: float) -> float:
    if not isinstance(weight, Real) or not 0 <= weight <= 1:
        raise InputError(f"weight must be a number from 0 (Euclidean) to 1 (spherical), not {weight!r}")
    return float(weight)


def _validate_integers(minimum: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Integral) or value < minimum:
            raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
