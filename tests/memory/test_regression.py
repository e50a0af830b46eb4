import random
from dataclasses import replace
from functools import cache

import pytest
from scipy.stats import fisher_exact

from jaxmem.memory.bank import Bank, NewEntry
from jaxmem.memory.journal import Journal, Played, Revert
from jaxmem.memory.regression import detect_regression
from jaxmem.sid.space import SidSpace

SID, OTHER_SID = (0,), (1,)
EPISODE = Played("online", 0, "task", "query", "steps", "hint", (), None, None)


@cache
def compute_fisher_p_value(*counts):
    return fisher_exact([counts[:2], counts[2:]], alternative="greater").pvalue


def compute_reference_p_values(outcomes, current_text):
    """Compute each candidate's p-value with a direct implementation of the documented rule."""
    p_values = {}
    for text in {text for text, _ in outcomes} - {current_text}:
        indices = [index for index, (read_text, _) in enumerate(outcomes) if read_text == text]
        recent_outcomes = [outcomes[index][1] for index in indices][-20:]
        later_outcomes = [success for _, success in outcomes[indices[-1] + 1 :]]
        if recent_outcomes[-1] and later_outcomes and not later_outcomes[-1]:
            p_values[text] = compute_fisher_p_value(
                recent_outcomes.count(True),
                recent_outcomes.count(False),
                later_outcomes.count(True),
                later_outcomes.count(False),
            )
    return p_values


def test_detection_matches_scipy_reference():
    rng, revert_count = random.Random(0), 0
    for _ in range(600):
        runs = [(rng.choice("abcd"), rng.random(), rng.randrange(30)) for _ in range(rng.randrange(6))]
        outcomes = [(text, rng.random() < rate) for text, rate, length in runs for _ in range(length)]
        current_text = rng.choice("abcd")
        expected, regression = (
            compute_reference_p_values(outcomes, current_text),
            detect_regression(outcomes, current_text, 0.07),
        )
        min_p_value = min(expected.values(), default=1)
        assert (regression is not None) == (min_p_value <= 0.07)
        if regression:
            assert regression.p_value == pytest.approx(min_p_value) == expected[outcomes[regression.last_read_index][0]]
            revert_count += 1
    assert revert_count > 30


@pytest.mark.parametrize(("success_count", "failure_count"), [(3, 3), (20, 1)])
def test_minimum_outcomes_for_revert(success_count, failure_count):
    outcomes = [("old", True)] * success_count + [("new", False)] * failure_count
    assert detect_regression(outcomes, "new", 0.05)
    assert not detect_regression(outcomes[:-1], "new", 0.05)
    assert not detect_regression(outcomes, "new", 0)


def test_obsolete_text_is_never_restored():
    assert not detect_regression([("old", True)] * 50 + [("old", False)] + [("new", False)] * 50, "new", 1)


@pytest.fixture
def bank(tmp_path):
    entries = [NewEntry(SID, "built"), NewEntry(OTHER_SID, "other")]
    with Bank.create(tmp_path / "bank.sqlite", SidSpace((2,)), entries) as bank, bank.transaction():
        yield bank


def record_episodes(bank, outcomes, *, new_text=None, sid=SID, score=None):
    """Record one episode that reads `sid` for each outcome, then one that writes `new_text`, if given."""
    journal = Journal(bank)
    for success in outcomes:
        episode = replace(EPISODE, reads=[(sid, bank.version(sid))], verdict=success, score=score)
        journal.record(replace(episode, position=journal.cursor("online")))
    if new_text is not None:
        journal.record(replace(EPISODE, position=journal.cursor("online")), (sid, new_text))
    return journal


def test_revert_creates_revision_linked_to_episode(bank):
    record_episodes(bank, [True] * 3, new_text="worse")
    assert record_episodes(bank, [False] * 2).revert_if_harmful(SID, 0.05) is None
    journal = record_episodes(bank, [False, None])
    assert journal.revert_if_harmful(SID, 0.05) == 1
    last = bank.history(SID)[-1]
    assert (last.version, last.text) == (3, "built")
    assert last.note == "revert to version 1: it won 3 of 3, later texts 0 of 3 (p = 0.05)"
    assert journal.episode_of(SID, 3).id == 7
    assert journal.reverts() == [Revert(7, SID, 3, 1)]


def test_scores_never_trigger_revert(bank):
    record_episodes(bank, [None] * 9, new_text="worse", score=1.0)
    assert record_episodes(bank, [None] * 9, score=0.0).revert_if_harmful(SID, 1) is None


@pytest.mark.parametrize("edit_manually", [lambda bank: bank.put(SID, "mine"), lambda bank: bank.revert(SID, 2)])
def test_manual_edit_is_never_reverted(bank, edit_manually):
    record_episodes(bank, [True] * 9, new_text="worse")
    text = edit_manually(bank).text
    assert record_episodes(bank, [False] * 9, new_text=text).revert_if_harmful(SID, 1) is None


@pytest.mark.parametrize(("is_manual_edit", "restored"), [(True, None), (False, 1)])
def test_revert_preserves_author_and_triggers_once(bank, is_manual_edit, restored):
    journal = record_episodes(bank, [True] * 9, new_text=None if is_manual_edit else "second")
    if is_manual_edit:
        bank.put(SID, "second")
    record_episodes(bank, [True] * 9, new_text="third")
    assert record_episodes(bank, [False] * 20).revert_if_harmful(SID, 0.05) == 2
    assert journal.revert_if_harmful(SID, 0.05) is None
    assert record_episodes(bank, [False]).revert_if_harmful(SID, 0.05) == restored


def test_check_cost_is_independent_of_journal_size(bank):
    def count_sqlite_steps():
        steps = []
        bank.database._connection.set_progress_handler(lambda: steps.append(1), 1)
        assert Journal(bank).revert_if_harmful(SID, 0.05) is None
        bank.database._connection.set_progress_handler(None, 1)
        return len(steps)

    record_episodes(bank, [True], new_text="worse")
    record_episodes(bank, [False])
    record_episodes(bank, [True], sid=OTHER_SID, new_text="first")
    baseline_steps = count_sqlite_steps()
    for step in range(100):
        record_episodes(bank, [True, False], sid=OTHER_SID, new_text=f"text {step}")
    assert count_sqlite_steps() <= baseline_steps
