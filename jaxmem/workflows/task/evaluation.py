"""The evaluate stage of a task run: held-out episodes with the base model, after SFT, and after all training."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NotRequired, TypedDict

from jaxmem.config import SHAPED_REWARD_NAME, Sampling
from jaxmem.evaluate.context_lengths import compute_mean_context_lengths
from jaxmem.evaluate.intervals import compute_difference_interval
from jaxmem.hf.load import load_model
from jaxmem.models.decoder import Decoder
from jaxmem.rollout.failures import create_missing_reward_error
from jaxmem.rollout.local import DEFAULT_PREFIX_GROUP_SIZE, LocalPolicy
from jaxmem.rollout.loop import roll_out
from jaxmem.utils.progress import track_progress
from jaxmem.workflows.shared.alignment import select_distinct_items
from jaxmem.workflows.shared.weights import load_weights
from jaxmem.workflows.task.context import TaskContext


class SplitResults(TypedDict):
    problems: int
    models: dict[str, dict[str, float]]  # Metrics by model name.
    context: NotRequired[dict[str, list[float]]]  # With Memex: the mean context lengths by model name.
    grpo_gain: NotRequired[Mapping[str, object]]  # With Memex: the paired change of the shaped reward.


def run_evaluate_stage(context: TaskContext) -> dict[str, SplitResults]:
    recipe, splits, chat = context.recipe, context.task_splits, context.chat_format
    sampling = Sampling(temperature=recipe.evaluate.temperature)
    row_indices = {
        "dev": select_distinct_items(range(len(splits.dev)), recipe.evaluate.max_dev_queries, recipe.seed),
        "test": list(range(len(splits.test))),
    }
    results = {split: SplitResults(problems=len(rows), models={}) for split, rows in row_indices.items() if rows}
    if not results:
        return results
    required_rewards = [*recipe.grpo.channels, *([SHAPED_REWARD_NAME] if recipe.memex.enabled else [])]
    shaped_rewards = defaultdict[str, dict[str, list[float | None]]](dict)  # By split and model name.
    for name, model in _load_models(context):
        for split, split_results in results.items():
            task = context.task_loader.create_rollout_task(getattr(splits, split), chat)
            policy = LocalPolicy(model, chat, sampling, recipe.rollout, group=DEFAULT_PREFIX_GROUP_SIZE)
            indices, seed = row_indices[split], (recipe.seed, 0, 2)
            with track_progress(f"{split}, {name}", len(indices)) as on_progress:
                rollouts = roll_out(policy, task, indices, recipe.rollout, seed=seed, on_progress=on_progress)
            # The stage fails if a reward is never computed, so that it runs again once the reward function works.
            missing_rewards = [reward for reward in required_rewards if reward not in rollouts.reward_names]
            if missing_rewards or not rollouts.reward_names:
                description = f"evaluating the {name} model on {split}"
                raise create_missing_reward_error(rollouts.episodes, description, missing_rewards)
            split_results["models"][name] = rollouts.figures()
            if recipe.memex.enabled:
                split_results.setdefault("context", {})[name] = compute_mean_context_lengths(rollouts.episodes)
                shaped_rewards[split][name] = [episode.rewards.get(SHAPED_REWARD_NAME) for episode in rollouts.episodes]
            context.run_directory.logger.save_episodes("evaluate", f"{split}-{name}", rollouts.episodes)
            del policy
        del model  # Free its device memory before the next model is loaded.
    pre_grpo_name = "warm_start" if "sft" in recipe.stages else "base"
    for split, rewards in shaped_rewards.items():
        if "grpo" in recipe.stages and pre_grpo_name in rewards:
            results[split]["grpo_gain"] = compute_difference_interval(rewards["trained"], rewards[pre_grpo_name])
    return results


def _load_models(context: TaskContext) -> Iterator[tuple[str, Decoder]]:
    recipe, run_directory = context.recipe, context.run_directory
    if not recipe.scratch.layers:  # The base of a model from scratch has random weights.
        yield "base", load_model(context.base_model_directory, recipe.model.dtype, context.device_mesh)
    if {"sft", "grpo"} <= set(recipe.stages) and run_directory.has_stage_outputs("sft"):
        yield "warm_start", load_weights(context, "sft")
    export_directory = run_directory.fetch_export(run_directory.hf_directory)
    yield "trained", load_model(export_directory, recipe.model.dtype, context.device_mesh)
