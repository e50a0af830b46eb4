"""A dropless mixture-of-experts (MoE) block.

Along the expert mesh axis, devices all-gather the tokens, run their local experts, and reduce-scatter the outputs.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxmem.distributed.sharding import get_axis_size, get_partition_spec
from jaxmem.models.param_specs import Params, ParamSpec, ParamSpecTree
from jaxmem.ops.grouped_matmul import ExpertWeights, Tiling, apply_grouped_mlp
from jaxmem.ops.layers import apply_linear


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    num_experts_per_token: int
    normalize_routing_weights: bool = True  # If True, each token's routing weights sum to 1.

    def get_param_specs(self, hidden_size: int, mlp_size: int) -> ParamSpecTree:
        def make_expert_spec(name: str, shape: tuple[int, int], *axes: str) -> ParamSpec:
            return ParamSpec(f"mlp.experts.{{}}.{name}_proj.weight", shape, axes, num_experts=self.num_experts)

        return {
            "router": ParamSpec("mlp.gate.weight", (self.num_experts, hidden_size), (None, "embed")),
            "gate": make_expert_spec("gate", (mlp_size, hidden_size), "mlp", "expert_embed"),
            "up": make_expert_spec("up", (mlp_size, hidden_size), "mlp", "expert_embed"),
            "down": make_expert_spec("down", (hidden_size, mlp_size), "expert_embed", "mlp"),
        }


def route_tokens(
    x: Float[Array, "token hidden"], router: Float[Array, "expert hidden"], config: MoEConfig
) -> tuple[Float[Array, "token top_k"], Int[Array, "token top_k"]]:
    """Return each token's routing weights and expert indices. Float32 keeps near ties from flipping."""
    router_probs = jax.nn.softmax(apply_linear(x, router, "float32"))
    routing_weights, expert_indices = jax.lax.top_k(router_probs, config.num_experts_per_token)
    if config.normalize_routing_weights:
        routing_weights /= routing_weights.sum(-1, keepdims=True)
    return routing_weights, expert_indices


def moe_block(
    x: Float[Array, "batch seq_len hidden"],
    token_mask: Bool[Array, "batch seq_len"],
    weights: Params,
    config: MoEConfig,
    mesh: Mesh,
    dtype: str,
    platform: str,
) -> Float[Array, "batch seq_len hidden"]:
    """Apply the MoE block. Tokens where `token_mask` is False are routed to no expert."""
    num_local_experts = config.num_experts // get_axis_size(mesh, "experts")

    def run_local_experts(
        x: Array, token_mask: Array, router: Array, master_weights: ExpertWeights, compute_weights: ExpertWeights
    ) -> Array:
        tokens = x.reshape(-1, x.shape[-1])
        routing_weights, expert_indices = route_tokens(tokens, router, config)
        # On average, a device receives as many assignments as it sends.
        tiling = Tiling.select_for_platform(platform, num_local_experts, expert_indices.size)
        local_inputs = tokens.astype(dtype), routing_weights, jnp.where(token_mask.reshape(-1, 1), expert_indices, -1)
        tokens, routing_weights, expert_indices = jax.lax.all_gather(local_inputs, "expert", tiled=True)
        expert_indices -= num_local_experts * jax.lax.axis_index("expert")
        outputs = apply_grouped_mlp(tiling, master_weights, compute_weights, tokens, routing_weights, expert_indices)
        return jax.lax.psum(jax.lax.psum_scatter(outputs, "expert", tiled=True), "tensor").reshape(x.shape)

    master_weights = ExpertWeights(weights["gate"], weights["up"], weights["down"])
    compute_weights = jax.tree.map(lambda weight: jax.lax.stop_gradient(weight.astype(dtype)), master_weights)
    batch_spec, up_spec = get_partition_spec("batch"), get_partition_spec("experts", "mlp")
    weight_specs = ExpertWeights(gate=up_spec, up=up_spec, down=get_partition_spec("experts", None, "mlp"))
    in_specs = batch_spec, batch_spec, get_partition_spec(), weight_specs, weight_specs
    run_sharded = jax.shard_map(run_local_experts, mesh=mesh, in_specs=in_specs, out_specs=batch_spec, check_vma=False)
    return run_sharded(x, token_mask, weights["router"], master_weights, compute_weights)
