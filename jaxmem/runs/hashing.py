"""Content hashes of stage inputs, and the serialization that they are computed from.

The hashes are stored in `stages.json` and name the journal's streams, so the output of `serialize_value` is
a storage format. Its record and field labels are literals: they must not follow a renamed class or field.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any
from uuid import UUID

from jaxmem.errors import InputError
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.hf.safetensors_io import list_weight_files
from jaxmem.hf.source import list_config_files, resolve_model_directory
from jaxmem.text.datasets import Experience, Query, Run

# The scalar types that the JSON, CSV and Parquet readers return. Their `repr` depends only on the value.
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta})
# `task.rows` may return any subclass of these, such as `numpy.float64`, an enum or a named tuple.
_JSON_BASE_TYPES = (int, float, str, list, tuple, dict)


def hash_value(value: object) -> str:
    """Return the first 16 hex digits of the SHA-256 of `serialize_value(value)`."""
    return hashlib.sha256(serialize_value(value).encode(errors="backslashreplace")).hexdigest()[:16]


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_model(source: str) -> str:
    """Hash the model's configuration and weight files. The result does not depend on their directory."""
    directory = resolve_model_directory(source)
    return hash_value([hash_file(path) for path in [*list_config_files(directory), *list_weight_files(directory)]])


def serialize_value(value: Any) -> str:
    """Serialize table values and jaxmem's records, nested in lists, tuples and dicts.

    Raises InputError for any other type, whose `repr` could contain a memory address or an unstable order.
    """
    value_type = type(value)
    if value_type in _SCALAR_TYPES:
        return repr(value)
    if serialize_record := _RECORD_SERIALIZERS.get(value_type):
        return serialize_record(value)
    if value_type is tuple:
        return f"({', '.join(map(serialize_value, value))}{',' if len(value) == 1 else ''})"
    if _is_plain_data(value):
        return repr(value)  # Several times faster on a large table than recursion.
    if value_type is list:
        return f"[{', '.join(map(serialize_value, value))}]"
    if value_type is dict:
        items = (f"{serialize_value(key)}: {serialize_value(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    raise InputError(
        f"cannot hash a stage input of type {value_type.__module__}.{value_type.__qualname__}; "
        "use only dict, list, tuple, str, int, float, bool and None in task rows"
    )


def _is_plain_data(root: object) -> bool:
    """Return whether `repr(root)` is reproducible and names no jaxmem class. Traverses breadth first."""
    values = [root]
    while other_types := set(map(type, values)) - _SCALAR_TYPES:
        for value_type in other_types:
            if not issubclass(value_type, _JSON_BASE_TYPES) or value_type.__module__.startswith("jaxmem."):
                return False
        values = [value for value in values if type(value) in other_types]
        if other_types - {list, tuple, dict} and any(map(_has_function_factory, values)):
            return False
        mappings = [value for value in values if isinstance(value, dict)]
        sequences = [value for value in values if isinstance(value, (list, tuple))]
        values = list(chain.from_iterable(chain(sequences, mappings, map(dict.values, mappings))))
    return True


def _has_function_factory(value: object) -> bool:
    """Detect a defaultdict whose factory is a function: its `repr` would contain a memory address."""
    return isinstance(value, defaultdict) and not isinstance(value.default_factory, type | None)


def _serialize_experience(experience: Experience) -> str:
    # `kind` and `source_tasks` are not part of the format. GenMem's stages hash them separately.
    return (
        f"Experience(id={serialize_value(experience.id)}, text={serialize_value(experience.text)}, "
        f"description={serialize_value(experience.description)})"
    )


def _serialize_query(query: Query) -> str:
    return (
        f"Query(query={serialize_value(query.query)}, experience_id={serialize_value(query.experience_id)}, "
        f"trajectory={serialize_value(query.trajectory)})"
    )


def _serialize_run(run: Run) -> str:
    return (
        f"Run(prompt={serialize_value(run.prompt)}, identity={serialize_value(run.identity)}, "
        f"trajectory={serialize_value(run.trajectory)}, success={serialize_value(run.success)})"
    )


def _serialize_task_instance(instance: TaskInstance) -> str:
    return (
        f"Case(row={serialize_value(instance.row)}, query={serialize_value(instance.query)}, "
        f"identity={serialize_value(instance.identity)}, family={serialize_value(instance.family)}, "
        f"kind={serialize_value(instance.kind)}, answer={serialize_value(instance.answer)})"
    )


_RECORD_SERIALIZERS: dict[type, Callable[[Any], str]] = {
    Experience: _serialize_experience,
    Query: _serialize_query,
    Run: _serialize_run,
    TaskInstance: _serialize_task_instance,
}
