import json

import jax.numpy as jnp
import pytest

import jaxmem
from jaxmem.capacity import doctor
from jaxmem.ops import cudnn_attention
from jaxmem.ops.attention_backends import KernelConfig


@pytest.mark.slow
def test_checks_use_recipe_model_and_mesh(command, moe_directory, monkeypatch):
    monkeypatch.setattr(doctor, "KERNEL_TEST_SEQ_LEN", 700)
    overrides = f"model.source={moe_directory} mesh.expert=2 mesh.tensor=2 quantise.group=8 "
    overrides += "rollout.max_context=64 rollout.max_tokens=8 train.row_length=64"
    status, stdout, _ = command(
        "doctor", "memex-qwen3-30b-a3b", "--json", *(f"--set={override}" for override in overrides.split())
    )
    checks = {check["name"]: check for check in map(json.loads, stdout.splitlines())}
    assert [name for name, check in checks.items() if check["passed"]] == [
        *("devices", "attention, splash (emulated)", "attention, cudnn (emulated)"),
        *("experts", "sampler", "training"),
    ], stdout
    assert (status, checks["devices"]["figures"]["expert"]) == (0, 2)
    assert checks["training"]["figures"]["tokens_per_second_per_chip"] > 0


def test_attention_check_fails_for_wrong_mask(toy_model, monkeypatch):
    monkeypatch.setattr(
        cudnn_attention, "make_attention_mask", lambda q, k: jnp.tri(q.position_ids.shape[1], dtype=bool)[None]
    )
    passed, metrics = doctor._check_attention(toy_model, KernelConfig(target_platform="gpu", emulated=True))
    assert not passed and metrics["forward_error"] > 0.1


def test_exception_fails_only_its_check(command, monkeypatch):
    for name in ("_check_attention", "_check_sampler", "_check_training"):
        monkeypatch.setattr(doctor, name, lambda *_: (True, {}))
    monkeypatch.setattr(doctor, "_check_moe", lambda *_: 1 / 0)
    status, stdout, _ = command("doctor")
    assert status == 1 and "FAILED experts: error ZeroDivisionError" in stdout and "ok     training" in stdout


def test_invalid_quantization_group_is_rejected_early(toy_directory):
    recipe = jaxmem.load_recipe("memex-qwen3-30b-a3b", [f"model.source={toy_directory}"], allow_missing_teacher=True)
    with pytest.raises(jaxmem.InputError, match=r"quantise\.group = 64 does not divide"):
        next(doctor.run_device_checks(recipe))
