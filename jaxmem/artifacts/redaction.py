"""An export's codebook and index, without data derived from replaced or deleted texts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from jaxmem.config import Recipe
from jaxmem.errors import InputError
from jaxmem.hf.source import load_tokenizer
from jaxmem.memory.bank import Bank
from jaxmem.memory.schema import flat_index_to_codes
from jaxmem.retrieval.bank_snapshot import BankSnapshot, select_training_queries
from jaxmem.retrieval.corpus import read_run_corpus
from jaxmem.retrieval.index import SearchIndex, TrainingQueries
from jaxmem.retrieval.insertion import load_run_embedder
from jaxmem.runs.directory import RunDirectory
from jaxmem.sid.codebook import Codebook
from jaxmem.utils.progress import console


def redact_codebook(codebook: Codebook, bank: Bank) -> Codebook:
    """Zero the centers that depend on a replaced or deleted text. A center can equal a text's embedding.

    The centers only select the SIDs of entries added later, so search results do not change.
    """
    replaced_indices = []
    for flat_index in bank.get_written_flat_indices():
        codes = flat_index_to_codes(bank.space, flat_index)
        # Only a text from the bank's build has no time, and only those were used to fit the codebook.
        if any(first.time is None and first.text != bank.slot(codes).text for first in bank.history(codes, count=1)):
            replaced_indices.append(flat_index)
    if not replaced_indices:
        return codebook
    sids_per_code = bank.space.num_sids // bank.space.levels[0]
    # An unoccupied code can hold a near-duplicate's embedding, and deeper levels are fitted on residuals.
    occupied_codes = np.array(bank.addresses(), np.int64) // sids_per_code
    retained_codes = np.setdiff1d(occupied_codes, np.array(replaced_indices) // sids_per_code)
    centers = [np.zeros_like(level) for level in codebook.centres]
    centers[0][retained_codes] = codebook.centres[0][retained_codes]
    return replace(codebook, centres=tuple(centers))


def build_export_index(run_directory: RunDirectory, recipe: Recipe, bank: Bank) -> SearchIndex:
    """Build the search index for an export of the current texts of `bank`, which must be a snapshot."""
    get_embedder = cache(lambda: load_run_embedder(run_directory, recipe))

    def embed_documents(texts: Sequence[str]) -> np.ndarray:
        return get_embedder()(texts, get_embedder().document_prompt)

    snapshot = BankSnapshot.from_bank(bank)
    synced_index = SearchIndex.load_from_file(run_directory.index_path, bank).sync_with_bank(bank, embed_documents)
    index = synced_index.compact_tables(snapshot.texts)
    if not synced_index.has_outdated_rows:
        return index

    # Term weights, the classifier and its projection depend on all indexed texts, so all are fitted again.
    try:
        corpus, tokenizer = read_run_corpus(recipe, run_directory), load_tokenizer(run_directory.hf_directory)
        queries, rows = select_training_queries(corpus, snapshot, tokenizer, recipe.model.max_query_tokens)
    except InputError as error:
        console.print(f"The export's index is built without training queries: {error}")
        queries, rows = [], np.zeros(0, np.int64)
    training_queries = TrainingQueries(queries, get_embedder()(queries, get_embedder().query_prompt), rows)
    embeddings = index.base_tables["dense"].vectors
    return SearchIndex.from_entries(snapshot.flat_indices, index.versions, snapshot.texts, embeddings, training_queries)
