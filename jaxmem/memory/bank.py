"""The bank: the current text at each SID, its revision history, and its source experiences.

The SQL column `address` holds a flat index: the row-major index of a SID's codes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Self

from jaxmem.errors import InputError
from jaxmem.memory import schema
from jaxmem.memory.database import Database
from jaxmem.memory.records import ConflictError, Entry, MissingEntryError, NewEntry, Revision, Source
from jaxmem.sid.space import Sid, SidSpace
from jaxmem.utils.atomic_io import temporary_path

__all__ = ["Bank", "ConflictError", "Entry", "MissingEntryError", "NewEntry", "Revision", "Source"]

SidLike = str | Sequence[int]

PAGE_SIZE = 1000


def validate_entry_text(space: SidSpace, sid: SidLike, text: str) -> None:
    """Reject whitespace-only `text`, which is neither a valid entry nor a deletion."""
    if text.isspace():
        sid_string = space.spell(space.parse_sid(sid))
        raise InputError(f"the text for {sid_string} is only white space; use empty text to delete the entry")


class Bank:
    """A versioned mapping from SID to text, stored in one SQLite file.

    Threads may share a Bank; each process must open its own. Every `sid` argument is a SID string or a tuple of
    codes. `len(bank)` is the number of entries, and `sid in bank` tests whether a SID is occupied. Any method raises
    InputError for an invalid SID, and StorageError if the disk is full or failing or the file is damaged, read-only
    or locked.

    Attributes:
        path: The bank file.
        space: The `SidSpace` of its SIDs.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.database = Database(self.path)
        self.space = self.database.space

    @classmethod
    def create(cls, path: str | Path, space: SidSpace, entries: Iterable[NewEntry] = ()) -> Self:
        """Create a bank atomically and open it.

        Args:
            path: The new file. An existing file is never replaced.
            space: The SID space.
            entries: The initial entries.

        Returns:
            The open bank.

        Raises:
            InputError: If `path` exists, a SID or source id is repeated, or a text is blank.
        """
        schema.build_bank(Path(path), space, entries)
        return cls(path)

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open an existing bank.

        Args:
            path: The bank file. It is never created.

        Returns:
            The open bank.

        Raises:
            InputError: If the file is missing, is not a bank, is truncated or has an unsupported format version.
        """
        return cls(path)

    def close(self) -> None:
        """Close the database connection."""
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.database.execute_sql("SELECT count(*) FROM entries")[0][0]

    def __contains__(self, sid: SidLike) -> bool:
        flat_index = self.database.get_flat_index(sid)
        return bool(self.database.execute_sql("SELECT 1 FROM entries WHERE address = ?", flat_index))

    @property
    def revision(self) -> int:
        """The number of writes since the bank was built, by any process."""
        return self.database.execute_sql("SELECT revision FROM bank")[0][0]

    @property
    def edited(self) -> bool:
        """Whether the bank has been written to since it was built."""
        return self.revision > 0

    def addresses(self) -> list[int]:
        """Return the row-major indices of the occupied SIDs, in ascending order."""
        return self.database.select_column("SELECT address FROM entries ORDER BY address")

    def get_entry_states(self, since: int | None = None) -> list[tuple[int, int, bool]]:
        """Return (flat index, version, whether the text derives from its sources) for each entry.

        If `since` is a bank revision, return only the SIDs written after it. Deleted entries then have version 0.
        """
        if since is None:
            sql = "SELECT address, version, has_sources FROM entries JOIN revisions USING (address, version)"
            return self.database.execute_sql(f"{sql} ORDER BY address")
        # Each write appends one row. SQLite takes `text` and `has_sources` from the row that max() selects.
        sql = """SELECT address, max(version) * (text != ''), has_sources FROM revisions NOT INDEXED
            WHERE rowid > (SELECT max(rowid) FROM revisions) - (SELECT revision FROM bank) + ?
            GROUP BY address ORDER BY address"""
        return self.database.execute_sql(sql, since)

    def get_used_flat_indices(self) -> list[int]:
        """Return the flat indices that hold or have ever held an entry."""
        return self.database.select_column("SELECT address FROM revisions WHERE version = 1")

    def get_written_flat_indices(self) -> list[int]:
        """Return the flat indices written since the build, most recent first."""
        return self.database.select_column(
            "SELECT address FROM revisions WHERE time IS NOT NULL GROUP BY address"
            " ORDER BY max(time) DESC, max(rowid) DESC"
        )

    def get_revision_text(self, flat_index: int, version: int) -> str:
        """Return the text of that version, or "" if there is no such version."""
        sql = "SELECT text FROM verified_revisions WHERE address = ? AND version = ?"
        rows = self.database.execute_sql(sql, flat_index, version)
        return rows[0][0] if rows else ""

    def get_added_sources(self) -> dict[str, str]:
        """Return the original text of each experience that was added after the build, by id."""
        return dict(self._select_source_texts("time IS NOT NULL"))

    def get(self, sid: SidLike) -> Entry:
        """Return the entry at a SID.

        Args:
            sid: The SID to read.

        Returns:
            The entry at its latest version.

        Raises:
            MissingEntryError: If `sid` is unoccupied.
        """
        entries = self._select_entries("address = ?", self.database.get_flat_index(sid))
        if not entries:
            raise MissingEntryError(f"{self.path} has no entry at {self._format_sid(sid)}")
        return entries[0]

    def slot(self, sid: SidLike) -> Entry:
        """Read a SID that may be unoccupied.

        Args:
            sid: The SID to read.

        Returns:
            The entry, with empty text if `sid` is unoccupied. Its version is the `expected_version` for a write.
        """
        return self.get_entry_at_version(self.database.get_flat_index(sid), self.version(sid))

    def get_entry_at_version(self, flat_index: int, version: int) -> Entry:
        """Return the entry as of `version`, with empty text if there is no such version."""
        sql = """SELECT revisions.text, id FROM verified_revisions AS revisions
            LEFT JOIN verified_sources AS sources ON has_sources AND sources.address = revisions.address
            WHERE revisions.address = ? AND version = ? ORDER BY position"""
        rows = self.database.execute_sql(sql, flat_index, version)
        return self._build_entry(flat_index, version, rows[0][0] if rows else "", rows)

    def find(self, source_id: str) -> Entry:
        """Find the entry that an input experience belongs to.

        Args:
            source_id: The experience's id.

        Returns:
            The entry whose sources include `source_id`.

        Raises:
            MissingEntryError: If no entry has that source.
        """
        entries = self._select_entries("address = (SELECT address FROM sources WHERE id = ?)", source_id)
        if not entries or source_id not in entries[0].sources:
            raise MissingEntryError(f"{self.path} has no entry with the source {source_id!r}")
        return entries[0]

    def get_source_sids(self) -> dict[str, Sid]:
        """Return the SID assigned to each input experience, even if that entry was later overwritten."""
        rows = self.database.execute_sql("SELECT id, address FROM verified_sources ORDER BY address, position")
        return {source_id: schema.flat_index_to_codes(self.space, flat_index) for source_id, flat_index in rows}

    def entries(self) -> Iterator[Entry]:
        """Yield all entries in SID order.

        Entries are read 1,000 at a time so that a slow reader blocks no writer. Concurrent writes may therefore be
        visible; iterate over a snapshot to read one fixed state.
        """
        last_index = -1
        while page := self._select_entries("address > ?", last_index):
            yield from page
            last_index = schema.codes_to_flat_index(self.space, page[-1].codes)

    def sources(self, sid: SidLike) -> list[Source]:
        """Return the source experiences of an entry.

        Args:
            sid: The entry's SID.

        Returns:
            The sources in input order, with their original texts.

        Raises:
            MissingEntryError: If `sid` is unoccupied.
        """
        if not self.get(sid).sources:
            return []
        rows = self._select_source_texts("address = ?", self.database.get_flat_index(sid))
        return [Source(source_id, text, self.get_source_tasks(source_id)) for source_id, text in rows]

    def get_source_tasks(self, source_id: str) -> tuple[str, ...]:
        """Return the identities of the tasks that an input experience came from."""
        rows = self.database.execute_sql("SELECT task FROM source_tasks WHERE source = ? ORDER BY rowid", source_id)
        return tuple(task for (task,) in rows)

    def history(self, sid: SidLike, first: int = 1, count: int = -1) -> list[Revision]:
        """Return the revisions of a SID.

        Args:
            sid: The SID to read.
            first: The first version to return.
            count: The maximum number of revisions, or -1 for all.

        Returns:
            The revisions, oldest first.
        """
        sql = """SELECT version, text, note, time FROM verified_revisions
            WHERE address = ? AND version >= ? ORDER BY version LIMIT ?"""
        rows = self.database.execute_sql(sql, self.database.get_flat_index(sid), first, count)
        return [Revision(*row) for row in rows]

    def version(self, sid: SidLike) -> int:
        """Return the latest version of a SID.

        Args:
            sid: The SID to read.

        Returns:
            The number of writes to `sid`, including deletions; 0 if it was never used.
        """
        flat_index = self.database.get_flat_index(sid)
        return self.database.execute_sql("SELECT max(version) FROM revisions WHERE address = ?", flat_index)[0][0] or 0

    def require_version(self, sid: SidLike, expected: int | None) -> int:
        """Check that a SID is at the expected version.

        Args:
            sid: The SID to check.
            expected: The expected version, or None to accept any.

        Returns:
            The latest version.

        Raises:
            ConflictError: If the latest version is not `expected`.
        """
        version = self.version(sid)
        if expected not in (None, version):
            raise ConflictError(f"{self._format_sid(sid)} in {self.path} is at version {version}, not {expected}")
        return version

    def put(self, sid: SidLike, text: str, *, expected_version: int | None = None, note: str = "") -> Entry:
        """Insert, revise or delete an entry.

        A revised entry keeps its sources. Text written to an unoccupied SID has none, even after a deletion.

        Args:
            sid: The SID to write.
            text: The new text. Empty text deletes the entry.
            expected_version: If set, write only if `sid` is still at this version.
            note: A comment to store with the revision.

        Returns:
            The entry at its new version.

        Raises:
            ConflictError: If `sid` is not at `expected_version`.
            MissingEntryError: If there is no entry to delete.
            InputError: If `text` is only whitespace.
        """
        validate_entry_text(self.space, sid, text)
        with self.transaction():
            version = self.require_version(sid, expected_version)
            if not text:
                self.get(sid)  # Raises if there is no entry to delete.
            return self._append_revision(sid, text, note, parent_version=version)

    def add(self, sid: SidLike, sources: Sequence[Source], *, note: str = "") -> Entry:
        """Insert an entry with source experiences at a SID that was never used.

        Args:
            sid: The SID to write.
            sources: The source experiences. The first one's text becomes the entry's text.
            note: A comment to store with the revision.

        Returns:
            The new entry.

        Raises:
            ConflictError: If `sid` has been used.
            InputError: If the text is blank or a source id exists already.
        """
        flat_index, text = self.database.get_flat_index(sid), sources[0].text
        if not text.strip():
            raise InputError(f"the experience {sources[0].id!r} has no text")
        with self.transaction():
            self.require_version(sid, 0)
            for source in sources:
                if self.database.execute_sql("SELECT 1 FROM sources WHERE id = ?", source.id):
                    raise InputError(f"{self.path} already has the experience {source.id!r}")
                distinct_text = None if source.text == text else source.text
                self.database.insert_row("sources", None, flat_index, source.id, distinct_text)
                for task in source.tasks:
                    self.database.insert_row("source_tasks", source.id, task)
            return self._append_revision(sid, text, note, parent_version=None)

    def revert(self, sid: SidLike, version: int, *, expected_version: int | None = None, note: str = "") -> Entry:
        """Restore the text and sources of an earlier version, as a new revision.

        Args:
            sid: The SID to write.
            version: The version to restore.
            expected_version: If set, write only if `sid` is still at this version.
            note: A comment to store with the revision.

        Returns:
            The entry at its new version.

        Raises:
            ConflictError: If `sid` is not at `expected_version`.
            InputError: If `version` does not exist.
        """
        with self.transaction():
            if not 1 <= version <= self.require_version(sid, expected_version):
                raise InputError(f"{self._format_sid(sid)} in {self.path} has no version {version}")
            revert_note = f"revert to version {version}" + (f": {note}" if note else "")
            text = self.get_revision_text(self.database.get_flat_index(sid), version)
            return self._append_revision(sid, text, revert_note, parent_version=version)

    def transaction(self) -> AbstractContextManager[None]:
        """Return a context manager that commits all of its block's writes or none.

        Transactions nest. Other writers wait for the outermost one, for up to 60 s.
        """
        return self.database.begin_transaction()

    def snapshot(self, path: str | Path) -> None:
        """Write a consistent copy of the bank.

        Args:
            path: The new file.

        Raises:
            InputError: If `path` exists.
            RuntimeError: If called inside a transaction.
        """
        self.database.backup_to(Path(path))

    @contextmanager
    def open_snapshot(self, adjacent_path: Path) -> Iterator["Bank"]:
        """Yield a temporary snapshot, stored next to `adjacent_path`, that can be read without blocking writers."""
        with temporary_path(adjacent_path) as snapshot_path:
            self.snapshot(snapshot_path)
            with Bank(snapshot_path) as snapshot:
                yield snapshot

    def _append_revision(self, sid: SidLike, text: str, note: str, parent_version: int | None) -> Entry:
        """Append a revision that inherits the sources of `parent_version`. None marks a new entry with sources."""
        flat_index, version = self.database.get_flat_index(sid), self.version(sid) + 1
        parent_sql = "SELECT 1 FROM revisions WHERE address = ? AND version = ? AND has_sources"
        has_sources = bool(text) and (
            parent_version is None or bool(self.database.execute_sql(parent_sql, flat_index, parent_version))
        )
        timestamp = datetime.now(UTC).isoformat(timespec="seconds")
        self.database.insert_row("revisions", flat_index, version, has_sources, timestamp, note, text)
        self.database.execute_sql("UPDATE bank SET revision = revision + 1")
        if not text:
            self.database.execute_sql("DELETE FROM entries WHERE address = ?", flat_index)
        else:
            self.database.execute_sql("REPLACE INTO entries VALUES (?, ?)", flat_index, version)
        return self.get_entry_at_version(flat_index, version)

    def _select_entries(self, condition: str, value: object) -> list[Entry]:
        """Return the first page of entries that match `condition`, in one statement for a consistent read."""
        sql = f"""SELECT page.address, version, revisions.text, sources.id
            FROM (SELECT * FROM entries WHERE {condition} ORDER BY address LIMIT {PAGE_SIZE}) AS page
            JOIN verified_revisions AS revisions USING (address, version)
            LEFT JOIN verified_sources AS sources ON has_sources AND sources.address = page.address
            ORDER BY page.address, position"""
        groups = groupby(self.database.execute_sql(sql, value), key=lambda row: row[:3])
        return [self._build_entry(flat_index, version, text, rows) for (flat_index, version, text), rows in groups]

    def _select_source_texts(self, condition: str, *values: object) -> list[tuple[str, str]]:
        """Return the (id, original text) of the sources that match `condition`, in input order."""
        sql = f"""SELECT id, coalesce(sources.text, revisions.text) FROM verified_sources AS sources
            JOIN verified_revisions AS revisions USING (address) WHERE {condition} AND version = 1 ORDER BY position"""
        return self.database.execute_sql(sql, *values)

    def _build_entry(self, flat_index: int, version: int, text: str, rows: Iterable[tuple]) -> Entry:
        """Build an entry from `rows`, whose last column is a source id or NULL."""
        codes = schema.flat_index_to_codes(self.space, flat_index)
        source_ids = tuple(row[-1] for row in rows if row[-1] is not None)
        return Entry(self.space.spell(codes), codes, text, version, source_ids)

    def _format_sid(self, sid: SidLike) -> str:
        return self.space.spell(self.space.parse_sid(sid))
