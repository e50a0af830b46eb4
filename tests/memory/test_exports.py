"""JSON Lines and skill exports, backups and integrity checks."""

import json
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import yaml
from markdown_it import MarkdownIt

from jaxmem.memory.bank import Bank
from tests import adversarial_texts


@pytest.fixture
def bank(tmp_path):
    with adversarial_texts.create_bank(tmp_path / "bank.sqlite") as bank:
        yield bank


@pytest.fixture
def jsonl_path(bank, command, tmp_path):
    assert command("bank", "export", tmp_path, "--out", tmp_path / "bank.jsonl")[0] == 0
    return tmp_path / "bank.jsonl"


def dump_rows(path):
    with closing(sqlite3.connect(path)) as connection:
        # Checksums are keyed by row id, which depends on the order of writes.
        statements = sorted(line for line in connection.iterdump() if not line.startswith('INSERT INTO "checksums"'))
        return statements, connection.execute("SELECT hex(text) FROM revisions ORDER BY 1").fetchall()


def test_jsonl_round_trip_with_bom_and_crlf(bank, jsonl_path, command, tmp_path):
    jsonl_path.write_bytes(b"\xef\xbb\xbf" + jsonl_path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert command("bank", "import", jsonl_path, "--out", tmp_path / "back.sqlite")[0] == 0
    assert dump_rows(tmp_path / "back.sqlite") == dump_rows(bank.path)
    for arguments in (("import", jsonl_path, "--out", bank.path), ("export", bank.path, "--out", jsonl_path)):
        status, _, error = command("bank", *arguments)
        assert status == 2 and "already exists" in error


@pytest.mark.parametrize(
    ("corrupt_records", "message"),
    [
        (lambda rows: rows.pop(), "after its header, but the header declares"),
        (lambda rows: rows.pop(0), "jaxmem bank build"),
        (lambda rows: rows.append(rows[1]), "duplicate SID"),
        (lambda rows: rows[0].update(format=2), "format 2 needs a newer jaxmem"),
        (lambda rows: rows[2].update(text="edited"), "line 3: 'text' differs from the last revision"),
        (lambda rows: rows[2].update(sid="<SID_L1_9>"), "line 3: .* is not a SID"),
        (lambda rows: rows[2].pop("history"), "line 3: entry.history: Field required"),
        (lambda rows: rows[2]["history"].pop(1), "has a gap in its history"),
    ],
)
def test_invalid_jsonl_is_rejected_without_output(jsonl_path, command, tmp_path, corrupt_records, message):
    corrupt_records(records := list(map(json.loads, jsonl_path.read_text().splitlines())))
    jsonl_path.write_text("\n".join(map(json.dumps, records)))
    status, _, error = command("bank", "import", jsonl_path, "--out", tmp_path / "new" / "back.sqlite")
    assert status == 2 and str(jsonl_path) in error and re.search(message, error)
    assert not list(tmp_path.glob("new/*"))


def test_skills_are_valid_and_escape_markup(bank, command, tmp_path):
    output_directory = tmp_path / "deep" / "skills"
    assert command("bank", "export", bank.path, "--format", "skills", "--out", output_directory)[0] == 0
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path != bank.path]
    assert len(files) == len(bank) and all(path.parent.parent == output_directory for path in files)
    for path in files:
        _, front_matter, body = path.read_bytes().decode().split("---", 2)
        fields = yaml.safe_load(front_matter)
        assert list(fields) == ["name", "description", "metadata"] and fields["name"] == path.parent.name
        assert re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", fields["name"]) and len(fields["name"]) <= 64
        assert 0 < len(fields["description"]) <= 1024 and "<" not in fields["description"]
        assert "!`" not in front_matter + body and "```!" not in front_matter + body
        blocks = [token.type for token in MarkdownIt().parse(body)]
        assert blocks == ["paragraph_open", "inline", "paragraph_close", "fence"]
        text = bank.get(tuple(map(int, fields["metadata"]["sid"].split("-")))).text
        assert text.replace("!`", "! `").replace("```!", "``` !") in body


def test_backup_is_consistent_during_concurrent_writes(bank, command, tmp_path):
    stop_event = threading.Event()

    def write_in_pairs():
        while not stop_event.wait(0.001):
            with bank.transaction():
                for sid in ((0, 0), (1, 0)):
                    bank.put(sid, f"pair {bank.version(sid)}" * 500)

    (writer := threading.Thread(target=write_in_pairs)).start()
    try:
        statuses = [command("bank", "backup", bank.path, "--out", tmp_path / f"{index}.copy")[0] for index in range(8)]
    finally:
        stop_event.set()
        writer.join()
    assert statuses == [0] * 8
    for index in range(8):
        with Bank.open(tmp_path / f"{index}.copy") as backup:
            assert backup.version((0, 0)) == backup.version((1, 0))


@pytest.mark.parametrize(
    ("corruption_sql", "message"),
    [
        ("DELETE FROM entries WHERE address = 1", "<SID_L1_0><SID_L2_1> does not hold its latest text"),
        ("DELETE FROM revisions WHERE address = 1 AND version = 2", "gap"),
        ("INSERT INTO entries VALUES (11, 1)", "has no history"),
        ("UPDATE reads SET version = 9 WHERE episode = 1", "lacks a version"),
        ("DELETE FROM episodes WHERE id = 1", "episode that is missing"),
        ("UPDATE bank SET revision = 0", "revision counter"),
    ],
)
def test_check_reports_inconsistency(bank, command, corruption_sql, message):
    assert command("bank", "check", bank.path)[0] == 0
    bank.database.execute_sql(corruption_sql)
    status, _, error = command("bank", "check", bank.path)
    assert status == 2 and message in error


def test_check_detects_overwritten_page(bank, command):
    ((page,),) = bank.database.execute_sql("SELECT rootpage FROM sqlite_master WHERE name = 'sources_by_id'")
    with bank.path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    status, _, error = command("bank", "check", bank.path)
    assert status == 2 and "damaged" in error


@pytest.mark.parametrize("line", ["put BANK <SID_L1_0><SID_L2_0> LONG", "backup BANK --out copy"])
def test_full_disk_reports_one_line_and_preserves_bank(bank, tmp_path, line):
    expected_rows, max_file_bytes = dump_rows(bank.path), bank.path.stat().st_size - 4096 * ("backup" in line)
    limits = max_file_bytes, max_file_bytes
    script = f"import resource, jaxmem.cli; resource.setrlimit(resource.RLIMIT_FSIZE, {limits}); jaxmem.cli.main()"
    arguments = line.replace("BANK", str(bank.path)).replace("LONG", "x" * 100_000).split()
    process = subprocess.run(
        [sys.executable, "-c", script, "bank", *arguments], capture_output=True, text=True, cwd=tmp_path
    )
    assert process.returncode == 2 and "the disk is full" in process.stderr and process.stderr.count("\n") == 1
    assert dump_rows(bank.path) == expected_rows and list(tmp_path.iterdir()) == [bank.path]
