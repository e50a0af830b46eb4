"""The inputs that the manifest records for each stage, so that a resumed run can detect changes."""

from pathlib import Path

from jaxmem.config import Recipe
from jaxmem.config.loading import DATA_PATH_KEYS, MODEL_SOURCE_KEYS, PLUGIN_KEYS, flatten_recipe
from jaxmem.distributed import hosts
from jaxmem.runs.context import RunContext
from jaxmem.runs.hashing import hash_file, hash_model, hash_value
from jaxmem.runs.manifest import StageInputs
from jaxmem.runs.plugins import get_imported_sources, get_plugin_identity
from jaxmem.runs.workflow import Workflow

HOST_MISMATCH_HINT = "every host needs the same recipe, data and models"
IMPORTS_SUFFIX = ".imports"  # Appended to a plugin key to name the hash of the modules that the plugin imports.


def validate_settings_across_hosts(recipe: Recipe) -> None:
    """Compare the recipe between hosts. Paths may differ: their contents are compared as stage inputs."""
    path_keys = (*DATA_PATH_KEYS, *MODEL_SOURCE_KEYS, *PLUGIN_KEYS, "suite.python")
    settings = {key: value for key, value in flatten_recipe(recipe).items() if key not in path_keys}
    hosts.validate_same_across_hosts(settings, HOST_MISMATCH_HINT)


def compute_stage_inputs[T: RunContext](workflow: Workflow[T], context: T) -> dict[str, StageInputs]:
    """Return everything that determines each stage's result. Tables, models and code are replaced by hashes."""
    settings = flatten_recipe(context.recipe)
    inputs: StageInputs = {}
    inputs_by_stage = {}
    for name in context.stage_names:
        prefixes = tuple(f"{key}." for key in workflow.stages[name].recipe_keys)
        for key, value in settings.items():
            if key in inputs or not f"{key}.".startswith(prefixes):
                continue
            if key.startswith("data."):
                value = context.hash_table(key.removeprefix("data."))
            elif key == "suite.corpus" and value:
                value = hash_file(Path(value))
            elif key in MODEL_SOURCE_KEYS and value:
                value = hash_model(value)
            elif key in PLUGIN_KEYS and value:
                if sources := get_imported_sources(key, value):
                    inputs[key + IMPORTS_SUFFIX] = hash_value(sources)
                value = hash_value(get_plugin_identity(key, value))
            inputs[key] = value
        inputs |= workflow.compute_derived_inputs(context, name)
        inputs_by_stage[name] = dict(inputs)
    return inputs_by_stage


def find_changed_input(recorded: StageInputs, current: StageInputs) -> str | None:
    """Return the first key, in sorted order, whose recorded and current values differ.

    A key that did not exist when the stage ran counts as having had its default. Unrecorded imports always match.
    """
    defaults = {key: value for key, value in flatten_recipe(Recipe()).items() if key in current}
    imports = {key: value for key, value in current.items() if key.endswith(IMPORTS_SUFFIX)}
    recorded = defaults | imports | recorded
    if recorded == current:
        return None
    if not current:  # The recipe no longer has the stage.
        return "stages"
    return min(key for key in recorded | current if recorded.get(key) != current.get(key))


def describe_input(key: str) -> str:
    """Return the subject of an error message that says that this input has changed."""
    if key.endswith(IMPORTS_SUFFIX):
        return f"a module that {key.removesuffix(IMPORTS_SUFFIX)} imports"
    if key == "data.train":  # Its hash covers only the rows that are not held out.
        return "data.train, or its split by data.dev, data.dev_share and data.test,"
    return key
