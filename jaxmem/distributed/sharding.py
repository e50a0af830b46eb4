"""The device mesh, and the rules that map logical axes to mesh axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxmem.errors import InputError

LogicalAxes = tuple[str | None, ...]

# Outermost first. For parameters other than the experts', the expert axis extends the fsdp axis.
MESH_AXES = ("data", "fsdp", "expert", "tensor")

LOGICAL_AXIS_RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    "points": MESH_AXES,  # For computations without parameters, such as k-means.
    "embed": ("fsdp", "expert"),
    "experts": ("expert",),
    "expert_embed": ("fsdp",),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def make_mesh(
    data: int = 1, fsdp: int = -1, tensor: int = 1, devices: Sequence[jax.Device] | None = None, *, expert: int = 1
) -> Mesh:
    """Create a device mesh. One axis size may be -1, which uses the remaining devices.

    Args:
        data: The size of the data-parallel axis, along which parameters are replicated.
        fsdp: The size of the axis along which both the batch and the parameters are sharded.
        tensor: The size of the tensor-parallel axis.
        devices: The devices to use. Defaults to all devices.
        expert: The size of the expert-parallel axis.

    Returns:
        A mesh with the axes ("data", "fsdp", "expert", "tensor").

    Raises:
        InputError: If the sizes do not multiply to the number of devices, or if `data * fsdp` is not a multiple of the
            number of TPU slices or GPU nodes.
    """
    devices = devices or jax.devices()
    sizes = resolve_mesh_shape((data, fsdp, expert, tensor), len(devices))
    return Mesh(create_device_mesh(sizes, devices), MESH_AXES, axis_types=(AxisType.Auto,) * len(sizes))


def resolve_mesh_shape(requested_sizes: Sequence[int], num_devices: int) -> tuple[int, ...]:
    sizes = list(requested_sizes)
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = num_devices // max(-math.prod(sizes), 1)
    if min(sizes) < 1 or math.prod(sizes) != num_devices:
        description = ", ".join(f"{axis}={size}" for axis, size in zip(MESH_AXES, requested_sizes, strict=True))
        raise InputError(f"mesh: {description} does not fit {num_devices} device(s)")
    return tuple(sizes)


def get_dcn_mesh_shape(sizes: Sequence[int], num_slices: int) -> tuple[int, ...]:
    """Return each axis's extent across TPU slices or GPU nodes. Those links are slow, so `data` uses them first."""
    data = math.gcd(sizes[0], num_slices)
    if sizes[1] % (num_slices // data):
        raise InputError(f"mesh.data x mesh.fsdp = {sizes[0] * sizes[1]} cannot span {num_slices} slices or nodes")
    return data, num_slices // data, 1, 1


def create_device_mesh(sizes: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """Arrange the devices in the mesh's shape, with the last axes on the fastest links."""
    num_slices = len({getattr(device, "slice_index", 0) for device in devices})
    if num_slices == 1 or devices[0].platform == "cpu":
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    dcn_shape = get_dcn_mesh_shape(sizes, num_slices)
    ici_shape = [size // dcn_size for size, dcn_size in zip(sizes, dcn_shape, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(ici_shape, dcn_shape, devices, allow_split_physical_axes=True)


def get_axis_size(mesh: Mesh, axis: str) -> int:
    """Return the number of shards along a logical axis."""
    return math.prod(mesh.shape[name] for name in LOGICAL_AXIS_RULES[axis])


def get_partition_spec(*axes: str | None) -> PartitionSpec:
    """Return the spec of an array whose leading dimensions have the logical `axes`."""
    return PartitionSpec(*(axis and LOGICAL_AXIS_RULES[axis] for axis in axes))


def get_named_sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, get_partition_spec(*axes))


def constrain_sharding(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, get_named_sharding(mesh, *axes))


def shard_host_array(tree: Any, mesh: Mesh, *axes: str | None) -> Any:
    """Put host arrays on the mesh. Every host passes the same values and keeps only its addressable shards."""
    sharding, arrays = get_named_sharding(mesh, *axes), jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), arrays)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
