"""The storage format and filtering of teacher episodes for supervised training."""

from pathlib import Path

import numpy as np

from jaxmem.config import SHAPED_REWARD_NAME
from jaxmem.runs.context import RunContext
from jaxmem.runs.shards import ShardRecord, read_shards
from jaxmem.types import Episode, Segment

STORED_EPISODE_FIELDS = ("task", "rewards", "events", "error", "messages", "measures")


def serialize_episode(episode: Episode) -> ShardRecord:
    segments = [(segment.tokens.tolist(), segment.loss_mask.astype(int).tolist()) for segment in episode.segments]
    return {name: getattr(episode, name) for name in STORED_EPISODE_FIELDS} | {"segments": segments}


def read_demonstrations(directory: Path) -> list[Episode]:
    episodes = []
    for record in read_shards(directory):
        segments = [Segment(np.array(ids, np.int32), np.array(mask, bool)) for ids, mask in record.pop("segments")]
        episodes.append(Episode(tuple(segments), **record))
    return episodes


def read_valid_demonstrations(context: RunContext, min_reward: float | None) -> list[Episode]:
    """Return the error-free demonstrations whose task rewards, if they have any, sum to at least `min_reward`."""
    ignored_name = SHAPED_REWARD_NAME if context.recipe.memex.enabled else None

    def is_valid(episode: Episode) -> bool:
        if episode.error or episode.events.get("malformed_calls") or not episode.num_targets:
            return False
        rewards = [reward for name, reward in episode.rewards.items() if name != ignored_name]
        # A missing reward (None) makes the sum NaN, which fails the comparison.
        return min_reward is None or not rewards or np.array(rewards, float).sum() >= min_reward

    return list(filter(is_valid, read_demonstrations(context.run_directory.demonstrations_directory)))
