import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmem.errors import InputError
from jaxmem.memory.bank import PAGE_SIZE, Bank, ConflictError, MissingEntryError, NewEntry, Source
from jaxmem.sid.space import SidSpace
from tests import adversarial_texts

SPACE = SidSpace((2, 3), "abc")
ALL_SIDS = list(np.ndindex(*SPACE.levels))
MERGED_SOURCES = [Source("z", "first original"), Source("007", "merged")]
ENTRIES = [NewEntry((1, 2), "merged", MERGED_SOURCES), NewEntry((0, 1), "alone", [Source("a", "alone")])]


@pytest.fixture
def bank(tmp_path):
    with Bank.create(tmp_path / "bank.sqlite", SPACE, ENTRIES) as bank:
        yield bank


def test_create_stores_entries_and_sources(bank):
    entry = bank.get("<SID_L1_1><SID_L2_2>")
    assert (entry.codes, entry.text, entry.version, entry.sources) == ((1, 2), "merged", 1, ("z", "007"))
    assert bank.find("007") == bank.get((1, 2)) == entry
    assert bank.sources(entry.sid) == MERGED_SOURCES
    assert (bank.space, bank.revision, bank.edited) == (SPACE, 0, False)


def test_sources_survive_revision_but_not_deletion(bank):
    bank.put((1, 2), "revised")
    assert bank.sources((1, 2)) == MERGED_SOURCES
    bank.put((1, 2), "")
    bank.put((1, 2), "unrelated")
    assert bank.sources((1, 2)) == []
    with pytest.raises(MissingEntryError, match="source 'z'"):
        bank.find("z")
    bank.revert((1, 2), 2)
    assert bank.find("z").text == "revised"


WRITES = st.tuples(st.sampled_from(ALL_SIDS), st.just("") | st.text().filter(str.strip) | st.integers(1, 3))


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.lists(WRITES, max_size=6), st.booleans()), max_size=5))
def test_random_transactions_match_reference_dict(transactions):
    expected_histories = {sid: [] for sid in ALL_SIDS} | {entry.sid: [entry.text] for entry in ENTRIES}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "bank.sqlite"
        with Bank.create(path, SPACE, ENTRIES) as bank:
            for changes, should_commit in transactions:
                pending_histories = {sid: list(texts) for sid, texts in expected_histories.items()}
                try:
                    with bank.transaction():
                        for sid, change in changes:
                            apply_change(bank, sid, change, pending_histories[sid])
                        if not should_commit:
                            raise InterruptedError
                    expected_histories = pending_histories
                except InterruptedError:
                    pass
        occupied = {sid: texts for sid, texts in expected_histories.items() if texts and texts[-1]}
        with Bank.open(path) as bank:
            assert [(entry.codes, entry.text, entry.version) for entry in bank.entries()] == [
                (sid, texts[-1], len(texts)) for sid, texts in occupied.items()
            ]
            assert bank.addresses() == [np.ravel_multi_index(sid, SPACE.levels) for sid in occupied]
            assert len(bank) == len(occupied)
            assert [sid for sid in ALL_SIDS if sid in bank] == list(occupied)
            assert {sid: [revision.text for revision in bank.history(sid)] for sid in ALL_SIDS} == expected_histories
            assert bank.revision == sum(map(len, expected_histories.values())) - len(ENTRIES)


def apply_change(bank, sid, change, texts):
    """Apply `change`, a text or a version to revert to, to `bank` and to the expected history `texts`."""
    if isinstance(change, int) and change > len(texts):
        with pytest.raises(InputError, match="has no version"):
            bank.revert(sid, change)
    elif isinstance(change, int):
        texts.append(texts[change - 1])
        assert bank.revert(sid, change).text == texts[-1]
    elif change or (texts and texts[-1]):
        assert bank.put(sid, change, expected_version=len(texts)).text == change
        texts.append(change)
    else:
        with pytest.raises(KeyError, match="no entry at"):
            bank.put(sid, "")


def test_stale_expected_version_raises_conflict(bank):
    stale_entry = bank.get((0, 1))
    with Bank.open(bank.path) as other_bank:
        other_bank.put((0, 1), "newer")
        other_bank.put((0, 0), "inserted")
    assert bank.revision == 2
    with pytest.raises(ConflictError, match="at version 2, not 1"):
        bank.put((0, 1), "slow", expected_version=stale_entry.version)
    with pytest.raises(ConflictError):
        bank.put((0, 0), "slow", expected_version=0)
    assert [bank.get((0, 1)).text, bank.get((0, 0)).text] == ["newer", "inserted"]


def test_nested_rollback_and_isolation(bank):
    with Bank.open(bank.path) as other_bank:
        with bank.transaction():
            bank.put((0, 0), "outer")
            with pytest.raises(InterruptedError), bank.transaction():
                bank.put((1, 0), "inner")
                raise InterruptedError
            assert not other_bank.edited
        assert ((0, 0) in other_bank, (1, 0) in other_bank) == (True, False)


def test_entries_keep_sources_across_pages(tmp_path):
    count = PAGE_SIZE + 2
    entries = [
        NewEntry((index,), "text", [Source(f"b{index}", "x"), Source(f"a{index}", "y")]) for index in range(count)
    ]
    with Bank.create(tmp_path / "bank.sqlite", SidSpace((count,)), reversed(entries)) as bank:
        assert [entry.sources for entry in bank.entries()] == [(f"b{index}", f"a{index}") for index in range(count)]


def test_snapshot_keeps_history_and_ignores_later_writes(bank, tmp_path):
    bank.put((0, 1), "before", note="why")
    bank.snapshot(tmp_path / "copy.sqlite")
    bank.put((0, 1), "after")
    with Bank.open(tmp_path / "copy.sqlite") as snapshot:
        assert snapshot.history((0, 1)) == bank.history((0, 1))[:2]
        assert snapshot.history((0, 1))[1].note == "why"
    with pytest.raises(InputError, match="already exists"):
        bank.snapshot(bank.path)


@pytest.mark.parametrize(
    ("sid", "text", "message"),
    [((2, 0), "x", "not a SID"), ((0, 1), " \n", "white space"), ((0, 1), "\ud800", "valid Unicode")],
)
def test_invalid_write_leaves_bank_unchanged(bank, sid, text, message):
    with pytest.raises(InputError, match=message):
        bank.put(sid, text)
    assert not bank.edited


def test_entry_states_since_revision(tmp_path):
    with adversarial_texts.create_bank(tmp_path / "bank.sqlite") as bank:
        revision = bank.revision
        assert bank.get_entry_states(revision) == []
        for sid, text in [((0, 1), ""), ((0, 0), "x"), ((0, 0), "y"), ((2, 1), "back")]:
            bank.put(sid, text)
        assert bank.get_entry_states(revision) == [(0, 5, True), (1, 0, False), (9, 3, False)]
        assert [state for state in bank.get_entry_states(0) if state[1]] == bank.get_entry_states()
