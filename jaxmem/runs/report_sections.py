"""The parts of a report that depend on the workflow: metrics tables, notes and plots."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxmem.runs.directory import RunDirectory

Metrics = Mapping[str, Any]  # The content of metrics.json, or a nested object in it.


class MetricsTable(NamedTuple):
    """A table for the terminal, the HTML report and the model card. NaN is an empty cell."""

    title: str
    columns: list[str]
    rows: dict[str, list[float]]  # Values by row label.
    row_header: str = "Method"  # The header of the label column.
    higher_is_better: bool = True
    plot_section: str = ""  # The HTML report omits the table if it has the PlotSection with this title.


class PlotSection(NamedTuple):
    """A titled section of plots in the HTML report."""

    title: str
    groups: dict[str, dict[str, Figure]]  # By subheading (may be empty), then by caption.
    is_wide: bool = False  # Two plots per row instead of three.


@dataclass(frozen=True)
class ReportSections:
    """What one workflow contributes to the terminal summary, the HTML report and the model card."""

    # The first table holds the main result. Both functions receive a finished run's metrics.
    build_tables: Callable[[Metrics], list[MetricsTable]] = lambda metrics: []
    build_notes: Callable[[Metrics], list[str]] = lambda metrics: []
    # Also called for an unfinished run, with empty metrics.
    build_plots: Callable[[RunDirectory, Metrics], list[PlotSection]] = lambda run_directory, metrics: []
    example_noun: str = "problems"  # What the rows of the train, dev and test splits are called.
    results_title: str = "Results"
    results_caption: str = ""
    highlighted_rows: Collection[str] = ()  # Labels of the rows for jaxmem's method. Other rows are baselines.
    ablation_rows: Collection[str] = ()  # Labels of the rows that the headline metrics ignore.
    headline_count: int = 1  # How many columns of the first table are shown at the top of the HTML report.
