"""`jaxmem plan`: whether a recipe fits given hardware, and its fastest placement, computed from shapes alone."""

import math
from collections.abc import Sequence
from contextlib import suppress

from jaxmem.capacity.memory_model import estimate_phase_memory
from jaxmem.capacity.placement import Placement
from jaxmem.capacity.plan_table import PlacementEstimate, Plan, StageEstimate, format_overrides
from jaxmem.capacity.roofline import estimate_roofline
from jaxmem.capacity.workloads import Workload, build_workloads
from jaxmem.config import Recipe
from jaxmem.config.hardware import HardwareSpec
from jaxmem.errors import InputError
from jaxmem.models.decoder_config import get_param_specs

MAX_MEMORY_UTILIZATION = 0.9  # Placements within this fraction of the usable memory are preferred.
MIN_SPEEDUP = 1.02  # Per stage, for a placement to be preferred over a simpler one.


def plan(recipe: Recipe, hardware: str) -> Plan:
    """Estimate a recipe's worst-case memory, traffic and step time, without data, weights or accelerators.

    Args:
        recipe: The recipe whose training stages to estimate.
        hardware: A chip type and size, such as "v5p-128", "2xv6e-64" or "a100-8".

    Returns:
        A JSON-serializable dict. `fits`, `bytes_per_chip`, `settings` and `stages` describe the recipe's own
        placement. `suggested` has the same four keys for the fastest placement that fits, or is None if none fits.

    Raises:
        InputError: If `hardware` is unknown, no stage trains a model of known shape, or the recipe's mesh or
            quantization group size does not divide the model.
    """
    hardware_spec, workloads = HardwareSpec.from_name(hardware), build_workloads(recipe)
    best = _find_best_placement(workloads, hardware_spec)
    try:
        placement = Placement.from_recipe(recipe, hardware_spec)
        estimate = _estimate_placement(workloads, placement, hardware_spec)
    except InputError as error:
        raise InputError(f"{error}; try {format_overrides(best.recipe_overrides)}" if best else str(error)) from error
    for workload in workloads:
        if workload.quantizer:
            workload.quantizer.validate_group_size(get_param_specs(workload.config, placement.abstract_mesh)["layers"])
    return {
        "estimate": True,
        "hardware": hardware_spec.name,
        "chips": hardware_spec.num_chips,
        "model": recipe.model.source,
        "usable_bytes_per_chip": hardware_spec.usable_bytes,
        **estimate,
        "suggested": _estimate_placement(workloads, best, hardware_spec) if best else None,
    }


def _estimate_placement(
    workloads: Sequence[Workload], placement: Placement, hardware: HardwareSpec
) -> PlacementEstimate:
    stages = {workload.stage: _estimate_stage(workload, placement, hardware) for workload in workloads}
    peak_bytes = max(stage["bytes_per_chip"] for stage in stages.values())
    fits = peak_bytes <= hardware.usable_bytes
    return {"fits": fits, "bytes_per_chip": peak_bytes, "settings": placement.recipe_overrides, "stages": stages}


def _estimate_stage(workload: Workload, placement: Placement, hardware: HardwareSpec) -> StageEstimate:
    phases = estimate_phase_memory(workload, placement, hardware)
    roofline = estimate_roofline(workload, placement, hardware)
    peak_phase = max(phases, key=lambda name: sum(phases[name].values()))
    return {
        "row_length": workload.seq_len,
        "rows": workload.rows_per_step,
        "passes": placement.get_num_microbatches(workload),
        "idle_share": roofline.idle_fraction,
        "bytes_per_chip": sum(phases[peak_phase].values()),
        "peak_phase": peak_phase,
        "parts": phases[peak_phase],
        "state_bytes": phases["update"]["weights"] + phases["update"]["optimiser"],
        "traffic_bytes": roofline.traffic_bytes,
        "train_seconds": roofline.train_seconds,
        "sample_seconds": roofline.sample_seconds,
    }


def _find_best_placement(workloads: Sequence[Workload], hardware: HardwareSpec) -> Placement | None:
    group_size = max((workload.grpo.group for workload in workloads if workload.grpo), default=0)
    sequence_limits = list(dict.fromkeys([0, 4 * group_size, 2 * group_size, group_size]))
    has_experts = any(workload.config.moe for workload in workloads)
    best, best_cost = None, (True, math.inf)
    for placement in Placement.iter_candidates(hardware, has_experts, sequence_limits):
        with suppress(InputError):  # The mesh does not divide the model.
            estimate = _estimate_placement(workloads, placement, hardware)
            # A product, so that relative speedups count equally in every stage.
            time = math.prod(stage["train_seconds"] + stage["sample_seconds"] for stage in estimate["stages"].values())
            is_near_limit = estimate["bytes_per_chip"] > MAX_MEMORY_UTILIZATION * hardware.usable_bytes
            if estimate["fits"] and (is_near_limit, time * MIN_SPEEDUP ** len(workloads)) < best_cost:
                best, best_cost = placement, (is_near_limit, time)
    return best
