import random
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank, ConflictError, NewEntry, Source
from jaxmem.memory.journal import OPERATIONS, PAGE_SIZE, Journal, Outcome, Played, Recorded
from jaxmem.sid.space import SidSpace

SPACE = SidSpace((2, 2))
ALL_SIDS = list(np.ndindex(*SPACE.levels))
SID = (1, 0)
SOURCES = [Source("a", "built", ("z", "y")), Source("b", "other")]
EPISODE = Played("online", 0, "task", "query", "steps", "hint", ((SID, 1),), 0.5, True)


@pytest.fixture
def bank(tmp_path):
    with Bank.create(tmp_path / "bank.sqlite", SPACE, [NewEntry(SID, "built", SOURCES)]) as bank:
        yield bank


def test_source_tasks_survive_deletion(bank):
    assert bank.sources(SID) == SOURCES
    bank.put(SID, "")
    assert Journal(bank).tasks() == {"y", "z"}


def test_random_episodes_match_reference_list(bank):
    rng, journal, expected_records = random.Random(0), Journal(bank), []
    texts = {sid: [""] for sid in ALL_SIDS} | {SID: ["", "built"]}
    with bank.transaction():
        for step in range(3 * PAGE_SIZE):
            stream = rng.choice("ab")
            readable = [(sid, version) for sid in ALL_SIDS for version, text in enumerate(texts[sid]) if text]
            reads = tuple(rng.sample(readable, min(len(readable), rng.randrange(3))))
            result = rng.choice([None, 0.0, 0.25]), rng.choice([None, True, False])
            episode = Played(stream, journal.cursor(stream), f"task {step}", "q", "t", "s", reads, *result)
            sid, text, version = rng.choice([*ALL_SIDS, None]), rng.choice(["", "x", "y"]), None
            if sid is None or text == texts[sid][-1]:
                operation = "none" if sid is None else "keep"
            else:
                operation = "delete" if not text else "revise" if texts[sid][-1] else "insert"
                version = len(texts[sid])
                texts[sid].append(text)
            assert journal.record(episode, sid and (sid, text)) == operation
            expected_records.append(Recorded(step + 1, episode, operation, sid, version))

    assert {record.operation for record in expected_records} == set(OPERATIONS)
    assert list(journal.episodes()) == expected_records
    stream_records = [record for record in expected_records if record.played.stream == "a"]
    assert (list(journal.episodes("a")), journal.cursor("a")) == (stream_records, len(stream_records))
    assert journal.tasks() == {"y", "z"} | {record.played.task for record in expected_records if record.version}
    record_by_revision = {(record.address, record.version): record for record in expected_records}
    for sid in ALL_SIDS:
        assert [revision.text for revision in bank.history(sid)] == texts[sid][1:]
        outcomes = journal.outcomes(sid)
        assert list(outcomes) == list(range(1, len(texts[sid])))
        for version, outcome in outcomes.items():
            assert journal.episode_of(sid, version) == record_by_revision.get((sid, version))
            assert outcome == compute_reference_outcome(
                [record.played for record in expected_records if (sid, version) in record.played.reads]
            )


def compute_reference_outcome(episodes):
    verdicts = [episode.verdict for episode in episodes]
    scores = [episode.score for episode in episodes if episode.score is not None]
    return Outcome(len(episodes), verdicts.count(True), verdicts.count(False), fmean(scores) if scores else None)


def test_numpy_scalars_and_duplicate_reads_are_normalized(bank):
    journal, reads = Journal(bank), [(np.array(SID), np.int64(1))] * 2
    journal.record(replace(EPISODE, position=np.int64(0), reads=reads, score=np.float32(0.5), verdict=np.True_))
    assert journal.episode(1).played == EPISODE


@pytest.mark.parametrize(
    ("changes", "text", "expected_version", "error", "message"),
    [
        ({"position": 0}, "new", 1, InputError, "already holds episode 0 of the stream 'online'"),
        ({}, "new", 0, ConflictError, "at version 1, not 0"),
        ({}, "built", 0, ConflictError, "at version 1, not 0"),
        ({}, " ", 1, InputError, "white space"),
        ({"trajectory": "\ud800"}, "new", 1, InputError, "valid Unicode"),
        ({"score": float("nan")}, "new", 1, InputError, "the score nan"),
        ({"reads": [(SID, 2)]}, "new", 1, InputError, "no text at version 2"),
    ],
)
def test_rejected_episode_is_rolled_back(bank, changes, text, expected_version, error, message):
    journal = Journal(bank)
    with bank.transaction():
        journal.record(EPISODE)
        with pytest.raises(error, match=message):
            journal.record(replace(EPISODE, **{"position": 1} | changes), (SID, text), expected_version)
    assert (journal.cursor("online"), bank.edited) == (1, False)


def test_kill_between_write_and_record_rolls_back_both(bank):
    # The text exceeds SQLite's page cache, so part of it is on disk before the episode's row is inserted.
    script = """
import sys, time
from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import Journal, Played

class BlockingFloat(float):
    def __float__(self):
        print(bank.version((1, 0)))
        time.sleep(60)

bank = Bank.open(sys.argv[1])
for position, (score, text) in enumerate([(1.0, "kept"), (BlockingFloat(), "x" * 8_000_000)]):
    Journal(bank).record(Played("online", position, "", "", "", "", [], score, None), ((1, 0), text))
"""
    with subprocess.Popen([sys.executable, "-uc", script, bank.path], stdout=subprocess.PIPE) as writer:
        version = writer.stdout.readline()
        writer.kill()
    assert int(version) == 3 and bank.path.stat().st_size > 1_000_000
    assert [revision.text for revision in bank.history(SID)] == ["built", "kept"]
    assert [record.version for record in Journal(bank).episodes()] == [2]
