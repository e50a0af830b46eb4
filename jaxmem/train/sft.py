"""Supervised fine-tuning (SFT): next-token cross-entropy on the targets of demonstration episodes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import grain
from jaxtyping import Array

from jaxmem.config import OptimizerConfig, TrainConfig
from jaxmem.distributed.hosts import get_addressable_rows
from jaxmem.distributed.sharding import get_axis_size, get_named_sharding, round_up, shard_host_array
from jaxmem.models.decoder import Decoder
from jaxmem.ops.batching import get_bucket_length
from jaxmem.train.logprobs import compute_token_logprobs
from jaxmem.train.loop import StepInputs
from jaxmem.train.packing import (
    Batch,
    PackedSequence,
    WeightedSample,
    get_shared_prefix_length,
    make_microbatches,
    pack_samples,
)
from jaxmem.train.step import Metrics, OptimizerSpec
from jaxmem.types import Episode, Segment


def compute_cross_entropy(model: Decoder, batch: Batch) -> tuple[Array, Metrics]:
    return -(batch.targets.weight * compute_token_logprobs(model, batch).logprob).sum(), {}


def build_sft_samples(episodes: Sequence[Episode], task_weights: Mapping[str, float]) -> list[WeightedSample]:
    """Give each episode its task's weight, regardless of its length. Samples of one task share their common prefix."""
    segments_by_task: defaultdict[str, list[Segment]] = defaultdict(list)
    for episode in episodes:
        segments_by_task[episode.task] += episode.trainable_segments
    prefix_lengths = {task: get_shared_prefix_length(group) for task, group in segments_by_task.items() if group}
    return [
        WeightedSample(segment, task_weights.get(episode.task, 1.0) / episode.num_targets, prefix_lengths[episode.task])
        for episode in episodes
        for segment in episode.trainable_segments
        if task_weights.get(episode.task, 1.0) > 0
    ]


def get_row_length(samples: Sequence[WeightedSample], train_config: TrainConfig) -> int:
    """Return `train.row_length`, increased if necessary to fit the longest sample. Samples are never truncated."""
    max_length = max(sample.input_length for sample in samples)
    return train_config.row_length if max_length <= train_config.row_length else get_bucket_length(max_length)


class SFTTrainer:
    """A `Trainer` for SFT. All epochs are shuffled and packed up front, so the step index alone selects the data."""

    loss_fn = staticmethod(compute_cross_entropy)

    def __init__(
        self,
        model: Decoder,
        samples: Sequence[WeightedSample],
        optimizer_config: OptimizerConfig,
        train_config: TrainConfig,
        *,
        num_epochs: int,
        rows_per_step: int,
        seed: int,
        max_steps: int = 0,
    ) -> None:
        row_length = get_row_length(samples, train_config)
        dataset = grain.MapDataset.source(samples).shuffle(seed).repeat(num_epochs)
        all_rows = pack_samples((dataset[index] for index in range(len(dataset))), row_length)
        step_starts = range(0, len(all_rows), rows_per_step)[: max_steps or None]
        step_rows = [all_rows[start : start + rows_per_step] for start in step_starts]
        num_devices, sid_vocab_size = get_axis_size(model.mesh, "batch"), model.config.sid_vocab_size
        batch_size = min(train_config.microbatch_rows * num_devices, round_up(rows_per_step, num_devices))
        local_rows = get_addressable_rows(get_named_sharding(model.mesh, "batch"), batch_size)

        def collate_step(rows: list[PackedSequence]) -> StepInputs:
            batches = make_microbatches(rows, batch_size, row_length, sid_vocab_size, addressable_rows=local_rows)
            example_count, token_count = sum(len(row.items) for row in rows), sum(row.num_tokens for row in rows)
            return StepInputs([batches], {"examples": example_count, "tokens": token_count})

        self.num_steps, self.optimizer_spec = len(step_rows), OptimizerSpec(optimizer_config, len(step_rows))
        self._step_dataset = grain.MapDataset.source(step_rows).map(collate_step)
        self._prefetch_iterator: Iterator[StepInputs] = iter(())
        self._next_step_index = -1

    def prepare_step(self, step_index: int, policy: Decoder) -> StepInputs:
        if step_index != self._next_step_index:
            options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
            self._prefetch_iterator = iter(self._step_dataset[step_index:].to_iter_dataset(options))
        self._next_step_index = step_index + 1
        updates, metrics = next(self._prefetch_iterator)
        return StepInputs(shard_host_array(updates, policy.mesh, "batch"), metrics)
