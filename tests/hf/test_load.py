import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmem
from tests import toy

TOKENS = np.array([[5, 90, 17, 411]])


@pytest.fixture
def directory(toy_directory, tmp_path):
    return shutil.copytree(toy_directory, tmp_path / "model")


def test_sharded_checkpoint_loads(tmp_path, eight_devices):
    toy.save_decoder(tmp_path, "qwen2", max_shard_size="40KB", tie_word_embeddings=False)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    actual = jaxmem.load_model(tmp_path, mesh=eight_devices).logits(TOKENS)
    np.testing.assert_allclose(actual, toy.compute_reference_logits(tmp_path, TOKENS), atol=1e-4)


def test_stored_copy_of_tied_head_loads(directory, one_device):
    expected = toy.compute_reference_logits(directory, TOKENS)
    tensors = load_file(directory / "model.safetensors")
    assert "lm_head.weight" not in tensors
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, directory / "model.safetensors")
    np.testing.assert_allclose(jaxmem.load_model(directory, mesh=one_device).logits(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture .*'gpt2' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "yarn", "mscale": 2}}, "'mscale' is not supported"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"intermediate_size": 128}, "has shape"),
    ],
)
def test_unsupported_config_is_rejected(directory, changes, message):
    toy.edit_json(directory / "config.json", **changes)
    with pytest.raises(jaxmem.InputError, match=message):
        jaxmem.load_model(directory)


def test_damaged_or_pickled_weights_are_rejected(directory):
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(jaxmem.InputError, match=r"model\.safetensors"):
        jaxmem.load_model(directory)
    weights.rename(directory / "pytorch_model.bin")
    with pytest.raises(jaxmem.InputError, match="other formats are not read"):
        jaxmem.load_model(directory)
