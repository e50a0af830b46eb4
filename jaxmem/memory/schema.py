"""The bank's SQLite schema, and the creation, opening and verification of bank files."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from jaxmem.errors import InputError
from jaxmem.memory import row_checksums
from jaxmem.memory.records import NewEntry, StorageError
from jaxmem.sid.space import Sid, SidSpace
from jaxmem.utils.atomic_io import temporary_path

APPLICATION_ID = int.from_bytes(b"JXMB")
FORMAT_VERSION = 3
OLDEST_FORMAT_VERSION = 2  # Has no checksums. Such files are read and written without being upgraded.
# Larger files would be slow to open, so their rows are verified only when read.
MAX_BYTES_VERIFIED_ON_OPEN = 2**23
DAMAGED = "is truncated or damaged; restore it from a backup"
# Prefixes of SQLite errors that have no specific error code. jaxmem's queries cause none in a valid file.
_DAMAGE_MESSAGES = (
    "user-defined function raised",
    "Could not decode to UTF-8",
    "no such table",
    "no such column",
    "unsupported file format",
)
LOCK_TIMEOUT_SECONDS = 60
INSERT_BATCH_SIZE = 10_000

# An `address` is a SID's flat index. SQLite stores these statements in each bank, comments included.
CREATE_TABLES_SQL = """
CREATE TABLE bank (levels TEXT NOT NULL, fingerprint TEXT NOT NULL, revision INTEGER NOT NULL);
CREATE TABLE entries (address INTEGER PRIMARY KEY, version INTEGER NOT NULL);
CREATE TABLE revisions (
    address INTEGER NOT NULL,
    version INTEGER NOT NULL,
    has_sources INTEGER NOT NULL,  -- whether this text descends from the address's sources
    time TEXT,
    note TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE TABLE sources (
    position INTEGER PRIMARY KEY,
    address INTEGER NOT NULL,
    id TEXT NOT NULL,
    text TEXT  -- NULL where it equals the address's version 1
);
CREATE TABLE source_tasks (source TEXT NOT NULL, task TEXT NOT NULL);
CREATE INDEX source_tasks_by_source ON source_tasks (source);
CREATE TABLE episodes (
    id INTEGER PRIMARY KEY,
    stream TEXT NOT NULL,
    position INTEGER NOT NULL,
    score REAL,
    verdict INTEGER,
    operation TEXT NOT NULL,
    address INTEGER,
    version INTEGER,  -- NULL unless it wrote a revision
    task TEXT NOT NULL,  -- the long columns come last, so that reading the others skips them
    query TEXT NOT NULL,
    support TEXT NOT NULL,
    trajectory TEXT NOT NULL
);
CREATE UNIQUE INDEX episodes_by_position ON episodes (stream, position);
CREATE UNIQUE INDEX episodes_by_revision ON episodes (address, version);
CREATE TABLE reads (episode INTEGER NOT NULL, address INTEGER NOT NULL, version INTEGER NOT NULL);
CREATE INDEX reads_by_episode ON reads (episode);
CREATE UNIQUE INDEX reads_by_address ON reads (address, episode, version);
CREATE TABLE reverts (
    episode INTEGER NOT NULL,  -- whose verdict decided it
    address INTEGER NOT NULL,
    version INTEGER NOT NULL,
    restored INTEGER NOT NULL
);
CREATE UNIQUE INDEX reverts_by_revision ON reverts (address, version);
"""
# Created after a bulk insert into `revisions` and `sources`.
CREATE_INDEXES_SQL = """
CREATE UNIQUE INDEX revisions_by_address ON revisions (address, version);
CREATE UNIQUE INDEX sources_by_id ON sources (id);
CREATE INDEX sources_by_address ON sources (address);
"""


def codes_to_flat_index(space: SidSpace, codes: Sid) -> int:
    """Return the row-major index of a SID's codes."""
    flat_index = 0
    for code, size in zip(codes, space.levels, strict=True):
        flat_index = flat_index * size + code
    return flat_index


def flat_index_to_codes(space: SidSpace, flat_index: int) -> Sid:
    codes = []
    for size in reversed(space.levels):
        flat_index, code = divmod(flat_index, size)
        codes.append(code)
    return tuple(reversed(codes))


@contextmanager
def translate_sqlite_errors(path: Path) -> Iterator[None]:
    """Convert errors that a user can fix into an InputError that names `path`."""
    try:
        yield
    except UnicodeEncodeError as error:
        raise InputError(f"{path} cannot store text that is not valid Unicode: {error}") from error
    except UnicodeDecodeError as error:  # SQLite quotes a damaged schema in its own error message.
        raise StorageError(f"{path} {DAMAGED}") from error
    except sqlite3.DatabaseError as error:
        if str(error).startswith(_DAMAGE_MESSAGES):
            raise StorageError(f"{path} {DAMAGED}") from error
        reason = {
            sqlite3.SQLITE_NOTADB: "is not a jaxmem bank",
            sqlite3.SQLITE_CORRUPT: DAMAGED,
            sqlite3.SQLITE_CANTOPEN: "cannot be opened",
            sqlite3.SQLITE_READONLY: "is read-only, or its directory is",
            sqlite3.SQLITE_FULL: "was not changed: the disk is full",
            sqlite3.SQLITE_IOERR: "was not changed: the disk is full, over its quota or failing",
            sqlite3.SQLITE_BUSY: f"stayed locked by another connection for {LOCK_TIMEOUT_SECONDS} s",
        }.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
        if reason is None:
            raise
        raise StorageError(f"{path} {reason}") from error


@contextmanager
def create_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield an empty database, and move it to `path` if the block succeeds. An existing file is never replaced."""
    exists_error = InputError(f"{path} already exists, and a bank never replaces a file")
    if path.exists():
        raise exists_error
    with temporary_path(path) as staging_path:
        with closing(sqlite3.connect(staging_path)) as connection, translate_sqlite_errors(path):
            connection.execute("PRAGMA journal_mode = OFF")  # The file is discarded on failure.
            yield connection
        if path.exists():
            raise exists_error
        # SQLite would apply the leftover rollback journal of a deleted bank to the new file.
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        try:
            os.link(staging_path, path)  # Unlike a rename, this fails if another process created `path`.
        except FileExistsError:
            raise exists_error from None
        except OSError:  # The file system has no hard links.
            staging_path.rename(path)


def create_tables(connection: sqlite3.Connection, space: SidSpace, revision: int = 0) -> None:
    """Create the tables of an empty bank. The caller runs CREATE_INDEXES_SQL after inserting rows."""
    connection.executescript(
        f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; {CREATE_TABLES_SQL}"
        + row_checksums.CHECKSUM_TABLE
    )
    row_checksums.install_checksums(connection)
    connection.execute("INSERT INTO bank VALUES (?, ?, ?)", (json.dumps(space.levels), space.fingerprint, revision))


def build_bank(path: Path, space: SidSpace, entries: Iterable[NewEntry]) -> None:
    """Write a new bank. Equal inputs produce byte-identical files."""
    with create_database(path) as connection:
        create_tables(connection, space)
        indexed_entries = _validate_entries(space, entries)
        while batch := list(islice(indexed_entries, INSERT_BATCH_SIZE)):
            revisions = [(flat_index, entry.text) for flat_index, entry in batch]
            sources = [
                (flat_index, source.id, None if source.text == entry.text else source.text)
                for flat_index, entry in batch
                for source in entry.sources
            ]
            tasks = [(source.id, task) for _, entry in batch for source in entry.sources for task in source.tasks]
            connection.executemany("INSERT INTO revisions VALUES (?, 1, 1, NULL, '', ?)", revisions)
            connection.executemany("INSERT INTO sources VALUES (NULL, ?, ?, ?)", sources)
            connection.executemany("INSERT INTO source_tasks VALUES (?, ?)", tasks)
        # Indexing after the bulk insert is several times faster than updating the indexes for each row.
        connection.executescript(
            f"{CREATE_INDEXES_SQL} INSERT INTO entries SELECT address, version FROM revisions ORDER BY address;"
        )


def _validate_entries(space: SidSpace, entries: Iterable[NewEntry]) -> Iterator[tuple[int, NewEntry]]:
    occupied = bytearray(space.num_sids)
    source_ids: set[str] = set()
    for entry in entries:
        flat_index = codes_to_flat_index(space, space.parse_sid(entry.sid))
        if occupied[flat_index]:
            raise InputError(f"two entries have the SID {space.spell(entry.sid)}")
        if not entry.text.strip():
            raise InputError(f"the entry at {space.spell(entry.sid)} has no text")
        occupied[flat_index] = True
        for source in entry.sources:
            if source.id in source_ids:
                raise InputError(f"the source id {source.id!r} is used twice")
            source_ids.add(source.id)
        yield flat_index, entry


def open_connection(path: Path, *, verify_all: bool = True) -> tuple[sqlite3.Connection, SidSpace]:
    """Open an existing bank. With `verify_all`, a file up to MAX_BYTES_VERIFIED_ON_OPEN is fully verified."""
    if path.parts[:1] == ("gs:",):
        raise InputError(f"{path}: a bank must be on a local disk; copy it with `gcloud storage cp`")
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"there is no bank at {path}")
    with translate_sqlite_errors(path):
        uri = f"{path.resolve().as_uri()}?mode=rw"  # Never creates the file. Read-only if writing is denied.
        connection = sqlite3.connect(
            uri, uri=True, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            # Unlike WAL, the default rollback journal keeps a bank in one file that a read-only directory can hold.
            connection.execute("PRAGMA synchronous = EXTRA")
            with connection:
                connection.execute("BEGIN")  # Prevent writers from growing the file during the size check.
                return connection, _validate_file(connection, path, verify_all)
        except BaseException:
            connection.close()
            raise


def _validate_file(connection: sqlite3.Connection, path: Path, verify_all: bool) -> SidSpace:
    application_id, version, page_count, page_size = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version", "page_count", "page_size")
    )
    if application_id != APPLICATION_ID:
        raise InputError(f"{path} is not a jaxmem bank")
    if version < OLDEST_FORMAT_VERSION:
        raise InputError(
            f"{path} has bank format {version}, which is no longer supported; convert it with "
            "`jaxmem bank export` of jaxmem commit d0359d7, then `jaxmem bank import`"
        )
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has bank format {version} and this jaxmem reads format {FORMAT_VERSION}; upgrade jaxmem"
        )
    # SQLite notices missing pages, but pads a partial last page with zeros.
    if path.stat().st_size < page_count * page_size:
        raise StorageError(f"{path} {DAMAGED}")
    row_checksums.install_checksums(connection, has_checksums=version > OLDEST_FORMAT_VERSION)
    for table, columns in row_checksums.CHECKSUM_COLUMNS.items():
        connection.execute(f"SELECT {', '.join(columns.split())} FROM {table} LIMIT 0")
    if verify_all and page_count * page_size <= MAX_BYTES_VERIFIED_ON_OPEN:
        verify_contents(connection, path)
    else:
        _verify_checksums(connection, path, ["bank"])
    try:
        levels, fingerprint = connection.execute("SELECT levels, fingerprint FROM bank").fetchone()
        return SidSpace(tuple(json.loads(levels)), fingerprint)
    except (ValueError, TypeError) as error:
        raise StorageError(f"{path} {DAMAGED}") from error


def verify_contents(connection: sqlite3.Connection, display_name: object) -> None:
    """Check every page and every row's checksum. `display_name` identifies the file in the error."""
    if connection.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
        raise StorageError(f"{display_name} {DAMAGED}")
    _verify_checksums(connection, display_name, row_checksums.CHECKSUM_COLUMNS)


def _verify_checksums(connection: sqlite3.Connection, display_name: object, tables: Iterable[str]) -> None:
    if connection.execute("PRAGMA user_version").fetchone()[0] == OLDEST_FORMAT_VERSION:
        return
    for table in tables:
        if connection.execute(row_checksums.build_mismatch_query(table)).fetchone()[0]:
            raise StorageError(f"{display_name} {DAMAGED} (the table {table} differs from its checksums)")
