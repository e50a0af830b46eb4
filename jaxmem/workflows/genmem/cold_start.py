"""The first stages: distill experiences from episodes without memory, create a model from scratch, build the bank."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TypedDict

import numpy as np
from sklearn.cluster import DBSCAN

from jaxmem.agents.prompts import ALIGNMENT_INSTRUCTIONS
from jaxmem.errors import InputError
from jaxmem.genmem import memory_lookup
from jaxmem.genmem.agent import MAX_FAILED_EPISODES, validate_scores
from jaxmem.genmem.distillation import distill_experiences, merge_text_groups
from jaxmem.genmem.retriever import SupportText
from jaxmem.hf.scratch import write_scratch_model
from jaxmem.rollout.teachers import TokenizingPolicy
from jaxmem.runs.shards import ShardRecord, read_shards, write_shards
from jaxmem.text.datasets import Run
from jaxmem.tokenization.chat import TOOL_RESPONSE_TAGS
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.genmem.inputs import read_distilled_experiences
from jaxmem.workflows.genmem.roles import create_annotator, create_initial_planner, create_planner_runner
from jaxmem.workflows.shared import bank_building
from jaxmem.workflows.shared.weights import ScratchResults

VOCABULARY_EPISODE_COUNT = 256


class ColdStartResults(TypedDict):
    tasks: int
    experiences: int
    runs: int
    successful_runs: int


class MergedBankResults(bank_building.BankResults):
    merged: int  # Entries whose texts the teacher merged.
    joined: int  # Entries whose texts were concatenated, because the teacher's reply was invalid.


def run_cold_start_stage(context: GenMemContext) -> ColdStartResults:
    """Distill one experience per family of training tasks, using its first task, and one per task in `data.runs`."""
    recipe, run_directory = context.recipe, context.run_directory
    attempts = recipe.cold_start.attempts
    recorded_runs = defaultdict[str, list[Run]](list)
    for run in context.genmem_inputs.runs:
        recorded_runs[f"task:{run.identity}"].append(run)
    train = context.train_instances if attempts else []
    instances_by_id = {instance.experience_id: instance for instance in reversed(train)}
    experience_ids = sorted(instances_by_id.keys() | recorded_runs.keys())
    teacher = create_annotator(context, "teacher")
    planner = create_initial_planner(context) if instances_by_id else None

    def distill_shard(indices: range) -> Iterator[ShardRecord]:
        runs = {experience_ids[i]: list(recorded_runs[experience_ids[i]]) for i in indices}
        seed = (recipe.seed, indices.start, 3)
        instances = [instances_by_id[key] for key in runs if key in instances_by_id for _ in range(attempts)]
        results = planner.run_episodes(instances, seed=seed) if planner else []
        validate_scores(results, "cold_start", MAX_FAILED_EPISODES * attempts if indices.start else 1)
        for instance, result in zip(instances, results, strict=True):
            if result.trajectory:
                success = None if result.success_score is None else result.success_score >= 1
                runs[instance.experience_id].append(Run(instance.query, instance.identity, result.trajectory, success))
        if results and not indices.start:
            run_directory.logger.save_episodes("cold_start", "sample", [result.episode for result in results])
        distinct_runs = {key: list(dict.fromkeys(task_runs)) for key, task_runs in runs.items() if task_runs}
        experiences = distill_experiences(teacher, distinct_runs, recipe.model.max_text_tokens, seed)
        for experience_id, experience in experiences.items():
            yield {"experience": asdict(experience), "runs": list(map(asdict, distinct_runs[experience_id]))}

    write_shards(run_directory, run_directory.cold_start_directory, "cold_start", len(experience_ids), distill_shard)
    distilled = read_distilled_experiences(run_directory.cold_start_directory)
    if not (distilled or context.genmem_inputs.experiences):
        raise InputError("cold_start: the teacher wrote no experience, and there is no data.experiences")
    runs = [run for _, task_runs in distilled for run in task_runs]
    return {
        "tasks": len(experience_ids),
        "experiences": len(distilled),
        "runs": len(runs),
        "successful_runs": sum(bool(run.success) for run in runs),
    }


def run_scratch_stage(context: GenMemContext) -> ScratchResults:
    """Create a model whose vocabulary is learned from training texts, sample episodes and the roles' prompts."""
    recipe, corpus = context.recipe, context.bank_corpus
    instances = context.train_instances[:VOCABULARY_EPISODE_COUNT]
    supports = [SupportText(corpus.experiences[i % len(corpus.experiences)].text) for i in range(len(instances))]
    results = create_initial_planner(context).run_episodes(instances, supports)
    prompt_texts = [
        *ALIGNMENT_INSTRUCTIONS.values(),
        memory_lookup.RETRIEVER_PROMPT,
        memory_lookup.EVOLVER_PROMPT,
        memory_lookup.EMPTY_SLOT_MESSAGE,
        memory_lookup.NO_GUIDANCE_MESSAGE,
        *memory_lookup.LOOKUP_CALL_DELIMITERS,
        *memory_lookup.THINK_TAGS,
        *memory_lookup.ANSWER_TAGS,
        *TOOL_RESPONSE_TAGS,
        *(memory_lookup.wrap_in_tag(tag, "") for tag in ("query", "trajectory", "entry")),
    ]
    texts = [
        *prompt_texts * VOCABULARY_EPISODE_COUNT,
        *(experience.text for experience in corpus.experiences),
        *(text for query in corpus.train for text in (query.query, query.trajectory or "")),
        *(message["content"] for result in results for message in result.episode.messages),
    ]
    model_directory = context.run_directory.scratch_model_directory
    parameter_count = write_scratch_model(model_directory, texts, recipe.scratch, recipe.seed)
    if recipe.planner.taught:  # Check that the planner's prompts fit, which requires the new tokenizer.
        teacher = TokenizingPolicy(context.create_policy("teacher"), context.chat_format, recipe.rollout)
        planner = create_planner_runner(context, teacher)
        validate_scores(planner.run_episodes(instances[:MAX_FAILED_EPISODES]), "scratch")
    return {"weights": parameter_count}


def run_bank_stage(context: GenMemContext) -> MergedBankResults:
    """Build the bank. Near-duplicate skills share a SID, and the teacher merges the texts of each shared SID."""
    merged: list[str | None] = []

    def merge_all(groups: Sequence[Sequence[str]]) -> list[str | None]:
        teacher = create_annotator(context, "teacher") if groups else None

        def merge_shard(indices: range) -> list[ShardRecord]:
            assert teacher is not None
            seed = (context.recipe.seed, indices.start, 4)
            texts = merge_text_groups(teacher, groups[indices.start : indices.stop], seed)
            return [{"text": text} for text in texts]

        write_shards(context.run_directory, context.run_directory.merges_directory, "merge", len(groups), merge_shard)
        merged.extend(record["text"] for record in read_shards(context.run_directory.merges_directory))
        return merged

    # The stage is resumable, and may have been killed after it wrote the bank.
    context.run_directory.built_bank_path.unlink(missing_ok=True)
    results = bank_building.run_bank_stage(context, _find_representative_indices(context), merge_all)
    return {**results, "merged": sum(map(bool, merged)), "joined": merged.count(None)}


def _find_representative_indices(context: GenMemContext) -> np.ndarray:
    """Return, per experience, the index of the first skill in its cluster, or its own index if it is not a skill."""
    experiences = context.bank_corpus.experiences
    representative_indices = np.arange(len(experiences))
    skill_indices = np.flatnonzero([experience.kind.lower() == "skill" for experience in experiences])
    if len(skill_indices) > 1:
        embeddings = bank_building.open_embeddings(context.run_directory.embeddings_path, read=True)
        vectors = embeddings[skill_indices].read().result()
        radius = 1 - context.recipe.cold_start.similarity + 1e-6
        clusters = DBSCAN(radius, min_samples=1, metric="cosine").fit_predict(vectors)
        representative_indices[skill_indices] = skill_indices[np.unique(clusters, return_index=True)[1][clusters]]
    return representative_indices
