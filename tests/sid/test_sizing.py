import math

import numpy as np
import pytest

from jaxmem.errors import InputError
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.collisions import assign_unused_sids, place
from jaxmem.sid.sizing import has_unique_first_codes, make_per_entry_centroids, select_level_sizes
from jaxmem.sid.space import SidSpace


@pytest.mark.parametrize("entries", [1, 49, 50, 199, 2**14, 2**14 + 1, 138_243, 1_400_000, 30_000_000])
def test_levels_have_capacity_for_new_entries(entries):
    levels = select_level_sizes(entries)
    assert SidSpace(levels).num_sids >= 2 * entries
    assert select_level_sizes(entries, is_pooled=False)[0] <= 1024
    assert (levels[0] >= 1.25 * entries) == has_unique_first_codes(entries)


def test_new_entries_get_unused_first_codes_then_nearest_free_sids(one_device):
    x = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)
    codebook = Codebook(make_per_entry_centroids(x, (7, 2)), 0.5)
    assigned = place(codebook, x, list("abcde"), "separate", mesh=one_device)
    assert assigned.tolist() == [[row, 0] for row in range(5)]

    used = np.ravel_multi_index(assigned.T, (7, 2)).tolist()
    assert assign_unused_sids(codebook, x[[0, 1, 3, 2]], used).tolist() == [[5, 0], [6, 0], [3, 1], [2, 1]]
    remaining = np.ravel_multi_index(assign_unused_sids(codebook, x[[0] * 9], used).T, (7, 2)).tolist()
    assert sorted(used + remaining) == list(range(math.prod((7, 2))))
    with pytest.raises(InputError, match="9 unused SIDs, but 10 are needed"):
        assign_unused_sids(codebook, x[[0] * 10], used)
