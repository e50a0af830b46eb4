"""Memory per chip, by component. Parameters and optimizer state are exact; activations are estimates."""

from functools import cache
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxmem.capacity.placement import Placement
from jaxmem.capacity.workloads import Workload
from jaxmem.config.hardware import HardwareSpec
from jaxmem.distributed.sharding import MESH_AXES
from jaxmem.generate.inference_params import get_sampler_param_bytes, should_gather_params
from jaxmem.generate.kv_cache import ACCELERATOR_KV_BLOCK_SIZE, MIN_CACHE_CAPACITY, get_kv_bytes_per_token
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.ops.batching import ACCELERATOR_BATCH_TOKENS, next_power_of_two
from jaxmem.ops.chunked_logprobs import ACCELERATOR_LOGITS_CHUNK_SIZE

# Float32 arrays per token that are live at once in one layer's backward pass.
RESIDUAL_COPIES = 12
INTERMEDIATE_COPIES = 5
ENCODER_BYTES = 2_400_000_000  # GenMem's embedder and reranker, which are replicated on every chip.
NUM_EVALUATED_MODELS = 5  # GenMem's three roles, plus the pre-RL versions of two of them.


class ChipFootprint(NamedTuple):
    """Parameter counts and sizes on one chip."""

    trainable_params: int
    frozen_params: int
    layer_params: int  # Of one layer, after the FSDP all-gather.
    head_params: int  # After the FSDP all-gather.
    sampler_bytes: int
    sampler_gathers_params: bool
    kv_bytes_per_token: int


@cache
def compute_chip_footprint(workload: Workload, mesh_shape: tuple[int, ...], hardware: HardwareSpec) -> ChipFootprint:
    config, mesh = workload.config, AbstractMesh(mesh_shape, MESH_AXES)
    model = Decoder({}, config, mesh, workload.dtype, quantizer=workload.quantizer)  # type: ignore[arg-type]
    specs = get_param_specs(config, model.mesh)
    sizes = jax.tree.map(lambda spec: spec.get_shard_size(model.mesh), specs)
    shard_sizes = {name: sum(jax.tree.leaves(tree)) for name, tree in sizes.items()}
    trainable_params = total_params = sum(shard_sizes.values())
    if config.lora:
        trainable_params = sum(shard_sizes.get(name, 0) for name in ("lora", "sid_embed", "sid_head"))
    elif workload.top_layers:
        trainable_params = shard_sizes["layers"] * min(workload.top_layers, config.num_layers) // config.num_layers
    gathered_params = sum(spec.remove_fsdp_axes().get_shard_size(model.mesh) for spec in specs["layers"].values())
    sampler_gathers_params = should_gather_params(model, hardware.usable_bytes)
    return ChipFootprint(
        trainable_params=trainable_params,
        frozen_params=total_params - trainable_params,
        layer_params=gathered_params // config.num_layers,
        head_params=specs["embed"].remove_fsdp_axes().get_shard_size(model.mesh),
        sampler_bytes=get_sampler_param_bytes(model, gathered=sampler_gathers_params),
        sampler_gathers_params=sampler_gathers_params,
        kv_bytes_per_token=get_kv_bytes_per_token(model),
    )


def estimate_phase_memory(
    workload: Workload, placement: Placement, hardware: HardwareSpec
) -> dict[str, dict[str, int]]:
    """Return {phase: {component: bytes}} for "pass" (forward and backward), "update", "sampling" and "evaluation"."""
    footprint = compute_chip_footprint(workload, placement.mesh_shape, hardware)
    trainable_params, element_bytes = footprint.trainable_params, workload.bytes_per_element
    optimizer_bytes, gradient_bytes = 8 * trainable_params, 4 * trainable_params
    role_bytes = footprint.sampler_bytes + element_bytes * (trainable_params + footprint.frozen_params)
    encoders = {"encoders": ENCODER_BYTES if workload.config.sid_space or workload.num_frozen_roles else 0}
    persistent = encoders | {
        "weights": 4 * trainable_params + element_bytes * footprint.frozen_params,
        "optimiser": 0 if placement.offload_optimizer else optimizer_bytes,
        "reference": element_bytes * trainable_params if workload.has_reference_model else 0,
        "other_roles": workload.num_frozen_roles * role_bytes,
    }
    # With several microbatches, the accumulated gradient coexists with that of the current one.
    gradients = {"gradients": gradient_bytes * min(placement.get_num_microbatches(workload), 2)}
    phases = {
        "pass": persistent | gradients | _estimate_backward_memory(workload, placement, footprint),
        "update": persistent | {"optimiser": optimizer_bytes, "gradients": gradient_bytes},
    }
    if workload.grpo:
        phases["sampling"] = persistent | _estimate_sampling_memory(workload, placement, footprint)
    if workload.num_frozen_roles:
        other_roles = {"other_roles": NUM_EVALUATED_MODELS * role_bytes - footprint.sampler_bytes}
        phases["evaluation"] = encoders | other_roles | _estimate_sampling_memory(workload, placement, footprint)
    return phases


def estimate_kv_cache_bytes(workload: Workload, placement: Placement, footprint: ChipFootprint) -> int:
    assert workload.grpo is not None
    prefix_capacity = next_power_of_two(workload.context_length)
    suffix_capacity = prefix_capacity if workload.reply_length > MIN_CACHE_CAPACITY else MIN_CACHE_CAPACITY
    group_capacity = prefix_capacity + workload.grpo.group * suffix_capacity
    return placement.get_num_prefix_groups(workload) * group_capacity * footprint.kv_bytes_per_token


def _estimate_backward_memory(workload: Workload, placement: Placement, footprint: ChipFootprint) -> dict[str, int]:
    config, tensor, element_bytes = workload.config, placement.mesh_shape[3], workload.bytes_per_element
    token_count = placement.get_rows_per_chip(workload) * workload.seq_len
    query_size = config.num_heads * config.head_dim // tensor
    projection_size = query_size + 2 * max(config.num_kv_heads // tensor, 1) * config.head_dim + config.hidden_size
    if not config.moe:
        projection_size += 2 * config.intermediate_size // tensor + config.hidden_size
    saved_bytes = {  # Per token and layer, by remat policy.
        "offload": 0,
        True: 4 * config.hidden_size,
        "attention": 4 * config.hidden_size + element_bytes * query_size,
        False: 4 * config.hidden_size + element_bytes * (query_size + projection_size),
    }[placement.remat]
    # The gathered weights of this layer and the next, and this layer's gradient before the reduce-scatter.
    layer_bytes = (2 * element_bytes + 8) * footprint.layer_params
    logits_bytes = 12 * min(ACCELERATOR_LOGITS_CHUNK_SIZE, token_count) * config.vocab_size // tensor
    return {
        "activations": token_count * saved_bytes * (workload.top_layers or config.num_layers),
        "one_layer": token_count * _estimate_temporary_bytes(workload, placement) + layer_bytes,
        "logits": logits_bytes + (element_bytes + 4) * footprint.head_params,
    }


def _estimate_sampling_memory(workload: Workload, placement: Placement, footprint: ChipFootprint) -> dict[str, int]:
    cache_bytes = estimate_kv_cache_bytes(workload, placement, footprint)
    cache_tokens = cache_bytes // footprint.kv_bytes_per_token
    token_count = min(max(ACCELERATOR_BATCH_TOKENS, workload.context_length), cache_tokens)
    attention_bytes = 8 * ACCELERATOR_KV_BLOCK_SIZE * workload.config.num_heads // placement.mesh_shape[3]
    token_bytes = _estimate_temporary_bytes(workload, placement) // 2 + attention_bytes
    return {
        "sampler_weights": footprint.sampler_bytes,
        "kv_cache": 2 * cache_bytes,  # It is copied when it grows, and when a new turn is prefilled.
        "one_layer": token_count * token_bytes + 2 * workload.bytes_per_element * footprint.layer_params,
    }


def _estimate_temporary_bytes(workload: Workload, placement: Placement) -> int:
    """Estimate the temporary bytes per token within one layer."""
    config, (_, _, expert, tensor) = workload.config, placement.mesh_shape
    if config.moe:  # Experts process tiles of a fixed size, but all-gather the tokens of other chips.
        mlp_size = 2 * config.hidden_size * expert
    else:
        mlp_size = INTERMEDIATE_COPIES * config.intermediate_size // tensor
    attention_size = INTERMEDIATE_COPIES * config.num_heads * config.head_dim // tensor
    return 4 * (RESIDUAL_COPIES * config.hidden_size + mlp_size + attention_size)
