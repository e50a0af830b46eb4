"""The context of a GenMem run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.retrieval.corpus import Corpus
from jaxmem.runs.hashing import hash_value
from jaxmem.workflows.genmem.inputs import GenMemInputs, build_genmem_corpus, read_genmem_inputs
from jaxmem.workflows.shared.context import BankContext, TaskDataContext
from jaxmem.workflows.shared.task_data import TaskLoader


@dataclass(frozen=True)
class GenMemContext(BankContext, TaskDataContext):
    extra_tables: tuple[str, ...] = ()  # Task tables passed to `jaxmem evolve` or `jaxmem eval`.

    @cached_property
    def task_loader(self) -> TaskLoader:
        return TaskLoader(self.recipe, self.extra_tables, has_memory_queries=True)

    @cached_property
    def genmem_inputs(self) -> GenMemInputs:
        return read_genmem_inputs(self.task_loader, self.task_splits)

    @cached_property
    def train_instances(self) -> list[TaskInstance]:
        return self.task_loader.create_instances(self.task_splits.train)

    @cached_property
    def bank_corpus(self) -> Corpus:
        """Available once the cold_start stage has finished."""
        return build_genmem_corpus(self.genmem_inputs, self.train_instances, self.run_directory.cold_start_directory)

    @property
    def built_bank_path(self) -> Path:
        """A separate file from the bank that evolves."""
        return self.run_directory.built_bank_path

    def hash_table(self, name: str) -> str:
        inputs = self.genmem_inputs
        match name:
            case "general":
                return self.hash_general_texts()
            case "experiences":
                return hash_value([(item, item.kind, item.source_tasks) for item in inputs.experiences])
            case "runs":
                return hash_value(inputs.runs)
            case "stream":
                return hash_value(inputs.streams)
        return super().hash_table(name)
