"""Recipe sections of the GenMem workflow."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from jaxmem.config.sections import (
    MAX_BEAMS,
    ConfigSection,
    GRPOConfig,
    LoRAConfig,
    OptimizerConfig,
    PolicyConfig,
    ProperFraction,
)

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class ScratchConfig(ConfigSection):
    """A small, randomly initialized Qwen3 with a vocabulary fitted to the run, in place of `model.source`."""

    layers: NonNegativeInt = 0
    """Number of layers. 0 uses `model.source` instead."""
    width: Annotated[int, Field(gt=0, multiple_of=32)] = 128
    """Hidden size, a multiple of 32."""
    vocabulary: Annotated[int, Field(ge=512)] = 2048
    """Maximum vocabulary size."""


class ColdStartConfig(ConfigSection):
    """GenMem's cold start, which distills episodes without memory into the first experiences."""

    attempts: NonNegativeInt = 4
    """Episodes on the first task of each task family. 0 distills only `data.runs`."""
    similarity: UnitInterval = 0.95
    """Skills with at least this cosine similarity are near-duplicates."""


class PracticeConfig(ConfigSection):
    """The temporary bank overlays on which GenMem's roles are trained."""

    rounds: PositiveInt = 2
    """Times that each task occurs in demonstrations and RL, with a write in between."""
    empty: UnitInterval = 0.2
    """Fraction of the tasks whose entry starts empty."""
    crossed: UnitInterval = 0.25
    """Fraction of the tasks that continue from other tasks' writes."""
    problems: PositiveInt = 1024
    """Tasks collected for each RL stage."""
    solved: UnitInterval = 0.25
    """Fraction that is kept of the tasks that succeed without memory."""


class MidtrainConfig(OptimizerConfig):
    """GenMem's mid-training: SFT of the roles on the teacher's demonstrations."""

    epochs: PositiveInt = 1
    """Passes over the examples."""
    rows: PositiveInt = 8
    """Packed sequences per step, over all devices."""
    replay: ProperFraction = 0.3
    """Fraction of the examples that replays SID alignment."""
    min_score: float = 1.0
    """Minimum task score of a demonstration."""


class RewardConfig(ConfigSection):
    """Rewards of GenMem's roles."""

    score: str = "success"
    """Name of the environment reward that is the task score."""
    both_correct: NonNegativeFloat = 0.1
    """Bonus for a task that succeeds both with and without memory."""


class MemoryGRPOConfig(GRPOConfig):
    """GRPO for the retriever or the evolver."""

    channels: dict[str, float] = Field(default={"process": 0.15, "outcome": 1.0})
    """Weights of the `process` and `outcome` rewards."""

    @field_validator("channels")
    @classmethod
    def _merge_default_weights(cls, weights: dict[str, float]) -> dict[str, float]:
        return cls.model_fields["channels"].default | weights


class MemoryRoleConfig(ConfigSection):
    """GenMem's retriever or evolver."""

    thought_tokens: NonNegativeInt = 128
    """Maximum tokens of a reasoning block. 0 disables reasoning."""
    max_tokens: PositiveInt = 512
    """Maximum tokens of an answer."""
    lora: LoRAConfig = LoRAConfig()
    grpo: MemoryGRPOConfig = MemoryGRPOConfig()


class RetrieverConfig(MemoryRoleConfig):
    """GenMem's retriever."""

    beams: Annotated[int, Field(ge=1, le=MAX_BEAMS)] = 50
    """Beam width of the SID search."""
    keep: PositiveInt = 5
    """Number of retrieved entries that are rewritten into guidance."""

    @model_validator(mode="after")
    def _validate_keep(self) -> Self:
        if self.keep > self.beams:
            raise ValueError(f"retriever.keep = {self.keep} must not exceed retriever.beams = {self.beams}")
        return self


class StackConfig(ConfigSection):
    """StackPlanner's limits, which replace `rollout.max_turns`."""

    active: PositiveInt = 50
    """Maximum notes on the stack. The oldest unpinned note is dropped first."""
    shown: PositiveInt = 12
    """Notes in the prompt: all pinned ones, then the newest."""
    actions: PositiveInt = 20
    """Maximum coordinator actions. After the last, the episode ends without an answer."""
    specialist_turns: PositiveInt = 10
    """Maximum replies per subtask, including the report."""


class PlannerLoRAConfig(LoRAConfig):
    """Low-rank adapters for the planner's RL stage."""

    rank: NonNegativeInt = 16
    """Adapter rank. 0 trains all parameters."""


class Planner(PolicyConfig):
    """GenMem's planner, which acts in the environment. By default it is `model.source`."""

    style: Literal["stack", "react"] = "stack"
    """StackPlanner (`stack`) or ReAct (`react`)."""
    taught: bool = False
    """Use the shared model as the planner, and train it on the teacher's episodes."""
    stack: StackConfig = StackConfig()
    lora: PlannerLoRAConfig = PlannerLoRAConfig()
    grpo: GRPOConfig = GRPOConfig()


class JudgeConfig(PolicyConfig):
    """GenMem's optional judge, which rates guidance and writes."""

    temperature: NonNegativeFloat = 0.0
    """Sampling temperature."""


class EvolveConfig(ConfigSection):
    """Online evolution of GenMem's bank."""

    start: Literal["built", "empty"] = "built"
    """Start from the `built` bank or from an `empty` one."""
    drift: bool = False
    """After the stream, continue with a drifted version of the environment."""
    batch: PositiveInt = 16
    """Tasks that read the same bank state before their writes are committed."""
    checkpoints: Annotated[int, Field(ge=2)] = 10
    """Number of evenly spaced evaluations on the stream, including its start and end."""
    baselines: tuple[Literal["tfidf", "dense"], ...] = ("tfidf", "dense")
    """Retrieval baselines that are scored at each evaluation."""
    harm: ProperFraction = 0.05
    """Significance level at which a revision that lowers success is reverted. 0 never reverts."""
