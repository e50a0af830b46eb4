"""Replacing the bank's file while the service is running."""

import shutil

import pytest
from starlette.testclient import TestClient

from jaxmem.memory.bank import Bank, NewEntry, Source
from jaxmem.serve.http import create_http_app
from tests.serve import doubles
from tests.serve.doubles import CACHE, DISK
from tests.serve.test_http import post_operation

REPLACEMENTS = [shutil.move, shutil.copyfile, shutil.copy2]


@pytest.mark.parametrize("replace_file", REPLACEMENTS)
@pytest.mark.parametrize("backup_write_count", [0, 1, 2])
def test_restored_backup_is_served_and_written(http, bank, tmp_path, replace_file, backup_write_count):
    shutil.copyfile(bank.path, backup_path := tmp_path / "backup")
    post_operation(http, "write", sid=DISK, text="Lost text.", expected_version=1)
    assert post_operation(http, "recall", query="disk")["guidance"] == "Lost text."
    with Bank.open(backup_path) as backup:
        for index in range(backup_write_count):
            backup.put(DISK, f"Backup {index}.")
        expected = backup.get(DISK)
    replace_file(backup_path, bank.path)
    assert post_operation(http, "recall", query="disk")["guidance"] == expected.text
    post_operation(http, "write", sid=DISK, text="New text.", expected_version=expected.version)
    with Bank.open(bank.path) as restored:
        assert [revision.text for revision in restored.history(DISK)[-2:]] == [expected.text, "New text."]


def test_rebuilt_bank_with_an_identical_header_is_served(http, bank, tmp_path):
    assert post_operation(http, "read", sid=DISK)["text"] == "About the disk."
    texts = {"disk": "About the DISK.", "cache": "About the cache."}
    entries = [NewEntry(doubles.WORDS[word], text, [Source(word, text)]) for word, text in texts.items()]
    Bank.create(tmp_path / "rebuilt", doubles.SPACE, entries).close()
    shutil.copyfile(tmp_path / "rebuilt", bank.path)
    assert post_operation(http, "read", sid=DISK)["text"] == "About the DISK."


@pytest.mark.parametrize("corrupt_file", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_service_is_unavailable_until_the_bank_is_back(http, bank, corrupt_file):
    contents = bank.path.read_bytes()
    corrupt_file(bank.path)
    post_operation(http, "read", 503, sid=DISK)
    post_operation(http, "write", 503, sid=DISK, text="New text.", expected_version=1)
    assert http.get("/health").status_code == 503
    bank.path.write_bytes(contents)
    assert post_operation(http, "read", sid=DISK)["version"] == 1


@pytest.mark.parametrize("replace_file", REPLACEMENTS)
def test_write_generated_for_a_replaced_bank_is_not_committed(bank, tmp_path, replace_file):
    bank.snapshot(backup_path := tmp_path / "backup")
    bank.put(DISK, "Lost text.")

    def restore_while_writing(episodes, banks):
        writes = doubles.append_last_word(episodes, banks)
        if backup_path.exists():
            replace_file(backup_path, bank.path)
            backup_path.unlink(missing_ok=True)
        return writes

    with TestClient(create_http_app(doubles.create_service(bank, restore_while_writing)), "http://127.0.0.1") as http:
        post_operation(http, "record", 503, query="disk", trajectory="> rotate")
        assert (
            post_operation(http, "record", query="disk", trajectory="> rotate")["entry"]["text"]
            == "About the disk. rotate"
        )


def test_writes_of_another_connection_cause_no_reload(bank):
    opened_banks = []
    service = doubles.create_service(
        bank, create_retrieval_backend=lambda bank: opened_banks.append(bank) or doubles.FirstWordBackend(bank)
    )
    with TestClient(create_http_app(service), "http://127.0.0.1") as http, Bank.open(bank.path) as other_connection:
        for index in range(3):
            other_connection.put(CACHE, f"Edit {index}.")
            assert post_operation(http, "read", sid=CACHE)["text"] == f"Edit {index}."
            post_operation(http, "record", query="disk", trajectory="> rotate")
    assert len(opened_banks) == 1
