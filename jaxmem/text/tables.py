"""The reader for all user-provided tables. Values are returned unchanged, and errors name the line or row."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.errors import InputError
from jaxmem.text.file_readers import get_format_suffix, read_text
from jaxmem.text.headers import ExpectedColumns, format_missing_column_error, normalize_column_name
from jaxmem.text.records import TableRecord, read_json_records, read_parquet_records
from jaxmem.text.spreadsheets import ErrorCell, read_delimited_records, read_workbook_records

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")

# pandas' unnamed index as it is saved in CSV or Excel, after `read_csv`, and in Parquet.
_UNNAMED_COLUMN = re.compile(r"\s*|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_CODE_FENCE = re.compile(r"```\w*(\r?\n.*\n)```\s*", re.DOTALL)
_STRING_LITERAL = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_NUMPY_STRING_ARRAY = re.compile(rf"\[(?:(?:{_STRING_LITERAL.pattern})\s*)++\]")


class TableRow(NamedTuple):
    """The requested columns of one row, with "" for a missing value. `location` is, for example, "line 3"."""

    location: str
    values: tuple[str, ...]


def read_table(path: str | Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[TableRow]:
    """Read the `required` and then the `optional` columns of each non-empty row. Reject blank required values."""
    return _read_and_convert(Path(path), required, optional, _extract_text_row, typed=False)


def read_table_with_list(
    path: str | Path, required: Sequence[str], optional: Sequence[str], list_column: str
) -> list[tuple[TableRow, tuple[str, ...]]]:
    """Read like `read_table`, and pair each row with its optional `list_column`: a list of strings, or one string."""

    def extract_row_and_list(record: TableRecord, indices: Sequence[int | None]) -> tuple[TableRow, tuple[str, ...]]:
        cell = None if indices[-1] is None else parse_list_cell(record.cells[indices[-1]])
        items = (
            _convert_to_text(str(item) if type(item) in (int, float) else item, list_column)
            for item in (cell if isinstance(cell, list) else [cell])
        )
        return _extract_text_row(record, indices[:-1]), tuple(item for item in items if item.strip())

    return _read_and_convert(Path(path), required, (*optional, list_column), extract_row_and_list, typed=False)


def read_rows(path: str | Path, required: Sequence[str], one_of: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Read each non-empty row as a dict of all named columns, with the file format's native types.

    If `required` is empty, the header is the row that contains any of `one_of`, or else the first row.
    """

    def build_row_dict(record: TableRecord, column_indices: Sequence[int | None]) -> dict[str, Any]:
        row = {name: record.cells[index] for name, index in _index_named_columns(record.column_names).items()}
        for column, index in zip(required, column_indices, strict=True):
            if index is not None:
                row.pop(record.column_names[index], None)
                row[column] = record.cells[index]
        for name, cell in row.items():
            _reject_error_cell(cell, name)
        return row

    return _read_and_convert(Path(path), required, (), build_row_dict, typed=True, one_of=one_of)


def parse_list_cell(cell: Any) -> Any:
    """Parse a list that is stored as a JSON, Python or NumPy string. Return any other `cell` unchanged."""
    if not (isinstance(cell, str) and cell.startswith("[") and cell.endswith("]")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if _NUMPY_STRING_ARRAY.fullmatch(cell):  # It has no commas, so Python would concatenate its items.
            return [ast.literal_eval(item) for item in _STRING_LITERAL.findall(cell)]
        return ast.literal_eval(cell)
    return cell


def read_json_columns(path: Path) -> tuple[str, ...]:
    """Return the keys of a JSON table's first row, or () for other formats."""
    is_json = get_format_suffix(path) in JSON_SUFFIXES
    records = _read_records(path, ExpectedColumns(["text"]), typed=False) if is_json else ()
    return next((record.column_names for record in records), ())


def _read_and_convert[T](
    path: Path,
    required: Sequence[str],
    optional: Sequence[str],
    convert_fn: Callable[[TableRecord, Sequence[int | None]], T],
    typed: bool,
    one_of: Sequence[str] = (),
) -> list[T]:
    """Validate each non-empty row, and call `convert_fn` with the indices of the required and optional columns."""
    rows, columns = [], (*required, *optional)
    for record in _read_records(path, ExpectedColumns(required, one_of), typed):
        # pandas writes its index even for an empty row.
        if all(map(_UNNAMED_COLUMN.fullmatch, compress(record.column_names, map(_has_value, record.cells)))):
            continue
        try:
            column_indices = _find_column_indices(record.column_names, columns)
            rows.append(convert_fn(record, column_indices))
            for column, index in zip(required, column_indices, strict=False):
                if index is None:
                    raise InputError(format_missing_column_error(column, record.column_names))
                if not _has_value(record.cells[index]):
                    raise InputError(f"{column!r} is blank")
        except InputError as error:
            raise InputError(f"{path}, {record.location}: {error}") from None
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def _read_records(path: Path, expected: ExpectedColumns, typed: bool) -> Iterable[TableRecord]:
    match get_format_suffix(path):
        case suffix if suffix in JSON_SUFFIXES:
            return read_json_records(path, _read_table_text(path), expected, typed)
        case ".csv" | ".tsv" | ".txt" as suffix:
            separators = ",;\t|" if suffix == ".csv" else "\t,;|"
            return read_delimited_records(path, _read_table_text(path), expected, separators)
        case ".xlsx":
            return read_workbook_records(path, expected)
        case ".parquet":
            return read_parquet_records(path, typed)
    raise InputError(f"{path} is not a .jsonl, .json, .csv, .tsv, .xlsx or .parquet file (each may end in .gz)")


def _read_table_text(path: Path) -> str:
    """Read the text without an enclosing Markdown code fence. Line numbers are preserved."""
    text = read_text(path)
    return match[1] if (match := _CODE_FENCE.fullmatch(text)) else text


def _has_value(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _extract_text_row(record: TableRecord, column_indices: Sequence[int | None]) -> TableRow:
    location, names, cells = record
    values = tuple("" if index is None else _convert_to_text(cells[index], names[index]) for index in column_indices)
    return TableRow(location, values)


def _reject_error_cell(cell: object, name: str) -> None:
    if isinstance(cell, ErrorCell):
        raise InputError(f"{name!r} contains the spreadsheet error {cell}")


def _convert_to_text(cell: object, name: str) -> str:
    _reject_error_cell(cell, name)
    match cell:
        case None:
            return ""
        case bool():
            return json.dumps(cell)
        case str() if SURROGATE_PATTERN.search(cell):
            raise InputError(f"{name!r} contains an unpaired Unicode surrogate")
        case str():
            return cell
    raise InputError(f"{name!r} holds a list or an object, not text")


@lru_cache(maxsize=64)
def _find_column_indices(names: tuple[str, ...], columns: tuple[str, ...]) -> tuple[int | None, ...]:
    """Find each of `columns` in `names`. An exact match takes precedence over a normalized match."""
    column_indices = []
    for column in columns:
        exact_matches = [index for index, name in enumerate(names) if name == column]
        matches = exact_matches or [
            index for index, name in enumerate(names) if normalize_column_name(name) == normalize_column_name(column)
        ]
        if len(matches) > 1:
            raise InputError(f"the column {column!r} appears {len(matches)} times")
        column_indices.append(matches[0] if matches else None)
    return tuple(column_indices)


@lru_cache(maxsize=64)
def _index_named_columns(names: tuple[str, ...]) -> dict[str, int]:
    indices: dict[str, int] = {}
    for index, name in enumerate(names):
        if not _UNNAMED_COLUMN.fullmatch(name) and indices.setdefault(name, index) != index:
            raise InputError(f"the column {name!r} appears {names.count(name)} times")
    return indices
