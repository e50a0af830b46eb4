"""Report sections of a GenMem run: evaluation tables, and the bank's evolution."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxmem.artifacts.report.plots import BLUE, GOLD, GRAY, GREEN, LIGHT_BLUE, ORANGE, add_legend, create_figure
from jaxmem.artifacts.report.summary import format_count_notes
from jaxmem.hf.source import read_json
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.report_sections import Metrics, MetricsTable, PlotSection, ReportSections

CONDITION_LABELS = {
    "no_memory": "No memory",
    "memory": "Memory",
    "frozen": "The bank as built",
    "tfidf": "TF-IDF instead of SIDs",
    "dense": "Dense search instead of SIDs",
    "greedy": "Greedy SID",
    "react": "ReAct instead of StackPlanner",
    "no_planner_rl": "Without planner RL",
    "no_memory_rl": "Without memory RL",
    "drifted_frozen": "After the drift, frozen",
    "drifted_evolved": "After the drift, evolving",
}
# The conditions that are not baselines for "memory" in the headline metric.
ABLATION_CONDITIONS = ("greedy", "no_planner_rl", "no_memory_rl", "drifted_frozen", "drifted_evolved")
INTERVAL_COLUMNS = ["95% from", "to"]
EVOLUTION_TITLE = "Evolution"
# Label and color by retrieval method.
METHOD_STYLES = {"generated": ("SIDs", BLUE), "dense": ("dense search", GREEN), "tfidf": ("TF-IDF", ORANGE)}
OPERATION_COLORS = {"insert": GREEN, "revise": BLUE, "keep": LIGHT_BLUE, "delete": ORANGE, "none": GRAY}


def build_tables(metrics: Metrics) -> list[MetricsTable]:
    titles = {"stream": "Evolution", "drifted_stream": "Evolution after the drift"}
    streams = metrics.get("evolve", {})
    evolution_tables = [build_evolution_table(titles[split], streams[split]) for split in titles if split in streams]
    return build_evaluation_tables(metrics.get("genmem", {})) + evolution_tables


def build_evaluation_tables(results: Metrics) -> list[MetricsTable]:
    tables = []
    if conditions := results.get("conditions"):
        other_rewards = sorted(conditions["memory"]["rewards"].keys() - {"success"})
        rows = {
            CONDITION_LABELS[name]: _get_interval(condition["rewards"]["success"])
            + [_get_value(condition, "rewards", reward, "mean") for reward in other_rewards]
            for name, condition in conditions.items()
        }
        title = f"{conditions['memory']['tasks']:,} held-out tasks"
        tables.append(MetricsTable(title, ["Success", *INTERVAL_COLUMNS, *other_rewards], rows))
        rows = {name.replace("_", " "): _get_interval(effect) for name, effect in results["effects"].items()}
        title = "Gain from each component, paired by task"
        tables.append(MetricsTable(title, ["Gain", *INTERVAL_COLUMNS], rows, "Component", higher_is_better=False))
    if retrieval := results.get("retrieval"):
        rows = {
            f"{stage}, {method}": [hit_rates[f"hit@{k}"] for k in (1, 5, 50)]
            for stage, methods in retrieval.items()
            if isinstance(methods, Mapping)
            for method, hit_rates in methods.items()
        }
        title = f"SID retrieval, {retrieval['queries']:,} {'held-out' if retrieval['held_out'] else 'training'} queries"
        tables.append(MetricsTable(title, ["Hit@1", "Hit@5", "Hit@50"], rows, "After", higher_is_better=False))
    if probe := results.get("probe"):
        settings = [name for name in probe if name != "nothing"]
        rows = {"nothing": [_get_value(probe, "nothing", "mean")] * len(settings)} | {
            condition.replace("_", " "): [_get_value(probe, setting, condition, "mean") for setting in settings]
            for condition in probe[settings[0]]
        }
        columns = [setting.replace("_", ": ") for setting in settings]
        tables.append(MetricsTable("Symbolic probe: success", columns, rows, "Given"))
    return tables


def build_evolution_table(title: str, stream: Metrics) -> MetricsTable:
    """Build one row per checkpoint: metrics on the probe tasks, and each operation's fraction of all episodes."""
    operations = ("insert", "revise", "keep")
    rows = {
        f"{checkpoint['position']:,}": [
            _get_value(checkpoint, "success", "generated", "mean"),
            _get_value(checkpoint, "hit@5", "generated"),
            *(_get_value(checkpoint, "writes", "operations", operation) for operation in operations),
        ]
        for checkpoint in stream["checkpoints"]
    }
    columns = ["Probe success", "Hit@5", *operations]
    return MetricsTable(title, columns, rows, "Tasks", higher_is_better=False, plot_section=EVOLUTION_TITLE)


def build_notes(metrics: Metrics) -> list[str]:
    overlap_count = metrics["data"].get("dropped_as_overlapping")
    concatenated_count = metrics.get("bank", {}).get("joined")
    counts = {
        "experiences, runs or stream tasks dropped because dev or test has their task": overlap_count,
        "entries concatenate their sources' texts, as the teacher's merge was truncated or empty": concatenated_count,
    }
    return format_count_notes(counts) + build_failure_notes(metrics.get("genmem", {}))


def build_failure_notes(results: Metrics) -> list[str]:
    descriptions = {
        "failed": "episodes failed, and are not in the mean",
        "failed_reads": "of the retriever's replies were malformed or truncated, and gave no support",
    }
    return [
        f"{CONDITION_LABELS[name]}: {condition[key]:,} {description}."
        for name, condition in results.get("conditions", {}).items()
        for key, description in descriptions.items()
        if condition[key]
    ]


def build_plots(run_directory: RunDirectory, metrics: Metrics) -> list[PlotSection]:
    """Plot each evolution stream: first the recipe's, then those of `jaxmem evolve`."""
    split_titles = {"stream": "The recipe's stream", "drifted_stream": "After the drift"}
    streams = metrics.get("evolve", {})
    titles = {streams[split]["name"]: title for split, title in split_titles.items() if split in streams}
    paths = sorted(run_directory.evolution_directory.glob("*.json"))
    checkpoints = {path.stem: read_json(path)["checkpoints"] for path in paths}
    groups = {
        titles.get(name, f"Stream {name[:8]}"): dict(_plot_stream(checkpoints[name]))
        for name in titles | checkpoints
        if checkpoints.get(name)
    }
    return [PlotSection(EVOLUTION_TITLE, groups)] if groups else []


def _plot_stream(checkpoints: Sequence[Metrics]) -> Iterator[tuple[str, Figure]]:
    """Yield a stream's plots with their captions. Write metrics are cumulative up to each checkpoint."""
    positions = [checkpoint["position"] for checkpoint in checkpoints]

    def get_series(*keys: str) -> np.ndarray:
        return np.array([_get_value(checkpoint, *keys) for checkpoint in checkpoints], float)

    lines_by_title = {
        "Success on held-out probes": [
            (*style, get_series("success", method, "mean")) for method, style in METHOD_STYLES.items()
        ],
        "Hit@5 on held-out probes": [(*style, get_series("hit@5", method)) for method, style in METHOD_STYLES.items()],
        "Edit distance of a revision": [("fraction of words", BLUE, get_series("writes", "edit_distance"))],
        "Concentration of writes": [
            ("Gini", BLUE, get_series("writes", "concentration", "gini")),
            ("top 10% of SIDs", GOLD, get_series("writes", "concentration", "top_tenth_share")),
        ],
        "Lineage: writes per SID": [
            (name, color, get_series("writes", "lineage", name)) for name, color in (("mean", BLUE), ("max", GOLD))
        ],
    }
    for title, lines in lines_by_title.items():
        if lines := [(label, color, values) for label, color, values in lines if not np.isnan(values).all()]:
            figure, axes = create_figure("tasks")
            for label, color, values in lines:
                axes.plot(positions, values, color=color, label=label, marker="o", markersize=3, clip_on=False)
            if title.startswith("Success"):
                low, high = (get_series("success", "generated", bound) for bound in ("low", "high"))
                axes.fill_between(positions, low, high, color=BLUE, alpha=0.12, linewidth=0)
            axes.set_ylim(0, None if title.startswith("Lineage") else 1)
            yield title, add_legend(figure)

    fractions = {name: np.nan_to_num(get_series("writes", "operations", name))[1:] for name in OPERATION_COLORS}
    if fractions := {name: values for name, values in fractions.items() if values.any()}:
        figure, axes = create_figure("tasks")
        colors = [OPERATION_COLORS[name] for name in fractions]
        areas = [[values[0], *values] for values in fractions.values()]
        axes.stackplot([0, *positions[1:]], *areas, labels=fractions, colors=colors, step="pre")
        axes.set(ylim=(0, 1), xlim=(0, positions[-1]))
        yield "Evolver operations, cumulative", add_legend(figure)


def _get_interval(estimate: Metrics) -> list[float]:
    return [_get_value(estimate, key) for key in ("mean", "low", "high")]


def _get_value(metrics: Metrics, *keys: str) -> float:
    """Return the value at the nested `keys`, or NaN if it is missing or None."""
    value: Any = metrics
    for key in keys:
        value = (value or {}).get(key)
    return math.nan if value is None else value


REPORT_SECTIONS = ReportSections(
    build_tables,
    build_notes,
    build_plots,
    highlighted_rows={CONDITION_LABELS["memory"], CONDITION_LABELS["drifted_evolved"]},
    ablation_rows={CONDITION_LABELS[name] for name in ABLATION_CONDITIONS},
)
