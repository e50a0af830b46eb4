"""The package extras that a recipe needs, and whether they are installed."""

import shlex
import sys
from collections.abc import Iterable
from importlib.util import find_spec

from jaxmem.config import Recipe
from jaxmem.config.loading import POLICY_ROLES
from jaxmem.errors import InputError

# Every value that `get_recipe_extras` can return.
RECIPE_EXTRAS = frozenset({"alfworld", "remote"})
EXTRA_MODULES = {
    "alfworld": ("alfworld",),
    "cuda": ("jax_cuda12_plugin", "jax_cuda13_plugin"),
    "gcs": ("gcsfs",),
    "remote": ("openai",),
    "serve": ("fastapi", "mcp", "prometheus_client", "uvicorn"),
}


def get_recipe_extras(recipe: Recipe) -> set[str]:
    extras = set()
    if any(getattr(recipe, role).url for role in POLICY_ROLES):
        extras.add("remote")
    # With suite.python, the workers import alfworld in another interpreter.
    if recipe.suite.name == "alfworld" and not recipe.suite.python:
        extras.add("alfworld")
    return extras


def get_install_command(extras: str) -> str:
    """Return the shell command that adds the comma-separated `extras` to this interpreter's environment."""
    python, arguments = shlex.quote(sys.executable), f"pip install 'jaxmem[{extras}]'"
    # `make` puts pip in its environment and may keep uv off PATH. `uv tool install` does the opposite.
    return f"{python} -m {arguments}" if find_spec("pip") else f"uv {arguments} --python {python}"


def validate_installed(extras: Iterable[str]) -> None:
    """Raise InputError unless this interpreter can import the modules of all `extras`."""
    if missing := ",".join(sorted(extra for extra in extras if not _is_installed(extra))):
        raise InputError(f"this command needs extras that are not installed: {get_install_command(missing)}")


def _is_installed(extra: str) -> bool:
    module_specs = map(find_spec, EXTRA_MODULES[extra])
    # The plugin for either CUDA version is sufficient.
    return any(module_specs) if extra == "cuda" else all(module_specs)
