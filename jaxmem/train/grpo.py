"""The GRPO trainer: it turns each step's groups of scored episodes into one or more optimizer updates.

A group's prompt is packed as a shared prefix, so it is computed once in both the forward and the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmem.config import GRPOConfig, TrainConfig
from jaxmem.distributed.hosts import get_addressable_rows
from jaxmem.distributed.sharding import get_named_sharding, shard_host_array
from jaxmem.models.decoder import Decoder, cast_params
from jaxmem.rollout.failures import create_missing_reward_error
from jaxmem.train.advantages import compute_group_advantages
from jaxmem.train.batch_shape import select_batch_shape
from jaxmem.train.grpo_loss import GRPOBatch, GRPOLoss
from jaxmem.train.logprobs import compute_token_logprobs
from jaxmem.train.loop import StepInputs
from jaxmem.train.packing import Batch, WeightedSample, get_shared_prefix_length, make_microbatches
from jaxmem.train.step import OptimizerSpec, combine_params, partition_params
from jaxmem.types import Episode, Rollouts
from jaxmem.utils.progress import console, record_duration

# Maps (step index, current policy) to scored groups of episodes. It must depend on nothing else.
RolloutFn = Callable[[int, Decoder], Rollouts]

MAX_UNSCORED_STEPS = 5
TRUNCATION_WARNING_FRACTION = 0.5  # Of the replies in one step.


class ScoredGroup(NamedTuple):
    """The episodes of a group that have rewards and at least one target token, and their advantages."""

    episodes: list[Episode]
    advantages: list[float]

    @property
    def is_zero_variance(self) -> bool:
        return not any(self.advantages)


def build_scored_groups(rollouts: Rollouts, config: GRPOConfig) -> list[ScoredGroup]:
    reward_weights = config.channels or dict.fromkeys(rollouts.reward_names, 1.0)
    groups = []
    for episodes in rollouts.groups:
        if not config.channels:  # Then every reward is required, even one that is None throughout this step.
            episodes = [episode for episode in episodes if None not in episode.rewards.values()]
        advantages = compute_group_advantages(episodes, reward_weights, config.standardise)
        indices = [i for i, episode in enumerate(episodes) if np.isfinite(advantages[i]) and episode.num_targets]
        groups.append(ScoredGroup([episodes[i] for i in indices], advantages[indices].tolist()))
    return groups


def build_grpo_samples(
    groups: Sequence[ScoredGroup], config: GRPOConfig, max_tokens: int
) -> tuple[list[WeightedSample], float]:
    """Return one sample per trainable segment, with its episode's advantage, and the denominator of the loss."""
    episodes = [episode for group in groups for episode in group.episodes]
    target_count = sum(episode.num_targets for episode in episodes)
    denominators = {"sequence": len(episodes), "token": target_count, "constant": len(episodes) * max_tokens}
    samples = []
    for group in groups:
        if group.is_zero_variance and not config.kl:  # It has no gradient, so it only counts in the denominator.
            continue
        segments = [segment for episode in group.episodes for segment in episode.trainable_segments]
        prefix_length = get_shared_prefix_length(segments)
        for episode, advantage in zip(group.episodes, group.advantages, strict=True):
            weight = 1 / episode.num_targets if config.normalise == "sequence" else 1.0
            for segment in episode.trainable_segments:
                samples.append(WeightedSample(segment, weight, prefix_length, advantage))
    if any(sample.segment.logprobs is None for sample in samples):
        raise ValueError("GRPO requires episodes sampled by a local policy; received a segment with logprobs=None")
    return samples, denominators[config.normalise]


class GRPOTrainer:
    """A `Trainer` for GRPO, with `model` as the reference policy.

    `max_tokens` is the loss denominator per episode when `grpo.normalise = "constant"`.
    """

    def __init__(
        self, model: Decoder, rollout_fn: RolloutFn, config: GRPOConfig, train_config: TrainConfig, max_tokens: int
    ) -> None:
        self.num_steps = config.steps
        self.optimizer_spec = OptimizerSpec(config, config.steps * config.epochs * config.minibatches)
        self.loss_fn = GRPOLoss(config)
        self._rollout_fn, self._max_tokens = rollout_fn, max_tokens
        self._config, self._train_config = config, train_config
        self._unscored_steps = 0
        self._has_reported_truncation = False
        self._reference_params = None
        if config.kl:
            # Copy only the trainable parameters, which are few with LoRA. The frozen ones are shared with the policy.
            params, _ = partition_params(model, train_config.top_layers, copy=False)
            cast = cast_params(params, model.dtype)
            self._reference_params = jax.tree.map(lambda new, old: jnp.copy(new) if new is old else new, cast, params)

    def prepare_step(self, step_index: int, policy: Decoder) -> StepInputs:
        config, rollouts = self._config, self._rollout_fn(step_index, policy)
        groups = build_scored_groups(rollouts, config)
        self._report_truncation(step_index, rollouts)
        self._raise_if_unscored(rollouts, groups)
        metrics = rollouts.figures() | {
            "unscored": len(rollouts.episodes) - sum(len(group.episodes) for group in groups),
            "flat_groups": sum(group.is_zero_variance for group in groups) / len(groups),
        }
        drop_zero_variance = config.flat_groups == "drop"
        groups = [group for group in groups if group.episodes and not (drop_zero_variance and group.is_zero_variance)]

        durations, updates, token_count = dict(rollouts.seconds), list[list[GRPOBatch]](), 0
        sharding, sid_vocab_size = get_named_sharding(policy.mesh, "batch"), policy.config.sid_vocab_size
        with record_duration(durations, "reference"):
            for index in range(config.minibatches):
                samples, denominator = build_grpo_samples(groups[index :: config.minibatches], config, self._max_tokens)
                if not samples:
                    continue
                rows, batch_size, seq_len = select_batch_shape(samples, policy, self._train_config)
                local_rows = get_addressable_rows(sharding, batch_size)
                batches = make_microbatches(rows, batch_size, seq_len, sid_vocab_size, denominator, local_rows)
                num_targets = sum(row.num_targets for row in rows)
                updates.append([self._make_grpo_batch(batch, policy, num_targets) for batch in batches])
                token_count += sum(row.num_tokens for row in rows)
            jax.block_until_ready(updates)
        metrics |= {f"seconds/{phase}": seconds for phase, seconds in durations.items()}
        return StepInputs(updates * config.epochs, metrics | {"tokens": token_count})

    def _make_grpo_batch(self, batch: Batch, policy: Decoder, num_targets: int) -> GRPOBatch:
        config, batch = self._config, shard_host_array(batch, policy.mesh, "batch")
        ref_logprobs = old_logprobs = None
        if self._reference_params is not None:
            ref_logprobs = _compute_logprobs(combine_params(policy, self._reference_params), batch, config.temperature)
        if config.epochs * config.minibatches > 1:
            old_logprobs = _compute_logprobs(policy, batch, config.temperature)
        return GRPOBatch(batch, ref_logprobs, old_logprobs, float(num_targets))

    def _report_truncation(self, step_index: int, rollouts: Rollouts) -> None:
        """Warn once if most replies end at the token limit, since rewards then score incomplete text."""
        truncated_count = sum(episode.events.get("truncated_replies", 0) for episode in rollouts.episodes)
        reply_count = sum(episode.events.get("turns", 0) for episode in rollouts.episodes)
        is_frequent = truncated_count >= max(1, TRUNCATION_WARNING_FRACTION * reply_count)
        if is_frequent and not self._has_reported_truncation:
            self._has_reported_truncation = True
            console.print(
                f"warning: {truncated_count} of {reply_count} replies in GRPO step {step_index + 1} were truncated "
                f"at rollout.max_tokens = {self._max_tokens} (or at rollout.max_context) and were scored "
                "incomplete; raise the limit"
            )

    def _raise_if_unscored(self, rollouts: Rollouts, groups: Sequence[ScoredGroup]) -> None:
        """Raise InputError after several consecutive steps without a scored episode, which indicates a broken task."""
        self._unscored_steps = 0 if any(group.episodes for group in groups) else self._unscored_steps + 1
        if self._unscored_steps == min(MAX_UNSCORED_STEPS, self.num_steps):
            message = f"No episode received a reward in {self._unscored_steps} consecutive GRPO steps. Last step"
            raise create_missing_reward_error(rollouts.episodes, message, list(self._config.channels))


@jax.jit
def _compute_logprobs(model: Decoder, batch: Batch, temperature: float) -> Array:
    return compute_token_logprobs(model, batch, temperature).logprob
