"""The training stages: demonstrations, mid-training, GRPO for each role, and export."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TypedDict

import numpy as np

from jaxmem.distributed.sharding import shard_host_array
from jaxmem.errors import InputError
from jaxmem.genmem.demonstrations import DemonstrationGenerator, build_lookup_demonstrations
from jaxmem.genmem.grpo_rollouts import MemoryRolloutFn, PlannerRolloutFn
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.genmem.training_examples import build_initial_examples, collect_rl_examples
from jaxmem.hf.adapter import export_adapter
from jaxmem.hf.export import export_model
from jaxmem.hf.source import resolve_model_directory
from jaxmem.memory.bank import Bank
from jaxmem.memory.overlay import Overlay
from jaxmem.rollout.teachers import TokenizingPolicy
from jaxmem.runs.shards import ShardRecord, write_shards
from jaxmem.sid.trie import Trie
from jaxmem.train import sft
from jaxmem.train.grpo import RolloutFn
from jaxmem.types import Episode
from jaxmem.utils.progress import console
from jaxmem.utils.selection import select_from_epochs, subsample_rows
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.genmem.inputs import label_instances
from jaxmem.workflows.genmem.roles import (
    GENMEM_ROLES,
    RoleLoader,
    create_annotator,
    create_initial_planner,
    create_planner_runner,
    create_prompt_format,
)
from jaxmem.workflows.shared import trainers
from jaxmem.workflows.shared.alignment import build_alignment_episodes
from jaxmem.workflows.shared.demonstrations import read_demonstrations, read_valid_demonstrations, serialize_episode
from jaxmem.workflows.shared.export import ExportResults, get_prompt_metadata
from jaxmem.workflows.shared.weights import load_weights, restore_stage_weights


class DemonstrateResults(TypedDict):
    episodes: int
    failed: int


class MidtrainResults(trainers.TrainingResults):
    episodes: dict[str, int]  # Demonstrations per role.
    replayed: int


class RLResults(trainers.TrainingResults):
    situations: int  # The number of RL examples.
    without_memory: float  # Their mean planner score before this stage, without and with memory.
    with_memory: float


class RoleExportResults(ExportResults):
    roles: list[str]


def run_demonstrate_stage(context: GenMemContext) -> DemonstrateResults:
    recipe, directory = context.recipe, context.run_directory.demonstrations_directory
    labeled, teacher = _label_train_instances(context), create_annotator(context, "teacher")
    if recipe.planner.taught:
        planner = create_planner_runner(context, TokenizingPolicy(teacher.policy, context.chat_format, recipe.rollout))
    else:
        planner = create_initial_planner(context)
    retriever_format = create_prompt_format(recipe, context.model_tokenizer, "retriever")
    evolver_format = create_prompt_format(recipe, context.model_tokenizer, "evolver")
    generator = DemonstrationGenerator(teacher, planner, retriever_format, evolver_format, recipe.retriever.keep)
    trained_roles = _get_roles(recipe.planner.taught)

    def generate_shard(indices: range) -> Iterable[ShardRecord]:
        seed = (recipe.seed, indices.start, 1)
        batch = select_from_epochs(labeled, indices, recipe.seed)
        examples = build_initial_examples(batch, bank, recipe.practice.empty, seed)
        episodes = generator.generate_demonstrations(examples, recipe.practice, seed)
        episodes = [episode for episode in episodes if episode.task in trained_roles]
        if not indices.start:
            for role in trained_roles:
                role_episodes = [episode for episode in episodes if episode.task == role]
                context.run_directory.logger.save_episodes("demonstrate", role, role_episodes)
        return (serialize_episode(replace(episode, messages=())) for episode in episodes)

    with Bank.open(context.run_directory.built_bank_path) as bank:
        write_shards(context.run_directory, directory, "demonstrate", recipe.teacher.episodes, generate_shard)
    episodes = read_demonstrations(directory)
    return {"episodes": len(episodes), "failed": sum(episode.error is not None for episode in episodes)}


def run_midtrain_stage(context: GenMemContext) -> MidtrainResults:
    """Fine-tune on the demonstrations, mixed with replayed SID examples so that the model retains its alignment."""
    recipe, config = context.recipe, context.recipe.midtrain
    episodes = read_valid_demonstrations(context, config.min_score)
    counts = Counter(episode.task for episode in episodes)
    if missing := [role for role in _get_roles(recipe.planner.taught) if not counts[role]]:
        raise InputError(
            f"no demonstration for the {missing[0]} is valid and reaches midtrain.min_score = "
            f"{config.min_score}; see {context.run_directory.run_uri}/episodes/demonstrate"
        )
    model = load_weights(context, "align")
    # Half of the replayed episodes are alignment examples, and half are lookup calls of the retriever.
    half_count = round(len(episodes) * config.replay / (1 - config.replay) / 2)
    alignment_episodes = build_alignment_episodes(context, model.config)[0]
    replayed = select_from_epochs(alignment_episodes, range(half_count), recipe.seed)
    replayed += _build_lookup_episodes(context, half_count)
    samples = sft.build_sft_samples(episodes + replayed, dict(recipe.align.tasks))
    results = trainers.train_sft(context, "midtrain", model, samples, config)
    return {"episodes": dict(counts), "replayed": len(replayed), **results}


def run_rl_stage(role: str, context: GenMemContext) -> RLResults:
    """Train `role` with GRPO. The other roles are frozen at their weights from the preceding stages."""
    recipe, stage, roles = context.recipe, f"{role}_rl", RoleLoader(context)
    grpo, model, mesh = getattr(recipe, role).grpo, roles.load_initial_model(role), context.device_mesh
    agent = roles.create_agent(recipe.stages[: recipe.stages.index(stage)])
    seed = recipe.seed + 1 + GENMEM_ROLES.index(role)
    max_tasks = min(recipe.practice.problems, max(grpo.steps, 1) * grpo.prompts)
    labeled = subsample_rows(_label_train_instances(context), max_tasks, seed)
    with Bank.open(context.run_directory.built_bank_path) as bank:
        console.print(f"{stage}: collecting RL examples from {len(labeled):,} tasks")
        # All retriever samples are constrained by one trie, so `practice.empty` must not hide any entry.
        practice = recipe.practice.model_copy(update={"empty": 0.0} if role == "retriever" else {})
        examples = build_initial_examples(labeled, bank, practice.empty, (seed,))
        rl_examples = collect_rl_examples(agent, examples, practice, (seed,))
        rollout_fn: RolloutFn
        if role == "planner":
            rollout_fn = PlannerRolloutFn(roles.planner_chat, rl_examples, agent, seed)
            max_tokens = recipe.rollout.max_tokens
        else:
            trie = None
            if role == "retriever":
                rl_examples = [rl_example for rl_example in rl_examples if not rl_example.example.bank.occupancy]
                trie = shard_host_array(Trie.from_flat_indices(bank.space.levels, bank.addresses()), mesh)
            judge = create_annotator(context, "judge") if recipe.judge.is_configured else None
            prompt_format = create_prompt_format(recipe, context.model_tokenizer, role)
            both_correct = recipe.reward.both_correct
            rollout_fn = MemoryRolloutFn(prompt_format, rl_examples, agent, judge, both_correct, seed, trie)
            max_tokens = getattr(recipe, role).max_tokens
        results = trainers.train_grpo(context, stage, model, rollout_fn, grpo, max_tokens)
    return {
        "situations": len(rl_examples),
        "without_memory": float(np.mean([rl_example.baseline_score for rl_example in rl_examples])),
        "with_memory": float(np.mean([rl_example.planner_result.score for rl_example in rl_examples])),
        **results,
    }


def run_export_stage(context: GenMemContext) -> RoleExportResults:
    """Export each local role and, if roles have adapters, their shared base. The retriever is the run's main model."""
    recipe, run_directory, roles = context.recipe, context.run_directory, RoleLoader(context)
    export = partial(export_model, dtype=recipe.export.dtype, sid_metadata=get_prompt_metadata(recipe))
    local_roles = _get_roles(recipe.planner.taught or "planner_rl" in recipe.stages)
    is_base_exported = False
    for role in local_roles:
        is_separate = roles.has_separate_base(role)
        tokenizer = roles.planner_chat.tokenizer if is_separate else context.model_tokenizer
        model = roles.load_initial_model(role, full_precision=True)
        if f"{role}_rl" in recipe.stages:
            model = restore_stage_weights(context, f"{role}_rl", model)
        source_path = resolve_model_directory(roles.planner_source) if is_separate else context.base_model_directory
        export(model, tokenizer, source_path, run_directory.get_model_directory(role))
        if model.config.lora and f"{role}_rl" in recipe.stages:
            base_name = roles.planner_source if is_separate else "base"
            export_adapter(model, tokenizer, base_name, run_directory.get_adapter_directory(role))
            if not (is_separate or is_base_exported):
                is_base_exported = True
                base_directory = run_directory.get_model_directory("base")
                export(load_weights(context, "midtrain"), tokenizer, source_path, base_directory)
    return {"dtype": recipe.export.dtype, "roles": list(local_roles)}


def _get_roles(include_planner: bool) -> tuple[str, ...]:
    return GENMEM_ROLES if include_planner else ("retriever", "evolver")


def _label_train_instances(context: GenMemContext) -> list[tuple[TaskInstance, str]]:
    labeled = label_instances(context.train_instances, context.bank_corpus.experiences)
    if not labeled:
        raise InputError("no training task has an experience to train on; increase cold_start.attempts")
    return labeled


def _build_lookup_episodes(context: GenMemContext, count: int) -> list[Episode]:
    queries = select_from_epochs(context.bank_corpus.train, range(count), context.recipe.seed)
    prompt_format = create_prompt_format(context.recipe, context.model_tokenizer, "retriever")
    with Bank.open(context.run_directory.built_bank_path) as bank:
        source_sids = bank.get_source_sids()
        targets = [source_sids[query.experience_id] for query in queries]
        return build_lookup_demonstrations(prompt_format, [query.query for query in queries], targets, Overlay.of(bank))
