from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxmem.config import GRPOConfig, OptimizerConfig
from jaxmem.distributed.sharding import get_named_sharding, make_mesh, shard_host_array
from jaxmem.hf.export import export_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig, get_param_specs
from jaxmem.models.param_specs import make_abstract_params
from jaxmem.sid.space import SidSpace
from jaxmem.train import step
from jaxmem.train.grpo_loss import GRPOBatch, GRPOLoss
from jaxmem.train.logprobs import compute_token_logprobs
from jaxmem.train.packing import PackedSequence, collate_batch, make_microbatches, pack_samples
from jaxmem.train.sft import build_sft_samples, compute_cross_entropy
from jaxmem.types import Episode
from tests import toy

REPLY_LENGTHS = [1, 80, 2, 3, 70, 1, 45, 2, 90, 5, 60, 30, 75]
ROW_LENGTH = 112


def make_samples(model):
    episodes = [Episode((s,), task="ab"[n % 2]) for n, s in enumerate(toy.make_segments(model.config, REPLY_LENGTHS))]
    return build_sft_samples(episodes, {"a": 1.0, "b": 0.3})


def compute_sft_gradients(model, rows, size, top_layers=0):
    params, frozen = step.partition_params(model, top_layers)
    batches = shard_host_array(
        make_microbatches(rows, size, ROW_LENGTH, model.config.sid_vocab_size), model.mesh, "batch"
    )
    return jax.device_get(step.accumulate_gradients(compute_cross_entropy, frozen, params, batches))


def test_loss_gradient_and_entropy_match_transformers_in_float64(toy_model, toy_directory, tmp_path):
    config, samples = toy_model.config, make_samples(toy_model)
    export_model(toy_model, load_tokenizer(toy_directory), toy_directory, tmp_path / "hf")
    reference = toy.load_reference_model(tmp_path / "hf").double()
    loss = entropy = total = 0
    for sample in samples:
        tokens = torch.tensor(sample.segment.tokens).long()
        logits = reference(tokens[None]).logits[
            0, sample.target_indices - 1, : config.first_sid_token_id + config.sid_vocab_size
        ]
        if sample.segment.allowed is not None:
            allowed = np.pad(sample.segment.allowed, [(0, 0), (config.first_sid_token_id, 0)])
            logits = logits.masked_fill(torch.tensor(~allowed & allowed.any(1, keepdims=True)), -1e30)
        distribution = torch.distributions.Categorical(logits=logits)
        loss -= sample.weight * distribution.log_prob(tokens[sample.target_indices]).sum()
        entropy += distribution.entropy().sum().item()
        total += sample.weight * len(sample.target_indices)
    (loss / total).backward()

    rows = pack_samples(samples, ROW_LENGTH)
    grads, metrics = compute_sft_gradients(toy_model, rows, 8)
    assert metrics["loss"] == pytest.approx(loss.item() / total, abs=1e-5)
    reference_grads = {name: parameter.grad.numpy() for name, parameter in reference.named_parameters()}
    for key, spec in get_param_specs(config, toy_model.mesh)["layers"].items():
        expected = [reference_grads[spec.hf_name.format(layer)] for layer in range(config.num_layers)]
        np.testing.assert_allclose(grads["layers"][key], expected, atol=1e-5)
    embedding_grads = np.vstack([grads["embed"][: config.first_sid_token_id], grads["sid_embed"]])
    np.testing.assert_allclose(
        embedding_grads, reference_grads["model.embed_tokens.weight"][: len(embedding_grads)], atol=1e-5
    )
    assert not grads["embed"][config.first_sid_token_id :].any()
    scores = jax.jit(compute_token_logprobs)(toy_model, collate_batch(rows, 8, ROW_LENGTH, config.sid_vocab_size))
    assert scores.entropy.sum() == pytest.approx(entropy, rel=1e-5)


@pytest.mark.parametrize("num_microbatches", [1, 2, 4])
@pytest.mark.parametrize("mesh", ["one_device", "eight_devices"])
def test_gradient_is_independent_of_microbatches_and_mesh(request, toy_directory, toy_model, mesh, num_microbatches):
    samples = make_samples(toy_model)
    unpacked = [pack_samples([replace(sample, prefix_length=0)], ROW_LENGTH)[0] for sample in samples]
    rows = pack_samples(samples, ROW_LENGTH)
    assert 4 < len(rows) <= 8
    parts = {1: [rows], 2: [rows[:4], rows[4:]], 4: [rows[:3], [], rows[3:4], rows[4:]]}[num_microbatches]
    padded = [row for part in parts for row in [*part, *[PackedSequence()] * (8 - len(part))]]
    model = toy.load_sid_model(toy_directory, request.getfixturevalue(mesh))
    toy.assert_trees_close(
        compute_sft_gradients(model, padded, 8), compute_sft_gradients(toy_model, unpacked, 16), 1e-5
    )


@pytest.mark.parametrize("untie", [False, True])
def test_freezing_and_remat_preserve_trainable_gradients(toy_directory, one_device, untie):
    model = toy.load_sid_model(toy_directory, one_device, untie=untie)
    rows = pack_samples(make_samples(model), ROW_LENGTH)
    full_grads, top_grads = (
        compute_sft_gradients(model, rows, 8)[0],
        compute_sft_gradients(replace(model, remat=True), rows, 8, top_layers=1)[0],
    )
    assert set(top_grads) == {"layers", "norm", "sid_head" if untie else "sid_embed"}
    full_grads["layers"] = {name: x[-1:] for name, x in full_grads["layers"].items()}
    toy.assert_trees_close(top_grads, {name: full_grads[name] for name in top_grads}, 1e-6)


@pytest.mark.parametrize("remat", ["attention", "offload"])
def test_remat_policy_preserves_gradients(toy_model, remat):
    rows = pack_samples(make_samples(toy_model), ROW_LENGTH)
    toy.assert_trees_close(
        compute_sft_gradients(replace(toy_model, remat=remat), rows, 8), compute_sft_gradients(toy_model, rows, 8), 1e-6
    )


@pytest.mark.parametrize(("mesh_shape", "top_layers"), [((1, 1, 1), 0), ((1, 1, 1), 1), ((1, 4, 2), 0), ((2, 1, 4), 2)])
def test_bfloat16_gradients_are_close_to_float32(toy_directory, toy_model, mesh_shape, top_layers):
    rows = pack_samples(make_samples(toy_model), ROW_LENGTH)
    model = toy.load_sid_model(toy_directory, make_mesh(*mesh_shape, devices=jax.devices("cpu")[: np.prod(mesh_shape)]))
    actual = compute_sft_gradients(replace(model, dtype="bfloat16"), rows, 8, top_layers)[0]
    # Freezing leaves the other gradients exact, so one float32 program serves every top_layers.
    expected = compute_sft_gradients(toy_model, rows, 8)[0]
    expected["layers"] = {name: x[-top_layers:] for name, x in expected["layers"].items()}
    if top_layers:
        del expected["embed"]
    actual, expected = (np.concatenate(jax.tree.leaves(tree), axis=None) for tree in (actual, expected))
    assert 0 < np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_params_and_optimizer_state_stay_sharded(toy_directory, eight_devices):
    model = toy.load_sid_model(toy_directory, eight_devices)
    optimizer = step.OptimizerSpec(OptimizerConfig(), 10)
    params, frozen = step.partition_params(model, 0)
    state, _ = step.apply_gradients(
        optimizer, frozen, step.init_train_state(frozen, params, optimizer), model.params, jnp.float32(1)
    )
    large_arrays = [x for x in jax.tree.leaves(state) if x.size > 1000]
    assert len(large_arrays) == 3 * 8
    assert all(x.addressable_shards[0].data.size == x.size // 8 for x in large_arrays)


@pytest.mark.parametrize(("loss", "grad_value"), [(np.nan, 0.0), (1.0, np.inf), (1.0, np.nan)])
def test_non_finite_step_leaves_state_unchanged(toy_model, loss, grad_value):
    optimizer = step.OptimizerSpec(OptimizerConfig(), 10)
    params, frozen = step.partition_params(toy_model, 0)
    state = step.init_train_state(frozen, params, optimizer)
    before = jax.tree.map(np.array, state)
    grads = toy_model.params | {"norm": toy_model.params["norm"].at[3].set(grad_value)}
    state, metrics = step.apply_gradients(optimizer, frozen, state, grads, jnp.float32(loss))
    assert metrics["skipped"]
    toy.assert_trees_close(state, before, 0)


def make_abstract_inputs(mesh, rows, length, **shape):
    """Return a model with Qwen's vocabulary size, and abstract parameters and batch."""
    config = DecoderConfig(
        151_936, **shape, sid_space=SidSpace((48, 16, 8, 8)), first_sid_token_id=151_669, qk_norm=True
    )
    params = make_abstract_params(get_param_specs(config, mesh), mesh)
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=get_named_sharding(mesh, "batch")),
        collate_batch([], 1, length, 80),
    )
    return Decoder({}, config, mesh, "bfloat16", remat=True), params, batch


def get_loss_inputs(batch):
    return [
        (compute_cross_entropy, batch),
        (
            GRPOLoss(GRPOConfig(temperature=0.8)),
            GRPOBatch(batch, batch.targets.weight, batch.targets.weight, 1.0),
        ),
    ]


def test_backward_pass_never_materializes_full_logits(one_device):
    rows = 4 if jax.default_backend() == "cpu" else 32  # Chunks are eight times larger on an accelerator.
    frozen, params, batch = make_abstract_inputs(
        one_device,
        rows,
        1024,
        hidden_size=32,
        intermediate_size=64,
        num_layers=1,
        num_heads=2,
        num_kv_heads=1,
        head_dim=16,
    )
    for loss_fn, inputs in get_loss_inputs(batch):
        memory = step.compute_gradients.lower(loss_fn, frozen, params, inputs).compile().memory_analysis()
        assert memory.temp_size_in_bytes < rows * 1024 * 151_936 * 4 / 8
