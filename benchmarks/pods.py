"""Compile the papers' recipes for simulated devices, and compare XLA's memory analysis with `jaxmem plan`.

    python -m benchmarks.pods [RECIPE:HARDWARE ...] [--json]

It uses the CPU compiler, which emulates the kernels, upcasts bfloat16 and runs ragged matmuls as dense ones.
It therefore overestimates the memory of a pass, especially for MoE models.
"""

import argparse
import json
import math
import re

import jax

import jaxmem
from benchmarks import programs
from jaxmem.capacity.memory_model import estimate_phase_memory
from jaxmem.capacity.placement import Placement
from jaxmem.capacity.workloads import build_workloads
from jaxmem.config.hardware import HardwareSpec
from jaxmem.ops.attention_backends import KernelConfig

CASES = (*(f"genmem-qwen2.5-7b:{name}" for name in ("a100-8", "v5p-128", "v6e-64")), "memex-qwen3-30b-a3b:v5p-128")
MIN_LARGE_ARRAY_SIZE = 2**24


def compile_case(case, overrides=(), stages=()):
    name, hardware_name = case.split(":")
    recipe = jaxmem.load_recipe(name, overrides, hardware_name, allow_missing_teacher=True)
    hardware = HardwareSpec.from_name(hardware_name)
    placement = Placement.from_recipe(recipe, hardware)
    kernel_config = KernelConfig(target_platform=hardware.chip.platform, emulated=True)
    # The evolver uses the retriever's programs, and the planner's adapters need less memory.
    for workload in build_workloads(recipe):
        if workload.stage in (stages or ("align", "midtrain", "sft", "grpo", "retriever_rl")):
            yield {"case": case, "stage": workload.stage} | _compare_memory(
                workload, placement, hardware, kernel_config
            )


def _compare_memory(workload, placement, hardware, kernel_config):
    model = programs.make_abstract_model(workload, placement, kernel_config)
    planned = estimate_phase_memory(workload, placement, hardware)
    traced = programs.trace_training(model, workload, placement)
    if workload.grpo:
        traced |= programs.trace_sampling(model, workload, placement, hardware.usable_bytes)
    compiled = {name: program.lower().compile() for name, program in traced.items()}
    memory_stats = {name: program.memory_analysis() for name, program in compiled.items()}
    used_bytes = {
        name: stats.argument_size_in_bytes
        + stats.output_size_in_bytes
        - stats.alias_size_in_bytes
        + stats.temp_size_in_bytes
        for name, stats in memory_stats.items()
    }
    # Peak memory also includes the live arrays that are not arguments of the program.
    state_bytes = memory_stats["update"].output_size_in_bytes
    gradient_bytes = memory_stats["gradient"].output_size_in_bytes
    other_bytes = sum(planned["pass"][part] for part in ("reference", "other_roles", "encoders"))
    accumulator_bytes = gradient_bytes if placement.get_num_microbatches(workload) > 1 else 0
    peaks = {
        "pass": used_bytes["gradient"] + state_bytes - gradient_bytes + accumulator_bytes + other_bytes,
        "update": used_bytes["update"] + other_bytes,
    }
    if workload.grpo:
        cache_bytes = memory_stats["feed"].output_size_in_bytes
        sampler_bytes = max(used_bytes["prefill"] + cache_bytes, used_bytes["feed"], used_bytes["decode"])
        peaks["sampling"] = sampler_bytes + state_bytes + other_bytes
    return {
        "row_length": workload.seq_len,
        "state": state_bytes,
        "planned_state": planned["update"]["weights"] + planned["update"]["optimiser"],
        "peaks": peaks,
        "planned_peaks": {name: sum(parts.values()) for name, parts in planned.items()},
        "usable": hardware.usable_bytes,
        "temporaries": {name: stats.temp_size_in_bytes for name, stats in memory_stats.items()},
        "replicated": [
            shape for name, program in traced.items() for shape in _find_replicated_shapes(program, compiled[name])
        ],
    }


def _find_replicated_shapes(traced, compiled):
    """Return the shapes of large fully replicated outputs, and of layer stacks that are fully all-gathered."""
    outputs = zip(jax.tree.leaves(traced.out_info), jax.tree.leaves(compiled.output_shardings), strict=True)
    replicated_outputs = [
        x.shape for x, sharding in outputs if x.size >= MIN_LARGE_ARRAY_SIZE and sharding.is_fully_replicated
    ]
    large_inputs = {
        x.shape for x in jax.tree.leaves(traced.in_avals) if x.ndim > 2 and math.prod(x.shape) >= MIN_LARGE_ARRAY_SIZE
    }
    hlo_shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(r"\w\[([\d,]+)\]", compiled.as_text())}
    return replicated_outputs + sorted(large_inputs & hlo_shapes)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.pods", description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=CASES, metavar="RECIPE:HARDWARE")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--stage", action="append", default=[])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update(
        "jax_num_cpu_devices", max(HardwareSpec.from_name(case.split(":")[1]).num_chips for case in arguments.cases)
    )
    for case in arguments.cases:
        for row in compile_case(case, arguments.set, arguments.stage):
            pairs = {"state": (row["state"], row["planned_state"])}
            pairs |= {name: (size, row["planned_peaks"][name]) for name, size in row["peaks"].items()}
            summary = ", ".join(
                f"{name} {compiled / 2**30:.2f} ({planned / 2**30:.2f})" for name, (compiled, planned) in pairs.items()
            )
            line = f"{case} {row['stage']}: GiB compiled (planned): {summary}"
            line += f"; usable {row['usable'] / 2**30:.1f}"
            print(json.dumps(row) if arguments.json else f"{line}; replicated: {row['replicated']}", flush=True)


if __name__ == "__main__":
    main()
