"""Sequence packing into fixed-length rows. A shared prefix or a duplicate segment is stored once per row."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxmem.ops.attention import NO_PREFIX_SEGMENT_ID, AttentionLayout
from jaxmem.ops.batching import Bin, add_first_fit
from jaxmem.types import Segment, get_common_prefix_length

# First-fit over only the most recent rows packs almost as tightly as over all rows, and takes linear time.
FIRST_FIT_WINDOW = 16


@dataclass(frozen=True)
class WeightedSample:
    """A segment and its loss weights. Its targets are the tokens that its `loss_mask` selects."""

    segment: Segment
    weight: float  # Per target.
    prefix_length: int = 0  # Leading tokens to share with other samples that have the same prefix.
    advantage: float = 0.0

    @cached_property
    def target_indices(self) -> Int[np.ndarray, " target"]:
        return np.flatnonzero(self.segment.loss_mask)

    @cached_property
    def input_length(self) -> int:
        """The number of input tokens. The last target and any later tokens do not affect the loss as inputs."""
        return int(self.target_indices[-1])

    @cached_property
    def prefix_key(self) -> bytes:
        return self.segment.tokens[: self.prefix_length].tobytes()

    @cached_property
    def dedup_key(self) -> tuple[int, bytes]:
        """A key that is equal for samples that can share all input tokens."""
        return self.prefix_length, self.segment.tokens[: self.input_length].tobytes()

    def count_new_tokens(self, row: "PackedSequence") -> int:
        """Count the input tokens that `row` does not already contain."""
        if self.dedup_key in row.dedup_keys:
            return 0
        return self.input_length - (self.prefix_length if self.prefix_key in row.prefix_keys else 0)


class Targets(struct.PyTreeNode):
    """The target tokens of each row. Padding has weight 0."""

    hidden_index: Int[Array, "batch target"]  # The position whose hidden state predicts the target.
    token: Int[Array, "batch target"]
    allowed_mask: Bool[Array, "batch target sid"]  # All False for an unconstrained target.
    weight: Float[Array, "batch target"]
    advantage: Float[Array, "batch target"]
    rollout_logprobs: Float[Array, "batch target"]  # As computed by the sampler.


class Batch(struct.PyTreeNode):
    tokens: Int[Array, "batch seq_len"]
    layout: AttentionLayout
    targets: Targets


@dataclass
class PackedSequence(Bin[WeightedSample]):
    """The samples of one row. Each target takes one of the bin's slots. By default, an empty padding row."""

    free_tokens: int = 0
    free_slots: int = 0
    prefix_keys: set[bytes] = field(default_factory=set)
    dedup_keys: set[tuple[int, bytes]] = field(default_factory=set)
    num_tokens: int = 0
    num_targets: int = 0


def get_shared_prefix_length(segments: Sequence[Segment]) -> int:
    """Return the length of the segments' common prefix, ending before any segment's last target."""
    inputs = (segment.tokens[: np.flatnonzero(segment.loss_mask)[-1]] for segment in segments)
    return min(get_common_prefix_length(segments[0].tokens, tokens) for tokens in inputs)


def pack_samples(samples: Iterable[WeightedSample], row_length: int) -> list[PackedSequence]:
    """Pack `samples` into rows, approximately preserving their order."""
    rows: list[PackedSequence] = []
    for sample in samples:
        if sample.input_length > row_length or sample.segment.loss_mask[0]:
            raise ValueError(
                f"Target indices must be between 1 and row_length={row_length}; "
                f"received {sample.target_indices[0]} to {sample.input_length}"
            )
        # Prefer rows that already contain the prefix.
        candidates = sorted(rows[-FIRST_FIT_WINDOW:], key=lambda row: sample.prefix_key not in row.prefix_keys)
        candidates.append(PackedSequence(row_length, row_length))
        row = add_first_fit(candidates, sample, sample.count_new_tokens, len(sample.target_indices))
        assert row is not None
        if row is candidates[-1]:
            rows.append(row)
        row.prefix_keys.add(sample.prefix_key)
        row.dedup_keys.add(sample.dedup_key)
        row.num_tokens, row.num_targets = row_length - row.free_tokens, row_length - row.free_slots
    return rows


def collate_batch(
    rows: Sequence[PackedSequence], batch_size: int, row_length: int, sid_vocab_size: int, weight_scale: float = 1.0
) -> Batch:
    """Convert `rows` to host arrays, padded to `batch_size` rows."""
    integer_arrays: Any = np.zeros((5, batch_size, row_length), np.int32)  # Any: `Batch` is typed with JAX arrays.
    float_arrays: Any = np.zeros((3, batch_size, row_length), np.float32)
    tokens, position_ids, segment_ids, hidden_index, target_tokens = integer_arrays
    weight, advantage, rollout_logprobs = float_arrays
    prefix_segment_ids: Any = np.full_like(tokens, NO_PREFIX_SEGMENT_ID)
    allowed_mask: Any = np.zeros((batch_size, row_length, sid_vocab_size), bool)

    for row_index, row in enumerate(rows):
        token_count = target_count = 0
        prefix_starts: dict[bytes, int] = {}
        suffix_starts: dict[tuple[int, bytes], int] = {}
        for sample in row.items:
            segment, prefix_length, target_indices = sample.segment, sample.prefix_length, sample.target_indices
            suffix_length = sample.input_length - prefix_length
            if sample.prefix_key not in prefix_starts:
                prefix_starts[sample.prefix_key] = token_count
                token_count += prefix_length
            if sample.dedup_key not in suffix_starts:
                suffix_starts[sample.dedup_key] = token_count
                token_count += suffix_length
            prefix_start, suffix_start = prefix_starts[sample.prefix_key], suffix_starts[sample.dedup_key]
            prefix_columns = prefix_start + np.arange(prefix_length)
            suffix_columns = suffix_start + np.arange(suffix_length)
            columns = np.concatenate([prefix_columns, suffix_columns])
            tokens[row_index, columns] = segment.tokens[: len(columns)]
            position_ids[row_index, columns] = np.arange(len(columns))
            # The segment id of a prefix or suffix is its first column plus 1.
            segment_ids[row_index, prefix_columns] = prefix_start + 1
            segment_ids[row_index, suffix_columns] = suffix_start + 1
            prefix_segment_ids[row_index, suffix_columns] = prefix_start + 1 if prefix_length else NO_PREFIX_SEGMENT_ID

            slots = (row_index, slice(target_count, target_count + len(target_indices)))
            hidden_index[slots], target_tokens[slots] = columns[target_indices - 1], segment.tokens[target_indices]
            weight[slots], advantage[slots] = sample.weight * weight_scale, sample.advantage
            if segment.allowed is not None:
                allowed_mask[slots] = segment.allowed
            if segment.logprobs is not None:
                rollout_logprobs[slots] = segment.logprobs
            target_count += len(target_indices)
    targets = Targets(hidden_index, target_tokens, allowed_mask, weight, advantage, rollout_logprobs)
    return Batch(tokens, AttentionLayout(position_ids, segment_ids, prefix_segment_ids), targets)


def make_microbatches(
    rows: Sequence[PackedSequence],
    batch_size: int,
    row_length: int,
    sid_vocab_size: int,
    denominator: float | None = None,
    addressable_rows: Container[int] | None = None,
) -> list[Batch]:
    """Split the rows of one update into microbatches of equal shape.

    Weights are divided by `denominator` (by default their sum over the update), so the microbatch gradients can be
    summed however the targets are distributed. Only `addressable_rows` are filled; other hosts fill the rest.
    """
    if not denominator:
        denominator = sum(sample.weight * len(sample.target_indices) for row in rows for sample in row.items)
    if addressable_rows is not None:
        rows = [row if index % batch_size in addressable_rows else PackedSequence() for index, row in enumerate(rows)]
    chunks = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    return [collate_batch(chunk, batch_size, row_length, sid_vocab_size, 1 / denominator) for chunk in chunks]
