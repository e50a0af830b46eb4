"""SID assignment, and resolution of collisions between texts that encode to the same SID."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxmem.distributed.hosts import gather_array
from jaxmem.distributed.sharding import make_mesh, shard_host_array
from jaxmem.errors import InputError
from jaxmem.sid.blocks import BlockLoader, VectorSource, pad_rows, validate_vectors
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.distance import compute_relative_distances, subtract_centroids
from jaxmem.sid.space import MAX_NUM_SIDS, SidSpace


def place(
    codebook: Codebook,
    x: VectorSource,
    texts: Sequence[str],
    policy: Literal["separate", "merge"],
    *,
    mesh: Mesh | None = None,
) -> Int[np.ndarray, "row level"]:
    """Assign a SID to each row, resolving collisions according to `policy`.

    Args:
        codebook: The codebook.
        x: Vectors of shape [rows, dim], as a NumPy array, a JAX array or a TensorStore.
        texts: The text of each row.
        policy: With "merge", every row keeps its encoded SID. With "separate", only equal texts share a SID: among
            colliding rows, the one with the lowest reconstruction error keeps it, and the others, in row order, choose
            at each level the nearest centroid that has a free SID below it.
        mesh: The mesh over which rows are sharded. Defaults to all devices.

    Returns:
        int32 codes of shape [rows, levels].

    Raises:
        InputError: If `x` or `policy` is invalid, `x` and `texts` differ in length, or "separate" is given more
            distinct texts than there are SIDs.
    """
    x, mesh = validate_vectors(x, codebook.embedding_dim), mesh or make_mesh()
    if policy not in ("separate", "merge"):
        raise InputError(f"the collision policy must be 'separate' or 'merge', not {policy!r}")
    if len(texts) != x.shape[0]:
        raise InputError(f"there are {x.shape[0]:,} vectors but {len(texts):,} texts")
    if policy == "merge":
        return codebook.encode(x, mesh=mesh)

    first_row: dict[str, int] = {}
    first_occurrence = np.fromiter((first_row.setdefault(text, row) for row, text in enumerate(texts)), np.int64)
    check_capacity(codebook.space, len(first_row))
    codes, errors = codebook.quantise(x, mesh=mesh)

    distinct_rows = np.fromiter(first_row.values(), np.int64)
    rows_by_error = distinct_rows[np.argsort(errors[distinct_rows, -1], kind="stable")]
    flat_indices = np.ravel_multi_index(tuple(codes[rows_by_error].T), codebook.space.levels)
    occupied, first_indices = np.unique(flat_indices, return_index=True)
    moved_rows = np.sort(np.delete(rows_by_error, first_indices))
    codes[moved_rows] = _encode_to_free_sids(codebook, BlockLoader(x, mesh, moved_rows), occupied)
    return codes[first_occurrence]


def assign_unused_sids(
    codebook: Codebook, x: Float[np.ndarray, "row dim"], used_indices: Sequence[int]
) -> Int[np.ndarray, "row level"]:
    """Assign each row a SID that is not among the given flat indices.

    Unused first-level codes are assigned first, so that the model cannot confuse a new entry with one that it was
    trained on. The remaining rows get the nearest free SID.
    """
    space, mesh = codebook.space, make_mesh()
    if len(x) > (num_free := space.num_sids - len(used_indices)):
        raise InputError(f"levels {list(space.levels)} have {num_free:,} unused SIDs, but {len(x):,} are needed")
    occupied, sids_per_first_code = np.asarray(used_indices, np.int64), space.num_sids // space.levels[0]
    unused_first_codes = np.setdiff1d(np.arange(space.levels[0]), occupied // sids_per_first_code)[: len(x)]
    new_indices = unused_first_codes * sids_per_first_code
    remaining_blocks = BlockLoader(x[len(new_indices) :], mesh)
    remaining_codes = _encode_to_free_sids(codebook, remaining_blocks, np.append(occupied, new_indices))
    return np.vstack([np.transpose(np.unravel_index(new_indices, space.levels)), remaining_codes])


def check_capacity(space: SidSpace, distinct_texts: int) -> None:
    """Check that every distinct text can have its own SID.

    Args:
        space: The SID space.
        distinct_texts: The number of distinct texts.

    Raises:
        InputError: If the space is too small. The message suggests level sizes that suffice.
    """
    if distinct_texts <= space.num_sids:
        return
    problem = f"{distinct_texts:,} distinct texts do not fit the {space.num_sids:,} SIDs of {list(space.levels)}"
    if distinct_texts >= MAX_NUM_SIDS:
        raise InputError(f"{problem}, or any levels; use the 'merge' policy")
    levels = list(space.levels)
    while math.prod(levels) < distinct_texts:
        levels[levels.index(min(levels))] *= 2
    if math.prod(levels) >= MAX_NUM_SIDS:
        levels = [8191, 8193]  # The largest space: MAX_NUM_SIDS - 1 SIDs.
    raise InputError(f"{problem}; use levels {levels}, or the 'merge' policy")


def _count_free_sids(space: SidSpace, occupied: Int[np.ndarray, " sid"]) -> list[Int[np.ndarray, "_prefix _code"]]:
    """Return, for each level, the number of free SIDs below each (prefix, code)."""
    free_counts = np.ones(space.num_sids, np.int32)
    free_counts[occupied] = 0
    tables = []
    for size in reversed(space.levels):
        tables.append(free_counts.reshape(-1, size))
        free_counts = tables[-1].sum(axis=1, dtype=np.int32)
    return tables[::-1]


def _encode_to_free_sids(codebook: Codebook, blocks: BlockLoader, occupied: np.ndarray) -> Int[np.ndarray, "row level"]:
    """Encode each row to a distinct SID whose flat index is not in `occupied`."""
    free_counts_by_level = _count_free_sids(codebook.space, occupied)
    codes = np.empty((blocks.row_count, len(free_counts_by_level)), np.int32)
    levels = codebook.make_device_levels(blocks)
    for span, block in blocks:
        prefixes = np.zeros(span.stop - span.start, np.int64)
        for depth, (level, free_counts) in enumerate(zip(levels, free_counts_by_level, strict=True)):
            size = free_counts.shape[1]
            distances = gather_array(compute_relative_distances(block, level, codebook.weight))[: len(prefixes), :size]
            codes[span, depth] = level_codes = _allocate_codes(free_counts, prefixes, distances)
            prefixes = prefixes * size + level_codes
            padded_codes = shard_host_array(pad_rows(level_codes, blocks.rows_per_block), blocks.mesh, "points")
            block = subtract_centroids(block, level, padded_codes)
    return codes


def _allocate_codes(
    free_counts: Int[np.ndarray, "prefix code"],
    prefixes: Int[np.ndarray, " row"],
    distances: Float[np.ndarray, "row code"],
) -> Int[np.ndarray, " row"]:
    """Give each row in turn the nearest code with a free SID. One exists, since the previous level reserved it."""
    level_codes = distances.argmin(axis=1).astype(np.int32)
    for row, (prefix, code) in enumerate(zip(prefixes.tolist(), level_codes.tolist(), strict=True)):
        if not free_counts[prefix, code]:
            level_codes[row] = code = np.where(free_counts[prefix], distances[row], np.inf).argmin()
        free_counts[prefix, code] -= 1
    return level_codes
