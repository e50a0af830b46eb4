"""The report's training curves, and the style that all its plots share."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxmem.config import RL_STAGES

BLUE, LIGHT_BLUE, GRAY, ORANGE, GREEN, GOLD = "#1f5fbf", "#b9cdea", "#5a6778", "#c2410c", "#2f9e6e", "#d69e00"
CURVE_TITLES = {
    ("align", "loss"): "Alignment loss",
    ("teach", "loss"): "Alignment loss on the added entries",
    ("sft", "loss"): "Warm start loss",
    ("midtrain", "loss"): "Mid-training loss",
    ("grpo", "loss"): "GRPO loss",
    ("grpo", "kl"): "GRPO: KL from the reference model",
    ("grpo", "measures/peak_context"): "GRPO: peak context",
    ("grpo", "measures/reads_per_step"): "GRPO: reads per step",
    ("grpo", "measures/compressions_per_step"): "GRPO: compressions per step",
}
MAX_POINTS = 600

LogEvent = Mapping[str, Any]


def plot_training_curves(events: Sequence[LogEvent]) -> Iterator[tuple[str, Figure]]:
    reward_keys = sorted({key for event in events for key in event if key.startswith("reward/")})
    titles = CURVE_TITLES | {("grpo", key): f"GRPO reward: {key.removeprefix('reward/')}" for key in reward_keys}
    for stage in RL_STAGES:
        role = stage.removesuffix("_rl").capitalize()
        titles |= {(stage, key): f"{role} RL: {key.replace('/', ', ')}" for key in (*reward_keys, "kl")}
    for (stage, key), title in titles.items():
        stage_events = (event for event in events if event["stage"] == stage)
        if points := [(event["step"], event[key]) for event in stage_events if event.get(key) is not None]:
            yield title, _plot_curve(*np.transpose(points))


def create_figure(x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(3.9, 2.5))
    axes = figure.add_axes((0.125, 0.18, 0.85, 0.69))  # A layout engine would render the figure twice.
    axes.set_xlabel(x_label, color=GRAY, fontsize=9)
    axes.locator_params(axis="x", integer=True, nbins=6)
    axes.locator_params(axis="y", nbins=5)
    axes.ticklabel_format(axis="y", scilimits=(-2, 4), useOffset=False)
    axes.yaxis.offsetText.set_fontsize(8)
    axes.tick_params(colors=GRAY, labelsize=8.5, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(LIGHT_BLUE)
    axes.grid(axis="y", color="#eef1f5")
    axes.set_axisbelow(True)
    return figure, axes


def add_legend(figure: Figure) -> Figure:
    figure.legend(
        loc="upper right", ncols=3, frameon=False, fontsize=8, handlelength=1.2, columnspacing=1, borderaxespad=0
    )
    return figure


def encode_svg_base64(figure: Figure) -> str:
    """Render `figure` as base64-encoded SVG. The output is deterministic."""
    with matplotlib.rc_context({"svg.hashsalt": "jaxmem"}):
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def _plot_curve(steps: np.ndarray, values: np.ndarray) -> Figure:
    """Plot `values` and their moving average, subsampled to at most MAX_POINTS points."""
    window = np.ones(max(len(steps) // 20, 1))
    moving_average = np.convolve(values, window, "same") / np.convolve(np.ones_like(values), window, "same")
    subsample = slice(None, None, -(-len(steps) // MAX_POINTS))
    figure, axes = create_figure("step")
    axes.plot(steps[subsample], values[subsample], color=LIGHT_BLUE, linewidth=1)
    marker = "o" if len(steps) == 1 else None
    axes.plot(steps[subsample], moving_average[subsample], color=BLUE, linewidth=1.8, marker=marker)
    return figure
