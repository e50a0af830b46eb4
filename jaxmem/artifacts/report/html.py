"""Rendering of report.html, a single file that makes no network requests."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from statistics import median
from typing import Any, NamedTuple

import jinja2

from jaxmem.artifacts.report.bank_view import BankView
from jaxmem.artifacts.report.formatting import format_duration, format_metric
from jaxmem.artifacts.report.plots import LogEvent, encode_svg_base64, plot_training_curves
from jaxmem.artifacts.report.summary import build_summary_notes
from jaxmem.runs.report_sections import Metrics, MetricsTable, PlotSection, ReportSections


class Headline(NamedTuple):
    """A main metric, shown at the top of the report."""

    label: str
    value: float
    best_baseline: str  # Its label and value, or "" if there is no baseline.


def render_report(
    run_name: str,
    metrics: Metrics,
    sections: ReportSections,
    plot_sections: Sequence[PlotSection],
    events: Sequence[LogEvent],
    bank: BankView | None,
    sample_episodes: Mapping[str, str],
) -> str:
    """Return the report's HTML. `sample_episodes` maps a title to the transcript of a logged episode."""
    package = files("jaxmem.artifacts.report")
    style, script = (package.joinpath(name).read_text("utf-8") for name in ("report.css", "report.js"))
    tables, plot_titles = sections.build_tables(metrics), {section.title for section in plot_sections}
    notes = build_summary_notes(metrics, sections) if metrics else ["No metrics: the run is unfinished, or an import."]
    loader = jinja2.PackageLoader("jaxmem.artifacts.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "format_metric": format_metric,
        "format_duration": format_duration,
        "format_count": "{:,.0f}".format,
        "encode_svg_base64": encode_svg_base64,
    }
    return environment.get_template("report.html.jinja").render(
        run_name=run_name,
        style=style,
        script=script,
        # The Content-Security-Policy allows only the script with this hash, so stored text cannot inject another.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=metrics.get("data", {}),
        sections=sections,
        headlines=_build_headlines(tables[0], sections) if tables else [],
        tables=[table for table in tables if table.plot_section not in plot_titles],
        notes=notes,
        plot_sections=plot_sections,
        training_curves=dict(plot_training_curves(events)),
        bank=bank,
        sample_episodes=sample_episodes,
        stages=_compute_stage_throughput(events),
    )


def _build_headlines(table: MetricsTable, sections: ReportSections) -> list[Headline]:
    """Compare the last highlighted row of `table` with the best baseline in each headline column."""
    labels = [label for label in table.rows if label not in sections.ablation_rows]
    highlighted_labels = [label for label in labels if label in sections.highlighted_rows]
    baseline_labels = [label for label in labels if label not in sections.highlighted_rows]
    if not highlighted_labels:
        return []
    headlines = []
    for index, column in enumerate(table.columns[: sections.headline_count]):
        best_label = max(baseline_labels, key=lambda label: table.rows[label][index], default=None)
        best_baseline = f"{best_label}: {format_metric(table.rows[best_label][index])}" if best_label else ""
        headlines.append(Headline(column, table.rows[highlighted_labels[-1]][index], best_baseline))
    return headlines


def _compute_stage_throughput(events: Sequence[LogEvent]) -> dict[str, dict[str, Any]]:
    """Return each finished stage's last event with its step statistics. Medians exclude compilation time."""
    stages = {event["stage"]: dict(event) for event in events if event.get("finished")}
    for name, stage in stages.items():
        if steps := [event for event in events if event["stage"] == name and "tokens_per_second_per_chip" in event]:
            sampling_seconds = sum(step.get("seconds/sample", 0) for step in steps)
            stage |= {
                "step_count": len(steps),
                "step_seconds": median(step["seconds"] for step in steps),
                "tokens_per_second_per_chip": median(step["tokens_per_second_per_chip"] for step in steps),
                "sampling_fraction": sampling_seconds / sum(step["seconds"] for step in steps),
            }
    return stages
