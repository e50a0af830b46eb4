"""Readers for JSON and Parquet, whose rows carry their column names."""

import glob
import json
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.errors import InputError
from jaxmem.text.file_readers import build_unique_dict, get_format_suffix, iterate_json_values, read_bytes
from jaxmem.text.headers import ExpectedColumns

# Fields that contain tool definitions or tool calls, whose keys differ from row to row.
_TOOL_FIELDS = frozenset(
    {"tools", "functions", "tool_calls", "function", "arguments", "parameters", "input_schema", "inputSchema"}
)


class TableRecord(NamedTuple):
    """One row of a file. `location` is, for example, "line 3" or "row 3"."""

    location: str
    column_names: tuple[str, ...]
    cells: Sequence[object]


class _ObjectWithDuplicates(dict[str, Any]):
    """A JSON object that also keeps `pairs`, so that a duplicate key is an error only if it is used."""

    pairs: list[tuple[str, Any]]


def read_json_records(path: Path, text: str, expected: ExpectedColumns, typed: bool) -> Iterator[TableRecord]:
    """Read consecutive objects, an array of objects, or pandas' object of columns, whatever the suffix.

    Unless `typed`, numbers are returned as their source text. NaN is a missing value, as in pandas.
    """
    parse_float = float if typed else str
    decoder = json.JSONDecoder(
        parse_int=int if typed else str,
        parse_float=parse_float,
        parse_constant=lambda name: None if name == "NaN" else parse_float(name),
        object_pairs_hook=build_unique_dict if typed else _build_object,
    )
    values = iterate_json_values(path, text, decoder)
    first_values = list(islice(values, 2))
    if len(first_values) == 1 and _is_column_oriented(columns := first_values[0][1], path):
        labels = next(iter(columns.values()))
        if not any(expected) and not all(map(str.isdecimal, labels)):
            raise InputError(
                f"{path}: the keys of the outer object could name columns or rows; "
                'write an array of objects, as `to_json(orient="records")` does'
            )
        first_values = [(1, [{name: cells[label] for name, cells in columns.items()} for label in labels])]
    for line_number, value in chain(first_values, values):
        if isinstance(value, list):
            yield from (_build_record(path, f"row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield _build_record(path, f"line {line_number}", value)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        result = _ObjectWithDuplicates(result)
        result.pairs = pairs
    return result


def _is_column_oriented(value: object, path: Path) -> bool:
    """Return whether `value` is {column: {index label: cell}}, the default of `DataFrame.to_json`."""
    if type(value) is not dict or set(map(type, value.values())) != {dict}:
        return False
    labels, *other_labels = (column.keys() for column in value.values())
    # In JSON Lines it is a single row whose cells are objects, unless the labels are a default index.
    is_unambiguous = get_format_suffix(path) == ".json" or all(map(str.isdecimal, labels))
    return is_unambiguous and all(labels == other for other in other_labels)


def _build_record(path: Path, location: str, row: object) -> TableRecord:
    if isinstance(row, _ObjectWithDuplicates):
        return TableRecord(location, *zip(*row.pairs, strict=True))
    if not isinstance(row, dict):
        raise InputError(f"{path}, {location}: each row must be a JSON object")
    return TableRecord(location, tuple(row), tuple(row.values()))


def read_parquet_records(path: Path, typed: bool) -> Iterator[TableRecord]:
    import duckdb  # Imported lazily: it is slow to load, and only Parquet needs it.

    offline_config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with tempfile.TemporaryDirectory() as temporary_directory, duckdb.connect(config={**offline_config}) as connection:
        # DuckDB would read a user's path as a pattern, a URL or a partition, so it gets a copy.
        copy_path = Path(temporary_directory) / "table.parquet"
        copy_path.write_bytes(read_bytes(path))
        try:
            table = connection.read_parquet(glob.escape(str(copy_path)), binary_as_string=True, hive_partitioning=False)
            names = tuple(table.columns)
            projection = ", ".join(_build_text_cast(f"#{number}", dtype) for number, dtype in enumerate(table.types, 1))
            has_structs = typed and "STRUCT" in str(table.types)
            rows = (table if typed else table.project(projection)).fetchall()
        except duckdb.Error as error:
            raise InputError(f"{path} is not a complete Parquet file with UTF-8 text") from error
    for row_number, cells in enumerate(rows, 1):
        if has_structs:
            cells = tuple(map(_drop_null_tool_fields, cells, (name in _TOOL_FIELDS for name in names)))
        yield TableRecord(f"row {row_number}", names, cells)


def _drop_null_tool_fields(value: Any, is_tool_field: bool) -> Any:
    """Drop the nulls that a Parquet struct has for other rows' keys, so that they do not reach a tool prompt."""
    if isinstance(value, list):
        return [_drop_null_tool_fields(item, is_tool_field) for item in value]
    if isinstance(value, dict):
        return {
            key: _drop_null_tool_fields(item, is_tool_field or key in _TOOL_FIELDS)
            for key, item in value.items()
            if item is not None or not (is_tool_field or key == "tool_calls")
        }
    return value


def _build_text_cast(column: str, column_type: Any) -> str:
    """Return SQL that casts `column` to text. Nested values stay nested, so that using one raises an error."""
    if str(column_type) in ("VARCHAR[]", "INTEGER[]", "BIGINT[]", '"NULL"[]'):
        return f"{column}::VARCHAR[]"
    if column_type.id in ("list", "array", "struct", "map"):
        return f"if({column} IS NULL, NULL, [[]])"
    if column_type.id in ("float", "double"):
        return f"nullif({column}, 'NaN')::VARCHAR"
    return f"{column}::VARCHAR"
