"""Upgrade, in memory, an index of format version 1, which has no text digests and an older tokenizer."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Int
from scipy.sparse import csr_array

from jaxmem.memory.bank import Bank
from jaxmem.memory.changes import hash_text
from jaxmem.ops.vector_tables import VectorTable, find_indices
from jaxmem.text import lexical


def upgrade_tables(
    tables: Mapping[str, VectorTable], versions: Int[np.ndarray, " entry"], mean_length: float, bank: Bank
) -> tuple[dict[str, VectorTable], Int[np.ndarray, " entry"], float]:
    """Return the tables for the current tokenizer, the digests of their texts, and the mean text length.

    A row whose text is not in `bank` gets the digest of the empty text, so that it counts as outdated.
    """
    tables, flat_indices = dict(tables), tables["words"].flat_indices
    rows = zip(flat_indices.tolist(), versions.tolist(), strict=True)
    texts = [bank.get_revision_text(flat_index, version) for flat_index, version in rows]

    # After a backup is restored, a version number can refer to another text.
    written_rows = np.flatnonzero(np.isin(flat_indices, bank.get_written_flat_indices()))
    stored_terms = csr_array(tables["words"].vectors[written_rows])
    shared_terms = stored_terms.multiply(lexical.count_words([texts[row] for row in written_rows]))
    for row in written_rows[np.diff(shared_terms.indptr) < np.diff(stored_terms.indptr)]:
        texts[row] = ""

    # The tokenizers agree on ASCII text.
    if not all(map(str.isascii, texts)):
        counts = lexical.count_keywords(texts)
        tables["words"] = VectorTable(flat_indices, lexical.compute_bm25_weights(counts))
        mean_length = lexical.compute_mean_length(counts)
        trained_indices = tables["asked"].flat_indices
        trained_texts = [texts[row] for row in find_indices(flat_indices, trained_indices)]
        for name, count_terms in (("asked", lexical.count_words), ("phrases", lexical.count_bigrams)):
            # The training queries are not stored, so existing terms stay and only missing ones are added.
            stored_weights, new_weights = tables[name].vectors, lexical.compute_bm25_weights(count_terms(trained_texts))
            merged_weights = stored_weights + new_weights - new_weights.multiply(stored_weights != 0)
            tables[name] = VectorTable(trained_indices, merged_weights)
    return tables, np.fromiter(map(hash_text, texts), np.int64), mean_length
