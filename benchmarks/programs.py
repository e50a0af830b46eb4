"""Trace the programs that a recipe runs on a pod, at full size and from abstract shapes only."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from benchmarks.common import SID_SPACE
from jaxmem.config import OptimizerConfig, Sampling
from jaxmem.distributed.sharding import get_axis_size, get_named_sharding, make_mesh
from jaxmem.generate import inference_params, kv_cache, loop
from jaxmem.generate.beam_search import run_beam_search
from jaxmem.models.decoder import Decoder, cast_params
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.models.param_specs import make_abstract_params
from jaxmem.models.sid_tokens import make_sid_config
from jaxmem.ops.batching import ACCELERATOR_BATCH_TOKENS, next_power_of_two
from jaxmem.sid.trie import Trie
from jaxmem.train import step
from jaxmem.train.grpo_loss import GRPOBatch, GRPOLoss
from jaxmem.train.packing import collate_batch
from jaxmem.train.sft import compute_cross_entropy


def make_abstract_model(workload, placement, kernel_config):
    data, fsdp, expert, tensor = placement.mesh_shape
    mesh = make_mesh(data, fsdp, tensor, jax.devices("cpu")[: math.prod(placement.mesh_shape)], expert=expert)
    params = make_abstract_params(get_param_specs(workload.config, mesh), mesh)
    return Decoder(params, workload.config, mesh, workload.dtype, placement.remat, workload.quantizer, kernel_config)


def trace_training(model, workload, placement):
    """Trace the gradient of one microbatch and the optimizer update, with all weights trainable."""
    row_count, frozen = placement.get_rows_per_chip(workload) * placement.batch_axis_size, replace(model, params={})
    batch = _make_abstract_batch(
        collate_batch([], 1, workload.seq_len, workload.config.sid_vocab_size), row_count, model.mesh
    )
    loss_fn = compute_cross_entropy
    if workload.grpo:
        loss_fn, batch = GRPOLoss(workload.grpo), GRPOBatch(batch, batch.targets.weight, None, 1.0)
    optimizer_spec = step.OptimizerSpec(OptimizerConfig(), 100)
    state = step.TrainState(model.params, jax.eval_shape(optimizer_spec.gradient_transformation.init, model.params))
    state = _apply_shardings(state, step.get_state_shardings(frozen, optimizer_spec, state))
    return {
        "gradient": step.compute_gradients.trace(loss_fn, frozen, model.params, batch),
        "update": step._apply_gradients_jit.trace(optimizer_spec, frozen, state, model.params, np.float32(0)),
    }


def trace_sampling(model, workload, placement, memory_bytes):
    """Trace prefill and decode with the largest KV cache, for chips with `memory_bytes` of memory."""
    model = _make_sampling_model(model, memory_bytes)
    group_size, device_count = workload.grpo.group, get_axis_size(model.mesh, "batch")
    context_length = next_power_of_two(workload.context_length)
    cache_shape = kv_cache.CacheShape(
        placement.get_num_prefix_groups(workload) * device_count, group_size, context_length, context_length
    )
    cache = kv_cache.resize_cache.eval_shape(model, None, cache_shape)
    cache_sharding = get_named_sharding(model.mesh, "batch", kv_cache.get_kv_head_axis(model.config, model.mesh))
    cache = _apply_shardings(cache, jax.tree.map(lambda _: cache_sharding, cache))

    def make_input(row_count, *shape, dtype=np.int32):
        return _make_abstract_batch(np.zeros((1, *shape), dtype), row_count, model.mesh)

    decode_state = loop.DecodeState(
        make_input(cache_shape.num_groups, group_size, 8, 3), *[make_input(cache_shape.num_groups, group_size)] * 7
    )
    trie = Trie.from_flat_indices(SID_SPACE.levels, [0]) if model.config.sid_space else None
    chunk_group_count = device_count * min(
        max(ACCELERATOR_BATCH_TOKENS // group_size // 256, 1), placement.get_num_prefix_groups(workload)
    )
    chunk_inputs = (
        make_input(chunk_group_count),
        make_input(chunk_group_count, group_size, 256),
        make_input(chunk_group_count, group_size),
        make_input(chunk_group_count, group_size),
        make_input(chunk_group_count, group_size, 256, dtype=bool),
    )
    stop_token_ids, exit_counts = np.zeros((2, 2), np.int32)
    return {
        "prefill": kv_cache.prefill_prefixes.trace(
            model, make_input(device_count, context_length), make_input(device_count)
        ),
        "feed": kv_cache.prefill_chunk.trace(model, cache, *chunk_inputs),
        "decode": loop.decode.trace(model, trie, cache, decode_state, stop_token_ids, exit_counts, Sampling(), True),
    }


def trace_beam_search(model):
    """Trace 50 beams after a 512-token prompt. SID tokens are added to a model that has none."""
    config, device_count = model.config, get_axis_size(model.mesh, "batch")
    config = make_sid_config(config, SID_SPACE, config.first_sid_token_id or config.vocab_size - 80, untie=True)
    params = make_abstract_params(get_param_specs(config, model.mesh), model.mesh)
    params = jax.tree.map(
        lambda x, cast: x.update(dtype=cast.dtype),
        params,
        jax.eval_shape(lambda params: cast_params(params, model.dtype), params),
    )
    prompts = _make_abstract_batch((np.zeros((1, 512), np.int32), np.zeros(1, np.int32)), device_count, model.mesh)
    model = replace(model, config=config, params=params, quantizer=None)
    return {"beam": run_beam_search.trace(model, Trie.from_flat_indices(SID_SPACE.levels, [0]), *prompts, 50)}


def lower_for_platform(traced, platform):
    return traced.lower(lowering_platforms=({"gpu": "cuda"}.get(platform, platform),))


def mock_cudnn_version():
    """Mock the cuDNN version, which JAX reads while tracing. Without a Hopper GPU, JAX applies A100 limits."""
    version = SimpleNamespace(cudnn_get_version=lambda: 91000)
    return mock.patch("jax._src.cudnn.fused_attention_stablehlo.cuda_versions", version)


def _make_sampling_model(model, memory_bytes):
    # On a CPU, prepare_sampling_model gathers no parameters, so the shardings are applied here.
    sampling_model = jax.eval_shape(inference_params.prepare_sampling_model, model)
    shardings = inference_params.get_sampler_shardings(
        model, sampling_model.params, gathered=inference_params.should_gather_params(model, memory_bytes)
    )
    return replace(sampling_model, params=_apply_shardings(sampling_model.params, shardings))


def _make_abstract_batch(tree, row_count, mesh):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((row_count, *x.shape[1:]), x.dtype, sharding=get_named_sharding(mesh, "batch")),
        tree,
    )


def _apply_shardings(tree, shardings):
    return jax.tree.map(lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree, shardings)
