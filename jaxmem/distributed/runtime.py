"""Machine-dependent settings: the compute dtype and the compilation cache."""

import os
from pathlib import Path

import jax
from numpy._core._multiarray_umath import __cpu_features__

from jaxmem.distributed import hosts
from jaxmem.distributed.xla_flags import apply_platform_flags
from jaxmem.errors import InputError


def resolve_compute_dtype(dtype: str) -> str:
    """Resolve "auto": bfloat16 where the device has instructions for it."""
    if dtype == "auto":
        has_bfloat16 = jax.default_backend() != "cpu" or __cpu_features__.get("AVX512BF16", False)
        return "bfloat16" if has_bfloat16 else "float32"
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"dtype must be 'float32', 'bfloat16' or 'auto', not {dtype!r}")
    return dtype


def configure_process() -> None:
    """Set the platform's XLA flags and turn on the compilation cache, keeping the user's own settings."""
    apply_platform_flags()
    enable_compilation_cache()


def enable_compilation_cache() -> None:
    """Set a compilation cache directory, unless the user has set one."""
    # With several hosts, only host 0 would write the cache, and would then skip compilations that all must join.
    is_single_host = hosts.get_requested_hosts() == "1"
    if is_single_host and jax.config.jax_compilation_cache_dir is None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "jaxmem" / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
