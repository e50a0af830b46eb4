"""Seeded selection. Resuming a stored run depends on these exact results."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np


def shuffle_by_hash(keys: Iterable[str], seed: int) -> list[str]:
    """Shuffle `keys` independently of their input order and of any library's version."""
    return sorted(keys, key=lambda key: hashlib.sha256(f"{seed}:{key}".encode(errors="replace")).digest())


def subsample_rows[T](rows: list[T], limit: int, seed: int) -> list[T]:
    """Select at most `limit` rows, preserving their order. A `limit` of 0 selects all rows."""
    if not 0 < limit < len(rows):
        return rows
    shuffled_indices = [int(key) for key in shuffle_by_hash(map(str, range(len(rows))), seed)]
    return [rows[index] for index in sorted(shuffled_indices[:limit])]


def select_from_epochs[T](items: Sequence[T], positions: range, seed: int) -> list[T]:
    """Return the elements at `positions` of an infinite stream of `items` that is reshuffled in every epoch."""
    count = len(items)
    epochs = {position // count for position in positions}
    permutations = {epoch: np.random.default_rng([seed, epoch]).permutation(count) for epoch in epochs}
    return [items[int(permutations[position // count][position % count])] for position in positions]
