"""Streaming safetensors I/O: reads one slice at a time, and writes one file at a time."""

import json
import math
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxmem.errors import InputError
from jaxmem.hf.source import read_json
from jaxmem.models.param_specs import ParamSpec

WEIGHTS_FILENAME = "model.safetensors"
WEIGHTS_INDEX_FILENAME = "model.safetensors.index.json"
MAX_FILE_BYTES = 2 * 2**30
ALIGNMENT_BYTES = 64

# Depending on the class that saved a checkpoint, its tensor names may have one of these prefixes.
_MODEL_PREFIXES = ("model.", "bert.", "roberta.")
_LEGACY_SUFFIXES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_COMPARISON_ROWS = 256


def list_weight_files(directory: Path) -> list[Path]:
    if (directory / WEIGHTS_FILENAME).exists():
        return [directory / WEIGHTS_FILENAME]
    if (directory / WEIGHTS_INDEX_FILENAME).exists():
        weight_map = read_json(directory / WEIGHTS_INDEX_FILENAME)["weight_map"]
        return [directory / name for name in sorted(set(weight_map.values()))]
    raise InputError(f"{directory} has no {WEIGHTS_FILENAME}; weights in other formats are not read")


def has_distinct_head(directory: Path) -> bool:
    """Return whether the checkpoint stores a head that differs from its embedding; False if not downloaded."""
    has_weights = (directory / WEIGHTS_FILENAME).exists() or (directory / WEIGHTS_INDEX_FILENAME).exists()
    if not (has_weights and all(path.exists() for path in list_weight_files(directory))):
        return False
    return SafetensorsReader(directory).are_distinct("model.embed_tokens.weight", "lm_head.weight")


class SafetensorsReader:
    """The memory-mapped tensors of a checkpoint."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._slices: dict[str, Any] = {}
        for path in list_weight_files(directory):
            try:
                file = safe_open(path, framework="numpy")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path}: {error}") from error
            self._slices |= {_normalize_name(name): file.get_slice(name) for name in file.keys()}  # noqa: SIM118

    @property
    def lossless_dtype(self) -> str:
        """The dtype that loses no precision: bfloat16 if every tensor is bfloat16, otherwise float32."""
        return "bfloat16" if all(x.get_dtype() == "BF16" for x in self._slices.values()) else "float32"

    def are_distinct(self, first_name: str, second_name: str) -> bool:
        """Return whether both matrices are stored and differ. Reads one block of rows at a time."""
        first, second = self._slices.get(_normalize_name(first_name)), self._slices.get(_normalize_name(second_name))
        if first is None or second is None:
            return False
        row_count = first.get_shape()[0]
        blocks = (
            slice(start, min(start + _COMPARISON_ROWS, row_count)) for start in range(0, row_count, _COMPARISON_ROWS)
        )
        return first.get_shape() != second.get_shape() or any(
            # Comparing bytes is much faster than comparing bfloat16 values.
            first[block].tobytes() != second[block].tobytes() and not np.array_equal(first[block], second[block])
            for block in blocks
        )

    def validate_param(self, spec: ParamSpec) -> None:
        for name in spec.hf_tensor_names.values():
            if _normalize_name(name) not in self._slices:
                raise InputError(f"{self._directory}: the weight {name} is missing")
            if (dtype := self._slices[_normalize_name(name)].get_dtype()) not in _FLOAT_DTYPES:
                raise InputError(f"{self._directory}: {name} has dtype {dtype}; quantized weights are not supported")
            if (shape := tuple(self._slices[_normalize_name(name)].get_shape())) != spec.shape:
                raise InputError(f"{self._directory}: {name} has shape {shape}, but config.json implies {spec.shape}")

    def load_param(self, spec: ParamSpec, mesh: Mesh, dtype: str, first_row: int = 0) -> jax.Array:
        """Load a parameter, reading only the slices that the local devices need."""

        def read_shard(index: Any) -> np.ndarray:
            spans = [range(size)[axis_slice] for axis_slice, size in zip(index, spec.array_shape, strict=True)]
            shard = _allocate_aligned_zeros([len(span) for span in spans], dtype)
            stack_ranges, (rows, *other_ranges) = spans[: len(spec.stack_shape)], spans[len(spec.stack_shape) :]
            rows = range(rows.start, min(rows.stop, spec.shape[0]))  # Vocabulary padding stays zero.
            row_slice = slice(first_row + rows.start, first_row + rows.stop)
            tensor_slice = (row_slice, *(slice(span.start, span.stop) for span in other_ranges))
            destinations = shard.reshape(-1, *shard.shape[len(stack_ranges) :])
            for stack_index, destination in zip(product(*stack_ranges), destinations, strict=True):
                if rows:
                    tensor = self._slices[_normalize_name(spec.hf_name.format(*stack_index))]
                    destination[: len(rows)] = tensor[tensor_slice]
            return shard

        return jax.make_array_from_callback(spec.array_shape, spec.get_sharding(mesh), read_shard)


def write_tensors(directory: Path, tensors: Iterable[tuple[str, np.ndarray]], max_bytes: int = MAX_FILE_BYTES) -> None:
    """Write one file or, above `max_bytes`, several files and an index."""
    names_by_file: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total_bytes = 0

    def flush_file() -> None:
        try:
            save_file(pending, directory / f"part-{len(names_by_file)}", metadata={"format": "pt"})
        except SafetensorError as error:  # For example, a full disk.
            raise InputError(f"the weights could not be written: {error}") from error
        names_by_file.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(x.nbytes for x in pending.values()) + tensor.nbytes > max_bytes:
            flush_file()
        pending[name] = np.ascontiguousarray(tensor)
        total_bytes += tensor.nbytes
    flush_file()

    if len(names_by_file) == 1:
        (directory / "part-0").rename(directory / WEIGHTS_FILENAME)
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(names_by_file):
        filename = f"model-{index + 1:05}-of-{len(names_by_file):05}.safetensors"
        (directory / f"part-{index}").rename(directory / filename)
        weight_map |= dict.fromkeys(names, filename)
    weights_index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (directory / WEIGHTS_INDEX_FILENAME).write_text(json.dumps(weights_index, indent=2))


def _allocate_aligned_zeros(shape: list[int], dtype: str) -> np.ndarray:
    """Return an aligned array, which JAX's CPU backend uses without copying."""
    buffer = np.zeros(math.prod(shape) + ALIGNMENT_BYTES, dtype)
    start = -buffer.ctypes.data % ALIGNMENT_BYTES // buffer.itemsize
    return buffer[start : start + math.prod(shape)].reshape(shape)


def _normalize_name(name: str) -> str:
    for legacy_suffix, suffix in _LEGACY_SUFFIXES.items():
        name = name.replace(legacy_suffix, suffix)
    return name.partition(".")[2] if name.startswith(_MODEL_PREFIXES) else name
