"""Rollouts for GRPO: groups of episodes sampled with the current weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxmem.config import GRPOConfig, Rollout, Sampling
from jaxmem.models.decoder import Decoder
from jaxmem.rollout.local import LocalPolicy
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Task
from jaxmem.sid.trie import Trie
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Episode, Rollouts
from jaxmem.utils.selection import select_from_epochs


@dataclass(frozen=True)
class GRPORolloutFn:
    """Samples the rollouts of a GRPO step. `seed` and the step determine the problems and the sampling seeds."""

    task: Task
    chat: Chat
    grpo_config: GRPOConfig
    rollout_config: Rollout
    seed: int
    trie: Trie | None = None
    stop_token_ids: Sequence[int] | None = None

    def __call__(self, step: int, model: Decoder) -> Rollouts:
        grpo = self.grpo_config
        policy = create_rollout_policy(model, self.chat, grpo, self.rollout_config, self.trie, self.stop_token_ids)
        problems = get_step_problem_indices(len(self.task), grpo, step, self.seed)
        rollouts = roll_out(policy, self.task, problems, self.rollout_config, group=grpo.group, seed=(self.seed, step))
        reward_names = list(grpo.channels) or rollouts.reward_names
        groups = [[_check_reward_names(episode, reward_names) for episode in group] for group in rollouts.groups]
        return replace(rollouts, groups=groups)


def create_rollout_policy(
    model: Decoder,
    chat: Chat,
    grpo: GRPOConfig,
    rollout_config: Rollout,
    trie: Trie | None = None,
    stop_token_ids: Sequence[int] | None = None,
) -> LocalPolicy:
    sampling = Sampling(temperature=grpo.temperature, top_k=grpo.top_k, top_p=grpo.top_p)
    return LocalPolicy(
        model, chat, sampling, rollout_config, group=grpo.group, trie=trie, stop_token_ids=stop_token_ids
    )


def _check_reward_names(episode: Episode, reward_names: Sequence[str]) -> Episode:
    """Mark the episode as failed if it lacks one of `reward_names`.

    A reward of None means that scoring failed and is allowed. An absent reward is a bug in the task.
    """
    missing = [name for name in reward_names if name not in episode.rewards]
    if episode.error or not missing or None in episode.rewards.values():
        return episode
    error = f"MissingReward: {dict(episode.rewards)} has no {missing[0]!r}; every episode must return every reward"
    return replace(episode, rewards={}, error=error)


def get_step_problem_indices(dataset_size: int, grpo: GRPOConfig, step: int, seed: int) -> list[int]:
    return select_from_epochs(range(dataset_size), range(step * grpo.prompts, (step + 1) * grpo.prompts), seed)
