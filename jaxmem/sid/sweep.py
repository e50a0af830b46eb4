"""A sweep over codebook level sizes and distance weights (GenMem, Tables 14 and 15)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxmem.sid.blocks import VectorSource
from jaxmem.sid.codebook import fit_codebook
from jaxmem.sid.diagnostics import CodebookMetrics, diagnose
from jaxmem.sid.sizing import PAPER_LEVELS

PAPER_LOAD_FACTOR = 138_243 / math.prod(PAPER_LEVELS)  # Texts per SID.
LEVEL_SIZE_RATIOS = ((6, 2, 1, 1), (1, 1, 1, 1), (1, 1, 2, 6), (4, 2, 1))


def get_sweep_shapes(num_rows: int) -> list[tuple[int, ...]]:
    """Return the paper's level sizes, and four shapes scaled to the paper's number of texts per SID."""
    shapes: list[tuple[int, ...]] = [PAPER_LEVELS]
    for ratios in LEVEL_SIZE_RATIOS:
        scale = (num_rows / PAPER_LOAD_FACTOR / math.prod(ratios)) ** (1 / len(ratios))
        shapes.append(tuple(max(round(scale * ratio), 2) for ratio in ratios))
    return list(dict.fromkeys(shapes))


def sweep_codebooks(
    x: VectorSource, shapes: Sequence[Sequence[int]], weights: Sequence[float], **fit_options: Any
) -> Iterator[CodebookMetrics]:
    """Fit a codebook for each shape and weight, and yield its metrics. `fit_options` go to `fit_codebook`."""
    for levels in shapes:
        for weight in weights:
            codebook = fit_codebook(x, levels, weight, **fit_options)
            yield diagnose(codebook, x, codebook.encode(x))
