"""Commands on a finished GenMem run: evolve its bank on more tasks, and evaluate it on other tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from jaxmem.config import Recipe
from jaxmem.config.loading import load_recipe, load_run_recipe
from jaxmem.distributed import hosts
from jaxmem.errors import InputError
from jaxmem.genmem.task_instance import TaskInstance, filter_held_out_instances, filter_overlapping_sources
from jaxmem.memory.bank import Bank
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.hashing import hash_value
from jaxmem.runs.session import open_run
from jaxmem.runs.stage_inputs import HOST_MISMATCH_HINT, validate_settings_across_hosts
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.genmem.evaluation import EvaluationResults, evaluate_conditions
from jaxmem.workflows.genmem.evolution import StreamResults, evolve_stream
from jaxmem.workflows.genmem.roles import RoleLoader

# Recipe keys that these commands may override, in addition to those allowed for any finished run.
OVERRIDABLE_KEYS = (
    *("data.", "suite.", "task.", "memex.", "mesh.", "evaluate.", "planner.stack."),
    *(f"evolve.{key}" for key in ("batch", "checkpoints", "baselines")),
    *(f"planner.{key}" for key in ("style", "url", "model", "api_key_variable", "concurrency", "retries", "timeout")),
)


def evolve_run(
    run: str | Path,
    stream: str | Path | None = None,
    probes: str | Path | None = None,
    overrides: Sequence[str] = (),
) -> StreamResults:
    """Evolve the bank of a finished GenMem run on a stream of tasks.

    A repeated call with the same stream resumes after the last recorded episode.

    Args:
        run: The run directory or its URI.
        stream: A table of tasks to learn from. Defaults to the recipe's last stream.
        probes: A table of held-out tasks, evaluated read-only at each checkpoint. Defaults to the recipe's dev tasks.
        overrides: Recipe overrides as "key=value", for keys that the trained weights do not depend on.

    Returns:
        The stream's id (`name`), its number of `tasks`, and the metrics at each of its `checkpoints`.

    Raises:
        InputError: `run` is not a finished GenMem run, an override is not allowed, the stream is empty or overlaps the
            evaluation tasks, or the stream was started with different probes.
    """
    with _open_context(run, overrides, stream, probes) as context:
        overlap, inputs = context.recipe.data.overlap, context.genmem_inputs
        split, instances = list(inputs.streams.items())[-1]
        dev_instances = inputs.eval_splits[split.replace("stream", "dev")]
        probe_instances = _read_instances(context, "dev", probes) if probes else dev_instances
        if stream:
            split, instances = "stream", _read_instances(context, "stream", stream)
        held_out = list(chain(probe_instances, *inputs.eval_splits.values()))
        source_tasks = [[instance.identity] for instance in instances]
        instances = filter_overlapping_sources(
            held_out, instances, source_tasks, overlap, "dev, test and the probes", str(stream or "the stream")
        )
        if not instances:
            raise InputError(f"{run}: there is no task to evolve on; add --stream FILE")
        _validate_tasks_across_hosts([*instances, *probe_instances])
        with context.run_directory.acquire_lock(), Bank.open(context.run_directory.bank_path) as bank:
            probe_instances = filter_held_out_instances(bank, probe_instances, overlap)
            return evolve_stream(context, RoleLoader(context).create_agent(), bank, split, instances, probe_instances)


def evaluate_run(run: str | Path, test: str | Path | None = None, overrides: Sequence[str] = ()) -> EvaluationResults:
    """Evaluate the current bank of a finished GenMem run, without modifying it.

    Args:
        run: The run directory or its URI.
        test: A table of held-out tasks. Defaults to the recipe's test tasks.
        overrides: Recipe overrides as "key=value", for keys that the trained weights do not depend on.

    Returns:
        The `success` rate and the full metrics (`conditions`) with memory, without it and for each ablation, their
            paired differences (`effects`), and the symbolic `probe` if `evaluate.probe` is set.

    Raises:
        InputError: `run` is not a finished GenMem run, an override is not allowed, there are no test tasks, or they
            overlap the source tasks of the bank's entries.
    """
    with _open_context(run, overrides, test) as context:
        split = "drifted_test" if context.recipe.evolve.drift else "test"
        instances = _read_instances(context, "test", test) if test else context.genmem_inputs.eval_splits[split]
        if not instances:
            raise InputError(f"{run}: the recipe has no data.test; add --test FILE")
        _validate_tasks_across_hosts(instances)
        return evaluate_conditions(context, RoleLoader(context), "eval", instances, context.run_directory.bank_path)


@contextmanager
def _open_context(run: str | Path, overrides: Sequence[str], *tables: str | Path | None) -> Iterator[GenMemContext]:
    with open_run(run) as run_directory:
        extra_tables = tuple(str(path) for path in tables if path)
        recipe = load_evolution_recipe(run_directory, overrides)
        context = GenMemContext(recipe, run_directory, extra_tables=extra_tables)
        validate_settings_across_hosts(recipe)
        context.verify_shared_files(missing_ok=False)
        yield context


def _validate_tasks_across_hosts(instances: Sequence[TaskInstance]) -> None:
    digest = hash_value([instance.identity for instance in instances])
    hosts.validate_same_across_hosts({"the table of tasks": digest}, HOST_MISMATCH_HINT)


def load_evolution_recipe(run_directory: RunDirectory, overrides: Sequence[str]) -> Recipe:
    run = run_directory.run_uri
    if load_recipe(run_directory.validate_exists(run_directory.config_path)).workflow_kind != "genmem":
        raise InputError(f'{run} has no planner or evolver: its recipe needs method = "genmem"')
    if run_directory.get_stage_results("evolve") is None:
        raise InputError(f"{run} is not a finished run: `jaxmem run` has not completed its evolve stage")
    return load_run_recipe(run_directory.config_path, overrides, OVERRIDABLE_KEYS)


def _read_instances(context: GenMemContext, split: str, path: str | Path) -> list[TaskInstance]:
    return context.task_loader.create_instances(context.task_loader.read_task_rows(split, str(path)))
