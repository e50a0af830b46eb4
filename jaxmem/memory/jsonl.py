"""Lossless export and import of a bank as JSON Lines: a header, then entries, episodes and automatic reverts."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from jaxmem.errors import InputError, validate_format_version
from jaxmem.memory import schema
from jaxmem.memory.bank import Bank
from jaxmem.memory.integrity import check_integrity
from jaxmem.memory.journal import Journal
from jaxmem.sid.space import SidSpace
from jaxmem.text.file_readers import read_text, split_lines
from jaxmem.utils.atomic_io import atomic_write, temporary_path

JSONL_FORMAT_VERSION = 1

NonNegativeInt64 = Annotated[int, Field(ge=0, lt=2**63)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Header(_StrictModel):
    type: Literal["bank"] = "bank"
    format: int = JSONL_FORMAT_VERSION
    levels: tuple[int, ...]
    fingerprint: str
    revision: NonNegativeInt64
    lines: NonNegativeInt64  # The number of lines after the header, to detect truncation.


class _Source(_StrictModel):
    position: NonNegativeInt64  # The order among all of the bank's sources.
    id: str
    text: str
    tasks: list[str]


class _Revision(_StrictModel):
    version: NonNegativeInt64
    text: str
    note: str
    time: str | None
    has_sources: bool


class _Entry(_StrictModel):
    type: Literal["entry"] = "entry"
    sid: str
    text: str
    sources: list[_Source]
    history: Annotated[list[_Revision], Field(min_length=1)]


class _Episode(_StrictModel):
    type: Literal["episode"] = "episode"
    id: NonNegativeInt64
    stream: str
    position: NonNegativeInt64
    score: float | None
    verdict: bool | None
    operation: Literal["insert", "revise", "keep", "delete", "none"]
    sid: str | None
    version: NonNegativeInt64 | None
    task: str
    query: str
    support: str
    trajectory: str
    reads: list[tuple[str, NonNegativeInt64]]


class _Revert(_StrictModel):
    type: Literal["revert"] = "revert"
    episode: NonNegativeInt64
    sid: str
    version: NonNegativeInt64
    restored: NonNegativeInt64


JsonlRecord = _Entry | _Episode | _Revert
_RECORD_ADAPTER = TypeAdapter[JsonlRecord](Annotated[JsonlRecord, Field(discriminator="type")])


def export_bank_jsonl(bank: Bank, output_path: Path) -> None:
    """Write a consistent snapshot of `bank` to a new file."""
    if output_path.exists():
        raise InputError(f"{output_path} already exists; an export never overwrites files")
    if output_path.suffix.lower() != ".jsonl":
        raise InputError(f"{output_path}: the output file's name must end in .jsonl")
    check_integrity(bank)
    with (
        atomic_write(output_path) as staging_path,
        bank.open_snapshot(output_path) as snapshot,
        staging_path.open("w", encoding="utf-8") as file,
    ):
        journal, space, used_indices = Journal(snapshot), snapshot.space, sorted(snapshot.get_used_flat_indices())
        line_count = len(used_indices) + sum(map(journal.cursor, journal.streams())) + len(journal.reverts())
        header = _Header(
            levels=space.levels, fingerprint=space.fingerprint, revision=snapshot.revision, lines=line_count
        )
        entries = (_build_entry_record(snapshot, flat_index) for flat_index in used_indices)
        for record in chain([header], entries, _iterate_journal_records(snapshot)):
            file.write(json.dumps(record.model_dump()) + "\n")


def import_bank_jsonl(path: Path, output_path: Path) -> None:
    """Atomically create the bank `output_path` from the JSON Lines export at `path`."""
    if output_path.exists():
        raise InputError(f"{output_path} already exists, and a bank never replaces a file")
    lines = ((line_number, line) for line_number, line in enumerate(split_lines(read_text(path)), 1) if line.strip())
    header = _parse_header(path, next(lines)[1])
    space, line_count = SidSpace(header.levels, header.fingerprint), 0
    with temporary_path(output_path) as staging_path:
        with closing(sqlite3.connect(staging_path)) as connection, schema.translate_sqlite_errors(output_path):
            schema.create_tables(connection, space, header.revision)
            connection.executescript(schema.CREATE_INDEXES_SQL)
            for line_number, line in lines:
                line_count += 1
                try:
                    _insert_record(connection, space, _RECORD_ADAPTER.validate_json(line))
                except (ValidationError, InputError, sqlite3.IntegrityError) as error:
                    raise InputError(f"{path}, line {line_number}: {_describe_error(error)}") from error
            connection.commit()
        if line_count != header.lines:
            raise InputError(
                f"{path} has {line_count:,} lines after its header, but the header declares {header.lines:,}"
            )
        with Bank.open(staging_path) as bank:
            check_integrity(bank, path)
            bank.snapshot(output_path)


def _build_entry_record(bank: Bank, flat_index: int) -> _Entry:
    sql = "SELECT version, text, note, time, has_sources FROM revisions WHERE address = ? ORDER BY version"
    rows = bank.database.execute_sql(sql, flat_index)
    history = [_Revision(**dict(zip(_Revision.model_fields, row, strict=True))) for row in rows]
    sql = "SELECT position, id, coalesce(text, ?) FROM sources WHERE address = ? ORDER BY position"
    sources = [
        _Source(position=position, id=source_id, text=text, tasks=list(bank.get_source_tasks(source_id)))
        for position, source_id, text in bank.database.execute_sql(sql, history[0].text, flat_index)
    ]
    sid = bank.space.spell(schema.flat_index_to_codes(bank.space, flat_index))
    return _Entry(sid=sid, text=history[-1].text, sources=sources, history=history)


def _iterate_journal_records(bank: Bank) -> Iterator[JsonlRecord]:
    journal, format_sid = Journal(bank), bank.space.spell
    for record in journal.episodes():
        reads = [(format_sid(sid), version) for sid, version in record.played.reads]
        sid = None if record.address is None else format_sid(record.address)
        fields = {"id": record.id, "operation": record.operation, "sid": sid, "version": record.version, "reads": reads}
        yield _Episode.model_validate(asdict(record.played) | fields)
    for revert in journal.reverts():
        sid = format_sid(revert.address)
        yield _Revert(episode=revert.episode, sid=sid, version=revert.version, restored=revert.restored)


def _parse_header(path: Path, line: str) -> _Header:
    try:
        fields = dict(json.loads(line))
    except (ValueError, TypeError):
        fields = {}
    if fields.get("type") != "bank":
        raise InputError(
            f"{path} does not start with the header that `jaxmem bank export` writes; "
            "for a table of experiences, use `jaxmem bank build`"
        )
    validate_format_version(path, fields.get("format"), JSONL_FORMAT_VERSION)
    try:
        return _Header.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{path}, the header: {_describe_error(error)}") from error


def _insert_record(connection: sqlite3.Connection, space: SidSpace, record: JsonlRecord) -> None:
    def parse_flat_index(sid: str) -> int:
        return schema.codes_to_flat_index(space, space.parse_sid(sid))

    def insert_row(table: str, *values: object) -> None:
        connection.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values)

    flat_index = None if record.sid is None else parse_flat_index(record.sid)
    if isinstance(record, _Revert):
        insert_row("reverts", record.episode, flat_index, record.version, record.restored)
    elif isinstance(record, _Episode):
        outcome = record.score, record.verdict, record.operation, flat_index, record.version
        texts = record.task, record.query, record.support, record.trajectory
        insert_row("episodes", record.id, record.stream, record.position, *outcome, *texts)
        for sid, version in record.reads:
            insert_row("reads", record.id, parse_flat_index(sid), version)
    else:
        if record.text != record.history[-1].text:
            raise InputError("'text' differs from the last revision in 'history'; edit texts with `jaxmem bank put`")
        for revision in record.history:
            columns = revision.version, revision.has_sources, revision.time, revision.note, revision.text
            insert_row("revisions", flat_index, *columns)
        if record.text:
            insert_row("entries", flat_index, record.history[-1].version)
        for source in record.sources:
            distinct_text = None if source.text == record.history[0].text else source.text
            insert_row("sources", source.position, flat_index, source.id, distinct_text)
            for task in source.tasks:
                insert_row("source_tasks", source.id, task)


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        return ": ".join(filter(None, [".".join(map(str, first_error["loc"])), first_error["msg"]]))
    return "duplicate SID, source or episode" if isinstance(error, sqlite3.Error) else str(error)
