"""An in-memory copy of a bank's entries, used to build and evaluate the search index."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxmem.memory.bank import Bank
from jaxmem.memory.schema import codes_to_flat_index
from jaxmem.ops.vector_tables import INVALID_INDEX
from jaxmem.retrieval.corpus import Corpus
from jaxmem.tokenization.queries import truncate_queries
from jaxmem.tokenization.tokenizer import Tokenizer

Ranking = list[tuple[str, ...]]  # The experience ids of each ranked entry, best first.


@dataclass(frozen=True)
class BankSnapshot:
    """A bank's entries in SID order. Concurrent writes after `revision` may be included."""

    revision: int
    flat_indices: Int[np.ndarray, " entry"]
    versions: Int[np.ndarray, " entry"]
    texts: list[str]
    entry_ids: list[tuple[str, ...]]  # The experience ids of each entry.

    @classmethod
    def from_bank(cls, bank: Bank) -> Self:
        revision, entries = bank.revision, list(bank.entries())
        return cls(
            revision,
            flat_indices=np.array([codes_to_flat_index(bank.space, entry.codes) for entry in entries], np.int64),
            versions=np.array([entry.version for entry in entries], np.int64),
            texts=[entry.text for entry in entries],
            entry_ids=[entry.experience_ids for entry in entries],
        )

    @cached_property
    def row_by_id(self) -> dict[str, int]:
        return {experience_id: row for row, ids in enumerate(self.entry_ids) for experience_id in ids}

    def build_ranking(self, rows: Int[np.ndarray, " rank"]) -> Ranking:
        return [self.entry_ids[row] for row in rows if row != INVALID_INDEX]


def select_training_queries(
    corpus: Corpus, snapshot: BankSnapshot, tokenizer: Tokenizer, max_query_tokens: int
) -> tuple[list[str], Int[np.ndarray, " query"]]:
    """Return the truncated training queries whose entries still exist, and the rows of those entries."""
    queries = [query for query in corpus.train + corpus.added_train if query.experience_id in snapshot.row_by_id]
    rows = np.array([snapshot.row_by_id[query.experience_id] for query in queries], np.int64)
    return truncate_queries(tokenizer, [query.query for query in queries], max_query_tokens), rows
