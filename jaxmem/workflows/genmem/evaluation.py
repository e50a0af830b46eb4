"""Evaluates held-out tasks with memory, without it, and under each ablation. The run's banks are only read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NotRequired, TypedDict

from jaxmem.config import RL_STAGES
from jaxmem.evaluate.intervals import ConfidenceInterval, compute_difference_interval, compute_mean_interval
from jaxmem.genmem.agent import GenMemAgent, validate_scores
from jaxmem.genmem.planner_runner import PlannerResult
from jaxmem.genmem.task_instance import TaskInstance, filter_held_out_instances
from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import Journal
from jaxmem.memory.overlay import Overlay
from jaxmem.runs.bank_state import get_bank_identity
from jaxmem.runs.manifest import StageResults
from jaxmem.utils.progress import console
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.genmem.evolution import compute_stream_id, initialize_bank, run_stream_batches
from jaxmem.workflows.genmem.probe import ProbeResults, run_symbolic_probe
from jaxmem.workflows.genmem.roles import RoleLoader
from jaxmem.workflows.genmem.search_baselines import SearchBaselines
from jaxmem.workflows.genmem.sid_retrieval import evaluate_sid_retrieval

# Each effect is the paired difference in success between its first and its second condition.
EFFECT_CONDITION_PAIRS = {
    "memory": ("memory", "no_memory"),
    "evolution": ("memory", "frozen"),
    "addresses_over_tfidf": ("memory", "tfidf"),
    "addresses_over_dense": ("memory", "dense"),
    "beam_search": ("memory", "greedy"),
    "memory_rl": ("memory", "no_memory_rl"),
    "planner_rl": ("memory", "no_planner_rl"),
    "stack_planner": ("memory", "react"),
    "evolution_after_drift": ("drifted_evolved", "drifted_frozen"),
}


class ConditionMetrics(TypedDict):
    tasks: int
    failed: int
    failed_reads: int  # Malformed retriever answers.
    rewards: dict[str, ConfidenceInterval]
    by_kind: dict[str, dict[str, ConfidenceInterval]]
    mean_of_kinds: dict[str, float]  # The macro average of each reward over task kinds.


class EvaluationResults(TypedDict):
    success: dict[str, float | None]
    conditions: dict[str, ConditionMetrics]
    effects: dict[str, ConfidenceInterval]
    probe: NotRequired[ProbeResults]


def run_evaluate_stage(context: GenMemContext) -> StageResults:
    """Evaluate on the test split or, if there is none, on dev."""
    run_directory, roles, eval_splits = context.run_directory, RoleLoader(context), context.genmem_inputs.eval_splits
    split = "test" if context.task_splits.test else "dev"
    instances, drifted_instances = eval_splits[split], eval_splits.get(f"drifted_{split}", [])
    with Bank.open(run_directory.bank_path) as bank:
        stage_results: dict[str, object] = {"split": split, **get_bank_identity(bank)}
    if instances:
        bank_path = run_directory.pre_drift_bank_path if context.recipe.evolve.drift else run_directory.bank_path
        stage_results |= evaluate_conditions(context, roles, "evaluate", instances, bank_path, drifted_instances)
    return stage_results | {"retrieval": evaluate_sid_retrieval(context, roles, instances)}


def evaluate_conditions(
    context: GenMemContext,
    roles: RoleLoader,
    stage: str,
    instances: Sequence[TaskInstance],
    bank_path: Path,
    drifted_instances: Sequence[TaskInstance] = (),
) -> EvaluationResults:
    """Evaluate `instances` on the bank at `bank_path`, and `drifted_instances` on that and on the run's bank.

    Sample episodes are saved under the name `stage`.
    """
    condition_results: dict[str, list[PlannerResult]] = {}

    def record_condition(name: str, results: list[PlannerResult]) -> None:
        validate_scores(results, name)
        context.run_directory.logger.save_episodes(stage, name, [result.episode for result in results])
        console.print(f"{name}: {compute_mean_interval(result.success_score for result in results)['mean']:.3f}")
        condition_results[name] = results

    with ExitStack() as stack:
        bank = stack.enter_context(Bank.open(bank_path))
        instances, view = filter_held_out_instances(bank, instances, context.recipe.data.overlap), Overlay.of(bank)
        agent = roles.create_agent()
        for name, results in _run_conditions(roles, agent, instances, bank, view):
            record_condition(name, results)
        if drifted_instances:
            evolved_bank = stack.enter_context(Bank.open(context.run_directory.bank_path))
            drifted_instances = filter_held_out_instances(evolved_bank, drifted_instances, context.recipe.data.overlap)
            for name, overlay in (("drifted_frozen", view), ("drifted_evolved", Overlay.of(evolved_bank))):
                record_condition(name, agent.run_episodes(drifted_instances, [overlay] * len(drifted_instances)))
        probe = run_symbolic_probe(roles, agent, instances, view) if context.recipe.evaluate.probe else None

    success = {name: [result.success_score for result in results] for name, results in condition_results.items()}
    tasks = {name: drifted_instances if "drifted" in name else instances for name in condition_results}
    metrics = {name: _compute_condition_metrics(tasks[name], results) for name, results in condition_results.items()}
    evaluation: EvaluationResults = {
        "success": {name: metrics[name]["rewards"]["success"]["mean"] for name in metrics},
        "conditions": metrics,
        "effects": {
            name: compute_difference_interval(success[first], success[second])
            for name, (first, second) in EFFECT_CONDITION_PAIRS.items()
            if second in success
        },
    }
    if probe is not None:
        evaluation["probe"] = probe
    return evaluation


def _run_conditions(
    roles: RoleLoader, agent: GenMemAgent, instances: Sequence[TaskInstance], bank: Bank, view: Overlay
) -> Iterator[tuple[str, list[PlannerResult]]]:
    context, recipe, banks = roles.context, roles.context.recipe, [view] * len(instances)
    ablations, baselines = recipe.evaluate.ablations, SearchBaselines(context, recipe.retriever.keep)
    yield "no_memory", agent.planner.run_episodes(instances)
    yield "memory", agent.run_episodes(instances, banks)
    if "frozen" in ablations and recipe.evolve.start == "built":
        with Bank.open(context.run_directory.built_bank_path) as built_bank:
            yield "frozen", agent.run_episodes(instances, [Overlay.of(built_bank)] * len(instances))
    for name in ("tfidf", "dense", "greedy"):
        if name in ablations:
            yield name, agent.run_episodes(instances, banks, baselines.create_search_fn(name, agent.retriever))
    if "react" in ablations and recipe.planner.style != "react":
        react_planner = replace(agent.planner, planner_config=recipe.planner.model_copy(update={"style": "react"}))
        yield "react", replace(agent, planner=react_planner).run_episodes(instances, banks)
    if "no_planner_rl" in ablations and "planner_rl" in recipe.stages:
        untrained_planner = roles.create_local_planner(roles.load_frozen_model("planner", ()), roles.planner_chat)
        yield "no_planner_rl", replace(agent, planner=untrained_planner).run_episodes(instances, banks)
        del untrained_planner  # Frees its sampler's weights.
    if "no_memory_rl" in ablations and set(RL_STAGES[:2]) & set(recipe.stages):
        streams = {compute_stream_id(split, stream): stream for split, stream in context.genmem_inputs.streams.items()}
        journal = Journal(bank)
        if journal.streams() <= streams.keys() and journal.revisions() == bank.revision:
            recorded_streams = {name: stream for name, stream in streams.items() if journal.cursor(name)}
            agent_without_rl = replace(roles.create_agent(()), planner=agent.planner)
            yield "no_memory_rl", _run_on_rebuilt_bank(context, agent_without_rl, recorded_streams, instances)
        else:
            console.print("no_memory_rl is skipped: the bank has writes that the recipe cannot reproduce")


def _run_on_rebuilt_bank(
    context: GenMemContext, agent: GenMemAgent, streams: Mapping[str, list[TaskInstance]], tasks: Sequence[TaskInstance]
) -> list[PlannerResult]:
    """Evolve a temporary bank on `streams` with `agent`, then run `tasks` on it, to evaluate its evolver."""
    with TemporaryDirectory() as directory:
        bank_path = Path(directory) / "bank.sqlite"
        initialize_bank(context, bank_path)
        with Bank.open(bank_path) as bank:
            for name, stream in streams.items():
                run_stream_batches(context, agent, bank, name, stream)
            return agent.run_episodes(tasks, [Overlay.of(bank)] * len(tasks))


def _compute_reward_intervals(results: Sequence[PlannerResult]) -> dict[str, ConfidenceInterval]:
    names = sorted({name for result in results for name in result.episode.rewards})
    intervals = {name: compute_mean_interval(result.episode.rewards.get(name) for result in results) for name in names}
    return intervals | {"success": compute_mean_interval(result.success_score for result in results)}


def _compute_condition_metrics(instances: Sequence[TaskInstance], results: Sequence[PlannerResult]) -> ConditionMetrics:
    pairs, kinds = list(zip(instances, results, strict=True)), sorted({task.kind for task in instances} - {""})
    by_kind = {kind: _compute_reward_intervals([r for task, r in pairs if task.kind == kind]) for kind in kinds}
    scored_kinds = [rewards for rewards in by_kind.values() if rewards["success"]["count"]]
    mean_of_kinds = {}
    for name in scored_kinds[0] if scored_kinds else ():
        means = [mean for rewards in scored_kinds if name in rewards and (mean := rewards[name]["mean"]) is not None]
        if len(means) == len(scored_kinds):
            mean_of_kinds[name] = fmean(means)
    return {
        "tasks": len(results),
        "failed": sum(result.score is None for result in results),
        "failed_reads": sum(result.support.is_malformed for result in results),
        "rewards": _compute_reward_intervals(results),
        "by_kind": by_kind,
        "mean_of_kinds": mean_of_kinds,
    }
