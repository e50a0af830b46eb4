"""Matmuls, norms and the layer scan. Arithmetic is float32; a projection's inputs and outputs use `dtype`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxmem.config.sections import RematPolicy

# `checkpoint_name` tags for activations that remat policies save or offload.
REMAT_PROJECTION_OUTPUT, REMAT_ATTENTION_OUTPUT, REMAT_LAYER_INPUT = "projected", "attended", "layer_input"


def get_matmul_precision(x: Array) -> jax.lax.Precision:
    """Return the precision at which float32 inputs are multiplied in full float32 on every platform."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def einsum_f32(equation: str, a: Array, b: Array) -> Array:
    """Compute an einsum that accumulates in float32."""
    return jnp.einsum(equation, a, b, precision=get_matmul_precision(a), preferred_element_type=jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def apply_linear(
    x: Float[Array, "*batch in"], weight: Float[Array, "out in"], dtype: str
) -> Float[Array, "*batch out"]:
    """Compute `x @ weight.T` in `dtype`. Without the custom VJP, both backward matmuls would run in float32."""
    return _linear_forward(x, weight, dtype)[0]


def _linear_forward(x: Array, weight: Array, dtype: str) -> tuple[Array, tuple[Array, Array]]:
    x = x.astype(dtype)
    return einsum_f32("...i,oi->...o", x, weight.astype(dtype)), (x, weight)


def _linear_backward(dtype: str, residuals: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, weight = residuals
    grad = grad.astype(dtype)
    grad_x = einsum_f32("...o,oi->...i", grad, weight.astype(dtype))
    return grad_x, compute_weight_gradient(grad, x).astype(weight.dtype)


apply_linear.defvjp(_linear_forward, _linear_backward)


def compute_weight_gradient(grad: Float[Array, "*batch out"], x: Float[Array, "*batch in"]) -> Float[Array, "out in"]:
    def multiply_directly(grad: Array, x: Array) -> Array:
        return einsum_f32("to,ti->oi", grad, x)

    def transpose_then_multiply(grad: Array, x: Array) -> Array:
        # The CPU's bfloat16 kernel is twice as fast, but is used only if the left operand contracts its last axis. XLA
        # would fold a 2-D transpose back into the matmul, so transpose through a 3-D shape.
        halves = grad.reshape(2 - len(grad) % 2, -1, grad.shape[1])
        return einsum_f32("ot,ti->oi", jnp.moveaxis(halves, 2, 0).reshape(grad.shape[::-1]), x)

    grad, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
    cpu_implementation = multiply_directly if grad.dtype == jnp.float32 else transpose_then_multiply
    return jax.lax.platform_dependent(grad, x, cpu=cpu_implementation, default=multiply_directly)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _cast_saved_activation(x: Array, dtype: str) -> Array:
    """Round `x` to `dtype` and save it for the backward pass as integer bits, which XLA on CPU does not upcast."""
    cast_x = x.astype(dtype)
    bits = jax.lax.bitcast_convert_type(cast_x, f"uint{8 * cast_x.itemsize}")
    return jax.lax.bitcast_convert_type(checkpoint_name(bits, REMAT_PROJECTION_OUTPUT), dtype).astype(jnp.float32)


_cast_saved_activation.defvjp(lambda *args: (_cast_saved_activation.fun(*args), None), lambda dtype, _, grad: (grad,))


def apply_projection(x: Array, weights: dict[str, Array], name: str, dtype: str) -> Array:
    """Apply the linear layer `name`, including its LoRA adapter and bias if `weights` has them."""
    y = apply_linear(x, weights[name], dtype)
    if f"{name}_a" in weights:
        low_rank = checkpoint_name(apply_linear(x, weights[f"{name}_a"], dtype), REMAT_PROJECTION_OUTPUT)
        y += apply_linear(low_rank, weights[f"{name}_b"], dtype)
    y = _cast_saved_activation(y, dtype)
    bias = weights.get(f"{name}_bias")
    return y if bias is None else y + bias


def rms_norm(x: Float[Array, "*batch hidden"], scale: Float[Array, " hidden"], epsilon: float) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale


def layer_norm(x: Array, weights: dict[str, Array], name: str, epsilon: float) -> Array:
    return rms_norm(x - x.mean(-1, keepdims=True), weights[name], epsilon) + weights[f"{name}_bias"]


def scan_layers[Carry](
    apply_layer: Callable[[Carry, dict[str, Array]], Carry],
    carry: Carry,
    stacked_params: dict[str, Array],
    remat: RematPolicy = False,
    num_layers: int | None = None,
) -> Carry:
    """Apply each layer in turn. With `num_layers`, apply only the first layers, without gradient support."""
    scanned_params = {name: x for name, x in stacked_params.items() if x.dtype != jnp.bfloat16 and num_layers is None}
    indexed_params = {name: x for name, x in stacked_params.items() if name not in scanned_params}

    def run_layer(carry: Carry, layer: tuple[Array, dict[str, Array]]) -> tuple[Carry, None]:
        layer_index, barrier_params = prevent_hoisting(layer[0], indexed_params)
        weights = layer[1] | {name: index_layer(x, layer_index) for name, x in barrier_params.items()}
        return apply_layer(carry, weights), None

    indices = jnp.arange(len(next(iter(stacked_params.values()))) if num_layers is None else num_layers)
    run_layer = jax.checkpoint(run_layer, prevent_cse=False, policy=_get_remat_policy(remat))
    return jax.lax.scan(run_layer, carry, (indices, scanned_params))[0]


def prevent_hoisting[Weights](index: Array, weights: Weights) -> tuple[Array, Weights]:
    """Make `weights` appear to depend on the loop `index`.

    Otherwise XLA on CPU would upcast or transpose the whole stack before the loop, on every call.
    """
    return jax.lax.optimization_barrier((index, weights))


def is_fused_attention(primitive: Any, *inputs: Any, **options: Any) -> bool:
    """Match cuDNN's forward primitive in a remat policy, because its outputs cannot be tagged by name."""
    return primitive.name.startswith("dot_product_attention_fwd")


def _get_remat_policy(remat: RematPolicy) -> Callable | None:
    """Return the policy that selects the activations saved in addition to each layer's input."""
    policies = jax.checkpoint_policies
    if remat == "offload":
        return policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=[REMAT_LAYER_INPUT],
            offload_src="device",
            offload_dst="pinned_host",
        )
    if remat is True:
        return None
    names = [REMAT_ATTENTION_OUTPUT] if remat == "attention" else [REMAT_ATTENTION_OUTPUT, REMAT_PROJECTION_OUTPUT]
    return policies.save_from_both_policies(policies.save_only_these_names(*names), is_fused_attention)


def index_layer(stacked_params: Array, index: Array) -> Array:
    """Return `stacked_params[index]`, sliced as integer bits, which XLA on CPU does not upcast."""
    bits = jax.lax.bitcast_convert_type(stacked_params, f"uint{8 * stacked_params.itemsize}")
    return jax.lax.bitcast_convert_type(jax.lax.dynamic_index_in_dim(bits, index, keepdims=False), stacked_params.dtype)
