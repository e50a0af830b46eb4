"""The bank file: atomic creation, corruption, concurrent writers and crashes."""

import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank, NewEntry, Source
from jaxmem.memory.journal import Journal, Played
from jaxmem.sid.space import SidSpace

SPACE = SidSpace((8, 8))
ENTRIES = [NewEntry(divmod(index, 8), "0", [Source(str(index), "original " * 50)]) for index in range(40)]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a bank?#%41.sqlite"
    Bank.create(path, SPACE, ENTRIES).close()
    return path


def start_process(path, script):
    """Run `script` in another process, with the bank open as `bank`."""
    preamble = "import sys, time\nfrom jaxmem.memory.bank import Bank\nbank = Bank.open(sys.argv[1])\n"
    return subprocess.Popen([sys.executable, "-uc", preamble + script, path], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("invalid_entry", "message"),
    [
        (NewEntry((0, 0), "x"), "two entries have the SID"),
        (NewEntry((7, 7), "x", [Source("3", "x")]), "'3' is used twice"),
        (NewEntry((7, 7), " "), "has no text"),
        (NewEntry((8, 0), "x"), "not a SID"),
    ],
)
def test_failed_create_leaves_no_file(tmp_path, invalid_entry, message):
    with pytest.raises(InputError, match=message):
        Bank.create(tmp_path / "bank.sqlite", SPACE, [*ENTRIES, invalid_entry])
    assert list(tmp_path.iterdir()) == []


def test_create_preserves_concurrently_created_file(tmp_path):
    path = tmp_path / "bank.sqlite"

    def generate_entries():
        path.write_text("mine")
        yield from ENTRIES

    with pytest.raises(InputError, match="already exists"):
        Bank.create(path, SPACE, generate_entries())
    assert path.read_text() == "mine"


def test_create_is_deterministic(path, tmp_path):
    Bank.create(tmp_path / "again.sqlite", SPACE, ENTRIES).close()
    assert (tmp_path / "again.sqlite").read_bytes() == path.read_bytes()


def test_open_never_creates(tmp_path):
    with pytest.raises(InputError, match=r"no bank at .*absent\.sqlite"):
        Bank.open(tmp_path / "absent.sqlite")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("pragma", "message"), [("application_id = 0", "not a jaxmem bank"), ("user_version = 4", "format 4")]
)
def test_foreign_or_newer_database_is_rejected(path, pragma, message):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA {pragma}")
    with pytest.raises(InputError, match=message):
        Bank.open(path)


def test_read_only_connection_reads_journal_and_rejects_writes(path):
    with Bank.open(path) as bank:
        bank.database.execute_sql("PRAGMA query_only = ON")  # Unlike file permissions, this also applies to root.
        journal = Journal(bank)
        assert (journal.cursor("online"), journal.revisions(), journal.reverts()) == (0, 0, [])
        with pytest.raises(InputError, match="read-only"):
            journal.record(Played("online", 0, "task", "query", "steps", "hint", [], 1.0, True))


def test_truncation_at_any_size_is_rejected(path):
    content = path.read_bytes()
    for size in [0, 1, 16, 99, 100, *range(512, len(content), 512), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"sqlite is (truncated|not a jaxmem bank)"):
            Bank.open(path)


def test_edited_bank_is_a_single_movable_file(path, tmp_path):
    with Bank.open(path) as bank:
        bank.put((0, 0), "edited")
    assert list(tmp_path.iterdir()) == [path]
    with Bank.open(path.rename(tmp_path / "moved")) as bank:
        assert bank.get((0, 0)).text == "edited"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_read_only_directory_allows_only_reads(path, tmp_path):
    path.chmod(0o444)
    tmp_path.chmod(0o555)
    try:
        if os.access(path, os.W_OK):
            pytest.skip("permissions are not enforced for this user")
        with Bank.open(path) as bank:
            assert len(bank) == len(ENTRIES)
            with pytest.raises(InputError, match="read-only"):
                bank.put((0, 0), "x")
    finally:
        tmp_path.chmod(0o755)


def test_concurrent_writers_lose_no_update(path):
    script = """
print("ready")
for _ in range(20):
    with bank.transaction():
        bank.put((0, 0), str(int(bank.get((0, 0)).text) + 1))
"""

    def increment_counter(_):
        with bank.transaction():
            bank.put((0, 0), str(int(bank.get((0, 0)).text) + 1))

    with Bank.open(path) as bank, start_process(path, script) as first, start_process(path, script) as second:
        first.stdout.readline()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(increment_counter, range(40)))
        assert (first.wait(), second.wait()) == (0, 0)
        assert bank.get((0, 0)).text == "80"


def test_kill_preserves_only_committed_writes(path):
    # The open transaction exceeds SQLite's page cache, so part of it is on disk when the process is killed.
    script = """
for n in range(5):
    bank.put((0, 0), f"write {n}")
with bank.transaction():
    bank.put((0, 0), "x" * 8_000_000)
    print("midway")
    time.sleep(60)
"""
    with start_process(path, script) as writer:
        assert writer.stdout.readline() == "midway\n"
        writer.kill()
    assert path.stat().st_size > 1_000_000
    with Bank.open(path) as bank:
        assert [revision.text for revision in bank.history((0, 0))] == ["0", *(f"write {index}" for index in range(5))]


def test_bank_imports_neither_jax_nor_numpy(path):
    with start_process(path, "print(sorted({'jax', 'numpy'} & set(sys.modules)))") as process:
        assert process.stdout.read() == "[]\n"
