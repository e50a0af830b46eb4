"""The SQLite connection that a bank shares with its journal and overlays."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxmem.errors import InputError
from jaxmem.memory import schema


class Database:
    """A thread-safe connection with nested transactions, internal to this package."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file_signature = self._read_file_signature()
        self._connection, self.space = schema.open_connection(path)
        self.lock = threading.RLock()
        self._transaction_depth = 0

    def close(self) -> None:
        with self.lock:
            self._connection.close()

    def reconnect_if_changed(self) -> None:
        """Reopen the file if it was modified or replaced. SQLite's page cache can miss a restored backup."""
        with self.lock:
            if self._transaction_depth or (signature := self._read_file_signature()) == self._file_signature:
                return
            connection, space = schema.open_connection(self.path, verify_all=False)  # Runs after every write.
            if space != self.space:
                connection.close()
                raise InputError(f"{self.path} was replaced by a bank with another codebook; open it again")
            self._connection.close()
            self._connection, self._file_signature = connection, signature

    def verify_contents(self, display_name: object) -> None:
        with self.lock, schema.translate_sqlite_errors(self.path):
            schema.verify_contents(self._connection, display_name)

    def get_flat_index(self, sid: str | Sequence[int]) -> int:
        """Return the row-major index of `sid`, which the tables store in their `address` column."""
        return schema.codes_to_flat_index(self.space, self.space.parse_sid(sid))

    def execute_sql(self, sql: str, *values: object) -> list[Any]:
        with self.lock, schema.translate_sqlite_errors(self.path):
            # SQLite rolls back automatically on a full disk. The block's later writes must not autocommit.
            if self._transaction_depth and not self._connection.in_transaction:
                raise RuntimeError(f"an earlier error rolled back this transaction on {self.path}")
            return self._connection.execute(sql, values).fetchall()

    def select_column(self, sql: str, *values: object) -> list[Any]:
        """Return the values of a query that has one column."""
        return [value for (value,) in self.execute_sql(sql, *values)]

    def insert_row(self, table: str, *values: object) -> None:
        self.execute_sql(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", *values)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        with self.lock:
            is_nested = self._transaction_depth > 0
            # IMMEDIATE takes the write lock now. Two connections that read first would deadlock when both write.
            self.execute_sql("SAVEPOINT block" if is_nested else "BEGIN IMMEDIATE")
            self._transaction_depth += 1
            try:
                yield
                self.execute_sql("RELEASE block" if is_nested else "COMMIT")
            except BaseException:
                if not is_nested:
                    self._connection.rollback()
                elif self._connection.in_transaction:
                    self.execute_sql("ROLLBACK TO block")
                    self.execute_sql("RELEASE block")
                raise
            finally:
                self._transaction_depth -= 1

    def backup_to(self, path: Path) -> None:
        with self.lock:
            if self._transaction_depth:
                raise RuntimeError("a snapshot cannot be taken inside a transaction")
            with schema.create_database(path) as destination:
                self._connection.backup(destination)

    def _read_file_signature(self) -> tuple[int, int, int] | None:
        if not self.path.is_file():
            return None
        file_stat = self.path.stat()
        return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns
