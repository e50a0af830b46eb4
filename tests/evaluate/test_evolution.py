import json
import random
from collections import Counter

import pytest

from jaxmem.evaluate.evolution import evolution_figures
from jaxmem.memory.bank import Bank, NewEntry
from jaxmem.memory.journal import Journal, Played
from jaxmem.sid.space import SidSpace


@pytest.fixture
def bank(tmp_path):
    entries = [NewEntry((0,), "open the red door")]
    with Bank.create(tmp_path / "bank.sqlite", SidSpace((40,)), entries) as bank, bank.transaction():
        yield bank


def record_episode(bank, write, score=None, *, env_success=None, stream="online"):
    journal, reads = Journal(bank), [((0,), bank.version((0,)))]
    journal.record(Played(stream, journal.cursor(stream), "", "", "", "", reads, score, env_success), write)


def test_metrics_of_short_run(bank):
    record_episode(bank, ((0,), "open the  blue door now"), 1.0, env_success=True)
    record_episode(bank, ((0,), "open the  blue door now"), 0.0, env_success=False)
    assert Journal(bank).revert_if_harmful((0,), 0.5) == 1
    record_episode(bank, ((1,), "knock"))
    bank.put((1,), "knock twice")
    partial_metrics = evolution_figures(bank)
    record_episode(bank, ((1,), "knock once"), 0.5)
    record_episode(bank, ((1,), ""))
    record_episode(bank, None, 0.0, stream="other")

    assert json.loads(json.dumps(evolution_figures(bank, "online"))) == {
        "episodes": 5,
        "mean_score": 0.5,
        "operations": {"insert": 0.2, "revise": 0.4, "keep": 0.2, "delete": 0.2, "none": 0.0},
        "reverts": 1,
        "edit_distance": pytest.approx((2 / 5 + 1 / 2) / 2),
        "written_addresses": 2,
        "concentration": {"gini": 0.25, "top_tenth_share": 0.75},
        "lineage": {"mean": 2.0, "max": 3},
    }
    assert evolution_figures(bank, "online", upto=3) == partial_metrics
    assert evolution_figures(bank, "online", upto=1)["reverts"] == 0
    assert evolution_figures(bank)["operations"]["none"] == 1 / 6


def test_empty_journal_has_no_averages(bank):
    metrics = evolution_figures(bank)
    assert (metrics["episodes"], metrics["mean_score"], metrics["edit_distance"]) == (0, None, None)
    groups = [metrics[name] for name in ("operations", "concentration", "lineage")]
    assert {value for group in groups for value in group.values()} == {None}


def test_concentration_matches_definition(bank):
    rng = random.Random(0)
    codes = [*range(30), *(int(30 * rng.random() ** 3) for _ in range(150))]
    for step, code in enumerate(codes):
        record_episode(bank, ((code,), f"text {step}"))
    counts = sorted(Counter(codes).values())
    gini = sum(abs(a - b) for a in counts for b in counts) / (2 * 30 * len(codes))
    expected = {"gini": gini, "top_tenth_share": sum(counts[-3:]) / len(codes)}
    assert evolution_figures(bank)["concentration"] == pytest.approx(expected)
