"""Serialization of values sent between hosts. Decoding runs no code and constructs only the listed dataclasses."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np


def encode(value: Any, dataclass_types: Sequence[type] = ()) -> bytes:
    """Encode scalars, lists, tuples, mappings, arrays and `dataclass_types`. Other values become their `str`."""

    def encode_value(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) in dataclass_types:
            field_values = (getattr(value, field.name) for field in fields(value))
            return [dataclass_types.index(type(value)), *map(encode_value, field_values)]
        if isinstance(value, Mapping):
            return ["dict", *([encode_value(key), encode_value(item)] for key, item in value.items())]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", *map(encode_value, value)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            if isinstance(value, np.generic):
                return value.item()
            return ["array", value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        return str(value)

    return zlib.compress(json.dumps(encode_value(value)).encode(), 1)


def decode(data: bytes, dataclass_types: Sequence[type] = ()) -> Any:
    def decode_value(value: Any) -> Any:
        match value:
            case ["dict", *pairs]:
                return {decode_value(key): decode_value(item) for key, item in pairs}
            case ["list", *items]:
                return list(map(decode_value, items))
            case ["tuple", *items]:
                return tuple(map(decode_value, items))
            case ["array", dtype, shape, content]:
                return np.frombuffer(bytearray(base64.b64decode(content)), dtype).reshape(shape)
            case [type_index, *values]:
                return dataclass_types[type_index](*map(decode_value, values))
        return value

    return decode_value(json.loads(zlib.decompress(data)))
