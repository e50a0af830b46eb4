"""FLOP counts, and the roofline bound on step time from peak compute, memory and interconnect rates."""

from typing import NamedTuple

from jaxmem.capacity.memory_model import compute_chip_footprint, estimate_kv_cache_bytes
from jaxmem.capacity.placement import Placement
from jaxmem.capacity.workloads import Workload
from jaxmem.config.hardware import PCIE_BANDWIDTH, ChipSpec, HardwareSpec
from jaxmem.distributed.sharding import get_dcn_mesh_shape
from jaxmem.models.decoder_config import DecoderConfig


class RooflineEstimate(NamedTuple):
    traffic_bytes: dict[str, int]  # Sent by one chip per training step, by mesh axis; "host" is offloading.
    train_seconds: float
    sample_seconds: float  # To generate one maximum-length reply per episode.
    idle_fraction: float  # Fraction of the computed rows that only pad the last microbatch.


def count_layer_flops(config: DecoderConfig, context_length: float = 0) -> float:
    """Count the forward FLOPs of all decoder layers for one token that attends to `context_length` tokens."""
    attention = 2 * config.num_heads * config.head_dim * context_length
    return 2 * config.num_layers * (config.active_params_per_layer + attention)


def count_logits_flops(config: DecoderConfig) -> int:
    """Count the forward FLOPs of the full-vocabulary logits for one token."""
    return 2 * config.vocab_size * config.hidden_size


def estimate_forward_flops(config: DecoderConfig, seq_len: int) -> float:
    """Return the mean forward FLOPs per token of a causal sequence, logits included."""
    return count_layer_flops(config, seq_len / 2) + count_logits_flops(config)


def compute_mfu(
    config: DecoderConfig, seq_len: int, tokens_per_second_per_chip: float, chip: ChipSpec, *, has_adapters: bool
) -> float:
    """Compute the model FLOPs utilization of training. Rematerialization is not counted."""
    matmuls_per_weight = 2 if has_adapters else 3  # Frozen weights need no gradient.
    return tokens_per_second_per_chip * matmuls_per_weight * estimate_forward_flops(config, seq_len) / chip.peak_flops


def estimate_roofline(workload: Workload, placement: Placement, hardware: HardwareSpec) -> RooflineEstimate:
    config, chip, grpo = workload.config, hardware.chip, workload.grpo
    footprint = compute_chip_footprint(workload, placement.mesh_shape, hardware)
    data, fsdp, expert, tensor = placement.mesh_shape
    trainable_params, element_bytes = footprint.trainable_params, workload.bytes_per_element
    param_count = trainable_params + footprint.frozen_params
    num_microbatches = placement.get_num_microbatches(workload)
    row_count = num_microbatches * placement.get_rows_per_chip(workload)
    token_count = row_count * workload.seq_len
    forward_passes = 1 + (placement.remat is not False) + workload.has_reference_model
    backward_cost = 1 + trainable_params / param_count  # In forward passes. Frozen weights need no gradient.
    flops = token_count * (forward_passes + backward_cost) * estimate_forward_flops(config, workload.seq_len)
    compute_seconds = flops / tensor / chip.peak_flops

    gathered_params = config.num_layers * footprint.layer_params + footprint.head_params
    remote_fraction = max(1 - param_count / gathered_params, 1 - 1 / fsdp)  # Stored on other chips.
    fsdp_bytes_per_param = (2 + workload.has_reference_model) * element_bytes + 4 * trainable_params / param_count
    residual_elements = token_count * config.hidden_size * config.num_layers
    exchanged_elements = residual_elements * (forward_passes + 1)
    traffic = {
        "data": num_microbatches * 8 * trainable_params * (1 - 1 / data),
        "fsdp": num_microbatches * gathered_params * remote_fraction * fsdp_bytes_per_param,
        "expert": exchanged_elements * (element_bytes + 4) * (expert - 1) * bool(config.moe),
        "tensor": exchanged_elements * 16 * (1 - 1 / tensor),
        "host": 16 * trainable_params * placement.offload_optimizer
        + 8 * residual_elements * (placement.remat == "offload"),
    }
    dcn_data, dcn_fsdp, *_ = get_dcn_mesh_shape(placement.mesh_shape, hardware.num_slices)
    data_bandwidth = chip.interconnect_bandwidth if dcn_data == 1 else chip.network_bandwidth
    fsdp_bandwidth = chip.interconnect_bandwidth
    if dcn_fsdp > 1:  # The chips of a slice send their shards over the data center network in parallel.
        fsdp_bandwidth = min(fsdp_bandwidth, chip.network_bandwidth * fsdp / dcn_fsdp)
    overlapped_seconds = traffic["fsdp"] / fsdp_bandwidth + traffic["data"] / data_bandwidth
    blocking_seconds = (traffic["expert"] + traffic["tensor"]) / chip.interconnect_bandwidth
    blocking_seconds += traffic["host"] / PCIE_BANDWIDTH

    sample_seconds = 0.0
    if grpo:
        weight_bytes, gather_seconds = float(footprint.sampler_bytes), 0.0
        if not footprint.sampler_gathers_params:  # Every decode step all-gathers the weights.
            weight_bytes /= 1 - remote_fraction
            gather_seconds = weight_bytes * remote_fraction / fsdp_bandwidth
        read_bytes = weight_bytes + estimate_kv_cache_bytes(workload, placement, footprint) / 2
        seconds_per_token = max(read_bytes / chip.memory_bandwidth, gather_seconds)
        num_batches = -(-grpo.prompts // (placement.get_num_prefix_groups(workload) * placement.batch_axis_size))
        sample_seconds = num_batches * workload.reply_length * seconds_per_token
    return RooflineEstimate(
        traffic_bytes={axis: round(size) for axis, size in traffic.items()},
        train_seconds=(max(compute_seconds, overlapped_seconds) + blocking_seconds) * (grpo.epochs if grpo else 1),
        sample_seconds=sample_seconds,
        idle_fraction=1 - workload.rows_per_step / (row_count * placement.batch_axis_size),
    )
