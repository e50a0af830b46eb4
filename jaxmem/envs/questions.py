"""Reading and validation of question tables, whose columns differ between datasets."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxmem.errors import InputError
from jaxmem.text.headers import normalize_column_name
from jaxmem.text.tables import parse_list_cell, read_rows

QuestionRecord = Mapping[str, Any]


def read_questions[T](path: str, convert: Callable[[QuestionRecord], T]) -> list[T]:
    """Apply `convert` to each record in `path`, after `normalize_record_keys`. An empty `path` has no records."""
    records = read_rows(path, (), ("question", "contents", "text")) if path else []
    # TriviaQA wraps its rows in one object.
    if len(records) == 1 and isinstance(records[0].get("Data"), list):
        records = records[0]["Data"]
    converted = []
    for row_number, record in enumerate(records, 1):
        try:
            converted.append(convert(normalize_record_keys(record)))
        except InputError as error:
            raise InputError(f"{path}, row {row_number}: {error}") from None
    return converted


def normalize_record_keys(record: object) -> QuestionRecord:
    """Return `record` with normalized column names and without blank values."""
    if not isinstance(record, dict):
        raise InputError(f"each row must be an object, not {type(record).__name__}")
    nonblank = {key: value for key, value in record.items() if key.strip() and value not in (None, "")}
    normalized = {normalize_column_name(key): value for key, value in nonblank.items()}
    if len(normalized) < len(nonblank):
        raise InputError(f"two columns have the same name, ignoring case and spacing: {', '.join(nonblank)[:200]}")
    return normalized


def get_text_field(record: QuestionRecord, key: str) -> str:
    if key not in record:
        raise InputError(f"{key!r} is missing or blank; found {', '.join(map(repr, list(record)[:20]))}")
    if not (text := coerce_to_text(record[key], key)):
        raise InputError(f"{key!r} is blank")
    return text


def coerce_to_text(value: object, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{key!r} must be text, not {type(value).__name__}")
    return str(value).strip()


def get_text_list(record: QuestionRecord, key: str) -> list[str]:
    values = parse_list_cell(record.get(key, []))
    if not isinstance(values, list):
        raise InputError(f"{key!r} must be a list, not {type(values).__name__}")
    return [coerce_to_text(value, key) for value in values]


def get_kind_field(record: QuestionRecord, *keys: str) -> dict[str, str]:
    """Return {"kind": value} for the first of `keys` in `record`, or {} if it has none of them."""
    return next(({"kind": get_text_field(record, key)} for key in keys if key in record), {})
