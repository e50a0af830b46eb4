"""Report sections of a task run (rewards and Memex's memory modes), and the output of `jaxmem horizons`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxmem.artifacts.report.plots import BLUE, GOLD, GRAY, GREEN, ORANGE, add_legend, create_figure
from jaxmem.artifacts.report.summary import format_count_notes
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.report_sections import Metrics, MetricsTable, PlotSection, ReportSections

# Labels of the checkpoints, then of the memory modes.
MODEL_LABELS = {
    "base": "Base model",
    "warm_start": "After the warm start",
    "trained": "Trained",
    "indexed": "Indexed memory",
    "full_history": "Full history",
    "truncation": "Truncation",
    "summary_only": "Summary only",
    "bm25": "BM25 recall",
}
# Lines often overlap at 0 or 1, so they differ in marker and line style as well as in color.
LINE_STYLES: dict[str, dict[str, Any]] = {
    "indexed": {"color": BLUE, "marker": "o", "linewidth": 2.4},
    "trained": {"color": BLUE, "marker": "o", "linewidth": 2.4},
    "warm_start": {"color": "#8fb2e3", "marker": "s"},
    "base": {"color": GRAY, "marker": "s"},
    "full_history": {"color": GRAY, "marker": "s", "linestyle": "--"},
    "truncation": {"color": ORANGE, "marker": "v", "linestyle": "--"},
    "summary_only": {"color": GOLD, "marker": "^"},
    "bm25": {"color": GREEN, "marker": "x", "linestyle": ":"},
}
MEMEX_COLUMNS = {
    "success": "Task score",
    "shaped": "Shaped reward",
    "peak_context": "Peak context",
    "reads_per_step": "Reads per step",
    "compressions_per_step": "Compressions per step",
}


def build_tables(metrics: Metrics) -> list[MetricsTable]:
    """Build the Memex table, if any, and one table of mean rewards per held-out split, test first."""
    tables = [_build_memex_table(metrics["memex"])] if metrics.get("memex") else []
    for split in ("test", "dev"):
        results = metrics.get("evaluate", {}).get(split, {})
        if models := results.get("models"):
            keys = sorted({key for means in models.values() for key in means if key.startswith("reward/")})
            rows = {MODEL_LABELS[model]: [means.get(key, math.nan) for key in keys] for model, means in models.items()}
            title = f"{results['problems']:,} held-out {split} problems"
            tables.append(MetricsTable(title, [key.removeprefix("reward/") for key in keys], rows))
    return tables


def _build_memex_table(results: Metrics) -> MetricsTable:
    models = results["peak_context"]
    rows = {MODEL_LABELS[model]: [results[key].get(model, math.nan) for key in MEMEX_COLUMNS] for model in models}
    title = f"{results['problems']:,} held-out {results['split']} problems"
    return MetricsTable(title, list(MEMEX_COLUMNS.values()), rows, "Model", higher_is_better=False)


def build_notes(metrics: Metrics) -> list[str]:
    missing_counts = {
        f"{split} episodes ({MODEL_LABELS[model].lower()}) failed or have no {key.removeprefix('missing/')}, "
        "and are not in its mean": count
        for split in ("dev", "test")
        for model, model_metrics in metrics.get("evaluate", {}).get(split, {}).get("models", {}).items()
        for key, count in model_metrics.items()
        if key.startswith("missing/")
    }
    notes = format_count_notes(missing_counts)
    if (gain := metrics.get("memex", {}).get("grpo_gain")) and gain["count"]:
        interval = f"95% from {gain['low']:+.3f} to {gain['high']:+.3f}"
        notes.append(f"GRPO changed the shaped reward by {gain['mean']:+.3f} ({interval}).")
    return notes


def build_plots(run_directory: RunDirectory, metrics: Metrics) -> list[PlotSection]:
    if not (context_lengths := metrics.get("memex", {}).get("context")):
        return []
    figure, axes = create_figure("step")
    _plot_context_lengths(axes, context_lengths)
    axes.set_ylabel("tokens", color=GRAY, fontsize=9)
    figure.set_size_inches(5.6, 3.2)
    return [PlotSection("Context", {"": {"Context over held-out episodes": add_legend(figure)}}, is_wide=True)]


def build_horizon_table(sweep: Metrics) -> MetricsTable:
    modes = sweep["modes"]
    rows = {MODEL_LABELS[mode]: [point["success"]["mean"] for point in points] for mode, points in modes.items()}
    horizons = [str(point["horizon"]) for point in next(iter(modes.values()))]
    return MetricsTable("Success by horizon", horizons, rows, "Memory")


def plot_horizon_sweep(sweep: Metrics) -> Figure:
    figure, modes = Figure(figsize=(10, 6.4), layout="constrained"), sweep["modes"]
    success_axes, context_axes, read_axes, compression_axes = figure.subplots(2, 2).flat
    rate_axes = {"reads_per_step": read_axes, "compressions_per_step": compression_axes}
    for mode, points in modes.items():
        horizons, style = [point["horizon"] for point in points], LINE_STYLES[mode] | {"fillstyle": "none"}
        mean, low, high = ([point["success"][key] for point in points] for key in ("mean", "low", "high"))
        success_axes.plot(horizons, mean, label=MODEL_LABELS[mode], **style)
        success_axes.fill_between(horizons, low, high, color=style["color"], alpha=0.08, linewidth=0)
        for key, axes in rate_axes.items():
            axes.plot(horizons, [point[key] for point in points], **style)
    for key, axes in {"success": success_axes, **rate_axes}.items():
        axes.set(title=MEMEX_COLUMNS[key], xlabel="horizon, in steps", xscale="log")
        axes.set_xticks(horizons, map(str, horizons))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    success_axes.set(title="Success, with 95% intervals", ylim=(-0.04, 1.04))
    _plot_context_lengths(context_axes, {mode: points[-1]["context"] for mode, points in modes.items()})
    context_axes.axhline(sweep["threshold"], color="black", linewidth=0.6)
    context_axes.set_title(f"Context over {horizons[-1]} steps, and the threshold")
    figure.legend(handles=success_axes.lines, loc="outside lower center", ncols=len(modes), frameon=False)
    return figure


def _plot_context_lengths(axes: Axes, context_lengths: Mapping[str, Sequence[float]]) -> None:
    for model, lengths in context_lengths.items():
        style: dict[str, Any] = LINE_STYLES[model] | {"marker": None, "linewidth": 1.4}
        axes.plot(range(1, len(lengths) + 1), lengths, label=MODEL_LABELS[model], **style)
    axes.set(xlabel="step", ylabel="tokens", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)


REPORT_SECTIONS = ReportSections(
    build_tables, build_notes, build_plots, highlighted_rows={MODEL_LABELS["trained"], MODEL_LABELS["indexed"]}
)
