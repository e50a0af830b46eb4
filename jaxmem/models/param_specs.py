"""Parameter specs: one description per parameter drives loading, export and sharding."""

import math
from dataclasses import dataclass, replace
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxmem.config.sections import ProjectionName
from jaxmem.distributed.sharding import LOGICAL_AXIS_RULES, LogicalAxes, get_axis_size, get_named_sharding, round_up
from jaxmem.errors import InputError

Params = dict[str, Any]
ParamSpecTree = dict[str, Any]  # The structure of Params, with a ParamSpec at each leaf.

# Vocabularies are padded to a multiple of this in memory, so that any tensor axis divides them.
VOCAB_PADDING_MULTIPLE = 128
PROJECTION_NAMES: tuple[str, ...] = get_args(ProjectionName)


@dataclass(frozen=True)
class ParamSpec:
    hf_name: str  # The Hugging Face tensor name. The first "{}" is the layer index, the second the expert index.
    shape: tuple[int, ...]  # The shape of one Hugging Face tensor.
    axes: LogicalAxes
    num_layers: int = 0  # If nonzero, layers are stacked along the first axis in memory.
    num_experts: int = 0  # If nonzero, experts are stacked along the second axis.

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(size for size in (self.num_layers, self.num_experts) if size)

    @property
    def hf_tensor_names(self) -> dict[tuple[int, ...], str]:
        """The Hugging Face tensor names, by (layer, expert) index."""
        return {index: self.hf_name.format(*index) for index in np.ndindex(self.stack_shape)}

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape in memory, with stacking and vocabulary padding."""
        rows = round_up(self.shape[0], VOCAB_PADDING_MULTIPLE) if self.axes[0] == "vocab" else self.shape[0]
        return (*self.stack_shape, rows, *self.shape[1:])

    def get_sharding(self, mesh: Mesh) -> NamedSharding:
        axes = (None, "experts")[: len(self.stack_shape)] + self.axes
        for axis, size in zip(axes, self.array_shape, strict=True):
            if axis:
                validate_divisible(mesh, axis, size)
        return get_named_sharding(mesh, *axes)

    def get_shard_size(self, mesh: Mesh) -> int:
        return math.prod(self.get_sharding(mesh).shard_shape(self.array_shape))

    def remove_fsdp_axes(self) -> "ParamSpec":
        """Return a spec that is sharded only along the `tensor` and, for experts, `expert` mesh axes."""
        return replace(self, axes=tuple(None if axis in ("embed", "expert_embed") else axis for axis in self.axes))


def make_linear_specs(key: str, name: str, shape: tuple[int, int], axes: LogicalAxes, bias: bool) -> ParamSpecTree:
    specs = {key: ParamSpec(f"{name}.weight", shape, axes)}
    if bias:
        specs[f"{key}_bias"] = ParamSpec(f"{name}.bias", shape[:1], axes[:1])
    return specs


def stack_layer_specs(layer: ParamSpecTree, prefix: str, num_layers: int) -> ParamSpecTree:
    return {key: replace(spec, hf_name=prefix + spec.hf_name, num_layers=num_layers) for key, spec in layer.items()}


def validate_divisible(mesh: Mesh, axis: str, size: int) -> None:
    if size % get_axis_size(mesh, axis):
        key = " x ".join(f"mesh.{name}" for name in LOGICAL_AXIS_RULES[axis] if mesh.shape[name] > 1)
        raise InputError(f"{key} = {get_axis_size(mesh, axis)} does not divide the model's {axis} axis of {size}")


def get_shardings(specs: ParamSpecTree, mesh: Mesh) -> Params:
    return jax.tree.map(lambda spec: spec.get_sharding(mesh), specs)


def init_random_params(specs: ParamSpecTree, mesh: Mesh, dtype: str = "float32") -> Params:
    """Initialize random parameters directly in their shards."""

    def sample_param(spec: ParamSpec, key: jax.Array) -> jax.Array:
        shape, is_norm = spec.array_shape, spec.hf_name.endswith("norm.weight")
        return (jnp.ones(shape) if is_norm else 0.02 * jax.random.normal(key, shape)).astype(dtype)

    def sample_params(key: jax.Array) -> Params:
        leaves, treedef = jax.tree.flatten(specs)
        return jax.tree.unflatten(treedef, map(sample_param, leaves, jax.random.split(key, len(leaves))))

    return jax.jit(sample_params, out_shardings=get_shardings(specs, mesh))(jax.random.key(0))


def make_abstract_params(specs: ParamSpecTree, mesh: Mesh) -> Params:
    """Return float32 shapes with shardings, for lowering and for restoring checkpoints directly into shards."""
    return jax.tree.map(
        lambda spec: jax.ShapeDtypeStruct(spec.array_shape, jnp.float32, sharding=spec.get_sharding(mesh)), specs
    )
