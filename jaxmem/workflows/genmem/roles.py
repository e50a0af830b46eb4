"""Creates the policies of a GenMem run's roles and loads their weights."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from jaxmem.config import RL_STAGES, Recipe, Sampling
from jaxmem.genmem.agent import Evolver, GenMemAgent
from jaxmem.genmem.annotator import LLMAnnotator
from jaxmem.genmem.memory_lookup import RolePromptFormat
from jaxmem.genmem.planner_runner import PlannerRunner
from jaxmem.genmem.retriever import GenMemRetriever
from jaxmem.hf.load import load_model, load_reranker
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.decoder import Decoder, cast_params
from jaxmem.rollout.local import DEFAULT_PREFIX_GROUP_SIZE, LocalPolicy
from jaxmem.rollout.protocols import Policy
from jaxmem.tokenization.chat import Chat
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.shared import weights

GENMEM_ROLES = ("retriever", "evolver", "planner")


def create_annotator(context: GenMemContext, role: str) -> LLMAnnotator:
    recipe = context.recipe
    return LLMAnnotator(context.create_policy(role), recipe.rollout, getattr(recipe, role).max_tokens, recipe.seed)


def create_planner_runner(context: GenMemContext, policy: Policy) -> PlannerRunner:
    recipe, task = context.recipe, context.task_loader.create_row_task([])
    return PlannerRunner(policy, task, recipe.planner, recipe.rollout, recipe.reward.score, recipe.memex, recipe.seed)


def create_initial_planner(context: GenMemContext) -> PlannerRunner:
    """Create the planner used before training. With `planner.taught`, the teacher acts as the planner."""
    role = "teacher" if context.recipe.planner.taught else "planner"
    return create_planner_runner(context, context.create_policy(role))


def create_prompt_format(recipe: Recipe, tokenizer: Tokenizer, role: str) -> RolePromptFormat:
    """Create a role's prompt format. Its response template controls reasoning, so Chat must not add or drop any."""
    rollout_config = recipe.rollout.model_copy(update={"append_only": True, "max_turns": 2})
    chat = Chat(tokenizer, True, prefill_reasoning=False)
    return RolePromptFormat(role == "evolver", chat, getattr(recipe, role), recipe.model, rollout_config)


def create_retriever(recipe: Recipe, tokenizer: Tokenizer, model: Decoder) -> GenMemRetriever:
    search, reranker = recipe.search, None
    if search.reranker and recipe.retriever.keep < recipe.retriever.beams:
        reranker = load_reranker(search.reranker, search.dtype, search.rerank_max_tokens)
    return GenMemRetriever(model, create_prompt_format(recipe, tokenizer, "retriever"), recipe.retriever, reranker)


def create_evolver(recipe: Recipe, tokenizer: Tokenizer, model: Decoder) -> Evolver:
    prompt_format = create_prompt_format(recipe, tokenizer, "evolver")
    chat, rollout_config = prompt_format.chat, prompt_format.rollout_config
    policy = LocalPolicy(model, chat, Sampling(temperature=0), rollout_config, group=DEFAULT_PREFIX_GROUP_SIZE)
    return Evolver(policy, prompt_format)


@dataclass(frozen=True)
class RoleLoader:
    """Loads the roles' weights. Roles with LoRA adapters or without RL share one copy of the frozen base model."""

    context: GenMemContext

    def create_agent(self, trained_stages: Collection[str] = RL_STAGES) -> GenMemAgent:
        """Create an agent with the weights of the RL stages that are in both the recipe and `trained_stages`."""
        context, recipe, tokenizer = self.context, self.context.recipe, self.context.model_tokenizer
        retriever = create_retriever(recipe, tokenizer, self.load_frozen_model("retriever", trained_stages))
        evolver = create_evolver(recipe, tokenizer, self.load_frozen_model("evolver", trained_stages))
        if recipe.planner.url or recipe.planner.script:
            planner = create_planner_runner(context, context.create_policy("planner"))
        else:
            planner = self.create_local_planner(self.load_frozen_model("planner", trained_stages), self.planner_chat)
        return GenMemAgent(retriever, planner, evolver)

    def create_local_planner(self, model: Decoder, chat: Chat) -> PlannerRunner:
        recipe = self.context.recipe
        sampling = Sampling(temperature=recipe.evaluate.temperature)
        policy = LocalPolicy(model, chat, sampling, recipe.rollout, group=DEFAULT_PREFIX_GROUP_SIZE)
        return create_planner_runner(self.context, policy)

    @cached_property
    def planner_chat(self) -> Chat:
        recipe = self.context.recipe
        tokenizer = self.context.model_tokenizer if recipe.planner.taught else load_tokenizer(self.planner_source)
        return Chat(tokenizer, recipe.rollout.thinking)

    @property
    def planner_source(self) -> str:
        return self.context.recipe.planner.source or self.context.recipe.model.source

    def load_frozen_model(self, role: str, trained_stages: Collection[str]) -> Decoder:
        stage, base = f"{role}_rl", self._planner_base if self.has_separate_base(role) else self._shared_base
        if stage not in trained_stages or stage not in self.context.recipe.stages:
            return base
        model = weights.restore_stage_weights(self.context, stage, self._add_adapters(role, base))
        return _cast_to_compute_dtype(model)

    def load_initial_model(self, role: str, *, full_precision: bool = False) -> Decoder:
        """Load the model that the role's RL starts from. It is a fresh copy without LoRA or with `full_precision`."""
        if full_precision or not getattr(self.context.recipe, role).lora.rank:
            return self._add_adapters(role, self._load_base(self.has_separate_base(role)))
        return self._add_adapters(role, self.load_frozen_model(role, ()))

    def has_separate_base(self, role: str) -> bool:
        return role == "planner" and not self.context.recipe.planner.taught

    @cached_property
    def _shared_base(self) -> Decoder:
        return _cast_to_compute_dtype(self._load_base(is_separate=False))

    @cached_property
    def _planner_base(self) -> Decoder:
        return _cast_to_compute_dtype(self._load_base(is_separate=True))

    def _load_base(self, is_separate: bool) -> Decoder:
        if not is_separate:
            return weights.load_weights(self.context, "midtrain")
        model = load_model(self.planner_source, "float32", self.context.device_mesh)
        return weights.apply_training_config(self.context, model, self.planner_chat.tokenizer.vocab_size)

    def _add_adapters(self, role: str, base: Decoder) -> Decoder:
        return weights.maybe_add_adapters(base, getattr(self.context.recipe, role).lora, self.context.recipe.seed)


def _cast_to_compute_dtype(model: Decoder) -> Decoder:
    return replace(model, params=cast_params(model.params, model.dtype))
