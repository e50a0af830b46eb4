"""Evolves a bank on a stream of tasks, resumably, with read-only evaluations of probe tasks at checkpoints."""

import json
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from jaxmem.errors import InputError, validate_format_version
from jaxmem.evaluate.evolution import EvolutionMetrics, evolution_figures
from jaxmem.evaluate.intervals import ConfidenceInterval, compute_mean_interval
from jaxmem.evaluate.metrics import HIT_RATE_CUTOFFS
from jaxmem.genmem.agent import GenMemAgent, validate_scores
from jaxmem.genmem.online_evolution import evolve_batch
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.hf.source import read_json
from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import Journal
from jaxmem.memory.overlay import Overlay
from jaxmem.runs.hashing import hash_value
from jaxmem.runs.manifest import StageResults
from jaxmem.utils.progress import track_progress
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.genmem.roles import RoleLoader
from jaxmem.workflows.genmem.search_baselines import SearchBaselines, compute_sid_hit_rates, get_target_sids

EVOLUTION_FORMAT_VERSION = 1
UPLOAD_INTERVAL_SECONDS = 60  # Between checkpoints. Each upload copies the entire bank.

# Metrics at one stream position. "success" and "hit@5" are by search method, and present if there are probe tasks.
StreamCheckpoint = TypedDict(
    "StreamCheckpoint",
    {
        "position": int,
        "entries": int,
        "writes": EvolutionMetrics,
        "success": NotRequired[dict[str, ConfidenceInterval]],
        "hit@5": NotRequired[dict[str, float]],
    },
)


class StreamResults(TypedDict):
    name: str  # The stream's id.
    tasks: int
    checkpoints: list[StreamCheckpoint]


def run_evolve_stage(context: GenMemContext) -> StageResults:
    """Create the run's working bank and evolve it on the recipe's streams."""
    run_directory, results = context.run_directory, dict[str, StreamResults]()
    agent = RoleLoader(context).create_agent() if any(context.genmem_inputs.streams.values()) else None
    if not run_directory.bank_path.exists():
        initialize_bank(context, run_directory.bank_path)
    with Bank.open(run_directory.bank_path) as bank:
        for split, instances in context.genmem_inputs.streams.items():
            if split == "drifted_stream" and not run_directory.pre_drift_bank_path.exists():
                bank.snapshot(run_directory.pre_drift_bank_path)
            if agent and instances:
                probes = context.genmem_inputs.eval_splits[split.replace("stream", "dev")]
                results[split] = evolve_stream(context, agent, bank, split, instances, probes)
        return {**results, "entries": len(bank), "bank_revision": bank.revision}


def initialize_bank(context: GenMemContext, path: Path) -> None:
    with Bank.open(context.run_directory.built_bank_path) as built_bank:
        if context.recipe.evolve.start == "built":
            built_bank.snapshot(path)
        else:
            Bank.create(path, built_bank.space).close()


def evolve_stream(
    context: GenMemContext,
    agent: GenMemAgent,
    bank: Bank,
    split: str,
    instances: Sequence[TaskInstance],
    probes: Sequence[TaskInstance],
) -> StreamResults:
    """Evolve `bank` on `instances`. They determine the stream's id, so a repeated call resumes the stream."""
    stream, baselines = compute_stream_id(split, instances), SearchBaselines(context, max(HIT_RATE_CUTOFFS))
    path = context.run_directory.evolution_directory / f"{stream}.json"
    probes_id = compute_stream_id("probes", probes)
    record = read_json(path, {"format": EVOLUTION_FORMAT_VERSION, "probes": probes_id, "checkpoints": []})
    checkpoints = record["checkpoints"]
    validate_format_version(path, record.get("format"), EVOLUTION_FORMAT_VERSION)
    if record["probes"] != probes_id:
        raise InputError(f"{path}: this stream was started with other probes; use `jaxmem eval` to score new ones")

    def save_checkpoint(position: int) -> None:
        if all(checkpoint["position"] < position for checkpoint in checkpoints):
            metrics = _evaluate_probes(context, agent, Overlay.of(bank), probes, baselines) if probes else {}
            writes = evolution_figures(bank, stream, position)
            checkpoints.append({"position": position, "entries": len(bank), "writes": writes} | metrics)
            context.run_directory.write_text(path, json.dumps(record, indent=1) + "\n")

    run_stream_batches(context, agent, bank, stream, instances, save_checkpoint)
    return {"name": stream, "tasks": len(instances), "checkpoints": checkpoints}


def run_stream_batches(
    context: GenMemContext,
    agent: GenMemAgent,
    bank: Bank,
    stream: str,
    instances: Sequence[TaskInstance],
    on_checkpoint: Callable[[int], None] = lambda position: None,
) -> None:
    """Run the stream's remaining batches. A batch never spans a checkpoint position."""
    config, failure_count = context.recipe.evolve, 0
    checkpoint_positions = set(np.linspace(0, len(instances), config.checkpoints).round().astype(int).tolist())
    intervals = pairwise(sorted(checkpoint_positions))
    batch_starts = [position for start, end in intervals for position in range(start, end, config.batch)]
    cursor = Journal(bank).cursor(stream)
    with track_progress("evolve", len(instances), cursor) as update_progress:
        for end in [cursor, *(position for position in [*batch_starts, len(instances)] if position > cursor)]:
            if end > cursor:
                batch = instances[cursor:end]
                failure_count = evolve_batch(agent, bank, stream, cursor, batch, config.harm, failure_count)
            cursor = end
            update_progress(cursor)
            if end in checkpoint_positions:
                on_checkpoint(end)
            context.run_directory.upload_changes(0 if end in checkpoint_positions else UPLOAD_INTERVAL_SECONDS)


def compute_stream_id(split: str, instances: Sequence[TaskInstance]) -> str:
    return hash_value((split, [instance.row for instance in instances]))


def _evaluate_probes(
    context: GenMemContext,
    agent: GenMemAgent,
    bank: Overlay,
    instances: Sequence[TaskInstance],
    baselines: SearchBaselines,
) -> dict[str, Any]:
    queries, banks = [instance.query for instance in instances], [bank] * len(instances)
    target_sids = get_target_sids(context, instances)
    metrics: dict[str, Any] = {"success": {}, "hit@5": {}}
    for name in ("generated", *context.recipe.evolve.baselines):
        search = None if name == "generated" else baselines.create_search_fn(name, agent.retriever)
        planner_results = agent.run_episodes(instances, banks, search)
        validate_scores(planner_results, "the probes")
        metrics["success"][name] = compute_mean_interval(result.success_score for result in planner_results)
        if target_sids:
            beam_width = max(context.recipe.retriever.beams, 5)
            rankings = search(queries, banks) if search else agent.retriever.generate_sids(queries, banks, beam_width)
            metrics["hit@5"][name] = compute_sid_hit_rates(rankings, target_sids)["hit@5"]
    return metrics
