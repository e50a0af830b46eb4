"""`jaxmem extras`, which the scripts in launch/ use to validate a command before they create cloud resources."""

from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxmem
from jaxmem.cli.capacity import load_doctor_recipe, load_plan_recipe
from jaxmem.cli.genmem import build_eval_overrides
from jaxmem.cli.memex import parse_sweep_options
from jaxmem.cli.paths import validate_local_path
from jaxmem.cli.run import load_build_recipe, validate_run_options
from jaxmem.cli.terminal import escape_control_characters
from jaxmem.errors import InputError

if TYPE_CHECKING:
    from jaxmem.config import Recipe

# The commands that can create an environment or call a remote model.
ROLLOUT_COMMANDS = ("run", "evolve", "eval", "serve", "horizons")
BUCKET_COMMANDS = ("run", "evolve", "eval", "bank build")


def print_extras(
    context: typer.Context,
    arguments: Annotated[list[str], typer.Argument(help="A jaxmem command and its arguments, after --.")],
    mounted: Annotated[
        bool, typer.Option("--mounted", help="Accept a recipe or run that exists only on the target hosts.")
    ] = False,
    installed: Annotated[
        bool, typer.Option("--installed", help="Fail unless the extras are installed on this machine.")
    ] = False,
    cuda: Annotated[bool, typer.Option("--cuda", help="Add the cuda extra, for a command that runs on GPUs.")] = False,
) -> None:
    """Validate a command without running it, and print the pip extras that it needs, separated by commas."""
    from jaxmem.config.extras import RECIPE_EXTRAS, get_recipe_extras, validate_installed

    command, parameters = _parse_command(context.find_root().command, arguments)
    if command == "run":
        validate_run_options(parameters["out"], parameters["check"])
    elif command == "eval":
        overrides = parameters["overrides"] or ()
        parameters["overrides"] = build_eval_overrides(overrides, parameters["ablations"], parameters["probe"])
    elif command == "horizons":
        parameters["steps"], parameters["modes"] = parse_sweep_options(parameters["steps"], parameters["modes"])
    for name in ("recipe", "source", "hardware", "experiences"):
        validate_local_path(name, parameters.get(name))
    extras = {"serve"} if command == "serve" else set()
    if cuda:
        extras.add("cuda")
    for name in ("out", "run"):
        if "://" in (uri := str(parameters.get(name))):
            _validate_bucket_uri(command, uri)
            extras.add("gcs")
        else:
            validate_local_path(name, uri)

    unknown_extras: frozenset[str] = frozenset()
    if path := _find_unreadable_path(parameters, mounted):
        _validate_overrides(parameters)
        if command in ROLLOUT_COMMANDS:
            unknown_extras = RECIPE_EXTRAS
        warning = f"warning: {path} is not on this machine, so the recipe is not validated"
        typer.echo(escape_control_characters(warning), err=True)
    elif recipe := _load_command_recipe(command, parameters, mounted):
        _validate_table_paths(recipe)
        if command == "run" and recipe.workflow_kind == "retrieval" and not recipe.data.experiences:
            from jaxmem.retrieval.corpus import read_corpus

            read_corpus(recipe)  # Raises the command's own error, before it reads any table.
        if command in ROLLOUT_COMMANDS:
            extras |= get_recipe_extras(recipe)
    if installed:
        validate_installed(extras)
    typer.echo(",".join(sorted(extras | unknown_extras)))


def _parse_command(command: Any, arguments: list[str]) -> tuple[str, dict[str, Any]]:
    """Return the command's full name and its parameters, as the command line's own parser reads them."""
    names: list[str] = []
    arguments = list(arguments)
    while subcommands := getattr(command, "commands", None):
        names.append(arguments.pop(0) if arguments else "")
        if names[-1] not in subcommands:
            raise InputError(f"unknown command {' '.join(names).strip()!r}; expected one of {', '.join(subcommands)}")
        command = subcommands[names[-1]]
    name = " ".join(names)
    try:
        # Without help_option_names, --help would print to the output that the launchers parse.
        return name, command.make_context(name, arguments, help_option_names=[]).params
    except typer.TyperException as error:
        raise InputError(f"jaxmem {name}: {error.format_message()}") from error


def _validate_bucket_uri(command: str, uri: str) -> None:
    if command not in BUCKET_COMMANDS:
        raise InputError(f"{uri}: jaxmem {command} needs a local path")
    scheme, _, location = uri.partition("://")
    if scheme != "gs" or not location.strip("/"):
        raise InputError(f"{uri}: expected a directory or gs://BUCKET/NAME")


def _find_unreadable_path(parameters: dict[str, Any], mounted: bool) -> str | None:
    """Return the recipe, overlay or run that only the target hosts can read, if there is one."""
    run = parameters.get("run")
    if run and not Path(run).expanduser().exists():
        if not (mounted or "://" in str(run)):
            raise InputError(f"{run}: no such run directory")
        return str(run)
    # An earlier job may have created the run's directory and not yet its recipe.
    for path in filter(None, (run, parameters.get("source"))):
        directory = Path(path).expanduser()
        if mounted and directory.is_dir() and not (directory / "config.toml").exists():
            return str(directory / "config.toml")
    for name in ("recipe", "source", "hardware"):
        value = str(parameters.get(name))
        # Any other value must be a built-in name, which is validated here.
        if mounted and ("/" in value or value.endswith(".toml")) and not Path(value).exists():
            return value
    return None


def _validate_overrides(parameters: dict[str, Any]) -> None:
    """Validate each --set key and value, and a built-in --hardware name, without their recipe."""
    from pydantic import ValidationError

    hardware = parameters.get("hardware")
    overlay = None if _find_unreadable_path({"hardware": hardware}, mounted=True) else hardware
    try:
        recipe = jaxmem.load_recipe("retrieval", parameters.get("overrides") or (), overlay, allow_missing_teacher=True)
        _validate_table_paths(recipe)
    except InputError as error:
        # A value_error comes from a rule between several keys, which the actual recipe may satisfy.
        cause = error.__cause__
        if not (isinstance(cause, ValidationError) and cause.errors()[0]["type"] == "value_error"):
            raise


def _validate_table_paths(recipe: "Recipe") -> None:
    from jaxmem.config.loading import DATA_PATH_KEYS

    for key in DATA_PATH_KEYS:
        validate_local_path(key, attrgetter(key)(recipe))


def _load_command_recipe(command: str, parameters: dict[str, Any], mounted: bool) -> "Recipe | None":
    """Return the recipe that `command` resolves, or None if it has none.

    With `mounted` a run may be unfinished, since an earlier job can still be writing it.
    """
    recipe, hardware = parameters.get("recipe", ""), parameters.get("hardware", "")
    overrides = parameters.get("overrides") or ()
    match command:
        case "run":
            return jaxmem.load_recipe(recipe, overrides, hardware)
        case "plan":
            return load_plan_recipe(recipe, hardware, overrides)
        case "doctor":
            return load_doctor_recipe(recipe, hardware, overrides)
        case "bank build":
            return load_build_recipe(recipe, parameters["experiences"], overrides)
        case "eval" | "evolve" | "serve":
            return _load_run_recipe(command, parameters["run"], overrides, mounted)
        case "horizons" if not (mounted and Path(parameters["source"]).is_dir()):
            from jaxmem.workflows.task.horizon_sweep import load_sweep_recipe, resolve_sweep_policies

            recipes = [
                load_sweep_recipe(policy_source, overrides, mode, horizon, parameters["episodes"])
                for mode, policy_source in resolve_sweep_policies(parameters["source"], parameters["modes"]).items()
                for horizon in parameters["steps"]
            ]
            return recipes[0]
    run = parameters.get("source" if command == "horizons" else "run")
    if run and (config_path := Path(run, "config.toml").expanduser()).is_file():
        return jaxmem.load_recipe(config_path, overrides)
    return None


def _load_run_recipe(command: str, run: str, overrides: Sequence[str], mounted: bool) -> "Recipe":
    from jaxmem.config.loading import SERVING_KEY_PREFIXES, load_run_recipe
    from jaxmem.runs.directory import RunDirectory
    from jaxmem.workflows.genmem.commands import OVERRIDABLE_KEYS, load_evolution_recipe

    run_directory = RunDirectory(run)
    if command != "serve" and not mounted:
        return load_evolution_recipe(run_directory, overrides)
    changeable_keys = SERVING_KEY_PREFIXES if command == "serve" else OVERRIDABLE_KEYS
    return load_run_recipe(run_directory.validate_exists(run_directory.config_path), overrides, changeable_keys)
