"""The XLA flags that each accelerator needs for sharded training.

XLA reads its flags once, when the backend starts, and aborts on an unknown flag. Sources: docs/reference/xla-flags.md.
"""

import os
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_BY_PCI_DEVICE = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e"}

_ASYNC_GATHER_FLAGS = {"xla_enable_async_all_gather": "true"}
_OVERLAP_FLAGS = _ASYNC_GATHER_FLAGS | {
    "xla_tpu_overlap_compute_collective_tc": "true",
    # These two overlap the all-reduce of gradients between slices.
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_FUSED_GATHER_FLAGS = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
# Recent libtpu fails to start with fused collectives on any generation except v5e.
_NO_FUSION_FLAGS = {"xla_tpu_enable_async_collective_fusion": "false"}
TPU_FLAGS = {
    "v4": _ASYNC_GATHER_FLAGS | _NO_FUSION_FLAGS,
    "v5e": _OVERLAP_FLAGS | _FUSED_GATHER_FLAGS,
    "v5p": _OVERLAP_FLAGS | _NO_FUSION_FLAGS,
    # 96 of the core's 128 MiB for one kernel, such as splash attention.
    "v6e": _OVERLAP_FLAGS | _NO_FUSION_FLAGS | {"xla_tpu_scoped_vmem_limit_kib": "98304"},
}

GPU_FLAGS = {
    "xla_gpu_enable_latency_hiding_scheduler": "true",
    # Layers run in a loop, so a collective can overlap only with another iteration's work.
    "xla_gpu_enable_pipelined_all_gather": "true",
    "xla_gpu_enable_pipelined_reduce_scatter": "true",
    "xla_gpu_enable_pipelined_all_reduce": "true",
    "xla_gpu_all_gather_combine_threshold_bytes": str(128 << 20),
    "xla_gpu_reduce_scatter_combine_threshold_bytes": str(64 << 20),
    "xla_gpu_all_reduce_combine_threshold_bytes": str(128 << 20),
}
# XLA is renaming some of these. On a later jaxlib, a slower run is better than an abort.
MAX_TESTED_JAXLIB_VERSION = (0, 12)

GPU_MEMORY_FRACTION = "0.9"
_GPU_MEMORY_SETTINGS = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",  # The old name. JAX rejects both together.
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)


def apply_platform_flags(root: Path = Path("/")) -> None:
    """Add this machine's flags to the environment, keeping the user's. `root` holds /sys and /dev."""
    if os.environ.get("JAXMEM_FLAGS") == "off":
        return
    if _is_platform_allowed("tpu") and (generation := _detect_tpu_generation(root)):
        _add_flags("LIBTPU_INIT_ARGS", TPU_FLAGS[generation])
    elif _is_platform_allowed("cuda", "gpu") and _has_gpu(root):
        if tuple(map(int, version("jaxlib").split(".")[:2])) <= MAX_TESTED_JAXLIB_VERSION:
            _add_flags("XLA_FLAGS", GPU_FLAGS)
        if not any(name in os.environ for name in _GPU_MEMORY_SETTINGS):
            os.environ["XLA_CLIENT_MEM_FRACTION"] = GPU_MEMORY_FRACTION


def _is_platform_allowed(*platforms: str) -> bool:
    selected_platforms = os.environ.get("JAX_PLATFORMS")
    return not selected_platforms or any(platform in selected_platforms.split(",") for platform in platforms)


def _detect_tpu_generation(root: Path) -> str | None:
    """Read the PCI bus, as JAX does. Unlike a metadata server query, this is fast on every machine."""
    for vendor in root.glob("sys/bus/pci/devices/*/vendor"):
        if vendor.read_text().strip() == _GOOGLE_PCI_VENDOR:
            device = vendor.with_name("device").read_text().strip()
            if device in _TPU_BY_PCI_DEVICE:
                return _TPU_BY_PCI_DEVICE[device]
    return None


def _has_gpu(root: Path) -> bool:
    return (
        os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        and any((root / "dev" / name).exists() for name in ("nvidiactl", "nvidia0", "dxg"))
        and any(find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    )


def _add_flags(variable: str, flags: dict[str, str]) -> None:
    user_flags = os.environ.get(variable, "").strip()
    if variable == "XLA_FLAGS" and user_flags and not user_flags.startswith("-"):
        return  # The value is the path of a flag file.
    user_flag_names = set(re.findall(r"(?<!\S)--?(?:no)?(\w+)", user_flags))
    default_flags = [f"--{name}={value}" for name, value in flags.items() if name not in user_flag_names]
    # The user's flags come last, so they take precedence even if they use a flag's newer name.
    os.environ[variable] = " ".join([*default_flags, user_flags]).strip()
