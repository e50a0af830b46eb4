"""`jaxmem evolve` and `jaxmem eval`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import jaxmem
from jaxmem.cli.run import OverridesOption

RunArgument = Annotated[str, typer.Argument(help='A finished run of a recipe with method = "genmem".')]
JsonOption = Annotated[bool, typer.Option("--json", help="Print all metrics as one JSON object.")]


def build_eval_overrides(overrides: Sequence[str], ablations: str | None, probe: bool | None) -> list[str]:
    all_overrides = list(overrides)
    if ablations is not None:
        names = [name for part in ablations.split(",") if (name := part.strip()) not in ("", "none")]
        all_overrides.append(f"evaluate.ablations={json.dumps(names)}")
    if probe is not None:
        all_overrides.append(f"evaluate.probe={json.dumps(probe)}")
    return all_overrides


def evolve_run(
    run: RunArgument,
    stream: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of tasks to learn from. Defaults to the recipe's.")
    ] = None,
    probes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A table of held-out tasks to score at each checkpoint. Defaults to dev."),
    ] = None,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Solve and score each task, then let the evolver write to the bank. Repeat the command to resume."""
    from jaxmem.artifacts.report.summary import print_tables
    from jaxmem.workflows.genmem.report import build_evolution_table

    results = jaxmem.evolve_run(run, stream, probes, overrides or ())
    if as_json:
        typer.echo(json.dumps(results))
    else:
        print_tables([build_evolution_table(f"{results['tasks']:,} tasks", results)])


def evaluate_run(
    run: RunArgument,
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of tasks to score. Defaults to the test split.")
    ] = None,
    ablations: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="The ablations to run, or none: frozen, tfidf, dense, greedy, no_memory_rl, no_planner_rl, react. "
            "Defaults to evaluate.ablations.",
        ),
    ] = None,
    probe: Annotated[
        bool | None,
        typer.Option("--probe/--no-probe", help="Also give the planner SIDs without texts. Default: evaluate.probe."),
    ] = None,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate the current bank against no memory and the ablations, with 95% intervals. The bank is not modified."""
    from jaxmem.artifacts.report.summary import print_tables
    from jaxmem.workflows.genmem.report import build_evaluation_tables, build_failure_notes

    results = jaxmem.evaluate_run(run, test, build_eval_overrides(overrides or (), ablations, probe))
    if as_json:
        typer.echo(json.dumps(results))
    else:
        print_tables(build_evaluation_tables(results), build_failure_notes(results))
