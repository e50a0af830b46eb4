import jax
import numpy as np
import pytest

from jaxmem.hf.load import load_embedder
from jaxmem.models.text_encoders import POOLING_MODES, compute_pooled_embeddings
from jaxmem.ops.batching import Bin
from jaxmem.retrieval import fine_tuning
from jaxmem.retrieval.baselines import find_nearest_rows
from tests import toy

TEXTS = ["rotate the logs", "promote a replica", "drain the queue", "warm the cache", "renew the certificate"]
QUERIES = ["disk is full", "primary is down", "messages pile up", "slow after a restart", "handshake fails"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return load_embedder(toy.save_encoder(tmp_path_factory.mktemp("embedder"), "bert"))


def test_fine_tuning_learns_pairs_without_mutating_embedder(embedder, monkeypatch):
    monkeypatch.setattr(fine_tuning, "NUM_EPOCHS", 40)
    monkeypatch.setattr(fine_tuning, "LEARNING_RATE", 3e-3)
    monkeypatch.setattr(fine_tuning, "ROWS_PER_BATCH", 8)  # One per device. More rows would be padding.
    initial_vectors = embedder(TEXTS)
    nearest_entries = find_nearest_rows(initial_vectors, embedder(QUERIES), 4)
    assert nearest_entries[:, 0].tolist() != list(range(5))
    tuned = fine_tuning.fine_tune_embedder(embedder, TEXTS, QUERIES, np.arange(5), nearest_entries, 40, 0)
    assert find_nearest_rows(tuned(TEXTS), tuned(QUERIES), 1).ravel().tolist() == list(range(5))
    assert embedder(TEXTS).tolist() == initial_vectors.tolist()


@jax.jit
def compute_all_poolings(model, tokens, layout):
    """Compute all `POOLING_MODES` in one compiled program."""
    return {
        pooling: compute_pooled_embeddings(model, tokens, 0 * tokens, layout, pooling, 3) for pooling in POOLING_MODES
    }


@pytest.mark.parametrize("pooling", POOLING_MODES)
def test_packed_embeddings_match_unpacked(embedder, pooling):
    texts = [(encoding.ids, 0, False) for encoding in embedder.tokenizer.encode_inputs(TEXTS[:3], 30)]

    def embed_rows(rows):
        batch = [Bin(0, 0, items) for items in rows + [[]] * (8 - len(rows))]
        tokens, layout, *_ = fine_tuning._collate_batch(batch)
        return np.asarray(compute_all_poolings(embedder.model, tokens, layout)[pooling])

    np.testing.assert_allclose(embed_rows([texts])[0], embed_rows([[text] for text in texts])[:3, 0], atol=1e-5)
