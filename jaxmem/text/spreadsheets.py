"""Readers for formats with a header row: delimited text and Excel workbooks. All cells are returned as text."""

import csv
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

from jaxmem.errors import InputError
from jaxmem.text.file_readers import read_bytes, split_lines, validate_size
from jaxmem.text.headers import (
    HEADER_SEARCH_ROWS,
    ExpectedColumns,
    HeaderCandidate,
    count_nonblank_cells,
    find_header,
    normalize_column_name,
)
from jaxmem.text.records import TableRecord

MAX_HEADER_LENGTH = 100_000

_EMPTY_LINE = re.compile(r'[\s,;|"]*+')
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=([^\r\n"])"?[ \t,;]*[\r\n]', re.IGNORECASE)
_UNIT = re.compile(r"\s*+(-|\([^\d\s()]{1,10}\))?\s*")
_TOTALS_LABEL = re.compile(
    r"((grand |sub)?tota(l|ls|le|al)|sum(me|a)?|gesamt(summe|ergebnis)?|итого|всего|[合总總][计計]|集計|합계)"
    r"( \([^()]*\)| (rows|tasks|questions|items|count))?",
    re.IGNORECASE,
)


class ErrorCell(str):
    """A worksheet cell that contains a formula error, such as #N/A."""


def read_delimited_records(path: Path, text: str, expected: ExpectedColumns, separators: str) -> list[TableRecord]:
    csv.field_size_limit(2**31 - 1)
    lines = list(split_lines(text))
    if directive := _SEPARATOR_DIRECTIVE.match(lines[0]):
        separators, lines[0] = directive[1], "\n"
    candidates = [
        HeaderCandidate(index, f"line {index + 1}", _split_line(line, separator), separator)
        for index, line in enumerate(lines[:HEADER_SEARCH_ROWS])
        for separator in separators
        if not _EMPTY_LINE.fullmatch(line)
    ]
    if not candidates:
        raise InputError(f"{path} has no header in its first {HEADER_SEARCH_ROWS} lines")
    try:
        header = find_header(candidates, expected)
        if len(lines[header.row_index]) > MAX_HEADER_LENGTH:
            raise InputError(f"{header.location}: the header exceeds {MAX_HEADER_LENGTH:,} characters")
        if not any(expected):
            header = _select_separator(header, candidates)
        return _build_records(header, _parse_rows(lines, header), expected)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=separator, skipinitialspace=True))


def _select_separator(header: HeaderCandidate, candidates: Sequence[HeaderCandidate]) -> HeaderCandidate:
    """With no expected columns, prefer the separator that gives the leading rows the same width."""
    rows = [candidate for candidate in candidates if candidate.row_index >= header.row_index]
    options = [
        option
        for option in rows
        if option.row_index == header.row_index
        and len(option.column_names) > 1
        and all(len(row.column_names) == len(option.column_names) for row in rows if row.separator == option.separator)
    ]
    # Tab-separated cells often contain commas, but cells rarely contain tabs.
    options = [option for option in options if option.separator == "\t"] or options
    if len(options) > 1:
        raise InputError(
            f"{header.location}: the separator could be {options[0].separator!r} or "
            f"{options[1].separator!r}; state it in a first line such as sep={options[1].separator}"
        )
    return options[0] if options else header


def _parse_rows(lines: list[str], header: HeaderCandidate) -> Iterator[tuple[str, list[str]]]:
    separator, body = header.separator, lines[header.row_index + 1 :]
    # A space after the separator is padding if the header has one, and content otherwise.
    is_padded = f"{separator} " in lines[header.row_index]
    reader = csv.reader(body, delimiter=separator, skipinitialspace=is_padded, strict=True)
    while (start := reader.line_num) < len(body):
        location = f"line {header.row_index + start + 2}"
        try:
            cells = next(reader)
        except csv.Error as error:
            raise InputError(
                f'{location}: a quoted value does not end properly; inside quotes, write " as ""'
            ) from error
        if separator == "\t" and _are_unquoted_rows(body[start : reader.line_num], len(header.column_names)):
            raise InputError(
                f'{location}: a value starts with " and continues over lines that look like rows; '
                'if the " is part of the text, enclose the value in quotes and write it as ""'
            )
        yield location, cells


def _are_unquoted_rows(lines: Sequence[str], column_count: int) -> bool:
    """Return whether the `lines` of one quoted row look like separate rows from a TSV writer that never quotes."""
    if len(lines) < 2 or column_count < 2:
        return False
    return all(line.count("\t") == column_count - 1 and line[0] != "\t" for line in lines if line.strip())


def read_workbook_records(path: Path, expected: ExpectedColumns) -> list[TableRecord]:
    """Read the only visible worksheet that has the expected columns."""
    tables, errors = {}, []
    for name, rows in _read_worksheets(path).items():
        located_rows = [(f"sheet {name!r}, row {number}", cells) for number, cells in enumerate(rows, 1)]
        candidates = [
            HeaderCandidate(index, location, cells)
            for index, (location, cells) in enumerate(located_rows[:HEADER_SEARCH_ROWS])
            if count_nonblank_cells(cells)
        ]
        try:
            if candidates:
                header = find_header(candidates, expected)
                tables[name] = header, located_rows[header.row_index + 1 :]
        except InputError as error:
            errors.append(str(error))
    # With no expected columns, single-column sheets after a wider first sheet are notes.
    widths = [count_nonblank_cells(header.column_names) for header, _ in tables.values()]
    if len(tables) > 1 and (any(expected) or widths[0] == 1 or max(widths[1:]) > 1):
        raise InputError(f"{path}: the sheets {list(tables)} could each be the table; hide all but one")
    if not tables:
        raise InputError(f"{path}, {'. '.join(errors[:3])}" if errors else f"{path} has no rows")
    header, body = next(iter(tables.values()))
    try:
        return _build_records(header, body, expected)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def _read_worksheets(path: Path) -> dict[str, list[list[str]]]:
    import python_calamine as calamine

    def format_cell(cell: Any) -> str:
        if isinstance(cell, calamine.CellError):
            return ErrorCell(cell.value)
        # Excel stores every number as a float.
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16 else cell)

    file, worksheets = BytesIO(read_bytes(path)), {}
    try:
        with zipfile.ZipFile(file) as archive:
            validate_size(path, sum(member.file_size for member in archive.infolist()))
        file.seek(0)
        workbook = calamine.load_workbook(file)
        for metadata in workbook.sheets_metadata:
            if metadata.visible == calamine.SheetVisibleEnum.Visible:
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                first_column = sheet.start[1] if sheet.start else 0
                worksheets[sheet.name] = [list(map(format_cell, row[first_column:])) for row in rows]
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, calamine.CalamineError) as error:
        raise InputError(f"{path} is not a complete, unencrypted .xlsx workbook: {error}") from error
    return worksheets


def _build_records(
    header: HeaderCandidate, rows: Iterable[tuple[str, list[str]]], expected: ExpectedColumns
) -> list[TableRecord]:
    names = [name.strip() for name in header.column_names]
    while names and not names[-1]:
        names.pop()
    column_names, column_count, records = tuple(names), len(names), list[TableRecord]()
    for location, cells in rows:
        if not any(map(str.strip, cells)):
            continue
        # A worksheet's cells cannot shift, so those to the right of its header are notes.
        has_extra_cells = any(map(str.strip, cells[column_count:])) and (header.separator or not any(expected))
        if has_extra_cells or len(cells) < column_count:
            message = f"{location}: {len(cells)} value(s) under {column_count} column(s)"
            if header.separator:
                message += f"; a value that holds {header.separator!r} or a line break needs double quotes"
            if not any(expected):
                message += f"; if {header.location} is a title, remove it"
            raise InputError(message)
        # With one column, only a byte-order mark distinguishes a concatenated file's header from a value.
        if (column_count > 1 or cells[0].startswith("\ufeff")) and all(map(_is_same_name, cells, names)):
            raise InputError(f"{location}: the header is repeated; remove the line")
        if not (records or any(expected)) and column_count > 1 and all(map(_UNIT.fullmatch, cells)):
            raise InputError(f"{location}: this looks like a row of units; remove it")
        records.append(TableRecord(location, column_names, cells[:column_count]))
    for index in range(max(1, len(records) - 3), len(records)):
        if _is_totals_row(records, index):
            raise InputError(
                f"{records[index].location}: this looks like a totals row; "
                "remove it or, if it is data, make it the first row"
            )
    return records


def _is_same_name(cell: str, name: str) -> bool:
    return len(cell) <= MAX_HEADER_LENGTH and normalize_column_name(cell) == normalize_column_name(name)


def _is_totals_row(records: Sequence[TableRecord], index: int) -> bool:
    """Detect a label such as "Total" with only numbers: one beside a blank, or a column's sum or count."""
    cells = [str(cell).strip() for cell in records[index].cells]
    numbers = {column: number for column, cell in enumerate(cells) if (number := _parse_number(cell))}
    labels = [cell for cell in cells if cell and _parse_number(cell) is None]
    if not labels or not _TOTALS_LABEL.fullmatch(labels[0].rstrip(": ")):
        return False
    if len(labels) > 1:  # Only a row count, such as "12 questions", may be beside the label.
        return all(re.fullmatch(rf"{index} \w+", label) for label in labels[1:])
    for column, number in numbers.items():
        values = (_parse_number(str(record.cells[column])) or 0 for record in islice(records, index))
        if "" in cells or number == index or math.isclose(number, sum(values), rel_tol=1e-3):
            return True
    return False


def _parse_number(cell: str) -> float | None:
    """Parse 1234.5, 1,234.5, 1.234,5 or 1 234,5, with any currency or percent sign."""
    digits = re.sub(r"[\s$€£¥%]|,(?=\d{3}(?!\d))|\.(?=.*,)", "", cell[:100])
    with suppress(ValueError):
        return float(digits.replace(",", "."))
    return None
