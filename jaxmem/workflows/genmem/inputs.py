"""The inputs of a GenMem bank: the experiences and runs that the recipe supplies, and those of the cold start."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxmem.genmem.task_instance import TaskInstance, filter_overlapping_sources
from jaxmem.retrieval.corpus import Corpus, read_input_experiences
from jaxmem.runs.shards import read_shards
from jaxmem.text.datasets import Experience, Query, Run, normalize_identity, read_runs
from jaxmem.utils.selection import subsample_rows
from jaxmem.workflows.shared.task_data import TaskLoader, TaskSplits


@dataclass(frozen=True)
class GenMemInputs:
    """The inputs available before any stage runs, with `data.overlap` applied to sources and streams."""

    experiences: list[Experience]
    runs: list[Run]
    streams: dict[str, list[TaskInstance]]  # "stream" and, with evolve.drift, "drifted_stream".
    eval_splits: dict[str, list[TaskInstance]]  # "dev", "test" and, with evolve.drift, "drifted_dev", "drifted_test".
    dropped_count: int


def read_genmem_inputs(task_loader: TaskLoader, task_splits: TaskSplits) -> GenMemInputs:
    recipe, data = task_loader.recipe, task_loader.recipe.data
    rows_by_split = {"dev": task_splits.dev, "test": task_splits.test}
    if recipe.evolve.drift:
        rows_by_split |= {split: task_loader.load_split(split) for split in ("drifted_dev", "drifted_test")}
    eval_splits = {split: task_loader.create_instances(rows) for split, rows in rows_by_split.items()}
    held_out, dropped_count = [instance for instances in eval_splits.values() for instance in instances], 0

    def filter_overlap[T](items: list[T], source_tasks: Sequence[Sequence[str]], source_name: str) -> list[T]:
        nonlocal dropped_count
        remaining = filter_overlapping_sources(held_out, items, source_tasks, data.overlap, "dev and test", source_name)
        dropped_count += len(items) - len(remaining)
        return remaining

    experiences = read_input_experiences(recipe) if data.experiences else []
    experiences = filter_overlap(experiences, [experience.source_tasks for experience in experiences], data.experiences)
    runs = read_runs(data.runs) if data.runs else []
    runs = [replace(run, identity=normalize_identity(run.identity)) for run in runs]
    runs = filter_overlap(runs, [[run.identity] for run in runs], data.runs)
    runs = subsample_rows(runs, data.limits.runs, recipe.seed)
    streams = {}
    for split in ("stream", "drifted_stream") if recipe.evolve.drift else ("stream",):
        instances = task_loader.create_instances(task_loader.load_split(split))
        source_tasks = [[instance.identity] for instance in instances]
        streams[split] = filter_overlap(instances, source_tasks, data.stream or f"the {split}")
    return GenMemInputs(experiences, runs, streams, eval_splits, dropped_count)


def read_distilled_experiences(directory: Path) -> list[tuple[Experience, list[Run]]]:
    """Read the cold start's experiences, each with the runs that it was distilled from."""
    distilled = []
    for record in read_shards(directory):
        fields = record["experience"] | {"source_tasks": tuple(record["experience"]["source_tasks"])}
        distilled.append((Experience(**fields), [Run(**run) for run in record["runs"]]))
    return distilled


def label_instances(tasks: Sequence[TaskInstance], experiences: Sequence[Experience]) -> list[tuple[TaskInstance, str]]:
    """Pair each task with the id of its family's experience, or else of one that it is a source of. Skip the rest."""
    ids = {experience.id for experience in experiences}
    id_by_task = {task: experience.id for experience in experiences for task in experience.source_tasks}
    labels = [task.experience_id if task.experience_id in ids else id_by_task.get(task.identity) for task in tasks]
    return [(task, label) for task, label in zip(tasks, labels, strict=True) if label]


def build_genmem_corpus(inputs: GenMemInputs, train: Sequence[TaskInstance], cold_start_directory: Path) -> Corpus:
    """Build the corpus. Its queries are the cold start's runs, with trajectories, and the training tasks."""
    distilled = read_distilled_experiences(cold_start_directory)
    experiences = [experience for experience, _ in distilled] + inputs.experiences
    queries = [Query(run.prompt, experience.id, run.trajectory) for experience, runs in distilled for run in runs]
    run_pairs = {(query.query, query.experience_id) for query in queries}
    pairs = dict.fromkeys((instance.query, label) for instance, label in label_instances(train, experiences))
    return Corpus(experiences, queries + [Query(*pair) for pair in pairs if pair not in run_pairs])
