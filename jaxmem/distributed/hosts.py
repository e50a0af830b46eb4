"""Multi-host initialization and collectives. Every host runs the same code on the same values, in the same order.

All hosts must call a collective at the same point. On a single host, collectives return immediately.
"""

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state  # JAX has no public API for its coordinator client.
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Sharding

from jaxmem.distributed import serialization
from jaxmem.errors import InputError

MIN_PAYLOAD_BYTES = 2**12  # Payloads are padded to a power of two, because each size costs a compilation.
BARRIER_TIMEOUT_SECONDS = 7 * 24 * 3600  # Effectively infinite: a host that fails or dies ends the wait.

_barrier_ids = itertools.count()


def get_requested_hosts() -> str:
    """Return JAXMEM_HOSTS: a host count or "auto". Unlike `get_process_count`, it is valid before initialization."""
    return os.environ.get("JAXMEM_HOSTS") or "1"


def initialize_distributed() -> None:
    """Connect to the other hosts if JAXMEM_HOSTS is set. Must be called before any device is used."""
    num_hosts = get_requested_hosts()
    if jax.distributed.is_initialized():
        return
    if num_hosts == "1":
        if jax.process_count() > 1:
            raise InputError(f"this is one of {jax.process_count()} hosts: set JAXMEM_HOSTS=auto on each")
        return
    options = {} if num_hosts == "auto" else _read_cluster_options(num_hosts)
    # JAX's preemption service would install its own SIGTERM handler.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options)
    except ValueError as error:
        raise InputError(
            f"JAXMEM_HOSTS={num_hosts}: JAX found no cluster ({error}); "
            "set it to the number of hosts, with JAXMEM_HOST and JAX_COORDINATOR_ADDRESS"
        ) from error


def _read_cluster_options(num_hosts: str) -> dict[str, Any]:
    host_index, address = (os.environ.get(name, "") for name in ("JAXMEM_HOST", "JAX_COORDINATOR_ADDRESS"))
    if not (num_hosts.isdecimal() and int(num_hosts)):
        raise InputError(f"JAXMEM_HOSTS must be auto or the number of hosts, not {num_hosts!r}")
    if not (host_index.isdecimal() and int(host_index) < int(num_hosts)):
        raise InputError(f"JAXMEM_HOST must be this host's index, from 0 to {int(num_hosts) - 1}, not {host_index!r}")
    if not (address.rpartition(":")[0] and address.rpartition(":")[2].isdecimal()):
        raise InputError(f"JAX_COORDINATOR_ADDRESS must be host 0's name:port, not {address!r}")
    return {
        "coordinator_address": address,
        "num_processes": int(num_hosts),
        "process_id": int(host_index),
        "cluster_detection_method": "deactivate",
    }


def get_process_count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def get_process_index() -> int:
    """Return the launcher's index of this host. On a TPU pod, `jax.process_index` follows the topology instead."""
    return global_state.process_id


def get_coordinator_client() -> Any:
    """Return the client of host 0's key-value store and barriers, which works even when the devices are blocked."""
    return global_state.client


def wait_at_barrier() -> None:
    if get_process_count() > 1:
        get_coordinator_client().wait_at_barrier(f"jaxmem/{next(_barrier_ids)}", 1000 * BARRIER_TIMEOUT_SECONDS)


def gather_array(x: jax.Array | np.ndarray) -> np.ndarray:
    """Return the full value of a sharded array on every host."""
    is_local = isinstance(x, np.ndarray) or x.is_fully_addressable
    return np.asarray(x) if is_local else process_allgather(x, tiled=True)


def get_addressable_rows(sharding: Sharding, num_rows: int) -> set[int]:
    """Return the indices of the rows that are on this host's devices."""
    indices = sharding.addressable_devices_indices_map((num_rows,)).values()
    return {row for index in indices if index for row in range(num_rows)[index[0]]}


def all_gather_object[T](value: T, *dataclass_types: type) -> list[T]:
    """Return every host's `value`, in host order. `dataclass_types` lists the dataclasses that it may contain."""
    if get_process_count() == 1:
        return [value]
    wait_at_barrier()  # Wait here, because a long wait inside a device collective can time out.
    payload = np.frombuffer(serialization.encode(value, dataclass_types), np.uint8)
    process_indices, sizes = process_allgather(np.array([get_process_index(), len(payload)], np.int32)).T
    padded_size = max(1 << int(sizes.max() - 1).bit_length(), MIN_PAYLOAD_BYTES)
    payloads = process_allgather(np.pad(payload, (0, padded_size - len(payload))))
    host_order = np.argsort(process_indices)
    return [serialization.decode(payloads[row, : sizes[row]].tobytes(), dataclass_types) for row in host_order]


def all_gather_dict[Key, T](local_items: Mapping[Key, T], *dataclass_types: type) -> dict[Key, T]:
    """Return the union of all hosts' items."""
    return {key: item for items in all_gather_object(local_items, *dataclass_types) for key, item in items.items()}


def run_on_primary[T](function: Callable[[], T], *dataclass_types: type) -> T:
    """Call `function` on host 0 only, and return its result on every host."""
    result: Any = function() if get_process_index() == 0 else None
    return all_gather_object(result, *dataclass_types)[0]


def all_reduce_any(flag: bool) -> bool:
    return bool(process_allgather(np.array(flag)).any()) if get_process_count() > 1 else flag


def validate_same_across_hosts(values: Mapping[str, Any], advice: str) -> None:
    primary_values, *other_values = all_gather_object(values)
    for host, host_values in enumerate(other_values, 1):
        for key in primary_values | host_values:  # type: ignore[operator]
            if primary_values.get(key) != host_values.get(key):
                raise InputError(f"{key} differs between hosts 0 and {host}; {advice}")
