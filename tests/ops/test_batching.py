import numpy as np
import pytest

from jaxmem.ops.batching import (
    Bin,
    add_first_fit,
    batch_by_length,
    get_bucket_length,
    get_warmup_lengths,
    pack_by_length,
)


@pytest.mark.parametrize(("budget", "devices", "extra"), [(1024, 1, 0), (1024, 8, 50), (8192, 2, 0), (40, 1, 5)])
def test_batches_cover_each_sequence_once_in_warmup_shapes(budget, devices, extra):
    def get_batch_shapes(lengths):
        return [batch[1:] for batch in batch_by_length(lengths, budget, devices, extra)]

    warmup_shapes, rng = get_batch_shapes(get_warmup_lengths(150, budget, devices, extra)), np.random.default_rng(0)
    assert len(warmup_shapes) == len(set(warmup_shapes))
    for count in (1, 2, 7, 40, 900):
        lengths = rng.integers(1, 151, count).tolist()
        batches = list(batch_by_length(lengths, budget, devices, extra))
        assert sorted(i for indices, _, _ in batches for i in indices) == list(range(count))
        assert all(
            len(indices) <= rows and max(lengths[i] for i in indices) <= seq_len for indices, rows, seq_len in batches
        )
        assert all(2 * len(indices) > rows or rows == devices for indices, rows, _ in batches)
        assert set(get_batch_shapes(lengths)) <= set(warmup_shapes)


@pytest.mark.parametrize("seed", range(3))
def test_packing_covers_each_sequence_once_with_little_padding(seed):
    lengths = np.random.default_rng(seed).lognormal(3.5, 1, 500).astype(int).tolist()
    rows = pack_by_length(lengths, 128, 8)
    assert sorted(i for row in rows for i in row) == list(range(500)) and max(map(len, rows)) <= 8
    sizes = [max(get_bucket_length(lengths[row[0]]), 128) for row in rows]
    assert all(sum(lengths[i] for i in row) <= size for row, size in zip(rows, sizes, strict=True))
    assert sum(lengths) > 0.9 * sum(sizes)


def test_first_fit_respects_token_and_slot_capacity():
    rows = [Bin(free_tokens=10, free_slots=2), Bin(free_tokens=10, free_slots=2)]
    for length in (6, 5, 1, 2):
        add_first_fit(rows, length, length)
    assert [row.items for row in rows] == [[6, 1], [5, 2]]
    assert add_first_fit(rows, 1, lambda row: 1) is None
