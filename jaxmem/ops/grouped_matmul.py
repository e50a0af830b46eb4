"""The expert MLPs of one device, computed as grouped matmuls.

(Token, expert) assignments are sorted by expert and processed one tile of rows at a time, in a loop of data-dependent
length. Memory is that of one tile, and compute is proportional to the assignments however unbalanced the routing is.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.lax import RaggedDotDimensionNumbers
from jaxtyping import Array, Float, Int

from jaxmem.ops.batching import next_power_of_two
from jaxmem.ops.layers import compute_weight_gradient, einsum_f32, get_matmul_precision, index_layer

MAX_MEMORY_BOUND_ASSIGNMENTS = 512  # Up to this many assignments, a GPU is bound by reading the weights.
MAX_TILE_ROWS = {"cpu": 256, "gpu": 2048, "tpu": 16_384}


class ExpertWeights(struct.PyTreeNode):
    gate: Any
    up: Any
    down: Any


class Tiling(NamedTuple):
    experts_per_tile: int  # The size of an expert group, which one tile may span: 1, or all local experts.
    rows_per_tile: int

    @classmethod
    def select_for_platform(cls, platform: str, num_experts: int, num_assignments: int) -> Self:
        """Choose the tiling. Only TPUs have a ragged matmul; elsewhere XLA multiplies each row by every expert."""
        is_memory_bound = platform == "gpu" and num_assignments <= MAX_MEMORY_BOUND_ASSIGNMENTS
        experts_per_tile = num_experts if platform == "tpu" or is_memory_bound else 1
        expected_rows = -(-num_assignments * experts_per_tile // num_experts)
        return cls(experts_per_tile, min(max(next_power_of_two(expected_rows), 8), MAX_TILE_ROWS[platform]))


class _Tile(NamedTuple):
    expert_group_index: Int[Array, ""]
    group_sizes: Int[Array, " expert"]
    assignment_indices: Int[Array, " row"]  # Out of bounds for padding rows.


class _SortedAssignments(NamedTuple):
    order: Int[Array, " assignment"]
    starts: Int[Array, "group expert"]
    ends: Int[Array, "group expert"]
    cumulative_tile_counts: Int[Array, " group"]  # Inclusive.

    @classmethod
    def from_expert_indices(cls, expert_indices: Array, num_experts: int, tiling: Tiling) -> Self:
        is_local = (expert_indices >= 0) & (expert_indices < num_experts)
        expert_indices = jnp.where(is_local, expert_indices, num_experts).ravel()
        sizes = (expert_indices[:, None] == jnp.arange(num_experts)).sum(0)
        ends, sizes = (x.reshape(-1, tiling.experts_per_tile) for x in (sizes.cumsum(), sizes))
        return cls(jnp.argsort(expert_indices), ends - sizes, ends, (-(-sizes.sum(1) // tiling.rows_per_tile)).cumsum())

    def get_tile(self, tile_index: Array, num_rows: int) -> _Tile:
        is_complete = self.cumulative_tile_counts <= tile_index
        group_index = is_complete.sum()
        starts, ends = self.starts[group_index], self.ends[group_index]
        start = starts[0] + (tile_index - self.cumulative_tile_counts.max(where=is_complete, initial=0)) * num_rows
        positions = start + jnp.arange(num_rows)
        sizes = ends.clip(start, start + num_rows) - starts.clip(start, start + num_rows)
        assignment = jnp.where(positions < ends[-1], self.order.at[positions].get(mode="clip"), len(self.order))
        # Padding rows are zero. They join the last expert, because the kernel does not write rows outside all groups.
        return _Tile(group_index, sizes.at[-1].add(num_rows - sizes.sum()), assignment)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_grouped_mlp(
    tiling: Tiling,
    master_weights: ExpertWeights,
    compute_weights: ExpertWeights,
    tokens: Float[Array, "token hidden"],
    routing_weights: Float[Array, "token top_k"],
    expert_indices: Int[Array, "token top_k"],
) -> Float[Array, "token hidden"]:
    """Return each token's weighted sum over its experts on this device.

    `compute_weights` are `master_weights` cast to the compute dtype; the gradient goes to `master_weights` without
    rounding. The VJP is custom because autodiff cannot reverse a loop of data-dependent length.
    """
    assignments = _SortedAssignments.from_expert_indices(expert_indices, len(compute_weights.up), tiling)

    def accumulate_tile(tile_index: Array, sums: Array) -> Array:
        tile = assignments.get_tile(tile_index, tiling.rows_per_tile)
        token_indices, x, routing_weight, weights = _gather_tile_inputs(tile, compute_weights, tokens, routing_weights)
        activation = _apply_swiglu(_multiply_grouped(x, weights.gate, tile), _multiply_grouped(x, weights.up, tile))
        output = _multiply_grouped(activation * routing_weight, weights.down, tile)
        return sums.at[token_indices].add(output, mode="drop")

    return jax.lax.fori_loop(0, assignments.cumulative_tile_counts[-1], accumulate_tile, jnp.zeros(tokens.shape))


def _grouped_mlp_forward(tiling: Tiling, *inputs: Any) -> tuple[Array, tuple]:
    return apply_grouped_mlp(tiling, *inputs), inputs


def _grouped_mlp_backward(tiling: Tiling, inputs: tuple, grad: Array) -> tuple:
    master_weights, compute_weights, tokens, routing_weights, expert_indices = inputs
    assignments = _SortedAssignments.from_expert_indices(expert_indices, len(compute_weights.up), tiling)
    grad = grad.astype(tokens.dtype)

    def accumulate_tile(tile_index: Array, sums: tuple) -> tuple:
        tile = assignments.get_tile(tile_index, tiling.rows_per_tile)
        token_indices, x, routing_weight, weights = _gather_tile_inputs(tile, compute_weights, tokens, routing_weights)
        grad_output = grad.at[token_indices].get(mode="fill", fill_value=0)
        gate, up = _multiply_grouped(x, weights.gate, tile), _multiply_grouped(x, weights.up, tile)
        activation, swiglu_vjp = jax.vjp(_apply_swiglu, gate, up)
        grad_weighted = _multiply_grouped(grad_output, weights.down, tile, contract_axis=1)
        grad_gate, grad_up = (y.astype(x.dtype) for y in swiglu_vjp(grad_weighted * routing_weight))
        grad_x = _multiply_grouped(grad_gate, weights.gate, tile, contract_axis=1)
        grad_x += _multiply_grouped(grad_up, weights.up, tile, contract_axis=1)
        grad_weights = ExpertWeights(
            _compute_grouped_weight_gradient(grad_gate, x, tile),
            _compute_grouped_weight_gradient(grad_up, x, tile),
            _compute_grouped_weight_gradient(grad_output, activation * routing_weight, tile),
        )
        return (
            jax.tree.map(lambda total, update: total.at[tile.expert_group_index].add(update), sums[0], grad_weights),
            sums[1].at[token_indices].add(grad_x, mode="drop"),
            sums[2].at[tile.assignment_indices].set((grad_weighted * activation).sum(-1), mode="drop"),
        )

    zeros = jax.tree.map(lambda w: _split_expert_groups(jnp.zeros(w.shape), tiling.experts_per_tile), master_weights)
    initial_sums = zeros, jnp.zeros(tokens.shape), jnp.zeros(routing_weights.size)
    sums = jax.lax.fori_loop(0, assignments.cumulative_tile_counts[-1], accumulate_tile, initial_sums)
    primals = master_weights, tokens, routing_weights
    grads = jax.tree.map(lambda total, primal: total.reshape(primal.shape).astype(primal.dtype), sums, primals)
    grad_master_weights, grad_tokens, grad_routing_weights = grads
    return grad_master_weights, None, grad_tokens, grad_routing_weights, None


apply_grouped_mlp.defvjp(_grouped_mlp_forward, _grouped_mlp_backward)


def _gather_tile_inputs(tile: _Tile, compute_weights: ExpertWeights, tokens: Array, routing_weights: Array) -> tuple:
    token_indices = tile.assignment_indices // routing_weights.shape[1]
    routing_weight = routing_weights.ravel().at[tile.assignment_indices].get(mode="fill", fill_value=0)[:, None]
    all_groups = jax.tree.map(lambda weights: _split_expert_groups(weights, len(tile.group_sizes)), compute_weights)
    group_weights = jax.tree.map(lambda weights: index_layer(weights, tile.expert_group_index), all_groups)
    return token_indices, tokens.at[token_indices].get(mode="fill", fill_value=0), routing_weight, group_weights


def _split_expert_groups(weights: Array, group_size: int) -> Float[Array, "group expert out in"]:
    return weights.reshape(-1, group_size, *weights.shape[1:])


def _apply_swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def _multiply_grouped(x: Array, weights: Float[Array, "expert out in"], tile: _Tile, contract_axis: int = 2) -> Array:
    """Multiply each row of `x` by its expert's matrix, contracting `contract_axis` of `weights`."""
    x = x.astype(weights.dtype)
    if len(weights) == 1:
        return einsum_f32("ti,oi->to" if contract_axis == 2 else "to,oi->ti", x, weights[0])
    axes = RaggedDotDimensionNumbers((([1], [contract_axis]), ([], [])), [0], [0])
    return _compute_ragged_dot(x, weights, tile, axes)


def _compute_grouped_weight_gradient(grad: Array, x: Array, tile: _Tile) -> Float[Array, "expert out in"]:
    x = x.astype(grad.dtype)
    if len(tile.group_sizes) == 1:
        return compute_weight_gradient(grad, x)[None]
    return _compute_ragged_dot(grad, x, tile, RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], []))


def _compute_ragged_dot(a: Array, b: Array, tile: _Tile, axes: RaggedDotDimensionNumbers) -> Array:
    return jax.lax.ragged_dot_general(a, b, tile.group_sizes, axes, get_matmul_precision(a), jnp.float32)
