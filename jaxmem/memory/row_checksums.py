"""A checksum for each row of a bank. SQLite checks only its own structure, and cannot detect altered text.

Triggers update the checksums in the transaction of each write. Texts are read through the `verified_*` views.
"""

import sqlite3
from typing import NoReturn

import xxhash

CHECKSUM_TABLE = """
CREATE TABLE checksums (
    table_index INTEGER NOT NULL, row_id INTEGER NOT NULL, value INTEGER NOT NULL,
    PRIMARY KEY (table_index, row_id)
) WITHOUT ROWID;
"""
# Part of the storage format: the order of tables gives `table_index`, and that of columns the hashed bytes.
CHECKSUM_COLUMNS = {
    "bank": "levels fingerprint revision",
    "entries": "address version",
    "revisions": "address version has_sources time note text",
    "sources": "position address id text",
    "source_tasks": "source task",
    "episodes": "id stream position score verdict operation address version task query support trajectory",
    "reads": "episode address version",
    "reverts": "episode address version restored",
}
# For each view, the column whose evaluation verifies the whole row.
_VERIFYING_COLUMNS = {"revisions": "text", "sources": "id", "episodes": "trajectory"}


def install_checksums(connection: sqlite3.Connection, *, has_checksums: bool = True) -> None:
    """Create the connection's functions, triggers and views. Without `has_checksums` views verify nothing."""
    connection.create_function("xxh32", 1, xxhash.xxh32_intdigest, deterministic=True)
    # SQLite's own conversion of a float to text depends on its version.
    connection.create_function("format_float", 1, repr, deterministic=True)
    connection.create_function("raise_damaged", 0, _raise_damaged)
    for table, verifying_column in _VERIFYING_COLUMNS.items():
        condition = _build_match_condition(table) if has_checksums else "1"
        columns = (
            f"CASE WHEN {condition} THEN {name} ELSE raise_damaged() END AS {name}"
            if name == verifying_column
            else name
            for name in CHECKSUM_COLUMNS[table].split()
        )
        connection.execute(f"CREATE TEMP VIEW verified_{table} AS SELECT {', '.join(columns)} FROM {table}")
    for table_index, table in enumerate(CHECKSUM_COLUMNS if has_checksums else ()):
        write_sql = f"REPLACE INTO checksums VALUES ({table_index}, NEW.rowid, {_build_checksum(table, 'NEW')})"
        delete_sql = f"DELETE FROM checksums WHERE table_index = {table_index} AND row_id = OLD.rowid"
        for event, statement in (("INSERT", write_sql), ("UPDATE", write_sql), ("DELETE", delete_sql)):
            trigger = f"{table}_{event} AFTER {event} ON main.{table}"
            connection.execute(f"CREATE TEMP TRIGGER {trigger} BEGIN {statement}; END")


def build_mismatch_query(table: str) -> str:
    """Return a query that gives 1 if a row of `table` was altered, lost or added, and otherwise 0."""
    return f"""SELECT EXISTS (SELECT 1 FROM {table} WHERE NOT {_build_match_condition(table)})
        OR (SELECT count(*) FROM {table})
        != (SELECT count(*) FROM checksums WHERE table_index = {list(CHECKSUM_COLUMNS).index(table)})"""


def _build_match_condition(table: str) -> str:
    key = f"table_index = {list(CHECKSUM_COLUMNS).index(table)} AND row_id = {table}.rowid"
    return f"({_build_checksum(table, table)} IS (SELECT value FROM checksums WHERE {key}))"


def _build_checksum(table: str, row: str) -> str:
    fields = (
        f"format_float({row}.score)" if name == "score" else f"typeof({row}.{name}) || coalesce({row}.{name}, '')"
        for name in CHECKSUM_COLUMNS[table].split()
    )
    return f"xxh32(CAST({' || '.join(fields)} AS BLOB))"


def _raise_damaged() -> NoReturn:
    raise ValueError("a row differs from its checksum")
