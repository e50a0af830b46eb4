"""Change tracking for data derived from a bank.

A revision number alone does not identify a state: a restored backup or a rolled-back transaction reuses it.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxmem.memory.bank import PAGE_SIZE, Bank

COMPARED_WRITE_COUNT = 32  # The number of most recent writes that identify a log position.


class LogPosition(NamedTuple):
    """A position in the write log of one bank file."""

    inode: int
    revision: int
    last_writes: list[tuple]


def get_log_position(bank: Bank, revision: int | None = None) -> LogPosition:
    """Return the position at `revision`, by default the latest."""
    revision = bank.revision if revision is None else revision
    sql = """SELECT * FROM revisions WHERE rowid <= (SELECT max(rowid) FROM revisions) - (SELECT revision FROM bank) + ?
        ORDER BY rowid DESC LIMIT ?"""
    last_writes = bank.database.execute_sql(sql, revision, COMPARED_WRITE_COUNT)
    return LogPosition(bank.path.stat().st_ino, revision, last_writes)


def get_common_revision(bank: Bank, position: LogPosition | None) -> int | None:
    """Return the revision of `position` if the bank's log still contains it, and otherwise None."""
    if position and position.revision <= bank.revision and get_log_position(bank, position.revision) == position:
        return position.revision
    return None


def hash_text(text: str) -> int:
    """Return a signed 64-bit digest."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def read_states(bank: Bank, since: int | None = None) -> Iterator[tuple[int, int, bool, int]]:
    """Yield the rows of `Bank.get_entry_states`, each followed by the digest of its text."""
    if since is not None:
        for flat_index, version, has_sources in bank.get_entry_states(since):
            yield flat_index, version, has_sources, hash_text(bank.get_revision_text(flat_index, version))
        return
    flat_index = -1
    sql = """SELECT address, version, has_sources, text FROM entries JOIN revisions USING (address, version)
        WHERE address > ? ORDER BY address LIMIT ?"""
    while page := bank.database.execute_sql(sql, flat_index, PAGE_SIZE):
        for flat_index, version, has_sources, text in page:
            yield flat_index, version, has_sources, hash_text(text)


def hash_contents(bank: Bank) -> str:
    """Return a digest of the current entries."""
    digest = hashlib.blake2b(digest_size=8)
    for state in read_states(bank):
        digest.update(repr(state).encode())
    return digest.hexdigest()
