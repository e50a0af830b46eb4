import numpy as np
import pytest
from scipy.sparse import csr_array

from jaxmem.ops import vector_tables
from jaxmem.ops.vector_tables import INVALID_INDEX, VectorTable, compute_candidate_scores, search_tables


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize("seed", range(8))
def test_search_matches_brute_force_with_ties_and_stale_rows(to_matrix, seed, monkeypatch):
    monkeypatch.setattr(vector_tables, "BLOCK_SIZE", 7)
    rng = np.random.default_rng(seed)
    count, top_k = rng.integers(0, 60), rng.integers(1, 20)
    rows, queries = (rng.integers(-2, 3, (n, 4)).astype(np.float32) for n in (count, 5))
    flat_indices, split_index = np.sort(rng.choice(200, count, replace=False)), rng.integers(count + 1)
    is_stale = rng.random(count) < 0.3
    tables = [
        VectorTable(flat_indices[span], to_matrix(rows[span])).update_stale_mask(flat_indices, is_stale)
        for span in (slice(split_index), slice(split_index, None))
    ]

    valid_indices, scores = flat_indices[~is_stale], queries @ rows[~is_stale].T
    expected = valid_indices[np.argsort(-scores, axis=1, kind="stable")[:, :top_k]]
    results = search_tables(tables, to_matrix(queries), top_k)
    assert [[index for index in row if index != INVALID_INDEX] for row in results.tolist()] == expected.tolist()

    expected_scores = np.zeros((5, 201))
    expected_scores[:, valid_indices + 1] = scores
    assert (
        compute_candidate_scores(tables, to_matrix(queries), np.tile(np.arange(-1, 200), (5, 1))).tolist()
        == expected_scores.tolist()
    )
