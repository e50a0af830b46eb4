"""Detects that the files of a served run have been replaced."""

import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxmem.memory.bank import Bank
from jaxmem.memory.records import StorageError


class RunUnavailableError(Exception):
    """The run is being replaced. The request had no effect and may be retried."""


class FileSignature(NamedTuple):
    inode: int
    size: int
    modified_ns: int


class _BankState(NamedTuple):
    signature: FileSignature | None
    last_row_ids: tuple[int, int]  # Of the append-only tables `revisions` and `episodes`.
    last_rows: list[tuple]


def get_file_signature(path: Path) -> FileSignature | None:
    """Return None if the file is missing."""
    try:
        file_stat = path.stat()
    except OSError:
        return None
    return FileSignature(file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns)


class RunMonitor:
    """Compares a run's files with `signatures`, which were read before loading and include the bank's.

    Every write appends to the bank. Any other change to its file, such as a backup that is copied over it,
    is a replacement.
    """

    def __init__(self, bank: Bank, signatures: Mapping[Path, FileSignature | None]) -> None:
        self._bank, self._signatures = bank, dict(signatures)
        signature = self._signatures.pop(bank.path)
        self._inode = signature and signature.inode
        self._state: _BankState | None = self._read_state()  # None after a replacement.

    def is_run_replaced(self) -> bool:
        is_changed = (get_file_signature(path) != signature for path, signature in self._signatures.items())
        return self.is_bank_replaced() or any(is_changed)

    def is_bank_replaced(self) -> bool:
        """Return whether the bank's file was replaced. Do not call it inside a transaction."""
        with self._bank.database.lock:
            previous, signature = self._state, get_file_signature(self._bank.path)
            if previous is None or signature is None or signature.inode != self._inode:
                self._state = None
            elif signature != previous.signature:
                self._state = self._read_appended_state(previous)
            return self._state is None

    def _read_appended_state(self, previous: _BankState) -> _BankState | None:
        """Return the current state if it extends `previous`."""
        try:
            # A copied file can have the same change counter, and SQLite would then keep its cached pages.
            self._bank.database.execute_sql("PRAGMA shrink_memory")
            state = self._read_state()
            is_appended = self._read_rows(previous.last_row_ids) == previous.last_rows
        except (StorageError, sqlite3.DatabaseError):  # The copy may be in progress.
            return None
        return state if is_appended and state.last_row_ids != previous.last_row_ids else None

    def _read_state(self) -> _BankState:
        execute_sql = self._bank.database.execute_sql
        execute_sql("BEGIN")  # The shared lock keeps the signature consistent with the rows.
        try:
            (row_ids,) = execute_sql("SELECT (SELECT max(rowid) FROM revisions), (SELECT max(id) FROM episodes)")
            return _BankState(get_file_signature(self._bank.path), row_ids, self._read_rows(row_ids))
        finally:
            execute_sql("COMMIT")

    def _read_rows(self, row_ids: tuple[int, int]) -> list[tuple]:
        execute_sql = self._bank.database.execute_sql
        return [
            *execute_sql("SELECT fingerprint FROM bank"),
            *execute_sql("SELECT * FROM revisions WHERE rowid = ?", row_ids[0]),
            *execute_sql("SELECT position, task, address FROM episodes WHERE id = ?", row_ids[1]),
        ]
