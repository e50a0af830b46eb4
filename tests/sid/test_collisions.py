import itertools
import json
import math
import re

import numpy as np
import pytest

from jaxmem.errors import InputError
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.collisions import check_capacity, place
from jaxmem.sid.space import MAX_NUM_SIDS, SidSpace

DIM = 6


def make_random_codebook(levels, weight=0.5):
    rng = np.random.default_rng(0)
    return Codebook(tuple(rng.normal(size=(size, DIM)) / depth for depth, size in enumerate(levels, 1)), weight)


def make_vectors(rows):
    return np.random.default_rng(1).normal(size=(rows, DIM)).astype(np.float32)


def make_texts(rows):
    return [f"text {row}" for row in range(rows)]


def assign_by_brute_force(codebook, x):
    """Rank all SIDs for each row by their per-level distances, then assign them greedily."""

    def score_sid(vector, sid):
        residual, distances = vector.astype(np.float64), []
        for centroids, code in zip(codebook.centres, sid, strict=True):
            cosine = residual @ centroids[code] / np.linalg.norm(residual) / np.linalg.norm(centroids[code])
            residual = residual - centroids[code]
            distances.append((1 - codebook.weight) * residual @ residual + codebook.weight * (1 - cosine))
        return distances, residual @ residual, sid

    sids = list(itertools.product(*map(range, codebook.space.levels)))
    ranked = [sorted(score_sid(vector, sid) for sid in sids) for vector in x]
    row_by_sid = {}
    for row in sorted(range(len(x)), key=lambda row: ranked[row][0][1]):
        row_by_sid.setdefault(ranked[row][0][2], row)
    for row in sorted(set(range(len(x))) - set(row_by_sid.values())):
        row_by_sid[next(sid for *_, sid in ranked[row] if sid not in row_by_sid)] = row
    return sorted(row_by_sid, key=row_by_sid.get)


@pytest.mark.parametrize(("rows", "weight"), [(30, 0.5), (60, 0.5), (55, 0.0)])
def test_separate_equals_brute_force(rows, weight, one_device):
    codebook, x = make_random_codebook((5, 4, 3), weight), make_vectors(rows)
    assigned = place(codebook, x, make_texts(rows), "separate", mesh=one_device)
    assert assigned.dtype == np.int32
    assert (assigned != codebook.encode(x, mesh=one_device)).any()
    np.testing.assert_array_equal(assigned, assign_by_brute_force(codebook, x))


def test_eight_devices_equal_brute_force(eight_devices):
    codebook, x = make_random_codebook((5, 4, 3)), make_vectors(50)
    assigned = place(codebook, x, make_texts(50), "separate", mesh=eight_devices)
    np.testing.assert_array_equal(assigned, assign_by_brute_force(codebook, x))


def test_duplicates_share_first_sid_and_use_no_capacity(one_device):
    codebook, x = make_random_codebook((5, 4, 3)), make_vectors(120)
    assigned = place(codebook, x, make_texts(60) * 2, "separate", mesh=one_device)
    np.testing.assert_array_equal(assigned, assign_by_brute_force(codebook, x[:60]) * 2)


def test_identical_vectors_fill_a_space_across_blocks(one_device):
    """Searching outward from each collision would take 2^31 steps."""
    codebook = Codebook(tuple(np.tile(level, 8) for level in make_random_codebook((16,) * 4).centres), 0.5)
    x = np.broadcast_to(np.tile(make_vectors(1), 8), (2**16, codebook.embedding_dim))
    assigned = place(codebook, x, make_texts(len(x)), "separate", mesh=one_device)
    assert len(np.unique(assigned, axis=0)) == len(x)
    np.testing.assert_array_equal(assigned[0], codebook.encode(x, mesh=one_device)[0])
    assert (assigned[:16, :3] == assigned[0, :3]).all()


def test_rows_without_collisions_keep_their_sids(one_device):
    codebook, x = make_random_codebook((5, 4, 3)), make_vectors(30)
    codes, rows = np.unique(codebook.encode(x, mesh=one_device), axis=0, return_index=True)
    np.testing.assert_array_equal(place(codebook, x[rows], make_texts(len(rows)), "separate", mesh=one_device), codes)


def test_only_merge_accepts_more_texts_than_sids(one_device):
    codebook, x = make_random_codebook((5, 4, 3)), make_vectors(61)
    merged = place(codebook, x, make_texts(61), "merge", mesh=one_device)
    np.testing.assert_array_equal(merged, codebook.encode(x, mesh=one_device))
    with pytest.raises(InputError, match="61 distinct texts do not fit the 60 SIDs"):
        place(codebook, x, make_texts(61), "separate")


@pytest.mark.parametrize("texts", [49_153, 138_243, 1_400_000, MAX_NUM_SIDS - 1])
def test_capacity_error_suggests_sufficient_levels(texts):
    with pytest.raises(InputError) as error_info:
        check_capacity(SidSpace((48, 16, 8, 8)), texts)
    levels = json.loads(re.search(r"use levels (\[.*?\])", str(error_info.value))[1])
    assert texts <= math.prod(levels) < 2 * texts
    check_capacity(SidSpace(levels), texts)


def test_capacity_error_when_no_levels_suffice():
    with pytest.raises(InputError, match="or any levels"):
        check_capacity(SidSpace((48, 16)), MAX_NUM_SIDS)


def test_invalid_arguments_are_rejected():
    codebook = make_random_codebook((5, 4, 3))
    with pytest.raises(InputError, match="3 vectors but 2 texts"):
        place(codebook, make_vectors(3), make_texts(2), "merge")
    with pytest.raises(InputError, match="'drop'"):
        place(codebook, make_vectors(3), make_texts(3), "drop")
