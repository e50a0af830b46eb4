"""One optimizer update for any loss function: accumulate the gradients of the microbatches, then apply them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array

from jaxmem.config import OptimizerConfig
from jaxmem.distributed.sharding import get_named_sharding
from jaxmem.models.decoder import Decoder, cast_params
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.models.param_specs import Params, get_shardings

HOST_MEMORY_KIND = "pinned_host"

Metrics = dict[str, Array]
# Returns the loss and metrics as weighted sums over a microbatch's targets. A static jit argument, so hashable.
LossFn = Callable[[Decoder, Any], tuple[Array, Metrics]]


class TrainState(struct.PyTreeNode):
    """The trainable parameters and the optimizer state. The field names are keys in stored checkpoints."""

    params: Params
    optimiser: optax.OptState


class OptimizerSpec(struct.PyTreeNode):
    """AdamW with linear warmup and cosine decay over `num_steps` updates."""

    config: OptimizerConfig = struct.field(pytree_node=False)
    num_steps: int

    def get_learning_rate(self, step: Any) -> Array:
        # Optax's schedules have a static length. Here it is traced, so runs of any length share one compiled update.
        warmup_steps, final_scale = jnp.round(self.config.warmup * self.num_steps), self.config.final_rate
        cosine = jnp.cos(jnp.pi * jnp.maximum(step - warmup_steps, 0) / jnp.maximum(self.num_steps - warmup_steps, 1))
        scale = jnp.minimum((step + 1) / (warmup_steps + 1), 1) * (final_scale + (1 - final_scale) * (1 + cosine) / 2)
        return self.config.learning_rate * scale

    @property
    def gradient_transformation(self) -> optax.GradientTransformation:
        config = self.config
        return optax.adamw(
            self.get_learning_rate, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=_get_decay_mask
        )


def _get_decay_mask(params: Params) -> Params:
    """Select only the stacked layer matrices. Decaying the embeddings would change the rows of unused tokens."""
    return jax.tree.map(lambda x: x.ndim >= 3, params)


def _get_param_shardings(model: Decoder, params: Params) -> Params:
    all_specs = get_param_specs(model.config, model.mesh)
    return get_shardings({name: all_specs[name.removeprefix("lower_")] for name in params}, model.mesh)


def get_state_shardings(frozen: Decoder, optimizer: OptimizerSpec, state: TrainState) -> TrainState:
    param_shardings = _get_param_shardings(frozen, state.params)
    optimizer_shardings = optax.tree_map_params(
        optimizer.gradient_transformation,
        lambda _, sharding: sharding,
        state.optimiser,
        param_shardings,
        transform_non_params=lambda _: get_named_sharding(frozen.mesh),
    )
    return TrainState(param_shardings, optimizer_shardings)


def partition_params(model: Decoder, top_layers: int, *, copy: bool = True) -> tuple[Params, Decoder]:
    """Return the trainable parameters in float32, and a model with only the frozen ones in its compute dtype.

    With LoRA, the adapters and the SID embeddings and head are trainable. Otherwise `top_layers=0` trains everything,
    and a positive value trains that many last layers, the final norm and the SID head.
    Updates overwrite the trainable parameters in place, so `copy=False` invalidates `model` once training starts.
    """
    params, config = dict(model.params), model.config
    trainable_names = set(params)
    if config.lora:
        trainable_names &= {"lora", "sid_embed", "sid_head"}
    elif top_layers:
        trainable_names &= {"layers", "norm", "sid_embed" if config.tie_sid_embeddings else "sid_head"}
        if top_layers < config.num_layers:
            params["lower_layers"] = jax.tree.map(lambda x: x[:-top_layers], params["layers"])
            params["layers"] = jax.tree.map(lambda x: x[-top_layers:], params["layers"])
    params = jax.device_put(params, _get_param_shardings(model, params))
    trainable = {name: params.pop(name) for name in trainable_names}
    trainable = jax.tree.map(lambda x: x.astype(jnp.float32, copy=copy), trainable)
    if "embed" in params:
        params["embed"] = params["embed"].astype(model.dtype)
    return trainable, replace(model, params=cast_params(params, model.dtype))


def combine_params(frozen: Decoder, params: Params) -> Decoder:
    """Return a runnable model from the outputs of `partition_params`, without copying."""
    return replace(frozen, params=frozen.params | params)


def merge_trained_params(model: Decoder, params: Params) -> Decoder:
    """Return the `model` that was passed to `partition_params`, with its trainable parameters replaced by `params`."""
    merged = model.params | params
    if (num_frozen_layers := model.config.num_layers - len(merged["layers"]["q"])) > 0:
        merged["layers"] = jax.tree.map(
            lambda old, new: jnp.concatenate([old[:num_frozen_layers], new]), model.params["layers"], params["layers"]
        )
    return replace(model, params=jax.device_put(merged, _get_param_shardings(model, merged)))


def init_train_state(frozen: Decoder, params: Params, optimizer: OptimizerSpec, *, offload: bool = False) -> TrainState:
    """Create the initial state. With `offload`, the optimizer state stays in host memory except during updates."""
    init_fn = optimizer.gradient_transformation.init
    shardings = get_state_shardings(frozen, optimizer, TrainState(params, jax.eval_shape(init_fn, params)))
    optimizer_state = jax.jit(init_fn, out_shardings=shardings.optimiser)(params)
    if offload:
        optimizer_state = _move_to_memory(optimizer_state, HOST_MEMORY_KIND)
    return TrainState(jax.device_put(params, shardings.params), optimizer_state)


def _move_to_memory(tree: Any, memory_kind: str) -> Any:
    return jax.device_put(tree, jax.tree.map(lambda x: x.sharding.with_memory_kind(memory_kind), tree))


@partial(jax.jit, static_argnames="loss_fn")
def compute_gradients(loss_fn: LossFn, frozen: Decoder, params: Params, batch: Any) -> tuple[Params, Metrics]:
    grad_fn = jax.value_and_grad(lambda params: loss_fn(combine_params(frozen, params), batch), has_aux=True)
    (loss, metrics), grads = grad_fn(params)
    return jax.lax.with_sharding_constraint(grads, _get_param_shardings(frozen, grads)), {"loss": loss, **metrics}


@partial(jax.jit, donate_argnums=0)
def _add_trees(total: Any, increment: Any) -> Any:
    return jax.tree.map(jnp.add, total, increment)


def accumulate_gradients(
    loss_fn: LossFn, frozen: Decoder, params: Params, batches: Iterable[Any]
) -> tuple[Params, Metrics]:
    """Sum gradients and metrics in a host loop, so that one compiled program serves any number of microbatches."""
    total = None
    for batch in batches:
        if total is None:
            total = compute_gradients(loss_fn, frozen, params, batch)
        else:  # Without blocking, every queued microbatch would allocate its own gradient buffers.
            total = jax.block_until_ready(_add_trees(total, compute_gradients(loss_fn, frozen, params, batch)))
    assert total is not None, "batches must not be empty"
    return total


def apply_gradients(
    optimizer: OptimizerSpec, frozen: Decoder, state: TrainState, grads: Params, loss: Array
) -> tuple[TrainState, Metrics]:
    """Return the updated state, or the unchanged state if the loss or the gradient is not finite."""
    if jax.tree.leaves(state.optimiser)[-1].sharding.memory_kind != HOST_MEMORY_KIND:
        return _apply_gradients_jit(optimizer, frozen, state, grads, loss)
    state = state.replace(optimiser=_move_to_memory(state.optimiser, "device"))
    state, metrics = _apply_gradients_jit(optimizer, frozen, state, grads, loss)
    # Block, so that the optimizer state has left the devices before the next forward pass needs the memory.
    return state.replace(optimiser=jax.block_until_ready(_move_to_memory(state.optimiser, HOST_MEMORY_KIND))), metrics


@partial(jax.jit, donate_argnames="state")
def _apply_gradients_jit(
    optimizer: OptimizerSpec, frozen: Decoder, state: TrainState, grads: Params, loss: Array
) -> tuple[TrainState, Metrics]:
    grad_norm = optax.tree.norm(grads)
    is_finite = jnp.isfinite(grad_norm) & jnp.isfinite(loss)

    def update_state() -> TrainState:
        # `optax.clip_by_global_norm` would read every gradient again to recompute the norm.
        clipped = optax.tree.scale(jnp.minimum(optimizer.config.max_gradient_norm / grad_norm, 1), grads)
        updates, optimizer_state = optimizer.gradient_transformation.update(clipped, state.optimiser, state.params)
        return TrainState(optax.apply_updates(state.params, updates), optimizer_state)

    # `cond` updates in place, whereas `where` would hold both the old and the new state.
    new_state = jax.lax.cond(is_finite, update_state, lambda: state)
    new_state = jax.lax.with_sharding_constraint(new_state, get_state_shardings(frozen, optimizer, new_state))
    return new_state, {"gradient_norm": grad_norm, "skipped": ~is_finite}
