"""Locating the header row of a CSV file or a worksheet.

The header is identified by the columns that the caller requires. Dialect sniffers infer it from the shape of
the rows instead, and drop every row above a malformed one.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from jaxmem.errors import InputError

HEADER_SEARCH_ROWS = 50


class ExpectedColumns(NamedTuple):
    required: Sequence[str]
    one_of: Sequence[str] = ()  # Columns that identify the header if `required` is empty.


class HeaderCandidate(NamedTuple):
    row_index: int
    location: str
    column_names: list[str]
    separator: str = ""


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    """Normalize case and word separators, for comparing column names."""
    return re.sub(r"[\s_-]+", "_", name.lstrip("\ufeff").strip()).casefold()


def count_nonblank_cells(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def format_missing_column_error(column: str, names: Sequence[str]) -> str:
    return f"there is no column {column!r}; found {', '.join(repr(name[:40]) for name in names[:20])}"


def find_missing_columns(required: Sequence[str], names: Sequence[str]) -> list[str]:
    normalized_names = set(map(normalize_column_name, set(names)))
    return [column for column in required if normalize_column_name(column) not in normalized_names]


def find_header(candidates: Sequence[HeaderCandidate], expected: ExpectedColumns) -> HeaderCandidate:
    """Return the first candidate with the expected columns. Rows above it must be titles, not data.

    `candidates` are the non-empty leading rows, once for each possible separator.
    """
    all_names = [name for candidate in candidates for name in candidate.column_names]
    present_columns = (name for name in expected.one_of if not find_missing_columns([name], all_names))
    required = expected.required or list(present_columns)[:1]

    def rank_candidate(candidate: HeaderCandidate) -> tuple[int, int, int]:
        missing_count = len(find_missing_columns(required, candidate.column_names))
        return missing_count, candidate.row_index, -len(candidate.column_names)

    header = min(candidates, key=rank_candidate)
    if missing := find_missing_columns(required, header.column_names):
        names = max((row.column_names for row in candidates if row.row_index == header.row_index), key=len)
        raise InputError(f"{header.location}: {format_missing_column_error(missing[0], names)}")
    # A title may equal the only required column. With none required, its empty cells identify it.
    rows_below = [candidate for candidate in candidates if candidate.row_index > header.row_index]
    if rows_below and count_nonblank_cells(header.column_names) == 1 and (required or len(header.column_names) > 1):
        next_row = min((row for row in rows_below if row.row_index == rows_below[0].row_index), key=rank_candidate)
        names, next_names = header.column_names, next_row.column_names
        is_pandas_header = len(names) == 2 and not names[0] and next_names[0].strip()
        if count_nonblank_cells(next_names) > 1 and not rank_candidate(next_row)[0] and not is_pandas_header:
            header = next_row

    rows_above = [row for row in candidates if row.row_index < header.row_index and row.separator == header.separator]
    column_count = count_nonblank_cells(header.column_names)
    full_rows = [row for row in rows_above if count_nonblank_cells(row.column_names) >= column_count]
    data_rows = [row for row in full_rows if not row.column_names[0].startswith("# ")]
    if column_count == 1:  # A title and a data row are indistinguishable, so allow one title.
        data_rows = data_rows[1:]
    if data_rows:
        raise InputError(
            f"{data_rows[0].location}: this looks like data, but the header is on {header.location}; "
            "remove the row or move the header up"
        )
    return header
