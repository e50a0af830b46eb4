"""Lowering and compilation of the papers' recipes at full size, with abstract arrays."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import jaxmem
from benchmarks import pods, programs
from jaxmem.capacity.placement import Placement
from jaxmem.capacity.workloads import build_workloads
from jaxmem.config.hardware import HardwareSpec
from jaxmem.ops.attention_backends import KernelConfig

KERNELS = {"tpu": "splash_mha", "gpu": "__cudnn$fmha"}
RECIPES = {
    "genmem-qwen2.5-7b": ("midtrain", "retriever_rl", (1, 4, 1, 2)),
    "memex-qwen3-30b-a3b": ("sft", "grpo", (1, 2, 2, 2)),
}


@pytest.mark.parametrize("platform", KERNELS)
@pytest.mark.parametrize("name", RECIPES)
def test_programs_lower_with_platform_attention_kernel(name, platform):
    sft_stage, rl_stage, mesh_shape = RECIPES[name]
    recipe = jaxmem.load_recipe(name, hardware="v5p-128", allow_missing_teacher=True)
    hardware = HardwareSpec.from_name("v5p-128")
    placement = replace(Placement.from_recipe(recipe, hardware), mesh_shape=mesh_shape)
    stages = {workload.stage: workload for workload in build_workloads(recipe)}
    workload = stages[rl_stage]
    model = programs.make_abstract_model(workload, placement, KernelConfig(target_platform=platform))
    with programs.mock_cudnn_version():
        traced = {
            "sft": programs.trace_training(model, stages[sft_stage], placement)["gradient"],
            **programs.trace_training(model, workload, placement),
            **programs.trace_sampling(model, workload, placement, hardware.usable_bytes),
            **programs.trace_beam_search(model),
        }
        modules = {key: programs.lower_for_platform(program, platform).as_text() for key, program in traced.items()}
    fused = {key for key, module in modules.items() if KERNELS[platform] in module}
    assert fused == {"sft", "gradient", "prefill", "beam"}
    for key in ("sft", "gradient"):
        assert {"tpu": "splash_mha_dkv", "gpu": "SoftmaxBackward"}[platform] in modules[key]
        assert not re.search(
            r"[<x](8192|32000|32256|32768)x(\1|64512|65536)x", modules[key]
        )  # No [seq_len, seq_len] array.
    # The outputs are the gradients of q, k and v, and a workspace. The mask has no gradient.
    results = re.findall(r"SoftmaxBackward.* -> \((.*)\)", modules["gradient"])
    assert {signature.count("tensor<") for signature in results} == ({4} if platform == "gpu" else set())


def compile_stages(case, *options):
    command = [sys.executable, "-m", "benchmarks.pods", case, "--json", *options]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return list(map(json.loads, lines))


def assert_fits_as_planned(stage):
    assert stage["planned_state"] == pytest.approx(stage["state"], rel=0.05)
    assert max(stage["peaks"].values()) <= stage["usable"]
    assert not stage["replicated"]


def test_7b_alignment_compiles_for_eight_a100s():
    (stage,) = compile_stages("genmem-qwen2.5-7b:a100-8", "--stage", "align")
    assert stage["row_length"] == 4096
    assert_fits_as_planned(stage)


@pytest.mark.slow
@pytest.mark.parametrize("case", pods.CASES)
def test_all_stages_compile_for_target_hardware(case):
    stages = compile_stages(case)
    assert [stage["row_length"] for stage in stages] in ([4096, 8192, 8192], [32_000, 32_768])
    for stage in stages:
        assert_fits_as_planned(stage)
