"""The trie of occupied SIDs, as a dense table. It is a jit argument, so a bank write never recompiles."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, UInt8
from numpy.typing import ArrayLike

from jaxmem.sid.space import SidSpace

MULTIPLE_LEAVES = 2


class Trie(struct.PyTreeNode):
    """The number of occupied SIDs below every prefix, capped at MULTIPLE_LEAVES and stored level by level.

    A node is a prefix's row-major index within its level; the root is 0.
    """

    leaf_counts: UInt8[Array | np.ndarray, " prefix"]
    levels: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def from_flat_indices(cls, levels: Sequence[int], flat_indices: ArrayLike, depth: int | None = None) -> "Trie":
        """Build the trie from the occupied SIDs' flat indices. With `depth`, keep only the first `depth` levels."""
        if depth:
            return cls.from_flat_indices(levels[:depth], np.asarray(flat_indices, np.int64) // prod(levels[depth:]))
        tables = [np.zeros(SidSpace(tuple(levels)).num_sids, np.uint8)]
        tables[0][np.asarray(flat_indices, np.int64)] = 1
        for size in reversed(levels[1:]):
            tables.append(np.minimum(tables[-1].reshape(-1, size).sum(1, np.int32), MULTIPLE_LEAVES).astype(np.uint8))
        return cls(np.concatenate(tables[::-1]), tuple(levels))

    @classmethod
    def from_codes(cls, levels: Sequence[int], codes: ArrayLike) -> "Trie":
        """Build the trie from the occupied SIDs' codes, one SID per row."""
        return cls.from_flat_indices(levels, np.ravel_multi_index(tuple(np.transpose(codes)), levels))

    def get_child_leaf_counts(
        self, level: Int[Array, ""] | int, node: Int[Array, "*batch"]
    ) -> UInt8[Array, "*batch sid"]:
        """Return the leaf count of each SID token as a child of `node`, or 0 for the tokens of other levels."""
        token_level, code = get_token_levels_and_codes(self.levels)
        start = jnp.array([0, *accumulate(accumulate(self.levels[:-1], mul))])[level]
        child = start + node[..., None] * jnp.array(self.levels)[level] + code
        return jnp.where(token_level == level, jnp.asarray(self.leaf_counts).at[child].get(mode="clip"), 0)

    @jax.jit
    def get_allowed_mask(self, codes: Int[Array, "*batch level"]) -> Bool[Array, "*batch level sid"]:
        """Return the SID tokens that are allowed at each step of decoding `codes`."""
        node, masks = jnp.zeros_like(codes[..., 0]), []
        for level, size in enumerate(self.levels):
            masks.append(self.get_child_leaf_counts(level, node) > 0)
            node = node * size + codes[..., level]
        return jnp.stack(masks, axis=-2)


def get_token_levels_and_codes(levels: Sequence[int]) -> tuple[Int[np.ndarray, " sid"], Int[np.ndarray, " sid"]]:
    """Return the level and the code of every SID token."""
    return np.repeat(np.arange(len(levels)), levels), np.concatenate([np.arange(size) for size in levels])
