import json
from functools import cache

import numpy as np
import pytest
from scipy import stats

from jaxmem.evaluate.intervals import compute_difference_interval, compute_mean_interval

EMPTY_INTERVAL = {"mean": None, "low": None, "high": None, "count": 0}


@pytest.mark.parametrize(("wins", "count"), [(0, 1), (0, 20), (7, 10), (134, 134)])
def test_binary_scores_use_wilson_interval(wins, count):
    z = 1.959964
    center = (wins + z**2 / 2) / (count + z**2)
    margin = z * np.sqrt(wins * (count - wins) / count + z**2 / 4) / (count + z**2)
    expected = {"mean": wins / count, "low": center - margin, "high": center + margin, "count": count}
    interval = compute_mean_interval([True] * wins + [None] + [0.0] * (count - wins))
    assert json.loads(json.dumps(interval)) == pytest.approx(expected, abs=1e-6)


def test_bootstrap_is_deterministic_and_close_to_normal_interval():
    scores = np.random.default_rng(0).random(200)
    interval, margin = compute_mean_interval(scores), 1.96 * stats.sem(scores)
    assert (interval["mean"] - interval["low"], interval["high"] - interval["mean"]) == pytest.approx(
        [margin] * 2, rel=0.05
    )
    assert compute_mean_interval(scores[::-1]) == pytest.approx(interval, abs=1e-12)


def test_zero_or_one_score():
    assert (
        compute_mean_interval([])
        == compute_mean_interval([None])
        == compute_difference_interval([1, None], [None, 0])
        == EMPTY_INTERVAL
    )
    assert compute_mean_interval([0.5]) == {"mean": 0.5, "low": 0.5, "high": 0.5, "count": 1}


def test_difference_is_paired_and_skips_incomplete_pairs():
    rng = np.random.default_rng(0)
    second = rng.random(50)
    first = second + rng.normal(0.05, 0.01, 50)
    interval = compute_difference_interval([*first, None, 9], [*second, 9, None])
    assert interval == compute_mean_interval(first - second)
    assert 0.04 < interval["low"] < interval["high"] < 0.06


@pytest.mark.parametrize(("first", "second"), [(0, 0), (1, 1), (1, 0), (0, 1)])
def test_identical_binary_pairs_have_nonzero_width(first, second):
    interval = compute_difference_interval([first] * 20, [second] * 20)
    assert -1 <= interval["low"] <= interval["mean"] == first - second <= interval["high"] <= 1
    assert interval["high"] - interval["low"] > 0.1


@pytest.mark.parametrize(("win_rate", "loss_rate"), [(0.02, 0.0), (0.1, 0.1), (0.5, 0.05)])
def test_binary_difference_interval_covers_true_mean(win_rate, loss_rate):
    @cache
    def contains_true_mean(wins, losses, ties):
        interval = compute_difference_interval([1] * wins + [0] * (ties + losses), [0] * (wins + ties) + [1] * losses)
        return interval["low"] <= win_rate - loss_rate <= interval["high"]

    samples = np.random.default_rng(0).multinomial(30, [win_rate, loss_rate, 1 - win_rate - loss_rate], 2000)
    assert np.mean([contains_true_mean(*counts) for counts in samples.tolist()]) > 0.93


def test_unpaired_or_non_finite_scores_are_rejected():
    with pytest.raises(ValueError, match="shorter"):
        compute_difference_interval([1, 0], [1])
    with pytest.raises(ValueError, match="finite"):
        compute_mean_interval([0.5, np.nan])
