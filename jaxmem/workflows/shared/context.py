"""Context base classes for the workflows that build a bank, and for those that run episodes of a task."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxmem.hf.load import load_embedder
from jaxmem.memory.bank import Bank
from jaxmem.models.text_encoders import Embedder
from jaxmem.retrieval.corpus import Corpus
from jaxmem.runs.context import RunContext
from jaxmem.runs.hashing import hash_value
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.sizing import select_level_sizes
from jaxmem.sid.space import Sid, SidSpace
from jaxmem.text.tables import read_table
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.workflows.shared.task_data import TaskLoader, TaskSplits, read_task_splits


@dataclass(frozen=True)
class BankContext(RunContext):
    """The inputs of the stages that build a bank and align a model to its SIDs."""

    @cached_property
    @abstractmethod
    def bank_corpus(self) -> Corpus:
        """The experiences that the bank is built from, and their queries."""

    @property
    @abstractmethod
    def built_bank_path(self) -> Path:
        """The bank that the model is trained on."""

    @cached_property
    def level_sizes(self) -> tuple[int, ...]:
        is_pooled = bool(self.recipe.effective_pool_after)
        return self.recipe.codebook.levels or select_level_sizes(self.bank_corpus.unique_text_count, is_pooled)

    @cached_property
    def general_texts(self) -> list[tuple[str, ...]]:
        """The (text, optional prompt) rows of `data.general`, which are mixed into alignment."""
        path = self.recipe.data.general
        return [row.values for row in read_table(path, ["text"], ["prompt"])] if path else []

    @cached_property
    def text_embedder(self) -> Embedder:
        config = self.recipe.embedder
        return load_embedder(config.source, config.dtype, config.max_tokens)

    @cached_property
    def model_tokenizer(self) -> Tokenizer:
        """The base model's tokenizer with the SID tokens added."""
        return self.text_tokenizer.copy_with_tokens(SidSpace(self.level_sizes).token_strings)

    @cached_property
    def sid_space(self) -> SidSpace:
        """Available once the bank is built."""
        return Codebook.load(self.run_directory.codebook_path).space

    def hash_general_texts(self) -> str:
        return hash_value(self.general_texts) if self.general_texts else ""  # Manifests store "" for an unset table.

    def read_built_sids(self) -> dict[str, Sid]:
        """Return the SID that the build assigned to each experience ID. Later writes never change these."""
        with Bank.open(self.built_bank_path) as bank:
            self.sid_space.validate_compatible(bank.space, f"the bank {bank.path}")
            added_ids = bank.get_added_sources()
            return {source_id: sid for source_id, sid in bank.get_source_sids().items() if source_id not in added_ids}


@dataclass(frozen=True)
class TaskDataContext(RunContext):
    """The inputs of the stages that run episodes of a task."""

    @cached_property
    def task_loader(self) -> TaskLoader:
        return TaskLoader(self.recipe)

    @cached_property
    def task_splits(self) -> TaskSplits:
        return read_task_splits(self.task_loader)

    @property
    def row_counts(self) -> dict[str, int]:
        return self.task_splits.row_counts

    def hash_table(self, name: str) -> str:
        return hash_value(getattr(self.task_splits, name))
