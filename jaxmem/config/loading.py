"""Loading a recipe from a TOML file, a hardware overlay and command-line overrides."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxmem.config import Recipe
from jaxmem.config.hardware import HardwareSpec
from jaxmem.errors import InputError

CONFIG_DIRECTORY = Path(__file__).parent.with_name("configs")
DATA_PATH_KEYS = (
    "data.experiences",
    "data.train",
    "data.dev",
    "data.test",
    "data.general",
    "data.runs",
    "data.stream",
    "suite.corpus",
    "suite.folder",
)
POLICY_ROLES = ("teacher", "judge", "planner")
MODEL_SOURCE_KEYS = ("model.source", "embedder.source", "search.reranker", *(f"{role}.source" for role in POLICY_ROLES))
PLUGIN_KEYS = ("task.env", "task.reward", "task.rows", *(f"{role}.script" for role in POLICY_ROLES))
# The second group is a user-defined reward name.
REWARD_WEIGHT_KEY_PATTERN = re.compile(r"((?:retriever\.|evolver\.|planner\.)?grpo\.channels)\.(.+)")
EXTRA_BODY_PREFIXES = tuple(f"{role}.extra_body." for role in POLICY_ROLES)  # The server defines these keys.
# Keys that no trained parameter depends on.
INFERENCE_KEY_PREFIXES = (
    *("search.", "rollout.", "model.dtype", "evolve.harm"),
    *("retriever.beams", "retriever.keep", "retriever.max_tokens", "evolver.max_tokens"),
)
# The keys that `jaxmem serve` may override besides INFERENCE_KEY_PREFIXES.
SERVING_KEY_PREFIXES = ("teacher.",)


def flatten_mapping(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


DEFAULT_SETTINGS = dict(flatten_mapping(Recipe().model_dump()))


def load_recipe(
    recipe: str | Path,
    overrides: Iterable[str] = (),
    hardware: str | None = None,
    *,
    allow_missing_teacher: bool = False,
) -> Recipe:
    """Load and validate a recipe.

    Args:
        recipe: Path of a TOML file, or the name of a built-in recipe. Relative paths in the file are resolved
            against its directory.
        overrides: `key=value` strings, applied last. Relative paths are resolved against the working directory.
        hardware: Name or TOML file of a hardware overlay, applied before `overrides`.
        allow_missing_teacher: Accept a recipe without its teacher, for instance to estimate its memory use.

    Returns:
        The recipe, with defaults for all unset keys.

    Raises:
        InputError: The file cannot be read, or a key or value is invalid.
    """
    settings = _read_settings(_find_recipe(recipe)) | (_read_settings(_find_overlay(hardware)) if hardware else {})
    settings |= _resolve_settings(dict(flatten_mapping(dict(map(_parse_override, overrides)))), "--set", Path.cwd())

    nested: dict[str, Any] = {}
    for key, value in settings.items():
        match = REWARD_WEIGHT_KEY_PATTERN.match(key)
        section_path, name = match.groups() if match else key.rpartition(".")[::2]
        sections = filter(None, section_path.split("."))
        reduce(lambda tree, section: tree.setdefault(section, {}), sections, nested)[name] = value
    try:
        return Recipe.model_validate(nested, context={"allow_missing_teacher": allow_missing_teacher})
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(part for part in first_error["loc"] if isinstance(part, str))
        message = first_error["msg"].removeprefix("Value error, ")
        raise InputError(f"{key} = {settings[key]!r}: {message}" if key in settings else message) from error


def load_run_recipe(config_path: Path, overrides: Iterable[str], extra_prefixes: tuple[str, ...]) -> Recipe:
    """Load a finished run's recipe. An override must start with one of INFERENCE_KEY_PREFIXES or `extra_prefixes`."""
    stored, recipe = flatten_recipe(load_recipe(config_path)), load_recipe(config_path, overrides)
    for key, value in flatten_recipe(recipe).items():
        if value != stored.get(key) and not key.startswith(INFERENCE_KEY_PREFIXES + extra_prefixes):
            raise InputError(
                f"--set {key}={value}: the run was trained with another value, {stored.get(key)!r}; use `jaxmem run`"
            )
    return recipe


def flatten_recipe(recipe: Recipe) -> dict[str, Any]:
    return dict(flatten_mapping(json.loads(recipe.model_dump_json())))


def has_hardware_overlay(hardware: str) -> bool:
    return HardwareSpec.from_name(hardware).name in _list_built_in_files("hardware")


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        tree = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        tree.pop("versions", None)  # Only a run's config.toml has this table.
        settings = dict(flatten_mapping(tree))
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: TOML must be UTF-8; save the file as UTF-8") from error
    except RecursionError:
        raise InputError(f"{path}: arrays or tables are nested too deeply") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error
    return _resolve_settings(settings, str(path), path.parent)


def _list_built_in_files(subdirectory: str = "") -> dict[str, Path]:
    return {path.stem: path for path in (CONFIG_DIRECTORY / subdirectory).glob("*.toml")}


def _find_overlay(hardware: str) -> Path:
    if Path(hardware).is_file():
        return Path(hardware)
    overlays = _list_built_in_files("hardware")
    if not has_hardware_overlay(hardware):
        raise InputError(
            f"--hardware {hardware}: there are overlays only for {', '.join(sorted(overlays))}; "
            "for other sizes, `jaxmem plan` suggests what to set"
        )
    return overlays[HardwareSpec.from_name(hardware).name]


def _find_recipe(recipe: str | Path) -> Path:
    if Path(recipe).is_file():
        return Path(recipe)
    built_in_paths = _list_built_in_files()
    if str(recipe) not in built_in_paths:
        raise InputError(f"{recipe} is neither a file nor one of the recipes {', '.join(sorted(built_in_paths))}")
    return built_in_paths[str(recipe)]


def _parse_override(override: str) -> tuple[str, Any]:
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator:
        raise InputError(f"--set {override}: expected key=value")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return key, text
    # A string key keeps a value such as 2024 as text.
    return key, text if isinstance(DEFAULT_SETTINGS.get(key), str) and not isinstance(value, str) else value


def _resolve_settings(settings: dict[str, Any], origin: str, base_directory: Path) -> dict[str, Any]:
    """Reject unknown keys, and resolve relative paths against `base_directory`."""
    for key, value in settings.items():
        if not (key in DEFAULT_SETTINGS or REWARD_WEIGHT_KEY_PATTERN.match(key) or key.startswith(EXTRA_BODY_PREFIXES)):
            suggestions = difflib.get_close_matches(key.lower(), DEFAULT_SETTINGS, n=1)
            hint = f"; did you mean {suggestions[0]}?" if suggestions else ""
            raise InputError(f"{origin}: unknown key {key}{hint}")
        if key in DATA_PATH_KEYS + MODEL_SOURCE_KEYS and value and isinstance(value, str):
            if re.search("[\x00-\x1f]", value):
                raise InputError(f"{origin}: {key} = {value!r}; in double quotes a backslash escapes, so use /")
            path = base_directory / Path(value).expanduser()
            if key in DATA_PATH_KEYS or path.is_dir():
                settings[key] = str(path.absolute())
        if key in PLUGIN_KEYS and isinstance(value, str) and value.rpartition(":")[0].endswith(".py"):
            settings[key] = str((base_directory / Path(value).expanduser()).absolute())
    return settings
