"""Loading of vectors from an array or a TensorStore, in equal-sized blocks sharded over the mesh."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxmem.distributed.hosts import gather_array
from jaxmem.distributed.sharding import get_axis_size, get_named_sharding, round_up, shard_host_array
from jaxmem.errors import InputError

VectorSource = np.ndarray | jax.Array | ts.TensorStore

BLOCK_BYTES = 2**23  # Per device. A block stays in cache while all levels process it.
TILE_ROWS = 256  # The rows of a block on each device are a multiple of this.

# Above this norm, sums of squared distances could overflow float32.
MAX_VECTOR_NORM = 1e15


class VectorBlock(struct.PyTreeNode):
    x: Float[Array, "row dim"]
    norm: Float[Array, " row"]
    is_valid: Bool[Array, " row"]  # False for padding rows.


class BlockLoader:
    """Iterates over the rows of `x`, or over the sorted indices `rows`. Each pass rereads the source."""

    def __init__(
        self, x: VectorSource, mesh: Mesh, rows: Int[np.ndarray, " row"] | None = None, block_bytes: float = BLOCK_BYTES
    ) -> None:
        self.vectors, self.mesh, self.row_indices = x, mesh, rows
        self.row_count = x.shape[0] if rows is None else len(rows)
        num_shards = get_axis_size(mesh, "points")
        self.bytes_per_device = 4 * self.row_count * x.shape[1] // num_shards
        num_blocks = max(math.ceil(self.bytes_per_device / block_bytes), 1)
        self.rows_per_block = round_up(max(math.ceil(self.row_count / num_blocks), 1), TILE_ROWS * num_shards)

    def __iter__(self) -> Iterator[tuple[slice, VectorBlock]]:
        """Yield each block with its slice of the selected rows."""
        for start in range(0, self.row_count, self.rows_per_block):
            span = slice(start, min(start + self.rows_per_block, self.row_count))
            yield span, self._load_block(span)

    def _load_block(self, span: slice) -> VectorBlock:
        rows = np.arange(span.start, span.stop) if self.row_indices is None else self.row_indices[span]

        def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            start, stop, _ = index[0].indices(self.rows_per_block)
            return pad_rows(_read_rows(self.vectors, rows[start:stop]), stop - start)

        shape = (self.rows_per_block, self.vectors.shape[1])
        x = jax.make_array_from_callback(shape, get_named_sharding(self.mesh, "points"), read_shard)
        norm = compute_row_norms(x)
        invalid_rows = np.flatnonzero(~(gather_array(norm) < MAX_VECTOR_NORM))
        if invalid_rows.size:
            row = rows[invalid_rows[0]]
            raise InputError(f"vectors: row {row} is not finite, or its norm is at least {MAX_VECTOR_NORM:g}")
        return VectorBlock(x, norm, shard_host_array(np.arange(self.rows_per_block) < len(rows), self.mesh, "points"))


def validate_vectors(x: VectorSource, dim: int | None = None) -> VectorSource:
    """Check that `x` is a real matrix, and return it as a host array or a zero-origin TensorStore."""
    if isinstance(x, ts.TensorStore):
        x = x.translate_to[0]
    elif not isinstance(x, np.ndarray | jax.Array):
        raise InputError(f"vectors must be a NumPy or JAX array or a TensorStore, not {type(x).__name__}")
    dtype = x.dtype.numpy_dtype if isinstance(x, ts.TensorStore) else x.dtype
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
        raise InputError(f"vectors must contain real numbers, not {dtype}")
    if len(x.shape) != 2 or x.shape[1] == 0:
        raise InputError(f"vectors must have the shape [rows, width], not {list(x.shape)}")
    if dim is not None and x.shape[1] != dim:
        raise InputError(f"vectors have dimension {x.shape[1]}, but the codebook's centroids have dimension {dim}")
    return gather_array(x) if isinstance(x, jax.Array) else x


def pad_rows(x: np.ndarray, num_rows: int) -> np.ndarray:
    """Pad `x` with zero rows to `num_rows`."""
    if len(x) == num_rows:
        return x
    return np.concatenate([x, np.zeros((num_rows - len(x), *x.shape[1:]), x.dtype)])


@jax.jit
def compute_row_norms(x: Float[Array, "row dim"]) -> Float[Array, " row"]:
    return jnp.sqrt(jnp.einsum("rd,rd->r", x, x, precision="highest"))


def _read_rows(x: VectorSource, rows: Int[np.ndarray, " row"]) -> Float[np.ndarray, "row dim"]:
    if len(rows) == 0:
        return np.zeros((0, x.shape[1]), np.float32)
    start, stop = int(rows[0]), int(rows[-1]) + 1
    if stop - start == len(rows):
        return np.asarray(x[start:stop], np.float32)
    # A TensorStore decodes all chunks of a read at once, so scattered rows are read in groups of nearby rows.
    group_ids = rows * (4 * x.shape[1]) // BLOCK_BYTES
    groups = np.split(rows, np.flatnonzero(np.diff(group_ids)) + 1)
    return np.concatenate([np.asarray(x[group], np.float32) for group in groups])
