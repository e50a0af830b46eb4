"""95% confidence intervals for a mean score, and for the mean of paired differences."""

import math
from collections.abc import Iterable
from typing import TypedDict

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95
NUM_RESAMPLES = 9_999
MAX_SCORES_PER_BATCH = 4_000_000  # Limits the bootstrap's resamples to 32 MB at a time.


class ConfidenceInterval(TypedDict):
    """A mean and its bounds, which are all None if `count` is 0."""

    mean: float | None
    low: float | None
    high: float | None
    count: int


def compute_mean_interval(scores: Iterable[float | None]) -> ConfidenceInterval:
    """Return the Wilson interval if all scores are 0 or 1, else a seeded percentile bootstrap. None is ignored."""
    values = np.array([score for score in scores if score is not None], float)
    if values.size and _is_binary(values):
        wilson = stats.binomtest(int(values.sum()), values.size).proportion_ci(CONFIDENCE_LEVEL, "wilson")
        return _make_interval(values, wilson.low, wilson.high)
    return _compute_bootstrap_interval(values)


def compute_difference_interval(first: Iterable[float | None], second: Iterable[float | None]) -> ConfidenceInterval:
    """Return the interval for the mean of `first - second`, over the pairs in which neither score is None."""
    pairs = np.array([pair for pair in zip(first, second, strict=True) if None not in pair], float)
    differences = np.subtract(*pairs.reshape(-1, 2).T)
    if not (pairs.size and _is_binary(pairs)):
        return _compute_bootstrap_interval(differences)
    # The Bonett-Price interval adds one win for each side. A bootstrap would have zero width if all pairs agreed.
    count = differences.size + 2
    win_rate, loss_rate = (np.sum(differences > 0) + 1) / count, (np.sum(differences < 0) + 1) / count
    center = win_rate - loss_rate
    margin = stats.norm.ppf((1 + CONFIDENCE_LEVEL) / 2) * math.sqrt((win_rate + loss_rate - center**2) / count)
    return _make_interval(differences, max(center - margin, -1), min(center + margin, 1))


def _is_binary(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _compute_bootstrap_interval(values: np.ndarray) -> ConfidenceInterval:
    if not values.size:
        return {"mean": None, "low": None, "high": None, "count": 0}
    if not np.isfinite(values).all():
        raise ValueError(f"scores must be finite or None; received {values[~np.isfinite(values)][0]}")
    if values.min() == values.max():  # Every resample is identical, and SciPy rejects a single value.
        return _make_interval(values, values.mean(), values.mean())
    bounds = stats.bootstrap(
        (np.sort(values),),  # The interval must not depend on the order in which tasks ended.
        np.mean,
        n_resamples=NUM_RESAMPLES,
        batch=max(1, MAX_SCORES_PER_BATCH // values.size),
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return _make_interval(values, bounds.low, bounds.high)


def _make_interval(values: np.ndarray, low: float, high: float) -> ConfidenceInterval:
    return {"mean": float(values.mean()), "low": float(low), "high": float(high), "count": values.size}
