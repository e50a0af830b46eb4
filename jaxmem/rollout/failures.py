"""Checks that turn a batch of failed episodes into one InputError."""

from collections.abc import Sequence

from jaxmem.errors import InputError
from jaxmem.types import Episode


def raise_if_all_failed(episodes: Sequence[Episode], context: str) -> None:
    """Raise InputError if there are episodes and each has an error. `context` prefixes the message."""
    if episodes and all(episode.error for episode in episodes):
        raise InputError(f"{context}: all {len(episodes):,} episodes failed. First error: {episodes[0].error}")


def create_missing_reward_error(
    episodes: Sequence[Episode], context: str, reward_names: Sequence[str] = ()
) -> InputError:
    """Return the error for `episodes` of which none received a reward, explained by the first episode."""
    first = episodes[0]
    expected = f" for {', '.join(map(repr, reward_names))}" if reward_names else ""
    reason = first.error or f"its rewards were {dict(first.rewards)}"
    return InputError(f"{context}: none of {len(episodes):,} episodes has a score{expected}. First episode: {reason}")
