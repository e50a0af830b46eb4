"""The search index: dense and sparse tables over a bank's entries, updated incrementally as the bank changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from scipy.sparse import csr_array

from jaxmem.errors import InputError, validate_format_version
from jaxmem.memory.bank import Bank
from jaxmem.memory.changes import LogPosition, get_common_revision, get_log_position, hash_text, read_states
from jaxmem.ops import linear_classifier
from jaxmem.ops.vector_tables import (
    INVALID_INDEX,
    Matrix,
    VectorTable,
    compute_candidate_scores,
    find_indices,
    merge_tables,
    search_tables,
)
from jaxmem.retrieval.migration import upgrade_tables
from jaxmem.text import lexical
from jaxmem.utils.atomic_io import atomic_write

FORMAT_NAME = "jaxmem-index"
FORMAT_VERSION = "2"

# The signal names are stored keys. Text signals cover every entry's current text: embedding cosine similarity ("dense")
# and BM25 ("words").
TEXT_SIGNALS = ("dense", "words")
# Trained signals cover the entries with training queries, and are computed from those queries and the text at indexing
# time: a linear classifier on embeddings ("head"), BM25 on words ("asked") and on bigrams ("phrases"), and
# Robertson-Spärck Jones term weights ("matches").
TRAINED_SIGNALS = ("head", "asked", "phrases", "matches")
SPARSE_SIGNALS = ("words", *TRAINED_SIGNALS[1:])
_CSR_FIELDS = ("data", "indices", "indptr")

EmbedFn = Callable[[Sequence[str]], Float[np.ndarray, "text dim"]]


@dataclass(frozen=True)
class TrainingQueries:
    """Training queries, each with the row of its entry."""

    texts: Sequence[str]
    vectors: Float[np.ndarray, "query dim"]
    entry_indices: Int[np.ndarray, " query"]


@dataclass(frozen=True)
class SearchIndex:
    base_tables: Mapping[str, VectorTable]
    versions: Int[np.ndarray, " entry"]  # Of the texts in `base_tables`.
    digests: Int[np.ndarray, " entry"]  # Of the texts in `base_tables`.
    projection: Float[np.ndarray, "dim dim"]  # Maps embeddings to the inputs of the "head" table.
    mean_document_length: float
    delta_tables: Mapping[str, VectorTable] = field(default_factory=dict)  # Texts written after indexing.
    position: LogPosition | None = None  # The bank's log position at the last sync.

    @classmethod
    def from_entries(
        cls,
        flat_indices: Int[np.ndarray, " entry"],
        versions: Int[np.ndarray, " entry"],
        texts: Sequence[str],
        vectors: Float[np.ndarray, "entry dim"],
        training_queries: TrainingQueries,
    ) -> Self:
        counts = lexical.count_keywords(texts)
        tables = {
            "dense": VectorTable(flat_indices, vectors),
            "words": VectorTable(flat_indices, lexical.compute_bm25_weights(counts)),
        }
        # An entry's text counts as an additional training example for it.
        trained_rows, query_labels = np.unique(training_queries.entry_indices, return_inverse=True)
        example_texts = [*(texts[row] for row in trained_rows), *training_queries.texts]
        labels = np.concatenate([np.arange(len(trained_rows)), query_labels])
        membership = linear_classifier.make_membership_matrix(labels, len(trained_rows))
        word_counts = lexical.count_words(example_texts)
        entry_word_counts = membership @ word_counts
        example_vectors = np.vstack([vectors[trained_rows], training_queries.vectors])
        head, projection = linear_classifier.fit_classifier(example_vectors, labels, len(trained_rows))
        matrices = {
            "head": head,
            "asked": lexical.compute_bm25_weights(entry_word_counts),
            "phrases": lexical.compute_bm25_weights(membership @ lexical.count_bigrams(example_texts)),
            "matches": lexical.compute_rsj_weights(entry_word_counts, word_counts[len(trained_rows) :], query_labels),
        }
        tables |= {name: VectorTable(flat_indices[trained_rows], matrices[name]) for name in TRAINED_SIGNALS}
        digests = np.fromiter(map(hash_text, texts), np.int64)
        return cls(tables, versions, digests, projection, lexical.compute_mean_length(counts))

    def sync_with_bank(self, bank: Bank, embed_fn: EmbedFn) -> Self:
        """Return the index of the bank's current texts.

        Only new writes are read, unless this is the first call or the bank's log has diverged since the last call.
        """
        position, indexed_sids = get_log_position(bank), self.base_tables["dense"].flat_indices
        if position == self.position:
            return self
        common_revision = get_common_revision(bank, self.position)
        # The columns are flat index, version (0 if deleted), has_sources and text digest.
        states = np.fromiter(read_states(bank, common_revision), np.dtype((np.int64, 4)))
        if common_revision is None:
            deleted = np.setdiff1d(indexed_sids, states[:, 0], assume_unique=True)
            states = np.vstack([states, np.pad(deleted[:, None], [(0, 0), (0, 3)])])
        flat_indices, versions, has_sources, digests = states.T
        rows = find_indices(indexed_sids, flat_indices)
        is_outdated = (np.append(self.digests, 0)[rows] != digests) | (versions == 0)
        # Trained signals stay valid only if the new text is a revision of the indexed text.
        is_revised = is_outdated & (has_sources > 0) & (rows != INVALID_INDEX)
        is_revised[is_revised] = [self._is_text_in_history(bank, row) for row in rows[is_revised]]
        is_replaced = is_outdated & ~is_revised
        base_tables = {
            name: table.update_stale_mask(flat_indices, is_outdated if name in TEXT_SIGNALS else is_replaced)
            for name, table in self.base_tables.items()
        }
        delta_tables = {
            name: table.update_stale_mask(flat_indices, np.ones(len(states), bool))
            for name, table in self.delta_tables.items()
            if common_revision is not None
        }
        has_new_text = is_outdated & (versions > 0)
        new_indices, new_versions = flat_indices[has_new_text], versions[has_new_text]
        if texts := list(map(bank.get_revision_text, new_indices.tolist(), new_versions.tolist())):
            counts, collection = lexical.count_keywords(texts), self.base_tables["words"].vectors
            bm25_weights = lexical.compute_bm25_weights(counts, collection, self.mean_document_length)
            for name, matrix in (("dense", embed_fn(texts)), ("words", bm25_weights)):
                table = VectorTable(new_indices, matrix)
                delta_tables[name] = merge_tables([delta_tables[name], table]) if name in delta_tables else table
        return replace(self, base_tables=base_tables, delta_tables=delta_tables, position=position)

    @property
    def has_outdated_rows(self) -> bool:
        """Whether an indexed text has been replaced or deleted."""
        stale_mask = self.base_tables["dense"].stale_mask
        return stale_mask is not None and bool(stale_mask.any())

    def compact_tables(self, texts: Sequence[str]) -> Self:
        """Merge the tables, for a new bank in which the current `texts` all have version 1."""
        base_tables = {name: merge_tables(self._get_tables(name)) for name in self.base_tables}
        digests = np.fromiter(map(hash_text, texts), np.int64)
        return type(self)(base_tables, np.ones_like(digests), digests, self.projection, self.mean_document_length)

    def encode(self, queries: Sequence[str], vectors: Float[np.ndarray, "query dim"]) -> dict[str, Matrix]:
        """Return the query matrix for each signal's table."""
        return dict.fromkeys(SPARSE_SIGNALS, lexical.count_words(queries)) | {
            "phrases": lexical.count_bigrams(queries),
            "dense": vectors,
            "head": linear_classifier.l2_normalize(vectors @ self.projection),
        }

    def search_top_k(
        self, signal: str, queries: Mapping[str, Matrix], top_k: int, window_starts: np.ndarray | None = None
    ) -> Int[np.ndarray, "query top"]:
        return search_tables(self._get_tables(signal), queries[signal], top_k, window_starts)

    def score_candidates(
        self, signal: str, queries: Mapping[str, Matrix], flat_indices: Int[np.ndarray, "query candidate"]
    ) -> Float[np.ndarray, "query candidate"]:
        return compute_candidate_scores(self._get_tables(signal), queries[signal], flat_indices)

    def has_training_queries(self, flat_indices: Int[np.ndarray, "*batch"]) -> np.ndarray:
        return self.base_tables["head"].find_rows(flat_indices) != INVALID_INDEX

    def save_to_file(self, path: Path, fingerprint: str) -> None:
        tensors = {"versions": self.versions, "digests": self.digests, "projection": self.projection}
        tensors["addresses"] = self.base_tables["dense"].flat_indices
        tensors["practised"] = self.base_tables["head"].flat_indices  # The entries with training queries.
        for name, table in self.base_tables.items():
            if name in SPARSE_SIGNALS:
                tensors |= {f"{name}.{part}": getattr(table.vectors, part) for part in _CSR_FIELDS}
            else:
                tensors[name] = table.vectors
        metadata = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "fingerprint": fingerprint}
        with atomic_write(path) as staging_path:
            tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
            save_file(tensors, staging_path, metadata | {"mean_words": repr(self.mean_document_length)})
            staging_path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors creates files with mode 0600.

    @classmethod
    def load_from_file(cls, path: Path, bank: Bank) -> Self:
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("version") != "1":
                    validate_format_version("its header", metadata.get("version"), FORMAT_VERSION)
                if (metadata["format"], metadata["fingerprint"]) != (FORMAT_NAME, bank.space.fingerprint):
                    raise InputError("it belongs to another bank")
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            for name, tensor in tensors.items():
                if not np.isfinite(tensor.sum()):
                    raise InputError(f"{name} has values that are not finite")
            tables = {name: _read_table(tensors, name) for name in TEXT_SIGNALS + TRAINED_SIGNALS}
            versions, projection = tensors["versions"], tensors["projection"]
            mean_length = float(metadata["mean_words"])
            digests = None if metadata["version"] == "1" else tensors["digests"]
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{path}: cannot read the index ({error}); delete it and run again") from error
        if digests is None:
            tables, digests, mean_length = upgrade_tables(tables, versions, mean_length, bank)
        return cls(tables, versions, digests, projection, mean_length)

    def _is_text_in_history(self, bank: Bank, row: int) -> bool:
        """Return whether `bank` still has the text of `row` at its indexed version. A restored backup may not."""
        text = bank.get_revision_text(int(self.base_tables["dense"].flat_indices[row]), int(self.versions[row]))
        return bool(text) and hash_text(text) == self.digests[row]

    def _get_tables(self, signal: str) -> list[VectorTable]:
        return [tables[signal] for tables in (self.base_tables, self.delta_tables) if signal in tables]


def _read_table(tensors: Mapping[str, np.ndarray], name: str) -> VectorTable:
    flat_indices = tensors["addresses" if name in TEXT_SIGNALS else "practised"]
    if (np.diff(flat_indices, prepend=INVALID_INDEX) <= 0).any():
        raise InputError(f"the SID indices of table {name!r} are not strictly increasing")
    if name not in SPARSE_SIGNALS:
        return VectorTable(flat_indices, tensors[name])
    parts = tuple(tensors[f"{name}.{part}"] for part in _CSR_FIELDS)
    rows = csr_array(parts, shape=(len(flat_indices), lexical.NUM_HASH_BUCKETS))
    rows.check_format(full_check=True)  # SciPy's products do not check bounds.
    return VectorTable(flat_indices, rows)
