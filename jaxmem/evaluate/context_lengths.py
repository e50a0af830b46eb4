"""An agent's context length over the course of its episodes."""

from collections.abc import Iterable
from itertools import zip_longest
from statistics import fmean

from jaxmem.types import Episode


def compute_mean_context_lengths(episodes: Iterable[Episode]) -> list[float]:
    """Return the mean context length at each step, over the episodes that reached that step."""
    steps = zip_longest(*(episode.measures.get("context", ()) for episode in episodes))
    return [round(fmean(length for length in lengths if length is not None), 1) for lengths in steps]
