from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxmem
from jaxmem.config import LoRAConfig
from jaxmem.hf.export import export_model
from jaxmem.models.decoder import forward
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.ops.attention import make_causal_layout
from jaxmem.ops.attention_backends import KernelConfig
from jaxmem.ops.grouped_matmul import ExpertWeights, Tiling, apply_grouped_mlp
from tests import toy

TOKENS = np.random.default_rng(0).integers(0, 600, (4, 19))
MESHES = {"one": {}, "experts": {"expert": 8}, "mixed": {"fsdp": 2, "expert": 2, "tensor": 2}}


def make_named_mesh(name):
    sizes = {"fsdp": 1} | MESHES[name]
    return jaxmem.make_mesh(**sizes, devices=jax.devices("cpu")[: np.prod(list(sizes.values()))])


@pytest.mark.parametrize("mesh", MESHES)
def test_logits_match_transformers_after_load_and_export(moe_directory, tmp_path, mesh):
    model = jaxmem.load_model(moe_directory, mesh=make_named_mesh(mesh))
    up = model.params["layers"]["up"]
    assert up.addressable_shards[0].data.size * model.mesh.size == up.size
    np.testing.assert_allclose(model.logits(TOKENS), toy.compute_reference_logits(moe_directory, TOKENS), atol=1e-4)

    scaled_model = replace(
        model, params=jax.tree.map(lambda x: jax.device_put(1.1 * np.asarray(x), x.sharding), model.params)
    )
    export_model(scaled_model, jaxmem.load_tokenizer(moe_directory), moe_directory, tmp_path / "hf")
    np.testing.assert_allclose(
        scaled_model.logits(TOKENS), toy.compute_reference_logits(tmp_path / "hf", TOKENS), atol=1e-4
    )


def test_unnormalized_routing_weights_match_transformers(tmp_path, one_device):
    toy.save_moe(tmp_path, norm_topk_prob=False)
    actual = jaxmem.load_model(tmp_path, mesh=one_device).logits(TOKENS)
    np.testing.assert_allclose(actual, toy.compute_reference_logits(tmp_path, TOKENS), atol=1e-4)


@pytest.mark.parametrize(("mesh", "target"), [("one", ""), ("mixed", "tpu")])
def test_gradients_match_transformers(moe_directory, mesh, target):
    model = replace(
        jaxmem.load_model(moe_directory, mesh=make_named_mesh(mesh)), kernel_config=KernelConfig(target_platform=target)
    )
    cotangent = np.random.default_rng(1).normal(size=(4, 19, 32)).astype(np.float32) / 19
    layout = make_causal_layout(jnp.full(4, 19), 19)
    compute_gradients = jax.jit(jax.grad(lambda model: (forward(model, TOKENS, layout) * cotangent).sum()))
    actual = jax.device_get(compute_gradients(model).params)

    reference = toy.load_reference_model(moe_directory).model
    (reference(torch.tensor(TOKENS)).last_hidden_state * torch.tensor(cotangent)).sum().backward()
    for index, layer in enumerate(reference.layers):
        experts = layer.mlp.experts
        expected = {"router": layer.mlp.gate.weight.grad, "down": experts.down_proj.grad}
        expected["gate"], expected["up"] = experts.gate_up_proj.grad.chunk(2, dim=1)
        for name, grad in (expected | {"q": layer.self_attn.q_proj.weight.grad}).items():
            np.testing.assert_allclose(actual["layers"][name][index], grad, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("tiling", [Tiling(1, 8), Tiling(4, 8), Tiling(4, 128)])
def test_grouped_mlp_matches_dense_under_unbalanced_routing(tiling):
    rng = np.random.default_rng(0)
    weights = ExpertWeights(*(rng.normal(size=(4, *shape)).astype(np.float32) for shape in [(5, 6), (5, 6), (6, 5)]))
    x, routing_weights = rng.normal(size=(37, 6)).astype(np.float32), rng.uniform(size=(37, 2)).astype(np.float32)

    weights, x, routing_weights = jax.device_put((weights, x, routing_weights))

    def apply_dense_moe(weights, x, routing_weights, expert_indices):
        activation = jax.nn.silu(jnp.einsum("ti,eoi->teo", x, weights.gate)) * jnp.einsum("ti,eoi->teo", x, weights.up)
        dense_routing_weights = (jax.nn.one_hot(expert_indices, 4) * routing_weights[..., None]).sum(1)
        return jnp.einsum("teo,eio,te->ti", activation, weights.down, dense_routing_weights)

    def make_value_and_vjp(mlp):
        @jax.jit
        def compute_value_and_vjp(expert_indices):
            output, vjp_fn = jax.vjp(lambda *inputs: mlp(*inputs, expert_indices), weights, x, routing_weights)
            return output, vjp_fn(jnp.cos(x))

        return compute_value_and_vjp

    actual = make_value_and_vjp(
        lambda weights, *inputs: apply_grouped_mlp(tiling, weights, jax.lax.stop_gradient(weights), *inputs)
    )
    expected = make_value_and_vjp(apply_dense_moe)
    # All tokens routed to one expert, all to other devices' experts, and at random.
    for expert_indices in (np.full((37, 2), 2), np.full((37, 2), -3), rng.integers(-2, 6, (37, 2))):
        toy.assert_trees_close(actual(expert_indices), expected(expert_indices), 5e-4)


def test_unsupported_moe_settings_are_rejected(moe_directory, tmp_path):
    with pytest.raises(jaxmem.InputError, match=r"mesh\.expert = 8 does not divide .* experts axis of 6"):
        jaxmem.load_model(toy.save_moe(tmp_path, num_experts=6), mesh=make_named_mesh("experts"))
    toy.edit_json(tmp_path / "config.json", mlp_only_layers=[0])
    with pytest.raises(jaxmem.InputError, match="mlp_only_layers"):
        jaxmem.load_model(tmp_path)
    assert LoRASpec.from_config(LoRAConfig(rank=2), is_moe=True).targets == ("q", "k", "v", "out")
    with pytest.raises(jaxmem.InputError, match=r"lora\.targets"):
        LoRASpec.from_config(LoRAConfig(rank=2, targets=("up",)), is_moe=True)
