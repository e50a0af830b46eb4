import numpy as np
import pytest
import torch

from jaxmem.hf.export import export_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.pooling import add_pooling_layer, set_pooling_projection
from tests import toy


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_exported_model_outputs_projected_mean_of_base_states(family, tmp_path, one_device):
    base = toy.save_moe(tmp_path / "base") if "moe" in family else toy.save_decoder(tmp_path / "base", family)
    tokenizer = load_tokenizer(base).copy_with_tokens(toy.SPACE.token_strings)
    model = add_pooling_layer(toy.load_sid_model(base, one_device, untie=True), 2, tokenizer.end_of_turn_id)
    projection = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    export_model(set_pooling_projection(model, projection), tokenizer, base, tmp_path / "out")

    tokens, exported = torch.tensor([[5, 90, 17, 300, 41]]), toy.load_reference_model(tmp_path / "out")
    with torch.no_grad():
        states = toy.load_reference_model(base)(tokens, output_hidden_states=True).hidden_states[2][0].numpy()
        final_state = exported.model(tokens).last_hidden_state[0, -1].numpy()
    mean = (states / np.linalg.norm(states, axis=1, keepdims=True)).mean(0) @ projection
    np.testing.assert_allclose(final_state, mean / np.sqrt(np.square(mean).mean()), atol=1e-3)


def test_end_of_turn_follows_complete_sid(toy_directory, one_device):
    end_of_turn_id = load_tokenizer(toy_directory).end_of_turn_id
    model = add_pooling_layer(toy.load_sid_model(toy_directory, one_device, untie=True), 9, end_of_turn_id)
    assert model.config.num_layers == 4
    logits = model.logits([[5, 90, 17, 601, 607, last_token] for last_token in (609, 610, 611)])
    assert np.asarray(logits)[:, -1, :612].argmax(1).tolist() == [end_of_turn_id] * 3
