"""The result types of `jaxmem plan`, and their terminal output. This module does not import JAX."""

import json
from typing import Any, TypedDict

from rich.console import Console
from rich.table import Table

IDLE_WARNING_FRACTION = 0.25


class StageEstimate(TypedDict):
    row_length: int
    rows: int  # Per step.
    passes: int  # Microbatches per step.
    idle_share: float  # Fraction of the computed rows that are padding.
    bytes_per_chip: int
    peak_phase: str
    parts: dict[str, int]  # Bytes per chip in the peak phase, by component.
    state_bytes: int  # Parameters and optimizer state.
    traffic_bytes: dict[str, int]  # Sent per chip and step, by mesh axis.
    train_seconds: float
    sample_seconds: float


class PlacementEstimate(TypedDict):
    fits: bool
    bytes_per_chip: int
    settings: dict[str, Any]  # The recipe keys and values that select this placement.
    stages: dict[str, StageEstimate]


class Plan(PlacementEstimate):
    estimate: bool  # Always True: nothing is measured.
    hardware: str
    chips: int
    model: str
    usable_bytes_per_chip: int
    suggested: PlacementEstimate | None


def format_gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:,.1f}"


def print_plan(plan: Plan) -> None:
    console, stages = Console(markup=False, highlight=False), plan["stages"].values()
    title = f"Worst-case estimates for {plan['model']} on {plan['hardware']} ({plan['chips']} chips)"
    table = Table("GiB per chip", *plan["stages"], title=title)
    for part in dict.fromkeys(part for stage in stages for part, size in stage["parts"].items() if size):
        table.add_row(part.replace("_", " "), *(format_gib(stage["parts"].get(part, 0)) for stage in stages))
    table.add_row("peak", *(format_gib(stage["bytes_per_chip"]) for stage in stages), style="bold")
    table.add_row("peak phase", *(stage["peak_phase"] for stage in stages), end_section=True)
    for axis in dict.fromkeys(axis for stage in stages for axis, size in stage["traffic_bytes"].items() if size):
        table.add_row(f"traffic, {axis}", *(format_gib(stage["traffic_bytes"][axis]) for stage in stages))
    table.add_section()
    table.add_row("rows x tokens", *(f"{stage['rows']} x {stage['row_length']}" for stage in stages))
    table.add_row("microbatches", *(str(stage["passes"]) for stage in stages))
    table.add_row("roofline s, train", *(f"{stage['train_seconds']:.3g}" for stage in stages))
    table.add_row("roofline s, sample", *(f"{stage['sample_seconds']:.3g}" for stage in stages))
    console.print(table)

    current, suggested = plan["settings"], plan["suggested"]
    lines = [f"{format_fit_summary(plan)}.", f"  with {format_overrides(current)}"]
    for name, stage in plan["stages"].items():
        if stage["idle_share"] >= IDLE_WARNING_FRACTION:
            lines.append(f"In {name}, {stage['idle_share']:.0%} of the computed rows are padding.")
    if not suggested:
        lines.append("No placement fits. Use more chips or shorter rows, or set lora.rank above 0.")
    elif (settings := suggested["settings"]) != current:
        changes = {key: value for key, value in settings.items() if value != current[key] or key.startswith("mesh.")}
        lines += [f"Suggested, at {format_gib(suggested['bytes_per_chip'])} GiB:", f"  {format_overrides(changes)}"]
    for line in lines:
        console.print(line, soft_wrap=True)


def format_fit_summary(plan: Plan) -> str:
    required, usable = format_gib(plan["bytes_per_chip"]), format_gib(plan["usable_bytes_per_chip"])
    verb = "fits" if plan["fits"] else "does not fit"
    return f"The recipe {verb} {plan['hardware']}: {required} of {usable} GiB per chip"


def format_overrides(settings: dict[str, Any]) -> str:
    formatted = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return " ".join(f"--set {key}={value}" for key, value in sorted(formatted.items()))
