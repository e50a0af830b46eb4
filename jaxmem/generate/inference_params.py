"""The sampler's parameters: cast or quantized, and all-gathered, once per rollout instead of once per token."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxmem.distributed.sharding import get_axis_size
from jaxmem.models.decoder import Decoder, cast_params
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.models.param_specs import PROJECTION_NAMES, Params, ParamSpec, ParamSpecTree
from jaxmem.ops.batching import get_device_memory_bytes

# Parameters are all-gathered if they fit in device memory divided by this. GenMem holds up to five samplers at once.
GATHERED_MEMORY_DIVISOR = 8


def prepare_sampling_model(model: Decoder) -> Decoder:
    """Return a model equivalent to `model`, up to quantization. Parameters that need no change are not copied."""
    params: Params = model.params | {"head": model.text_head}
    if model.quantizer:
        stack_names = sorted(params.keys() & {"layers", "lower_layers"})
        params |= {name: model.quantizer.quantize_params(params[name], model.dtype) for name in stack_names}
    params = cast_params(params, model.dtype)
    if should_gather_params(model, get_device_memory_bytes(model.mesh)):
        params = jax.tree.map(_reshard_if_needed, params, get_sampler_shardings(model, params, gathered=True))
    return replace(model, params=params, config=replace(model.config, tie_word_embeddings=False), remat=False)


def _reshard_if_needed(x: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    return x if x.sharding.is_equivalent_to(sharding, x.ndim) else _reshard_on_device(x, sharding)


@partial(jax.jit, static_argnums=1)
def _reshard_on_device(x: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    # On a single host, `jax.device_put` would copy through host memory.
    return jax.lax.with_sharding_constraint(x, sharding)


def should_gather_params(model: Decoder, memory_bytes: int) -> bool:
    return get_sampler_param_bytes(model, gathered=True) <= memory_bytes // GATHERED_MEMORY_DIVISOR


def get_sampler_param_bytes(model: Decoder, *, gathered: bool) -> int:
    """Return the bytes per device of the projection matrices and the output head."""
    specs, quantizer, itemsize = _get_sampler_specs(model, gathered), model.quantizer, jnp.dtype(model.dtype).itemsize
    projection_params = sum(specs["layers"][name].get_shard_size(model.mesh) for name in PROJECTION_NAMES)
    bytes_per_param = quantizer.bits / 8 + 4 / quantizer.group_size if quantizer else itemsize
    return int(projection_params * bytes_per_param) + specs["head"].get_shard_size(model.mesh) * itemsize


def get_sampler_shardings(model: Decoder, params: Params, *, gathered: bool) -> Params:
    specs = _get_sampler_specs(model, gathered)
    layer_specs = specs["layers"]
    if model.quantizer:
        for name in PROJECTION_NAMES:
            layer_specs[f"{name}_scale"] = _make_scale_spec(layer_specs[name], model.quantizer.group_size, model.mesh)

    def get_leaf_sharding(path: tuple, _: jax.Array) -> jax.NamedSharding:
        subtree = specs[path[0].key.removeprefix("lower_")]
        return (subtree[path[1].key] if path[1:] else subtree).get_sharding(model.mesh)

    return jax.tree.map_with_path(get_leaf_sharding, params)


def _make_scale_spec(matrix: ParamSpec, group_size: int, mesh: Mesh) -> ParamSpec:
    """Shard quantization scales like their matrix, except along an input axis whose shards would split a group."""
    (output_size, input_size), (output_axis, input_axis) = matrix.shape, matrix.axes
    num_groups = input_size // group_size
    if input_axis and num_groups % get_axis_size(mesh, input_axis):
        input_axis = None
    return replace(matrix, shape=(output_size, num_groups), axes=(output_axis, input_axis))


def _get_sampler_specs(model: Decoder, gathered: bool) -> ParamSpecTree:
    specs = get_param_specs(replace(model.config, tie_word_embeddings=False), model.mesh)
    # The embedding table is only indexed, so it stays sharded.
    return jax.tree.map(lambda spec: spec.remove_fsdp_axes() if gathered else spec, specs) | {"embed": specs["embed"]}
