"""The input checks of a GenMem run."""

from dataclasses import replace

from jaxmem.config import Planner
from jaxmem.errors import InputError
from jaxmem.genmem.agent import validate_scores
from jaxmem.hf.load import load_reranker
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.sid.collisions import check_capacity
from jaxmem.sid.space import SidSpace
from jaxmem.types import Rollouts
from jaxmem.utils.selection import subsample_rows
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.genmem.roles import create_planner_runner
from jaxmem.workflows.shared import validation
from jaxmem.workflows.shared.validation import TRIAL_REPLY, TRIAL_ROW_COUNT, validate_reward_names


def validate_genmem_inputs(context: GenMemContext) -> None:
    recipe = context.recipe
    context.task_splits, context.device_mesh, context.general_texts  # noqa: B018 (Loading validates them.)
    validation.validate_plugin_signatures(context)
    inputs = context.genmem_inputs
    context.text_embedder  # noqa: B018
    if not (recipe.cold_start.attempts or inputs.runs or inputs.experiences):
        raise InputError("with cold_start.attempts = 0 the bank needs data.runs or data.experiences")
    if recipe.codebook.collisions == "separate":
        check_capacity(SidSpace(recipe.codebook.levels), _count_expected_entries(context))
    if recipe.model.source:
        planner_lora_configs = [] if recipe.planner.source else [recipe.planner.lora]
        validation.validate_base_model(context, [recipe.retriever.lora, recipe.evolver.lora, *planner_lora_configs])
    if recipe.search.reranker and recipe.retriever.keep < recipe.retriever.beams:
        load_reranker(recipe.search.reranker)
    validation.validate_policy(context, "teacher", last_stage="demonstrate")
    validation.validate_policy(context, "judge", last_stage="export")
    validation.validate_policy(context, "planner", last_stage="evaluate", lora_config=recipe.planner.lora)
    if context.run_directory.get_stage_results("cold_start") is None:
        _run_trial_episodes(context)


def _count_expected_entries(context: GenMemContext) -> int:
    """Count one entry for each task family or recorded task, and for each distinct text of `data.experiences`."""
    inputs = context.genmem_inputs
    task_keys = {run.identity for run in inputs.runs}
    if context.recipe.cold_start.attempts:
        task_keys |= {instance.family for instance in context.train_instances}
    return len(task_keys) + len({experience.text for experience in inputs.experiences})


def _run_trial_episodes(context: GenMemContext) -> None:
    """Run and score one turn of a few episodes, with TRIAL_REPLY as the planner's answer."""
    recipe = context.recipe
    planner = replace(
        create_planner_runner(context, ScriptedPolicy(lambda request: TRIAL_REPLY)),
        planner_config=Planner(style="react"),
        rollout_config=recipe.rollout.model_copy(update={"max_turns": 1}),
    )
    results = planner.run_episodes(subsample_rows(context.train_instances, TRIAL_ROW_COUNT, recipe.seed))
    validate_scores(results, f'testing the task with the reply "{TRIAL_REPLY}"')
    validate_reward_names("planner.grpo", recipe.planner.grpo, Rollouts([[result.episode for result in results]]))
