"""Length bucketing and sequence packing. Every new batch shape costs a compilation, so few shapes are used."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmem.distributed.sharding import round_up

MIN_BUCKET_LENGTH = 32
ACCELERATOR_BATCH_TOKENS = 8192
ACCELERATOR_MAX_NUM_SEQS = 256
KV_CACHE_MEMORY_DIVISOR = 5
BATCH_SIZE_RATIO = 8  # Ratio between consecutive batch sizes of one bucket.


@dataclass
class Bin[Item]:
    """A row being packed, with two capacities: tokens, and slots (sequences or loss targets)."""

    free_tokens: int
    free_slots: int
    items: list[Item] = field(default_factory=list)


def add_first_fit[Row: Bin](
    rows: Iterable[Row], item: object, num_tokens: int | Callable[[Row], int], num_slots: int = 1
) -> Row | None:
    """Add `item` to the first of `rows` with enough capacity and return that row, or None if there is none.

    `num_tokens` is a function of the row if the item can share tokens with those already in it.
    """
    for row in rows:
        token_cost = num_tokens(row) if callable(num_tokens) else num_tokens
        if token_cost <= row.free_tokens and num_slots <= row.free_slots:
            row.items.append(item)
            row.free_tokens -= token_cost
            row.free_slots -= num_slots
            return row
    return None


def get_batch_token_budget() -> int:
    """Return the tokens per device in one forward pass: sized for a CPU's cache, or to saturate an accelerator."""
    return 1024 if jax.default_backend() == "cpu" else ACCELERATOR_BATCH_TOKENS


def get_default_max_num_seqs() -> int:
    """Return the number of sequences per device beyond which decoding throughput barely increases."""
    return 64 if jax.default_backend() == "cpu" else ACCELERATOR_MAX_NUM_SEQS


def get_device_memory_bytes(mesh: Mesh) -> int:
    """Return one accelerator's memory, rounded down to whole GiB so that all hosts agree, or 0 on CPU."""
    stats = mesh.local_devices[0].memory_stats()
    return stats["bytes_limit"] // 2**30 * 2**30 if stats else 0


def get_kv_cache_budget(mesh: Mesh) -> int:
    """Return the bytes that the KV cache may use on a device that also holds the train state."""
    return get_device_memory_bytes(mesh) // KV_CACHE_MEMORY_DIVISOR or 2**31


def get_bucket_length(length: int) -> int:
    """Round `length` up to one of 32, 48, 64, 96, 128, 192, ..., so that at most a third is padding."""
    length = max(length, MIN_BUCKET_LENGTH)
    return round_up(length, 1 << ((length - 1).bit_length() - 2))


def next_power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least `size`."""
    return 1 << (max(size, 1) - 1).bit_length()


def batch_by_length(
    lengths: Sequence[int], token_budget: int, num_devices: int, extra_tokens: int = 0
) -> Iterator[tuple[list[int], int, int]]:
    """Group sequences by bucket length and yield (sequence indices, batch size, seq_len) for each batch.

    A full batch has about `token_budget` tokens per device, where a row costs its length plus `extra_tokens` tokens.
    A remainder that would fill at most half of a batch goes into smaller batches.
    """
    for seq_len, indices in _group_by_bucket(lengths):
        batch_sizes = _get_batch_sizes(token_budget // (seq_len + extra_tokens), num_devices)
        start = 0
        while start < len(indices):
            batch_size = next((size for size in batch_sizes if 2 * (len(indices) - start) > size), batch_sizes[-1])
            yield indices[start : start + batch_size], batch_size, seq_len
            start += batch_size


def pack_by_length(lengths: Sequence[int], min_row_length: int, max_per_row: int) -> list[list[int]]:
    """Pack sequences in order of decreasing length and return the sequence indices of each row.

    A row is as long as the bucket of its longest sequence, but at least `min_row_length`, and holds at most
    `max_per_row` sequences. All lengths are known in advance, so each row is filled by binary search;
    `add_first_fit` would take quadratic time.
    """
    indices_by_length = defaultdict[int, list[int]](list)
    for index in reversed(range(len(lengths))):
        indices_by_length[lengths[index]].append(index)
    pending_lengths, rows = sorted(indices_by_length), []
    while pending_lengths:
        row, free_tokens = list[int](), max(get_bucket_length(pending_lengths[-1]), min_row_length)
        while len(row) < max_per_row and (num_candidates := bisect_right(pending_lengths, free_tokens)):
            length = pending_lengths[num_candidates - 1]
            row.append(indices_by_length[length].pop())
            free_tokens -= length
            if not indices_by_length[length]:
                del pending_lengths[num_candidates - 1]
        rows.append(row)
    return rows


def get_warmup_lengths(max_length: int, token_budget: int, num_devices: int, extra_tokens: int = 0) -> list[int]:
    """Return lengths for which `batch_by_length` yields one batch of every shape up to the given maximum length."""
    lengths = []
    for seq_len in sorted({get_bucket_length(length) for length in range(max_length + 1)}):
        batch_sizes = _get_batch_sizes(token_budget // (seq_len + extra_tokens), num_devices)
        lengths += [min(seq_len, max_length)] * sum(batch_sizes)
    return lengths


def batch_by_device(
    lengths: Sequence[int], device_indices: Sequence[int], token_budget: int, num_devices: int
) -> Iterator[tuple[dict[int, int], int, int]]:
    """Batch like `batch_by_length`, but put sequence i in a row on device `device_indices[i]`.

    Yields ({row: sequence index}, batch size, seq_len).
    """
    for seq_len, indices in _group_by_bucket(lengths):
        queues = [[index for index in indices if device_indices[index] == device] for device in range(num_devices)]
        max_queue_length = max(map(len, queues))
        rows_per_device = max(min(token_budget // seq_len, next_power_of_two(max_queue_length)), 1)
        for start in range(0, max_queue_length, rows_per_device):
            index_by_row: dict[int, int] = {}
            for device, queue in enumerate(queues):
                index_by_row.update(enumerate(queue[start : start + rows_per_device], device * rows_per_device))
            yield index_by_row, num_devices * rows_per_device, seq_len


def pad_sequences(sequences: Sequence[Sequence[int]], batch_size: int, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Return right-padded tokens and their lengths. Padding rows get length 1, so that no row is empty."""
    tokens, lengths = np.zeros((batch_size, seq_len), np.int32), np.ones(batch_size, np.int32)
    for row, sequence in enumerate(sequences):
        tokens[row, : len(sequence)], lengths[row] = sequence, len(sequence)
    return tokens, lengths


def _group_by_bucket(lengths: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    for seq_len, indices in groupby(order, lambda index: get_bucket_length(lengths[index])):
        yield seq_len, list(indices)


def _get_batch_sizes(max_rows_per_device: int, num_devices: int) -> list[int]:
    """Return the global batch sizes in decreasing order, down to one row per device."""
    row_counts = [max(max_rows_per_device, 1)]
    while row_counts[-1] > 1:
        next_count = row_counts[-1] // BATCH_SIZE_RATIO
        row_counts.append(next_count if next_count > 2 else 1)
    return [num_devices * count for count in row_counts]
