"""Stage hashes must equal those of commit d0359d7, which hashed each value's `repr`."""

from collections import Counter, OrderedDict, defaultdict
from dataclasses import field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from random import Random
from uuid import UUID

import numpy as np
import pytest

from jaxmem import InputError
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.runs.hashing import hash_value, serialize_value
from jaxmem.text.datasets import Experience, Query, Run
from jaxmem.text.tables import TableRow

TEXT = 'it\'s "quoted"\\\n\u00e9\u6570\u200b\ud800'
# Computed by d0359d7.
RELEASED_HASHES = [
    ([], "4f53cda18c2baa0c"),
    ("gs://bucket/run", "911b321045f4b3b8"),
    (("jaxmem.envs.records:field_rows", b""), "92724344de1273f5"),
    (("reward", b"def reward():\n\xff'"), "bcb002dc8c66dedf"),
    ([("text",), ("text", "prompt")], "8fbe1919d8ba9c56"),
    ([Experience("a", TEXT), Experience("b", "text", "description", "fact", ("task",))], "2138473136d8bb05"),
    ([(Experience("a", "text"), "fact", ("task",))], "a09ae4adc38d7bcf"),
    ((["a"], [Query(TEXT, "a"), Query("query", "a", "trajectory")]), "0635de178385799c"),
    ([Run("prompt", "identity", TEXT, None), Run("prompt", "identity", "", False)], "29df0ae0bba63055"),
    (
        {"stream": [TaskInstance({"prompt": TEXT, "tags": [1]}, "query", "identity", "family", "kind", "answer")]},
        "f6c4ff14ac874271",
    ),
    ([{"b": [1, 2**70, -0.0, 1e-7, float("nan"), True, None], "a": {1: {}}}], "732596acad149987"),
    ([{"price": Decimal("1.50"), "id": UUID(int=1), "duration": timedelta(1, 2)}], "28b7872bb6717eeb"),
    (
        [{"day": date(2026, 1, 2), "created": datetime(2026, 1, 2, 3), "time": time(3, tzinfo=UTC)}],
        "4a5ae3168e45a0e1",
    ),
    ([{"score": np.float64(0.5), "name": np.str_("a"), "counts": Counter("aab")}], "c7df608f73414cd5"),
    ([{"ordered": OrderedDict(a=1), "groups": defaultdict(list, a=[1])}], "7aef0f96fb169fa7"),
]
# Each record class, with the name and fields that it had in d0359d7. These strings are never renamed.
RELEASED_CLASSES = {
    Experience: make_dataclass(
        "Experience",
        ["id", "text", "description", ("kind", str, field(repr=False)), ("tasks", str, field(repr=False))],
    ),
    Query: make_dataclass("Query", ["query", "experience_id", "trajectory"]),
    Run: make_dataclass("Run", ["prompt", "identity", "trajectory", "success"]),
    TaskInstance: make_dataclass("Case", ["row", "query", "identity", "family", "kind", "answer"]),
}


def generate_scalar(rng):
    text = "".join(rng.choices(TEXT + "\0\t{}(), \U0001f600", k=rng.randrange(6)))
    numbers = [rng.getrandbits(80) - 2**79, rng.random() * 10.0 ** rng.randint(-30, 30), float("-inf")]
    timestamp = datetime(2000, 1, 1) + timedelta(seconds=rng.random() * 1e9)
    parquet_values = [timestamp, timestamp.date(), Decimal(rng.randrange(999)) / 100, rng.randbytes(3)]
    return rng.choice([text, text, None, True, False, *numbers, *parquet_values])


def generate_value(rng, depth, classes):
    """The same `rng` state gives the same structure, with records of the given `classes`."""
    kind = rng.choice(["record", "list", "tuple", "dict", "scalar"]) if depth else "scalar"
    if kind == "scalar":
        return generate_scalar(rng)
    if kind == "record":
        record_class, field_count = rng.choice(list(zip(classes, (5, 3, 4, 6), strict=True)))
        return record_class(*(generate_value(rng, depth - 1, classes) for _ in range(field_count)))
    items = [generate_value(rng, depth - 1, classes) for _ in range(rng.randrange(4))]
    if kind == "dict":
        return {generate_scalar(rng): item for item in items}
    return items if kind == "list" else tuple(items)


@pytest.mark.parametrize(("value", "expected"), RELEASED_HASHES)
def test_hash_equals_released_hash(value, expected):
    assert hash_value(value) == expected


def test_serialization_equals_released_repr_for_random_values():
    for seed in range(1000):
        value = generate_value(Random(seed), 4, RELEASED_CLASSES.keys())
        released_value = generate_value(Random(seed), 4, RELEASED_CLASSES.values())
        assert serialize_value(value) == repr(released_value), f"seed={seed}"


@pytest.mark.parametrize("record_class", RELEASED_CLASSES)
def test_hash_does_not_depend_on_record_repr(record_class, monkeypatch):
    record = record_class("a", "b", "c", *["d"] * (record_class in (Run, TaskInstance)))
    expected = hash_value([record])
    monkeypatch.setattr(record_class, "__repr__", object.__repr__)
    assert hash_value([record]) == expected


@pytest.mark.parametrize(
    "value",
    [object(), {"a", "b"}, Path("a"), np.zeros(2), defaultdict(lambda: 0), TableRow("line 1", ())],
    ids=lambda value: type(value).__name__,
)
def test_unknown_type_is_rejected_at_any_depth(value):
    for nested in (value, [{"key": (value,)}], TaskInstance({"key": value}, "query", "identity", "family")):
        with pytest.raises(InputError, match=f"type .*{type(value).__name__};"):
            hash_value(nested)
