"""The index stage, which builds the default search mode's index from the current contents of the bank."""

import numpy as np
from jaxtyping import Float

from jaxmem.distributed.preemption import raise_if_preempted
from jaxmem.memory.bank import Bank
from jaxmem.ops.vector_tables import INVALID_INDEX
from jaxmem.retrieval.bank_snapshot import BankSnapshot, select_training_queries
from jaxmem.retrieval.corpus import get_experience_prompt
from jaxmem.retrieval.index import SearchIndex, TrainingQueries
from jaxmem.runs.bank_state import BankIdentity, get_bank_identity
from jaxmem.utils.progress import track_progress
from jaxmem.workflows.retrieval.context import RetrievalContext
from jaxmem.workflows.shared.bank_building import EMBEDDING_CHUNK_ROWS, open_embeddings


class IndexResults(BankIdentity):
    practised: int  # The number of entries that have training queries.


def run_index_stage(context: RetrievalContext) -> IndexResults:
    run_directory = context.run_directory
    with Bank.open(run_directory.bank_path) as bank:
        identity = get_bank_identity(bank)  # Read first, so that a concurrent write makes the stage outdated.
        snapshot, fingerprint = BankSnapshot.from_bank(bank), bank.space.fingerprint
    queries = embed_training_queries(context, snapshot)
    embeddings = embed_documents(context, snapshot.texts)
    index = SearchIndex.from_entries(snapshot.flat_indices, snapshot.versions, snapshot.texts, embeddings, queries)
    with run_directory.replace_file(run_directory.index_path) as temporary_path:
        index.save_to_file(temporary_path, fingerprint)
    return {**identity, "practised": len(np.unique(queries.entry_indices))}


def embed_training_queries(context: RetrievalContext, snapshot: BankSnapshot) -> TrainingQueries:
    embedder, cache = context.text_embedder, context.query_embedding_cache
    max_tokens = context.recipe.model.max_query_tokens
    texts, entry_indices = select_training_queries(context.bank_corpus, snapshot, context.model_tokenizer, max_tokens)
    new_texts = [text for text in dict.fromkeys(texts) if text not in cache]
    cache.update(zip(new_texts, _embed_texts(context, new_texts, embedder.query_prompt), strict=True))
    embeddings = np.array([cache[text] for text in texts], np.float32)
    return TrainingQueries(texts, embeddings.reshape(len(texts), embedder.model.config.hidden_size), entry_indices)


def embed_documents(context: RetrievalContext, texts: list[str]) -> Float[np.ndarray, "entry hidden_size"]:
    """Embed `texts` with the embedder's document prompt. Reuse the embed stage's output if it used that prompt."""
    embedder, run_directory = context.text_embedder, context.run_directory
    prompt = embedder.document_prompt
    embeddings = np.zeros((len(texts), embedder.model.config.hidden_size), np.float32)
    stored_rows = np.full(len(texts), INVALID_INDEX)
    if get_experience_prompt(context.recipe, embedder) == prompt and run_directory.has_stage_outputs("embed"):
        row_by_text = {experience.text: row for row, experience in enumerate(context.bank_corpus.experiences)}
        stored_rows = np.array([row_by_text.get(text, INVALID_INDEX) for text in texts], np.int64)
        stored_embeddings = open_embeddings(run_directory.embeddings_path, read=True).read().result()
        np.take(stored_embeddings, stored_rows, axis=0, out=embeddings, mode="clip")
    missing_indices = np.flatnonzero(stored_rows == INVALID_INDEX)
    embeddings[missing_indices] = _embed_texts(context, [texts[index] for index in missing_indices], prompt)
    return embeddings


def _embed_texts(context: RetrievalContext, texts: list[str], prompt: str) -> Float[np.ndarray, "text hidden_size"]:
    embeddings = np.empty((len(texts), context.text_embedder.model.config.hidden_size), np.float32)
    if not texts:
        return embeddings
    with track_progress("index", len(texts)) as update_progress:
        for start in range(0, len(texts), EMBEDDING_CHUNK_ROWS):
            raise_if_preempted()
            end = min(start + EMBEDDING_CHUNK_ROWS, len(texts))
            embeddings[start:end] = context.text_embedder(texts[start:end], prompt)
            update_progress(end)
    return embeddings
