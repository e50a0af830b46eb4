import random

import pytest

from jaxmem.errors import InputError
from jaxmem.memory import schema
from jaxmem.memory.bank import Bank, NewEntry, Source
from jaxmem.memory.journal import Journal, Played
from jaxmem.sid.space import SidSpace


@pytest.fixture
def path(tmp_path):
    entries = [
        NewEntry((0, index), f"built-{index}", [Source(f"source-{index}", f"given-{index}")]) for index in range(4)
    ]
    with Bank.create(tmp_path / "bank.sqlite", SidSpace((4, 4)), entries) as bank:
        bank.put((0, 1), "revised \x00 \u00e9\u6570", note="remark")
        bank.put((0, 2), "")
        episode = Played("online", 0, "task", "question", "steps", "hint", [((0, 0), 1)], 0.1, True)
        Journal(bank).record(episode, ((1, 1), "learned"))
        return bank.path


READERS = {
    b"built-0": lambda bank: bank.get((0, 0)),
    b"built-1": lambda bank: bank.history((0, 1)),
    b"built-2": lambda bank: bank.revert((0, 2), 1),
    b"given-3": lambda bank: bank.sources((0, 3)),
    b"revised": lambda bank: list(bank.entries()),
    b"learned": lambda bank: bank.slot((1, 1)),
    b"question": lambda bank: Journal(bank).get_latest_episodes(1),
}


@pytest.mark.parametrize("text", READERS)
@pytest.mark.parametrize("max_bytes", [0, 2**23], ids=["large bank", "small bank"])
def test_altered_text_is_never_returned(path, text, max_bytes, command, monkeypatch):
    monkeypatch.setattr(schema, "MAX_BYTES_VERIFIED_ON_OPEN", max_bytes, raising=False)
    path.write_bytes(path.read_bytes().replace(text, text.title()))
    with pytest.raises(InputError, match=r"bank\.sqlite is truncated or damaged"), Bank.open(path) as bank:
        READERS[text](bank)
    assert command("bank", "check", path)[0] == 2


def test_flipped_bit_is_rejected_or_changes_nothing(path):
    def read_all():
        with Bank.open(path) as bank:
            histories = [bank.history(divmod(flat_index, 4)) for flat_index in bank.get_used_flat_indices()]
            return (bank.space, bank.revision, list(bank.entries()), histories, Journal(bank).get_latest_episodes(9))

    expected, original, rng = read_all(), path.read_bytes(), random.Random(0)
    for offset in rng.sample([offset for offset, byte in enumerate(original) if byte], 200):
        content = bytearray(original)
        content[offset] ^= 1 << rng.randrange(8)
        path.write_bytes(content)
        try:
            assert read_all() == expected, offset
        except InputError as error:
            assert str(path) in str(error)
