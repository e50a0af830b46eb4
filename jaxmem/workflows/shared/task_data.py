"""Loads and splits the rows of a recipe's task, and creates its environments from user code or a built-in suite."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxmem.config import Recipe
from jaxmem.envs.suites import Suite, open_suite
from jaxmem.envs.tasks import RowTask, SingleTurnEnv, TaskRow
from jaxmem.errors import InputError
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.memex.env import MemexTask
from jaxmem.rollout.episode import format_error
from jaxmem.rollout.protocols import Task
from jaxmem.runs.plugins import load_plugin_callable
from jaxmem.text.datasets import normalize_cell, normalize_identity, remove_split_overlap
from jaxmem.text.headers import normalize_column_name
from jaxmem.text.tables import read_rows
from jaxmem.tokenization.chat import Chat
from jaxmem.utils.selection import shuffle_by_hash, subsample_rows

SPLIT_NAMES = ("train", "dev", "test")


@dataclass(frozen=True)
class TaskSplits:
    train: list[TaskRow]
    dev: list[TaskRow]
    test: list[TaskRow]
    leaked_count: int  # Rows dropped from train or dev because a later split has the same problem.

    @property
    def row_counts(self) -> dict[str, int]:
        return {name: len(getattr(self, name)) for name in SPLIT_NAMES} | {"dropped_as_held_out": self.leaked_count}


@dataclass(frozen=True)
class TaskLoader:
    """Reads a recipe's task rows and creates `Task` objects from them."""

    recipe: Recipe
    extra_tables: tuple[str, ...] = ()  # Task tables that will be read in addition to the recipe's.
    # Whether each row's prompt is also a memory query. It must then be text, even with a `task.env`.
    has_memory_queries: bool = False

    @cached_property
    def builtin_suite(self) -> Suite | None:
        recipe = self.recipe
        tables = [path for split in (*SPLIT_NAMES, "stream") if (path := getattr(recipe.data, split))]
        return open_suite(recipe.suite, [*tables, *self.extra_tables], recipe.seed) if recipe.suite.name else None

    def create_row_task(self, rows: Sequence[TaskRow]) -> RowTask:
        if self.builtin_suite:
            return RowTask(rows, self.builtin_suite.env)
        config = self.recipe.task
        reward_fn = load_plugin_callable("task.reward", config.reward) if config.reward else None
        if config.env:
            return RowTask(rows, load_plugin_callable("task.env", config.env), reward_fn)
        return RowTask(rows, lambda row: SingleTurnEnv(row[config.prompt], config.system), reward_fn)

    def create_rollout_task(self, rows: Sequence[TaskRow], chat: Chat | None) -> Task:
        """Create the task, wrapped in Memex if that is enabled. Memex counts tokens with `chat`."""
        task, memex = self.create_row_task(rows), self.recipe.memex
        return MemexTask(task, memex, chat) if memex.enabled else task

    def load_split(self, split: str) -> list[TaskRow]:
        """Read a split and apply `data.limits`. Only row generators have splits with the prefix "drifted_"."""
        data = self.recipe.data
        rows = self.read_task_rows(split, getattr(data, split, ""))
        return subsample_rows(rows, getattr(data.limits, split.removeprefix("drifted_")), self.recipe.seed)

    def read_task_rows(self, split: str, path: str) -> list[TaskRow]:
        return self.builtin_suite.rows(split, path) if self.builtin_suite else self._read_user_rows(split, path)

    def create_instances(self, rows: Sequence[TaskRow]) -> list[TaskInstance]:
        return [TaskInstance.from_row(row, self.recipe.task.prompt) for row in rows]

    def get_row_identity(self, row: TaskRow) -> str:
        config = self.recipe.task
        if self.builtin_suite or self.has_memory_queries:
            return TaskInstance.from_row(row, config.prompt).identity
        return json.dumps(row, sort_keys=True, default=str) if config.env else normalize_identity(row[config.prompt])

    def get_overlap_key(self, row: TaskRow) -> str:
        """Return a row identity that is equal for copies in tables of different formats or header styles."""
        if self.builtin_suite or self.has_memory_queries or not self.recipe.task.env:
            return normalize_cell(self.get_row_identity(row))
        cells = ((normalize_column_name(str(name)), _format_cell(value)) for name, value in row.items())
        return repr(sorted((name, text) for name, text in cells if text))

    def _read_user_rows(self, split: str, path: str) -> list[TaskRow]:
        config, location, rows = self.recipe.task, path, list[TaskRow]()
        needs_prompt = self.has_memory_queries or not config.env
        columns = list(dict.fromkeys([config.prompt, *config.columns] if needs_prompt else config.columns))
        if path:
            rows += read_rows(path, columns)
        elif config.rows:
            location, generate_rows = f"task.rows({split!r})", load_plugin_callable("task.rows", config.rows)
            try:
                rows += map(dict, generate_rows(split))
                json.dumps(rows, sort_keys=True)  # Only JSON-like data can be compared when the run resumes.
            except Exception as error:
                raise InputError(f"{location}: {format_error(error)}") from error
        for row_number, row in enumerate(rows, 1):
            if missing_columns := [column for column in columns if column not in row]:
                raise InputError(f"{location}, row {row_number}: there is no column {missing_columns[0]!r}")
            if needs_prompt and not isinstance(prompt := row[config.prompt], str):
                reason = "it is the memory query" if config.env else "other prompt types need a task.env"
                error_message = f"{config.prompt!r} is not text but {type(prompt).__name__}; {reason}"
                raise InputError(f"{location}, row {row_number}: {error_message}")
        return rows


def _format_cell(value: object) -> str:
    if isinstance(value, list | tuple | dict):
        value = json.loads(json.dumps(value, sort_keys=True, default=str))  # Its `str` is what pandas writes to CSV.
    text = "" if value is None else normalize_cell(str(value))
    return text.lower() if text.lower() in ("true", "false") else text


def read_task_splits(loader: TaskLoader) -> TaskSplits:
    recipe, data = loader.recipe, loader.recipe.data
    is_generated = bool(recipe.task.rows) or recipe.suite.is_synthetic
    if is_generated == bool(data.train) or (is_generated and (data.dev or data.test)):
        if recipe.suite.name and not is_generated:
            raise InputError("data.train is not set; add --set data.train=FILE")
        raise InputError("a task needs either tables (data.train, and optionally data.dev and data.test) or task.rows")
    train, dev, test = map(loader.load_split, SPLIT_NAMES)
    if not (is_generated or data.dev):
        identities = shuffle_by_hash(set(map(loader.get_row_identity, train)), recipe.seed)
        dev_identities = set(identities[: int(data.dev_share * len(identities))])  # Rounded down, so train keeps a row.
        dev = [row for row in train if loader.get_row_identity(row) in dev_identities]
        train = [row for row in train if loader.get_row_identity(row) not in dev_identities]
    train, dev, leaked_count = remove_split_overlap(train, dev, test, loader.get_overlap_key)
    if not train:
        raise InputError(f"{data.train or recipe.task.rows}: no training row is left after removing dev and test rows")
    return TaskSplits(train, dev, test, leaked_count)
