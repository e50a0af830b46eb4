"""The `memex` recipe section."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from jaxmem.config.sections import ConfigSection

MemexMode = Literal["indexed", "full_history", "truncation", "summary_only", "bm25"]
MEMEX_MODES: tuple[MemexMode, ...] = get_args(MemexMode)
SHAPED_REWARD_NAME = "shaped"  # The task reward minus Memex's penalties.


class MemexSettings(ConfigSection):
    """Settings of Memex, the memory inside one episode. Sizes are in tokens."""

    enabled: bool = False
    """Wrap the task, or GenMem's planner, in Memex. In a recipe, any other `memex` key implies it."""
    mode: MemexMode = "indexed"
    """Indexed memory, or one of the baselines."""
    threshold: PositiveInt = 8000
    """Token budget of the working context."""
    summary_tokens: PositiveInt = 300
    """A summary is truncated to this length."""
    page_tokens: Annotated[int, Field(ge=32)] = 1000
    """Size of an automatic block, an index page or a search result."""
    names: NonNegativeInt = 8
    """Number of block names in each status line."""
    max_reads: NonNegativeInt = 0
    """Maximum memory reads between two actions. 0 is unlimited."""
    max_blocks: NonNegativeInt = 0
    """Maximum stored blocks; the least recently used is evicted, automatic blocks first. 0 is unlimited."""
    score: str = ""
    """Task reward that the penalties are subtracted from. Default: `success`, or else the sum of all rewards."""
    context_weight: NonNegativeFloat = 1.0
    """Weight of the context overflow penalty."""
    repeat_weight: NonNegativeFloat = 1.0
    """Weight of the repeated action penalty."""
    format_weight: NonNegativeFloat = 1.0
    """Weight of the malformed call penalty."""
    read_cost: NonNegativeFloat = 0.0
    """Penalty per successful read."""
    write_cost: NonNegativeFloat = 0.0
    """Penalty per successful compression."""
    baselines: tuple[MemexMode, ...] = ()
    """Other modes to train and evaluate in the same way. Not available with GenMem."""

    @model_validator(mode="after")
    def _validate_budget_and_baselines(self) -> Self:
        if self.summary_tokens >= self.threshold:
            raise ValueError(
                f"memex.summary_tokens must be less than memex.threshold = {self.threshold}, got {self.summary_tokens}"
            )
        if self.mode in self.baselines:
            raise ValueError(f"memex.baselines must not contain {self.mode}, which is memex.mode")
        return self
