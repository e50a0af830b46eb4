"""The output of `jaxmem run --check`. This module loads JAX, so it is imported only by that command."""

from rich.console import Console
from rich.table import Table

from jaxmem.artifacts.report.formatting import format_duration
from jaxmem.artifacts.report.summary import print_tables
from jaxmem.workflows.shared.costs import CostEstimate


def print_cost_estimate(estimate: CostEstimate) -> None:
    console = Console(markup=False, highlight=False)
    counts = (f"{count:,} {name.replace('_', ' ')}" for name, count in estimate["data"].items() if count)
    console.print(f"The recipe, data and models are valid: {', '.join(counts)}.", soft_wrap=True)
    table = Table("Stage", "Steps", "Tokens", "TFLOP", "Time", title=f"Estimates for {estimate['devices']}")
    for stage, cost in estimate["stages"].items():
        if cost.get("done") or "seconds" not in cost:
            table.add_row(stage, "", "", "", "done" if cost.get("done") else "not estimated")
        else:
            steps, teraflops = f"{cost['steps']:,}" if cost["steps"] else "", f"{cost['flops'] / 1e12:,.1f}"
            table.add_row(stage, steps, f"{cost['tokens']:,}", teraflops, format_duration(cost["seconds"]))
    console.print(table)
    notes = [
        f"The estimated stages take about {format_duration(estimate['seconds'])} of compute at an expected "
        f"{estimate['flops_per_second'] / 1e9:,.0f} GFLOP/s, excluding compilation and waiting.",
        f"Each copy of the weights takes {estimate['weight_bytes'] / 1e6:,.0f} MB.",
    ]
    if estimate["plays_episodes"]:
        notes.append("The estimate assumes that episodes use all allowed turns and tokens, up to one full context.")
    print_tables([], notes)
