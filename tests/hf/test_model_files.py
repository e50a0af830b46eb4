"""Settings in a model's files give the outputs of transformers and sentence-transformers, or are rejected."""

import json
import shutil
import string

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer

import jaxmem
from jaxmem.config import LoRAConfig
from jaxmem.hf.adapter import export_adapter
from jaxmem.hf.export import export_model
from jaxmem.hf.load import load_embedder, load_reranker
from jaxmem.models.lora import add_adapters
from jaxmem.models.lora_spec import LoRASpec
from tests import toy

TOKENS = np.array([[5, 90, 17, 411]])
TEXTS = ["Drain The NODE", "Caf\u00e9 kubectl logs", "A b C d E f G h I j K l M n O p"]
POOLING_CONFIG = "1_Pooling/config.json"
MODULE_CONFIG = "sentence_bert_config.json"
PROMPTS_CONFIG = "config_sentence_transformers.json"


def update_json(path, changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(directory, edit):
    path = directory / "model.safetensors"
    save_file(edit(load_file(path)), path, metadata={"format": "pt"})


@pytest.fixture
def decoder_directory(toy_directory, tmp_path):
    return shutil.copytree(toy_directory, tmp_path / "model")


@pytest.mark.parametrize("changed_rows", [slice(None), slice(-1, None), slice(0)], ids=["all", "last", "none"])
def test_stored_head_overrides_tied_config_if_it_differs(decoder_directory, tmp_path, one_device, changed_rows):
    def add_head(tensors):
        head = tensors["model.embed_tokens.weight"].copy()
        head[changed_rows] *= -1
        return tensors | {"lm_head.weight": head}

    edit_tensors(decoder_directory, add_head)
    expected = toy.compute_reference_logits(decoder_directory, TOKENS)
    model = jaxmem.load_model(decoder_directory, mesh=one_device)
    assert model.config.tie_word_embeddings == (changed_rows == slice(0))
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-4)
    export_model(model, jaxmem.load_tokenizer(decoder_directory), decoder_directory, tmp_path / "export")
    np.testing.assert_allclose(toy.compute_reference_logits(tmp_path / "export", TOKENS), expected, atol=1e-5)


@pytest.mark.slow
def test_adapter_of_a_model_with_a_distinct_head_matches_in_peft(tmp_path, one_device):
    base = toy.save_decoder(tmp_path / "base", "qwen2", tie_word_embeddings=False, unused_row_count=20)
    update_json(base / "config.json", {"tie_word_embeddings": True})
    model = add_adapters(toy.load_sid_model(base, one_device), LoRASpec.from_config(LoRAConfig(rank=2), False))
    export_adapter(model, jaxmem.load_tokenizer(base), str(base), tmp_path / "adapter")
    expected = peft.PeftModel.from_pretrained(toy.load_reference_model(base), tmp_path / "adapter")(
        torch.tensor(TOKENS)
    )
    np.testing.assert_allclose(model.logits(TOKENS), expected.logits.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("rope", "changes"),
    [
        ({"factor": 4.0, "attn_factor": 0.8782}, {}),
        ({"factor": None}, {"max_position_embeddings": 256}),
        ({"factor": 8.0}, {"original_max_position_embeddings": 4}),
    ],
)
def test_yarn_settings_match_transformers(decoder_directory, one_device, rope, changes):
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "original_max_position_embeddings": 64} | rope
    update_json(decoder_directory / "config.json", {"rope_parameters": rope} | changes)
    actual = jaxmem.load_model(decoder_directory, mesh=one_device).logits(TOKENS)
    np.testing.assert_allclose(actual, toy.compute_reference_logits(decoder_directory, TOKENS), atol=1e-4)


@pytest.mark.parametrize("file_name", ["generation_config.json", "config.json"])
def test_reply_stops_at_configured_eos_id_also_after_export(decoder_directory, tmp_path, one_device, file_name):
    messages = [{"role": "user", "content": "Which pod?"}]
    (prompt,) = jaxmem.load_tokenizer(decoder_directory).encode_prompts([messages])
    first_token = int(toy.compute_reference_logits(decoder_directory, [prompt])[0, -1].argmax())
    (decoder_directory / "generation_config.json").unlink()
    update_json(decoder_directory / file_name, {"eos_token_id": [0, first_token]})
    model = jaxmem.load_model(decoder_directory, mesh=one_device)
    export_model(model, jaxmem.load_tokenizer(decoder_directory), decoder_directory, tmp_path / "export")
    for directory in (decoder_directory, tmp_path / "export"):
        chat = jaxmem.Chat(jaxmem.load_tokenizer(directory))
        policy = jaxmem.LocalPolicy(model, chat, jaxmem.Sampling(temperature=0), jaxmem.Rollout(max_tokens=4))
        reply = jaxmem.ask(policy, messages)
        assert (reply.text, reply.truncated) == ("", False)


@pytest.mark.parametrize(
    "changes",
    [{"stop_strings": ["END"]}, {"suppress_tokens": [7]}, {"bad_words_ids": [[8]]}, {"eos_token_id": "</s>"}],
)
def test_unsupported_generation_setting_is_rejected(decoder_directory, changes):
    update_json(decoder_directory / "generation_config.json", changes)
    with pytest.raises(jaxmem.InputError, match=f"generation_config.json: {next(iter(changes))}"):
        jaxmem.load_tokenizer(decoder_directory)


def test_adapter_and_integer_weights_are_rejected(decoder_directory):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(decoder_directory, lambda tensors: tensors | {name: tensors[name].astype(np.int8)})
    with pytest.raises(jaxmem.InputError, match=f"{name} has dtype I8"):
        jaxmem.load_model(decoder_directory)
    update_json(decoder_directory / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(jaxmem.InputError, match=r"adapter_config\.json"):
        jaxmem.load_model(decoder_directory)


def test_added_words_are_tokens_and_added_markup_is_text(decoder_directory):
    reference = transformers.AutoTokenizer.from_pretrained(decoder_directory)
    reference.add_tokens(["kubelet", "<note>"])
    reference.save_pretrained(decoder_directory)
    word_ids, markup_ids = jaxmem.load_tokenizer(decoder_directory).encode(["the kubelet died", "<note>"])
    assert word_ids == reference.encode("the kubelet died")
    assert len(markup_ids) > 1


@pytest.fixture(scope="module")
def saved_embedder(tmp_path_factory):
    directory = toy.save_encoder(tmp_path_factory.mktemp("embedder"), "bert")
    pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_letters + "\u00e9:"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    tokenizer = transformers.BertTokenizer({token: i for i, token in enumerate(tokens)}, do_lower_case=False)
    tokenizer.add_tokens(["kubectl"])
    tokenizer.save_pretrained(directory)
    (directory / "chat_template.jinja").unlink()
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (path, name) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    (directory / "modules.json").write_text(json.dumps(modules))
    update_json(directory / POOLING_CONFIG, {"word_embedding_dimension": 32})
    update_json(directory / MODULE_CONFIG, {"max_seq_length": 64})
    return directory


@pytest.fixture
def embedder_directory(saved_embedder, tmp_path):
    return shutil.copytree(saved_embedder, tmp_path / "embedder")


def assert_embeddings_match(directory):
    embedder = load_embedder(directory)
    expected = SentenceTransformer(str(directory), device="cpu").encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(embedder(TEXTS, embedder.document_prompt), expected, atol=1e-5)


@pytest.mark.parametrize(
    "files",
    [
        {MODULE_CONFIG: {"do_lower_case": True}},
        {MODULE_CONFIG: {"tokenizer_args": {"model_max_length": 9}}},
        {"tokenizer_config.json": {"do_lower_case": True}},
        {"tokenizer_config.json": {"strip_accents": True}},
        {"tokenizer_config.json": {"truncation_side": "left"}, MODULE_CONFIG: {"max_seq_length": 8}},
        {PROMPTS_CONFIG: {"prompts": {"cluster": "Topic: "}, "default_prompt_name": "cluster"}},
        {POOLING_CONFIG: {"pooling_mode": ["mean_sqrt_len_tokens"]}},
    ],
    ids=str,
)
def test_embedder_setting_matches_sentence_transformers(embedder_directory, files):
    for name, changes in files.items():
        update_json(embedder_directory / name, changes)
    assert_embeddings_match(embedder_directory)


def test_legacy_layer_norm_names_load(embedder_directory):
    def get_legacy_name(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    edit_tensors(embedder_directory, lambda tensors: {get_legacy_name(name): x for name, x in tensors.items()})
    assert_embeddings_match(embedder_directory)


def test_embedder_saved_by_sentence_transformers_loads(embedder_directory, tmp_path):
    SentenceTransformer(str(embedder_directory), device="cpu").save(str(tmp_path / "saved"), create_model_card=False)
    assert_embeddings_match(tmp_path / "saved")


@pytest.mark.parametrize(
    ("file_name", "changes", "key"),
    [
        ("config.json", {"is_decoder": True}, "is_decoder"),
        (PROMPTS_CONFIG, {"truncate_dim": 16}, "truncate_dim"),
        (PROMPTS_CONFIG, {"prompts": {"query": "[MASK] "}}, "prompts"),
        (MODULE_CONFIG, {"query_length": 8}, "query_length"),
        (MODULE_CONFIG, {"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers"),
        (MODULE_CONFIG, {"processing_kwargs": {"text": {"max_length": 5}}}, "processing_kwargs"),
        (MODULE_CONFIG, {"modality_config": {"message": {"method": "forward"}}}, "modality_config"),
    ],
)
def test_unsupported_embedder_setting_is_rejected(embedder_directory, file_name, changes, key):
    update_json(embedder_directory / file_name, changes)
    with pytest.raises(jaxmem.InputError, match=f"{file_name}: {key}"):
        load_embedder(embedder_directory)


@pytest.mark.parametrize("input_names", [["input_ids"], ["input_ids", "token_type_ids"]])
def test_token_types_follow_model_input_names(tmp_path, input_names):
    toy.save_encoder(tmp_path, "bert", is_cross_encoder=True)
    update_json(tmp_path / "tokenizer_config.json", {"model_input_names": input_names})
    specification = json.loads((tmp_path / "tokenizer.json").read_text())
    pair = [{"Sequence": {"id": name, "type_id": type_id}} for type_id, name in enumerate("AB")]
    processor = {"type": "TemplateProcessing", "single": pair[:1], "pair": pair, "special_tokens": {}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(specification | {"post_processor": processor}))
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(*TEXTS[:2], return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits
    assert load_reranker(tmp_path)([tuple(TEXTS[:2])])[0] == pytest.approx(expected.item(), abs=1e-5)


def test_reranker_settings_are_applied_or_rejected(tmp_path):
    toy.save_encoder(tmp_path, "bert", is_cross_encoder=True)
    update_json(tmp_path / "tokenizer_config.json", {"model_max_length": 12})
    assert load_reranker(tmp_path).count_truncated([("a b c d e f", "g h i j k l m n")]) == 1
    update_json(tmp_path / PROMPTS_CONFIG, {"prompts": {"rank": "Rank: "}, "default_prompt_name": "rank"})
    with pytest.raises(jaxmem.InputError, match="default_prompt_name"):
        load_reranker(tmp_path)
