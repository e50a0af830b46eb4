import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from jaxmem.errors import InputError
from jaxmem.hf.load import load_embedder, load_reranker
from jaxmem.models.text_encoders import MIN_PACKED_SEQ_LEN
from jaxmem.ops import batching
from tests import toy

TEXTS = [
    "Restart the pod.",
    "Überprüfe den Index, 索引を確認",
    "vacuum the table and then " * 9,
    "why " * 600,
]
SHORT_TEXTS = TEXTS[:2]


def test_real_minilm_embeddings_match_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    embedder = load_embedder(name)
    np.testing.assert_allclose(embedder(TEXTS), SentenceTransformer(name).encode(TEXTS), atol=1e-5)
    assert embedder.count_truncated(TEXTS) == 1


def test_real_minilm_rerank_scores_match_sentence_transformers():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("how do I restart a pod", text) for text in TEXTS]
    reranker = load_reranker(name)
    np.testing.assert_allclose(reranker(pairs), CrossEncoder(name).predict(pairs), atol=1e-4)
    assert reranker.count_truncated(pairs) == 1


def compute_reference_states(directory, text):
    ids = transformers.TokenizersBackend.from_pretrained(directory)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(directory)(ids).last_hidden_state[0].numpy()


def set_pooling(directory, options, module_type="Pooling"):
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling" / "config.json").write_text(json.dumps(options))
    (directory / "modules.json").write_text(
        json.dumps([{"path": "1_Pooling", "type": f"sentence_transformers.models.{module_type}"}])
    )


@pytest.mark.parametrize(
    ("family", "options", "pool"),
    [
        ("xlm-roberta", {"pooling_mode_cls_token": True, "include_prompt": True}, lambda hidden: hidden[0]),
        ("xlm-roberta", {"pooling_mode": "mean"}, lambda hidden: hidden.mean(0)),
        ("bert", {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}, lambda hidden: hidden.max(0)),
    ],
)
def test_pooling_on_random_encoders(tmp_path, family, options, pool):
    set_pooling(toy.save_encoder(tmp_path, family), options)
    for text, actual in zip(SHORT_TEXTS, load_embedder(tmp_path)(SHORT_TEXTS), strict=True):
        expected = pool(compute_reference_states(tmp_path, text))
        np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_cross_encoder_heads_on_random_encoders(tmp_path, family, monkeypatch):
    monkeypatch.setattr(batching, "MIN_BUCKET_LENGTH", MIN_PACKED_SEQ_LEN)  # Compile one shape.
    toy.save_encoder(tmp_path, family, is_cross_encoder=True)
    reranker = load_reranker(tmp_path)
    pairs = [("restart", text) for text in TEXTS]  # The last two reach the maximum length.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    tokenizer = transformers.TokenizersBackend.from_pretrained(tmp_path)
    for pair, actual in zip(pairs, reranker(pairs), strict=True):
        max_length = 70 if family == "bert" else 68
        inputs = tokenizer(
            *pair, truncation=True, max_length=max_length, return_token_type_ids=True, return_tensors="pt"
        )
        assert actual == pytest.approx(model(**inputs).logits.item(), abs=1e-5)


def test_qwen3_embedding_runs_through_the_decoder(tmp_path, public_data):
    published_directory = public_data / "qwen" / "Qwen3-Embedding-0.6B"
    directory = tmp_path / "embedder"
    # As published: no head, and no "model." before the names.
    toy.load_reference_model(toy.save_decoder(tmp_path, "qwen3")).model.save_pretrained(directory)
    toy.save_tokenizer(directory)
    (directory / "1_Pooling").mkdir()
    for name in ("modules.json", "1_Pooling/config.json", "config_sentence_transformers.json"):
        shutil.copyfile(published_directory / name, directory / name)

    embedder = load_embedder(directory)
    assert embedder.query_prompt.startswith("Instruct:")
    for text, actual in zip(SHORT_TEXTS, embedder(SHORT_TEXTS, embedder.query_prompt), strict=True):
        expected = compute_reference_states(directory, embedder.query_prompt + text)[-1]
        np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "module_type", "message"),
    [
        ({"pooling_mode_weightedmean_tokens": True}, "Pooling", "pooling_mode = .weightedmean"),
        ({}, "Dense", "Dense"),
    ],
)
def test_unsupported_embedder_module_is_rejected(tmp_path, options, module_type, message):
    set_pooling(toy.save_encoder(tmp_path, "bert"), options, module_type)
    with pytest.raises(InputError, match=message):
        load_embedder(tmp_path)
