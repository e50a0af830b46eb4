import json
from dataclasses import dataclass

import pytest

import jaxmem
from jaxmem.capacity.model_configs import get_decoder_config
from jaxmem.capacity.roofline import compute_mfu
from jaxmem.config.hardware import HardwareSpec
from jaxmem.distributed.sharding import create_device_mesh
from jaxmem.hf.configs import read_decoder_config
from tests import toy

GENMEM, MEMEX = "genmem-qwen2.5-7b", "memex-qwen3-30b-a3b"


def make_plan(recipe, hardware, *overrides):
    return jaxmem.plan(jaxmem.load_recipe(recipe, overrides, allow_missing_teacher=True), hardware)


@pytest.mark.parametrize("name", toy.QWEN_MODEL_NAMES)
def test_known_configs_match_published_configs(public_data, name):
    expected = read_decoder_config(public_data / "qwen" / name)
    assert vars(get_decoder_config(f"Qwen/{name}")) | {"rope": None} == vars(expected) | {"rope": None}


@pytest.mark.parametrize(
    ("recipe", "hardware"),
    [*((GENMEM, name) for name in ("a100-8", "v5p-128", "v6e-64", "v5e-256")), (MEMEX, "v5p-128")],
)
def test_paper_recipes_fit_with_hardware_overlays(command, recipe, hardware):
    status, stdout, _ = command("plan", recipe, "--hardware", hardware, "--json")
    plan = json.loads(stdout)
    assert (status, plan["fits"], plan["estimate"]) == (0, True, True)
    assert plan["bytes_per_chip"] == max(sum(stage["parts"].values()) for stage in plan["stages"].values())


def test_full_7b_training_does_not_fit_one_small_chip(command):
    status, stdout, stderr = command("plan", GENMEM, "--hardware", "v5e-1")
    assert status == 2 and "does not fit v5e-1" in stderr and "No placement fits" in stdout
    plan = make_plan(GENMEM, "v5e-1")
    assert not plan["fits"] and plan["suggested"] is None
    assert plan["stages"]["align"]["state_bytes"] == pytest.approx(12 * 7.6156e9, rel=1e-3)


def test_suggested_settings_fit_when_applied():
    before = make_plan(MEMEX, "h100-32", "mesh.data=32", "mesh.fsdp=1")
    suggested = before["suggested"]
    after = make_plan(MEMEX, "h100-32", *(f"{key}={json.dumps(value)}" for key, value in suggested["settings"].items()))
    assert (before["fits"], after["fits"], after["bytes_per_chip"]) == (False, True, suggested["bytes_per_chip"])


def test_indivisible_mesh_error_suggests_valid_mesh():
    with pytest.raises(jaxmem.InputError, match=r"does not divide .*; try --set mesh\.data=[36] "):
        make_plan(GENMEM, "a100-24")


def test_single_chip_roofline_is_six_flops_per_param_and_token():
    overrides = ("model.source=Qwen/Qwen3-8B", "train.remat=false", "train.row_length=2048", "align.rows=8")
    overrides += ("model.pool_after=0",)
    align = make_plan("retrieval", "h100-1", "train={top_layers=0, microbatch_rows=4}", *overrides)["stages"]["align"]
    weights, attention = 7.568e9, 36 * 4096 * 2048  # Excludes the embedding table, which needs no matmul.
    assert align["train_seconds"] == pytest.approx(6 * (weights + attention) * 8 * 2048 / 989e12, rel=1e-2)
    assert not any(align["traffic_bytes"].values())
    mfu_arguments = (
        get_decoder_config("Qwen3-8B"),
        2048,
        8 * 2048 / align["train_seconds"],
        HardwareSpec.from_name("h100").chip,
    )
    assert compute_mfu(*mfu_arguments, has_adapters=False) == pytest.approx(1)
    assert compute_mfu(*mfu_arguments, has_adapters=True) == pytest.approx(2 / 3)


def test_hardware_names_follow_cloud_conventions():
    sizes = {"v5p-128": 64, "V4-8": 4, "v5litepod-256": 256, "2xv6e-64": 128, "8 x A100 80GB": 8, "h100": 1}
    assert {name: HardwareSpec.from_name(name).num_chips for name in sizes} == sizes
    for name in ("v7-8", "v5p-3", "a100-12", "v6e-0", ""):
        with pytest.raises(jaxmem.InputError, match="--hardware"):
            HardwareSpec.from_name(name)


@dataclass(frozen=True)
class FakeGPU:
    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA A100"


@pytest.mark.parametrize("sizes", [(4, 2, 1, 4), (1, 4, 2, 4), (2, 8, 1, 2)])
def test_only_outer_mesh_axes_span_slices(sizes):
    devices = [FakeGPU(index, index % 4, index % 4) for index in range(32)]
    mesh = create_device_mesh(sizes, devices)
    assert mesh.shape == sizes and set(mesh.flat) == set(devices)
    assert all(len({gpu.slice_index for gpu in slice_devices}) == 1 for slice_devices in mesh.reshape(4, 8))
    with pytest.raises(jaxmem.InputError, match="cannot span 4 slices"):
        create_device_mesh((1, 2, 1, 16), devices)
