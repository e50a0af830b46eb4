"""`jaxmem run`, `bank build` and `bank add`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import jaxmem
from jaxmem.cli.terminal import escape_control_characters
from jaxmem.errors import InputError

if TYPE_CHECKING:
    from jaxmem.config import Recipe

ExperiencesArgument = Annotated[str, typer.Argument(help="A table of experiences, with the columns id and text.")]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated.")
]
HardwareOverlayOption = Annotated[
    str | None,
    typer.Option(
        help="Hardware settings to apply over the recipe: v5e-256, v5p-128, v6e-64, a100-8, h100-1, or a TOML file."
    ),
]
RedoOption = Annotated[bool, typer.Option("--redo", help="Discard and rerun the stages whose inputs have changed.")]


def validate_run_options(out: str | None, check: bool) -> None:
    if not (out or check):
        raise InputError("give --out RUN, the run directory, or --check")


def load_build_recipe(recipe: str, experiences: str, overrides: Sequence[str]) -> "Recipe":
    build_overrides = [f"data.experiences={json.dumps(experiences, ensure_ascii=False)}", 'stages=["embed", "bank"]']
    return jaxmem.load_recipe(recipe, [*overrides, *build_overrides])


def run_recipe(
    recipe: Annotated[
        str,
        typer.Argument(
            help="A TOML file, or a built-in recipe: quickstart, retrieval, fields, directory, runbooks, "
            "vault, vault-scripted, genmem-qwen2.5-7b, memex-qwen3-30b-a3b."
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="The run directory, or gs://BUCKET/NAME. Required without --check."),
    ] = None,
    hardware: HardwareOverlayOption = None,
    overrides: OverridesOption = None,
    redo: RedoOption = False,
    check: Annotated[
        bool,
        typer.Option("--check", help="Validate the recipe, data and models and estimate the cost, without running."),
    ] = False,
) -> None:
    """Run a recipe's stages in order. Repeat the command to resume."""
    validate_run_options(out, check)
    from jaxmem.artifacts.report.summary import print_summary
    from jaxmem.cli.cost_estimate import print_cost_estimate
    from jaxmem.distributed import hosts
    from jaxmem.workflows.registry import get_workflow

    resolved_recipe = jaxmem.load_recipe(recipe, overrides or (), hardware)
    if check or not out:
        print_cost_estimate(jaxmem.check_recipe(resolved_recipe, out, redo=redo))
        return
    metrics = jaxmem.run_recipe(resolved_recipe, out, redo=redo)
    if hosts.get_process_index() == 0:
        print_summary(metrics, get_workflow(resolved_recipe).report_sections)
        typer.echo(f"Report: {out.rstrip('/')}/report.html")


def build_bank(
    experiences: ExperiencesArgument,
    out: Annotated[str, typer.Option(metavar="RUN", help="The run directory, or gs://BUCKET/NAME.")],
    recipe: Annotated[str, typer.Option(help="The recipe whose embedder and codebook to use.")] = "retrieval",
    overrides: OverridesOption = None,
    redo: RedoOption = False,
) -> None:
    """Build a bank and its codebook, without training. `jaxmem run` can continue from the result."""
    resolved_recipe = load_build_recipe(recipe, experiences, overrides or ())
    metrics = jaxmem.run_recipe(resolved_recipe, out, redo=redo)
    experience_count, entry_count = metrics["data"]["experiences"], metrics["bank"]["entries"]
    typer.echo(f"{experience_count:,} experiences at {entry_count:,} SIDs in {out.rstrip('/')}/bank.sqlite")


def add_experiences(
    run: Annotated[str, typer.Argument(help="The directory of a retrieval run.")], experiences: ExperiencesArgument
) -> None:
    """Assign SIDs to new experiences. Search finds them immediately; repeat `jaxmem run` to train the model on them."""
    from jaxmem.retrieval.insertion import add_experiences_from_table

    for entry in add_experiences_from_table(run, experiences):
        typer.echo(escape_control_characters(f"{entry.sid}\t{','.join(entry.sources)}"))
