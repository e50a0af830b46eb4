from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmem
from jaxmem.config import Sampling
from jaxmem.generate import inference_params
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.hf.export import export_model
from jaxmem.models.param_specs import PROJECTION_NAMES
from jaxmem.models.quantization import Quantizer
from jaxmem.ops.quantization import fake_quantize
from jaxmem.train.packing import pack_samples
from jaxmem.types import Text
from tests import toy
from tests.models.test_moe import TOKENS, make_named_mesh
from tests.train.test_step import ROW_LENGTH, compute_sft_gradients, make_samples

INT4 = Quantizer(4, 8)
fake_quantize_jit = jax.jit(fake_quantize, static_argnums=(1, 2, 3))  # Eager mode compiles each op per shape.


def make_fake_quantized_model(model):
    """Return a model without a quantizer whose weights have the INT4 values."""
    layers = model.params["layers"]
    layers = layers | {
        name: fake_quantize_jit(layers[name], INT4.bits, INT4.group_size, model.dtype) for name in PROJECTION_NAMES
    }
    return replace(model, params=model.params | {"layers": layers}, quantizer=None)


@pytest.mark.parametrize(("bits", "max_level"), [(4, 7), (8, 127)])
def test_values_are_nearest_multiples_of_group_scale(bits, max_level):
    weight = np.random.default_rng(0).normal(size=(3, 40, 32)).astype(np.float32)
    weight[0, 0, :16] = 0
    groups = np.float64(weight).reshape(3, 40, 2, 16)
    scale = np.float64(np.maximum(np.abs(groups).max(-1, keepdims=True) / max_level, 1e-30).astype("bfloat16"))
    levels = np.float64(fake_quantize_jit(weight, bits, 16, "float32")).reshape(groups.shape) / scale
    np.testing.assert_allclose(levels, np.round(levels), atol=1e-4)
    assert np.abs(levels).max() == pytest.approx(max_level)
    assert np.abs(levels - groups / scale).max() < 0.501


def test_gradient_is_straight_through(toy_model):
    rows = pack_samples(make_samples(toy_model), ROW_LENGTH)
    actual = compute_sft_gradients(replace(toy_model, quantizer=INT4), rows, 8)
    toy.assert_trees_close(actual, compute_sft_gradients(make_fake_quantized_model(toy_model), rows, 8), 1e-6)
    assert abs(actual[1]["loss"] - compute_sft_gradients(toy_model, rows, 8)[1]["loss"]) > 1e-4


@pytest.mark.parametrize("training", [True, False])
def test_sampler_stores_integers_and_samples_quantized_model(toy_model, training):
    model = replace(toy_model, quantizer=replace(INT4, quantize_in_training=training))
    assert {
        inference_params.prepare_sampling_model(model).params["layers"][name].dtype.name for name in PROJECTION_NAMES
    } == {"int4"}
    (reply,) = Sampler(model, Sampling()).sample([Prompt([5, 6, 7], [Text(12)])])
    np.testing.assert_allclose(
        reply.segment.logprobs,
        toy.compute_reference_logprobs(make_fake_quantized_model(toy_model), reply.segment),
        atol=2e-5,
    )
    trainer_logprobs = toy.compute_reference_logprobs(model, reply.segment)
    assert np.allclose(trainer_logprobs, reply.segment.logprobs, atol=2e-5) == training


def test_sampler_with_free_memory_gathers_weights_and_matches_reference(moe_directory, monkeypatch):
    model = replace(jaxmem.load_model(moe_directory, mesh=make_named_mesh("mixed")), quantizer=INT4)
    monkeypatch.setattr(inference_params, "get_device_memory_bytes", lambda mesh: 2**30)
    layers = inference_params.prepare_sampling_model(model).params["layers"]
    assert [layers[name].size // layers[name].addressable_shards[0].data.size for name in ("q", "up")] == [2, 4]
    reference_model = make_fake_quantized_model(jaxmem.load_model(moe_directory, mesh=make_named_mesh("one")))
    prompts = [Prompt([5, 6, 7 + n // 2], [Text(6)], n) for n in range(6)]
    for reply in Sampler(model, Sampling(), group=2).sample(prompts):
        np.testing.assert_allclose(
            reply.segment.logprobs, toy.compute_reference_logprobs(reference_model, reply.segment), atol=2e-5
        )


def test_bfloat16_copy_quantizes_like_master_weights():
    """The reference policy and frozen roles are such copies."""
    weight = np.random.default_rng(0).normal(size=(512, 256)).astype(np.float32)
    master, copy = (
        fake_quantize_jit(x, INT4.bits, INT4.group_size, "bfloat16") for x in (weight, weight.astype("bfloat16"))
    )
    np.testing.assert_array_equal(master.astype("bfloat16"), copy)


def test_export_matches_quantized_model(moe_directory, tmp_path, one_device):
    model = replace(jaxmem.load_model(moe_directory, mesh=one_device), quantizer=INT4)
    export_model(model, jaxmem.load_tokenizer(moe_directory), moe_directory, tmp_path)
    np.testing.assert_allclose(model.logits(TOKENS), toy.compute_reference_logits(tmp_path, TOKENS), atol=1e-4)
    groups = load_file(tmp_path / "model.safetensors")["model.layers.1.mlp.experts.3.up_proj.weight"]
    levels = 7 * (groups := groups.reshape(-1, 8)) / np.abs(groups).max(1, keepdims=True)
    np.testing.assert_allclose(levels, np.round(levels), atol=1e-4)
