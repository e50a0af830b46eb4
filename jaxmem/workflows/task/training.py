"""The stages that collect a teacher's demonstrations and train on the task by SFT and GRPO."""

from collections.abc import Iterable

from jaxmem.errors import InputError
from jaxmem.rollout.failures import raise_if_all_failed
from jaxmem.rollout.grpo_rollouts import GRPORolloutFn
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.teachers import TokenizingPolicy
from jaxmem.runs.shards import SHARD_SIZE, ShardRecord, write_shards
from jaxmem.train.sft import build_sft_samples
from jaxmem.types import Rollouts
from jaxmem.utils.selection import select_from_epochs
from jaxmem.workflows.shared.demonstrations import read_demonstrations, read_valid_demonstrations, serialize_episode
from jaxmem.workflows.shared.trainers import TrainingResults, train_grpo, train_sft
from jaxmem.workflows.shared.weights import load_initial_model, load_weights
from jaxmem.workflows.task.context import TaskContext


class SFTResults(TrainingResults):
    episodes: int  # The number of demonstrations that passed the filter.


def run_demonstrate_stage(context: TaskContext) -> dict[str, float]:
    """Run and store the teacher's episodes, and return their count and metrics."""
    recipe, run_directory, task = context.recipe, context.run_directory, context.create_train_task(context.chat_format)
    teacher = TokenizingPolicy(context.create_policy("teacher"), context.chat_format, recipe.rollout)

    def generate_records(indices: range) -> Iterable[ShardRecord]:
        row_indices = select_from_epochs(range(len(task)), indices, recipe.seed)
        episodes = roll_out(teacher, task, row_indices, recipe.rollout, seed=(recipe.seed, indices.start, 1)).episodes
        if len(episodes) == SHARD_SIZE or not indices.start:  # A short last shard may fail entirely by chance.
            raise_if_all_failed(episodes, "the teacher")
        return map(serialize_episode, episodes)

    directory = run_directory.demonstrations_directory
    write_shards(run_directory, directory, "demonstrate", recipe.teacher.episodes, generate_records)
    episodes = read_demonstrations(directory)
    run_directory.logger.save_episodes("demonstrate", "sample", episodes)
    return {"episodes": recipe.teacher.episodes, **Rollouts([episodes]).figures()}


def run_sft_stage(context: TaskContext) -> SFTResults:
    config = context.recipe.sft
    episodes = read_valid_demonstrations(context, config.min_reward)
    if not episodes:
        raise InputError(f"no teacher episode is free of errors and reaches sft.min_reward = {config.min_reward}")
    samples = build_sft_samples(episodes, {})
    return {"episodes": len(episodes), **train_sft(context, "sft", load_initial_model(context), samples, config)}


def run_grpo_stage(context: TaskContext) -> TrainingResults:
    recipe, model = context.recipe, load_weights(context, context.get_previous_training_stage("grpo"))
    task = context.create_train_task(context.chat_format)
    rollout_fn = GRPORolloutFn(task, context.chat_format, recipe.task_grpo, recipe.rollout, recipe.seed)
    return train_grpo(context, "grpo", model, rollout_fn, recipe.task_grpo, recipe.rollout.max_tokens)
