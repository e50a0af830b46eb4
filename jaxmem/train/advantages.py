"""Group-relative advantages (GenMem, Eq. 9)."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from jaxmem.types import Episode

EPSILON = 1e-6
MIN_REWARD_STD = 1e-9


def compute_group_advantages(
    group: Sequence[Episode], reward_weights: Mapping[str, float], standardize: bool = True
) -> Float[np.ndarray, " episode"]:
    """Center, and optionally standardize, each named reward within `group`, and return their weighted sum.

    An episode with a missing or non-finite reward gets NaN and is excluded from the group's statistics.
    """
    rewards = np.array([[episode.rewards.get(name) for name in reward_weights] for episode in group], np.float64)
    rewards = rewards.reshape(len(group), len(reward_weights))
    is_scored = np.isfinite(rewards).all(axis=1) & bool(reward_weights)
    advantages = np.where(is_scored, 0.0, np.nan)
    if is_scored.sum() > 1:
        std = rewards[is_scored].std(axis=0, ddof=1)
        centered = rewards[is_scored] - rewards[is_scored].mean(axis=0)
        scaled = centered / (std + EPSILON) if standardize else centered
        # Equal rewards can have a tiny nonzero std from rounding, which must not produce an advantage.
        advantages[is_scored] = np.where(std > MIN_REWARD_STD, scaled, 0) @ list(reward_weights.values())
    return advantages
