"""Tasks built from data rows and user-defined functions."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from jaxmem.rollout.protocols import Env, Observation, Reply, Rewards
from jaxmem.types import Episode, Message

TaskRow = Mapping[str, Any]
RewardValue = float | Rewards | None


@dataclass(frozen=True)
class SingleTurnEnv:
    """An environment that asks one question and ends after the reply."""

    question: str
    system_prompt: str = ""

    def reset(self) -> Observation:
        system_messages = [Message(role="system", content=self.system_prompt)] if self.system_prompt else []
        return Observation([*system_messages, Message(role="user", content=self.question)])

    def step(self, reply: Reply) -> Observation:
        return Observation(done=True)


@dataclass(frozen=True)
class RowTask:
    """A task with one problem per data row.

    The rewards combine the environment's `score()`, if it has one, with the `reward` function. Each returns either a
    mapping of named rewards or a single number, which is named "score" or "reward" respectively.

    Args:
        rows: One mapping per problem.
        make_env: Creates an environment from a row.
        reward: Scores an episode from its row and messages. Required if the environment has no `score` method.
    """

    rows: Sequence[TaskRow]
    make_env: Callable[[TaskRow], Env]
    reward: Callable[[TaskRow, Sequence[Message]], RewardValue] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def create_env(self, problem: int) -> Env:
        """Create an environment for the row at index `problem`."""
        # Copy the row, so that an environment that mutates it cannot affect other episodes.
        return self.make_env(deepcopy(self.rows[problem]))

    def score_episode(self, problem: int, env: Env, episode: Episode) -> Rewards:
        """Compute the rewards of a finished episode.

        Args:
            problem: The row index.
            env: The environment in which the episode ran.
            episode: The finished episode.

        Returns:
            The rewards by name.

        Raises:
            TypeError: If `env` has no `score` method and `reward` is None.
            ValueError: If `env.score()` and `reward` return the same reward name.
        """
        scores: dict[str, RewardValue] = {"score": env.score()} if hasattr(env, "score") else {}
        if self.reward:
            scores["reward"] = self.reward(deepcopy(self.rows[problem]), episode.messages)
        if not scores:
            raise TypeError(f"{type(env).__name__} has no score method, and there is no reward function")
        rewards: dict[str, float | None] = {}
        for name, score in scores.items():
            named_rewards = to_named_rewards(name, score)
            if duplicates := rewards.keys() & named_rewards:
                raise ValueError(f"the environment and the reward function both return {min(duplicates)!r}")
            rewards |= named_rewards
        return rewards


def to_named_rewards(name: str, score: RewardValue) -> Rewards:
    return score if isinstance(score, Mapping) else {name: score}
