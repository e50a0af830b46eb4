"""`jaxmem plan` and `jaxmem doctor`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import jaxmem
from jaxmem.cli.run import HardwareOverlayOption, OverridesOption
from jaxmem.errors import InputError

if TYPE_CHECKING:
    from jaxmem.config import Recipe

JsonOption = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def load_plan_recipe(recipe: str, hardware: str, overrides: Sequence[str]) -> "Recipe":
    from jaxmem.config.loading import has_hardware_overlay

    overlay = hardware if has_hardware_overlay(hardware) else None
    return jaxmem.load_recipe(recipe, overrides, overlay, allow_missing_teacher=True)


def load_doctor_recipe(recipe: str | None, hardware: str | None, overrides: Sequence[str]) -> "Recipe | None":
    if not recipe and (hardware or overrides):
        raise InputError("--hardware and --set need a recipe")
    return jaxmem.load_recipe(recipe, overrides, hardware, allow_missing_teacher=True) if recipe else None


def plan_capacity(
    recipe: Annotated[str, typer.Argument(help="A TOML file or a built-in recipe. Its data is not read.")],
    hardware: Annotated[
        str, typer.Option(help="The chip (v4, v5e, v5p, v6e, a100, h100) and a size: v5p-128, 2xv6e-64, a100-8.")
    ],
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate memory use, communication and step time from the model's shapes, and suggest a mesh."""
    from jaxmem.capacity.plan_table import format_fit_summary, print_plan

    estimates = jaxmem.plan(load_plan_recipe(recipe, hardware, overrides or ()), hardware)
    if as_json:
        typer.echo(json.dumps(estimates))
        return
    print_plan(estimates)
    if not estimates["fits"]:
        raise InputError(f"{recipe}: {format_fit_summary(estimates)}")


def check_devices(
    recipe: Annotated[str | None, typer.Argument(help="The recipe whose model, mesh and lengths to use.")] = None,
    hardware: HardwareOverlayOption = None,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the kernels and time a few training steps on this machine's devices, with random weights."""
    from jaxmem.capacity.doctor import run_device_checks
    from jaxmem.distributed import hosts

    resolved_recipe = load_doctor_recipe(recipe, hardware, overrides or ())
    all_passed = True
    for check in run_device_checks(resolved_recipe):
        all_passed &= check.passed
        metrics = (f"{key} {value:{'.4g' if isinstance(value, float) else ''}}" for key, value in check.figures.items())
        line = f"{'ok' if check.passed else 'FAILED':<7}{check.name}: {', '.join(metrics)}"
        if hosts.get_process_index() == 0:
            typer.echo(json.dumps(asdict(check)) if as_json else line)
    raise typer.Exit(0 if all_passed else 1)
