import os
import subprocess
import sys
from pathlib import Path

import pytest
from jax._src import hardware_utils

from jaxmem.distributed import xla_flags

FUSION = "--xla_tpu_enable_async_collective_fusion"
SCHEDULER = "xla_gpu_enable_latency_hiding_scheduler"
TPUS = {tpu.name: device for device, tpu in hardware_utils._TPU_PCI_DEVICE_IDS.items()}


@pytest.fixture
def apply_flags(tmp_path, monkeypatch):
    """Return a function that applies the flags on a simulated machine and returns the resulting environment."""

    def apply_flags(tpu=None, gpu=None, plugin="jax_cuda13_plugin", vendor="0x1ae0", jaxlib=None, **env):
        # Google's network card comes first on the bus.
        for slot, device in enumerate(["0x0042", *([TPUS[tpu]] if tpu else [])]):
            (directory := tmp_path / f"sys/bus/pci/devices/{slot}").mkdir(parents=True, exist_ok=True)
            (directory / "vendor").write_text(f"{vendor}\n")
            (directory / "device").write_text(f"{device}\n")
        if gpu:
            (tmp_path / "dev" / gpu).mkdir(parents=True, exist_ok=True)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", env)
            patch.setattr(xla_flags, "find_spec", lambda name: name == plugin)
            patch.setattr(xla_flags, "version", lambda _: jaxlib or "0.12.2")
            xla_flags.apply_platform_flags(tmp_path)
        return env

    return apply_flags


@pytest.mark.parametrize("tpu", ["v4", "v5e", "v5p", "v6e"])
def test_each_tpu_gets_its_flags_and_only_v5e_fuses_collectives(apply_flags, tpu):
    env = apply_flags(tpu)
    flags = env.pop("LIBTPU_INIT_ARGS").split()
    assert flags == [f"--{name}={value}" for name, value in xla_flags.TPU_FLAGS[tpu].items()] and not env
    assert f"{FUSION}={'true' if tpu == 'v5e' else 'false'}" in flags


@pytest.mark.parametrize("gpu", ["nvidia0", "nvidiactl", "dxg"])
def test_gpu_flags_and_memory_fraction_are_idempotent(apply_flags, gpu):
    env = apply_flags(gpu=gpu, JAX_PLATFORMS="cuda,cpu")
    assert f"--{SCHEDULER}=true" in env["XLA_FLAGS"].split() and env["XLA_CLIENT_MEM_FRACTION"] == "0.9"
    assert apply_flags(gpu=gpu, **env) == env


@pytest.mark.parametrize(
    ("devices", "env"),
    [
        ({}, {}),
        ({"tpu": "v3"}, {}),
        ({"tpu": "v5p", "vendor": "0x8086"}, {}),
        ({"tpu": "v5p"}, {"JAX_PLATFORMS": "cpu"}),
        ({"tpu": "v5p", "gpu": "nvidia0"}, {"JAXMEM_FLAGS": "off"}),
        ({"gpu": "nvidia0", "plugin": None}, {}),
        ({"gpu": "nvidia0"}, {"JAX_PLATFORMS": "cpu"}),
        ({"gpu": "nvidia0"}, {"CUDA_VISIBLE_DEVICES": ""}),
        ({"gpu": "nvidia0"}, {"XLA_FLAGS": "flags.txt", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}),
        ({"gpu": "nvidia0", "jaxlib": "1.0.0.dev1"}, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    ],
    ids=str,
)
def test_environment_is_unchanged_when_flags_do_not_apply(apply_flags, devices, env):
    assert apply_flags(**devices, **env) == env


@pytest.mark.parametrize("user_flags", [f"{FUSION}=true --other='a b'", f"--no{FUSION[2:]}"])
def test_user_flags_take_precedence(apply_flags, user_flags):
    merged = apply_flags("v6e", LIBTPU_INIT_ARGS=user_flags)["LIBTPU_INIT_ARGS"]
    assert merged.endswith(f" {user_flags}") and merged.count(FUSION[2:]) == 1


def test_installed_jaxlib_accepts_gpu_flags(apply_flags):
    """XLA parses the flags on CPU too. The second process checks that it rejects an unknown flag."""
    gpu_flags = apply_flags(gpu="nvidia0", jaxlib=xla_flags.version("jaxlib")).get("XLA_FLAGS")
    assert gpu_flags, "check GPU_FLAGS on this jaxlib, then raise MAX_TESTED_JAXLIB_VERSION"
    valid_process, invalid_process = [
        subprocess.Popen(
            [sys.executable, "-c", "import jax; jax.jit(abs)(1.0)"],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags},
            stderr=subprocess.PIPE,
            text=True,
        )
        for flags in (gpu_flags, f"{gpu_flags} --xla_gpu_unheard_of=true")
    ]
    (valid_stderr, invalid_stderr) = (process.communicate()[1] for process in (valid_process, invalid_process))
    assert valid_process.returncode == 0, valid_stderr
    assert invalid_process.returncode != 0 and "xla_gpu_unheard_of" in invalid_stderr


def test_docs_list_every_flag():
    page = (Path(__file__).parents[2] / "docs/reference/xla-flags.md").read_text()
    for flags in (*xla_flags.TPU_FLAGS.values(), xla_flags.GPU_FLAGS):
        assert all(f"`{name}`" in page for name in flags)
