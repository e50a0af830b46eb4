"""Data types shared by agents, samplers and trainers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NotRequired, TypedDict

import numpy as np
from jaxtyping import Bool, Float, Int

EPISODE_EVENT_NAMES = (
    "turns",
    "malformed_calls",
    "truncated_replies",
    "replacements",
    "out_of_turns",
    "out_of_context",
    "failed_closes",
)

ToolSchema = Mapping[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class Message(TypedDict):
    """A chat message. Each tool call of an assistant message is answered by one "tool" message, in order."""

    role: str
    content: str
    tool_calls: NotRequired[list[ToolCall]]
    # Reasoning that a server returned separately. Otherwise it is in `content`, between <think> tags.
    reasoning_content: NotRequired[str]
    # A local model's raw output, including calls. The chat template receives it unless the message was edited.
    verbatim: NotRequired[str]
    sids: NotRequired[str]  # SID tokens to prepend. Inside `content` they would be escaped as text.


@dataclass(frozen=True)
class Text:
    """A free-text part of a response template.

    Args:
        max_tokens: Maximum number of tokens to sample.
        until: A token, as text or ID, that ends the part and is included in it.
    """

    max_tokens: int
    until: str | int | None = None


@dataclass(frozen=True)
class Address:
    """A part of a response template that is one SID.

    Args:
        occupied: Restrict sampling to SIDs that have an entry. If false, any SID can be sampled.
    """

    occupied: bool = True


def get_common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the number of leading tokens that are equal in both sequences."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


@dataclass(frozen=True, slots=True)
class Segment:
    """The exact tokens of one context. The targets are the tokens for which `loss_mask` is true.

    Attributes:
        tokens: Token IDs of the prompts and replies.
        loss_mask: Whether each token is trained on.
        allowed: The SID tokens that were allowed for each target. An all-false row means the whole vocabulary.
        logprobs: The sampler's log-probability of each target, or None for a demonstration.
    """

    tokens: Int[np.ndarray, " seq_len"]
    loss_mask: Bool[np.ndarray, " seq_len"]
    allowed: Bool[np.ndarray, "target sid"] | None = None
    logprobs: Float[np.ndarray, " target"] | None = None

    @classmethod
    def from_turn(
        cls, prompt: list[int], reply: list[int], allowed: np.ndarray | None = None, logprobs: np.ndarray | None = None
    ) -> "Segment":
        tokens = np.array(prompt + reply, np.int32)
        return cls(tokens, np.arange(len(tokens)) >= len(prompt), allowed, logprobs)

    def merge_continuation(self, turn: "Segment") -> "Segment | None":
        """Return both segments as one, or None unless the prompt of `turn` starts with this segment's tokens."""
        prefix_length = len(self.tokens)
        if not np.array_equal(turn.tokens[:prefix_length], self.tokens) or turn.loss_mask[:prefix_length].any():
            return None

        def concatenate_optional(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
            return None if first is None or second is None else np.concatenate([first, second])

        mask = np.concatenate([self.loss_mask, turn.loss_mask[prefix_length:]])
        allowed = concatenate_optional(self.allowed, turn.allowed)
        return Segment(turn.tokens, mask, allowed, concatenate_optional(self.logprobs, turn.logprobs))


@dataclass(frozen=True, slots=True)
class Episode:
    """One sampled or demonstrated episode of a task.

    Attributes:
        segments: The token sequences of its contexts.
        rewards: Rewards by name. A value is None if scoring failed.
        task: The name of the alignment task or role that it trains, if any.
        messages: The full transcript, including contexts that were replaced.
        events: Counts of events such as "turns" and "truncated_replies".
        error: The cause if the episode failed; it then has no rewards.
        measures: Environment metrics, which are not trained on: scalars, and lists with one value per step.
    """

    segments: tuple[Segment, ...]
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    task: str = ""
    messages: tuple[Message, ...] = ()
    events: Mapping[str, int] = field(default_factory=dict)
    error: str | None = None
    measures: Mapping[str, Any] = field(default_factory=dict)

    @property
    def num_targets(self) -> int:
        return sum(int(segment.loss_mask.sum()) for segment in self.segments)

    @property
    def trainable_segments(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.loss_mask.any()]


@dataclass(frozen=True)
class Rollouts:
    """One group of episodes per problem, and the seconds spent in each phase."""

    groups: Sequence[Sequence[Episode]]
    seconds: Mapping[str, float] = field(default_factory=dict)

    @property
    def episodes(self) -> list[Episode]:
        """The episodes of all groups, in order."""
        return [episode for group in self.groups for episode in group]

    @property
    def reward_names(self) -> list[str]:
        """The names of the rewards that at least one episode has a value for."""
        names = {name for episode in self.episodes for name, score in episode.rewards.items() if score is not None}
        return sorted(names)

    def figures(self) -> dict[str, float]:
        """Compute aggregate metrics over all episodes.

        Returns:
            Means per episode, by metric name. `reward/NAME` averages over the episodes that have the reward, and
            `missing/NAME` counts the others.
        """
        episodes = self.episodes
        metrics: dict[str, float] = {"failed": sum(episode.error is not None for episode in episodes)}
        for name in self.reward_names:
            scores = [score for episode in episodes if (score := episode.rewards.get(name)) is not None]
            metrics[f"reward/{name}"] = float(np.mean(scores))
            metrics[f"missing/{name}"] = len(episodes) - len(scores)
        for name in EPISODE_EVENT_NAMES:
            metrics[f"events/{name}"] = float(np.mean([episode.events.get(name, 0) for episode in episodes]))
        env_metrics = defaultdict[str, list[float]](list)
        for name, value in (pair for episode in episodes for pair in episode.measures.items()):
            if isinstance(value, Real):
                env_metrics[f"measures/{name}"].append(float(value))
        metrics |= {name: float(np.mean(values)) for name, values in env_metrics.items()}
        context_lengths = [[len(segment.tokens) for segment in episode.segments] for episode in episodes]
        return metrics | {
            "length/sampled": float(np.mean([episode.num_targets for episode in episodes])),
            "length/context": float(np.mean([max(lengths, default=0) for lengths in context_lengths])),
            "episode_tokens": sum(map(sum, context_lengths)),
        }
