"""Context and tool usage statistics of one episode, and the reward penalties computed from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxmem.config import MemexSettings


@dataclass
class UsageStats:
    working_token_counts: list[int] = field(default_factory=list)  # Working context size at each turn.
    peak_tokens_per_step: list[int] = field(default_factory=lambda: [0])  # Largest total context per step.
    full_history_tokens: int = 0  # Peak context size that the same actions would need in full-history mode.
    call_count: int = 0  # Includes unparsable calls; a turn without a call counts as one.
    malformed_call_count: int = 0
    action_count: int = 0  # Actions sent to the environment.
    repeat_count: int = 0
    read_count: int = 0
    compression_count: int = 0
    rejected_call_count: int = 0  # Memory calls that returned an error.
    _recent_actions: set[str] = field(default_factory=set)  # Actions since the last state change.

    @property
    def step_count(self) -> int:
        return len(self.peak_tokens_per_step) - 1

    def record_context_size(self, token_count: int) -> None:
        self.peak_tokens_per_step[-1] = max(self.peak_tokens_per_step[-1], token_count)

    def record_step(self, actions: Sequence[str], changed: bool) -> None:
        """Record one environment step. If `changed`, only the first of `actions` can count as a repeat."""
        for action in actions[:1] if changed else actions:
            self.repeat_count += action in self._recent_actions
            self._recent_actions.add(action)
        if changed:
            self._recent_actions.clear()
        self.action_count += len(actions)
        self.peak_tokens_per_step.append(0)

    def compute_penalties(self, threshold: int) -> dict[str, float]:
        """Return the context, repeat and format penalties, each in [0, 1]."""
        excess_tokens = sum(max(token_count - threshold, 0) for token_count in self.working_token_counts)
        return {
            "context": min(excess_tokens / (threshold * max(len(self.working_token_counts), 1)), 1.0),
            "repeat": self.repeat_count / max(self.action_count, 1),
            "format": self.malformed_call_count / max(self.call_count, 1),
        }

    def compute_total_penalty(self, settings: MemexSettings) -> float:
        """Return the amount to subtract from the task score: weighted penalties plus read and write costs."""
        penalties = self.compute_penalties(settings.threshold)
        weighted_sum = sum(getattr(settings, f"{name}_weight") * value for name, value in penalties.items())
        return weighted_sum + settings.read_cost * self.read_count + settings.write_cost * self.compression_count

    def compute_metrics(self, threshold: int) -> dict[str, float | list[int]]:
        """Return the episode's metrics. Reads and compressions are per step, because both grow with its length."""
        step_count = max(self.step_count, 1)
        return {
            "steps": self.step_count,
            "peak_context": max(self.peak_tokens_per_step),
            "full_history": self.full_history_tokens,
            "reads_per_step": self.read_count / step_count,
            "compressions_per_step": self.compression_count / step_count,
            "refused_calls": self.rejected_call_count,
            **{f"{name}_penalty": value for name, value in self.compute_penalties(threshold).items()},
            "context": self.peak_tokens_per_step[:step_count],
        }
