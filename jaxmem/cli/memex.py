"""`jaxmem horizons`."""

from pathlib import Path
from typing import Annotated

import typer

import jaxmem
from jaxmem.cli.run import OverridesOption
from jaxmem.errors import InputError


def parse_sweep_options(steps: str, modes: str) -> tuple[list[int], list[str]]:
    horizons, mode_names = (option.replace(",", " ").split() for option in (steps, modes))
    if not (horizons and all(map(str.isdecimal, horizons))):
        raise InputError(f"--steps {steps}: expected at least one horizon, as integers such as 25,50,100")
    return list(map(int, horizons)), mode_names


def sweep_horizons(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory for horizons.json and horizons.png.")],
    source: Annotated[
        str, typer.Argument(help="A vault recipe, to evaluate its teacher, or a finished run, to evaluate its models.")
    ] = "vault-scripted",
    steps: Annotated[str, typer.Option(metavar="A,B", help="The episode lengths, in steps.")] = "25,50,100,200,500",
    modes: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            help="The memory modes to compare: indexed, full_history, truncation, summary_only, bm25. "
            "Defaults to all that SOURCE supports.",
        ),
    ] = "",
    episodes: Annotated[int, typer.Option(min=1, max=256, help="Held-out episodes per mode and horizon.")] = 32,
    overrides: OverridesOption = None,
) -> None:
    """Run the vault environment at each horizon and memory mode, and plot success, context length and memory calls."""
    from jaxmem.artifacts.report.summary import format_count_notes, print_tables
    from jaxmem.workflows.task.report import build_horizon_table

    results = jaxmem.sweep_horizons(source, out, *parse_sweep_options(steps, modes), episodes, overrides or ())
    failure_count = sum(point["failed"] for points in results["modes"].values() for point in points)
    notes = format_count_notes({"episodes failed and were excluded": failure_count})
    print_tables([build_horizon_table(results)], notes)
    typer.echo(f"Plots: {out / 'horizons.png'}")
