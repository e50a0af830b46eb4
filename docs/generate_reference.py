"""Generate the recipe key, CLI and Python API reference from the code. Run it with `make docs`."""

import dataclasses
import inspect
import json
import re
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from annotationlib import Format
from pydantic import BaseModel

import jaxmem
from jaxmem.cli import app
from jaxmem.config import Recipe
from jaxmem.config.sections import OptimizerConfig, PolicyConfig
from jaxmem.models.decoder import Decoder

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"
# Public names that are imported from their module, not from `jaxmem`.
MODULE_EXPORTS = {
    "agents.planner": ["make_planner", "trajectory"],
    "config": ["Planner", "Suite"],
    "envs.suites": ["open_suite", "Suite"],
    "envs.webshop": ["WebShop"],
    "evaluate.evolution": ["evolution_figures"],
    "memory.bank": ["NewEntry", "Source", "Entry", "Revision", "ConflictError", "MissingEntryError"],
    "memory.journal": ["Journal", "Played", "Recorded", "Outcome", "Revert"],
    "memory.overlay": ["Overlay"],
    "memory.records": ["StorageError"],
    "rollout.cast": ["Cast"],
    "rollout.protocols": ["Policy"],
    "sid.collisions": ["place", "check_capacity"],
    "sid.diagnostics": ["diagnose"],
    "sid.space": ["SidSpace"],
    "text.datasets": ["read_experiences", "read_queries", "read_runs", "hold_out"],
    "types": ["Rollouts", "Episode", "Segment"],
}
# The public methods and properties of each class, in the order shown.
PUBLIC_MEMBERS = {
    "Bank": "create open close get slot find sources history version require_version entries addresses revision edited "
    "put add revert transaction snapshot",
    "Codebook": "space encode quantise decode save load",
    "Journal": "record cursor streams revisions episodes episode episode_of outcomes tasks revert_if_harmful reverts",
    "LocalPolicy": "generate_replies",
    "Memex": "score measures",
    "Memory": "open close search add prompts",
    "Overlay": "of with_text text addresses sids space occupancy",
    "Policy": "generate_replies release_conversation",
    "RemotePolicy": "generate_replies",
    "Reply": "text spoken calls",
    "Rollouts": "episodes figures",
    "Sampler": "sample",
    "SidSpace": "spell",
    "Suite": "rows env",
    "WebShop": "goals",
}
# Settings classes whose fields are the keys of a recipe section.
RECIPE_SECTIONS = {"MemexSettings": "memex", "Planner": "planner", "Rollout": "rollout", "Suite": "suite"}
# The CLI page describes a parameter once if at least this many commands share it.
MIN_SHARED_COUNT = 4
SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):$", re.MULTILINE)


def format_row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def render_fields(section: BaseModel, prefix: str = "") -> Iterator[str]:
    """Yield a table of the section's own keys. Raises ValueError for a key without a description."""
    yield "| Key | Default | Description |\n|---|---|---|"
    for name, field in type(section).model_fields.items():
        if isinstance(default := getattr(section, name), BaseModel):
            continue
        if not field.description:
            raise ValueError(f"the recipe key {prefix}{name} has no docstring")
        description = field.description
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        if any(f"`{choice}`" not in description for choice in choices):
            description += f" One of {', '.join(f'`{json.dumps(choice)}`' for choice in choices)}."
        yield format_row(f"`{prefix}{name}`", "unset" if default is None else f"`{json.dumps(default)}`", description)


def render_section(section: BaseModel, path: str, rendered: dict[str, BaseModel]) -> Iterator[str]:
    """Yield the section and its subsections. One that extends a section in `rendered` lists only its differences.

    `rendered` maps a Markdown link to the section that it refers to. The last matching one is the most specific.
    """
    yield f"\n## `{path}`\n\n{inspect.getdoc(type(section))}\n" if path else ""
    lines = list(render_fields(section, path and f"{path}."))
    for link, base in reversed(rendered.items()):
        if isinstance(section, type(base)):
            inherited_lines = list(render_fields(base, f"{path}."))[1:]
            lines = [line for line in lines if line not in inherited_lines]
            yield f"It has the {link}{', with these additions or changes:' if lines[1:] else '.'}\n"
            break
    yield from lines if lines[1:] else ()
    if all(type(base) is not type(section) for base in rendered.values()):
        rendered[f"keys of [`{path}`](#{path.replace('.', '')})"] = section
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from render_section(value, f"{path}.{name}".lstrip("."), rendered)


def render_recipe_keys() -> Iterator[str]:
    yield "# Recipe keys\n"
    yield "Set a key in a recipe's TOML file, or with `--set KEY=VALUE`. The built-in recipes override some defaults."
    key_groups: dict[str, BaseModel] = {"Optimizer keys": OptimizerConfig(), "Policy keys": PolicyConfig()}
    links = {f"[{title.lower()}](#{title.lower().replace(' ', '-')})": group for title, group in key_groups.items()}
    yield from render_section(Recipe(), "", links)
    for title, group in key_groups.items():
        yield f"\n## {title}\n\n{inspect.getdoc(type(group))}\n"
        yield from render_fields(group)


def iterate_commands(command: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield (path, command) for each command that has no subcommands."""
    if not hasattr(command, "commands"):
        yield path, command
        return
    for name, subcommand in command.commands.items():
        yield from iterate_commands(subcommand, f"{path} {name}")


def format_parameter(parameter: Any) -> tuple[str, str, str]:
    """Return a CLI parameter's name, default and help text. Raises ValueError if it has no help text."""
    if not parameter.help:
        raise ValueError(f"the CLI parameter {parameter.name} has no help text")
    is_option = parameter.param_type_name == "option"
    name = ", ".join(parameter.opts + parameter.secondary_opts) if is_option else parameter.name.upper()
    has_default = not (parameter.default is None or parameter.default is False or parameter.default in ("", ()))
    default = "required" if parameter.required else f"`{parameter.default}`" if has_default else ""
    return f"`{name}`", default, parameter.help


def render_parameters(rows: list[tuple[str, str, str]]) -> Iterator[str]:
    if rows:
        yield "\n| Parameter | Default | Description |\n|---|---|---|"
        yield from (format_row(*row) for row in rows)


def render_cli() -> Iterator[str]:
    commands = dict(iterate_commands(typer.main.get_command(app), "jaxmem"))
    rows_by_path = {path: list(map(format_parameter, command.params)) for path, command in commands.items()}
    row_counts = Counter(row for rows in rows_by_path.values() for row in rows)
    shared_rows = [row for row, count in row_counts.items() if count >= MIN_SHARED_COUNT]
    yield "# Command line\n"
    yield "Invalid input gives one line on standard error and exit status 2. `jaxmem COMMAND --help` shows examples."
    yield "Many commands share these parameters:"
    yield from render_parameters(shared_rows)
    for path, rows in rows_by_path.items():
        yield f"\n## `{path}`\n\n{inspect.cleandoc(commands[path].help)}"
        if shared_names := [row[0] for row in rows if row in shared_rows]:
            yield f"Shared parameters: {', '.join(shared_names)}."
        yield from render_parameters([row for row in rows if row not in shared_rows])


def format_docstring(value: Any) -> str:
    """Convert a Google-style docstring to Markdown, without its doctest."""
    summary, *sections = SECTION_PATTERN.split((inspect.getdoc(value) or "").partition("\n>>> ")[0])
    paragraphs = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Returns", "Yields"):
            first_line, *items = (" ".join(item.split()) for item in re.split(r"\n +(?=- )", body))
            paragraphs += [f"**{title}:** {first_line}", "\n".join(items)]
            continue
        items = [" ".join(item.split()) for item in re.split(r"\n    (?=\S)", body) if item.strip()]
        items = [re.sub(r"^([\w*]+):", r"`\1`:", item) for item in items]
        body = f" {items[0]}" if len(items) == 1 else "\n\n" + "\n".join(f"- {item}" for item in items)
        paragraphs.append(f"**{title}:**{body}")
    return "\n\n".join(paragraphs)


def format_signature(name: str, value: Any) -> str:
    """Format a signature with its parameters' names and defaults. The docstring describes their values."""
    signature = inspect.signature(value, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    # The repr of a function contains its memory address, which differs between runs.
    text = re.sub(r"<function .*? at 0x\w+>|<factory>", "...", text)
    return name + re.sub(r"=(Rollout|Sampling|MemexSettings)\([^()]*(?:\(\))?\)", r"=\1()", text)


def render_object(name: str, value: Any) -> Iterator[str]:
    if not value.__doc__:
        raise ValueError(f"the public name {name} has no docstring")
    yield f"\n## `{name}`\n"
    short_name = name.rpartition(".")[2]
    if inspect.isclass(value) and issubclass(value, BaseModel):
        yield f"{inspect.getdoc(value)}\n"
        if section := RECIPE_SECTIONS.get(short_name):
            yield f"Its fields are the [`{section}` recipe keys](recipe-keys.md#{section})."
        else:
            yield from render_fields(value())
        return
    # A class whose docstring lists no Args is created by a class method, or returned by a function.
    if not inspect.isclass(value) or "Args:" in value.__doc__:
        yield f"`{format_signature(short_name, value)}`\n"
    yield format_docstring(value)
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"\nIt subclasses {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    elif dataclasses.is_dataclass(value) and not SECTION_PATTERN.search(value.__doc__ or ""):
        yield f"\n**Attributes:** {', '.join(f'`{field.name}`' for field in dataclasses.fields(value))}."
    for member_name in PUBLIC_MEMBERS.get(short_name, "").split():
        member = getattr(value, member_name)
        yield f"\n### `{format_signature(member_name, member) if callable(member) else member_name}`\n"
        yield format_docstring(member)


def render_python_api() -> Iterator[str]:
    yield "# Python API\n"
    yield "The names on this page and in the guides are public. Everything else may change between releases."
    for name in sorted(jaxmem.__all__, key=str.lower):
        yield from render_object(f"jaxmem.{name}", getattr(jaxmem, name))
        if name == "load_model":  # The class of its result is internal, except for this method.
            yield f"\n### `{format_signature('model.logits', Decoder.logits)}`\n\n{format_docstring(Decoder.logits)}"
    for module_name, names in MODULE_EXPORTS.items():
        module = import_module(f"jaxmem.{module_name}")
        for name in names:
            yield from render_object(f"{module.__name__}.{name}", getattr(module, name))


PAGE_RENDERERS = {"recipe-keys.md": render_recipe_keys, "cli.md": render_cli, "python-api.md": render_python_api}


def render_page(filename: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", "\n".join([NOTICE, "", *PAGE_RENDERERS[filename]()])).rstrip() + "\n"


if __name__ == "__main__":
    for filename in PAGE_RENDERERS:
        (REFERENCE_DIRECTORY / filename).write_text(render_page(filename), encoding="utf-8")
