"""Metrics of a codebook's reconstruction error and SID usage."""

from typing import TypedDict

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from jaxmem.distributed.hosts import gather_array
from jaxmem.distributed.sharding import make_mesh, shard_host_array
from jaxmem.errors import InputError
from jaxmem.sid.blocks import BlockLoader, VectorSource, pad_rows, validate_vectors
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.distance import subtract_centroids


class CodebookMetrics(TypedDict):
    """The last three keys describe the assigned SIDs; the others describe the codes before collision resolution."""

    rows: int
    levels: list[int]
    weight: float
    reconstruction_error: float  # Mean squared error after the last level.
    error_per_level: list[float]
    use_per_level: list[float]  # Fraction of each level's codes in use.
    entropy_per_level: list[float]  # In bits.
    joint_entropy: float
    icr: float  # Joint entropy / sum of the level entropies; 1 if the levels are independent.
    leaves_used: int  # Number of distinct SIDs.
    leaf_occupancy: float  # Fraction of the SID space in use.
    largest_leaf: int  # Most rows with one SID.
    collisions: int  # rows - leaves_used.
    rows_moved: int  # Rows whose assigned SID differs from their encoded SID.
    placed_leaf_occupancy: float
    placed_reconstruction_error: float


def diagnose(
    codebook: Codebook, x: VectorSource, addresses: Int[np.ndarray, "row level"], *, mesh: Mesh | None = None
) -> CodebookMetrics:
    """Compute a codebook's reconstruction and usage metrics.

    Args:
        codebook: The codebook.
        x: Vectors of shape [rows, dim], as a NumPy array, a JAX array or a TensorStore.
        addresses: The assigned SID codes of shape [rows, levels], as returned by `place`.
        mesh: The mesh over which rows are sharded. Defaults to all devices.

    Returns:
        A JSON-serializable dictionary. `rows_moved` and the keys that start with `placed_` describe `addresses`. The
            others describe the encoded SIDs, since resolving collisions would overstate the codebook's quality.

    Raises:
        InputError: If `x` or `addresses` is invalid or empty, or they differ in length.
    """
    x, mesh = validate_vectors(x, codebook.embedding_dim), mesh or make_mesh()
    addresses, space = codebook.validate_codes(addresses), codebook.space
    if len(addresses) != x.shape[0] or len(addresses) == 0:
        raise InputError(f"cannot diagnose {x.shape[0]:,} vectors with {len(addresses):,} addresses")

    codes, errors = codebook.quantise(x, mesh=mesh)
    error_per_level = errors.mean(axis=0, dtype=np.float64).tolist()
    code_counts = [np.bincount(level, minlength=size) for level, size in zip(codes.T, space.levels, strict=True)]
    leaf_sizes = _count_rows_per_leaf(codes, space.levels)
    entropies = [_compute_entropy_bits(counts) for counts in code_counts]
    joint_entropy = _compute_entropy_bits(leaf_sizes)

    moved_rows = np.flatnonzero((addresses != codes).any(axis=1))
    assigned_errors = errors[:, -1].copy()
    moved_blocks = BlockLoader(x, mesh, moved_rows)
    assigned_errors[moved_rows] = _compute_reconstruction_errors(addresses[moved_rows], codebook, moved_blocks)
    return {
        "rows": len(codes),
        "levels": list(space.levels),
        "weight": codebook.weight,
        "reconstruction_error": error_per_level[-1],
        "error_per_level": error_per_level,
        "use_per_level": [float((counts > 0).mean()) for counts in code_counts],
        "entropy_per_level": entropies,
        "joint_entropy": joint_entropy,
        # Levels with zero entropy have no redundancy.
        "icr": joint_entropy / sum(entropies) if any(entropies) else 1.0,
        "leaves_used": len(leaf_sizes),
        "leaf_occupancy": len(leaf_sizes) / space.num_sids,
        "largest_leaf": int(leaf_sizes.max()),
        "collisions": len(codes) - len(leaf_sizes),
        "rows_moved": len(moved_rows),
        "placed_leaf_occupancy": len(_count_rows_per_leaf(addresses, space.levels)) / space.num_sids,
        "placed_reconstruction_error": float(assigned_errors.mean(dtype=np.float64)),
    }


def _count_rows_per_leaf(codes: Int[np.ndarray, "row level"], levels: tuple[int, ...]) -> Int[np.ndarray, " leaf"]:
    return np.unique(np.ravel_multi_index(tuple(codes.T), levels), return_counts=True)[1]


def _compute_entropy_bits(counts: np.ndarray) -> float:
    probabilities = counts[counts > 0] / counts.sum()
    return float((probabilities * np.log2(1 / probabilities)).sum())


def _compute_reconstruction_errors(sid_codes: np.ndarray, codebook: Codebook, blocks: BlockLoader) -> np.ndarray:
    """Return each row's squared distance to the reconstruction from its `sid_codes`."""
    errors = np.empty(blocks.row_count, np.float32)
    levels = codebook.make_device_levels(blocks)
    for span, block in blocks:
        codes = pad_rows(sid_codes[span].astype(np.int32), blocks.rows_per_block)
        for level, level_codes in zip(levels, codes.T, strict=True):
            block = subtract_centroids(block, level, shard_host_array(level_codes, blocks.mesh, "points"))
        errors[span] = gather_array(block.norm)[: span.stop - span.start] ** 2
    return errors
