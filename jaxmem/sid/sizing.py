"""Selection of the codebook's level sizes from the number of bank entries."""

import math

import numpy as np
from jaxtyping import Float

from jaxmem.errors import InputError
from jaxmem.sid.space import MAX_NUM_SIDS

PAPER_LEVELS = (48, 16, 8, 8)
MAX_UNIQUE_FIRST_CODES = 2**14
FIRST_LEVEL_CAPACITY_FACTOR = 1.3  # First-level codes per entry; the surplus is for entries added later.
MIN_SIDS_PER_ENTRY = 16  # Unless the space would exceed MAX_NUM_SIDS.


def select_level_sizes(num_entries: int, is_pooled: bool = True) -> tuple[int, ...]:
    """Return level sizes that give each entry its own first code, which a linear head can select, if possible.

    In a larger bank, entries share first codes.

    >>> select_level_sizes(199), select_level_sizes(138_243), select_level_sizes(1_400_000)
    ((320, 16), (1024, 256, 16), (1024, 256, 128))
    """
    if has_unique_first_codes(num_entries, is_pooled):
        return 64 * math.ceil(FIRST_LEVEL_CAPACITY_FACTOR * max(num_entries, 1) / 64), MIN_SIDS_PER_ENTRY
    if num_entries <= MAX_UNIQUE_FIRST_CODES:
        return PAPER_LEVELS
    first_levels = (1024, 256)
    last_level = 2 ** math.ceil(math.log2(max(MIN_SIDS_PER_ENTRY * num_entries / math.prod(first_levels), 8)))
    levels = (*first_levels, min(last_level, (MAX_NUM_SIDS - 1) // math.prod(first_levels)))
    if num_entries > math.prod(levels):
        raise InputError(f"{num_entries:,} distinct texts exceed the largest SID space, {math.prod(levels):,}")
    return levels


def has_unique_first_codes(num_entries: int, is_pooled: bool = True) -> bool:
    """Return whether each entry gets its own first code.

    Only a model with mean pooling (`is_pooled`) learns thousands of codes quickly.
    """
    return is_pooled and num_entries <= MAX_UNIQUE_FIRST_CODES


def make_per_entry_centroids(x: Float[np.ndarray, "row dim"], levels: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return the k-means solution for more centroids than rows: the rows themselves, and zeros for the rest."""
    centroids = [np.zeros((size, x.shape[1]), np.float32) for size in levels]
    centroids[0][: len(x)] = x
    return tuple(centroids)
