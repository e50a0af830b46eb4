"""The compute estimate of `jaxmem run --check`."""

import math
from collections.abc import Collection
from typing import NotRequired, TypedDict

import jax

from jaxmem.capacity.roofline import estimate_forward_flops
from jaxmem.capacity.throughput import measure_matmul_flops
from jaxmem.config import GRPOConfig, MidtrainConfig, Recipe, SFTConfig
from jaxmem.distributed.runtime import resolve_compute_dtype
from jaxmem.genmem.memory_lookup import CHARACTERS_PER_TOKEN
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.runs.context import RunContext
from jaxmem.runs.workflow import StageCost, Workflow
from jaxmem.utils.selection import subsample_rows
from jaxmem.workflows.shared.context import TaskDataContext
from jaxmem.workflows.shared.validation import TRIAL_REPLY, TRIAL_ROW_COUNT, get_initial_messages
from jaxmem.workflows.shared.weights import count_params, read_model_config

# The fraction of the measured matmul throughput that whole stages typically reach.
CPU_UTILIZATION = 0.8
ACCELERATOR_UTILIZATION = 0.5
TURN_OVERHEAD_TOKENS = 8  # Chat template tokens per turn, excluding the shared system prompt.


class StageEstimate(TypedDict):
    done: bool
    steps: NotRequired[int]
    tokens: NotRequired[int]
    flops: NotRequired[float]
    seconds: NotRequired[float]


class CostEstimate(TypedDict):
    """The result of `check_recipe`, whose docstring describes the keys."""

    data: dict[str, int]
    devices: str
    flops_per_second: float
    stages: dict[str, StageEstimate]
    seconds: float
    plays_episodes: bool
    weight_bytes: int


def estimate_run_cost[T: RunContext](workflow: Workflow[T], context: T, done_stages: Collection[str]) -> CostEstimate:
    config, mesh = read_model_config(context), context.device_mesh
    costs = workflow.estimate_costs(context, config)
    utilization = CPU_UTILIZATION if jax.default_backend() == "cpu" else ACCELERATOR_UTILIZATION
    flops_per_second = utilization * measure_matmul_flops(resolve_compute_dtype(context.recipe.model.dtype)) * mesh.size
    stages = {name: StageEstimate(done=name in done_stages) for name in context.stage_names}
    for name, (tokens, flops, steps) in costs.items():
        if name in stages and name not in done_stages:
            seconds = flops / flops_per_second
            stages[name] = StageEstimate(done=False, steps=steps, tokens=round(tokens), flops=flops, seconds=seconds)
    return {
        "data": context.row_counts,
        "devices": f"{mesh.size} x {jax.devices()[0].device_kind}",
        "flops_per_second": flops_per_second,
        "stages": stages,
        "seconds": sum(stage.get("seconds", 0) for stage in stages.values()),
        "plays_episodes": workflow.has_episodes,
        "weight_bytes": 4 * count_params(config, mesh),
    }


class EpisodeCostModel:
    """Estimates the cost of training on a task from the first turn of a few episodes.

    Later turns are unknown, so every reply and observation is assumed to have `rollout.max_tokens` tokens.
    """

    def __init__(self, context: TaskDataContext, config: DecoderConfig) -> None:
        self.recipe, self.config, rollout = context.recipe, config, context.recipe.rollout
        rows = subsample_rows(context.task_splits.train, TRIAL_ROW_COUNT, self.recipe.seed)
        task, policy = context.task_loader.create_row_task(rows), ScriptedPolicy(lambda request: TRIAL_REPLY)
        episodes = roll_out(policy, task, range(len(task)), rollout.model_copy(update={"max_turns": 1})).episodes
        prompt_length = max(
            sum(len(message["content"]) / CHARACTERS_PER_TOKEN + TURN_OVERHEAD_TOKENS for message in messages)
            for messages in map(get_initial_messages, episodes)
        )
        turn_count = rollout.max_turns if any(episode.events.get("out_of_turns") for episode in episodes) else 1
        full_length = math.ceil(prompt_length) + (2 * turn_count - 1) * rollout.max_tokens
        self.episode_length = min(rollout.max_context, full_length)
        self.completion_length = max(self.episode_length - prompt_length, 0)
        self.flops_per_token = estimate_forward_flops(config, self.episode_length)

    def estimate_sft_cost(self, sft: SFTConfig | MidtrainConfig) -> StageCost:
        tokens = sft.epochs * self.recipe.teacher.episodes * self.episode_length
        steps = math.ceil(tokens / (sft.rows * max(self.recipe.train.row_length, self.episode_length)))
        return StageCost(tokens, count_training_passes(self.recipe, self.config) * tokens * self.flops_per_token, steps)

    def estimate_grpo_cost(self, grpo: GRPOConfig) -> StageCost:
        prompt_length = self.episode_length - self.completion_length
        pass_count = count_training_passes(self.recipe, self.config)
        return estimate_grpo_cost(grpo, prompt_length, self.completion_length, self.flops_per_token, pass_count)


def estimate_grpo_cost(
    grpo: GRPOConfig, prompt_length: float, completion_length: float, flops_per_token: float, training_passes: float
) -> StageCost:
    """Count one prompt per group. Each token is sampled, scored by the reference model if any, and trained on."""
    tokens = grpo.steps * grpo.prompts * (prompt_length + grpo.group * completion_length)
    return StageCost(tokens, tokens * flops_per_token * (1 + bool(grpo.kl) + grpo.epochs * training_passes), grpo.steps)


def count_training_passes(recipe: Recipe, config: DecoderConfig) -> float:
    """Return the cost of training on a token, in forward passes."""
    trained_fraction = min((recipe.train.top_layers or config.num_layers) / config.num_layers, 1)
    has_weight_gradients, is_recomputed = not recipe.lora.rank, recipe.train.remat is not False
    return 1 + trained_fraction * (1 + has_weight_gradients + is_recomputed)
