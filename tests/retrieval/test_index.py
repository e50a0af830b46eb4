import zlib

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank, NewEntry, Source
from jaxmem.ops.linear_classifier import l2_normalize
from jaxmem.ops.vector_tables import INVALID_INDEX
from jaxmem.retrieval.index import TEXT_SIGNALS, TRAINED_SIGNALS, SearchIndex, TrainingQueries
from jaxmem.sid.space import SidSpace

TEXTS = ["rotate logs", "promote replica", "drain queue", "warm cache"]
QUERIES = ["disk is full", "primary is down"]


def embed_texts(texts):
    rows = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=8) for text in texts]
    return l2_normalize(np.reshape(rows, (-1, 8)))


@pytest.fixture
def bank(tmp_path):
    entries = [NewEntry((2 * i,), text, [Source(str(i), text)]) for i, text in enumerate(TEXTS)]
    with Bank.create(tmp_path / "bank", SidSpace((10,)), entries) as bank:
        yield bank


@pytest.fixture(scope="module")
def index():
    training_queries = TrainingQueries(QUERIES, embed_texts(QUERIES), np.array([0, 1]))
    return SearchIndex.from_entries(
        np.arange(0, 8, 2), np.ones(4, np.int64), TEXTS, embed_texts(TEXTS), training_queries
    )


@pytest.mark.parametrize("seed", range(5))
def test_sync_tracks_random_writes_and_embeds_once(bank, index, seed):
    rng, embedded_texts, written_texts, deleted_indices = np.random.default_rng(seed), [], [], set()
    for step in range(25):
        flat_index = int(rng.integers(10))
        if (flat_index,) in bank and rng.random() < 0.3:
            bank.put((flat_index,), "")
            deleted_indices.add(flat_index)
        else:
            written_texts.append(bank.put((flat_index,), f"note{step}").text)
        index = index.sync_with_bank(bank, lambda texts: embedded_texts.extend(texts) or embed_texts(texts))

        texts, flat_indices = [entry.text for entry in bank.entries()], np.array(bank.addresses())
        encoded_queries = index.encode(texts, embed_texts(texts))
        np.testing.assert_allclose(
            index.score_candidates("dense", encoded_queries, flat_indices[:, None]), 1, rtol=1e-5
        )
        for signal in TEXT_SIGNALS:
            results = index.search_top_k(signal, encoded_queries, 20)
            assert results[:, 0].tolist() == flat_indices.tolist()
            assert all(sorted(row[row != INVALID_INDEX]) == flat_indices.tolist() for row in results)
        assert set(np.flatnonzero(index.has_training_queries(np.arange(10)))) == {0, 2} - deleted_indices
    assert embedded_texts == written_texts


def test_save_load_round_trip(bank, index, tmp_path):
    index.save_to_file(tmp_path / "index", bank.space.fingerprint)
    loaded = SearchIndex.load_from_file(tmp_path / "index", bank)
    encoded_queries, all_indices = index.encode(QUERIES, embed_texts(QUERIES)), np.tile(np.arange(8), (2, 1))
    for signal in TEXT_SIGNALS + TRAINED_SIGNALS:
        assert (
            loaded.score_candidates(signal, encoded_queries, all_indices).tolist()
            == index.score_candidates(signal, encoded_queries, all_indices).tolist()
        )
    for signal in ("head", "asked", "phrases"):
        assert loaded.search_top_k(signal, encoded_queries, 1).tolist() == [[0], [2]]


def test_foreign_newer_or_truncated_file_is_rejected(bank, index, tmp_path):
    index.save_to_file(path := tmp_path / "index", "other")
    with pytest.raises(InputError, match="another bank"):
        SearchIndex.load_from_file(path, bank)
    index.save_to_file(path, bank.space.fingerprint)
    with safe_open(path, "numpy") as file:
        save_file(load_file(path), tmp_path / "newer", file.metadata() | {"version": "3"})
    with pytest.raises(InputError, match="needs a newer jaxmem"):
        SearchIndex.load_from_file(tmp_path / "newer", bank)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot read the index"):
        SearchIndex.load_from_file(path, bank)


def get_top_index(index, signal, query):
    return int(index.search_top_k(signal, index.encode([query], embed_texts([query])), 1)[0, 0])


def test_index_discards_rolled_back_write_with_same_revision(bank, index):
    with pytest.raises(ZeroDivisionError), bank.transaction():
        bank.put((1,), "renew certificate")
        index = index.sync_with_bank(bank, embed_texts)
        raise ZeroDivisionError
    bank.put((3,), "compact database")
    index = index.sync_with_bank(bank, embed_texts)
    flat_indices = index.search_top_k("dense", index.encode(["x"], embed_texts(["x"])), 9)[0]
    assert sorted(flat_indices[flat_indices != INVALID_INDEX]) == [0, 2, 3, 4, 6]
    assert get_top_index(index, "words", "compact database") == 3


def test_index_ignores_rows_of_another_text_with_same_version(index, tmp_path):
    texts = ["rotate logs", "renew certificate", "drain queue", "warm cache"]
    entries = [NewEntry((2 * i,), text, [Source(str(i), text)]) for i, text in enumerate(texts)]
    with Bank.create(tmp_path / "edited", SidSpace((10,)), entries) as bank:
        index = index.sync_with_bank(bank, embed_texts)
    assert [get_top_index(index, signal, "renew certificate") for signal in TEXT_SIGNALS] == [2, 2]
    assert index.has_training_queries(np.array([0, 2])).tolist() == [True, False]


def save_version_1(index, path, bank):
    index.save_to_file(path, bank.space.fingerprint)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"version": "1"}
    save_file({name: tensor for name, tensor in load_file(path).items() if name != "digests"}, path, metadata)


def test_version_1_index_gets_current_terms_and_detects_restored_text(tmp_path):
    # Version 1 split words at combining marks, and its second text was overwritten after a restore.
    indexed_texts = ["rotate logs", "promote replica", "द न", "warm cache"]
    training_queries = TrainingQueries(QUERIES, embed_texts(QUERIES), np.array([0, 2]))
    old_index = SearchIndex.from_entries(
        np.arange(4), np.array([1, 2, 1, 1]), indexed_texts, embed_texts(indexed_texts), training_queries
    )
    entries = [NewEntry((i,), text) for i, text in enumerate(["rotate logs", "old", "दिन", "warm cache"])]
    with Bank.create(tmp_path / "bank", SidSpace((10,)), entries) as bank:
        bank.put((1,), "renew certificate")
        save_version_1(old_index, tmp_path / "index", bank)
        index = SearchIndex.load_from_file(tmp_path / "index", bank).sync_with_bank(bank, embed_texts)
    assert [get_top_index(index, signal, "दिन") for signal in ("words", "asked")] == [2, 2]
    assert get_top_index(index, "asked", QUERIES[1]) == 2
    assert [get_top_index(index, signal, "renew certificate") for signal in TEXT_SIGNALS] == [1, 1]


@pytest.mark.parametrize(
    ("name", "value"), [("phrases.indices", -5), ("asked.indptr", 10**6), ("dense", np.nan), ("addresses", 0)]
)
def test_index_with_invalid_tensor_is_rejected(bank, index, tmp_path, name, value):
    index.save_to_file(path := tmp_path / "index", bank.space.fingerprint)
    with safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), load_file(path)
    tensors[name][1] = value
    save_file(tensors, path, metadata)
    with pytest.raises(InputError, match="cannot read the index"):
        SearchIndex.load_from_file(path, bank)
