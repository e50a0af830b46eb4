"""The worst-case shapes of each training stage of a recipe."""

from dataclasses import dataclass
from functools import partial

from jaxmem.capacity.model_configs import build_trained_config, get_planned_levels
from jaxmem.config import RL_STAGES, GRPOConfig, Recipe
from jaxmem.errors import InputError
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.models.quantization import Quantizer
from jaxmem.ops.batching import get_bucket_length

TEMPLATE_TOKENS = 64  # Allowance for the prompt template around a query or text.
SFT_STAGES = ("align", "sft", "midtrain")
TRAINING_STAGES = (*SFT_STAGES, "grpo", *RL_STAGES)


@dataclass(frozen=True)
class Workload:
    stage: str
    config: DecoderConfig
    dtype: str
    quantizer: Quantizer | None
    top_layers: int
    seq_len: int
    rows_per_step: int
    grpo: GRPOConfig | None = None
    context_length: int = 0  # Of one sequence in the sampler.
    reply_length: int = 0
    num_frozen_roles: int = 0  # Other GenMem models in memory during the stage, each with its own sampler.

    @property
    def bytes_per_element(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def has_reference_model(self) -> bool:
        return bool(self.grpo and self.grpo.kl)


def build_workloads(recipe: Recipe) -> list[Workload]:
    """Return one workload per training stage, assuming that all rows and episodes have the maximum length."""
    workloads = [_build_workload(recipe, stage) for stage in recipe.stages if stage in TRAINING_STAGES]
    if not workloads:
        raise InputError(f"stages must include one of {list(TRAINING_STAGES)}; received {list(recipe.stages)}")
    return workloads


def _build_workload(recipe: Recipe, stage: str) -> Workload:
    train, rollout, model = recipe.train, recipe.rollout, recipe.model
    section = getattr(recipe, stage.removesuffix("_rl")) if stage in RL_STAGES else recipe
    starts_from_base = stage == "planner_rl" and not recipe.planner.taught  # Then the planner has no SID tokens.
    source = (recipe.planner.source or model.source) if starts_from_base else ""
    config = build_trained_config(recipe, section.lora, source)
    dtype = "bfloat16" if model.dtype == "auto" else model.dtype
    make_workload = partial(Workload, stage, config, dtype, Quantizer.from_config(recipe.quantise), train.top_layers)

    if stage in SFT_STAGES:
        max_length = model.max_text_tokens + TEMPLATE_TOKENS if stage == "align" else rollout.max_context
        seq_len = train.row_length if max_length <= train.row_length else get_bucket_length(max_length)
        return make_workload(seq_len, getattr(recipe, stage).rows)
    grpo, context_length, reply_length = section.grpo, rollout.max_context, rollout.max_tokens
    group_tokens = grpo.group * context_length
    if recipe.workflow_kind == "retrieval":
        context_length, reply_length = model.max_query_tokens + TEMPLATE_TOKENS, len(get_planned_levels(recipe))
        group_tokens = context_length + grpo.group * reply_length
    seq_len = max(train.row_length, get_bucket_length(context_length))
    rows_per_step = -(-grpo.prompts * group_tokens // seq_len)
    num_frozen_roles = 3 if stage in RL_STAGES else 0
    return make_workload(seq_len, rows_per_step, grpo, context_length, reply_length, num_frozen_roles)
