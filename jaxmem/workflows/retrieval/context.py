"""The context of a retrieval run."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxmem.retrieval.corpus import Corpus, read_run_corpus
from jaxmem.runs.hashing import hash_value
from jaxmem.tokenization.chat import Chat
from jaxmem.workflows.shared.context import BankContext


@dataclass(frozen=True)
class RetrievalContext(BankContext):
    # Embeddings of the training queries by text. The index stage computes them, and the baselines reuse them.
    query_embedding_cache: dict[str, np.ndarray] = field(default_factory=dict)

    training_stage_names = ("align", "grpo", "teach")

    @cached_property
    def stage_names(self) -> tuple[str, ...]:
        """The recipe's stages, with "index" after "export", and "teach" before it if entries have been added."""
        names = list(self.recipe.stages)
        if "export" in names:
            names.insert(names.index("export") + 1, "index")
            if self.bank_corpus.added:
                names.insert(names.index("export"), "teach")
        return tuple(names)

    @cached_property
    def bank_corpus(self) -> Corpus:
        return read_run_corpus(self.recipe, self.run_directory, self.allow_rebuild)

    @cached_property
    def chat_format(self) -> Chat:
        """A SID is generated without reasoning, regardless of `rollout.thinking`."""
        return Chat(self.model_tokenizer, False)

    @property
    def built_bank_path(self) -> Path:
        return self.run_directory.bank_path

    @property
    def row_counts(self) -> dict[str, int]:
        return self.bank_corpus.row_counts

    def hash_table(self, name: str) -> str:
        return self.hash_general_texts() if name == "general" else hash_value(getattr(self.bank_corpus, name))
