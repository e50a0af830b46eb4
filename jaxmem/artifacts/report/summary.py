"""The notes that all workflows share, and terminal output of metrics tables."""

from collections.abc import Iterable, Mapping

from rich.console import Console
from rich.table import Table

from jaxmem.artifacts.report.formatting import format_metric
from jaxmem.config import RL_STAGES
from jaxmem.runs.report_sections import Metrics, MetricsTable, ReportSections


def format_count_notes(counts: Mapping[str, float | None]) -> list[str]:
    """Return the note "COUNT DESCRIPTION." for each description with a nonzero count."""
    return [f"{count:,} {description}." for description, count in counts.items() if count]


def build_summary_notes(metrics: Metrics, sections: ReportSections) -> list[str]:
    """List what the stages dropped, truncated or skipped, followed by the workflow's notes."""
    data = metrics["data"]
    unscored_count = sum(metrics.get(stage, {}).get("unscored_episodes", 0) for stage in ("grpo", *RL_STAGES))
    counts = {
        f"train or dev {sections.example_noun} dropped because a later split has them": data["dropped_as_held_out"],
        "of the teacher's episodes failed": metrics.get("demonstrate", {}).get("failed"),
        "GRPO episodes failed or had no score, and were excluded": unscored_count,
        "experiences truncated for the embedder": metrics.get("embed", {}).get("cut"),
    }
    for task, task_metrics in metrics.get("align", {}).get("tasks", {}).items():
        counts[f"{task} examples truncated"] = task_metrics["cut"]
    for stage in ("align", "teach", "sft", "midtrain", "grpo", *RL_STAGES):
        counts[f"{stage} steps skipped as not finite"] = metrics.get(stage, {}).get("skipped_steps")
    notes = format_count_notes(counts) + sections.build_notes(metrics)
    if {"align", "export"} & metrics.keys() and not data["dev"] + data["test"]:
        notes.append("No data could be held out, so there are no held-out metrics.")
    return notes


def print_summary(metrics: Metrics, sections: ReportSections) -> None:
    """Print a run's main table and its notes."""
    print_tables(sections.build_tables(metrics)[:1], build_summary_notes(metrics, sections))


def print_tables(tables: Iterable[MetricsTable], notes: Iterable[str] = ()) -> None:
    console = Console(markup=False, highlight=False)
    for table in tables:
        rich_table = Table(table.row_header, *table.columns, title=table.title)
        for label, values in table.rows.items():
            rich_table.add_row(label, *map(format_metric, values))
        console.print(rich_table)
    for note in notes:
        console.print(note, soft_wrap=True)
