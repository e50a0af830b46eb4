import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.hf.configs import read_decoder_config
from jaxmem.models.decoder import extend_cache, forward, prefill_cache
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.ops.attention import make_causal_layout
from tests import toy

TOKENS = np.random.default_rng(0).integers(0, 600, (2, 19))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_logits_match_transformers(tmp_path, one_device, family, tied):
    toy.save_decoder(tmp_path, family, tie_word_embeddings=tied)
    actual = jaxmem.load_model(tmp_path, mesh=one_device).logits(TOKENS)
    np.testing.assert_allclose(actual, toy.compute_reference_logits(tmp_path, TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"head_dim": 24}),
        ("qwen3", {"attention_bias": True}),
        ("llama", {"head_dim": 4, "attention_bias": True, "mlp_bias": True}),
    ],
)
def test_head_dim_and_biases_follow_the_config(tmp_path, one_device, family, options):
    toy.save_decoder(tmp_path, family, **options)
    actual = jaxmem.load_model(tmp_path, mesh=one_device).logits(TOKENS)
    np.testing.assert_allclose(actual, toy.compute_reference_logits(tmp_path, TOKENS), atol=1e-4)


def test_real_smollm_matches_transformers(one_device):
    tokens = np.random.default_rng(0).integers(0, 49152, (1, 48))
    actual = jaxmem.load_model(toy.SMOLLM, mesh=one_device).logits(tokens)
    np.testing.assert_allclose(actual, toy.compute_reference_logits(toy.SMOLLM, tokens), atol=1e-3)


def test_bfloat16_is_close_to_float32(toy_directory, one_device):
    float32_logits, bfloat16_logits = (
        jaxmem.load_model(toy_directory, dtype, one_device).logits(TOKENS) for dtype in ("float32", "bfloat16")
    )
    assert 0 < np.abs(float32_logits - bfloat16_logits).max() < 0.05


@pytest.mark.parametrize("sizes", [(1, 8, 1), (2, 2, 2), (1, 2, 4)], ids=["fsdp", "mixed", "replicated-kv"])
def test_logits_are_independent_of_mesh(toy_directory, one_device, sizes):
    model = jaxmem.load_model(toy_directory, mesh=jaxmem.make_mesh(*sizes))
    up = model.params["layers"]["up"]
    assert up.addressable_shards[0].data.size * sizes[1] * sizes[2] == up.size
    expected = jaxmem.load_model(toy_directory, mesh=one_device).logits(TOKENS)
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-5)


def test_indivisible_mesh_is_rejected(toy_directory):
    with pytest.raises(jaxmem.InputError, match=r"mesh\.tensor = 8 does not divide .* heads"):
        jaxmem.load_model(toy_directory, mesh=jaxmem.make_mesh(1, 1, 8))


def test_cached_decoding_matches_single_forward_pass(toy_model):
    layout = make_causal_layout(jnp.array([19, 19]), 19)
    hidden, cache = jax.jit(prefill_cache, static_argnums=3)(
        toy_model, TOKENS[:, :11], make_causal_layout(jnp.array([11, 11]), 11), 24
    )
    parts = [hidden]
    for span in (slice(11, 12), slice(12, 19)):
        hidden, cache = jax.jit(extend_cache)(
            toy_model, cache, TOKENS[:, span], jax.tree.map(lambda x, span=span: x[:, span], layout)
        )
        parts.append(hidden)
    np.testing.assert_allclose(np.hstack(parts), jax.jit(forward)(toy_model, TOKENS, layout), atol=1e-5)


@pytest.mark.parametrize("tokens", [[[800]], [[-1]], [1, 2], [[0.5]]])
def test_invalid_token_ids_are_rejected(toy_model, tokens):
    with pytest.raises(jaxmem.InputError, match="token_ids"):
        toy_model.logits(tokens)


@pytest.mark.parametrize("name", toy.QWEN_MODEL_NAMES)
def test_qwen_param_specs_match_transformers(public_data, one_device, name):
    directory = public_data / "qwen" / name
    with toy.torch.device("meta"):
        reference = toy.transformers.AutoModelForCausalLM.from_config(
            toy.transformers.AutoConfig.from_pretrained(directory)
        )
    specs = jax.tree.leaves(get_param_specs(read_decoder_config(directory), one_device))
    actual = {name: spec.shape for spec in specs if not spec.num_experts for name in spec.hf_tensor_names.values()}
    shapes = {name: tuple(x.shape) for name, x in reference.named_parameters()}
    assert actual == {
        name: shape for name, shape in shapes.items() if "experts" not in name
    }  # transformers fuses the experts' tensors.
    assert sum(np.prod(spec.stack_shape + spec.shape) for spec in specs) == reference.num_parameters()
