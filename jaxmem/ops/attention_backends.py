"""Selection of the attention backend: splash on TPU, cuDNN on GPU, and blockwise XLA otherwise."""

import math
import os
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxmem.distributed.sharding import get_axis_size, get_partition_spec
from jaxmem.errors import InputError
from jaxmem.ops.attention import AttentionLayout, compute_attention

MIN_FUSED_SEQ_LEN = 128  # A shorter sequence does not fill one kernel block.
FUSED_HEAD_DIMS = (64, 128)


def _is_fused_requested() -> bool:
    choice = os.environ.get("JAXMEM_ATTENTION") or "fused"
    if choice not in ("fused", "plain"):
        raise InputError(f"JAXMEM_ATTENTION must be fused or plain, not {choice!r}")
    return choice == "fused"


@dataclass(frozen=True)
class KernelConfig:
    """Kernel selection. The default is the fastest kernel for the mesh's devices."""

    use_fused: bool = field(default_factory=_is_fused_requested)
    target_platform: str = ""  # "tpu" or "gpu": trace that platform's program instead, for tests and planning.
    emulated: bool = False  # Use kernel implementations that run on any device, and also in float32.

    def get_platform(self, mesh: Mesh) -> str:
        return self.target_platform or mesh.devices.flat[0].platform

    def select_attention_backend(self, mesh: Mesh, dtype: str, seq_len: int, head_dim: int) -> str:
        """Return "splash", "cudnn" or "plain". The fused kernels do not preserve float32 precision."""
        is_supported = dtype == "bfloat16" and seq_len >= MIN_FUSED_SEQ_LEN and head_dim in FUSED_HEAD_DIMS
        platform = self.get_platform(mesh) if self.use_fused and (self.emulated or is_supported) else ""
        if platform == "tpu":
            from jaxmem.ops.splash_attention import MAX_SPLASH_SEQ_LEN  # Pallas is slow to import.

            return "splash" if seq_len <= MAX_SPLASH_SEQ_LEN else "plain"
        return "cudnn" if platform == "gpu" else "plain"


def compute_self_attention(
    q: Float[Array, "batch seq_len head dim"],
    k: Float[Array, "batch kv_head seq_len dim"],
    v: Float[Array, "batch kv_head seq_len dim"],
    layout: AttentionLayout,
    kernel_config: KernelConfig,
    mesh: Mesh,
) -> Float[Array, "batch seq_len head dim"]:
    """Compute self-attention. Each segment must be contiguous, in position order, and after its prefix."""
    match kernel_config.select_attention_backend(mesh, k.dtype.name, q.shape[1], q.shape[3]):
        case "splash":
            from jaxmem.ops.splash_attention import compute_splash_attention as kernel
        case "cudnn":
            from jaxmem.ops.cudnn_attention import compute_cudnn_attention as kernel
        case _:
            return compute_attention(q, k, v, layout, layout)
    # XLA cannot partition a custom kernel, so each device gets its rows, its query heads and their KV heads.
    num_repeats = math.lcm(k.shape[1], get_axis_size(mesh, "heads")) // k.shape[1]
    k, v = (jnp.repeat(x, num_repeats, axis=1) for x in (k, v))
    query_spec, kv_spec = get_partition_spec("batch", None, "heads"), get_partition_spec("batch", "heads")
    in_specs = query_spec, kv_spec, kv_spec, get_partition_spec("batch")
    attend = partial(kernel, emulated=kernel_config.emulated)
    sharded_attend = jax.shard_map(attend, mesh=mesh, in_specs=in_specs, out_specs=query_spec, check_vma=False)
    return sharded_attend(q, k, v, layout).astype(jnp.float32)
